import gc
import socket
import threading
from contextlib import closing
from pathlib import Path

import pytest
import torch
from peft import LoraConfig
from safetensors.torch import load_file
from transformers import TrainerCallback

from llmrl import Feedback, RunError, Target, UsageError
from llmrl.engines.protocol import Request, Sampling
from llmrl.engines.vllm import client as vllm_http
from llmrl.engines.vllm import engine as serving
from llmrl.engines.vllm import fleet as vllm_fleet
from llmrl.engines.vllm import weights as vllm_export
from llmrl.engines.vllm.agreement import Agreement
from llmrl.engines.vllm.client import base_url
from llmrl.engines.vllm.fleet import Fleet
from llmrl.engines.vllm.rollout import VllmRollout
from llmrl.engines.vllm.server import Snapshot
from llmrl.models.network import Network
from llmrl.seeds import derive_seed
from llmrl.session import rollout_seed
from tests.fake_vllm import Failure, FakeVllm
from tests.tiny import (
    STOP_IDS,
    Spy,
    flat_weights,
    make_episode,
    make_model,
    make_session,
    make_tokenizer,
    make_trainer,
    own_logprobs,
    read_log,
    relative_error,
    weights_of,
)
from tests.waiting import eventually, our_threads

GAP = "sampling/sampling_logp_difference/mean"
COMPLETIONS = "/v1/completions"
PROMPT = (40, 41, 42)
adapter_or_full = pytest.mark.parametrize("use_peft", [True, False], ids=["adapter", "full"])


@pytest.fixture
def serve(monkeypatch):
    monkeypatch.setattr(vllm_http, "RETRY_PAUSES", (0.01, 0.01))
    monkeypatch.setattr(serving, "_PROBE_TOKENS", 8)
    servers = []

    def start(model=None, **settings):
        servers.append(FakeVllm(make_model() if model is None else model, **settings))
        return servers[-1]

    yield start
    for server in servers:
        server.stop()


def trainer_on(servers, folder, kind="grpo", **options):
    urls = [server.url for server in servers] if isinstance(servers, list) else servers.url
    return make_trainer(folder, kind, **{"vllm_server_base_url": urls, "max_completion_length": 3, **options})


class AfterStep(TrainerCallback):
    def __init__(self, work):
        self.work = work

    def on_step_end(self, args, state, control, **_):
        self.work(state.global_step)


def failing(path, *failures):
    """A hook under which the first calls of `path` fail, each with its `Failure` arguments."""
    remaining = list(failures)

    def hook(asked, body):
        if asked == path and remaining:
            raise Failure(*remaining.pop(0))

    return hook


def sampling(temperature=1.0, top_k=0, stop_ids=STOP_IDS, stop_strings=()):
    return Sampling(temperature, top_k, 1.0, frozenset(stop_ids), stop_strings, make_tokenizer().decode)


def rollout_on(servers, settings=None, timeout=10):
    """On the weights that the servers started with."""
    fleet = Fleet([server.url for server in servers], timeout)
    return closing(VllmRollout(fleet, lambda: Snapshot(Path("default"), False), settings or sampling(), 256, 0))


def finish(rollout, prompts, max_tokens=12):
    for key, prompt in prompts.items():
        rollout.submit(Request(key, prompt, max_tokens, key, 100))
    replies = []
    while rollout.busy:
        replies += rollout.step()
    return sorted(replies, key=lambda reply: reply.key)


def replies_of(server, settings=None, count=4, max_tokens=12):
    with rollout_on([server], settings) as rollout:
        return finish(rollout, dict.fromkeys(range(count), PROMPT), max_tokens)


def sampler_error(model, replies, temperature=1.0):
    expected = torch.cat([own_logprobs(model, make_episode(PROMPT, reply.ids), temperature) for reply in replies])
    return relative_error([logprob for reply in replies for logprob in reply.logprobs], expected)


# Sampling


def test_replies_inherit_nothing_from_the_servers_checkpoint(serve):
    server = serve(
        make_model(stop_ids=list(range(200))), defaults={"top_k": 1, "temperature": 0.1, "max_new_tokens": 5}
    )
    replies = replies_of(server, sampling(temperature=2.0), count=8)
    assert sampler_error(server.model, replies, 2.0) < 1e-5
    assert {reply.finish for reply in replies} == {"stop", "length"}
    for reply in replies:
        assert not set(reply.ids[:-1]) & set(STOP_IDS)
        assert reply.ids[-1] in STOP_IDS if reply.finish == "stop" else len(reply.ids) == 12
    assert len(server.rollout_bodies) == sum(-(-len(reply.ids) // 5) for reply in replies)


def test_a_stop_at_the_limit_is_a_stop(serve):
    server = serve()
    (free,) = replies_of(server, sampling(stop_ids=()), count=1, max_tokens=4)
    (stopped,) = replies_of(server, sampling(stop_ids=free.ids[-1:]), count=1, max_tokens=4)
    assert (free.finish, stopped.finish) == ("length", "stop")
    assert (stopped.ids, stopped.logprobs) == (free.ids, free.logprobs)


@pytest.mark.parametrize("earlier", [0, 4], ids=["seen by the server", "past the server's limit"])
def test_a_reply_ends_with_the_token_that_completes_a_stop_string(serve, earlier):
    server, decode = serve(), make_tokenizer().decode
    (free,) = replies_of(server, sampling(stop_ids=()), count=1, max_tokens=30)
    end = next(end for end in range(4, 30) if decode(free.ids[end - 2 : end]).isascii())
    stops = (*(f"never {index}" for index in range(earlier)), decode(free.ids[end - 2 : end]))
    (reply,) = replies_of(server, sampling(stop_ids=(), stop_strings=stops), count=1, max_tokens=30)
    assert (reply.ids, reply.logprobs, reply.finish) == (free.ids[:end], free.logprobs[:end], "stop")


def test_top_k_reaches_the_server(serve):
    server = serve()
    greedy = replies_of(server, sampling(temperature=0), count=1)
    assert {reply.ids for reply in replies_of(server, sampling(top_k=1))} == {greedy[0].ids}


def test_requests_are_under_way_together(serve):
    server, all_arrived = serve(), threading.Barrier(24, timeout=5)
    server.before = lambda path, body: path == COMPLETIONS and all_arrived.wait()
    assert len(replies_of(server, count=24, max_tokens=1)) == 24


def test_groups_and_their_later_turns_stay_on_one_server(serve):
    servers = [serve(), serve()]
    prompts = {key: (50 + key // 3, 60) for key in range(12)}
    with rollout_on(servers) as rollout:
        first = finish(rollout, prompts, 2)
        finish(rollout, {reply.key: (*prompts[reply.key], *reply.ids, 70) for reply in first}, 2)
    starts = [sorted(body["prompt"][0] for body in server.rollout_bodies) for server in servers]
    assert starts == [[50] * 6 + [52] * 6, [51] * 6 + [53] * 6]


def test_a_slow_server_holds_up_neither_step_nor_close(serve):
    server, arrived, go_on = serve(), threading.Event(), threading.Event()
    server.before = lambda path, body: (arrived.set(), go_on.wait(10))
    with rollout_on([server]) as rollout:
        rollout.submit(Request(0, PROMPT, 1, 0, 4))
        assert arrived.wait(5)
        assert rollout.step() == [] and rollout.busy
    # The server is still at work, and finds that its caller has hung up.
    (connection,) = server.connections
    assert connection.recv(1, socket.MSG_DONTWAIT) == b""
    go_on.set()


def test_confirming_the_weights_does_not_wait_behind_queued_requests(serve, monkeypatch):
    monkeypatch.setattr(vllm_fleet, "_MAX_CALLS", 1)
    server, go_on = serve(), threading.Event()
    server.before = lambda path, body: go_on.wait(10)
    with rollout_on([server], timeout=30) as rollout:
        rollout.submit(Request(0, PROMPT, 1, 0, 4))
        rollout.confirm()
        assert rollout.step() == []
    go_on.set()


# The connection


def test_calls_share_connections(serve):
    server = serve()
    with rollout_on([server]) as rollout:
        for key in range(3):
            finish(rollout, {key: PROMPT}, 1)
    assert len(server.requests) == 3 and len(server.connections) == 1


def test_passing_failures_are_retried_and_change_nothing(serve):
    server = serve()
    expected = replies_of(server, count=1)
    server.before = failing(COMPLETIONS, (503, "busy"), ())
    assert replies_of(server, count=1) == expected
    assert len(server.rollout_bodies) == 4


@pytest.mark.parametrize(
    ("status", "tries", "message"), [(503, 3, "Cannot reach .*status 503: why"), (400, 1, "status 400: why")]
)
def test_retries_are_bounded(serve, status, tries, message):
    server = serve()
    server.before = failing(COMPLETIONS, *[(status, "why")] * 9)
    with pytest.raises(RunError, match=message):
        replies_of(server, count=1)
    assert len(server.rollout_bodies) == tries


def test_a_silent_server_times_out(serve, tmp_path):
    server, go_on = serve(), threading.Event()
    server.before = lambda path, body: go_on.wait(10)
    with pytest.raises(RunError, match=r"within 0.1 s.*vllm_server_timeout"):
        trainer_on(server, tmp_path, vllm_server_timeout=0.1)
    go_on.set()
    assert len(server.requests) <= 1


def test_neither_proxies_nor_redirects_lead_elsewhere(serve, monkeypatch):
    server, elsewhere = serve(), serve()
    for name in ("http_proxy", "HTTP_PROXY", "all_proxy", "ALL_PROXY"):
        monkeypatch.setenv(name, elsewhere.url)
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    server.before = failing(COMPLETIONS, (307, elsewhere.url + COMPLETIONS))
    with pytest.raises(RunError, match="redirect"):
        replies_of(server, count=1)
    assert server.rollout_bodies and not elsewhere.requests


def test_an_answer_of_another_shape_is_explained(serve):
    server = serve()
    server.before = failing(COMPLETIONS, (200, "hello"))
    with pytest.raises(RunError, match="does not answer /v1/completions as vLLM"):
        replies_of(server, count=1)


@pytest.mark.parametrize("url", ["localhost:8000", "ftp://localhost", "http://", "http://h:port", "http://me:secret@h"])
def test_bad_addresses_are_refused(url):
    with pytest.raises(UsageError, match="vllm_server_base_url must") as refusal:
        base_url(url)
    assert "secret" not in str(refusal.value)


def test_an_openai_style_address_is_understood():
    assert base_url("https://host/vllm/v1/") == "https://host/vllm"


# Training


@pytest.mark.parametrize(("kind", "use_peft"), [("grpo", True), ("grpo", False), ("ppo", False)])
def test_every_server_samples_from_each_steps_weights(serve, tmp_path, kind, use_peft):
    servers = [serve(), serve()]
    options = {"max_steps": 3, "learning_rate": 1e-2, "temperature": 0.7, "use_peft": use_peft}
    trainer = trainer_on(servers, tmp_path, kind, **options)
    spy = Spy(trainer)
    trainer.train()
    log = read_log(tmp_path)
    assert all(line[GAP] < 1e-4 and line["time/sync"] > 0 for line in log)
    # The gap would have shown old weights.
    episode = spy.groups[-1][0].episodes[0]
    assert relative_error(episode.logprobs, own_logprobs(make_model(), episode, 0.7)) > 1e-2
    sync = ["/v1/load_lora_adapter"] if use_peft else ["/pause", "/collective_rpc", "/resume"]
    for server in servers:
        assert len(server.rollout_bodies) == 3 * 4
        paths = [path for path, body in server.requests if "is_checkpoint_format" not in body.get("kwargs", {})]
        assert [path for path in paths if path in sync] == sync * 3


@adapter_or_full
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["fp32", "bf16"])
def test_one_missed_update_is_found_although_rounding_is_larger(serve, tmp_path, use_peft, dtype):
    server = serve(make_model().to(dtype))
    freeze = AfterStep(lambda step: setattr(server, "applies_weights", step < 2))
    trainer = trainer_on(server, tmp_path, max_steps=3, learning_rate=3e-4, use_peft=use_peft, callbacks=[freeze])
    with pytest.raises(RunError, match="stale weights") as error:
        trainer.train()
    log = read_log(tmp_path)
    assert len(log) == 2
    if dtype == torch.bfloat16:
        assert float(str(error.value).partition(" by ")[2].partition(",")[0]) < log[-1][GAP]


@adapter_or_full
def test_updates_that_round_away_on_the_server_are_no_error(serve, tmp_path, use_peft):
    server = serve(make_model().bfloat16())
    model = make_model().bfloat16().float()
    trainer = trainer_on(server, tmp_path, model=model, max_steps=3, learning_rate=1e-9, use_peft=use_peft)
    assert trainer.train().global_step == 3


@pytest.mark.parametrize(("dtype", "rate"), [(torch.bfloat16, 5e-6), (torch.float16, 1e-6)], ids=["bf16", "fp16"])
def test_a_coarser_server_follows_small_updates(serve, tmp_path, dtype, rate):
    server, model = serve(make_model().bfloat16().to(dtype)), make_model().bfloat16().float()
    start, trained = weights_of(model), []
    record = AfterStep(lambda _: trained.append(weights_of(model)))
    trainer_on(server, tmp_path, model=model, max_steps=2, learning_rate=rate, callbacks=[record]).train()
    update, served = trained[0] - start, weights_of(server.model).float() - start
    assert float(served @ update / update.square().sum()) == pytest.approx(1, abs=0.3)


@adapter_or_full
def test_a_session_keeps_the_server_current(serve, tmp_path, use_peft):
    server = serve(logprobs_mode="raw_logprobs")
    options = {"output_dir": tmp_path, "learning_rate": 1e-2, "max_completion_length": 3, "use_peft": use_peft}
    session = make_session(vllm_server_base_url=server.url, **options)
    for _ in range(2):
        session.forward_backward([Target(session.episode("a", "yes"), 1)])
        session.optim_step()
        for episode, *_ in session.sample(["a"]) + session.sample(["b"]):
            assert relative_error(episode.logprobs, own_logprobs(session.model, episode)) < 1e-4
    assert len(server.bodies("/v1/load_lora_adapter" if use_peft else "/pause")) == 2
    with pytest.raises(UsageError, match="--logprobs-mode"):
        session.sample(["a"], temperature=0.5)


def test_a_trainer_that_does_not_repeat_is_not_taken_for_an_update():
    served, agreement = {"a": torch.full((3, 8), -2.0)}, Agreement({"a": 0.15})
    scores = (served["a"] + shift for shift in (0.0, 0.01, 0.02, 0.03, 0.03))
    agreement.check(served, lambda: next(scores))
    agreement.check(served, lambda: next(scores))
    with pytest.raises(RunError, match="stale"):
        agreement.check(served, lambda: next(scores))


@pytest.mark.parametrize(
    ("use_peft", "other", "message"),
    [
        (True, {"seed": 1}, "does not run the trainer's model"),
        (True, {"vocab_size": 2000}, "larger vocabulary"),
        (False, {"rope_parameters": {"rope_type": "default", "rope_theta": 50.0}}, "does not run the trainer's model"),
        (False, {"intermediate_size": 64}, "cannot load this model's weights"),
    ],
)
def test_another_model_is_an_error_before_any_rollout(serve, tmp_path, use_peft, other, message):
    wrong, right = serve(make_model(**other)), serve()
    servers = [wrong, right] if "vocab_size" in other else [right, wrong]
    with pytest.raises(RunError, match=f"{wrong.url} .*{message}"):
        trainer_on(servers, tmp_path, use_peft=use_peft).train()
    assert not right.rollout_bodies and wrong.running.is_set()


def test_an_adapter_is_not_put_on_an_earlier_runs_weights(serve, tmp_path):
    server = serve()
    trainer_on(server, tmp_path / "full").train()
    with pytest.raises(UsageError, match="an earlier run's weights"):
        trainer_on(server, tmp_path / "adapter", use_peft=True)


@pytest.mark.parametrize(("use_peft", "names_weights"), [(True, True), (False, True), (False, False)])
def test_a_restart_during_a_rollout_is_an_error(serve, tmp_path, use_peft, names_weights):
    server = serve()
    server.names_weights = names_weights
    server.before = lambda path, body: "stop_token_ids" in body and len(server.rollout_bodies) > 8 and server.restart()
    with pytest.raises(RunError, match="no longer holds this run's weights"):
        trainer_on(server, tmp_path, max_steps=2, use_peft=use_peft).train()
    assert len(read_log(tmp_path)) == 1


@pytest.mark.parametrize("during", ["sync", "rollout"])
def test_a_dying_server_costs_no_finished_step(serve, tmp_path, during):
    options = {"max_steps": 3, "save_steps": 50, "use_peft": during == "sync"}
    unbroken = trainer_on(serve(), tmp_path / "unbroken", **options)
    unbroken.train()

    def hang_up(path, body):
        if len(server.rollout_bodies) > 2 * 8 + 3:
            raise Failure

    server = serve()
    server.before = hang_up
    kill = AfterStep(lambda step: during == "sync" and step == 2 and server.stop())
    with pytest.raises(RunError, match=f"Cannot reach the vLLM server at {server.url}"):
        trainer_on(server, tmp_path / "broken", callbacks=[kill], **options).train()
    fresh = serve()
    resumed = trainer_on(fresh, tmp_path / "broken", **options)
    resumed.train(resume_from_checkpoint=True)
    assert len(fresh.rollout_bodies) == 8
    assert flat_weights(resumed).equal(flat_weights(unbroken))


def test_a_load_whose_answer_was_lost_counts(serve, tmp_path):
    server = serve()
    server.after = failing("/v1/load_lora_adapter", ())
    trainer_on(server, tmp_path, use_peft=True).train()
    assert len(server.bodies("/v1/load_lora_adapter")) == 2


@pytest.mark.parametrize(("names_weights", "questions"), [(True, 0), (False, 2)], ids=["0.36", "0.32"])
def test_no_completion_costs_a_second_request(serve, tmp_path, names_weights, questions):
    server = serve()
    server.names_weights = names_weights
    trainer_on(server, tmp_path, max_steps=2).train()
    assert len(server.bodies("/weight_info")) == 2 * questions


# Sampling ahead


def sampled(server, count):
    """Waits until the server has had this many of the rollouts' requests."""
    return eventually(lambda: len(server.rollout_bodies) >= count)


@adapter_or_full
def test_the_server_samples_during_the_update_and_replies_outlast_a_sync(serve, tmp_path, use_peft):
    class Twice:
        def reset(self):
            self.turn = 0

        def on_reply(self, text):
            self.turn += 1
            return Feedback("More.", reward=len(text), done=self.turn == 2)

    server, updating, synced = serve(), threading.Event(), threading.Event()
    second = rollout_seed(42, 1), rollout_seed(42, 2)
    # The first turn of one episode in each of the second and third steps.
    held = {
        derive_seed(derive_seed(derive_seed(seed, 0), 0), 1): gate for seed, gate in zip(second, (updating, synced))
    }
    server.before = lambda path, body: body.get("seed") in held and held[body["seed"]].wait(60)

    class Gates(TrainerCallback):
        def on_pre_optimizer_step(self, args, state, control, **_):
            if state.global_step == 0:
                assert len(server.rollout_bodies) < 2 * 2 * 2
                updating.set()
                assert sampled(server, 2 * 2 * 2)  # A second turn has begun in this update.

    def after(path, body):
        if len(server.bodies("/v1/load_lora_adapter" if use_peft else "/resume")) == 3:
            synced.set()

    options = {"environment_factory": Twice, "max_completion_length": 60, "max_turn_length": 2, "use_peft": use_peft}
    options |= {"prompts_per_step": 1, "num_generations": 2, "max_steps": 3, "max_staleness": 1, "learning_rate": 1e-2}
    server.after = after
    trainer_on(server, tmp_path, "ppo", callbacks=[Gates()], **options).train()
    log = read_log(tmp_path)
    assert [(step["staleness"], step["episodes/mean_turns"]) for step in log] == [(0, 2), (1, 2), (1, 2)]
    assert log[0][GAP] < 1e-4 < log[1][GAP] and len(server.rollout_bodies) == 3 * 2 * 2
    assert len(server.adapters) == 2 * use_peft
    assert sum("prompt_logprobs" in body for body in server.bodies(COMPLETIONS)) == 3  # the first sync's


@pytest.mark.parametrize("fault", ["dies", "restarts"])
def test_a_server_that_fails_during_an_update_costs_no_finished_step(serve, tmp_path, fault):
    server, updating, before = serve(), threading.Event(), our_threads()
    server.names_weights = False
    third = derive_seed(derive_seed(rollout_seed(42, 2), 0), 0)

    def fail(path, body):
        if body.get("seed") == third and updating.wait(60):
            server.restart()
        if fault == "dies" and updating.is_set():
            raise Failure

    class Strike(TrainerCallback):
        def on_pre_optimizer_step(self, args, state, control, **_):
            if state.global_step == 1:
                updating.set()
                assert eventually(lambda: server.label == "default")

    server.before, options = fail, {"max_steps": 4, "save_steps": 50, "max_staleness": 1}
    with pytest.raises(RunError, match="Cannot reach" if fault == "dies" else "no longer holds"):
        trainer_on(server, tmp_path, callbacks=[Strike()], **options).train()
    assert (tmp_path / "checkpoint-2").is_dir() and eventually(lambda: our_threads() <= before)
    trainer_on(serve(), tmp_path, **options).train(resume_from_checkpoint=True)
    assert [step["step"] for step in read_log(tmp_path)] == [1, 2, 3, 4]


# Start-up


@pytest.mark.parametrize(
    ("settings", "options", "message"),
    [
        ({"logprobs_mode": "raw_logprobs"}, {"temperature": 0.7}, "--logprobs-mode processed_logprobs"),
        ({"logprobs_mode": "raw_logits"}, {}, "--logprobs-mode processed_logprobs"),
        ({"max_lora_rank": None}, {"use_peft": True}, "--enable-lora"),
        ({}, {"use_peft": True, "lora_r": 17}, "--max-lora-rank of at least 17"),
        ({}, {"use_peft": True, "max_staleness": 3}, "--max-loras of at least 4"),
        ({}, {"peft_config": LoraConfig(use_dora=True)}, "only plain LoRA"),
        ({}, {"peft_config": LoraConfig(modules_to_save=["lm_head"])}, "lm_head.* is trained"),
        ({"context": 20}, {"max_completion_length": 18}, "--max-model-len"),
    ],
)
def test_what_the_server_lacks_is_named(serve, tmp_path, settings, options, message):
    with pytest.raises(UsageError, match=message):
        trainer_on(serve(**settings), tmp_path, **options).train()


def test_a_server_outside_development_mode_is_named(serve, tmp_path):
    server = serve()
    server.before = failing("/server_info", (404, "Not Found"))
    with pytest.raises(UsageError, match="VLLM_SERVER_DEV_MODE=1"):
        trainer_on(server, tmp_path)


# The folder


@adapter_or_full
def test_an_unshared_folder_is_an_error_that_the_server_survives(serve, tmp_path, use_peft):
    server = serve()
    server.sees_files = False
    with pytest.raises(UsageError, match=r"cannot read .*vllm_weights\. Set vllm_weights_dir"):
        trainer_on(server, tmp_path, use_peft=use_peft).train()
    assert server.model is not None and not server.rollout_bodies


def test_a_folder_that_cannot_be_written_is_named(serve, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(RunError, match="Cannot write weights for vLLM"):
        trainer_on(serve(), tmp_path / "run", vllm_weights_dir=str(tmp_path / "file")).train()


@adapter_or_full
def test_only_this_runs_old_weights_are_pruned(serve, tmp_path, monkeypatch, use_peft):
    monkeypatch.chdir(tmp_path)
    server, shared, options = serve(), Path("shared"), {"vllm_weights_dir": "shared", "use_peft": True}
    neighbour = trainer_on(server, "neighbour", **options)
    neighbour.session.sampler.engine.load_weights()
    (shared / "notes").mkdir()
    others = set(shared.iterdir()), set(server.adapters)
    killed = trainer_on(server, "run", **options)
    killed.session.sampler.engine.load_weights()

    def own_counts():
        assert others[0] <= set(shared.iterdir()) and others[1] <= set(server.adapters)
        return len(list(shared.iterdir())) - 2, len(server.adapters) - 1

    counts = []
    count = AfterStep(lambda step: counts.append(own_counts()))
    trainer_on(server, "run", max_steps=2, callbacks=[count], **options | {"use_peft": use_peft}).train()
    assert counts == [(use_peft, use_peft)] * 2
    gc.collect()
    assert own_counts() == (0, 0)


@pytest.mark.parametrize("family", ["gpt2", "qwen3_moe"])
def test_full_weights_are_a_checkpoints_in_the_servers_precision(tmp_path, family):
    model = make_model(family).bfloat16().float()
    weights = vllm_export.gather_weights(Network.of(model, torch.float32), torch.bfloat16, adapter=False, keep=True)
    vllm_export.write_full(tmp_path / "ours", model, weights)
    model.bfloat16().save_pretrained(tmp_path / "theirs")
    ours, theirs = (load_file(tmp_path / name / "model.safetensors") for name in ("ours", "theirs"))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


@adapter_or_full
def test_episodes_of_several_turns(serve, tmp_path, use_peft):
    class Thrice:
        def reset(self):
            self.turn = 0
            return "Go."

        def on_reply(self, text):
            self.turn += 1
            return Feedback("More.", reward=len(text), done=self.turn == 3)

    options = {"environment_factory": Thrice, "max_completion_length": 60, "max_turn_length": 2, "max_steps": 2}
    trainer_on(serve(), tmp_path, "ppo", use_peft=use_peft, prompts_per_step=1, **options).train()
    assert [(step["episodes/mean_turns"], step[GAP] < 1e-4) for step in read_log(tmp_path)] == [(3, True)] * 2
