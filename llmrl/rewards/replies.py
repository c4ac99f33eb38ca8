"""The parts of a reply: its reasoning, and the places where it marks an answer.

This runs in the trainer's process on whatever the model wrote, so no pattern may backtrack without bound.
"""

import re
from collections.abc import Sequence

from llmrl.chat.reasoning import THINK_CLOSE, THINK_OPEN, opening_in
from llmrl.rewards.commitment import Mention, is_asserted, last_list, offers_alternative

ANSWER_PHRASE = (
    r"(?i:\banswers?(?:\s++(?:is|are|(?:would|will|should|must) be)\b(?:\s*+:)?|\"?\s*+[:=]|(?<=final answer)\b))"
    r"|答案[是为]?[:\N{FULLWIDTH COLON}]?"
)

_TAGGED = re.compile(r"<answer>((?:(?!</?answer>).)*+)</answer>", re.DOTALL)
_BOX_PARTS = re.compile(r"\\(?:boxed|fbox)(?:\s*+\{| *+(?P<unbraced>(?:-?\d++(?:[.,]\d++)*+|[A-Z]\b)))|\\.|[{}]")


def whole_replies(texts: Sequence[str], rendered_prompts: Sequence[str] | None) -> list[str]:
    """Each text, with the opening think tag put back where the prompt wrote it for the model."""
    if rendered_prompts is None:
        return list(texts)
    return [opening_in(prompt) + text for text, prompt in zip(texts, rendered_prompts, strict=True)]


def after_reasoning(texts: Sequence[str], rendered_prompts: Sequence[str] | None) -> list[str]:
    """What each reply says after its reasoning: nothing, if the reasoning never ends."""
    endings = (reply.rpartition(THINK_CLOSE)[2] for reply in whole_replies(texts, rendered_prompts))
    return ["" if THINK_OPEN in ending else ending for ending in endings]


def conclusions(texts: Sequence[str], rendered_prompts: Sequence[str] | None) -> list[str]:
    return [ending.strip() for ending in after_reasoning(texts, rendered_prompts)]


def boxes(text: str, *, cut: bool = False) -> list[Mention]:
    """Each complete `\\boxed{...}` that holds no other box."""
    found: list[Mention] = []
    opened: list[re.Match[str]] = []
    for part in _BOX_PARTS.finditer(text):
        if part["unbraced"]:
            # `\boxed 5` ends at a space or punctuation, unless the cut came first.
            ending = text[part.end() : part.end() + 2]
            if ending[:1] in " \n$.,}" and not (cut and len(ending) < 2):
                found.append(Mention(part["unbraced"], *part.span()))
        elif part[0].endswith("{") and part[0] != r"\{":
            opened.append(part)
        elif part[0] == "}" and opened:
            opening = opened.pop()
            if opening[0] != "{" and not (found and found[-1].start > opening.start()):
                found.append(Mention(text[opening.end() : part.start()].strip(), opening.start(), part.end()))
    return [box for box in found if box.value]


def last_tagged(text: str) -> list[str] | None:
    """What the last `<answer>` element holds, with any that are listed beside it.

    None if there is no element, and nothing if the reply does not stand by it.
    """
    tagged = last_list(text, [Mention(match[1].strip(), *match.span()) for match in _TAGGED.finditer(text)])
    if not tagged:
        return None
    stands = is_asserted(text, tagged[-1]) and not offers_alternative(text, tagged[-1])
    return [element.value for element in tagged] if stands else []
