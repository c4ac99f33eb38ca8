"""OpenAI's chat-completions format: a request's body to messages as templates take them, and an answer back."""

import json
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from llmrl.types import Message

MODEL = "policy"
# With the values that change nothing. Any other would draw tokens from something that is not the policy.
_NEUTRAL: dict[str, Any] = {
    "top_p": 1,
    "top_k": 0,
    "min_p": 0,
    "frequency_penalty": 0,
    "presence_penalty": 0,
    "repetition_penalty": 1,
    "logit_bias": {},
    "tool_choice": "auto",
    "response_format": {"type": "text"},
    "temperature": None,
    "seed": None,
}
_ROLES = {"developer": "system"} | {role: role for role in ("system", "user", "assistant", "tool")}
_JSON_TYPES: dict[type, str] = {str: "a string", list: "a list", dict: "an object"}


class Refusal(Exception):
    """The client's request cannot be served, and would fare no better if it were sent again."""

    def __init__(self, message: str, code: str = "invalid_request", status: int = 400) -> None:
        super().__init__(message)
        self.status, self.body = status, {"error": {"message": message, "type": "invalid_request_error", "code": code}}


@dataclass(frozen=True)
class Ask:
    messages: list[Message]
    tools: list[Mapping[str, Any]]
    max_tokens: int | None
    stop: tuple[str, ...]
    overridden: list[str]  # the sampling settings that it gave in vain


@dataclass(frozen=True)
class Answer:
    message: Message
    is_cut: bool
    prompt_tokens: int
    completion_tokens: int


def read_ask(body: Any) -> Ask:
    given = _field(body, "messages", "The request")
    limit, stop = body.get("max_completion_tokens") or body.get("max_tokens"), body.get("stop") or []
    tools = _numbered(body.get("tools") or [], "tools")
    _checked(body.get("stream_options") or {}, "stream_options", dict)
    ask = Ask(
        _named_results([_read_message(*each) for each in _numbered(given, "messages")]),
        [{"type": "function", "function": _field(tool, "function", where, dict)} for tool, where in tools],
        limit,
        tuple(
            _text(each, where) for each, where in _numbered([stop] if isinstance(stop, str) else stop, "stop") if each
        ),
        [name for name, neutral in _NEUTRAL.items() if body.get(name) not in (None, neutral)],
    )
    if not ask.messages:
        raise Refusal("messages is empty.")
    if limit is not None and not (isinstance(limit, int) and limit > 0):
        raise Refusal(f"max_tokens must be a whole number above 0, not {limit!r}.")
    if body.get("n") not in (None, 1):
        raise Refusal("n must be 1. Make one call for each reply.")
    if body.get("functions"):
        raise Refusal("Send tools in place of functions, which the model would never see.")
    return ask


def _checked(value: Any, where: str, kind: type) -> Any:
    """`where` is the value's place in the request, such as messages[1].content."""
    if not isinstance(value, kind):
        raise Refusal(f"{where} must be {_JSON_TYPES[kind]}, not {value!r:.60}.")
    return value


def _field(holder: Any, name: str, where: str, kind: type = object) -> Any:
    if name not in _checked(holder, where, dict):
        raise Refusal(f'{where} has no "{name}".')
    return _checked(holder[name], f'The "{name}" of {where}', kind)


def _numbered(items: Any, where: str) -> list[tuple[Any, str]]:
    return [(item, f"{where}[{index}]") for index, item in enumerate(_checked(items, where, list))]


def _text(content: Any, where: str) -> str:
    if isinstance(content, list):
        content = "".join(_text_of_part(*each) for each in _numbered(content, where))
    # A lone surrogate would make the tokenizer raise.
    return _checked("" if content is None else content, where, str).encode(errors="replace").decode()


def _text_of_part(part: Any, where: str) -> str:
    if (kind := _field(part, "type", where)) != "text":
        raise Refusal(f"An agent's messages hold only text, and {where} is {kind}.")
    return _field(part, "text", where, str)


def _read_message(given: Any, where: str) -> Message:
    if (role := _field(given, "role", where, str)) not in _ROLES:
        raise Refusal(f"The role of {where} must be one of {', '.join(_ROLES)}, not {role!r}.")
    message: Message = {"role": _ROLES[role], "content": _text(given.get("content"), f"{where}.content")}
    if message["role"] == "tool":
        message["tool_call_id"] = _text(_field(given, "tool_call_id", where), f"{where}.tool_call_id")
    if calls := given.get("tool_calls"):
        message["tool_calls"] = [_read_call(*each) for each in _numbered(calls, f"{where}.tool_calls")]
    return message


def _read_call(call: Any, where: str) -> Message:
    function = _field(call, "function", where, dict)
    name, arguments = _field(function, "name", f"{where}.function", str), function.get("arguments") or {}
    try:
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    except ValueError as error:
        raise Refusal(f"The arguments of {where} are not JSON: {error}.") from error
    call_id = _text(_field(call, "id", where), f"{where}.id")
    return {"type": "function", "function": {"name": name, "arguments": arguments}, "id": call_id}


def _named_results(messages: list[Message]) -> list[Message]:
    """Templates may write a result under its tool's name, which clients leave out."""
    names: dict[str, str] = {}
    for message in messages:
        names |= {call["id"]: call["function"]["name"] for call in message.get("tool_calls", ())}
        if message["role"] == "tool":
            message["name"] = names.get(message["tool_call_id"], "")
    return messages


def _parts(answer: Answer, number: int) -> tuple[dict[str, Any], Message, str, dict[str, int]]:
    calls = [
        {**call, "function": {**call["function"], "arguments": json.dumps(call["function"]["arguments"])}}
        for call in answer.message.get("tool_calls", ())
    ]
    message = answer.message | ({"tool_calls": calls} if calls else {})
    usage = {"prompt_tokens": answer.prompt_tokens, "completion_tokens": answer.completion_tokens}
    head = {"id": f"chatcmpl-{number}", "created": int(time.time()), "model": MODEL}
    finish = "tool_calls" if calls else "length" if answer.is_cut else "stop"
    return head, message, finish, usage | {"total_tokens": sum(usage.values())}


def completion(answer: Answer, number: int) -> dict[str, Any]:
    head, message, finish, usage = _parts(answer, number)
    choice = {"index": 0, "message": message, "finish_reason": finish}
    return head | {"object": "chat.completion", "choices": [choice], "usage": usage}


def events(answer: Answer, number: int, *, with_usage: bool) -> Iterator[str]:
    """The same answer as a stream. It comes in one piece, since no reader is waiting for its first word."""
    head, message, finish, usage = _parts(answer, number)
    for index, call in enumerate(message.get("tool_calls", ())):
        call["index"] = index
    chunks: list[dict[str, Any]] = [
        {"choices": [{"index": 0, "delta": delta, "finish_reason": reason}]}
        for delta, reason in ((message, None), ({}, finish))
    ]
    for chunk in chunks + [{"choices": [], "usage": usage}] * with_usage:
        yield f"data: {json.dumps(head | {'object': 'chat.completion.chunk'} | chunk)}\n\n"
    yield "data: [DONE]\n\n"
