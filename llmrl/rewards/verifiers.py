"""Rewards that check a reply against the dataset's `answer` column: 1 if right, else 0.

Only what follows the reasoning is graded, and only an answer that the reply commits to. A reply that lists several
answers is right only if each of them is. A row whose gold answer cannot be read gets None.
"""

import functools
import numbers
import re
import unicodedata
from collections.abc import Iterator, Sequence
from typing import Any

from llmrl.errors import UsageError
from llmrl.rewards.choices import lone_option, marked_options, option_with_text, picked_options, without_initials
from llmrl.rewards.maths.gold import read_gold
from llmrl.rewards.maths.grading import MathGrader
from llmrl.rewards.options import require_positive
from llmrl.rewards.replies import conclusions, last_tagged
from llmrl.rewards.verdicts import LogExtra, LogMetric, Verdict, scores


def math_reward(
    texts: Sequence[str],
    answer: Sequence[Any],
    rendered_prompts: Sequence[str] | None = None,
    log_metric: LogMetric | None = None,
    log_extra: LogExtra | None = None,
    truncated: Sequence[bool] | None = None,
    *,
    timeout: float = 3.0,
) -> list[float | None]:
    """Whether the final answer equals the gold one: a number, LaTeX, or a worked solution such as GSM8K's.

    A comparison is given up after `timeout` seconds of processor time, and its row scores 0.
    """
    require_positive("math_reward", timeout=timeout)
    grader = MathGrader(timeout)
    verdicts = [
        grader.grade(reply, read_gold(gold), prompt, cut)
        for reply, gold, prompt, cut in _rows(texts, answer, rendered_prompts, truncated)
    ]
    if log_metric:
        log_metric("math_timeouts", verdicts.count(Verdict.TIMED_OUT))
    return scores("math", verdicts, log_metric, log_extra)


def exact_match_reward(
    texts: Sequence[str],
    answer: Sequence[Any],
    rendered_prompts: Sequence[str] | None = None,
    log_metric: LogMetric | None = None,
    log_extra: LogExtra | None = None,
    truncated: Sequence[bool] | None = None,
    *,
    ignore_case: bool = False,
) -> list[float | None]:
    """Whether the reply, or its `<answer>` element, is the gold text (or one of a list of them), spacing aside."""

    def normalised(texts: Sequence[str]) -> set[str]:
        spaced = (" ".join(unicodedata.normalize("NFC", text).split()) for text in texts)
        return {text.casefold() if ignore_case else text for text in spaced if text}

    def guesses(reply: str, cut: bool) -> list[str]:
        tagged = last_tagged(reply)
        return tagged if tagged is not None else [] if cut else [reply]

    verdicts = [
        _match(normalised(guesses(reply, cut)), normalised(_gold_texts(gold)))
        for reply, gold, _, cut in _rows(texts, answer, rendered_prompts, truncated)
    ]
    return scores("exact_match", verdicts, log_metric, log_extra)


def multiple_choice_reward(
    texts: Sequence[str],
    answer: Sequence[Any],
    rendered_prompts: Sequence[str] | None = None,
    log_metric: LogMetric | None = None,
    log_extra: LogExtra | None = None,
    truncated: Sequence[bool] | None = None,
    *,
    letters: str = "ABCDEFGHIJ",
) -> list[float | None]:
    """Whether the reply picks the gold option, given as one of `letters` or as an index from 0."""
    if not isinstance(letters, str) or not letters.isalnum():
        raise UsageError(f"multiple_choice_reward: letters must be a string such as 'ABCD', not {letters!r}.")

    def grade(reply: str, gold: Any, prompt: str, cut: bool) -> Verdict:
        picked = set(picked_options(without_initials(reply, prompt), letters, prompt, cut=cut))
        # Sets such as ARC number the options of some questions, and the prompt then shows no letters.
        if not picked and isinstance(gold, str) and re.fullmatch("[1-9]", gold) and _numbers_options(prompt):
            return _match(set(picked_options(reply, "123456789", prompt, cut=cut)), {gold})
        return _match(picked, _gold_options(gold, letters, prompt))

    verdicts = [grade(*row) for row in _rows(texts, answer, rendered_prompts, truncated)]
    return scores("multiple_choice", verdicts, log_metric, log_extra)


def _rows(
    texts: Sequence[str],
    answer: Sequence[Any],
    rendered_prompts: Sequence[str] | None,
    truncated: Sequence[bool] | None,
) -> Iterator[tuple[str, Any, str, bool]]:
    prompts = [""] * len(texts) if rendered_prompts is None else rendered_prompts
    cuts = [False] * len(texts) if truncated is None else truncated
    concluded = functools.cache(_concluded)  # Every reply of a group has the same gold.
    golds = (concluded(gold) if isinstance(gold, str) else gold for gold in answer)
    return zip(conclusions(texts, rendered_prompts), golds, prompts, cuts, strict=True)


def _concluded(gold: str) -> str:
    """A fine-tuning set's gold is a whole reply, with its reasoning and perhaps an `<answer>` element."""
    (conclusion,) = conclusions([gold], None)
    return ", ".join(last_tagged(conclusion) or [conclusion])


def _gold_texts(gold: Any) -> list[str]:
    is_array = getattr(gold, "ndim", 0) > 0
    if is_array or isinstance(gold, list | tuple):
        return [text for entry in gold for text in _gold_texts(entry)]
    # NaN, the only value unequal to itself, is how pandas marks a missing answer.
    if not isinstance(gold, str | numbers.Number) or gold != gold:
        return []
    if isinstance(gold, str):
        return [gold]
    # One missing cell turns a whole column of integers into floats.
    return [str(gold), str(gold).removesuffix(".0"), *([f"{gold:.15g}"] if isinstance(gold, float) else [])]


def _gold_options(gold: Any, letters: str, prompt: str) -> set[str]:
    text = str(gold).replace("**", "").strip()
    if re.fullmatch(r"\d{1,3}(?:\.0)?", text):
        index = text.removesuffix(".0")
        return set(lone_option(index, letters) or letters[int(index) : int(index) + 1])
    if option := lone_option(text, letters):
        return {option}
    if isinstance(gold, str) and (option := option_with_text(text, letters, prompt)):
        return {option}
    # A worked solution may open with an option that it rules out.
    if marked := set(marked_options(without_initials(text, prompt), letters) or ()):
        return marked if len(marked) == 1 else set()
    if not (labelled := re.match(r"\(?(\w)[.):] ++(.*)", text)):
        return set()
    option = lone_option(labelled[1], letters)
    # Only the prompt can tell the name `E. coli` from the labelled option `E. cells`.
    if re.match(r"[A-Z]\. [a-z]{3}", text) and option != option_with_text(labelled[2], letters, prompt):
        return set()
    return set(option or "")


def _numbers_options(prompt: str) -> bool:
    """Without a prompt there is no telling, and a reply that repeats the gold is given the benefit."""
    return not re.search(r"\bB[.):]", prompt)


def _match(guesses: set[str], accepted: set[str]) -> Verdict:
    if not accepted:
        return Verdict.UNREADABLE_GOLD
    if not guesses:
        return Verdict.UNPARSED
    return Verdict.of(guesses <= accepted)
