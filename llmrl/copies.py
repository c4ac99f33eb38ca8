"""Copies of a run's data for users' code, which may then change them freely."""

import copy
from dataclasses import is_dataclass
from typing import Any

import numpy as np

_IMMUTABLE = frozenset({str, bytes, int, float, complex, bool, type(None)})
_LARGEST_COPIED_ARRAY = 2**20  # bytes


def own_copy(value: Any) -> Any:
    return own_copies(value, 1)[0]


def own_copies(value: Any, count: int) -> list[Any]:
    """Copies that share nothing that can change. Text is never duplicated, and `value` is walked once for all."""
    kind = type(value)
    if kind in _IMMUTABLE:
        return [value] * count
    if kind in (list, dict):
        made = [value.copy() for _ in range(count)]
        if not _IMMUTABLE.issuperset(map(type, value.values() if kind is dict else value)):
            for key, item in value.items() if kind is dict else enumerate(value):
                if type(item) not in _IMMUTABLE:
                    for container, own in zip(made, own_copies(item, count)):
                        container[key] = own
        return made
    if kind is tuple:
        return [tuple(items) for items in own_copies(list(value), count)]
    return [_object_copy(value) for _ in range(count)]


def _object_copy(value: Any) -> Any:
    if isinstance(value, np.ndarray) and value.nbytes > _LARGEST_COPIED_ARRAY and not value.dtype.hasobject:
        view = value.view()
        view.flags.writeable = False
        return view
    try:
        if is_dataclass(type(value)) and hasattr(value, "__dict__"):
            # TrainerState holds the whole run's log, on which deepcopy is slow.
            made = copy.copy(value)
            vars(made).update(own_copy(vars(value)))
            return made
        return copy.deepcopy(value)
    except Exception:  # A lock or a connection, which is there to be shared.
        return value
