"""Finds the answer that a reply commits to, as LaTeX.

math-verify's own search credits the last of a list of guesses, reads prices as LaTeX and passes text to `eval`.
"""

import re
from dataclasses import dataclass
from itertools import chain, pairwise

from llmrl.rewards import commitment
from llmrl.rewards.commitment import SENTENCE_END, Mention, after, before, between
from llmrl.rewards.maths.notation import CURRENCY, has_words, spelling, tidy, unwrap
from llmrl.rewards.maths.numbers import DECIMAL, read_number
from llmrl.rewards.maths.units import leading_unit, split_unit, units_conflict
from llmrl.rewards.maths.values import NAME
from llmrl.rewards.replies import ANSWER_PHRASE, boxes, last_tagged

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
        r"\d++ \d++/\d++|\d++\.(?=\\[a-z])",
        DECIMAL,
        r" ?\\(?!q?quad|text|mathrm|mbox)[A-Za-z]++(?: (?=[-\d{]))?",
        r"(?<![A-Za-z])(?:sqrt|pi|sin|cos|tan|log|ln|[A-Za-z])(?![A-Za-z])",
        r"\{(?:[^{}]|\{[^{}]*+\})*+\}",
        r"[(\[](?:(?! [A-Za-z]{2})[^()\[\]\n]|\([^()\n]*+\))++[)\]]",
        r" ?\\?%|(?<=\d):(?=\d)|(?<=\d)!(?= ?[-+*/=])",
    ]
)
_TERM = rf"-?{CURRENCY}?-?(?:{_PIECE})++"
_FORMULA = re.compile(
    rf"{_DELIMITED}|(?<![A-Za-z\d])(?<![^.]\.){_TERM}(?:(?: ?[-+*/^_=<>] ?| x | ?\\times ?| ?\\div ?){_TERM})*+"
)
# `#### 18` and `A: 18` are GSM8K's marks; `#### 2. Add them` is a heading.
_MARK = re.compile(rf"{ANSWER_PHRASE}|####(?= *+(?:[-$\\]|\.?\d))(?! *+\d++[.)] ++\w)|^A:", re.MULTILINE)
_MARK_AFTER = re.compile(r" is (?:the|my|our) (?:final |correct )?answer")
_CLAUSE_END = re.compile(r"[,;] (?!or |and )[A-Za-z]{2,}+ [a-z$\\]| (?:because|since)\b")
_COPULA = re.compile(r"(?:\b(?:is|are|was|were|be|equals|equal to)(?: about| \w+ly)?:?|=)\s*+\Z")
_PREPOSITION = re.compile(r"(?i)\b(?:after|in|for|at|over|with|on|from|by) \Z")
# A number that is a bound, or an operand of arithmetic in words, is not a result.
_OPERAND_BEFORE = re.compile(
    r"(?:\b(?:than(?: or equal to)?|(?:root|half|square|cube|multiple) of|twice|plus|minus|(?:divided|multiplied) by"
    r"|power of|answer(?: is|:) (?:at least|at most|over|under|above|below|up to))|\d times|\s[<>])\s*+\Z",
    re.IGNORECASE,
)
_OPERATOR = re.compile(r" ?(?:[+*/]|\\times|\\cdot) ?\d|\^\{?\d")
_OPERAND_AFTER = re.compile(
    r" (?:plus|minus|squared|cubed|factorial|(?:divided|multiplied) by|to the \w++ power|to the power"
    r"|times (?:\d|two|ten)|and an? (?:half|third|quarter)|halves|thirds|point \d)|\+(?: |\.|\Z)| ?[-+*/^=] ?\Z"
)


@dataclass(frozen=True)
class Expected:
    """What the gold answer looks like. Without delimiters, only this shows where an answer in prose ends."""

    spellings: frozenset[str] = frozenset()
    is_number: bool = False
    is_text: bool = False


def final_answers(reply: str, expected: Expected, prompt: str = "", *, cut: bool = False) -> list[str]:
    """The answer that a reply commits to; several if it lists them, none if it has none."""
    if (tagged := last_tagged(reply)) is not None:
        return [answer for text in tagged for answer in final_answers(text, expected)]
    text = tidy(reply)
    boxed = commitment.last_list(text, boxes(text, cut=cut))
    prose = commitment.finished_sentences(text) if cut else text
    if boxed:
        restated = expected.is_number and stated_answers(prose[boxed[-1].end :], expected, directly=True)
        return restated or _boxed_answers(text, boxed)
    return stated_answers(prose, expected) or ([] if cut else _unmarked_answers(text, expected, prompt))


def formulas(text: str, start: int = 0, end: int | None = None) -> list[Mention]:
    """Each number or formula in some prose, with its unit if a known one follows."""
    found = []
    unit_end = 0  # The `m^2` in `5 m^2` is no formula of its own.
    for match in _FORMULA.finditer(text, start, len(text) if end is None else end):
        if match.start() >= unit_end and re.search(r"[\d\\$+^]", match[0]) and (value := unwrap(match[0])):
            unit = read_number(value.rpartition("=")[2]) and leading_unit(text[match.end() : match.end() + 60])
            unit_end = match.end() + len(unit or "")
            begins = match.start() + match[0].startswith(" ")
            found.append(Mention(rf"{value} \text{{{unit}}}" if unit else value, begins, match.end()))
    # Nor is the exponent in `5 units^2`.
    return [formula for formula in found if not text.endswith(("^", "^-"), 0, formula.start)]


def stated_answers(text: str, expected: Expected = Expected(), *, directly: bool = False) -> list[str]:
    """The answer after the last phrase such as `the answer is`. `directly` allows no other words in its sentence."""
    marks = list(_MARK.finditer(text))
    if not marks:
        return []
    # Earlier working is too far away to be listed with the answer, and reading it would take most of the time.
    mentions = formulas(text, max(0, marks[0].start() - commitment.WINDOW), marks[0].start())
    chosen = None
    for mark, end in zip(marks, [*(mark.start() for mark in marks[1:]), len(text)]):
        start = end - len(text[mark.end() : end].lstrip())
        found = _mentions(text, start, end, expected)
        stated = _stated(text, start, found)
        if stated and (not directly or (stated.start == start and _ends_sentence(text, stated))):
            chosen = len(mentions) + found.index(stated)
        mentions += found
    return [] if chosen is None else _with_alternatives(text, mentions, chosen, is_marked=True)


def _mentions(text: str, start: int, end: int, expected: Expected) -> list[Mention]:
    """The formulas after a phrase. Its first clause is one of them if it is the gold answer, or of the gold's kind."""
    rest = text[start:end]
    line = rest.partition("\n")[0]
    sentence = SENTENCE_END.split(line + " ", maxsplit=1)[0]
    clause = _CLAUSE_END.split(sentence, maxsplit=1)[0]
    predicate = clause.rpartition(" is ")[2] if expected.is_text else clause
    # A gold answer may itself hold a full stop, a comma or a line break, so longer stretches are tried too.
    delimited = line[: line.find("$", 1) + 1] if line.startswith("$") and expected.is_text else ""
    parts = clause, sentence, _CLAUSE_END.split(line, maxsplit=1)[0], delimited, line, rest
    spans = [(0, len(part.rstrip().rstrip("."))) for part in parts]
    spans.append((len(clause) - len(predicate), len(clause)))
    span = next((span for span in dict.fromkeys(spans) if spelling(rest[slice(*span)]) in expected.spellings), None)
    if span is None and not expected.is_number and any(map(str.isalnum, clause)):
        span = spans[0] if expected.is_text or not has_words(clause) else None
    if span is None:
        return _without_names(formulas(text, start, end), expected)
    statement = Mention(unwrap(rest[slice(*span)]), start + span[0], start + span[1])
    return [statement, *_without_names(formulas(text, statement.end, end), expected)]


def _without_names(found: list[Mention], expected: Expected) -> list[Mention]:
    return [formula for formula in found if not (expected.is_number and NAME.fullmatch(formula.value))]


def _stated(text: str, start: int, found: list[Mention]) -> Mention | None:
    """The value that opens the sentence at `start`, else the one after its verb: `The sum of 4 and 5 is 9`."""
    if not found or SENTENCE_END.search(text[start : found[0].start] + "."):
        return None
    sentence = found[:1]
    for first, second in pairwise(found):
        if SENTENCE_END.search(text[first.end : second.start] + "."):
            break
        sentence.append(second)
    subjects = {first for first, second in pairwise(sentence) if _COPULA.match(text[first.end : second.start].lstrip())}
    results = [mention for mention in sentence if mention not in subjects and _is_result(text, mention)]
    leading = (mention for mention in results if mention.start == start or _COPULA.search(before(text, mention)))
    objects = (mention for mention in results if not _PREPOSITION.search(before(text, mention)))
    return next(chain(leading, objects, results), None)


def _boxed_answers(text: str, boxed: list[Mention]) -> list[str]:
    last = boxed[-1]
    is_operand = text.endswith(("$-", "(-"), 0, last.start) or _OPERATOR.match(text, last.end)
    if is_operand or commitment.is_denied(text, last) or commitment.is_asked(text, last):
        return []
    # The box may stand inside delimiters, whose closing half must not open a formula.
    later = formulas(text.replace("$", " "), last.end)
    answers = _with_alternatives(text, [last, *later], 0, is_marked=True, is_boxed=True)
    return answers and [box.value for box in boxed[:-1]] + answers


def _unmarked_answers(text: str, expected: Expected, prompt: str) -> list[str]:
    whole = unwrap(text)
    is_formula = not expected.is_number and "\n" not in text and not has_words(text) and "?" not in text
    if spelling(whole) in expected.spellings or (is_formula and any(map(str.isalnum, whole))):
        return [whole]
    if expected.is_text:
        # `Yes, it does.`, or a last sentence such as `So the winner is Evelyn.`
        for start in (0, len(commitment.finished_sentences(text))):
            found = _mentions(text, start, len(text), expected)
            if found and spelling(found[0].value) in expected.spellings and _is_result(text, found[0]):
                return _with_alternatives(text, found, 0, is_marked=True)
    mentions = _without_names(formulas(text), expected)
    places = range(len(mentions) - 1, -1, -1)
    named = (place for place in places if _MARK_AFTER.match(after(text, mentions[place])))
    for place in [*named, *places]:
        if _is_result(text, mentions[place]):
            is_echo = commitment.is_echo(text, mentions[place], prompt)
            return [] if is_echo else _with_alternatives(text, mentions, place, is_marked=False)
    return []


def _ends_sentence(text: str, mention: Mention) -> bool:
    return not commitment.sentence_around(text, mention)[1].strip()


def _is_result(text: str, mention: Mention) -> bool:
    is_operand = _OPERAND_BEFORE.search(before(text, mention)) or _OPERAND_AFTER.match(after(text, mention))
    return not is_operand and commitment.is_asserted(text, mention)


def _with_alternatives(
    text: str, mentions: list[Mention], place: int, *, is_marked: bool, is_boxed: bool = False
) -> list[str]:
    """The chosen mention and those listed with it. Nothing if the reply later denies it, or leaves it open."""
    result = mentions[place].value.rpartition("=")[2].strip()
    if any(later.value == result and commitment.is_denied(text, later) for later in mentions[place + 1 :]):
        return []
    first = last = place
    while first > 0 and _are_listed(text, mentions[first - 1], mentions[first], is_marked=False):
        first -= 1
    while last + 1 < len(mentions):
        pair = mentions[last], mentions[last + 1]
        if not (_are_alternatives(text, *pair) if is_boxed else _are_listed(text, *pair, is_marked=is_marked)):
            break
        last += 1
    # `or about 0.33` and `or 1.5 hours` say the same again, while `or so` and `or more` leave it open.
    is_restated = last + 1 < len(mentions) and between(text, mentions[last], mentions[last + 1]) is not None
    is_open = commitment.offers_alternative(text, mentions[last]) and not is_restated
    if is_open or (first < place and commitment.is_denied(text, mentions[first])):
        return []
    return [mention.value for mention in mentions[first : last + 1]]


def _are_alternatives(text: str, first: Mention, second: Mention) -> bool:
    if not commitment.are_alternatives(text, first, second):
        return False
    is_rounded = re.search(r"\.\d|%", second.value) and not re.fullmatch(DECIMAL, first.value)
    if is_rounded and re.search("about|approximately", text[first.end : second.start]):
        return False
    unit = split_unit(first.value)[1] or leading_unit(after(text, first))
    return not units_conflict(unit, split_unit(second.value)[1])


def _are_listed(text: str, first: Mention, second: Mention, *, is_marked: bool) -> bool:
    """Neighbours are not a list where one is a step of the working, or starts a clause of its own."""
    if commitment.are_alternatives(text, first, second):
        return _are_alternatives(text, first, second)
    gap = between(text, first, second)
    if gap is None or any(re.match(r"[^=\d]*+\d[^=]*+=", item.value) for item in (first, second)):
        return False
    if gap == " to ":
        return not before(text, first).endswith("from ")
    goes_on = not _ends_sentence(text, second)
    if SENTENCE_END.search(gap) and not re.search(r"\w", gap) and (goes_on or "=" in first.value + second.value):
        return False
    return not (is_marked and gap == ", and " and goes_on) and commitment.are_listed(text, first, second)
