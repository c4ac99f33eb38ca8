"""Renders messages of one shape with any chat template. What a template wants is found by trying, when first needed."""

import json
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import jinja2

from llmrl.chat.reasoning import THINK, find_marks, in_fields
from llmrl.errors import UsageError
from llmrl.types import Message

MARKER = "PLACEHOLDER7291"
GREETING: Message = {"role": "user", "content": "Hello"}
_NAME = "probe_tool"
_PARAMETERS = {
    "type": "object",
    "properties": {"text": {"type": "string", "description": "Any."}},
    "required": ["text"],
}
PROBE_TOOL = {"type": "function", "function": {"name": _NAME, "description": "A tool.", "parameters": _PARAMETERS}}
PROBE_CALL: Message = {
    "type": "function",
    "id": "call00000",
    "function": {"name": _NAME, "arguments": {"text": MARKER}},
}
_CALLING: Message = {"role": "assistant", "content": "", "tool_calls": [PROBE_CALL]}
_RESULT: Message = {"role": "tool", "name": _NAME, "tool_call_id": PROBE_CALL["id"], "content": "RESULT7291"}


def _with_json_arguments(message: Message) -> Message:
    def converted(call: Message) -> Message:
        if isinstance(arguments := call.get("function", {}).get("arguments", ""), str):
            return call
        return {**call, "function": {**call["function"], "arguments": json.dumps(arguments, ensure_ascii=False)}}

    return {**message, "tool_calls": [*map(converted, message["tool_calls"])]} if message.get("tool_calls") else message


def _in_parts(message: Message) -> Message:
    content = message.get("content")
    return {**message, "content": [{"type": "text", "text": content}]} if isinstance(content, str) else message


def _with_system_tools(messages: Sequence[Message], tools: Sequence[Any]) -> list[Message]:
    """Phi-4-mini's template reads the tools from the system message, as JSON text."""
    if messages[0]["role"] != "system":
        messages = [{"role": "system", "content": ""}, *messages]
    return [{"tools": json.dumps([tool["function"] for tool in tools]), **messages[0]}, *messages[1:]]


class Template:
    def __init__(self, tokenizer: Any, options: Mapping[str, Any], source: str | None = None) -> None:
        """`source` replaces the tokenizer's own template."""
        self._tokenizer, self._options = tokenizer, {"chat_template": source, **options} if source else options
        given = source or tokenizer.chat_template or ""
        self.source: str = "".join(given.values()) if isinstance(given, Mapping) else given
        added = {token.content for token in tokenizer.added_tokens_decoder.values()}
        self.marks = find_marks(self.source, added, getattr(tokenizer, "response_template", None))

    def render(self, messages: Sequence[Message], tools: Sequence[Any] = (), *, open_reply: bool = True) -> str:
        """With `open_reply`, the text ends where the model goes on: in a last message of its own, or in a new one."""
        if not self.source:
            raise UsageError(
                f"Chat prompts need a chat template, and the tokenizer of {self._tokenizer.name_or_path} has none. "
                "Use an instruction-tuned model, or text prompts without system_prompt and as_chat."
            )
        if self.marks.headers or self.marks.spelling:
            whole = len(messages) - (open_reply and messages[-1]["role"] == "assistant")
            messages = [*map(in_fields, messages[:whole]), *messages[whole:]]
        if any(message.get("tool_calls") for message in messages) and self._wants_json_arguments:
            messages = [*map(_with_json_arguments, messages)]
        if tools and "<|/tool|>" in self.source:
            messages = _with_system_tools(messages, tools)
        return self._apply([*map(_in_parts, messages)] if self._wants_parts else messages, tools, open_reply)

    def _apply(self, messages: Sequence[Message], tools: Sequence[Any], open_reply: bool) -> str:
        prefilled = open_reply and messages[-1]["role"] == "assistant"
        try:
            return self._tokenizer.apply_chat_template(
                messages,
                tokenize=False,
                add_generation_prompt=open_reply and not prefilled,
                continue_final_message=prefilled,
                **({"tools": list(tools)} if tools else {}) | dict(self._options),
            )
        except (jinja2.TemplateError, TypeError) as error:
            raise UsageError(f"The chat template refuses these messages: {error}") from error

    def _attempt(self, messages: Sequence[Message], tools: Sequence[Any] = ()) -> str:
        try:
            return self._apply(messages, tools, open_reply=False)
        except UsageError:
            return ""

    @cached_property
    def _wants_parts(self) -> bool:
        """Some multimodal templates drop content that is a plain string."""
        asked = {"role": "user", "content": MARKER}
        return MARKER not in self._attempt([asked]) and MARKER in self._attempt([_in_parts(asked)])

    def _exchange(self, calling: Message) -> str:
        return self._attempt([GREETING, calling, _RESULT], [PROBE_TOOL])

    @cached_property
    def _wants_json_arguments(self) -> bool:
        """DeepSeek V3's templates take a call's arguments only as text."""
        return not self._exchange(_CALLING) and bool(self._exchange(_with_json_arguments(_CALLING)))

    @cached_property
    def _probe_exchange(self) -> str:
        return self._exchange(_with_json_arguments(_CALLING) if self._wants_json_arguments else _CALLING)

    @property
    def shows_calls(self) -> bool:
        return MARKER in self._probe_exchange

    @property
    def written_call(self) -> str | None:
        """`PROBE_CALL` as the model would write it."""
        if not self.shows_calls:
            return None
        prompt = self.render([GREETING], [PROBE_TOOL])
        whole = self.render([GREETING, _CALLING], [PROBE_TOOL], open_reply=False)
        # The two part where the prompt opens the reasoning, which may be inside the call's first tag.
        start = next((n for n, (one, other) in enumerate(zip(prompt, whole)) if one != other), len(prompt))
        return whole[start if start == len(prompt) else whole.rfind(">", 0, start) + 1 :]

    @property
    def shows_results(self) -> bool:
        return bool(self.source) and _RESULT["content"] in self._probe_exchange

    @property
    def lists_tools(self) -> bool:
        return _NAME in self.render([GREETING], [PROBE_TOOL])

    @property
    def may_open_reasoning(self) -> bool:
        return self.marks is not THINK or THINK.opening in self.source
