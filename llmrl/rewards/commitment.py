"""Whether a reply commits to a value that it mentions, judged by the words around it.

This runs in the trainer's process on whatever the model wrote, so every pattern reads a short window of text.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass

SENTENCE_END = re.compile(r"[.!?](?=\s)|[\n。]")
WINDOW = 120  # Characters on either side of a mention.

_MARKUP = re.compile(r"[*$`]|\\[()\[\]]|</?answer>|\\q?quad|\\text\s*+\{|\}")
# Words that only lead up to a value, as in "or it could also be 19".
_LEAD_IN = (
    r"(?:[\s,:(]++|\b(?:it's|it|that|the|final|correct|answer|option|choice|is|be|to|equals?|[cw]ould|should|may|might"
    r"|can|also|even|else|rather|maybe|perhaps|possibly|probably|actually|really|exactly|wait|about|approximately)\b)*+"
)
_OTHERWISE = (
    r"\b(?:n?or|alternatively|otherwise|unless|maybe|perhaps|possibly|(?:could|might|may|can)(?: also)? be"
    r"|another (?:possib\w++|guess|option)(?: answer)?)\b"
)
_RIGHT = r"(?:right|correct|it|possible|the (?:\w++ )?answer)\b"
_WRONG = rf"(?:wrong\b|incorrect\b|not {_RIGHT})"

_DENIED_BEFORE = re.compile(
    r"(?:\b(?:not|cannot|never|neither|nor|except|no longer|\w+thing but|(?:other|rather) than|instead of"
    r"|rule[sd]? out|eliminate|different from|wrong answer is)|n't|\\neq?|不是)"
    r"(?: (?:\w+ly|be|equals?|to|option|choice|pick|choose))*+[\s(]*+\Z"
    # The speaker's own doubt reaches to the end of its clause. Other negations do not: "those who don't swim are 18".
    r"|\b(?:I(?: do| am|'m| can| [cw]ould)? ?(?:not|n?'t)|I doubt|not (?:sure|true)|no way|(?:false|unlikely) that)\b"
    r"(?:(?!\b(?:but|so)\b)[^.,;:!?\n])*+\Z",
    re.IGNORECASE,
)
_DENIED_AFTER = re.compile(
    rf"\)?(?: [a-z]++)? (?:is|was|seems|would be) (?:\w+ly )?{_WRONG}"
    rf"|\)? (?:isn't|cannot be|can't be) {_RIGHT}"
    rf"|\)?(?:(?:,? and|,? or|,) \S{{1,12}}?){{0,4}} are (?:both |all )?{_WRONG}"
    rf"|[\s.,;!()\-]++(?:(?:no|but|wait),? )*+(?:that|this|which)(?: is|'s| was) {_WRONG}"
    # A correction: "18. No, wait, it's 19".
    rf"|[\s.,;!()\-]++(?:no,|wait|actually|sorry|I mean|(?:but )?I(?: am|'m| was) wrong){_LEAD_IN}"
    r"(?:(?<=s )-?\d|-?\d[\d.,]*+(?! \w)|(?-i:[A-Z])(?![\w ']))",
    re.IGNORECASE,
)
_TENTATIVE = re.compile(
    rf"\b(?:maybe|perhaps|possibly|(?:could|might|may) be|(?:if|whether|suppose) (?:it|the answer)){_LEAD_IN}\Z",
    re.IGNORECASE,
)
_CONDITIONAL = re.compile(r",? if [^.\n]*?\b(?:otherwise|else)\b")
_QUESTION = re.compile(r"(?![):] [A-Z])(?:[^.!?\n]|\.\d)*+\?")
_ALTERNATIVE_NEXT = re.compile(
    r"[\s.,;(]*+(?:or|(?:but )?(?:maybe|perhaps)|(?:yes|no|true|false)(?=\W*+\Z))\b", re.IGNORECASE
)
_UNIT = r"(?: ?[a-z%][a-z/]*+(?:\^\{?-?\d)?){0,2}?"
_ALTERNATIVE_GAP = re.compile(
    rf"\)?{_UNIT}[\s.,;!()\-]*+(?:(?:but|and|though|although|however,?|it|the answer) )*+"
    rf"(?:{_OTHERWISE}|或者?){_LEAD_IN}(?:\w ?= ?)?",
    re.IGNORECASE,
)
_LIST_GAP = re.compile(r"[\s.,;/|&\-]*+(?:and\b\s*+(?:\w ?= ?)?|\(?[A-Za-z]\) ?)?")
_CLAUSE_END = re.compile(rf"{SENTENCE_END.pattern}|[,;] ")


@dataclass(frozen=True)
class Mention:
    """Something that could be an answer, and where it stands in the reply."""

    value: str
    start: int
    end: int


def before(text: str, mention: Mention) -> str:
    return _plain(text[max(0, mention.start - WINDOW) : mention.start])


def after(text: str, mention: Mention) -> str:
    return _plain(text[mention.end : mention.end + WINDOW])


def between(text: str, first: Mention, second: Mention) -> str | None:
    """None where they are too far apart to belong together."""
    return _plain(text[first.end : second.start]) if second.start - first.end <= WINDOW else None


def sentence_around(text: str, mention: Mention) -> tuple[str, str]:
    """The words of the mention's own sentence, before it and after it."""
    return SENTENCE_END.split(before(text, mention))[-1], SENTENCE_END.split(after(text, mention) + " ")[0]


def finished_sentences(text: str) -> str:
    """A cut reply without its last sentence, whose `18` or `18.` may have been the start of `18.5`."""
    return text[: max((end.end() for end in SENTENCE_END.finditer(text)), default=0)]


def is_denied(text: str, mention: Mention) -> bool:
    """As in `it isn't 18`, `I don't think it is 18` and `18 is wrong`."""
    ending = after(text, mention)
    # `B is not a capital` rules an option out, while `18 is not prime` only describes a number.
    is_ruled_out = mention.value.isalpha() and re.match(r"\)? (?:is not|isn't|cannot be|can't be)\b", ending)
    return bool(is_ruled_out or _DENIED_AFTER.match(ending) or _DENIED_BEFORE.search(_last_clause(text, mention)))


def is_asked(text: str, mention: Mention) -> bool:
    return _QUESTION.match(after(text, mention)) is not None


def is_asserted(text: str, mention: Mention) -> bool:
    """Neither denied, nor part of a question, nor tentative as in `maybe 18`."""
    if is_asked(text, mention) or _CONDITIONAL.match(after(text, mention)) or is_denied(text, mention):
        return False
    return _TENTATIVE.search(_last_clause(text, mention)) is None


def is_echo(text: str, mention: Mention, prompt: str) -> bool:
    """Whether the mention's sentence is copied from the prompt. A few words in common prove nothing."""
    opening, ending = sentence_around(text, mention)
    words = (opening + _plain(text[mention.start : mention.end]) + ending).casefold().split()
    return len(words) > 3 and " ".join(words) in " ".join(_plain(prompt).casefold().split())


def offers_alternative(text: str, mention: Mention) -> bool:
    """Whether `or` comes next, whatever follows it: `18 or so`, `Yes. Or no.`"""
    return _ALTERNATIVE_NEXT.match(after(text, mention)) is not None


def are_alternatives(text: str, first: Mention, second: Mention) -> bool:
    """As in `18 or 19` and `18, but it could also be 19`."""
    gap = between(text, first, second)
    return gap is not None and _ALTERNATIVE_GAP.fullmatch(gap) is not None


def are_listed(text: str, first: Mention, second: Mention) -> bool:
    """As in `18, 19`, `18 and 19`, `18 or 19` and `It is 18. It is 19.`"""
    gap = between(text, first, second)
    if gap is None:
        return False
    if _LIST_GAP.fullmatch(gap) or _ALTERNATIVE_GAP.fullmatch(gap):
        return True
    # Two clauses in a row that differ only in their values.
    clauses = _CLAUSE_END.split(gap)
    return len(clauses) > 1 and not "".join(clauses[1:-1]).strip() and _frame(text, first) == _frame(text, second)


def last_list(text: str, mentions: Sequence[Mention]) -> list[Mention]:
    """The last of `mentions`, and those before it that are listed with it."""
    start = len(mentions) - 1
    while start > 0 and are_listed(text, mentions[start - 1], mentions[start]):
        start -= 1
    return list(mentions[start:])


def _last_clause(text: str, mention: Mention) -> str:
    """Searching only this is much faster. It leaves out earlier sentences, but not a line break before the value."""
    opening = before(text, mention)
    return opening[max(opening.rstrip().rfind(end) for end in ".!?\n") + 1 :]


def _frame(text: str, mention: Mention) -> tuple[str, str]:
    opening, ending = _CLAUSE_END.split(before(text, mention))[-1], _CLAUSE_END.split(after(text, mention) + " ")[0]
    return opening.strip().casefold(), ending.strip().casefold()


def _plain(text: str) -> str:
    return re.sub(r"  ++", " ", _MARKUP.sub("", text.replace("\N{RIGHT SINGLE QUOTATION MARK}", "'")))
