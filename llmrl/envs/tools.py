"""A Python function as a tool: how it is described to the model, and what its arguments become."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from enum import EnumType
from functools import partial
from types import NoneType
from typing import Any, Union, get_args, get_origin, get_type_hints

lazy from transformers.utils import get_json_schema

from llmrl.calls import signature_of
from llmrl.copies import own_copy
from llmrl.errors import UsageError


def _hints(tool: Callable[..., Any]) -> dict[str, Any]:
    return get_type_hints(tool.func if isinstance(tool, partial) else tool)


def _without_bound_arguments(tool: partial) -> Callable[..., Any]:
    """A stand-in to describe, since a partial has no name or hints, and its docstring is that of `functools`."""
    named: Any = tool if hasattr(tool, "__name__") else tool.func
    signature = signature_of(partial(tool.func, *tool.args))
    left = {name: parameter for name, parameter in signature.parameters.items() if name not in tool.keywords}
    stand_in: Any = lambda: None  # noqa: E731
    stand_in.__name__, stand_in.__doc__ = named.__name__, named.__doc__
    stand_in.__signature__ = signature.replace(parameters=[*left.values()])
    stand_in.__annotations__ = {name: hint for name, hint in _hints(tool).items() if name in left}
    return stand_in


def schema_of(tool: Callable[..., Any]) -> dict[str, Any]:
    try:
        described = _without_bound_arguments(tool) if isinstance(tool, partial) else tool
        if not hasattr(described, "__name__"):
            raise TypeError("it is no function, so pass one of its methods, or a pair of a JSON schema and it")
        return get_json_schema(described)
    except Exception as error:
        raise UsageError(
            f"Cannot describe the tool {getattr(tool, '__name__', tool)} to the model: {str(error).rstrip('.')}. "
            "A tool needs type hints and a docstring with an Args section; a method that is no tool needs a leading "
            "underscore."
        ) from error


def _as_hinted(value: Any, hint: Any) -> Any:
    kind, parts = get_origin(hint) or hint, get_args(hint)
    if isinstance(hint, EnumType):
        return hint(value)
    if kind is Union and value is not None:
        choices = [part for part in parts if part is not NoneType]
        for choice in choices if len(choices) > 1 else ():
            with suppress(ValueError):
                if (converted := _as_hinted(value, choice)) is not value:
                    return converted
        return value if len(choices) > 1 else _as_hinted(value, choices[0])
    if kind is tuple and isinstance(value, list):
        return tuple(map(_as_hinted, value, parts) if len(parts) == len(value) else value)
    if kind is list and parts and isinstance(value, list):
        return [_as_hinted(item, parts[0]) for item in value]
    if kind is dict and parts and isinstance(value, dict):
        return {key: _as_hinted(item, parts[-1]) for key, item in value.items()}
    return value


def arguments_for(tool: Callable[..., Any], given: Any) -> dict[str, Any]:
    """Copies, with the enum members and tuples that the tool's hints ask for and JSON cannot hold."""
    if not isinstance(given, Mapping):
        raise TypeError(f"the arguments must be a JSON object, not {given!r:.60}")
    hints = {}
    with suppress(NameError, TypeError):  # A tool that comes with a schema needs none.
        hints = _hints(tool)
    return {name: _as_hinted(own_copy(value), hints.get(name)) for name, value in given.items()}
