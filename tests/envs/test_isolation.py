"""Whatever users' code does to its data, the global generators or the process stays with its own call."""

import asyncio
import random
import sys
import threading
import time

import numpy as np
import pytest
import torch

from llmrl import RunError
from tests.envs.test_episodes import Game, explore, game_options, scripted
from tests.tiny import low_ids, make_trainer, read_log

GENERATORS = {
    "random": (random.seed, random.random),
    "numpy": (np.random.seed, np.random.random),
    "torch": (torch.manual_seed, lambda: torch.rand(()).item()),
}


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize("generator", GENERATORS)
def test_a_reset_that_seeds_a_global_generator_gives_its_group_one_task(tmp_path, generator, is_async):
    set_seed, draw = GENERATORS[generator]
    made, closed, scored = [], [], []

    class Seeding:
        def __init__(self):
            made.append(self)

        def reset(self, seed):
            set_seed(seed)
            time.sleep(0.002)  # lets other threads in
            self.seed, self.drawn = seed, [draw()]
            return "Go."

        def on_reply(self, text):
            self.drawn.append(draw())

        def close(self):
            closed.append(self)

    class AsyncSeeding(Seeding):
        async def reset(self, seed):
            set_seed(seed)
            await asyncio.sleep(0.002)
            self.seed, self.drawn = seed, [draw()]
            return "Go."

    def reward(environments):
        scored.extend(environments)
        return [0] * len(environments)

    explore(make_trainer(tmp_path, **game_options(AsyncSeeding if is_async else Seeding, rewards=reward)))
    assert len(scored) == 8 and set(closed) == set(made)
    for environment in scored:
        set_seed(environment.seed)
        assert environment.drawn == [draw(), draw()]


def test_resets_overlap_if_they_seed_no_global_generator(tmp_path):
    meeting = threading.Barrier(8, timeout=20)

    class Slow(Game):
        def reset(self, seed):
            for _, draw in GENERATORS.values():
                draw()
            np.random.default_rng(seed).random()
            random.Random(seed).random()
            meeting.wait()
            return super().reset(seed)

    assert explore(make_trainer(tmp_path, **game_options(Slow))).metrics["episodes/ended_by_error"] == 0


def test_reset_gets_its_own_row(tmp_path):
    class Greedy(Game):
        def reset(self, prompt, tests):
            prompt.clear()
            return super().reset(tests.pop())

    rows = [{"prompt": [{"role": "user", "content": "Go. "}], "tests": [1, 2]}]
    groups = explore(make_trainer(tmp_path, **game_options(Greedy, rows=rows))).groups
    prompts = [episode.opening(group.task).prompt for group in groups for episode in group.episodes]
    assert prompts == [[{"role": "user", "content": "Go. Game 2"}]] * 8 and rows[0]["tests"] == [1, 2]


def take(items: list[int]) -> int:
    """Takes the last.

    Args:
        items: Numbers.
    """
    return items.pop()


async def leave() -> str:
    """Exits."""
    sys.exit(0)


def test_a_tool_changes_neither_the_record_of_its_call_nor_the_process(tmp_path):
    turns = [("leave", "{}"), ("take", '{"items": [1, 2]}'), "Done."]
    trainer = scripted(tmp_path, [turns, ["No."]], tools=[take, leave], tool_timeout=10.0)
    messages = explore(trainer).groups[0].episodes[0].messages
    assert "SystemExit(0)" in messages[1]["content"] and messages[3]["content"] == "2"
    assert messages[2]["tool_calls"][0]["function"]["arguments"] == {"items": [1, 2]}


def rows_that_exit():
    yield {"prompt": "Go."}
    sys.exit(0)


async def reset_that_exits(self):
    sys.exit(0)


@pytest.mark.parametrize(
    "options",
    [
        {"rows": rows_that_exit},
        {"rows": lambda: sys.exit(0)},
        game_options(lambda: sys.exit(0)),
        game_options(type("Quits", (Game,), {"reset": reset_that_exits, "close": lambda self: sys.exit(0)})),
    ],
)
def test_exiting_is_an_error(tmp_path, options):
    with pytest.raises(RunError, match=r"SystemExit\(0\)"):
        make_trainer(tmp_path, tool_timeout=10.0, **options).train()


def test_a_generator_may_reuse_its_row(tmp_path):
    def rows():
        row = {}
        for row["prompt"] in "ab":
            yield row

    assert [group.task.prompt for group in explore(make_trainer(tmp_path, rows=rows)).groups] == ["a", "b"]


def test_a_run_outlives_a_reward_that_fails_once_and_logs_the_retry(tmp_path):
    failures = [ConnectionError()]

    def flaky(completion_ids):
        if failures:
            raise failures.pop()
        return low_ids(completion_ids)

    make_trainer(tmp_path, rewards=flaky, max_steps=2).train()
    assert [(step.get("rewards/retries"), step["rewards/unscored"]) for step in read_log(tmp_path)] == [
        (1, 0),
        (None, 0),
    ]
