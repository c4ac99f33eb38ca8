"""Reads a row's tests in the forms that datasets hold them."""

import json
import textwrap
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from llmrl.data.layouts import parsed_cell
from llmrl.rewards.coding.extraction import Starter
from llmrl.rewards.coding.programs import Program, UnusableTests, read_program

_INPUTS = ("input", "inputs", "stdin")
_OUTPUTS = ("output", "outputs", "expected_output", "expected", "stdout")

# JSON has no tuples, and its keys are text. The imports matter where the reply's function is named like a builtin.
_SAME = """
def _is_accepted(actual, accepted):
    from builtins import any
    return any(same(actual, expected) for expected in accepted)
def same(actual, expected):
    from builtins import all, dict, float, int, isinstance, len, list, map, str, tuple, zip
    if isinstance(expected, list | tuple):
        return isinstance(actual, list | tuple) and len(actual) == len(expected) and all(map(same, actual, expected))
    if isinstance(expected, dict):
        own = {str(key): value for key, value in actual.items()} if isinstance(actual, dict) else None
        return own is not None and len(own) == len(expected) and all(same(own[str(k)], expected[k]) for k in expected)
    if isinstance(expected, float) and isinstance(actual, int | float):
        return math.isclose(actual, expected, rel_tol=1e-6, abs_tol=1e-6)
    return actual == expected
"""


@dataclass(frozen=True)
class Exchanges:
    """What a program reads, each with what it must print."""

    pairs: tuple[tuple[str, str], ...]


type Suite = Program | Exchanges


def _field(entry: Mapping[str, Any], names: tuple[str, ...]) -> Any:
    for name in names:
        if name in entry:
            return entry[name]
    raise UnusableTests(f"an entry has no {names[0]!r}, only {', '.join(map(repr, entry))}")


def plain(cell: Any) -> Any:
    """pandas hands over lists as arrays, at any depth."""
    cell = cell.tolist() if hasattr(cell, "tolist") else cell
    if isinstance(cell, Mapping):
        return {name: plain(value) for name, value in cell.items()}
    return [plain(item) for item in cell] if isinstance(cell, list | tuple) else cell


def _pair(entry: Any) -> tuple[Any, Any]:
    if isinstance(entry, list) and len(entry) == 2:
        return entry[0], entry[1]
    if not isinstance(entry, dict):
        raise UnusableTests(f"{entry!r:.60} is neither a statement nor a pair of input and output")
    given, expected = _field(entry, _INPUTS), _field(entry, _OUTPUTS)
    if entry.get("testtype") != "functional":
        return given, expected
    try:  # LiveCodeBench writes each argument as a line of JSON.
        return [json.loads(line) for line in given.splitlines()], json.loads(expected)
    except ValueError, AttributeError, TypeError:
        raise UnusableTests("a functional test's input or output is not JSON") from None


def _as_text(value: Any) -> str:
    if isinstance(value, list):
        return "\n".join(map(_as_text, value))
    if not isinstance(value, str | int | float):
        raise UnusableTests(f"{value!r:.60} is no text to read or print")
    return str(value).replace("\r\n", "\n")  # Codeforces' tests have CRLF, and `input()` would keep the CR.


def _calls(pairs: list[tuple[Any, Any]], function: str, *, may_be_wrapped: bool) -> str:
    """A test program. The function may be a method of `Solution`, as on LeetCode."""
    is_name = function.isidentifier()
    target = f"(Solution().{function} if 'Solution' in globals() else {function})" if is_name else function
    lines = ["from math import inf, nan", _SAME]
    for given, expected in pairs:
        arguments = f"**{given!r}" if isinstance(given, dict) else f"*{given if isinstance(given, list) else [given]!r}"
        # APPS puts some of its expected values in a list of one.
        is_wrapped = may_be_wrapped and isinstance(expected, list) and len(expected) == 1
        accepted = [expected, *expected] if is_wrapped else [expected]
        lines.append(f"assert _is_accepted({target}({arguments}), {accepted!r})")
    return "\n".join(lines)


def read_suite(cell: Any, entry_point: Any, starter: Starter) -> Suite:
    """Raises UnusableTests."""
    tests = plain(parsed_cell(cell))
    named = entry_point.strip() or None if isinstance(entry_point, str) else None
    function, fn_name = named or starter.function, None
    if isinstance(tests, dict) and "test_cases" in tests:
        tests = parsed_cell(tests["test_cases"])
    if isinstance(tests, dict):
        fn_name, given, expected = tests.get("fn_name"), _field(tests, _INPUTS), _field(tests, _OUTPUTS)
        if not isinstance(given, list):
            tests = [tests]
        elif isinstance(expected, list) and len(given) == len(expected):
            tests = [list(pair) for pair in zip(given, expected)]
        else:
            raise UnusableTests("their inputs and outputs differ in number")
    tests = [tests] if isinstance(tests, str) and tests.strip() else tests
    if not isinstance(tests, list) or not tests:
        raise UnusableTests("there are none")
    if all(isinstance(test, str) for test in tests):
        return read_program("\n".join(map(textwrap.dedent, tests)), function, starter.helpers)

    pairs = [_pair(entry) for entry in tests]
    is_text = all(isinstance(value, str) for pair in pairs for value in pair)
    first = tests[0] if isinstance(tests[0], dict) else {}
    fn_name = fn_name or first.get("fn_name")
    says_stdin = "stdin" in first or first.get("testtype") == "stdin"
    called = fn_name or (None if says_stdin else named if is_text else function)
    if called:
        return read_program(_calls(pairs, called, may_be_wrapped=bool(fn_name)), called, starter.helpers)
    if first.get("testtype") == "functional":
        raise UnusableTests("they call a function that neither an entry_point column nor the prompt names")
    return Exchanges(tuple((_as_text(given), _as_text(expected)) for given, expected in pairs))
