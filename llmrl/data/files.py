"""From a file, a folder or a hub name to a dataset with the column names that a run looks for."""

from collections.abc import Collection, Iterator
from pathlib import Path

import datasets
import pyarrow as pa
import pyarrow.parquet as pq

from llmrl.data.formats import TEXT_READERS
from llmrl.data.storage import CHUNK_ROWS, chunk_rows, store
from llmrl.errors import UsageError

type Rows = datasets.Dataset | datasets.IterableDataset
_SUFFIXES = (*TEXT_READERS, ".parquet")


def load_rows(
    source: str,
    *,
    subset: str | None = None,
    split: str = "train",
    streaming: bool = False,
    text_column: str = "prompt",
    wanted: Collection[str] = (),
) -> Rows:
    """The rows of a data file, a saved dataset, a dataset repository in a folder, or a hub dataset.

    Rows that are bare text go into `text_column`. A column whose name differs from one of `wanted` only by case
    or spaces is renamed to it. Local files are read anew on every call, and their values are never retyped.
    """
    path = Path(source).expanduser()
    try:
        if path.is_file():
            _check_choice(source, "subset", subset, [])
            _check_choice(source, "split", split, ["train"])
            rows = store(_read_file(path, text_column))
        elif (path / "state.json").is_file() or (path / "dataset_dict.json").is_file():
            rows = _load_saved(path, subset, split)
        elif path.is_dir():
            rows = _load_repository(str(path), subset, split, streaming, text_column)
        elif path.suffix.lower() in _SUFFIXES or source.startswith((".", "/", "~")) or len(path.parts) > 2:
            raise UsageError(f"{source}: no such file or folder.")
        else:
            rows = _load_repository(source, subset, split, streaming, text_column)
    except UsageError:
        raise
    except (OSError, ValueError, datasets.exceptions.DatasetsError) as error:
        missing = "" if path.exists() else "not a local path, and loading it from the hub failed: "
        cause = error.__cause__ if isinstance(error, datasets.exceptions.DatasetGenerationError) else error
        raise UsageError(f"{source}: {missing}{cause or error}") from error

    first = next(iter(rows), None)  # A stream may not know its columns in advance.
    if first is None:
        raise UsageError(f"{source} has no rows.")
    if renames := _renames(source, list(first), wanted):
        rows = rows.rename_columns(renames)
    return rows.to_iterable_dataset() if streaming and isinstance(rows, datasets.Dataset) else rows


def _check_choice(source: str | Path, kind: str, choice: str | None, choices: Collection[str]) -> None:
    if choice is not None and choice not in choices:
        raise UsageError(f"{source} has no {kind} {choice!r}. Its {kind}s: {', '.join(choices) or 'none'}.")


def _read_file(path: Path, text_column: str) -> Iterator[pa.Table]:
    suffix = path.suffix.lower()
    if suffix in TEXT_READERS:
        yield from chunk_rows(TEXT_READERS[suffix](path, text_column), path)
    elif suffix == ".parquet":
        with pq.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
            yield from map(pa.table, file.iter_batches(CHUNK_ROWS))
    else:
        raise UsageError(f"{path}: unknown file type. The name must end in one of {', '.join(_SUFFIXES)}.")


def _load_saved(path: Path, subset: str | None, split: str) -> datasets.Dataset:
    _check_choice(path, "subset", subset, [])
    saved = datasets.load_from_disk(path)
    splits = saved if isinstance(saved, datasets.DatasetDict) else {"train": saved, str(saved.split or "train"): saved}
    _check_choice(path, "split", split, splits)
    return splits[split]


def _load_repository(name: str, subset: str | None, split: str, streaming: bool, text_column: str) -> Rows:
    if Path(name).is_dir():
        # `datasets` knows which files make up a split, but would retype and cache what is in them.
        splits = datasets.load_dataset_builder(name, subset).config.data_files
        _check_choice(name, "split", split, splits)
        paths = [Path(file) for file in splits[split]]
        if all(path.suffix.lower() in _SUFFIXES for path in paths):
            return store(chunk for path in paths for chunk in _read_file(path, text_column))
    return datasets.load_dataset(name, subset, split=split, streaming=streaming)


def _spellings(name: str) -> set[str]:
    """A space may stand for an underscore, since a reward's argument cannot hold one."""
    words = name.casefold().split()
    return {"".join(words), "_".join(words)}


def _renames(source: str, columns: list[str], wanted: Collection[str]) -> dict[str, str]:
    claimed: dict[str, str] = {}
    for column in columns:
        name = column.strip()
        if name not in wanted:
            name = next((target for target in sorted(wanted) if _spellings(target) & _spellings(name)), name)
        if name in claimed:
            raise UsageError(f"{source}: the columns {claimed[name]!r} and {column!r} could both be {name!r}.")
        claimed[name] = column
    return {column: name for name, column in claimed.items() if column != name}
