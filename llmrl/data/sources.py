"""Whatever the user passes as a dataset, as something that can be read more than once."""

import inspect
import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from llmrl.calls import exit_as_error
from llmrl.copies import own_copy
from llmrl.data.decoding import plain_rows
from llmrl.data.files import data_files, file_folders, is_file_list, load_rows
from llmrl.errors import UsageError
from llmrl.references import is_reference, resolve


class _Generated:
    def __init__(self, generate: Callable[[], Iterator[Any]]) -> None:
        self._generate = generate

    def __iter__(self) -> Iterator[Any]:
        with exit_as_error("The dataset function"):
            yield from map(own_copy, self._generate())  # It may go on to change a row that it has given.


def open_dataset(
    source: Any,
    name: str,
    *,
    subset: str | None,
    split: str,
    streaming: bool,
    text_column: str,
    wanted: Collection[str],
) -> Any:
    """`source` is rows, paths, a hub name, or a function (or `file.py:function`) that returns or yields rows."""
    if is_reference(source):
        source = resolve(source)
    if isinstance(source, str | os.PathLike) or is_file_list(source):
        source = os.fspath(source) if isinstance(source, os.PathLike) else source
        # A file, or a dataset saved alone, has no splits to choose from.
        single = data_files(source) or Path(source, "state.json").expanduser().is_file()
        return load_rows(
            source,
            subset=None if single else subset,
            split="train" if single else split,
            streaming=streaming,
            text_column=text_column,
            wanted=wanted,
        )
    if inspect.isgeneratorfunction(source):
        return _Generated(source)
    with exit_as_error("The dataset function"):
        rows = source() if callable(source) else source
    if isinstance(rows, Mapping):
        raise UsageError(
            f"{name} is a dict with the keys {list(rows)}. Pass one split of it, or a list of rows. "
            "For several datasets, write {name: {'train_dataset': rows, 'weight': 1}}."
        )
    if isinstance(rows, Iterator):
        raise UsageError(f"{name} can be read only once. Pass the generator function itself, or a list of rows.")
    if not isinstance(rows, Iterable) and not hasattr(rows, "__getitem__"):
        raise UsageError(f"{name} must be a dataset, a list of rows, a file or a hub name, not {rows!r}.")
    return plain_rows(rows)


def folders_of(source: Any) -> list[Path]:
    """Where a dataset's files are, if it is given by their names."""
    source = os.fspath(source) if isinstance(source, os.PathLike) else source
    if is_reference(source) or not (isinstance(source, str) or is_file_list(source)):
        return []
    if files := data_files(source):
        return file_folders(files)
    return [folder] if (folder := Path(source).expanduser().absolute()).is_dir() else []
