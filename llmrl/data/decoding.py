"""Gives rows as plain values, and keeps `datasets`' Image feature from fetching a URL whenever a row is read.

A stream's own `decode(False)` is not enough: each `map`, `filter` or `interleave_datasets` has its own features, and
decodes with those. So every step is reached, through the library's private attributes.
"""

import copy
from collections.abc import Iterator, Mapping
from functools import partial
from operator import is_
from types import MethodType
from typing import Any

import datasets
import numpy as np
import pandas as pd
from datasets.iterable_dataset import _BaseExamplesIterable
from torch.utils.data import ChainDataset, ConcatDataset, Subset

from llmrl.data.pictures import local_source

_HOLD_FEATURES = (
    datasets.Dataset,
    datasets.IterableDataset,
    datasets.DatasetInfo,
    datasets.Column,
    datasets.IterableColumn,
    _BaseExamplesIterable,
    Subset,
    ConcatDataset,
    ChainDataset,
)


class _LocalImage(datasets.Image):
    """A lazy one leaves decoding to the reader of the row, who may not need it, and can name the row in an error."""

    is_lazy = False

    def decode_example(self, value: Any, token_per_repo_id: Any = None) -> Any:
        if not isinstance(value, dict):
            return value
        if self.is_lazy:
            return _Undecoded(value)
        source = local_source(value, ())
        stored = {"bytes": source, "path": None} if isinstance(source, bytes) else {"bytes": None, "path": str(source)}
        return super().decode_example(stored)


class _Undecoded(dict):
    """Users' code gets copies of a task's columns, and a copy of this is a PIL image."""

    def __deepcopy__(self, memo: Any) -> Any:
        return _LocalImage().decode_example(self)

    def __eq__(self, other: object) -> bool:
        """`datasets` leaves a list undecoded if its first item equals what is stored."""
        return isinstance(other, _Undecoded) and dict(self) == dict(other)

    def __ne__(self, other: object) -> bool:
        return not self == other


def plain_rows(rows: Any) -> Any:
    """Rows of Python's own values. Tensors and arrays would round numbers and turn a null into NaN."""
    if isinstance(rows, pd.DataFrame):
        return _without_arrays(rows.astype(object).where(rows.notna(), None).to_dict("records"))
    if isinstance(rows, datasets.IterableDataset):
        rows = rows.with_format(None)
    elif isinstance(rows, datasets.Dataset) and rows.format["type"] not in (None, "custom"):
        rows = rows.with_format(None, rows.format["columns"], rows.format["output_all_columns"])
    return _without_fetching(rows)


def _without_arrays(value: Any) -> Any:
    """pandas reads each list in a Parquet file as an array."""
    if isinstance(value, dict):
        return {key: _without_arrays(item) for key, item in value.items()}
    items = value.tolist() if isinstance(value, np.ndarray) else value
    return [*map(_without_arrays, items)] if isinstance(items, list) else items


def _without_fetching(rows: Any) -> Any:
    """A copy in which no Image feature fetches, or `rows` itself if it has none."""
    if (local := _with_local_images(rows)) is rows:
        return rows
    is_transformed = isinstance(local, datasets.Dataset) and local.format["type"] == "custom"
    if isinstance(local, datasets.Dataset | datasets.IterableDataset) and not is_transformed:
        # No code of the user's runs after these features, so none needs the pixels.
        for image in decoding_images(local.info.features):
            image.is_lazy = image.mode in (None, "RGB")
    return local


def decoding_images(feature: Any) -> Iterator[Any]:
    if isinstance(feature, datasets.Image) and feature.decode:
        yield feature
    elif isinstance(feature, Mapping):
        yield from (*decoding_images(part) for part in feature.values())
    elif isinstance(feature, datasets.List | datasets.LargeList):
        yield from decoding_images(feature.feature)


def _with_local_images(value: Any) -> Any:
    """Only what leads to an Image feature is copied."""
    if isinstance(value, datasets.Features):
        replacements = {id(image): _LocalImage(image.mode) for image in decoding_images(value)}
        return copy.deepcopy(value, replacements) if replacements else value
    # A stream that decodes in threads maps a partial of its features' method over the rows.
    if isinstance(value, MethodType) and isinstance(value.__self__, datasets.Features):
        return MethodType(value.__func__, _with_local_images(value.__self__))
    if isinstance(value, partial):
        parts = _each_local([value.func, *value.args])
        return partial(parts[0], *parts[1:], **value.keywords) if parts else value
    if isinstance(value, list | tuple) and value and isinstance(value[0], _HOLD_FEATURES):
        return _each_local(list(value)) or value
    if isinstance(value, _HOLD_FEATURES) and (attributes := _each_local([*vars(value).values()])):
        made = object.__new__(type(value))  # `copy.copy` of a stream would share its `__dict__`.
        vars(made).update(zip(vars(value), attributes))
        return made
    return value


def _each_local(values: list[Any]) -> list[Any]:
    """Nothing if none has changed."""
    local = [*map(_with_local_images, values)]
    return [] if all(map(is_, local, values)) else local
