"""Finds the tool calls in what a model says outside its reasoning."""

import copy
import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

lazy from trl.chat_template_utils import add_response_schema

from llmrl.chat.call_syntaxes import HARMONY, Syntax, inline_syntax, known_syntaxes
from llmrl.chat.template import MARKER, PROBE_CALL, PROBE_TOOL, Template
from llmrl.errors import UsageError
from llmrl.types import Message

_REST = {"content": "text", "content_args": {"strip": False}, "repeats": True, "join": ""}
# trl's patterns for a second call in these blocks also match prose such as "so, f(x)".
_BLOCKS = ("<|tool_call_start|>", "<function_calls>")
_ID = re.compile(r"[A-Za-z0-9]{9}")  # as Mistral's templates demand


def _normalised(call: Any) -> Message:
    function = call.get("function", call)
    if not isinstance(name := function["name"], str) or not name:
        raise ValueError("a call has no name")
    arguments: Any = next((function[key] for key in ("arguments", "args", "parameters") if function.get(key)), {})
    if isinstance(arguments, str):
        with suppress(ValueError):  # The model hears of it when the tool is called.
            arguments = json.loads(arguments)
    own_id = {"id": call["id"]} if isinstance(call.get("id"), str) and _ID.fullmatch(call["id"]) else {}
    return {"type": "function", "function": {"name": name, "arguments": arguments}, **own_id}


@dataclass(frozen=True)
class ToolParser:
    tokenizer: Any
    syntax: Syntax
    block: str = ""  # which every reply with a call contains

    def parse(self, text: str, stop: str, tools: Sequence[Any]) -> tuple[list[Message], str]:
        """The calls in `text`, and the rest of it. A reply with a malformed call has none, and stays text."""
        schema = {"start_anchor": "unused", "fields": {"tool_calls": self.syntax, "content": _REST}}
        # The stop token closes a call in some syntaxes, and would spoil its JSON in others.
        for candidate in (text, text + stop) if self.block in text else ():
            with suppress(ValueError, TypeError, KeyError, AttributeError, RecursionError):
                parsed = self.tokenizer.parse_response(candidate, schema, prefix="", tools=list(tools))
                found = parsed.get("tool_calls", [])
                found = found if isinstance(found, list) else [found]
                calls = [_normalised(call) for each in found for call in (each if isinstance(each, list) else [each])]
                return calls, parsed.get("content", "")
        return [], text

    def ends_inside_call(self, text: str, tools: Sequence[Any]) -> bool:
        """Where arguments are tags, the parser takes half a call for a whole one, and swallows whatever follows."""
        calls, rest = self.parse(text + MARKER, "", tools)
        return bool(calls) and MARKER not in rest

    def reads_probe(self, text: str) -> bool:
        return any(
            [call["function"] for call in self.parse(text[:end], "", [PROBE_TOOL])[0]] == [PROBE_CALL["function"]]
            for end in (len(text), len(text.rstrip().removesuffix(self.tokenizer.eos_token or "")))
        )


def _syntaxes(tokenizer: Any, template: Template) -> Iterator[Syntax]:
    if "<|channel|>" in template.source:
        yield HARMONY
    with suppress(ValueError, KeyError):
        yield add_response_schema(copy.copy(tokenizer)).response_template["fields"]["tool_calls"]
    yield from known_syntaxes()


def find_tool_parser(tokenizer: Any, template: Template) -> ToolParser:
    """The tokenizer's own, or else the first that reads back a call that the template has written."""
    name, advice = tokenizer.name_or_path, "an environment that answers through on_reply"
    unsuited = UsageError(
        f"The chat template of {name} knows nothing of tools. Use a model that was made for tools, or {advice}."
    )
    if not template.shows_results:
        raise unsuited
    written = template.written_call
    block = next((block for block in _BLOCKS if block in (written or "")), "")
    if own := (getattr(tokenizer, "response_template", None) or {}).get("fields", {}).get("tool_calls"):
        try:
            tokenizer.parse_response("", prefix="")
        except ValueError as error:
            if "missing from parsed output" not in str(error):
                raise UsageError(f"The tokenizer's response_template cannot be used: {error}") from error
        return ToolParser(tokenizer, own, block)
    if written is None:
        if syntax := inline_syntax(template.source):
            return ToolParser(tokenizer, syntax)
        if not template.lists_tools:
            raise unsuited
    else:
        for syntax in _syntaxes(tokenizer, template):
            if (parser := ToolParser(tokenizer, syntax, block)).reads_probe(written):
                return parser
    raise UsageError(
        f"Tool calls in the chat template of {name} cannot be parsed. Set the tokenizer's response_template to one "
        f"with a tool_calls field, or use {advice}."
    )
