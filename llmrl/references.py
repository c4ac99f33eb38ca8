"""Python objects named in a config, as `file.py:name` or `module:name`."""

import importlib
import importlib.util
import inspect
import re
import sys
from functools import reduce
from pathlib import Path
from types import ModuleType
from typing import Any

from llmrl.config.options import suggestion
from llmrl.errors import UsageError

_REFERENCE = re.compile(r"(?P<home>.+\.py|[\w.]+):(?P<name>[A-Za-z_][\w.]*)")


def is_reference(text: Any) -> bool:
    return isinstance(text, str) and _REFERENCE.fullmatch(text) is not None


def resolve(reference: str) -> Any:
    home, _, name = reference.rpartition(":")
    if not is_reference(reference):
        raise UsageError(f"{reference!r} is not of the form file.py:name or module:name.")
    module = _import_file(Path(home).expanduser().resolve()) if home.endswith(".py") else _import_module(home)
    try:
        return reduce(getattr, name.split("."), module)
    except AttributeError:
        raise UsageError(f"{home} has no {name}.{suggestion(name, vars(module))}") from None


def describe(target: Any) -> str:
    """A reference that finds `target` again or, where there is none, a note of what it was."""
    name, home = getattr(target, "__qualname__", "<"), getattr(target, "__module__", None)
    if home == "__main__":
        # Importing a script without a main guard would run its training again.
        file = Path(getattr(sys.modules[home], "__file__", ""))
        home = str(file) if file.is_file() and b"__main__" in file.read_bytes() else None
    if "<" in name or home is None or inspect.ismethod(target):
        return f"<{getattr(target, '__name__', type(target).__name__)}, passed in Python>"
    return f"{home}:{name}"


def _import_module(name: str) -> ModuleType:
    if "" not in sys.path:
        sys.path.append("")  # As under `python -m llmrl`, the working directory counts.
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        raise UsageError(f"Cannot import {name}: {error}.") from error


def _import_file(path: Path) -> ModuleType:
    if not path.is_file():
        raise UsageError(f"{path}: no such file.")
    # Keyed by path, so that two names from one file share its state.
    name = f"llmrl_file:{path}".replace(".", "_")
    if name not in sys.modules:
        if str(path.parent) not in sys.path:
            sys.path.append(str(path.parent))
        spec: Any = importlib.util.spec_from_file_location(name, path)
        sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(sys.modules[name])
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]
