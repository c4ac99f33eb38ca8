"""Reads a dataset's answer: a number, LaTeX, a few words, a list of these, or a worked solution."""

import contextlib
import functools
import json
import numbers
import re
from dataclasses import dataclass, replace
from typing import Any

from llmrl.rewards.commitment import last_list
from llmrl.rewards.maths.answers import Expected, formulas, stated_answers
from llmrl.rewards.maths.notation import has_words, spelling, tidy, unwrap
from llmrl.rewards.maths.numbers import COMMA_NUMERAL, THOUSANDS, with_point
from llmrl.rewards.maths.values import Value, option_letter, read_values
from llmrl.rewards.replies import boxes

_MISSING = {"", "NA", "N/A", "NaN", "nan", "null", "None"}
_HASH_ENDING = re.compile(r"####([^\n#]++)\Z")


@dataclass(frozen=True)
class Gold:
    text: str
    values: tuple[Value, ...]  # Empty where only a repetition of the text can be recognised.
    expected: Expected
    has_decimal_comma: bool = False
    rival: Gold | None = None  # The less likely reading of a comma between digits.


def read_gold(gold: Any) -> Gold | None:
    """None if the answer is missing."""
    entries = _entries(gold)
    if not entries or not all(_is_present(entry) for entry in entries):
        return None
    return _read(tuple(f"{entry:.15g}" if isinstance(entry, float) else str(entry) for entry in entries), str(gold))


@functools.lru_cache(maxsize=64)  # Every reply of a group has the same gold.
def _read(entries: tuple[str, ...], written: str) -> Gold:
    texts = [tidy(entry).strip() for entry in entries]
    plain = _reading(texts, written)
    # A decimal is seldom padded with zeros to look like `1,500`.
    numerals = [
        numeral
        for text in texts
        for numeral in COMMA_NUMERAL.finditer(text)
        if not (THOUSANDS.fullmatch(numeral[0]) and numeral[0].endswith("0"))
    ]
    if not numerals:
        return plain
    pointed = [COMMA_NUMERAL.sub(with_point, text) for text in texts]
    decimal = replace(_reading(pointed, ", ".join(pointed)), text=plain.text, has_decimal_comma=True)
    used = [(numeral, value) for value in decimal.values for numeral in numerals if with_point(numeral) in value.latex]
    if not used or decimal.values == plain.values or not all(value.number for value in decimal.values):
        return plain
    if any(_looks_decimal(numeral, value) for numeral, value in used):
        return replace(decimal, rival=plain)
    return replace(plain, rival=decimal)


def _looks_decimal(numeral: re.Match[str], value: Value) -> bool:
    """As `0,5`, `3,05`, `1.234,5` and `2,5 kg` do, while `3,5` could as well be a list."""
    if THOUSANDS.fullmatch(numeral[0]):
        return False
    is_measure = value.unit or value.percent or "€" in numeral.string
    is_scientific = value.latex.lstrip("+-") != with_point(numeral)
    return bool(is_measure or is_scientific or re.search(r"^0,|,0\d|[. {]", numeral[0]))


def _reading(texts: list[str], written: str) -> Gold:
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
