import asyncio
import signal
import threading
import time

import numpy as np
import pytest
import torch
from trl import rewards as trl_rewards

from llmrl import RunError, UsageError
from llmrl.rewards.loading import load_rewards
from llmrl.rewards.scoring import Scorer
from llmrl.types import Episode, Task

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
