"""Turns a test program into steps for the checker, and finds which names it takes from the reply."""

import ast
import builtins
import re
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from llmrl.rewards.coding.extraction import parsed
from llmrl.rewards.coding.names import DEFINITIONS, undefined_names

_ALIASES = {"np": "numpy", "pd": "pandas", "pytest": "pytest"}
_CHECKING_CALL = re.compile(r"assert.*|raises|exit|fail")
_FAILURE = re.compile(r"\b(?:AssertionError|Exception|BaseException)\b")
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)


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


def _catches_failures(node: ast.AST) -> bool:
    """As a program does that prints which of its tests failed, and ends well."""
    handlers = node.handlers if isinstance(node, ast.Try) else ()
    return any(each.type is None or _FAILURE.search(ast.unparse(each.type)) for each in handlers)


def _uncaught(node: ast.AST) -> Iterator[ast.AST]:
    """It and the nodes under it from which a failure would get out."""
    nodes = [node]
    for each in nodes:
        yield each
        caught = each.body if isinstance(each, ast.Try) and _catches_failures(each) else ()
        nodes += [child for child in ast.iter_child_nodes(each) if child not in caught]


def _can_fail(node: ast.AST, checking: set[str]) -> bool:
    """`checking` are the functions that can."""
    return any(
        isinstance(each, ast.Assert | ast.Raise)
        or (isinstance(each, ast.Call) and _CHECKING_CALL.fullmatch(ast.unparse(each.func).rpartition(".")[2]))
        or (isinstance(each, ast.Name) and each.id in checking)
        for each in _uncaught(node)
    )


def _checking_definitions(statements: list[ast.stmt]) -> set[str]:
    definitions = [statement for statement in statements if isinstance(statement, DEFINITIONS)]
    checking: set[str] = set()
    while (found := {each.name for each in definitions if _can_fail(each, checking)}) != checking:
        checking = found
    return checking


def _call(function: ast.FunctionDef | ast.AsyncFunctionDef, owner: str = "") -> str:
    required = len(function.args.args) - len(function.args.defaults) - bool(owner)
    if required > 0 or isinstance(function, ast.AsyncFunctionDef):
        raise UnusableTests(f"{function.name} is async or takes arguments, and only pytest itself could call it")
    return f"{owner}{function.name}()"


def _with_ancestors(node: ast.ClassDef, classes: dict[str, ast.ClassDef]) -> list[ast.ClassDef]:
    family = [node]
    for member in family:
        bases = (classes.get(ast.unparse(base)) for base in member.bases)
        family += [base for base in bases if base and base not in family]
    return family


def _used_names(nodes: Iterable[ast.AST]) -> set[str]:
    return {each.id for node in nodes for each in ast.walk(node) if isinstance(each, ast.Name)}


def _rename_hidden_tests(statements: list[ast.stmt]) -> None:
    """The entries of a list may each define `test`, and the last would hide the others."""
    used, later = _used_names(statements), set[str]()
    for node in reversed(statements):
        if isinstance(node, DEFINITIONS) and node.name not in used and "test" in node.name.lower():
            if node.name in later:
                node.name += f"_{len(later)}"
            later.add(node.name)


def _calls_of_tests(statements: list[ast.stmt], entry_point: str | None) -> Iterator[str]:
    """What unittest, pytest or HumanEval's harness would call. Left uncalled, such tests would pass any reply."""
    used = _used_names(statements)
    # Its own calls of its tests prove nothing if it catches their failures.
    drivers = (each for each in statements if not getattr(each, "name", "").lower().startswith("test"))
    if any(_catches_failures(node) for each in drivers for node in ast.walk(each)):
        used -= {each.name for each in statements if isinstance(each, ast.FunctionDef) and not each.args.args}
    classes: dict[str, ast.ClassDef] = {}
    for node in statements:
        if isinstance(node, ast.ClassDef):
            family = _with_ancestors(node, classes)
            classes[node.name] = node
            is_unittest = any(ast.unparse(base).endswith("TestCase") for each in family for base in each.bases)
            methods = (each for member in reversed(family) for each in member.body if isinstance(each, _FUNCTIONS))
            tests = {each.name: each for each in methods if each.name.startswith("test")}
            for method in tests.values():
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
        elif isinstance(statement, DEFINITIONS) or not re.search(r"(?:unit|py)test\.main\(", ast.unparse(statement)):
            yield statement


def _tested_builtins(statements: list[ast.stmt], undefined: set[str]) -> set[str]:
    """Those that an assertion calls on plain data, as `assert abs(sum(1, 2) - 3) < 1` does with `sum`."""
    tested: list[ast.expr] = []
    for node in (each for statement in statements for each in ast.walk(statement)):
        if isinstance(node, ast.Assert):
            tested.append(node.test.left if isinstance(node.test, ast.Compare) else node.test)
        elif isinstance(node, ast.Call) and getattr(node.func, "attr", "").startswith("assert"):
            tested += node.args[:1]
    types = {name for name, value in vars(builtins).items() if isinstance(value, type)}
    return {
        call.func.id
        for expression in tested
        for call in ast.walk(expression)
        if isinstance(call, ast.Call) and isinstance(call.func, ast.Name) and call.func.id in undefined
        if _used_names([*call.args, *call.keywords]) <= types
    }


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
        (ast.unparse(each), not isinstance(each, DEFINITIONS) and _can_fail(each, checking)) for each in statements
    ]
    if not any(is_test for _, is_test in steps):
        raise UnusableTests("nothing in them asserts or raises")
    last = max(place for place, (_, is_test) in enumerate(steps) if is_test)
    return [*steps[:last], ("\n".join(source for source, _ in steps[last:]), True)]


def read_program(source: str, entry_point: str | None, helpers: str) -> Program:
    """`helpers` is the prompt's code. The tests get their own copy, so a reply gains nothing by redefining it."""
    try:
        statements = list(_flattened(parsed(source).body))
        _rename_hidden_tests(statements)
        statements += parsed("\n".join(_calls_of_tests(statements, entry_point))).body
        steps = [(helpers, False), *_steps(statements)]
        whole = "\n".join(step for step, _ in steps if not step.startswith("from __future__"))
        undefined = undefined_names(whole)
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
    if not names and entry_point is None:
        # The reply may replace only one builtin, or it could supply the `abs` that judges its `sum`.
        names = _tested_builtins(statements, undefined)
        if len(names) > 1:
            raise UnusableTests(f"no entry_point column says which of {', '.join(sorted(names))} the reply defines")
    if not names:
        raise UnusableTests("they use nothing that the reply defines")
    steps.insert(0, ("\n".join(f"import {module} as {name}" for name, module in modules.items()), False))
    return Program(tuple(steps), tuple(sorted(names)), tuple(sorted({*imports, *modules.values()} - {"solution"})))
