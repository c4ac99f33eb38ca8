"""Which rows a run trains on and holds out, and in what order. One integer, the cursor, is the whole position."""

import hashlib
import json
import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import chain, count, islice
from typing import Any

import datasets
import numpy as np
from torch.utils.data import IterableDataset

from llmrl.calls import exit_as_error
from llmrl.data.tasks import NumberedRow, TaskReader
from llmrl.data.ties import LONGEST_REST, Ties, sits_out
from llmrl.errors import UsageError
from llmrl.seeds import derive_seed
from llmrl.types import Cursor, Task

CHECKED_ROWS, _CHECKED_PICTURES = 10_000, 256
_READ_AT_ONCE = 500
_UNREPEATABLE = "different on every pass"
_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")

HeldOutRow = tuple[str | None, int, str]  # the dataset's name in a mixture, the row's number and its prompt's digest


def is_stream(dataset: Any) -> bool:
    return isinstance(dataset, datasets.IterableDataset | IterableDataset) or not hasattr(dataset, "__len__")


def digest(value: Any) -> str:
    """The same in every process, for values that JSON or repr can tell apart."""

    def plain(other: Any) -> Any:
        if not isinstance(other, set | frozenset):
            return _ADDRESS.sub("", repr(other))
        try:
            return sorted(other)
        except TypeError:
            return sorted(other, key=repr)

    return hashlib.blake2b(json.dumps(value, default=plain).encode(), digest_size=16).hexdigest()


@dataclass(frozen=True)
class Survey:
    rows: int
    lengths: list[int]  # of the prompts that fit
    fingerprint: str
    evaluated: int  # rows that are left out because they repeat a held-out prompt
    first_prompt: str  # as the model reads it

    @property
    def repeats(self) -> bool:
        """Whether another reader would get the same rows."""
        return self.fingerprint != _UNREPEATABLE

    @property
    def skipped(self) -> int:
        return self.rows - len(self.lengths)


def _prompt_key(task: Task) -> str:
    """From the data, since a chat template may print the date. Arrow adds null fields that JSON does not have."""
    if isinstance(task.prompt, str):
        return digest(task.prompt) + _picture_key(task)
    turns = [sorted((key, value) for key, value in turn.items() if value is not None) for turn in task.prompt]
    return digest(turns) + _picture_key(task)


def _picture_key(task: Task) -> str:
    return "".join(shown.picture.digest for shown in task.pictures)


def _rows_at(dataset: Any, numbers: list[int]) -> list[NumberedRow]:
    """Those that exist. A stream's numbers start at 1 and have no gaps."""
    if is_stream(dataset):
        return list(zip(numbers, dataset)) if numbers else []
    return [(number, dataset[number - 1]) for number in numbers if number <= len(dataset)]


def read_tasks(dataset: Any, reader: TaskReader, limit: int | None) -> list[Task]:
    """The first `limit` rows, in order."""
    if limit is None and is_stream(dataset):
        raise UsageError(f"{reader.name} is a stream of unknown length. Set eval_size to say how many rows to use.")
    tasks = reader.read(list(islice(enumerate(dataset, 1), limit)))
    if not tasks:
        raise UsageError(f"{reader.name} has no rows that can be used.")
    return tasks


class Schedule:
    """An endless sequence of training rows: epoch after epoch, shuffled unless they come as a stream."""

    def __init__(
        self,
        dataset: Any,
        reader: TaskReader,
        *,
        seed: int,
        shuffle: bool,
        holdout: int = 0,
        run_rows: Collection[HeldOutRow] = (),
        prompts_are_tasks: bool = True,
    ) -> None:
        """`run_rows` stay held out if they are still in their places, whatever the length and `holdout` are by now.

        `prompts_are_tasks` is false where an environment makes different tasks of one prompt.
        """
        self._dataset, self.reader, self._seed, self._shuffle = dataset, reader, seed, shuffle
        self._stream = is_stream(dataset)
        if isinstance(dataset, datasets.IterableDataset):
            self._dataset = dataset.with_format(None)  # a copy, because we set its epoch
        self._rows: Iterator[NumberedRow] = iter(())
        self._cursor: int | None = None

        earlier = sorted(row for row in run_rows if holdout and row[0] == reader.dataset)
        held_out = _rows_at(dataset, [number for _, number, _ in earlier])
        if not earlier or self._marked(held_out) != earlier:
            held_out = _rows_at(dataset, self._choose(holdout))
        self.held_out, self.held_out_rows = reader.read(held_out), self._marked(held_out)
        self._held_out_numbers = {number for number, _ in held_out}
        self._prompts_are_tasks = prompts_are_tasks
        self._held_out_prompts = {_prompt_key(task) for task in self.held_out if prompts_are_tasks}
        self.name = reader.name
        self.has_epochs = not self._stream
        self.epoch_size: int | None = None if self._stream else len(dataset) - len(held_out)

    def _choose(self, size: int) -> list[int]:
        if self._stream:
            return list(range(1, size + 1))
        if size and size >= (length := len(self._dataset)):
            raise UsageError(f"eval_size is {size}, which leaves none of {self.reader.name}'s {length} rows.")
        chosen = np.random.default_rng(derive_seed("holdout")).choice(len(self._dataset), size, replace=False)
        return sorted((chosen + 1).tolist())

    def _marked(self, rows: Iterable[NumberedRow]) -> list[HeldOutRow]:
        return [(self.reader.dataset, number, digest(self.reader.prompt_cells(row))[:8]) for number, row in rows]

    def leave_out(self, eval_tasks: Iterable[Task]) -> None:
        """Rows with the prompt of one of these will not be drawn."""
        self._held_out_prompts.update(map(_prompt_key, eval_tasks if self._prompts_are_tasks else ()))

    def _is_held_out(self, task: Task) -> bool:
        return bool(self._held_out_prompts) and _prompt_key(task) in self._held_out_prompts

    def limit_context(self, context: int | None) -> None:
        """A model's usable context can be shorter than its config says, which shows only once it is loaded."""
        self.reader = replace(self.reader, context=context)

    def survey(self, *, every_row: bool = False) -> Survey:
        """Checks the first rows, or all of them."""
        limit = None if every_row else CHECKED_ROWS
        lengths: list[int] = []
        evaluated, first, with_pictures = 0, "", 0
        seen, fingerprint = 0, hashlib.blake2b(str(self.epoch_size).encode(), digest_size=16)
        start: tuple[NumberedRow, ...] = ()
        for chunk in self.reader.chunks(islice(enumerate(self._dataset, 1), limit), _READ_AT_ONCE):
            tasks = self.reader.read(chunk)
            first = first or "".join(task.rendered for task in tasks[:1])
            lengths += [len(task.prompt_ids) for task in tasks]
            evaluated += sum(task.row not in self._held_out_numbers and self._is_held_out(task) for task in tasks)
            with_pictures += sum(bool(task.pictures) for task in tasks)
            content = [(task.prompt, task.columns, task.pictures) for task in tasks] if with_pictures else chunk
            fingerprint.update(digest(content).encode())
            seen, start = seen + len(chunk), start or chunk[:20]
            if limit and with_pictures >= _CHECKED_PICTURES:
                limit = seen
                break
        if not seen:
            raise UsageError(f"{self.reader.name} has no rows.")
        if not lengths:
            raise UsageError(f"No row of {self.reader.name} fits the context. Lower max_completion_length.")
        if evaluated and evaluated + len(self.held_out) == len(lengths) and seen != limit:
            raise UsageError(
                f"Every row of {self.reader.name} has a held-out prompt, and those are never trained on. Evaluate on "
                "other prompts. To score the training prompts, pass them to the trainer's evaluate()."
            )
        repeats = all(digest(row) == digest(again) for (_, row), again in zip(start, self._dataset))
        return Survey(seen, lengths, fingerprint.hexdigest() if repeats else _UNREPEATABLE, evaluated, first)

    def epochs(self, cursor: Cursor) -> float:
        return 0.0 if self._stream else self.rows_drawn(cursor) / len(self._dataset)

    def rows_drawn(self, cursor: Cursor) -> int:
        """A run that goes on from a mixture's checkpoint starts at the first row."""
        return cursor if isinstance(cursor, int) else 0

    def epoch_of(self, task: Task, cursor: Cursor) -> int | None:
        """Of a task that was drawn shortly before `cursor`. A stream's rows have none."""
        return None if self._stream else (self.rows_drawn(cursor) - 1) // len(self._dataset)

    @exit_as_error("The dataset")
    def draw(self, start: Cursor, size: int, ties: Ties | None = None) -> tuple[list[Task], int]:
        """The next `size` tasks from `start` on, and the cursor after them."""
        if (cursor := self.rows_drawn(start)) != self._cursor:
            self._rows = self._rows_from(cursor)
        self._cursor = None  # until the draw has succeeded
        tasks: list[Task] = []
        last_success = cursor
        while len(tasks) < size:
            rows = list(islice(self._rows, size - len(tasks)))
            rows, cursor = self._due(rows, cursor, ties) if ties else rows, cursor + len(rows)
            drawn = self.reader.read([(number, row) for number, row in rows if number not in self._held_out_numbers])
            if usable := [task for task in drawn if not self._is_held_out(task)]:
                tasks, last_success = tasks + usable, cursor
            elif cursor - last_success > (2 + bool(ties) * LONGEST_REST) * max(self.epoch_size or 0, CHECKED_ROWS):
                raise UsageError(f"Every row of {self.reader.name} is too long or has a held-out prompt.")
        self._cursor = cursor
        return tasks, cursor

    def _due(self, rows: list[NumberedRow], cursor: int, ties: Ties) -> list[NumberedRow]:
        name, length = self.reader.dataset, self.epoch_size and len(self._dataset)
        return [
            row for at, row in enumerate(rows, cursor) if not (length and sits_out(ties, name, row[0], at // length))
        ]

    def _rows_from(self, cursor: int) -> Iterator[NumberedRow]:
        if self._stream:
            return islice(chain.from_iterable(map(self._stream_epoch, count())), cursor, None)
        first, offset = divmod(cursor, len(self._dataset))
        orders = (self._order(epoch)[offset if epoch == first else 0 :] for epoch in count(first))
        return ((int(index) + 1, self._dataset[int(index)]) for index in chain.from_iterable(orders))

    def _stream_epoch(self, epoch: int) -> Iterator[NumberedRow]:
        if isinstance(self._dataset, datasets.IterableDataset):
            self._dataset.set_epoch(epoch)
        number = 0
        for number, row in enumerate(self._dataset, 1):
            yield number, row
        if not number:
            raise UsageError(f"{self.reader.name} gives no rows when it is read again.")

    def _order(self, epoch: int) -> np.ndarray:
        order = np.arange(len(self._dataset), dtype=np.uint32)
        if self._shuffle:
            np.random.default_rng(derive_seed(self._seed, "order", epoch)).shuffle(order)
        return order
