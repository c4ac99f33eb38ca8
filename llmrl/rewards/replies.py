"""The parts of a reply: its reasoning, and the places where it marks an answer.

This runs in the trainer's process on whatever the model wrote, so no pattern may backtrack without bound.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass

THINK_OPEN, THINK_CLOSE = "<think>", "</think>"
ANSWER_PHRASE = r"(?i:\banswer(?:\s++(?:is|would be|will be|should be)\b\s*+:?|\s*+[:=]|(?<=final answer)\b))"

_TAGGED = re.compile(r"<answer>((?:(?!</?answer>).)*+)</answer>", re.DOTALL)
_BOX_PARTS = re.compile(r"\\(?:boxed|fbox)\s*+\{|\\.|[{}]")
# What may stand between two items of a list: punctuation, maths delimiters, "and", or "or" after a unit.
_FILLER = r"(?:[\s,;/|$*\-]|\\[()\[\],; ]|\\q?quad)*+"
_OR = r"(?:[a-z]++,? )?or(?: (?:maybe|perhaps|possibly))?"
_LIST_GAP = re.compile(rf"{_FILLER}(?:(?:\\text\{{\s*+)?(?:{_OR}|and|maybe)(?:\s*+\}})?{_FILLER})?", re.IGNORECASE)


@dataclass(frozen=True)
class Mention:
    """Something that could be an answer, and where it stands in the reply."""

    value: str
    start: int
    end: int


def whole_replies(texts: Sequence[str], rendered_prompts: Sequence[str] | None) -> list[str]:
    """Each text, with the opening think tag put back where the chat template wrote it for the model."""
    if rendered_prompts is None:
        return list(texts)
    return [
        THINK_OPEN + text if prompt.rstrip().endswith(THINK_OPEN) else text
        for text, prompt in zip(texts, rendered_prompts, strict=True)
    ]


def conclusions(texts: Sequence[str], rendered_prompts: Sequence[str] | None) -> list[str]:
    """What each reply says after its reasoning: nothing, if the reasoning never ends."""
    return [
        reply.rpartition(THINK_CLOSE)[2].partition(THINK_OPEN)[0].strip()
        for reply in whole_replies(texts, rendered_prompts)
    ]


def boxes(text: str) -> list[Mention]:
    """Each complete `\\boxed{...}` that holds no other box."""
    found: list[Mention] = []
    opened: list[re.Match[str]] = []
    for part in _BOX_PARTS.finditer(text):
        if part[0].endswith("{") and part[0] != r"\{":
            opened.append(part)
        elif part[0] == "}" and opened:
            opening = opened.pop()
            if opening[0] != "{" and not (found and found[-1].start > opening.start()):
                found.append(Mention(text[opening.end() : part.start()].strip(), opening.start(), part.end()))
    return [box for box in found if box.value]


def listed_together(text: str, first: Mention, second: Mention) -> bool:
    return _LIST_GAP.fullmatch(text, first.end, second.start) is not None


def leading_list(text: str, mentions: Sequence[Mention]) -> list[str]:
    """The first of `mentions` and all that are listed with it. They may be in the text's order or its reverse."""
    listed = list(mentions[:1])
    for mention in mentions[1:]:
        if not listed_together(text, *sorted([listed[-1], mention], key=lambda item: item.start)):
            break
        listed.append(mention)
    return [mention.value for mention in sorted(listed, key=lambda item: item.start)]


def last_boxed(text: str) -> list[str]:
    return leading_list(text, boxes(text)[::-1])


def last_tagged(text: str) -> list[str]:
    """What the last `<answer>` element holds, with any that are listed beside it."""
    tagged = [Mention(match[1].strip(), *match.span()) for match in _TAGGED.finditer(text)]
    return leading_list(text, tagged[::-1])
