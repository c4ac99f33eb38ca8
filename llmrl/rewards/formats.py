"""Rewards for the form of a reply. They need no gold answer."""

import json
import re
from collections.abc import Sequence
from typing import NoReturn

from llmrl.chat.reasoning import THINK_CLOSE, THINK_OPEN
from llmrl.errors import UsageError
from llmrl.rewards.replies import whole_replies


def regex_reward(texts: Sequence[str], *, pattern: str) -> list[float]:
    """1 if `pattern` is found anywhere in the reply, reasoning included, else 0."""
    try:
        compiled = re.compile(pattern)
    except (re.error, TypeError) as error:
        raise UsageError(f"regex_reward: {pattern!r} is not a regular expression: {error}.") from None
    return [float(compiled.search(text) is not None) for text in texts]


def think_format_reward(texts: Sequence[str], rendered_prompts: Sequence[str] | None = None) -> list[float]:
    """1 for one `<think>` block followed by an answer, neither of them blank, else 0."""

    def well_formed(reply: str) -> bool:
        before, _, rest = reply.partition(THINK_OPEN)
        reasoning, _, conclusion = rest.partition(THINK_CLOSE)
        tags_once = reply.count(THINK_OPEN) == reply.count(THINK_CLOSE) == 1
        return tags_once and not before.strip() and bool(reasoning.strip() and conclusion.strip())

    return [float(well_formed(reply)) for reply in whole_replies(texts, rendered_prompts)]


def json_reward(
    texts: Sequence[str], rendered_prompts: Sequence[str] | None = None, *, allow_fence: bool = False
) -> list[float]:
    """1 if what follows the reasoning is one JSON object or array, else 0. A bare `7` is too easy to earn anything."""

    def refuse(constant: str) -> NoReturn:
        raise ValueError(f"{constant} is Python's extension, not JSON")

    def valid(reply: str) -> bool:
        # Only a block at the start is reasoning. A tag anywhere else is stray text, or part of a JSON string.
        reply = (reply.partition(THINK_CLOSE)[2] if reply.lstrip().startswith(THINK_OPEN) else reply).strip()
        if allow_fence and (fenced := re.fullmatch(r"```(?:json)?(.*)```", reply, re.DOTALL)):
            reply = fenced[1]
        try:
            return isinstance(json.loads(reply, parse_constant=refuse), dict | list)
        except ValueError, RecursionError:
            return False

    return [float(valid(reply)) for reply in whole_replies(texts, rendered_prompts)]


def length_reward(completion_ids: Sequence[Sequence[int]], *, free_tokens: int = 0, scale: float = 1000) -> list[float]:
    """0 up to `free_tokens`, then -1 for every `scale` tokens more."""
    if free_tokens < 0 or scale <= 0:
        raise UsageError(f"length_reward needs free_tokens >= 0 and scale > 0, not {free_tokens} and {scale}.")
    return [min(0, free_tokens - len(ids)) / scale for ids in completion_ids]
