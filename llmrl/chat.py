"""Text to tokens and back: templates, BOS, and where a reply ends."""

import copy
import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import jinja2
lazy from trl.chat_template_utils import add_response_schema, parse_response, supports_tool_calling

from llmrl.errors import UsageError
from llmrl.types import Message, Prompt, Task, Tokens

# Special tokens such as <think> are part of what a reply says, unlike <|im_start|> or <start_of_turn>.
_TAG = re.compile(r"</?(?!\w+_of_)[a-z_]+>|\[/?THINK\]")
_MARKER = "PLACEHOLDER7291"


class ChatFormat:
    def __init__(self, tokenizer: Any, template_kwargs: Mapping[str, Any] | None = None) -> None:
        self.tokenizer = tokenizer
        self._template_kwargs = dict(template_kwargs or {})
        bos = tokenizer.bos_token_id
        self._bos: Tokens = (bos,) if tokenizer("a")["input_ids"][:1] == [bos] else ()
        added = tokenizer.added_tokens_decoder.items()
        self._silent_ids = {
            *(token_id for token_id, token in added if token.special and not _TAG.fullmatch(token.content)),
            *(getattr(tokenizer, f"{role}_token_id") for role in ("bos", "eos", "pad", "unk")),
        }

    def render(self, prompt: Prompt, *, tools: Sequence[Any] = (), add_generation_prompt: bool = True) -> str:
        if isinstance(prompt, str):
            return prompt
        if not self.tokenizer.chat_template:
            raise UsageError(
                f"Chat prompts need a chat template, and the tokenizer of {self.tokenizer.name_or_path} has none. "
                "Use an instruction-tuned model, or text prompts without system_prompt and as_chat."
            )
        prefilled = add_generation_prompt and prompt[-1]["role"] == "assistant"
        try:
            return self.tokenizer.apply_chat_template(
                prompt,
                tokenize=False,
                add_generation_prompt=add_generation_prompt and not prefilled,
                continue_final_message=prefilled,
                **({"tools": list(tools)} if tools else {}) | self._template_kwargs,
            )
        except (jinja2.TemplateError, TypeError) as error:
            raise UsageError(f"The chat template refuses these messages: {error}") from error

    def encode(self, texts: Sequence[str]) -> list[Tokens]:
        """Whole prompts, each with one BOS if the tokenizer uses one, and nothing appended."""
        encoded = self.tokenizer(list(texts), add_special_tokens=False, verbose=False)["input_ids"]
        return [tuple(ids) if tuple(ids[:1]) == self._bos else (*self._bos, *ids) for ids in encoded]

    def encode_reply(self, task: Task, reply: str, stop_ids: frozenset[int]) -> Tokens:
        """The tokens that the model would write after the prompt to give `reply`, up to the one that ends it."""
        written, stop = reply, self.tokenizer.eos_token_id
        if not isinstance(task.prompt, str):
            turn = {"role": "assistant", "content": reply}
            whole = self.render([*task.prompt, turn], tools=task.tools, add_generation_prompt=False)
            # A template may put more before a reply than its generation prompt does, such as a channel's name.
            if task.prompt[-1]["role"] != "assistant" and whole.startswith(task.rendered):
                written = whole.removeprefix(task.rendered)
            stop = stop if (end_of_turn := self._end_of_turn_id()) is None else end_of_turn
        # Alone, the reply's first word might get a leading space that it does not have here.
        (joined,) = self.encode([task.rendered + written])
        ids = joined[len(task.prompt_ids) :]
        if joined[: len(task.prompt_ids)] != task.prompt_ids:
            ids = tuple(self.tokenizer(written, add_special_tokens=False, verbose=False)["input_ids"])
        ends = [place + 1 for place, token in enumerate(ids) if token in stop_ids]
        if ends and (written != reply or ends[-1] == len(ids)):
            while ends[-1] - 1 in ends:  # The template may follow the end of a turn with EOS.
                ends.pop()
            return ids[: ends[-1]]
        return ids if stop is None else (*ids, stop)

    def decode(self, ids: Sequence[int], after: Sequence[int] = ()) -> str:
        """What a reply says. Given the text's previous tokens, a leading space that belongs to it is kept."""
        context = self._decode(after[-4:])
        whole = self._decode([*after[-4:], *ids])
        return whole[len(context) :] if whole.startswith(context) else self._decode(ids)

    def _decode(self, ids: Sequence[int]) -> str:
        spoken = [token for token in ids if token not in self._silent_ids]
        return self.tokenizer.decode(spoken, clean_up_tokenization_spaces=False) if spoken else ""

    def stop_ids(self, model: Any) -> frozenset[int]:
        """Every token that the tokenizer, the model or the chat template ends a reply with."""
        found = {self.tokenizer.eos_token_id, self._end_of_turn_id()}
        for config in (model.config.get_text_config(), getattr(model, "generation_config", None)):
            listed = getattr(config, "eos_token_id", None)
            found.update(listed if isinstance(listed, list | tuple) else [listed])
        return frozenset(token for token in found if token is not None)

    def _end_of_turn_id(self) -> int | None:
        if not self.tokenizer.chat_template:
            return None
        turns = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": _MARKER}]
        closing = self.render(turns, add_generation_prompt=False).rpartition(_MARKER)[2].strip()
        ids = self.tokenizer(closing, add_special_tokens=False)["input_ids"]
        return next((token for token in ids if token in self.tokenizer.added_tokens_decoder), None)

    @cached_property
    def _control_tokens(self) -> re.Pattern[str]:
        special = [token.content for token in self.tokenizer.added_tokens_decoder.values() if token.special]
        return re.compile("|".join(map(re.escape, special)) or "(?!)")

    def defused(self, text: str) -> str:
        """An environment's text, with a zero-width space in whatever would otherwise end or open a turn."""
        return self._control_tokens.sub(lambda match: f"{match[0][0]}\u200b{match[0][1:]}", text)

    def between_turns(self, answers: Sequence[Message], stop_ids: frozenset[int], *, closed: bool) -> Tokens:
        """What the template puts between a reply and the next one. `closed` says that the reply has its stop token.

        The reply is a stand-in, since templates rewrite earlier turns and an episode's tokens may only grow.
        """
        reply: Message = {"role": "assistant", "content": _MARKER}
        with_tools = answers[0]["role"] == "tool"
        if with_tools:
            call = {"name": answers[0]["name"], "arguments": {"text": _MARKER}}
            reply = {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": call}]}
        safe = [{key: self.defused(value) for key, value in answer.items()} for answer in answers]
        _, found, rest = self.render([{"role": "user", "content": "Hello"}, reply, *safe]).partition(_MARKER)
        ids = self.tokenizer(rest, add_special_tokens=False, verbose=False)["input_ids"]
        end = next((place for place, token in enumerate(ids) if token in stop_ids), None)
        if not found or (end is None and with_tools):
            raise UsageError("The chat template does not show where the model's turn ends.")
        return tuple(ids if end is None else ids[end + closed :])

    @cached_property
    def tool_parser(self) -> Any:
        """A copy of the tokenizer that knows how its template writes a tool call."""
        advice = "Use a model that was made for tools, or an environment that answers through on_reply."
        if not supports_tool_calling(self.tokenizer):
            raise UsageError(f"The chat template of {self.tokenizer.name_or_path} knows nothing of tools. {advice}")
        if getattr(self.tokenizer, "response_template", None):
            return self.tokenizer
        try:
            return add_response_schema(copy.copy(self.tokenizer))
        except ValueError as error:
            raise UsageError(f"Tool calls in this chat template cannot be parsed. {advice}") from error

    def tool_calls(self, ids: Sequence[int], after: Sequence[int], tools: Sequence[Any]) -> Message:
        """The reply as a message if it calls tools, and otherwise an empty dict."""
        parsed = parse_response(self.tool_parser, list(ids), prefix=list(after), tools=list(tools))
        return parsed if parsed.get("tool_calls") else {}
