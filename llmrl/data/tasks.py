"""Turns rows into tasks, and says which row is wrong when one is."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from llmrl.chat import ChatFormat
from llmrl.data import layouts, pictures
from llmrl.data.pictures import FOLDER_COLUMN, PICTURE_COLUMNS
from llmrl.data.templates import filled, template_fields
from llmrl.errors import UsageError
from llmrl.types import Prompt, Task, has_picture_parts
lazy from llmrl.data.decoding import plain_rows  # `datasets` is slow to import

NumberedRow = tuple[int, Mapping[str, Any]]

# A tokenizer takes some hundred bytes for each character, and aborts the process if it cannot get them.
MAX_CHARACTERS, _CHARACTERS_AT_ONCE = 4_000_000, 1_000_000
_PICTURES_AT_ONCE = 16  # rows, which a stream may give decoded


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
    needs_prompt: bool = True  # an agent may write its own
    dataset: str | None = None  # its name in a mixture
    skip_long_prompts: bool = False
    needed_columns: Collection[tuple[str, str]] = ()  # each with advice for when it is missing
    tools_for: Callable[[Mapping[str, Any]], Sequence[Any]] = lambda row: ()
    folders: Sequence[Path] = ()  # of the data files, from which pictures' paths may start
    picture_refusal: str | None = None  # why this run can have none

    def read(self, rows: Sequence[NumberedRow]) -> list[Task]:
        """A task for each row, but for those skipped as too long."""
        tasks = (
            task if task.pictures else replace(task, prompt_ids=ids)
            for batch in self._rendered_batches(rows)
            for task, ids in zip(batch, self.chat.encode([task.rendered for task in batch]))
        )
        return list(filter(self._fits, tasks))

    def chunks(self, rows: Iterable[NumberedRow], size: int) -> Iterator[tuple[NumberedRow, ...]]:
        """Of `size` rows, or fewer where they hold pictures."""
        chunk: list[NumberedRow] = []
        with_pictures = 0
        for numbered in rows:
            chunk.append(numbered)
            with_pictures += self.chat.reads_pictures and pictures.may_hold_pictures(numbered[1])
            if len(chunk) == size or with_pictures == _PICTURES_AT_ONCE:
                yield tuple(chunk)
                chunk, with_pictures = [], 0
        if chunk:
            yield tuple(chunk)

    def read_prompts(self, prompts: Sequence[Prompt | Mapping[str, Any]]) -> list[Task]:
        """Each is a prompt, or a row that holds one."""
        listed = list(prompts if isinstance(prompts, list | tuple) else plain_rows(prompts))
        if isinstance(prompts, str | Mapping) or any(map(layouts.is_message, listed)):
            raise UsageError("prompts is a list of texts, chats or rows. Put a single one in brackets.")
        rows = (prompt if isinstance(prompt, Mapping) else {self.prompt_column: prompt} for prompt in listed)
        return self.read(list(enumerate(rows, 1)))

    def prompt_cells(self, row: Any) -> list[Any]:
        """What a row's prompt is made from, whatever the wording around it."""
        names = template_fields(self.prompt_template or "") or (self.prompt_column, *layouts.CONVERSATION_COLUMNS)
        return [row.get(name) for name in (*sorted({*names}), *PICTURE_COLUMNS)] if isinstance(row, Mapping) else []

    def _rendered_batches(self, rows: Sequence[NumberedRow]) -> Iterator[list[Task]]:
        """Tasks that have no tokens yet, unless they have pictures."""
        batch: list[Task] = []
        size = 0
        for number, row in rows:
            try:
                task = self._render(number, row)
            except UsageError as error:
                raise UsageError(f"{self.name}, row {number}: {error}") from error
            if len(task.rendered) <= MAX_CHARACTERS:
                batch.append(task)
                size += len(task.rendered)
            if size > _CHARACTERS_AT_ONCE:
                yield batch
                batch, size = [], 0
        if batch:
            yield batch

    def _render(self, number: int, row: Mapping[str, Any]) -> Task:
        if not isinstance(row, Mapping):
            raise UsageError(f"A row must be a dict such as {{'prompt': ...}}, not {type(row).__name__}.")
        folders = self.folders
        if FOLDER_COLUMN in row:
            row = dict(row)
            folders = [folders[row.pop(FOLDER_COLUMN)]]
        picture_column = self._picture_column(row, folders)
        prompt: Prompt
        if self.prompt_template is None and not self.needs_prompt and row.get(self.prompt_column) is None:
            prompt, gold_reply = [{"role": "user", "content": ""}], None
        elif self.prompt_template is None:
            column = self._prompt_column(row)
            prompt, gold_reply = layouts.without_gold_reply(layouts.as_prompt(row[column]), column)
            prompt = layouts.with_system(prompt, row, column)
        else:
            prompt, gold_reply = filled(self.prompt_template, row), None
            if not prompt:
                raise UsageError("prompt_template gives an empty prompt.")
        row = layouts.with_answer(row, gold_reply)
        for column, advice in self.needed_columns:
            _require(row, column, advice)
        prompt, tools = self._as_chat(prompt), self.tools_for(row)
        images = pictures.listed(row[picture_column]) if picture_column else []
        if images or has_picture_parts(prompt):
            prompt, images = self._with_places(prompt, images)
        text = self.chat.render(prompt, tools=tools)
        if len(text) > MAX_CHARACTERS and not self.skip_long_prompts:
            raise UsageError(
                f"The prompt has {len(text):,} characters, and the limit is {MAX_CHARACTERS:,}. "
                "Set skip_long_prompts to leave such rows out."
            )
        if "\boxed" in text:
            raise UsageError(r"The prompt has a backspace where \boxed was meant. In JSON or Python, write \\boxed.")
        columns = {name: value for name, value in row.items() if name != "prompt"}
        task = Task(number, prompt, text, (), columns, tools, dataset=self.dataset)
        if not images and self._lacks_picture(row, text):
            raise UsageError("The prompt has a place for a picture, and `image` or `images` is empty.")
        if not images or len(text) > MAX_CHARACTERS:
            return task
        read = {id(image): pictures.read_picture(image, folders) for image in images}
        if picture_column:
            columns[picture_column] = pictures.as_column(row[picture_column], read)
        return self.chat.with_pictures(task, [read[id(image)] for image in images])

    def _picture_column(self, row: Mapping[str, Any], folders: Sequence[Path]) -> str | None:
        """The one that the model is to see. Any other must be of use to the template or a reward."""
        found, sees = layouts.picture_columns(row), self.chat.reads_pictures
        for name in PICTURE_COLUMNS if sees else ():
            if name in found or not pictures.listed(cell := row.get(name)):
                continue
            # Whatever it holds is meant as a picture, unless a reward reads it and it names no file.
            if not self._is_needed(name) or (isinstance(cell, str) and pictures.find_file(cell, folders)):
                found.append(name)
        if not found:
            return None
        found = [name for name in found if name not in template_fields(self.prompt_template or "")]
        shown = [name for name in found if sees and name in PICTURE_COLUMNS]
        if len(shown) > 1:
            raise UsageError("Both 'image' and 'images' hold pictures. Keep one of these columns.")
        if shown:
            return shown[0]
        if unused := [name for name in found if not self._is_needed(name)]:
            why = "only `image` or `images` is shown to the model" if sees else "the model reads text alone"
            raise UsageError(f"The column {unused[0]!r} holds images, and {why}. Drop or rename that column.")
        return None

    def _is_needed(self, column: str) -> bool:
        return any(column == needed for needed, _ in self.needed_columns)

    def _lacks_picture(self, row: Mapping[str, Any], text: str) -> bool:
        is_empty = self.chat.reads_pictures and any(not pictures.listed(row[n]) for n in PICTURE_COLUMNS if n in row)
        return is_empty and ("<image>" in text or self.chat.processor.marker in text)

    def _with_places(self, prompt: Prompt, images: list[Any]) -> tuple[Prompt, list[Any]]:
        """Text stays text only if it marks the pictures' places itself."""
        if self.picture_refusal:
            raise UsageError(self.picture_refusal)
        marker = self.chat.processor.marker
        if isinstance(prompt, str):
            if marker in prompt:
                return prompt, images
            prompt = [{"role": "user", "content": prompt}]
        return pictures.placed(prompt, images)

    def _prompt_column(self, row: Mapping[str, Any]) -> str:
        others = layouts.CONVERSATION_COLUMNS if self.prompt_column == "prompt" else ()
        present = [name for name in (self.prompt_column, *others) if name in row] or [self.prompt_column]
        # A row has a null in each column that only other rows or files have.
        column = next((name for name in present if not layouts.is_null(row.get(name))), present[0])
        _require(row, column, "Name the one that holds the prompt in prompt_column.")
        return column

    def _as_chat(self, prompt: Prompt) -> Prompt:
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


def _require(row: Mapping[str, Any], column: str, advice: str) -> None:
    if column not in row:
        raise UsageError(f"There is no column {column!r}, only {', '.join(map(repr, row))}. {advice}")
