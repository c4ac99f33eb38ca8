"""Sampling ahead of the update. tests/engines/test_vllm.py has the same through servers."""

import asyncio
import copy
import os
import random
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch
from transformers import TrainerCallback

from llmrl import UsageError
from llmrl.errors import RewardError
from llmrl.rollout import pipeline
from tests.ahead import ROWS, ages_of, rows_of, unhurried, until_killed, versions_of
from tests.distributed.test_ranks import free_port
from tests.fake_vllm import FakeVllm
from tests.tiny import (
    HELD_OUT,
    Spy,
    flat_gradient,
    low_ids,
    make_model,
    make_trainer,
    own_logprobs,
    read_log,
    relative_error,
    spied_run,
)
from tests.waiting import eventually, our_threads


class Versions(TrainerCallback):
    """The model as it was at the start of each step."""

    def __init__(self):
        self.models = []

    def on_step_begin(self, args, state, control, model, **_):
        self.models.append(copy.deepcopy(model))


@pytest.mark.parametrize(
    ("kind", "family", "staleness", "is_slow"),
    [
        ("grpo", "llama", 1, True),
        ("ppo", "llama", 2, True),
        ("grpo", "bloom", 2, True),
        ("grpo", "llama", 2, False),
        ("grpo", "lfm2", 1, False),
    ],
)
def test_no_token_is_too_old_and_every_group_is_trained_once(tmp_path, monkeypatch, kind, family, staleness, is_slow):
    # So many stragglers that some replies are sure to span an update.
    monkeypatch.setattr(pipeline, "_STRAGGLERS", 0.75)
    versions, before = Versions(), our_threads()
    options = {"rows": ROWS, "max_steps": None, "learning_rate": 1e-2, "max_staleness": staleness}
    options |= unhurried(staleness, 0.2) if is_slow else {"max_completion_length": 24}
    _, spy = spied_run(tmp_path, kind, model=make_model(family), callbacks=[versions], **options)
    assert sorted([*rows for rows in rows_of(spy)]) == list(range(1, 13))
    log, ages = read_log(tmp_path), ages_of(spy, versions.models)
    assert [step["staleness"] for step in log] == [min(step, staleness) for step in range(6)]
    assert 0 < max(map(max, ages)) <= staleness and all(own == sorted(own, reverse=True) for own in ages)
    assert is_slow or any(own[0] > own[-1] for own in ages)
    assert all(0 < log[0][f"wait_time/{side}"] < 1 for side in ("trainer", "sampler"))
    assert eventually(lambda: our_threads() <= before)


@pytest.mark.parametrize("is_slow", [False, True])
def test_with_weights_that_stand_still_the_samples_are_those_of_staleness_0(tmp_path, is_slow):
    """So no reply is shorter, later or missing for being slow, and a reply that is interrupted goes on as it would."""

    def run(staleness):
        options = unhurried(staleness) if is_slow else {"max_completion_length": 24}
        _, spy = spied_run(
            tmp_path / str(staleness), rows=ROWS, max_steps=4, learning_rate=0.0, max_staleness=staleness, **options
        )
        return rows_of(spy), spy.completions, [group.scores for groups in spy.groups for group in groups]

    assert run(2) == run(0)


@pytest.mark.parametrize("cap", [1e6, None])
def test_the_gradient_is_weighted_by_the_policy_that_drew_each_token(tmp_path, cap):
    versions = Versions()
    options = {"trust_region": "none", "sampler_correction_cap": cap, "max_grad_norm": 0.0, "learning_rate": 1e-2}
    _, spy = spied_run(tmp_path, max_steps=2, max_staleness=1, callbacks=[versions], **options)
    model, targets = versions.models[1], spy.targets[1]
    ratios = torch.cat([own_logprobs(model, t.episode) - torch.tensor(t.episode.logprobs) for t in targets]).exp()
    (-ratios * torch.cat([target.advantages for target in targets])).mean().backward()
    assert ratios.log().abs().mean() > 0.05
    assert relative_error(spy.gradients[1], flat_gradient(model.parameters())) < 1e-4


def test_environments_and_async_rewards_go_on_during_the_update(tmp_path):
    updating, sizes, threads = threading.Event(), [], set()

    class Environment:
        def reset(self, prompt):
            self.is_late = "Say 0" not in str(prompt)

        def on_reply(self, text):
            assert not self.is_late or updating.wait(60)

        def get_reward(self):
            return 1.0

    async def judge(completion_ids, environments):
        sizes.append(len(environments))
        return low_ids(completion_ids)

    def plain(texts):
        threads.add(threading.current_thread())
        return [0] * len(texts)

    class During(TrainerCallback):
        def on_pre_optimizer_step(self, args, state, control, **_):
            assert state.global_step or sizes == [4]
            updating.set()
            assert eventually(lambda: sizes == [4, 4])

    options = {"prompts_per_step": 1, "max_steps": 2, "max_staleness": 1, "shuffle_dataset": False}
    options |= {"rewards": [judge, plain], "environment_factory": Environment, "max_completion_length": 200}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pipeline, "_STRAGGLERS", 0)
        make_trainer(tmp_path, rows=ROWS, callbacks=[During()], **options).train()
    assert [step["updates"] for step in read_log(tmp_path)] == [1, 1] and threads == {threading.main_thread()}


def test_an_evaluation_uses_the_current_weights_alone(tmp_path):
    versions, evaluated = Versions(), []
    options = {"eval_dataset": HELD_OUT[:2], "eval_steps": 1, "max_steps": 3, "learning_rate": 1e-2, **unhurried(0)}
    trainer = make_trainer(tmp_path, max_staleness=2, callbacks=[versions], **options)
    collect = type(trainer.loop.collector).collect

    def record(*arguments):
        evaluated.append(collect(*arguments))
        return evaluated[-1]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(type(trainer.loop.collector), "collect", record)
        trainer.train()
    models = [*versions.models, trainer.model]
    found = [{*versions_of(group.episodes[0], models) for group in groups} for groups, _ in evaluated]
    assert found == [{0}, {1}, {2}, {3}]


def test_resampling_takes_further_batches_in_order(tmp_path):
    def ties_on_odd_rows(prompts, completion_ids):
        seen.append(prompts[0])
        return [0 if int(prompts[0][4:-1]) % 2 else reward for reward in low_ids(completion_ids)]

    seen = []
    options = {"prompts_per_step": 1, "max_resamples": 2, "max_steps": 4, "shuffle_dataset": False}
    _, spy = spied_run(tmp_path, rows=ROWS, rewards=ties_on_odd_rows, max_staleness=2, **options)
    assert seen == [row["prompt"] for row in ROWS[:7]] and rows_of(spy) == [[1], [3], [5], [7]]
    assert max(step["staleness"] for step in read_log(tmp_path)) <= 2


def test_a_reward_that_fails_costs_no_finished_step_and_leaves_nothing_running(tmp_path):
    before, opened, calls, is_broken = our_threads(), set(), set(), [True]

    class Environment:
        def reset(self):
            opened.add(self)

        def close(self):
            opened.discard(self)

    async def judge(prompts, completion_ids):
        number = int(prompts[0][0]["content"][4:-1])
        calls.add(asyncio.current_task())
        if is_broken and number == 2:
            raise OSError("down")
        await asyncio.sleep(3600 if is_broken and number > 2 else 0)
        return low_ids(completion_ids)

    options = {"rows": ROWS, "rewards": judge, "environment_factory": Environment, "shuffle_dataset": False}
    options |= {"prompts_per_step": 1, "max_steps": 5, "max_staleness": 2, "save_steps": 100}
    with pytest.raises(RewardError, match="judge failed on row 3"):
        make_trainer(tmp_path, **options).train()
    assert not opened and eventually(lambda: our_threads() <= before and all(call.done() for call in calls))
    assert any(call.cancelled() for call in calls)
    is_broken.clear()
    spy = Spy(trainer := make_trainer(tmp_path, **options))
    trainer.train(resume_from_checkpoint=True)
    assert rows_of(spy) == [[3], [4], [5]]


def test_an_environment_that_seeds_global_generators_is_refused(tmp_path):
    class Seeds:
        def reset(self, seed):
            random.seed(seed)

    with pytest.raises(UsageError, match=r"seeds a global random generator.*max_staleness"):
        make_trainer(tmp_path, environment_factory=Seeds, max_steps=2, max_staleness=1).train()


def python(*arguments):
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    command, root = [sys.executable, *arguments], Path(__file__).parents[2]
    return subprocess.run(command, cwd=root, env=environment, capture_output=True, text=True, timeout=600)


@pytest.mark.long
def test_on_two_ranks_with_replicated_and_with_sharded_weights(tmp_path):
    server = FakeVllm(make_model())
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node", "2", "--master-port", str(free_port())]
    ranks = python(*launcher, "-m", "tests.trainers.ahead_on_ranks", tmp_path, server.url)
    server.stop()
    assert ranks.returncode == 0, ranks.stderr


@pytest.mark.long
def test_after_a_kill_every_row_is_trained_on_once(tmp_path):
    killed = python("-m", "tests.ahead", tmp_path)
    assert killed.returncode == -signal.SIGKILL, killed.stderr
    assert 2 <= len(read_log(tmp_path)) < 6
    until_killed(tmp_path, 0)
    masks = [int(step["rows"]) for step in read_log(tmp_path)]
    assert [mask.bit_count() for mask in masks] == [2] * 6 and sum(masks) == 2**12 - 1
