import asyncio
import signal
import sys
import threading
import time
from itertools import batched

import numpy as np
import pytest
import torch
from transformers import TrainerState
from trl import rewards as trl_rewards

from llmrl import RunError, UsageError
from llmrl.errors import RewardError, Terminated
from llmrl.rewards.loading import load_rewards
from llmrl.rewards.scoring import Scorer
from llmrl.runs.signals import Interrupts
from llmrl.types import Episode, Interaction, Task

CHAT = [{"role": "user", "content": "1 + 1?"}]


def rows(texts=("a", "b", "c", "d"), prompt="Question {}"):
    return [
        (
            Task(
                row,
                prompt.format(row) if isinstance(prompt, str) else prompt,
                f"Question {row}",
                (1,),
                {"solution": "2"},
            ),
            Episode((1,), (5, 6), (0, 1), (0.0, 0.0), [{"role": "assistant", "content": text}], "stop"),
        )
        for row, text in enumerate(texts, 1)
    ]


def totals(rewards, weights=None, timeout=60, failures=0, on=None):
    scores, _ = Scorer(load_rewards(rewards, weights), timeout, failures).score(on or rows(), None)
    return [score.reward for score in scores]


def test_trls_contract():
    seen = {}

    def reward(prompts, completions, **kwargs):
        seen.update(kwargs, prompts=prompts, completions=completions, thread=threading.current_thread())
        kwargs["log_metric"]("mine", 3)
        kwargs["log_extra"]("note", ["kept"])
        return [1]

    (score,), logged = Scorer(load_rewards(reward, None), 60, 0).score(rows(["two"], CHAT), "state")
    assert (seen["prompts"], seen["completions"]) == ([CHAT], [[{"role": "assistant", "content": "two"}]])
    assert (seen["texts"], seen["completion_ids"], seen["solution"]) == (["two"], [[5, 6]], ["2"])
    assert (seen["trainer_state"], seen["thread"]) == ("state", threading.main_thread())
    assert (logged, score.extras) == ({"mine": [3]}, {"note": "kept"})
    assert totals(lambda completions: [len(text) for text in completions]) == [1] * 4


def test_none_drops_a_term_and_all_none_leaves_a_row_unscored():
    rewards = [lambda texts: [1, None, 1, None], lambda texts: [1, 1, None, None]]
    assert totals(rewards, [2.0, 0.5]) == [2.5, 0.5, 2, None]


@pytest.mark.parametrize(
    "result",
    [
        [1, 0, 1, 0],
        (True, False, np.True_, False),
        torch.tensor([1, 0, 1, 0]),
        list(torch.tensor([1.0, 0, 1, 0])),
        np.array([1, 0, 1, 0]),
    ],
)
def test_kinds_of_numbers(result):
    assert totals(lambda texts: result) == [1, 0, 1, 0]


@pytest.mark.parametrize(
    ("result", "message"),
    [([0, float("nan"), 0, 0], "nan for row 2"), (1.0, "each of 4"), ([1], "each of 4"), (["1"] * 4, "'1' for row 1")],
)
def test_bad_results_name_the_function_and_row(result, message):
    def judge(texts):
        return result

    with pytest.raises(RunError, match=f"judge.*{message}"):
        totals(judge)


def fails_on_c(texts):
    return [1 / (text != "c") for text in texts]


def test_a_failure_is_traced_to_its_row():
    with pytest.raises(RunError, match=r"fails_on_c failed on row 3 .*Question 3.*ZeroDivisionError"):
        totals(fails_on_c)


def test_failures_may_be_left_unscored_up_to_a_rate():
    assert totals([fails_on_c, lambda texts: [1] * len(texts)], failures=0.25) == [2, 2, None, 2]
    with pytest.raises(RunError, match="passed max_reward_failure_rate"):
        totals(fails_on_c, failures=0.2)


def spins(texts):
    signal.alarm(0)  # as math-verify does when its own timeout ends
    while True:
        try:  # noqa: SIM105
            sum(range(1000))
        except Exception:
            pass


async def sleeps_async(texts):
    await asyncio.sleep(3600)


@pytest.mark.parametrize("reward", [spins, lambda texts: time.sleep(3600), sleeps_async])
def test_a_reward_that_never_returns_is_interrupted(reward):
    with pytest.raises(RunError, match=r"no result after 0\.1 s.*reward_timeout"):
        totals(reward, timeout=0.1)


def test_async_rewards_run_together_even_under_a_running_loop():
    meeting = asyncio.Barrier(2)

    async def waits_for_the_other(texts):
        await meeting.wait()
        return [1] * len(texts)

    async def notebook():
        return totals([waits_for_the_other] * 2, timeout=20)

    assert asyncio.run(notebook()) == [2] * 4


def test_trls_stock_rewards_run_unchanged():
    chats = rows([r"<think>hm</think> \boxed{2}", r"\boxed{3}"], CHAT)
    assert totals(trl_rewards.accuracy_reward, on=chats) == [1, 0]
    assert totals("trl.rewards:think_format_reward", on=chats) == [1, 0]
    assert totals(trl_rewards.get_soft_overlong_punishment(2, 2), on=chats) == [-1, -1]


def test_rewards_by_name_with_arguments(tmp_path):
    (tmp_path / "mine.py").write_text("def constant(texts, value=0, **kwargs):\n    return [value] * len(texts)\n")
    mine = {"name": f"{tmp_path}/mine.py:constant", "args": {"value": 10}}
    assert totals([mine, {"name": "regex_reward", "args": {"pattern": "[ab]"}}]) == [11, 11, 10, 10]


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("math_rewrd", "Did you mean math_reward"),
        ("missing.py:f", "no such file"),
        ("json:lods", "Did you mean loads"),
        ("my/rewards.py", "file.py:function"),
        ({"name": "regex_reward", "args": {"patern": "a"}}, "Did you mean pattern"),
        (3, "must be a function"),
    ],
)
def test_bad_names(spec, message):
    with pytest.raises(UsageError, match=message):
        load_rewards(spec, None)


def test_a_plain_wrapper_around_an_async_reward_is_awaited():
    async def ones(texts):
        return [1] * len(texts)

    assert totals(lambda texts: ones(texts)) == [1] * 4


def grouped(*groups, columns=None):
    """Each group is a string, with a letter for each reply. `!` is an episode that failed in its environment."""
    made = []
    for row, letters in enumerate(groups, 1):
        task = Task(row, "Q", f"Question {row}", (1,), columns or {})
        for letter in letters:
            interaction = Interaction(task, None, 0, 0, "KeyError" if letter == "!" else None)
            turns = [{"role": "assistant", "content": letter}]
            made.append((task, Episode((1,), (5,), (0,), (0.0,), turns, "stop", interaction=interaction)))
    return made


def grade(rewards, on, rate=0, total=None, state=None, timeout=60):
    scorer = Scorer(load_rewards(rewards, None), timeout, rate)
    return scorer.grade_share(on, state, (), group_size=2, total=total or len(on))


def rewards_of(grades):
    return [score.reward for score in grades.scores]


class Ranker:
    """Ranks pairs of replies, and fails on its first calls and on the letter x."""

    def __init__(self, failures=0):
        self.failures, self.calls = failures, []

    def __call__(self, texts, log_metric, log_extra):
        self.calls.append("".join(texts))
        log_metric("call", len(self.calls))
        log_extra("call", [len(self.calls)] * len(texts))
        if len(self.calls) <= self.failures or "x" in texts:
            raise ConnectionError("busy")
        return [text == max(pair) for pair in batched(texts, 2, strict=True) for text in pair]


@pytest.mark.parametrize("rate", [0, 0.5])
def test_the_same_call_is_retried_and_the_failed_one_leaves_nothing(rate):
    ranker = Ranker(failures=1)
    grades = grade(ranker, grouped("ab", "dc"), rate)
    assert (ranker.calls, rewards_of(grades), grades.retries) == (["abdc"] * 2, [0, 1, 1, 0], 1)
    assert grades.metrics["call"] == [2] and [score.extras for score in grades.scores] == [{"call": 2}] * 4


def test_a_lasting_failure_is_narrowed_down_by_whole_groups():
    ranker = Ranker()
    grades = grade(ranker, grouped("ab", "cx"), 0.5)
    assert ranker.calls == ["abcx"] * 3 + ["ab", "cx"]
    assert (rewards_of(grades), grades.metrics["rewards/failed"]) == ([0, 1, None, None], [0, 0, 1, 1])
    with pytest.raises(RewardError, match=r"row 2 .*'c', 'x'.*ConnectionError"):
        grade(Ranker(), grouped("ab", "cx"))


def test_a_call_that_hangs_once_is_retried():
    waits = [0, 3600]

    async def judge(texts):
        await asyncio.sleep(waits.pop())
        return [1] * len(texts)

    assert rewards_of(grade(judge, grouped("ab"), timeout=1)) == [1, 1]


def test_the_failure_rate_counts_over_all_ranks():
    scorer = Scorer([], 60, 0.25)
    sound, failing = (grade(Ranker(), grouped("ab", last), 0.25, total=8) for last in ("cd", "cx"))
    scorer.require_few_failures([sound, failing])
    with pytest.raises(RewardError, match=r"row 2 .*passed max_reward_failure_rate"):
        scorer.require_few_failures([failing, failing])


def test_a_failed_episode_keeps_its_place_in_its_group():
    ranker = Ranker()
    grades = grade(ranker, grouped("!a", "bc", "!!", "de"))
    assert (ranker.calls, rewards_of(grades)) == (["bcde", "!a"], [None, 1, 0, 1, None, None, 0, 1])


def test_a_reward_that_trips_over_a_failed_episode_costs_only_that_group():
    assert rewards_of(grade(lambda truncated: [1 / (not cut) for cut in truncated], grouped("!a", "bc"))) == (
        [None, None, 1, 1]
    )


def test_no_reward_changes_what_another_sees():
    def greedy(tests, table, trainer_state):
        trainer_state.log_history.append({})
        for array in table:
            array += 1
        return [len(own.pop()["cases"].pop()) + len(own) + array[0] for own, array in zip(tests, table)]

    columns = {"tests": [{"cases": ["a"]}, {"cases": ["bc"]}], "table": np.zeros(1)}
    state = TrainerState()
    assert rewards_of(grade([greedy, greedy], grouped("ab", columns=columns), state=state)) == [8, 8]
    assert (columns["tests"], state.log_history) == ([{"cases": ["a"]}, {"cases": ["bc"]}], [])


def test_only_what_is_taken_and_can_change_is_copied():
    copied, seen = [], []

    class Costly:
        def __deepcopy__(self, memo):
            copied.append(self)

    def reward(tests, table, lock):
        seen.extend([tests[0][0], table[0], lock[0]])
        return [0, 0]

    columns = {"tests": ["x" * 10_000], "table": np.zeros(10**6), "lock": threading.Lock(), "unused": Costly()}
    grade(reward, grouped("ab", columns=columns))
    assert not copied and seen[0] is columns["tests"][0] and seen[2] is columns["lock"]
    assert np.shares_memory(seen[1], columns["table"]) and not seen[1].flags.writeable


async def exits_async(texts):
    sys.exit(0)


async def exits_in_a_task(texts):
    await asyncio.gather(*map(exits_async, texts))


@pytest.mark.parametrize("reward", [lambda texts: sys.exit(0), exits_async, exits_in_a_task, lambda: exits_async([])])
def test_exiting_is_a_failure_like_any_other(reward):
    async def ones(texts):
        return [1] * len(texts)

    with pytest.raises(RewardError, match=r"row 1 .*SystemExit\(0\)"):
        totals(reward, timeout=10)
    assert totals(ones, timeout=10) == [1] * 4


def test_a_signal_during_a_reward_still_stops_the_run():
    with pytest.raises(Terminated), Interrupts(noted_only=False).caught():
        totals(lambda texts: signal.raise_signal(signal.SIGTERM), failures=1)


def test_a_type_hint_may_name_what_only_a_type_checker_imports():
    def reward(texts: Texts, solution):  # noqa: F821
        return [1.0] * len(texts)

    assert totals(reward) == [1.0] * 4
