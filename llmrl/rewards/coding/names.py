"""Which names some Python uses, and which statements of other code provide them. Nothing here runs it."""

import ast
import builtins
import symtable
import warnings
from collections.abc import Collection, Sequence

_BUILTINS = frozenset(vars(builtins))
DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


def _global_names(source: str) -> tuple[set[str], set[str]]:
    """Those that it uses, and those that it defines."""
    with warnings.catch_warnings(action="ignore"):
        tables = [top := symtable.symtable(source, "code.py", "exec")]
    for table in tables:
        tables += table.get_children()
    symbols = [symbol for table in tables for symbol in table.get_symbols()]
    used = {symbol.get_name() for symbol in symbols if symbol.is_global() and symbol.is_referenced()}
    return used, {each.get_name() for each in top.get_symbols() if each.is_assigned() or each.is_imported()}


def undefined_names(source: str) -> set[str]:
    used, defined = _global_names(source)
    return used - defined


def _provided(statement: ast.stmt) -> set[str]:
    """`*` stands for a star import. An example's `sum = add(1, 2)` is not meant to replace the builtin."""
    if isinstance(statement, DEFINITIONS):
        return {statement.name}
    names = set()
    for node in ast.walk(statement):
        if isinstance(node, ast.alias):
            names.add(node.asname or node.name.partition(".")[0])
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store) and node.id not in _BUILTINS:
            names.add(node.id)
    return names


def _changed(statement: ast.stmt) -> set[str]:
    """As `memo[0] = 1` and `memo.clear()` change `memo`."""
    names = set()
    for node in () if isinstance(statement, DEFINITIONS) else ast.walk(statement):
        if isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
            target = getattr(node.value.func, "value", None)
        elif isinstance(node, ast.Subscript | ast.Attribute) and isinstance(node.ctx, ast.Store):
            target = node.value
        else:
            continue
        while isinstance(target, ast.Subscript):
            target = target.value
        if isinstance(target, ast.Name):
            names.add(target.id)
    return names


def missing_code(
    program: str, wanted: Collection[str], earlier: Sequence[ast.Module], later: Sequence[ast.Module]
) -> str:
    """The statements of other blocks that provide what `program` uses, or what is `wanted` of it, and it lacks.

    A name comes from one block, the nearest earlier one if any has it, so rival solutions and examples stay out.
    """
    blocks = [*earlier, *later]
    providers: dict[str, list[ast.stmt]] = {}
    for block in [*reversed(earlier), *later]:
        own: dict[str, list[ast.stmt]] = {}
        for statement in block.body:
            for name in _provided(statement) | {name for name in _changed(statement) if name in own}:
                own.setdefault(name, []).append(statement)
        for name, statements in own.items():
            providers.setdefault(name, statements)
    used, settled = _global_names(program)
    needed = [*used, *wanted]
    taken: dict[ast.stmt, str] = {}
    for name in needed:
        if name in settled:
            continue
        settled.add(name)
        if name not in providers and name not in _BUILTINS:
            needed.append("*")
        for statement in providers.get(name, ()):
            if statement not in taken:
                taken[statement] = ast.unparse(statement)
                needed += undefined_names(taken[statement])
    return "\n".join(taken[statement] for block in blocks for statement in block.body if statement in taken)
