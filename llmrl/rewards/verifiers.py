"""Rewards that check a reply against the dataset's `answer` column: 1 if right, else 0.

Only what follows the reasoning is graded. A reply that lists several answers is right only if each of them is.
A row whose gold answer cannot be read gets None.
"""

import functools
import math
import numbers
import unicodedata
from collections.abc import Callable, Sequence
from enum import Enum, auto
from typing import Any

from llmrl.errors import UsageError
from llmrl.rewards.choices import lone_option, picked_options
from llmrl.rewards.math_answers import final_answers, gold_answer, plain_number, stated_number
from llmrl.rewards.math_process import LatexComparer
from llmrl.rewards.replies import conclusions, last_tagged

LogMetric = Callable[[str, float], None]
LogExtra = Callable[[str, list[Any]], None]

_LATEX = LatexComparer()


class _Verdict(Enum):
    RIGHT = auto()
    WRONG = auto()
    UNPARSED = auto()
    TIMED_OUT = auto()
    UNREADABLE_GOLD = auto()


def math_reward(
    texts: Sequence[str],
    answer: Sequence[Any],
    rendered_prompts: Sequence[str] | None = None,
    log_metric: LogMetric | None = None,
    log_extra: LogExtra | None = None,
    *,
    timeout: float = 3.0,
) -> list[float | None]:
    """Whether the final answer equals the gold one: a number, LaTeX, or a worked solution such as GSM8K's.

    A comparison is given up after `timeout` seconds of processor time, and its row scores 0.
    """
    if not 0 < timeout < math.inf:
        raise UsageError(f"math_reward: timeout must be a positive number of seconds, not {timeout}.")

    @functools.cache  # The replies of a group often agree, and a timeout should be waited for once.
    def compare(gold: str, guess: str) -> _Verdict:
        gold_number, number = plain_number(gold), stated_number(guess)
        if gold_number is not None and number is not None:
            return _Verdict.RIGHT if number == gold_number else _Verdict.WRONG
        try:
            equal = _LATEX.equal(gold, guess, timeout)
        except TimeoutError:
            return _Verdict.TIMED_OUT
        return {True: _Verdict.RIGHT, False: _Verdict.WRONG, None: _Verdict.UNPARSED}[equal]

    def grade(reply: str, gold: str | None) -> _Verdict:
        if gold is None or compare(gold, gold) is not _Verdict.RIGHT:
            return _Verdict.UNREADABLE_GOLD
        guesses = final_answers(reply)
        if len(guesses) > 1 and plain_number(gold) is None and "," in gold:  # The gold answer is itself a list.
            guesses = [", ".join(guesses)]
        verdicts = (compare(gold, guess) for guess in guesses)
        return next((v for v in verdicts if v is not _Verdict.RIGHT), _Verdict.RIGHT) if guesses else _Verdict.UNPARSED

    replies = conclusions(texts, rendered_prompts)
    verdicts = [grade(reply, gold_answer(gold)) for reply, gold in zip(replies, answer, strict=True)]
    if log_metric:
        log_metric("math_timeouts", verdicts.count(_Verdict.TIMED_OUT))
    return _scores("math", verdicts, log_metric, log_extra)


def exact_match_reward(
    texts: Sequence[str],
    answer: Sequence[Any],
    rendered_prompts: Sequence[str] | None = None,
    log_metric: LogMetric | None = None,
    log_extra: LogExtra | None = None,
    *,
    ignore_case: bool = False,
) -> list[float | None]:
    """Whether the reply, or its `<answer>` element, is the gold text (or one of a list of them), spacing aside."""

    def normalised(values: Sequence[Any]) -> set[str]:
        # NaN, the only value unequal to itself, is how pandas marks a missing answer.
        present = (str(value) for value in values if isinstance(value, str | numbers.Number) and value == value)
        spaced = (" ".join(unicodedata.normalize("NFC", text).split()) for text in present)
        return {text.casefold() if ignore_case else text for text in spaced if text}

    verdicts = [
        _match(normalised(last_tagged(reply) or [reply]), normalised(gold if isinstance(gold, list) else [gold]))
        for reply, gold in zip(conclusions(texts, rendered_prompts), answer, strict=True)
    ]
    return _scores("exact_match", verdicts, log_metric, log_extra)


def multiple_choice_reward(
    texts: Sequence[str],
    answer: Sequence[Any],
    rendered_prompts: Sequence[str] | None = None,
    log_metric: LogMetric | None = None,
    log_extra: LogExtra | None = None,
    *,
    letters: str = "ABCDEFGHIJ",
) -> list[float | None]:
    """Whether the reply picks the gold option, given as one of `letters` or as an integer index from 0."""
    if not isinstance(letters, str) or not letters.isalnum():
        raise UsageError(f"multiple_choice_reward: letters must be a string such as 'ABCD', not {letters!r}.")

    def accepted(gold: Any) -> set[str]:
        option = lone_option(str(gold), letters)
        if option is None and isinstance(gold, numbers.Integral) and not isinstance(gold, bool):
            option = dict(enumerate(letters)).get(int(gold))
        return {option} if option else set()

    verdicts = [
        _match(set(picked_options(reply, letters)), accepted(gold))
        for reply, gold in zip(conclusions(texts, rendered_prompts), answer, strict=True)
    ]
    return _scores("multiple_choice", verdicts, log_metric, log_extra)


def _match(guesses: set[str], accepted: set[str]) -> _Verdict:
    if not accepted:
        return _Verdict.UNREADABLE_GOLD
    if not guesses:
        return _Verdict.UNPARSED
    return _Verdict.RIGHT if guesses <= accepted else _Verdict.WRONG


def _scores(
    name: str, verdicts: list[_Verdict], log_metric: LogMetric | None, log_extra: LogExtra | None
) -> list[float | None]:
    if log_metric:
        log_metric(f"{name}_unreadable_gold", verdicts.count(_Verdict.UNREADABLE_GOLD))
    if log_extra:
        log_extra("unparsed", [verdict is _Verdict.UNPARSED for verdict in verdicts])
    return [None if verdict is _Verdict.UNREADABLE_GOLD else float(verdict is _Verdict.RIGHT) for verdict in verdicts]
