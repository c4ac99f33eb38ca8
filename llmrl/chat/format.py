"""Text to tokens and back: BOS, what a reply says, and where it ends."""

import logging
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from itertools import groupby
from typing import Any

from llmrl.chat.reasoning import THINK, THINK_CLOSE, THINK_OPEN, Passage, after_opened_prompt, opening_in
from llmrl.chat.template import GREETING, MARKER, Template
from llmrl.chat.tool_calls import ToolParser, find_tool_parser
from llmrl.errors import UsageError
from llmrl.models.vision.processor import Processor
from llmrl.pictures import Picture, Shown
from llmrl.types import Message, Prompt, Task, Tokens, has_picture_parts

logger = logging.getLogger("llmrl")

# Special tokens such as <think> are part of what a reply says, unlike <|im_start|> or <start_of_turn>.
_TAG = re.compile(r"</?(?!\w+_of_)[a-z_]+>")
_PROMPT_END = 48  # tokens: enough for any mark that opens reasoning, even a byte at a time


def _any_of(tokens: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(tokens, key=len, reverse=True))) or "(?!)")


def _defused(tokens: re.Pattern[str], text: str) -> str:
    return tokens.sub(lambda match: f"{match[0][0]}\u200b{match[0][1:]}", text)


class ChatFormat:
    def __init__(
        self, tokenizer: Any, template_kwargs: Mapping[str, Any] | None = None, processor: Processor | None = None
    ) -> None:
        self.tokenizer, self._processor, self._options = tokenizer, processor, template_kwargs or {}
        self._template = Template(tokenizer, self._options)
        bos = tokenizer.bos_token_id
        self._bos: Tokens = (bos,) if tokenizer("a")["input_ids"][:1] == [bos] else ()
        self._added = tokenizer.added_tokens_decoder
        self._silent_ids = {
            *(
                token_id
                for token_id, token in self._added.items()
                if token.special and not _TAG.fullmatch(token.content)
            ),
            *(getattr(tokenizer, f"{role}_token_id") for role in ("bos", "eos", "pad", "unk")),
        }

    # From messages to tokens

    def render(self, prompt: Prompt, *, tools: Sequence[Any] = (), add_generation_prompt: bool = True) -> str:
        if isinstance(prompt, str):
            return prompt
        template = self._picture_template if self.reads_pictures and has_picture_parts(prompt) else self._template
        return template.render(prompt, tools, open_reply=add_generation_prompt)

    @property
    def reads_pictures(self) -> bool:
        return self._processor is not None and self._processor.placeholder_id is not None

    @property
    def processor(self) -> Processor:
        """For a prompt that has pictures."""
        if self._processor is None:
            raise UsageError("There is a picture, and this model reads text alone.")
        self._processor.require_vision()
        return self._processor

    @cached_property
    def _picture_template(self) -> Template:
        """The tokenizer's if that shows pictures. In some checkpoints, only the processor's does."""
        asked = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": MARKER}]}]
        with suppress(UsageError):
            if self.processor.marker in self._template.render(asked):
                return self._template
        return Template(self.tokenizer, self._options, self.processor.opened.chat_template)

    def with_pictures(self, task: Task, pictures: Sequence[Picture]) -> Task:
        """With the tokens of its rendered prompt, in which each picture's marker becomes its placeholders."""
        sizes = [picture.size for picture in pictures]
        (ids,) = self.encode([self.processor.expanded(task.rendered, sizes)])
        return replace(task, prompt_ids=ids, pictures=tuple(map(Shown, pictures, self.processor.places(ids, sizes))))

    def encode(self, texts: Sequence[str]) -> list[Tokens]:
        """Whole prompts, each with one BOS if the tokenizer uses one, and nothing appended."""
        encoded = self.tokenizer(list(texts), add_special_tokens=False, verbose=False)["input_ids"]
        return [tuple(ids) if tuple(ids[:1]) == self._bos else (*self._bos, *ids) for ids in encoded]

    def encode_reply(self, task: Task, reply: str, stop_ids: frozenset[int]) -> Tokens:
        """The tokens that the model would write after the prompt to give `reply`, up to the one that ends it."""
        # Some templates drop the reasoning of a finished message, so its marks are written here.
        spelling = self._template.marks.spelling if THINK_OPEN in reply else None
        if spelling:
            reply = reply.replace(THINK_OPEN, spelling[0]).replace(THINK_CLOSE, spelling[1])
        written, stop = reply, self.tokenizer.eos_token_id
        if not isinstance(task.prompt, str):
            turn = {"role": "assistant", "content": reply}
            whole = self.render([*task.prompt, turn], tools=task.tools, add_generation_prompt=False)
            # A template may put more before a reply than its generation prompt does, such as a channel's name.
            if task.prompt[-1]["role"] != "assistant" and not spelling and whole.startswith(task.rendered):
                written = whole.removeprefix(task.rendered)
            stop = stop if (end_of_turn := self._end_of_turn_id) is None else end_of_turn
        # Alone, the reply's first word might get a leading space that it does not have here.
        (joined,) = self.encode([task.rendered + written])
        before = self.encode([task.rendered])[0] if task.pictures else task.prompt_ids
        ids = joined[len(before) :]
        if joined[: len(before)] != before:
            ids = self._ids(written)
        ends = [place + 1 for place, token in enumerate(ids) if token in stop_ids]
        if ends and (written != reply or ends[-1] == len(ids)):
            while ends[-1] - 1 in ends:  # The template may follow the end of a turn with EOS.
                ends.pop()
            return ids[: ends[-1]]
        return ids if stop is None else (*ids, stop)

    @cached_property
    def _control_tokens(self) -> re.Pattern[str]:
        return _any_of(token.content for token in self._added.values() if token.special)

    def defused(self, text: str) -> str:
        """An environment's text, with a zero-width space in whatever would otherwise end or open a turn."""
        return _defused(self._control_tokens, text)

    def between_turns(self, task: Task, answers: Sequence[Message], stop_ids: frozenset[int], last: int) -> Tokens:
        """What the template puts between a reply, whose last token is `last`, and the next one.

        The reply is a stand-in, since templates rewrite earlier turns and an episode's tokens may only grow.
        """
        safe = [{key: self.defused(value) for key, value in answer.items()} for answer in answers]
        reply: Message = {"role": "assistant", "content": MARKER}
        if with_calls := answers[0]["role"] == "tool" and self._template.shows_calls:
            calls: list[Message] = [
                {"type": "function", "id": each["tool_call_id"], "function": {"name": each["name"], "arguments": {}}}
                for each in safe
                if each["role"] == "tool"
            ]
            calls[-1]["function"]["arguments"] = {"text": MARKER}
            reply = {"role": "assistant", "content": "", "tool_calls": calls}
        # A system message may switch reasoning off for every turn.
        system = [turn for turn in task.prompt[:1] if not isinstance(turn, str) and turn["role"] == "system"]
        _, found, rest = self.render([*system, GREETING, reply, *safe], tools=task.tools).partition(MARKER)
        ids = self._ids(rest)
        end = next((place for place, token in enumerate(ids) if token in stop_ids or token == self._closer), None)
        if not found or (end is None and with_calls):
            raise UsageError("The chat template does not show where the model's turn ends.")
        if end is None or last not in stop_ids:
            return ids[end:]
        if last in ids[end : end + 2]:
            return ids[ids.index(last, end) + 1 :]
        # The model closed its turn with another token. One that opens the next turn, as in GLM, is still needed.
        return ids[end + (ids[end] == self._closer) :]

    def _ids(self, text: str) -> Tokens:
        return tuple(self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])

    # Where a reply ends

    def stop_ids(self, model: Any) -> frozenset[int]:
        """Every token that the tokenizer, the model or the chat template ends a reply with."""
        found = {self.tokenizer.eos_token_id, self._end_of_turn_id}
        found.update(key for key, token in self._added.items() if token.content == self._template.marks.call_end)
        for config in (model.config.get_text_config(), getattr(model, "generation_config", None)):
            listed = getattr(config, "eos_token_id", None)
            found.update(listed if isinstance(listed, list | tuple) else [listed])
        return frozenset(token for token in found if token is not None)

    def _added_after_reply(self, *later: Message) -> list[int]:
        if not self._template.source:
            return []
        turns = [GREETING, {"role": "assistant", "content": MARKER}, *later]
        closing = self.render(turns, add_generation_prompt=False).rpartition(MARKER)[2]
        closing = closing.partition(GREETING["content"])[0].strip()
        return [token for token in self._ids(closing) if token in self._added]

    @cached_property
    def _end_of_turn_id(self) -> int | None:
        # A token that also ends the reasoning must not end the reply.
        closing = self._template.marks.closing
        return next((n for n in self._added_after_reply() if not re.fullmatch(closing, self._added[n].content)), None)

    @cached_property
    def _closer(self) -> int | None:
        """What closes a reply once another turn follows it, which in gpt-oss is not the token that the model writes."""
        added = self._added_after_reply(GREETING)
        # A token that stands alone between two turns may as well open the second.
        return (
            added[0] if self._end_of_turn_id is not None and (len(added) > 1 or self._end_of_turn_id in added) else None
        )

    # From tokens to a message

    @cached_property
    def tool_parser(self) -> ToolParser:
        return find_tool_parser(self.tokenizer, self._template)

    def require_tools(self) -> None:
        """Fails now if the template is of no use for them."""
        if self.tool_parser and not self._template.lists_tools:
            logger.warning("This chat template does not list the tools. Describe them in the system prompt.")

    def read_reply(self, task: Task, ids: Sequence[int], so_far: Sequence[int], *, stopped: bool) -> Message:
        """A turn as everything else sees it: any reasoning in `<think>` tags, the answer, and any tool calls.

        `so_far` is all that came before `ids`, and `stopped` says that the last of those is a stop token.
        """
        marks, said = self._template.marks, ids[:-1] if stopped else ids
        after = so_far if isinstance(task.prompt, str) else ()
        is_later = len(so_far) > len(task.prompt_ids)
        if marks is THINK and not task.tools and not (is_later and self._template.may_open_reasoning):
            return {"role": "assistant", "content": self.decode(said, after)}

        inside = marks.left_open(self.verbatim(so_far[-_PROMPT_END:]) if is_later else task.rendered)
        passages = list(marks.passages(self._marked_text(said, after), inside=inside))
        calls: list[Message] = []
        if task.tools:
            outside = "".join(passage.text for passage in passages if not passage.is_reasoning)
            calls, rest = self.tool_parser.parse(outside, self.verbatim(ids[len(said) :]), task.tools)
            if calls and not stopped and self.tool_parser.ends_inside_call(outside, task.tools):
                calls = []
            if calls:
                thoughts = [passage for passage in passages if passage.is_reasoning]
                passages = [*thoughts, Passage(rest)]
        text = marks.tagged(passages, lambda text: self._silent_tokens.sub("", text))
        text = text.rstrip() if calls else text
        # Rewards learn from the rendered prompt whether the block is open, so every turn has to agree with that.
        text = after_opened_prompt(text) if marks is THINK and opening_in(task.rendered) else text
        return {"role": "assistant", "content": text, **({"tool_calls": calls} if calls else {})}

    def decode(self, ids: Sequence[int], after: Sequence[int] = ()) -> str:
        """The text without control tokens."""
        ids, after = ([token for token in each if token not in self._silent_ids] for each in (ids, after[-4:]))
        return self.verbatim(ids, after)

    def verbatim(self, ids: Sequence[int], after: Sequence[int] = ()) -> str:
        """With its control tokens. Given the tokens before it, a leading space that belongs to it is kept."""
        if after:
            context, whole = self.verbatim(after[-4:]), self.verbatim([*after[-4:], *ids])
            if whole.startswith(context):
                return whole[len(context) :]
        return self.tokenizer.decode(list(ids), clean_up_tokenization_spaces=False) if ids else ""

    @cached_property
    def _silent_tokens(self) -> re.Pattern[str]:
        return _any_of(self._added[token].content for token in self._silent_ids if token in self._added)

    def _marked_text(self, ids: Sequence[int], after: Sequence[int]) -> str:
        """With its control tokens. One that the model has spelled out of ordinary tokens marks nothing."""
        text = self.verbatim(ids, after)
        if len(self._silent_tokens.findall(text)) <= sum(token in self._silent_ids for token in ids):
            return text
        runs = ((is_silent, self.verbatim(list(run))) for is_silent, run in groupby(ids, self._silent_ids.__contains__))
        return "".join(run if is_silent else _defused(self._silent_tokens, run) for is_silent, run in runs)
