"""Python objects named in a config, as `file.py:name` or `module:name`."""

import importlib
import importlib.util
import inspect
import re
import sys
from functools import reduce
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any
from urllib.parse import quote, unquote

from llmrl.calls import exit_as_error
from llmrl.config.options import suggestion
from llmrl.errors import UsageError

_REFERENCE = re.compile(r"(?P<home>.+\.py|[\w.]+):(?P<name>[A-Za-z_][\w.]*)")

# A user's file is imported as a submodule of this one, whose name spells its path. So files never clash with each
# other or with installed modules, and a worker process that unpickles one of their functions can import it by name.
__path__: list[str] = []


def _module_name(path: Path) -> str:
    return f"{__name__}.{quote(str(path)).replace('.', '%2E')}"


def _file_of(module_name: str) -> Path | None:
    parent, _, spelled = module_name.rpartition(".")
    return Path(unquote(spelled)) if parent == __name__ and spelled.endswith("%2Epy") else None


class _FileFinder:
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if (file := _file_of(name)) is None:
            return None
        if str(file.parent) not in sys.path:
            sys.path.append(str(file.parent))  # It may import its neighbours, which hide nothing that is installed.
        return importlib.util.spec_from_file_location(name, file)


sys.meta_path.append(_FileFinder())


def is_reference(text: Any) -> bool:
    return isinstance(text, str) and _REFERENCE.fullmatch(text) is not None


def resolve(reference: str) -> Any:
    home, _, name = reference.rpartition(":")
    if not is_reference(reference):
        raise UsageError(f"{reference!r} is not of the form file.py:name or module:name.")
    with exit_as_error(f"Importing {home}"):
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
    return f"{_file_of(home) or home}:{name}"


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
    # Its neighbours import it by its plain name, and a second copy would have its own globals and classes.
    plain = path.stem
    if _is_same_file(getattr(sys.modules.get(plain), "__file__", None), path):
        return sys.modules[plain]
    module = importlib.import_module(_module_name(path))
    spec = importlib.util.find_spec(plain) if plain.isidentifier() and plain not in sys.modules else None
    if spec and _is_same_file(spec.origin, path):
        sys.modules[plain] = module
    return module


def _is_same_file(name: str | None, path: Path) -> bool:
    return name is not None and Path(name).resolve() == path
