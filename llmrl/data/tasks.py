"""Turns rows into tasks, and says which row is wrong when one is."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from llmrl.chat import ChatFormat
from llmrl.errors import UsageError
from llmrl.types import Prompt, Task

NumberedRow = tuple[int, Mapping[str, Any]]

# A tokenizer takes some hundred bytes for each character, and aborts the process if it cannot get them.
MAX_CHARACTERS, _CHARACTERS_AT_ONCE = 4_000_000, 1_000_000

# Only {name} is a field, so that \boxed{} and JSON examples need no escaping; {{ and }} are plain braces.
_FIELD = re.compile(r"\{\{(\w*)\}\}|\{([^\W\d]\w*)\}")


def template_fields(template: str) -> list[str]:
    return [field for _, field in _FIELD.findall(template) if field]


def _is_message(turn: Any) -> bool:
    return (
        isinstance(turn, Mapping) and isinstance(turn.get("role"), str) and ("content" in turn or "tool_calls" in turn)
    )


def _has_media(row: Mapping[str, Any], prompt: Prompt) -> bool:
    contents = [] if isinstance(prompt, str) else [turn.get("content") for turn in prompt]
    parts = [part for content in contents if isinstance(content, list) for part in content]
    attached = any(not isinstance(row.get(column), str | int | float | None) for column in ("image", "images"))
    return attached or any(isinstance(part, Mapping) and part.get("type", "text") != "text" for part in parts)


@dataclass(frozen=True)
class TaskReader:
    name: str  # of the dataset, for messages
    chat: ChatFormat
    context: int | None
    max_completion_length: int
    prompt_column: str = "prompt"
    prompt_template: str | None = None
    system_prompt: str | None = None
    as_chat: bool = False
    skip_long_prompts: bool = False
    needed_columns: Collection[tuple[str, str]] = ()  # each with who needs it
    tools_for: Callable[[Mapping[str, Any]], Sequence[Any]] = lambda row: ()

    def read(self, rows: Sequence[NumberedRow]) -> list[Task]:
        """A task for each row, but for those skipped as too long."""
        tasks: list[Task] = []
        batch: list[tuple[NumberedRow, tuple[Prompt, str, Sequence[Any]]]] = []
        size = 0
        for place, (number, row) in enumerate(rows, 1):
            rendered = self._render(number, row)
            if self._is_within_limit(number, rendered[1]):
                batch.append(((number, row), rendered))
                size += len(rendered[1])
            if batch and (size > _CHARACTERS_AT_ONCE or place == len(rows)):
                encoded = self.chat.encode([text for _, (_, text, _) in batch])
                for ((number, row), (prompt, text, tools)), ids in zip(batch, encoded):
                    columns = {name: value for name, value in row.items() if name != "prompt"}
                    tasks += filter(self._fits, [Task(number, prompt, text, ids, columns, tools)])
                batch, size = [], 0
        return tasks

    def _is_within_limit(self, number: int, text: str) -> bool:
        if len(text) > MAX_CHARACTERS and not self.skip_long_prompts:
            raise UsageError(
                f"{self.name}, row {number}: The prompt has {len(text):,} characters, and the limit is "
                f"{MAX_CHARACTERS:,}. Set skip_long_prompts to leave such rows out."
            )
        return len(text) <= MAX_CHARACTERS

    def read_prompts(self, prompts: Sequence[Prompt | Mapping[str, Any]]) -> list[Task]:
        """Each is a prompt, or a row that holds one."""
        if isinstance(prompts, str | Mapping) or any(map(_is_message, listed := list(prompts))):
            raise UsageError("prompts is a list of texts, chats or rows. Put a single one in brackets.")
        rows = (prompt if isinstance(prompt, Mapping) else {self.prompt_column: prompt} for prompt in listed)
        return self.read(list(enumerate(rows, 1)))

    def _render(self, number: int, row: Mapping[str, Any]) -> tuple[Prompt, str, Sequence[Any]]:
        try:
            if not isinstance(row, Mapping):
                raise UsageError(f"A row must be a dict such as {{'prompt': ...}}, not {type(row).__name__}.")
            for column, user in self.needed_columns:
                self._column(row, column, f"{user} takes an argument of that name.")
            prompt, tools = self._prompt(row), self.tools_for(row)
            return prompt, self.chat.render(prompt, tools=tools), tools
        except UsageError as error:
            raise UsageError(f"{self.name}, row {number}: {error}") from error

    @staticmethod
    def _column(row: Mapping[str, Any], column: str, advice: str) -> Any:
        if column not in row:
            raise UsageError(f"There is no column {column!r}, only {', '.join(map(repr, row))}. {advice}")
        return row[column]

    def _prompt(self, row: Mapping[str, Any]) -> Prompt:
        def fill(match: re.Match[str]) -> str:
            if match[2] is None:
                return f"{{{match[1]}}}"
            value = self._column(row, match[2], f"For plain braces in prompt_template, write {{{match[0]}}}.")
            if value is None:
                raise UsageError(f"{match[2]!r}, which prompt_template uses, has no value.")
            return str(value)

        if self.prompt_template is None:
            prompt = self._column(row, self.prompt_column, "Name the one that holds the prompt in prompt_column.")
        else:
            prompt = _FIELD.sub(fill, self.prompt_template)
        if not (isinstance(prompt, str) or (isinstance(prompt, list) and all(map(_is_message, prompt)))) or not prompt:
            raise UsageError(f"A prompt must be text, or messages with a role and content, not {prompt!r:.80}.")
        if _has_media(row, prompt):
            raise UsageError("This row has images or other media, and llmrl trains on text alone.")
        if isinstance(prompt, str):
            if not self.as_chat and self.system_prompt is None:
                return prompt
            prompt = [{"role": "user", "content": prompt}]
        if self.system_prompt is not None and prompt[0]["role"] != "system":
            return [{"role": "system", "content": self.system_prompt}, *prompt]
        return prompt

    def _fits(self, task: Task) -> bool:
        length = len(task.prompt_ids)
        if length == 0:
            raise UsageError(f"{self.name}, row {task.row}: The prompt has no tokens.")
        if self.context is None or length + self.max_completion_length <= self.context:
            return True
        if self.skip_long_prompts:
            return False
        raise UsageError(
            f"{self.name}, row {task.row}: A prompt of {length} tokens and max_completion_length="
            f"{self.max_completion_length} do not fit the model's context of {self.context}. "
            "Lower max_completion_length, or set skip_long_prompts to leave such rows out."
        )
