"""Finds the final answer in a reply or a worked solution, as LaTeX.

math-verify's own search credits the last of a list of guesses, reads prices as LaTeX and passes text to `eval`.
"""

import numbers
import re
from decimal import Decimal
from typing import Any

from llmrl.rewards.replies import ANSWER_PHRASE, Mention, last_boxed, last_tagged, leading_list

_NUMBER = r"(?:[1-9]\d{0,2}(?:[, ]\d{3})++(?!\d)|\d++|(?=\.\d))(?:\.\d++)?(?:[eE][-+]?\d{1,3}(?!\d))?"
_DELIMITED = "|".join(
    [
        r"\$\$[^$]++\$\$",
        r"\\\((?:(?!\\[()])[\s\S])++\\\)",
        r"\\\[(?:(?!\\[\[\]])[\s\S])++\\\]",
        # Two prices in a line are not a formula: there, words or a number follow.
        r"\$(?:\\\$|\{[^{}$\n]*+\}|(?! [A-Za-z]{3}| or )[^$\n])++\$(?! ?\d)",
    ]
)
_PIECE = "|".join(
    [
        r"\d++ \d++/\d++",
        _NUMBER,
        r" ?\\(?!q?quad|text)[A-Za-z]++(?: (?=[\d{]))?",
        r"(?<![A-Za-z])(?:sqrt|pi|sin|cos|tan|log|ln|[A-Za-z])(?![A-Za-z])",
        r"\{(?:[^{}]|\{[^{}]*+\})*+\}",
        r"[(\[](?:(?! [A-Za-z]{2})[^()\[\]\n]|\([^()\n]*+\))++[)\]]",
        r" ?\\?%|(?<=\d):(?=\d)",
    ]
)
_CURRENCY = r"(?:\\?\$|[€£¥₹])"
_TERM = rf"-?{_CURRENCY}?-?(?:{_PIECE})++"
_FORMULA = re.compile(
    rf"{_DELIMITED}|(?<![A-Za-z\d.]){_TERM}(?:(?: ?[-+*/^_=<>] ?| x | ?\\times ?| ?\\div ?){_TERM})*+"
)
# `#### 18` and `A: 18` are GSM8K's marks; `#### 2. Add them` is a heading.
_MARK = re.compile(rf"{ANSWER_PHRASE}|####(?= *+(?:[-$\\]|\.?\d))(?! *+\d++[.)] ++\w)|^A:", re.MULTILINE)
_HASH_ENDING = re.compile(r"####([^\n#]++)\Z")
_SYMBOLS = str.maketrans(
    {
        "\N{MINUS SIGN}": "-",
        "\N{EN DASH}": "-",
        "\N{MULTIPLICATION SIGN}": "*",
        "\N{DIVISION SIGN}": "/",
        "\N{NO-BREAK SPACE}": " ",
        "\N{NARROW NO-BREAK SPACE}": " ",
        "π": r"\pi",
        "√": r"\sqrt ",
        "²": "^2",
        "³": "^3",
    }
)


def plain_number(latex: str) -> Decimal | None:
    return Decimal(re.sub("[, ]", "", latex)) if re.fullmatch(f"[-+]?{_NUMBER}", latex) else None


def stated_number(latex: str) -> Decimal | None:
    """The number in `18`, `x = 18` or `2 * 9 = 18`."""
    return plain_number(re.sub(r"^[^=<>!,;]*+=\s*+", "", latex))


def final_answers(reply: str) -> list[str]:
    """The answer that a reply settles on; several if it lists them, none if it has none."""
    if tagged := last_tagged(reply):
        return [answer for text in tagged for answer in final_answers(text)]
    text = _tidy(reply)
    return _marked_answers(text) or _listed_answers(text, _formulas(text)[::-1])


def gold_answer(gold: Any) -> str | None:
    """A dataset's answer as LaTeX, or None if it holds none. An unmarked number among others is not guessed at."""
    if isinstance(gold, bool) or not isinstance(gold, str | numbers.Number):
        return None
    text = _tidy(f"{gold:.15g}" if isinstance(gold, float) else str(gold)).strip()
    if ending := _HASH_ENDING.search(text):
        text = ending[1].strip()
    if marked := _marked_answers(text):
        return ", ".join(marked)
    if _is_bare_latex(text):
        return _unwrap(text) or None
    formulas = _formulas(text)
    listed = _listed_answers(text, formulas)
    return ", ".join(listed) if listed and len(listed) == len(formulas) else None


def _tidy(text: str) -> str:
    text = re.sub(r"<<[^<>\n]*+>>", "", text.translate(_SYMBOLS))  # GSM8K's calculator notes
    text = re.sub(r"(?<=[\d)])\*\*(?=[\d(])", "^", text).replace("**", "")
    return re.sub(r"(?<=\d)(?:\{,\}|,\\!|\\,)(?=\d{3})", ",", text)


def _unwrap(latex: str) -> str:
    latex = re.sub(rf"{_CURRENCY}|(?<!\\)\\[()\[\]]", "", latex).strip().removesuffix(".")
    # math-verify adds up any numbers that stand side by side: `9 9` would be 18, `2(9)` 11 and `1 1/2` 1.
    if re.fullmatch(r"[\d. ]++", latex) and plain_number(latex) is None:
        return ", ".join(latex.split())
    latex = re.sub(r"^(-?\d++) (\d++)/(\d++)$", r"\1\\frac{\2}{\3}", latex)
    return re.sub(r"(?<![_^\d])(\d++\)?)(?=\(\d++\))", r"\1\\cdot ", latex)


def _is_bare_latex(text: str) -> bool:
    outside_commands = re.sub(r"\\[A-Za-z]++|\{[^{}]*+\}", "", text)
    has_words = re.search(r"[A-Za-z]{3}|\bor\b|^(?:[A-Za-z]{2}|N/A)$|[^\W\dA-Za-z_]", outside_commands)
    return not has_words and any(map(str.isalnum, text))


def _formulas(text: str) -> list[Mention]:
    return [
        Mention(_unwrap(match[0]), *match.span())
        for match in _FORMULA.finditer(text)
        if re.search(r"[\d\\$+^]", match[0]) and not text.endswith("not ", 0, match.start())
    ]


def _marked_answers(text: str) -> list[str]:
    if boxed := last_boxed(text):
        return [_unwrap(box) for box in boxed]
    marks = list(_MARK.finditer(text))
    end = len(text)
    for mark in reversed(marks):
        rest = text[mark.end() : end].lstrip()
        formulas = _formulas(rest)
        if formulas and not re.search(r"[.!?]\s|\n", rest[: formulas[0].start]):
            return _listed_answers(rest, formulas)
        end = mark.start()
    return []


def _listed_answers(text: str, formulas: list[Mention]) -> list[str]:
    """The first formula and those listed with it, leaving out neighbours that are only steps of the working."""
    kept = formulas[:1]
    for formula in formulas[1:]:
        first, second = sorted([kept[-1], formula], key=lambda item: item.start)
        gap = text[first.end : second.start]
        is_working = any(re.match(r"[^=\d]*+\d[^=]*+=", item.value) for item in (first, second))
        starts_new_line = "\n" in gap and ("=" in first.value + second.value or not _ends_line(text, second))
        starts_new_clause = gap == ", and " and len(kept) == 1 and formula is second
        if not re.search(r"\bor\b", gap) and (is_working or starts_new_line or starts_new_clause):
            break
        kept.append(formula)
    return [answer for answer in leading_list(text, kept) if answer]


def _ends_line(text: str, mention: Mention) -> bool:
    return text[mention.end : mention.end + 1] in ("", "\n")
