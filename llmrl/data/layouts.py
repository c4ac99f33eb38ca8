"""Other toolkits' layouts of a row, read as our own: a prompt, and an `answer` for the rewards."""

import ast
import json
import math
import re
import unicodedata
from collections.abc import Mapping
from contextlib import suppress
from itertools import dropwhile
from typing import Any

from llmrl.errors import UsageError
from llmrl.types import Message, Prompt

# Where fine-tuning sets keep a whole conversation.
CONVERSATION_COLUMNS = ("messages", "conversations", "conversation")
_SHAREGPT_ROLES = {
    "human": "user",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "model": "assistant",
    "function_call": "assistant",
    "observation": "tool",
}
_CHAT_AS_TEXT = re.compile(r"""\s*\[\s*\{\s*['"](?:role|content|from|value)['"]\s*:""")
_ITEM_END = re.compile(r"""(?:'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|\})(?P<gap>\s++(?=['"{]))?""")
_PICTURE_COLUMN = re.compile(r"(?i)(?:image|img|picture|photo)s?(?:[_ ](?:path|url|file|filename)s?)?")
_PICTURE = re.compile(r"(?i)\.(?:png|jpe?g|gif|webp|bmp|tiff?|avif)(?:\?\S*|['\"]\])?\s*$|^data:image\b")
_MAY_HOLD_PICTURES = re.compile(r"(?i)image|img|picture|photo|screenshot|figure|diagram|^file_name$")


def parsed_cell(value: Any) -> Any:
    """A list or mapping that a CSV file holds as JSON, or as the repr that pandas writes. Other values stay."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        with suppress(ValueError, RecursionError):
            return json.loads(value)
        # NumPy prints an array's items without commas, and Python would read ['a' 'b'] as ['ab'].
        with suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            return ast.literal_eval(_ITEM_END.sub(lambda end: end[0] + "," * bool(end["gap"]), value.strip()))
    return value


def is_null(value: Any) -> bool:
    """pandas has NaN for an empty cell."""
    return value is None or (isinstance(value, float) and math.isnan(value))


def is_message(turn: Any) -> bool:
    return (
        isinstance(turn, Mapping) and isinstance(turn.get("role"), str) and ("content" in turn or "tool_calls" in turn)
    )


def _call(call: Any) -> Any:
    match call:
        case {"function": {"arguments": str(arguments)} as function}:
            return {**call, "function": {**function, "arguments": parsed_cell(arguments)}}
    return call


def _message(turn: Any) -> Any:
    if not isinstance(turn, Mapping):
        return turn
    if "role" not in turn and isinstance(turn.get("from"), str) and "value" in turn:
        turn = {"role": turn["from"], "content": turn["value"]}
    # A template would take "Assistant" for another speaker, or pass over the turn.
    if isinstance(role := turn.get("role"), str):
        role = unicodedata.normalize("NFKC", role).strip().rstrip(".:").lower()
        turn = {**turn, "role": _SHAREGPT_ROLES.get(role, role) or None}
    # OpenAI's logs have no content beside a call, and its arguments as JSON text, which templates would quote.
    if isinstance(calls := turn.get("tool_calls"), list) and calls:
        turn = {**turn, "content": turn.get("content") or "", "tool_calls": [*map(_call, calls)]}
    if not isinstance(parts := turn.get("content"), list):
        return turn
    if any(map(is_picture_part, parts)):
        kept = [part if is_picture_part(part) else {"type": "text", "text": _text_of(part)} for part in parts]
        return {**turn, "content": kept}
    return {**turn, "content": "".join(map(_text_of, parts))}


def is_picture_part(part: Any) -> bool:
    return isinstance(part, Mapping) and part.get("type") in ("image", "image_url", "input_image")


def _text_of(part: Any) -> str:
    is_text = isinstance(part, Mapping) and part.get("type") in ("text", "input_text", "output_text", None)
    if not isinstance(text := part.get("text") if is_text else part, str):
        raise UsageError(f"A message can hold text and images, and this part is neither: {part!r:.60}.")
    return text


def as_prompt(value: Any) -> Prompt:
    if isinstance(value, str) and _CHAT_AS_TEXT.match(value) and isinstance(value := parsed_cell(value), str):
        raise UsageError(f"The prompt starts like a list of messages, but is not valid JSON: {value!r:.80}.")
    prompt = [_message(turn) for turn in value] if isinstance(value, list | tuple) else value
    if not (isinstance(prompt, str) or (isinstance(prompt, list) and all(map(is_message, prompt)))) or not prompt:
        raise UsageError(f"A prompt must be text, or messages with a role and content, not {value!r:.80}.")
    for turn in prompt if isinstance(prompt, list) else ():
        if turn["role"] in ("system", "user") and is_null(turn.get("content")):  # Templates would print "None".
            raise UsageError(f"A {turn['role']} message has no content: {turn!r:.80}.")
    return prompt


def without_gold_reply(prompt: Prompt, column: str) -> tuple[Prompt, Message | None]:
    """A conversation ends with the reply to learn. Only in a column of prompts is that a start to continue."""
    if isinstance(prompt, str) or prompt[-1]["role"] != "assistant" or "prompt" in column.lower():
        return prompt, None
    asked = list(dropwhile(lambda turn: turn["role"] == "assistant", reversed(prompt)))[::-1]
    if not asked:
        raise UsageError(f"{column!r} holds a reply, but nothing that it answers.")
    return asked, prompt[-1]


def with_system(prompt: Prompt, row: Mapping[str, Any], column: str) -> Prompt:
    """ShareGPT keeps the system message beside the conversation."""
    system = row.get("system") if column in CONVERSATION_COLUMNS else None
    if isinstance(prompt, str) or prompt[0]["role"] == "system" or not (system and isinstance(system, str)):
        return prompt
    return [{"role": "system", "content": system}, *prompt]


def is_chat(value: Any) -> bool:
    if isinstance(value, str):
        return _CHAT_AS_TEXT.match(value) is not None
    return isinstance(value, list) and any(
        isinstance(turn, Mapping) and {"role", "from"} & turn.keys() for turn in value
    )


def with_answer(row: Mapping[str, Any], gold_reply: Message | None) -> Mapping[str, Any]:
    """verl keeps the gold answer in `reward_model.ground_truth`. A row's own `answer` wins."""
    if not is_null(row.get("answer")):
        return row
    if isinstance(verl := parsed_cell(row.get("reward_model")), Mapping) and "ground_truth" in verl:
        return {**row, "answer": verl["ground_truth"]}
    return row if gold_reply is None else {**row, "answer": gold_reply.get("content")}


def picture_columns(row: Mapping[str, Any]) -> list[str]:
    """Those that hold pictures or their paths. Text such as a Docker image's name does not count."""

    def is_picture(name: str, value: Any) -> bool:
        if isinstance(value, list | tuple):
            return any(is_picture(name, item) for item in value)
        is_sure = _PICTURE_COLUMN.fullmatch(name) is not None
        if isinstance(value, str):
            return _PICTURE.search(value) is not None or (is_sure and value.startswith(("http://", "https://")))
        is_loaded = hasattr(value, "getpixel") or (isinstance(value, Mapping) and "bytes" in value)
        return is_loaded or (is_sure and not isinstance(value, int | float | None))

    named = (name for name in row if isinstance(name, str) and _MAY_HOLD_PICTURES.search(name))
    return [name for name in named if is_picture(name, row[name])]
