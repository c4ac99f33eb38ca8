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
    try:
        limit, stop = body.get("max_completion_tokens") or body.get("max_tokens"), body.get("stop") or ()
        ask = Ask(
            _named_results([_read_message(message) for message in body["messages"]]),
            [{"type": "function", "function": dict(tool["function"])} for tool in body.get("tools") or ()],
            limit,
            tuple(_text(each) for each in ([stop] if isinstance(stop, str) else stop) if each),
            [name for name, neutral in _NEUTRAL.items() if body.get(name) not in (None, neutral)],
        )
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise Refusal(f"This is not a chat-completions request ({type(error).__name__}: {error}).") from error
    if not ask.messages:
        raise Refusal("messages is empty.")
    if limit is not None and not (isinstance(limit, int) and limit > 0):
        raise Refusal(f"max_tokens must be a whole number above 0, not {limit!r}.")
    if body.get("n") not in (None, 1):
        raise Refusal("n must be 1. Make one call for each reply.")
    return ask


def _text(content: Any) -> str:
    if isinstance(content, list):
        if other := next((part["type"] for part in content if part["type"] != "text"), None):
            raise Refusal(f"An agent's messages hold only text, not {other}.")
        content = "".join(part["text"] for part in content)
    # A lone surrogate would make the tokenizer raise.
    return ("" if content is None else content).encode(errors="replace").decode()


def _read_message(given: Mapping[str, Any]) -> Message:
    if given["role"] not in _ROLES:
        raise Refusal(f"A message's role must be one of {', '.join(_ROLES)}, not {given['role']!r}.")
    message: Message = {"role": _ROLES[given["role"]], "content": _text(given.get("content"))}
    if message["role"] == "tool":
        message["tool_call_id"] = _text(given["tool_call_id"])
    if calls := given.get("tool_calls"):
        message["tool_calls"] = [
            {"type": "function", "function": _read_function(call["function"]), "id": call["id"]} for call in calls
        ]
    return message


def _read_function(function: Mapping[str, Any]) -> Message:
    arguments = function.get("arguments") or {}
    return {"name": function["name"], "arguments": json.loads(arguments) if isinstance(arguments, str) else arguments}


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
