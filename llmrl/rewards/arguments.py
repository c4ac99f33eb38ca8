"""What a reward is called with."""

from collections.abc import Callable, Mapping, Sequence
from itertools import groupby
from typing import Any

from llmrl.copies import own_copies
from llmrl.types import Episode, Task

Row = tuple[Task, Episode]


def _completion(task: Task, episode: Episode) -> Any:
    if isinstance(task.prompt, str):
        return episode.text
    # An episode that failed in reset has no turn.
    return episode.sequences[-1].messages or [{"role": "assistant", "content": ""}]


_READERS: dict[str, Callable[[Task, Episode], Any]] = {
    "prompts": lambda task, _: task.prompt,
    "rendered_prompts": lambda task, _: task.rendered,
    "completions": _completion,
    "completion_ids": lambda _, episode: list(episode.completion_ids),
    "texts": lambda _, episode: episode.text,
    "truncated": lambda _, episode: episode.truncated or episode.error is not None,
}


def _separate(values: Sequence[Any]) -> list[Any]:
    """A copy for each entry. A group's entries are one object, which is walked once."""
    runs = (list(run) for _, run in groupby(values, id))
    return [own for run in runs for own in own_copies(run[0], len(run))]


def row_arguments(
    rows: Sequence[Row], takes: Callable[[str], bool], pointers: Mapping[str, tuple[str, bool]]
) -> dict[str, list[Any]]:
    """The lists that a reward takes, with an entry for each row. Nothing in them is shared with any other entry."""
    columns = dict.fromkeys(name for task, _ in rows for name in task.columns)
    sources = {name: name for name in columns if takes(name)}
    sources |= {name: column for name, (column, _) in pointers.items() if column in columns}
    lists = {name: [task.columns.get(column) for task, _ in rows] for name, column in sources.items()}
    lists |= {name: [read(*row) for row in rows] for name, read in _READERS.items() if takes(name)}
    return {name: _separate(values) for name, values in lists.items()}
