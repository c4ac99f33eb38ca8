"""From a file, a folder or a hub name to a dataset with the column names that a run looks for."""

import glob
import os
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from os import PathLike
from pathlib import Path
from typing import Any

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
from datasets.data_files import DataFilesList, get_data_patterns
from huggingface_hub import DatasetCard

from llmrl.data.decoding import decoding_images, plain_rows
from llmrl.data.formats import DECOMPRESSORS, TEXT_READERS, Columns
from llmrl.data.pictures import FOLDER_COLUMN
from llmrl.data.storage import CHUNK_ROWS, chunk_rows, store
from llmrl.errors import UsageError

type Rows = datasets.Dataset | datasets.IterableDataset
_SUFFIXES = (*TEXT_READERS, ".parquet")


def load_rows(
    source: str | Sequence[str | PathLike],
    *,
    subset: str | None = None,
    split: str = "train",
    streaming: bool = False,
    text_column: str = "prompt",
    wanted: Collection[str] = (),
) -> Rows:
    """The rows of data files, a saved dataset, a dataset repository in a folder, or a hub dataset.

    Rows that are bare text go into `text_column`. A column whose name differs from one of `wanted` only by case
    or spaces is renamed to it. Local files are read anew on every call, and their values are never retyped.
    """
    columns, files = Columns(text_column, wanted), data_files(source)
    source = source if isinstance(source, str) else ", ".join(map(str, source))
    path = Path(source).expanduser()
    try:
        if files:
            _check_choice(source, "subset", subset, [])
            _check_choice(source, "split", split, ["train"])
            rows = _read_files(files, columns, file_folders(files) if "image" in wanted else [])
        elif (path / "state.json").is_file() or (path / "dataset_dict.json").is_file():
            rows = _load_saved(path, subset, split)
        elif path.is_dir():
            rows = _load_repository(str(path), subset, split, streaming, columns)
        elif _kind(path) in _SUFFIXES or source.startswith((".", "/", "~")) or len(path.parts) > 2:
            raise UsageError(f"{source}: no such file or folder.")
        else:
            rows = _load_repository(source, subset, split, streaming, columns)
    except UsageError:
        raise
    except (OSError, ValueError, datasets.exceptions.DatasetsError) as error:
        missing = "" if files or path.exists() else "not a local path, and loading it from the hub failed: "
        cause = error.__cause__ if isinstance(error, datasets.exceptions.DatasetGenerationError) else error
        raise UsageError(f"{source}: {missing}{cause or error}") from error

    rows = plain_rows(rows)
    first = next(iter(rows), None)  # A stream may not know its columns in advance.
    if first is None:
        raise UsageError(f"{source} has no rows.")
    if renames := _renames(source, list(first), columns):
        rows = rows.rename_columns(renames)
    return rows.to_iterable_dataset() if streaming and isinstance(rows, datasets.Dataset) else rows


def _check_choice(source: str | Path, kind: str, choice: str | None, choices: Collection[str]) -> None:
    if choice is not None and choice not in choices:
        raise UsageError(f"{source} has no {kind} {choice!r}. Its {kind}s: {', '.join(map(str, choices)) or 'none'}.")


def _kind(path: Path) -> str:
    """The suffix that says how to read it, under any that says how it is compressed."""
    inner = Path(path.stem).suffix.lower()
    return inner if path.suffix.lower() in DECOMPRESSORS and inner in TEXT_READERS else path.suffix.lower()


def is_file_list(source: Any) -> bool:
    is_listed = isinstance(source, list | tuple) and bool(source) and isinstance(source[0], str | PathLike)
    return is_listed and all(isinstance(name, str | PathLike) and _kind(Path(name)) in _SUFFIXES for name in source)


def data_files(source: str | Sequence[str | PathLike]) -> list[Path]:
    """Those that a path, a glob or a list of them names, in order. None for a folder or a hub name."""
    if not isinstance(source, str):
        named = {name: data_files(str(name)) for name in source}
        if missing := [name for name, files in named.items() if not files]:
            raise UsageError(f"{missing[0]}: no such file.")
        return list(dict.fromkeys(path for files in named.values() for path in files))
    path = Path(source).expanduser()
    if os.path.exists(path) or not re.search(r"[*?[]", source):
        return [path] if os.path.isfile(path) else []
    matches = filter(os.path.isfile, glob.glob(str(path), recursive=True))
    # part-2 goes before part-10.
    if not (found := sorted(matches, key=lambda name: re.sub(r"\d+", lambda number: number[0].zfill(20), name))):
        raise UsageError(f"{source}: no such file, nor any that matches.")
    return list(map(Path, found))


def file_folders(paths: Sequence[Path]) -> list[Path]:
    return list(dict.fromkeys(path.absolute().parent for path in paths))


def _read_files(paths: Sequence[Path], columns: Columns, folders: Sequence[Path] = ()) -> datasets.Dataset:
    """Each file may spell the columns in its own way. Of several `folders`, each row notes its own."""

    def chunks(path: Path) -> Iterator[pa.Table]:
        for chunk in _read_file(path, columns):
            chunk = chunk.rename_columns(_renames(str(path), chunk.column_names, columns))
            if len(folders) > 1:
                chunk = chunk.append_column(FOLDER_COLUMN, pa.repeat(folders.index(path.absolute().parent), len(chunk)))
            yield chunk

    return store((chunk for path in paths for chunk in chunks(path)), dict(_image_features(paths, columns)))


def _image_features(paths: Sequence[Path], columns: Columns) -> Iterator[tuple[str, Any]]:
    """Only a Parquet file's metadata tells them from other records."""
    for path in (path for path in paths if _kind(path) == ".parquet"):
        features = datasets.Features.from_arrow_schema(pq.read_schema(path))
        renames = _renames(str(path), list(features), columns)
        yield from ((renames.get(name, name), each) for name, each in features.items() if any(decoding_images(each)))


def _read_file(path: Path, columns: Columns) -> Iterator[pa.Table]:
    if (kind := _kind(path)) in TEXT_READERS:
        yield from chunk_rows(TEXT_READERS[kind](path, columns), path)
    elif kind == ".parquet":
        with pq.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
            yield from map(pa.table, file.iter_batches(CHUNK_ROWS))
    else:
        raise UsageError(
            f"{path}: unknown file type. The name must end in one of {', '.join(_SUFFIXES)}. "
            f"A text file may be compressed as {', '.join(DECOMPRESSORS)}."
        )


def _load_saved(path: Path, subset: str | None, split: str) -> datasets.Dataset:
    _check_choice(path, "subset", subset, [])
    saved = datasets.load_from_disk(path)
    splits = saved if isinstance(saved, datasets.DatasetDict) else {"train": saved, str(saved.split or "train"): saved}
    _check_choice(path, "split", split, splits)
    return splits[split]


def _load_repository(name: str, subset: str | None, split: str, streaming: bool, columns: Columns) -> Rows:
    if Path(name).is_dir():
        # `datasets` knows which files make up a split, but would retype and cache what is in them.
        splits = datasets.load_dataset_builder(name, subset).config.data_files
        _check_choice(name, "split", split, splits)
        paths = [Path(file) for file in splits[split]]
        if all(_kind(path) in _SUFFIXES for path in paths):
            rows = _read_files(paths, columns)
            for other in _left_out(Path(name), split, paths):
                if (theirs := _column_names(other, columns)).issuperset(rows.column_names) or columns.text in theirs:
                    raise UsageError(
                        f"{name} has rows in two formats, in {paths[0].name} and {other.name}. "
                        "Give a glob or a list of the files to read."
                    )
            return rows
    return datasets.load_dataset(name, subset, split=split, streaming=streaming)


def _left_out(folder: Path, split: str, read: list[Path]) -> list[Path]:
    """Unless a card lists the files, `datasets` takes only those of the commonest format."""
    if (folder / "README.md").is_file() and DatasetCard.load(folder / "README.md").data.get("configs"):
        return []

    def bare(path: Path) -> str:
        return str(path)[: str(path).lower().rindex(_kind(path))]

    base, taken = str(folder.resolve()), set(map(bare, read))
    paths = map(Path, DataFilesList.from_patterns(get_data_patterns(base)[split], base))
    # Plain text is taken for notes, and one name in two formats for two exports of the same rows.
    return [path for path in paths if _kind(path) in {*_SUFFIXES} - {".txt"} and bare(path) not in taken]


def _column_names(path: Path, columns: Columns) -> set[str]:
    """Empty where it holds something other than rows, such as settings."""
    with suppress(UsageError, ValueError, StopIteration):
        return {columns.match(name) or name for name in next(_read_file(path, columns)).column_names}
    return set()


def _renames(source: str, names: list[str], columns: Columns) -> dict[str, str]:
    claimed: dict[str, str] = {}
    for column in names:
        name = columns.match(column.strip()) or column.strip()
        if name in claimed:
            raise UsageError(f"{source}: the columns {claimed[name]!r} and {column!r} could both be {name!r}.")
        claimed[name] = column
    return {column: name for name, column in claimed.items() if column != name}
