"""Rows kept in memory-mapped Arrow, from which they come back exactly as they went in."""

import hashlib
import json
import mmap
import pickle
import tempfile
from collections.abc import Collection, Iterable, Iterator, Mapping
from itertools import chain, islice
from pathlib import Path
from typing import Any

import datasets
import pyarrow as pa

from llmrl.data.formats import Row
from llmrl.errors import UsageError

CHUNK_ROWS = 2000
_NATIVE_TYPES = {str: pa.string(), int: pa.int64(), float: pa.float64(), bool: pa.bool_()}
_encode_json = json.JSONEncoder(ensure_ascii=False).encode


class _ExactJson(datasets.Json):
    """The stock feature rounds floats, refuses large integers and stores the string "7" as a number."""

    def encode_example(self, example_data: Any) -> str | None:
        return None if example_data is None else _encode_json(example_data)

    def decode_example(self, example_data: str | None, token_per_repo_id: Any = None) -> Any:
        return None if example_data is None else json.loads(example_data)


class _Pickled(_ExactJson):
    """For values that JSON cannot hold. Only what `store` has just pickled is ever read this way."""

    pa_type = pa.large_binary()

    def encode_example(self, example_data: Any) -> Any:
        return None if example_data is None else pickle.dumps(example_data)

    def decode_example(self, example_data: Any, token_per_repo_id: Any = None) -> Any:
        return None if example_data is None else pickle.loads(example_data)


def _json_column(values: list[Any]) -> pa.Array:
    return pa.array(map(_ExactJson().encode_example, values), pa.json_())


def _column(values: list[Any]) -> pa.Array:
    """Mixed and nested values are held as JSON text: Arrow would give them all one type and one set of keys."""
    kinds = set(map(type, values)) - {type(None)}
    if not kinds:
        return pa.nulls(len(values))
    native = _NATIVE_TYPES.get(kinds.pop()) if len(kinds) == 1 else None
    try:
        return _json_column(values) if native is None else pa.array(values, native)
    except OverflowError:
        return _json_column(values)


def chunk_rows(rows: Iterator[Row], path: Path) -> Iterator[pa.Table]:
    """Tables of a few rows each. Their columns and types may differ from one to the next."""
    done = 0
    while chunk := list(islice(rows, CHUNK_ROWS)):
        names = dict.fromkeys(chain.from_iterable(chunk))
        try:
            yield pa.table({name: _column([row.get(name) for row in chunk]) for name in names})
        except UnicodeEncodeError as error:
            half = error.object[error.start]
            number = next(n for n, row in enumerate(chunk, done + 1) if half in _encode_json(row))
            raise UsageError(f"{path}, row {number}: the escape {half!a} is only half of a character.") from None
        done += len(chunk)


def _memory_map(tables: Iterable[pa.Table]) -> tuple[list[pa.Table], str]:
    """The same tables, read from a nameless file that no later run can find, and a hash of their content."""
    folder = Path(datasets.config.HF_DATASETS_CACHE)  # The system's temporary folder is often held in memory.
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryFile(dir=folder) as file:
        count = 0
        for table in tables:
            with pa.ipc.new_stream(file, table.schema) as writer:
                writer.write_table(table)
            count += 1
        if not count:
            return [], ""
        file.seek(0)
        digest = hashlib.file_digest(file, "sha256").hexdigest()[:16]
        source = pa.BufferReader(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    return [pa.ipc.open_stream(source).read_all() for _ in range(count)], digest


def _common_schema(tables: list[pa.Table]) -> tuple[pa.Schema, set[str]]:
    """With the columns to pickle: those that have several types, of which one may hold dates, decimals or bytes."""
    types: dict[str, pa.DataType] = {}
    mixed, beyond_json = set(), set()
    for field in chain.from_iterable(table.schema for table in tables):
        known = types.setdefault(field.name, field.type)
        if field.type not in (pa.json_(), pa.null(), *_NATIVE_TYPES.values()):
            beyond_json.add(field.name)
        if known == pa.null():
            types[field.name] = field.type
        elif field.type not in (known, pa.null()):
            mixed.add(field.name)
    types |= {name: _Pickled.pa_type if name in beyond_json else pa.json_() for name in mixed}
    return pa.schema(types), mixed & beyond_json


def _conform(table: pa.Table, schema: pa.Schema, pickled: Collection[str]) -> pa.Table:
    def column(field: pa.Field) -> pa.Array | pa.ChunkedArray:
        if field.name not in table.column_names or table[field.name].type == pa.null():
            return pa.nulls(len(table), field.type)
        values = table[field.name]
        if field.name in pickled:
            items = values.to_pylist()
            items = map(_ExactJson().decode_example, items) if values.type == pa.json_() else items
            return pa.array(map(_Pickled().encode_example, items), field.type)
        return values if values.type == field.type else _json_column(values.to_pylist())

    return pa.table([column(field) for field in schema], schema=schema)


def store(chunks: Iterable[pa.Table], stated: Mapping[str, Any]) -> datasets.Dataset:
    """One dataset of all the chunks, holding only one of them in memory at a time.

    A column gets its `stated` feature if that has the column's type.
    """
    tables, digest = _memory_map(chunks)
    if not tables:
        return datasets.Dataset.from_list([])
    schema, pickled = _common_schema(tables)
    if any(table.schema != schema for table in tables):
        tables, digest = _memory_map(_conform(table, schema, pickled) for table in tables)
    table = pa.concat_tables(tables)
    features = datasets.Features.from_arrow_schema(table.schema)
    features.update({field.name: _ExactJson() for field in schema if field.type == pa.json_()})
    features.update({name: _Pickled() for name in pickled})
    fitting = (field.name for field in datasets.Features(stated).arrow_schema if field in schema)
    features.update({name: stated[name] for name in fitting})
    # Without a fingerprint, `Dataset` would make one by copying the whole table into memory.
    return datasets.Dataset(table, info=datasets.DatasetInfo(features=features), fingerprint=digest)
