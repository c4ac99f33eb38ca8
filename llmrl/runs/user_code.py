"""What makes one of the user's functions the same at the next start: its arguments and its source."""

import ast
import inspect
import sysconfig
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from llmrl.calls import signature_of
from llmrl.data.schedule import digest
from llmrl.redaction import redacted, scrubbed

# Libraries, ours included, may be upgraded between two starts.
_LIBRARIES = (Path(__file__).parents[1], *(Path(sysconfig.get_path(name)) for name in ("purelib", "stdlib")))
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


def outline(name: str, function: Any, options: Mapping[str, Any]) -> dict[str, str | None]:
    """Digests by what they are of. `options` are the arguments that a config gave it."""
    arguments = dict(options)
    while isinstance(function, partial):
        arguments = {str(place): value for place, value in enumerate(function.args, 1)} | function.keywords | arguments
        function = function.func
    function = inspect.unwrap(getattr(function, "__self__", function) if inspect.ismethod(function) else function)
    source = function if inspect.isroutine(function) or inspect.isclass(function) else type(function)
    module, definition = _definition(source)
    if hasattr(function, "identity_for_resume"):
        arguments = function.identity_for_resume()
    elif source is not function:
        arguments = _constructor_arguments(function) | arguments
    elif module and definition:
        arguments = _factory_arguments(function, module, definition) | arguments
    # One that starts empty, such as a cache, is there to be filled.
    digests: dict[str, str | None] = {
        f"{name}'s {key}": None
        for key, value in arguments.items()
        if isinstance(value, list | dict | set) and not value
    }
    kept = redacted(arguments, drop=True) or {}
    digests = {f"{name}'s {key}": digest(v) for key, v in kept.items() if v is not None and is_plain(v)} | digests
    return {**digests, f"{name}'s code": _code_digest(module, definition) if module and definition else None}


def is_plain(value: Any) -> bool:
    """Clients, locks and the like say nothing stable about themselves."""
    if isinstance(value, Mapping):
        return all(isinstance(key, str | int) for key in value) and is_plain(list(value.values()))
    if isinstance(value, list | tuple | set | frozenset):
        return all(map(is_plain, value))
    return isinstance(value, str | int | float | Path | None)


def _constructor_arguments(instance: Any) -> dict[str, Any]:
    """Those that it keeps under their own names. Its other attributes may be state, such as a count of calls."""
    kept = {name.lstrip("_"): value for name, value in getattr(instance, "__dict__", {}).items()}
    with suppress(TypeError, ValueError):
        return {name: kept[name] for name in signature_of(type(instance)).parameters if name in kept}
    return {}


def _factory_arguments(function: Any, module: ast.Module, definition: ast.AST) -> dict[str, Any]:
    """What a closure keeps of the arguments of the functions that made it."""
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or ())) if inspect.isfunction(function) else {}
    makers = [n for n in ast.walk(module) if isinstance(n, ast.FunctionDef) and cells and definition in ast.walk(n)]
    names = {node.arg for maker in makers for node in ast.walk(maker.args) if isinstance(node, ast.arg)}
    return {name: cell.cell_contents for name, cell in cells.items() if name in names}


def _definition(source: Any) -> tuple[ast.Module | None, ast.AST | None]:
    with suppress(OSError, TypeError, SyntaxError, AttributeError):
        if any(Path(inspect.getfile(source)).is_relative_to(library) for library in _LIBRARIES):
            return None, None
        module = ast.parse("".join(inspect.findsource(source)[0]))
        line = getattr(source, "__firstlineno__", None) or source.__code__.co_firstlineno
        for node in ast.walk(module):
            first: Any = [*getattr(node, "decorator_list", ()), node][0]
            if isinstance(node, (*_DEFINITIONS, ast.Lambda)) and first.lineno == line:
                return module, node
    return None, None


def _code_digest(module: ast.Module, definition: ast.AST) -> str:
    """Of it, and of the functions, classes and CONSTANTS of its file that it uses. Comments and layout do not count."""
    unused: dict[str, ast.AST] = {node.name: node for node in module.body if isinstance(node, _DEFINITIONS)}
    for node in module.body:
        for target in getattr(node, "targets", [node.target] if isinstance(node, ast.AnnAssign) else []):
            if isinstance(target, ast.Name) and target.id.isupper():
                unused[target.id] = node
    used = [definition]
    for user in used:
        used += [unused.pop(name.id) for name in ast.walk(user) if isinstance(name, ast.Name) and name.id in unused]
    return digest([scrubbed(ast.unparse(node)) for node in used])
