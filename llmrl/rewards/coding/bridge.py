"""Lets the tests' process and the reply's process call each other. It runs in the sandbox, without llmrl.

Data crosses as JSON and is rebuilt from built-in types, so no method of the reply's takes part in a comparison.
Anything else stays where it is, and the other side gets a `Remote` for it.
"""

import builtins
import importlib
import io
import json
import operator
import sys
from contextlib import redirect_stdout, suppress

TYPE_CHECKING = False  # Importing typing would slow every start.
if TYPE_CHECKING:
    from typing import Any, TextIO

_CONTAINERS = {kind.__name__: kind for kind in (list, tuple, set, frozenset)}
# By name: the type's module, and the arguments that make an equal value.
_VALUE_TYPES: dict[str, tuple[str, Any]] = {
    "complex": ("builtins", lambda value: [value.real, value.imag]),
    "range": ("builtins", lambda value: [value.start, value.stop, value.step]),
    "bytes": ("builtins", lambda value: [list(value)]),
    "bytearray": ("builtins", lambda value: [list(value)]),
    "deque": ("collections", lambda value: [list(value), value.maxlen]),
    "Counter": ("collections", lambda value: [dict(value)]),
    "OrderedDict": ("collections", lambda value: [dict(value)]),
    "Decimal": ("decimal", lambda value: [str(value)]),
    "Fraction": ("fractions", lambda value: [value.numerator, value.denominator]),
    "date": ("datetime", lambda value: [value.year, value.month, value.day]),
    "time": ("datetime", lambda value: [value.hour, value.minute, value.second, value.microsecond, value.tzinfo]),
    "datetime": ("datetime", lambda value: [*value.timetuple()[:6], value.microsecond, value.tzinfo]),
    "timedelta": ("datetime", lambda value: [value.days, value.seconds, value.microseconds]),
    "timezone": ("datetime", lambda value: [value.utcoffset(None)]),
}
# No comparison, arithmetic or `in`: each would show the reply the expected value, and let it give the verdict.
_OPERATIONS: dict[str, Any] = {
    "call": lambda target, *arguments, **keywords: target(*arguments, **keywords),
    **{each.__name__: each for each in (getattr, setattr, iter, next, len, bool, str, repr)},
    **{each.__name__: each for each in (operator.getitem, operator.setitem, operator.delitem)},
}


class Broken(BaseException):
    """The other process ended, or sent nonsense. Not an Exception, which a test might be waiting for."""


class Remote:
    """An object of the other process. It equals only itself."""

    _bridge: Bridge

    def __init__(self, bridge: Bridge) -> None:
        vars(self)["_bridge"] = bridge

    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any:
        return self._bridge.ask("call", self, *arguments, **keywords)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") and name not in ("__name__", "__doc__"):
            raise AttributeError(name)
        return self._bridge.ask("getattr", self, name)

    def __instancecheck__(self, value: Any) -> bool:
        return isinstance(value, Remote) and self._bridge.ask("isinstance", value, self) is True


def _forward(operation: str) -> None:
    setattr(Remote, f"__{operation}__", lambda self, *arguments: self._bridge.ask(operation, self, *arguments))


for _operation in _OPERATIONS.keys() - {"call", "getattr"}:
    _forward(_operation)
_OPERATIONS["isinstance"] = isinstance


def _builtin_type(name: str) -> type | None:
    """Not `type`, which would let the reply define classes in the tests' process."""
    found = getattr(builtins, name, None)
    return found if isinstance(found, type) and found is not type else None


def _refill(original: Any, changed: Any) -> None:
    if isinstance(original, list):
        original[:] = changed
    elif isinstance(original, dict | set):
        original.clear()
        original.update(changed)


class Bridge:
    def __init__(self, reader: TextIO, writer: TextIO, *, trusts_other_side: bool) -> None:
        self._reader, self._writer, self._trusts = reader, writer, trusts_other_side
        self._own: dict[int, Any] = {}  # what the other side has a stand-in for, by id
        self._stand_ins: dict[int, Any] = {}  # by the other side's id
        self._their_ids: dict[int, int] = {}
        self.is_broken = False

    def ask(self, operation: str, /, *arguments: Any, **keywords: Any) -> Any:
        """Has the other side do it, and repeats here what that printed and changed in the arguments."""
        self.send(["ask", operation, self.encode(arguments), self.encode(keywords)])
        kind, value, changes, printed = self.receive()
        sys.stdout.write(printed)
        for place, changed in changes.items():
            _refill([*arguments, *keywords.values()][place], changed)
        if kind == "return":
            return value
        # Raised inside `all(map(f, cases))`, this would pass for the end of the cases.
        if isinstance(value, StopIteration) and operation != "next":
            raise RuntimeError("StopIteration")
        raise value

    def send(self, message: list[Any]) -> None:
        try:
            print(json.dumps(message), file=self._writer, flush=True)
        except OSError:
            self.is_broken = True
            raise Broken from None

    def receive(self) -> tuple[str, Any, dict[int, Any], str]:
        """Serves the other side's requests until an answer comes."""
        try:
            while (message := json.loads(self._reader.readline()))[0] == "ask":
                self._serve(*message[1:])
            kind, value, changes, printed = message
            value = self.decode(value)
            if kind != "return":
                value = self._exception(*value)
            return kind, value, {place: self.decode(changed) for place, changed in changes}, printed
        except Exception:
            self.is_broken = True
            raise Broken from None

    def _serve(self, operation: str, sent_arguments: Any, sent_keywords: Any) -> None:
        arguments, keywords = self.decode(sent_arguments), self.decode(sent_keywords)
        given = [*arguments, *keywords.values()]
        before = [self.encode(value) for value in given]
        with redirect_stdout(io.StringIO()) as printed:
            try:
                if not (self._trusts or self._is_harmless(operation, *arguments)):
                    raise AttributeError(f"The tests do not allow this {operation}.")
                answer = ["return", self.encode(_OPERATIONS[operation](*arguments, **keywords))]
            except Exception as error:
                answer = ["raise", self.encode([type(error), error.args])]
        changes = [[place, now] for place, now in enumerate(map(self.encode, given)) if now != before[place]]
        self.send([*answer, changes, printed.getvalue()])

    def _is_harmless(self, operation: str, target: Any, name: Any = "", *_: Any) -> bool:
        """Only on what a test handed over. A function's or a generator's attributes would lead to its globals."""
        is_public = type(target).__module__ == "__main__" and isinstance(name, str) and not name.startswith("_")
        return id(target) in self._own and (is_public or operation not in ("getattr", "setattr"))

    @staticmethod
    def _exception(kind: Any, arguments: Any) -> Exception:
        if not issubclass(kind, Exception):
            raise TypeError(kind)
        with suppress(TypeError):
            return kind(*arguments)
        return kind.__new__(kind)

    def encode(self, value: Any) -> Any:
        kind = type(value)
        if value is None or isinstance(value, bool | float | str):
            return value
        if isinstance(value, int):
            return value if value.bit_length() < 64 else ["int", hex(value)]
        if id(value) in self._their_ids:
            return ["yours", self._their_ids[id(value)]]
        if (known := _VALUE_TYPES.get(kind.__name__)) and kind.__module__ == known[0]:
            return [kind.__name__, *map(self.encode, known[1](value))]
        if isinstance(value, tuple) and hasattr(value, "_fields"):
            return ["namedtuple", kind.__name__, self.encode(value._fields), *map(self.encode, value)]
        if isinstance(value, dict):
            return ["dict", *(self.encode(item) for item in value.items())]
        for name, container in _CONTAINERS.items():
            if isinstance(value, container):
                return [name, *map(self.encode, value)]
        if kind.__module__ == "numpy" and hasattr(value, "tolist"):
            return ["array", self.encode(value.tolist()), value.dtype.str] if value.ndim else self.encode(value.item())
        is_error_class = isinstance(value, type) and issubclass(value, Exception)
        if isinstance(value, type) and value.__module__ == "builtins" and _builtin_type(value.__name__) is value:
            return ["builtin", value.__name__]
        self._own[id(value)] = value
        if is_error_class:
            base = next(base for base in value.__bases__ if issubclass(base, Exception))
            return ["error", id(value), value.__name__, self.encode(base)]
        return ["mine", id(value)]

    def decode(self, sent: Any) -> Any:
        if not isinstance(sent, list):
            return sent
        tag, parts = sent[0], [self.decode(part) for part in sent[1:]]
        if tag in _CONTAINERS:
            return _CONTAINERS[tag](parts)
        if tag in _VALUE_TYPES:
            return getattr(importlib.import_module(_VALUE_TYPES[tag][0]), tag)(*parts)
        match [tag, *parts]:
            case ["dict", *items]:
                return dict(items)
            case ["int", digits]:
                return int(digits, 16)
            case ["namedtuple", name, fields, *items]:
                return importlib.import_module("collections").namedtuple(name, fields, rename=True)(*items)
            case ["array", items, dtype]:
                return importlib.import_module("numpy").array(items, dtype)
            case ["builtin", name] if kind := _builtin_type(name):
                return kind
            case ["yours", number]:
                return self._own[number]
            case ["error", number, name, base] if issubclass(base, Exception):
                return self._stand_in(number, type(name, (base,), {}))
            case ["mine", number]:
                return self._stand_in(number, Remote(self))
        raise ValueError(tag)

    def _stand_in(self, number: int, new: Any) -> Any:
        kept = self._stand_ins.setdefault(number, new)
        self._their_ids[id(kept)] = number
        return kept
