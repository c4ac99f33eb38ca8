"""How models mark their reasoning, and the one form in which users' code gets it: `<think>...</think>answer`."""

import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

lazy from llmrl.types import Message, Prompt

THINK_OPEN, THINK_CLOSE = "<think>", "</think>"
# What templates and response templates call a message's reasoning.
FIELDS = ("reasoning_content", "thinking", "reasoning")
# A prefill's mark follows the header of the last turn. One that a question mentions has the end of a turn after it.
_PREFILLED = r"[>\]](?:\w*+\n)?\s*+(?:{opening})(?:(?!{closing}|<[^\s<>]++>|\[/?[A-Z_]++\]).)*+\Z"


@dataclass(frozen=True)
class Passage:
    text: str
    is_reasoning: bool = False
    ends: bool = True


@dataclass(frozen=True)
class Marks:
    """Patterns in a reply that was decoded with its special tokens."""

    opening: str
    closing: str
    headers: str | None = None  # where a reply is a series of messages: all that is not the answer's text
    spelling: tuple[str, str] | None = None  # of the two marks, where they simply stand in the text
    call_end: str | None = None  # a token that ends a turn with tool calls

    def left_open(self, prompt: str) -> bool:
        """Whether it ends inside reasoning, which the template or an assistant's prefill has begun."""
        prefilled = _PREFILLED.format(opening=self.opening, closing=self.closing)
        return any(re.search(each, prompt, re.DOTALL) for each in (rf"(?:{self.opening})\s*\Z", prefilled))

    def passages(self, reply: str, *, inside: bool) -> Iterator[Passage]:
        marks, start = {False: re.compile(self.opening), True: re.compile(self.closing)}, 0
        while (mark := marks[inside].search(reply, start)) and (inside or mark[0]):
            yield Passage(reply[start : mark.start()], inside)
            start, inside = mark.end(), not inside
        yield Passage(reply[start:], inside, ends=False)

    def tagged(self, passages: Sequence[Passage], spoken: Callable[[str], str]) -> str:
        """The passages in the one form. `spoken` drops special tokens."""
        return "".join(self._tagged(passage, spoken) for passage in passages)

    def _tagged(self, passage: Passage, spoken: Callable[[str], str]) -> str:
        text = passage.text
        if passage.is_reasoning:
            if self is not THINK:  # The model may write about these tags, which must not end its reasoning.
                text = re.sub("<(?=/?think>)", "<\u200b", text)
            return THINK_OPEN + spoken(text) + (THINK_CLOSE if passage.ends else "")
        if self.headers:
            return spoken(re.sub(self.headers, "", text, flags=re.DOTALL))
        return spoken(re.sub(self.closing, THINK_CLOSE, text))


THINK = Marks(THINK_OPEN, THINK_CLOSE)
# Each under a text that its chat templates contain. trl's response templates cover only whole replies of the first two.
_FAMILIES = {
    "<|channel|>": Marks(  # gpt-oss, whose answer is the final channel alone
        r"<\|channel\|>analysis\s*<\|message\|>",
        r"<\|end\|>",
        headers=r"<\|start\|>[^<]*|\A\s*to=[^<]*(?=<\||\Z)"
        r"|<\|channel\|>final.*?(?:<\|message\|>|\Z)|<\|channel\|>.*?(?:<\|end\|>|\Z)",
        call_end="<|call|>",
    ),
    "<|channel>": Marks(  # Gemma 4
        r"<\|channel>(?:thought\n?)?",
        r"<channel\|>",
        spelling=("<|channel>thought\n", "<channel|>"),
        call_end="<|tool_response>",
    ),
    "[THINK]": Marks(r"\[THINK\]", r"\[/THINK\]", spelling=("[THINK]", "[/THINK]")),  # Mistral
    "to=self": Marks(  # Muse
        r" ?to=self<\|message\|>", r"<\|eom\|>", headers=r"(?:<\|start\|>|\A\s*to=)[^<]*(?:<\|message\|>)?"
    ),
    "<|content_thinking|>": Marks(  # Inkling
        r"<\|content_thinking\|>",
        r"<\|end_message\|>",
        headers=r"(?<![^<>\s])[^<>\s]*+<\|content_invoke_tool_json\|>.*",
    ),
}


def find_marks(template: str, added_tokens: Collection[str], response_template: Mapping[str, Any] | None) -> Marks:
    """`THINK`, unless the template or the tokenizer shows others."""
    for place in (template, () if THINK_OPEN in template else added_tokens):
        if known := next((marks for sign, marks in _FAMILIES.items() if sign in place), None):
            return known
    fields = (response_template or {}).get("fields", {})
    field: Mapping[str, Any] = next((fields[name] for name in FIELDS if name in fields), {})
    opening, closing = _pattern(field, "open"), _pattern(field, "close")
    return Marks(opening, closing) if opening and closing and not re.search(closing, THINK_CLOSE) else THINK


def _pattern(field: Mapping[str, Any], side: str) -> str:
    literals = field.get(side, ())
    literals = [literals] if isinstance(literals, str) else literals
    return field.get(f"{side}_pattern") or "|".join(map(re.escape, literals))


def opening_in(prompt: str) -> str:
    """The end of a rendered prompt that opens the model's reasoning for it, from the tag on."""
    return prompt[prompt.rindex(THINK_OPEN) :] if THINK_OPEN in prompt and THINK.left_open(prompt) else ""


def after_opened_prompt(text: str) -> str:
    """A whole reply, as it reads where the prompt has written the opening tag."""
    return text.lstrip().removeprefix(THINK_OPEN) if text.lstrip().startswith(THINK_OPEN) else THINK_CLOSE + text


def with_opening_tags(prompt: Prompt, completion: Any, rendered_prompt: str) -> Any:
    """For a reader with another template, which would not see the tag that the policy's template wrote."""
    if isinstance(prompt, str) or prompt[-1]["role"] == "assistant" or not (tag := opening_in(rendered_prompt)):
        return completion
    return [{**turn, "content": tag + turn["content"]} if turn["role"] == "assistant" else turn for turn in completion]


def in_fields(message: Message) -> Message:
    """For a template with marks of its own, which writes them around a field of the message."""
    content = message.get("content")
    if message["role"] != "assistant" or not isinstance(content, str) or not content.lstrip().startswith(THINK_OPEN):
        return message
    reasoning, _, answer = content.lstrip().removeprefix(THINK_OPEN).partition(THINK_CLOSE)
    if message.get("tool_calls"):  # gpt-oss's template refuses both beside a call.
        reasoning, answer = reasoning + answer, ""
    return {**message, "content": answer} | dict.fromkeys(FIELDS, reasoning)
