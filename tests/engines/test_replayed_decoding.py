"""The GPU's way to decode: its kernels in Triton's interpreter, and its graphs replayed from a tape of operators."""

import gc
import random
from collections import Counter
from contextlib import closing, contextmanager
from unittest.mock import MagicMock

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch.overrides import TorchFunctionMode

from llmrl.engines.builtin import checks, fused, graphs
from llmrl.engines.builtin import engine as builtin
from llmrl.engines.builtin.fused import FusedLayout
from llmrl.engines.builtin.graphs import Graphs
from llmrl.engines.builtin.pool import Pool
from llmrl.engines.builtin.portable import PortableLayout
from llmrl.engines.drawing import draw
from llmrl.engines.protocol import Request, Sampling
from llmrl.models.attention.fused import FusedTreeLayout
from llmrl.models.hardware import default_device
from llmrl.types import Tree
from tests.engines.test_engines import FEW_STOPS, PROMPTS, converse, generator_for, ids_of, sample, sampler_error
from tests.models.test_fused_attention import CPU, KINDS
from tests.recording import TapeRecorder, interpreted
from tests.tiny import PACKED, make_model, relative_error


@interpreted
@pytest.mark.parametrize("programs", [1, 24], ids=["whole rows", "split rows"])
@pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)
def test_the_kernel_equals_the_portable_path(monkeypatch, kind, programs):
    monkeypatch.setattr(fused, "_PROGRAMS", programs)
    ways = (FusedLayout.of, 16), (PortableLayout, 64)
    for pair in zip(*(checks.attended(way, Pool({0: kind}, size, torch.float32, CPU)) for way, size in ways)):
        assert relative_error(*pair) < 1e-5


def replaying(monkeypatch, model, record, sizes=(2, 4), **options):
    """A generator that decodes as on a GPU, and has made its start-up checks."""
    monkeypatch.setattr(graphs, "_SIZES", sizes)
    monkeypatch.setattr(fused, "_PROGRAMS", 1)
    with monkeypatch.context() as patch:
        patch.setattr(builtin, "recorder_for", lambda device: record)
        patch.setattr(builtin, "has_kernels", lambda device: True)
        patch.setattr(builtin, "kernel_agrees", lambda *_: True)
        generator = generator_for(model, **options)
        generator.sampler.engine._budget.rows = sizes[-1]
        generator.generate(["x"], max_completion_length=1)
    return generator


def one_head(family="llama", **overrides):
    """The interpreter's time goes by the number of key heads."""
    return make_model(family, num_key_value_heads=1, pad_token_id=None, **overrides)


@interpreted
@pytest.mark.parametrize("family", ["gemma2", "qwen3_moe"])
def test_replay_gives_the_portable_samples_and_is_recorded_once(monkeypatch, family):
    model, record = one_head(family), TapeRecorder()
    generator = replaying(monkeypatch, model, record)
    options = {"num_generations": 2, "max_completion_length": 7, "temperature": 0.8}
    record.replays = 0
    episodes = sample(generator, PROMPTS[:3], **options)
    assert ids_of(episodes) == ids_of(sample(generator_for(model), PROMPTS[:3], **options))
    assert sampler_error(model, episodes, 0.8) < 1e-4
    assert {episode.finish for episode in episodes} == {"stop", "length"}
    assert ids_of(sample(generator, ["x"], top_k=1, **options)) == ids_of(
        sample(generator_for(model), ["x"], **options | {"temperature": 0})
    )
    # The layers and the draw, for each of two sizes.
    assert record.recordings == 4 and record.replays >= 14


@interpreted
def test_graphs_follow_weights_that_move(monkeypatch):
    model, record = one_head(num_hidden_layers=1), TapeRecorder()
    generator = replaying(monkeypatch, model, record)
    # As sharding does for each rollout.
    model.model.norm.weight.data = 2 * model.model.norm.weight.data
    assert sampler_error(model, sample(generator, ["x"], max_completion_length=3)) < 1e-4
    assert record.recordings == 8


@pytest.fixture
def no_attention(monkeypatch):
    """Leaves the kernels out, and the check that would notice."""
    monkeypatch.setattr(FusedLayout, "attend", lambda self, layer, query, *_: query)
    monkeypatch.setattr(builtin, "graphs_agree", lambda *_: True)


def test_graphs_follow_an_adapter_that_moves_and_has_no_copy(monkeypatch, no_attention):
    monkeypatch.setattr("llmrl.models.fast.linear.working_memory", lambda device: 0)
    model, record = get_peft_model(one_head(num_hidden_layers=1), LoraConfig()), TapeRecorder()
    generator = replaying(monkeypatch, model, record, sizes=(2,))
    weight = next(weight for weight in model.parameters() if weight.requires_grad)
    weight.data = weight.data.clone()
    generator.generate(["x"], max_completion_length=1)
    assert record.recordings == 4


def test_no_garbage_is_collected_while_cuda_records(monkeypatch):
    cuda, collecting = MagicMock(), []
    with monkeypatch.context() as patch:
        patch.setattr(torch, "cuda", cuda)
        graphs.recorder_for(torch.device("cuda"))(lambda: collecting.append(gc.isenabled()))
    assert collecting == [True, True, False] and gc.isenabled()


def test_a_launched_process_runs_its_kernels_on_its_own_gpu(monkeypatch):
    cuda = MagicMock()
    monkeypatch.delenv("ACCELERATE_USE_CPU")
    monkeypatch.setenv("LOCAL_RANK", "1")
    with monkeypatch.context() as patch:
        patch.setattr(torch, "cuda", cuda)
        assert default_device() == torch.device("cuda", 1)
    cuda.set_device.assert_called_once_with(torch.device("cuda", 1))


@interpreted
def test_kernels_launch_on_their_tensors_gpu_from_any_thread(monkeypatch):
    current, launches = [], []

    @contextmanager
    def device_of(tensor):
        current.append(tensor.device)
        yield
        current.pop()

    monkeypatch.setattr(torch.cuda, "device_of", device_of)
    monkeypatch.setattr(
        "triton.runtime.interpreter.InterpretedFunction.run", lambda *_, **__: launches.append([*current])
    )
    kind, states = KINDS["plain"], torch.zeros(1, 1, 16)
    checks.attended(FusedLayout.of, Pool({0: kind}, 16, torch.float32, CPU))
    layout = FusedTreeLayout(Tree(torch.tensor([0]), torch.tensor([1])), CPU)
    layout.attend(0, states[None], states, states, kind.scoring)
    assert launches == [[CPU]] * 6


@pytest.mark.parametrize("family", PACKED)
def test_a_step_of_any_family_can_be_recorded(monkeypatch, family, no_attention):
    record = TapeRecorder()
    replaying(monkeypatch, make_model(family, pad_token_id=None), record, sizes=(2,))
    assert record.recordings == record.replays == 2


@pytest.mark.parametrize("budget", [None, 130])
def test_rows_wait_for_tools_and_join_while_a_step_is_in_flight(monkeypatch, budget, no_attention):
    model = make_model()
    ahead = replaying(monkeypatch, model, lambda step: step, sizes=(2, 4, 16), max_cache_tokens=budget)
    texts, logprobs = converse(ahead.sampler.engine)
    expected_texts, expected = converse(replaying(monkeypatch, model, None, sizes=(16,)).sampler.engine)
    assert texts == expected_texts
    assert relative_error(logprobs, expected) < 1e-5


class HostReads(TorchFunctionMode):
    count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.count += function.__name__ in ("tolist", "item", "numpy", "__bool__", "__int__", "__float__", "__index__")
        return function(*args, **(kwargs or {}))


def test_counts_of_a_queued_rollout(monkeypatch, no_attention):
    counts, fills = Counter(), []

    def record(step):
        counts["recordings"] += 1
        return lambda: None

    generator = replaying(monkeypatch, make_model(), record, graphs._SIZES[:8], max_cache_tokens=40_000)
    reserve, launch, draw_length = Pool.reserve, Graphs.launch, random.Random(0)
    monkeypatch.setattr(Pool, "reserve", lambda *arguments: counts.update(["pools"]) or reserve(*arguments))
    lengths = {}

    def finish(self, ids, max_tokens):
        if len(ids) == 1:
            lengths[id(ids)] = min(draw_length.lognormvariate(5.5, 1), max_tokens)
        return "stop" if len(ids) >= lengths[id(ids)] else None

    def counting_launch(self, plan, *others):
        counts.update(steps=1, rows=len(plan.ids))
        if counts["steps"] % 20 == 0:
            size = FusedLayout.page_size
            filled = {}
            for pages, last in zip(plan.pages, plan.starts):
                filled |= dict.fromkeys(pages, size) | {pages[-1]: last % size + 1}
            held = rollout._scheduler.pages
            fills.append((sum(filled.values()), size * (held.capacity - held.free)))
        return launch(self, plan, *others)

    monkeypatch.setattr(Sampling, "finish", finish)
    monkeypatch.setattr(Sampling, "may_stop", lambda self, token: True)
    monkeypatch.setattr(Graphs, "launch", counting_launch)
    counts.clear()
    replies, queued = [], []
    with closing(generator.sampler.engine.start(Sampling(1.0, 0, 1.0, frozenset(), (), str))) as rollout:
        for key in range(32 * 8):
            rollout.submit(Request(key, (5,) * 30 + (key // 8 + 6,) * 160, 1024, key, 1214))
        with HostReads() as reads:
            while rollout.busy:
                for reply in rollout.step():
                    replies.append(reply)
                    rollout.release(reply.key)
                queued.append(len(rollout._scheduler._waiting))

    assert len(replies) == 256 and max(len(reply.ids) for reply in replies) == 1024 and max(queued) > 0
    assert counts["pools"] == 1 and counts["recordings"] == 0
    assert reads.count == counts["steps"]
    # A reply that stops is in one more step, which was launched before its last token was read.
    assert counts["rows"] <= sum(len(reply.ids) + 1 for reply in replies)
    assert sum(filled for filled, _ in fills) >= 0.85 * sum(held for _, held in fills)


def stale(step):
    step()
    return lambda: None


DYNAMIC_ROPE = {"rope_parameters": {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}}


@interpreted
@pytest.mark.parametrize(
    ("settings", "record", "reason"), [({}, stale, "differ"), (DYNAMIC_ROPE, TapeRecorder(), "wait for the device")]
)
def test_plain_steps_take_over_from_graphs(monkeypatch, caplog, settings, record, reason):
    model = one_head(num_hidden_layers=1, stop_ids=FEW_STOPS, **settings)
    assert sampler_error(model, sample(replaying(monkeypatch, model, record), ["x"], max_completion_length=3)) < 1e-4
    assert caplog.text.count("Not using CUDA graphs") == 1
    assert reason in caplog.text


@interpreted
def test_graphs_that_read_the_wrong_keys_fail_their_check(monkeypatch, caplog):
    columns_of = graphs.columns_of

    def first_key_only(*arguments):
        columns, pages = columns_of(*arguments)
        return columns._replace(stops=columns.stops * 0 + 1), pages

    monkeypatch.setattr(graphs, "columns_of", first_key_only)
    replaying(monkeypatch, one_head(num_hidden_layers=1), lambda step: step, sizes=(4,))
    assert "Not using CUDA graphs" in caplog.text and "differ" in caplog.text


def test_the_portable_path_takes_over_from_a_wrong_kernel(monkeypatch, caplog, no_attention):
    monkeypatch.setattr(builtin, "has_kernels", lambda device: True)
    model = make_model()
    assert sampler_error(model, sample(generator_for(model))) < 1e-4
    assert "Not using the fused kernel for sampling" in caplog.text


def test_rounding_in_a_parallel_sum_draws_no_token_that_was_ruled_out(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "cumsum", lambda self, dim: torch.cumsum(self + 1e-6, dim))
    tokens, _ = draw(torch.tensor([[2.0, 1, 0, 0]]), torch.zeros(1), Sampling(1.0, 2, 1.0, frozenset(), (), str))
    assert tokens.tolist() == [0]
