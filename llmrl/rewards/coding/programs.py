"""Turns a test program into steps for the checker, and finds which names it takes from the reply."""

import ast
import builtins
import re
import symtable
import sys
from collections.abc import Iterator
from dataclasses import dataclass

from llmrl.rewards.coding.extraction import parsed

_ALIASES = {"np": "numpy", "pd": "pandas", "pytest": "pytest"}
_CHECKING_CALL = re.compile(r"assert.*|raises|exit")
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_DEFINITIONS = (*_FUNCTIONS, ast.ClassDef)


class UnusableTests(Exception):
    """The row cannot tell right code from wrong. The message says why."""


@dataclass(frozen=True)
class Program:
    steps: tuple[tuple[str, bool], ...]  # source, and whether that is a test or only prepares for those after it
    names: tuple[str, ...]
    imports: tuple[str, ...]

    @property
    def size(self) -> int:
        return sum(is_test for _, is_test in self.steps)


def _used_names(node: ast.AST) -> set[str]:
    return {each.id for each in ast.walk(node) if isinstance(each, ast.Name)}


def _can_fail(node: ast.AST, checking: set[str]) -> bool:
    """`checking` are the functions that can."""
    calls = (ast.unparse(each.func).rpartition(".")[2] for each in ast.walk(node) if isinstance(each, ast.Call))
    return (
        any(isinstance(each, ast.Assert | ast.Raise) for each in ast.walk(node))
        or any(map(_CHECKING_CALL.fullmatch, calls))
        or not checking.isdisjoint(_used_names(node))
    )


def _checking_definitions(statements: list[ast.stmt]) -> set[str]:
    definitions = [statement for statement in statements if isinstance(statement, _DEFINITIONS)]
    checking: set[str] = set()
    while (found := {each.name for each in definitions if _can_fail(each, checking)}) != checking:
        checking = found
    return checking


def _call(function: ast.FunctionDef | ast.AsyncFunctionDef, owner: str = "") -> str:
    required = len(function.args.args) - len(function.args.defaults) - bool(owner)
    if required > 0 or isinstance(function, ast.AsyncFunctionDef):
        raise UnusableTests(f"{function.name} is async or takes arguments, and only pytest itself could call it")
    return f"{owner}{function.name}()"


def _calls_of_tests(statements: list[ast.stmt], entry_point: str | None) -> Iterator[str]:
    """What unittest, pytest or HumanEval's harness would call. Left uncalled, such tests would pass any reply."""
    used = {name for statement in statements for name in _used_names(statement)}
    for node in statements:
        if isinstance(node, ast.ClassDef):
            is_unittest = any(ast.unparse(base).endswith("TestCase") for base in node.bases)
            methods = [each for each in node.body if isinstance(each, _FUNCTIONS) and each.name.startswith("test")]
            for method in methods:
                if is_unittest:
                    suite = f"unittest.TestSuite([{node.name}({method.name!r})])"
                    yield f"assert {suite}.run(unittest.TestResult()).wasSuccessful()"
                elif node.name.startswith("Test"):
                    yield _call(method, f"(lambda t: (getattr(t, 'setup_method', int)(), t)[1])({node.name}()).")
        elif isinstance(node, _FUNCTIONS) and node.name not in used:
            if node.name == "check" and len(node.args.args) == 1:
                if entry_point is None:
                    raise UnusableTests("they define check(candidate), and no entry_point column names the function")
                yield f"check({entry_point})"
            elif node.name.startswith("test"):
                yield _call(node)


def _flattened(statements: list[ast.stmt]) -> Iterator[ast.stmt]:
    """With a main guard opened, and without the call of a test runner."""
    for statement in statements:
        if isinstance(statement, ast.If) and ast.unparse(statement.test) == "__name__ == '__main__'":
            yield from _flattened(statement.body)
        elif isinstance(statement, _DEFINITIONS) or not re.search(r"(?:unit|py)test\.main\(", ast.unparse(statement)):
            yield statement


def _undefined_names(source: str) -> set[str]:
    tables = [top := symtable.symtable(source, "tests.py", "exec")]
    for table in tables:
        tables += table.get_children()
    symbols = [symbol for table in tables for symbol in table.get_symbols()]
    used = {symbol.get_name() for symbol in symbols if symbol.is_global() and symbol.is_referenced()}
    return used - {each.get_name() for each in top.get_symbols() if each.is_assigned() or each.is_imported()}


def _imports(statements: list[ast.stmt]) -> set[str]:
    """Those that must work: none under a `try`."""
    imported = set()
    for node in (each for top in statements if not isinstance(top, ast.Try) for each in ast.walk(top)):
        if isinstance(node, ast.Import):
            imported |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom) and node.module:
            imported.add(node.module)
    return {name.partition(".")[0] for name in imported}


def _steps(statements: list[ast.stmt]) -> list[tuple[str, bool]]:
    checking = _checking_definitions(statements)
    steps = [
        (ast.unparse(each), not isinstance(each, _DEFINITIONS) and _can_fail(each, checking)) for each in statements
    ]
    if not any(is_test for _, is_test in steps):
        raise UnusableTests("nothing in them asserts or raises")
    last = max(place for place, (_, is_test) in enumerate(steps) if is_test)
    return [*steps[:last], ("\n".join(source for source, _ in steps[last:]), True)]


def read_program(source: str, entry_point: str | None, helpers: str) -> Program:
    """`helpers` is the prompt's code. The tests get their own copy, so a reply gains nothing by redefining it."""
    try:
        statements = list(_flattened(parsed(source).body))
        statements += parsed("\n".join(_calls_of_tests(statements, entry_point))).body
        steps = [(helpers, False), *_steps(statements)]
        whole = "\n".join(step for step, _ in steps if not step.startswith("from __future__"))
        undefined = _undefined_names(whole)
    except SyntaxError as error:
        raise UnusableTests(f"they are not valid Python ({error.msg})") from None
    # In `math.isclose(f(1), 2)`, the reply does not get to say what `math` is.
    modules = {
        name: _ALIASES.get(name, name)
        for name in undefined & {*sys.stdlib_module_names, *_ALIASES}
        if re.search(rf"\b{name}\.\w", whole)
    }
    names = undefined - {*modules, *(vars(builtins).keys() - {entry_point}), "__file__"}
    if "solution" in (imports := _imports([*parsed(helpers).body, *statements])):
        names.update(re.findall(r"\bsolution\.(\w+)", whole))
    for statement in statements:
        if isinstance(statement, ast.ImportFrom) and statement.module == "solution":
            names |= {alias.name for alias in statement.names} - {"*"}
    if not names:
        raise UnusableTests("they use nothing that the reply defines")
    steps.insert(0, ("\n".join(f"import {module} as {name}" for name, module in modules.items()), False))
    return Program(tuple(steps), tuple(sorted(names)), tuple(sorted({*imports, *modules.values()} - {"solution"})))
