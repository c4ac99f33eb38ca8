"""Reads a dataset's answer: a number, LaTeX, a few words, a list of these, or a worked solution."""

import contextlib
import functools
import json
import numbers
import re
from dataclasses import dataclass
from typing import Any

from llmrl.rewards.commitment import last_list
from llmrl.rewards.maths.answers import Expected, formulas, stated_answers
from llmrl.rewards.maths.notation import has_words, spelling, tidy, unwrap
from llmrl.rewards.maths.values import Value, option_letter, read_values
from llmrl.rewards.replies import boxes

_MISSING = {"", "NA", "N/A", "NaN", "nan", "null", "None"}
_HASH_ENDING = re.compile(r"####([^\n#]++)\Z")


@dataclass(frozen=True)
class Gold:
    text: str
    values: tuple[Value, ...]  # Empty where only a repetition of the text can be recognised.
    expected: Expected


def read_gold(gold: Any) -> Gold | None:
    """None if the answer is missing."""
    entries = _entries(gold)
    if not entries or not all(_is_present(entry) for entry in entries):
        return None
    return _read(tuple(f"{entry:.15g}" if isinstance(entry, float) else str(entry) for entry in entries), str(gold))


@functools.lru_cache(maxsize=64)  # Every reply of a group has the same gold.
def _read(entries: tuple[str, ...], written: str) -> Gold:
    texts = [tidy(entry).strip() for entry in entries]
    answers = [_answer(text) for text in texts]
    answer = ", ".join(found or text for found, text in zip(answers, texts))
    values = tuple(read_values(answer)) if all(answers) else ()
    spellings = {spelling(answer), spelling(tidy(written)), option_letter(answer) if len(values) == 1 else ""}
    is_number = len(values) == 1 and values[0].number is not None and not values[0].is_equation
    is_text = not is_number and has_words(re.sub(r"\\text[a-z]*+ ?\{", "", answer))
    return Gold(written.strip(), values, Expected(frozenset(spellings - {""}), is_number, is_text))


def _entries(gold: Any) -> list[Any]:
    """A list holds several answers that are all needed. In a CSV file it arrives as text."""
    if isinstance(gold, str) and re.match(r"\[ ?[\"']", gold):
        with contextlib.suppress(ValueError, RecursionError):
            # Lone backslashes are LaTeX, though JSON would take `\frac` for a form feed.
            return json.loads(re.sub(r"\\\\?", r"\\\\", gold.replace("'", '"')))
    if getattr(gold, "ndim", 0) == 1:
        return gold.tolist()
    return list(gold) if isinstance(gold, list | tuple) else [gold]


def _is_present(entry: Any) -> bool:
    is_answer = isinstance(entry, str | numbers.Number) and not isinstance(entry, bool)
    return is_answer and str(entry).strip() not in _MISSING


def _answer(text: str) -> str | None:
    """The answer in a gold text, or None if it is broken. An unmarked number among others is not guessed at."""
    if ending := _HASH_ENDING.search(text):
        text = ending[1].strip()
    if marked := [box.value for box in last_list(text, boxes(text))] or stated_answers(text):
        return ", ".join(marked)
    if text.count("{") - text.count(r"\{") != text.count("}") - text.count(r"\}") or not unwrap(text):
        return None
    values = read_values(text)
    if not re.search(r"\d", text) or not any(has_words(value.latex) for value in values):
        return text
    found = [formula for formula in formulas(text) if re.search(r"\d", formula.value)]
    if not found:
        return text
    # `She has 18 eggs.` gives the answer 18, while `all multiples of 3` does not give 3.
    gives_value = found[0].start == 0 or (text[0].isupper() and text.endswith("."))
    if gives_value and len(last_list(text, found)) == len(found):
        return ", ".join(formula.value for formula in found)
    is_prose = len(found) > 1 and re.search(r"[A-Za-z]{2} [A-Za-z]{2}", text)
    return None if is_prose else text
