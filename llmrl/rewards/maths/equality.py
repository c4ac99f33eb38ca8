"""math-verify's comparison of two formulas, made stricter. Only `worker` imports this."""

import contextlib
import functools
import re
from decimal import Decimal
from fractions import Fraction
from typing import Any

import math_verify
import sympy
from latex2sympy2_extended.latex2sympy2 import ConversionConfig
from math_verify import grader, parser

from llmrl.rewards.maths.notation import split_outside_brackets
from llmrl.rewards.maths.numbers import rounds_to, with_e_notation
from llmrl.rewards.maths.work import leaves_work_undone

# Its removal of units would turn `5t` and `18\text{ or 19}` into 5 and 18.
_KEEP_UNITS = math_verify.LatexNormalizationConfig(malformed_operators=True, nits=True, units=False)
_LATEX_ONLY = [math_verify.LatexExtractionConfig(boxed_match_priority=0, normalization_config=_KEEP_UNITS)]
# Spellings that the parser reads wrongly, or not at all.
_RESPELLINGS = [
    (r"\\(?:mathrm|text|mathbf) ?\{ ?([ei]) ?\}", r" \1 "),
    (r"(?<=\d)e(?=[-+]?\d)", "E"),
    (r"(?<=\d)i\b", " i"),  # Or `4i` and `4 i` get symbols with different assumptions.
    (r"(?<![\\A-Za-z])(pi|sin|cos|tan|log|ln|exp)(?![A-Za-z])", r"\\\1 "),
    (r"\\sqrt ?\(([^()]*+)\)", r"\\sqrt{\1}"),
    (r"\^-(\d++)|\^(\d{2,}+)", lambda match: f"^{{{match[0][1:]}}}"),
    (r"(?<![_^\d])(\d++\)?)(?= ?\(\d++\))", r"\1\\cdot "),  # Or `2(9)` is a mixed number, and 11.
    (r"\\langle", "("),
    (r"\\rangle", ")"),
    (r"\\varnothing", r"\\emptyset"),
]

_library_numeric_eq, _library_symbolic_eq = grader.sympy_numeric_eq, grader.sympy_symbolic_eq
_library_same_solutions = grader.sympy_solve_and_compare


def tighten_math_verify() -> None:
    """As it comes, it finds all tiny numbers equal, all equations that it cannot solve, and `R` and `r`."""
    keep_case = ConversionConfig(lowercase_symbols=False)
    parser.latex2sympy = functools.partial(parser.latex2sympy, conversion_config=keep_case)
    grader.sympy_solve_and_compare = _same_solutions
    grader.sympy_numeric_eq, grader.sympy_symbolic_eq = _numeric_eq, _symbolic_eq


def equal(gold: str, answer: str) -> bool | None:
    """Whether the answer is the gold one, with no more work left undone. None if the answer cannot be read."""
    wanted, given = _parse(gold), _parse(answer)
    if wanted is None or given is None:
        return None if wanted is not None else False
    try:
        meant = _in_case_of(wanted, _as_union(given) if isinstance(wanted, sympy.Union) else given)
        is_equal = math_verify.verify(wanted, meant, allow_set_relation_comp=True, timeout_seconds=None)
        return is_equal and not leaves_work_undone(gold, wanted, answer, given)
    except Exception:  # sympy raises all kinds of errors on odd formulas, and math-verify counts them as wrong too.
        return False


def _in_case_of(wanted: Any, given: Any) -> Any:
    """`c` may stand for `C`, unless either formula has both."""
    sides = [each.free_symbols for each in (wanted, given)]
    theirs, own = ({str(symbol).lower(): symbol for symbol in symbols} for symbols in sides)
    if len(theirs) + len(own) < sum(map(len, sides)):
        return given
    return given.xreplace({symbol: theirs[name] for name, symbol in own.items() if theirs.get(name, symbol) != symbol})


def _as_union(parsed: Any) -> Any:
    """`x < 1 or x > 2` is parsed as a set of two inequalities."""
    if isinstance(parsed, sympy.FiniteSet) and all(map(grader.is_relation, parsed.args)):
        return sympy.Union(*(part.as_set() for part in parsed.args))
    return parsed


@functools.lru_cache(maxsize=1024)
def _parse(latex: str) -> Any:
    latex = with_e_notation(latex)
    for pattern, replacement in _RESPELLINGS:
        latex = re.sub(pattern, replacement, latex)  # type: ignore[call-overload]
    if len(terms := split_outside_brackets(latex, ":")) > 2:  # Or the ratio 1:2:3 is 1/6.
        latex = f"({', '.join(terms)})"
    parsed = math_verify.parse(rf"\boxed{{{latex}}}", _LATEX_ONLY, "no_fallback", "first_match", parsing_timeout=0)
    return parsed[0] if parsed else None


def _exact(expression: Any) -> Any:
    """Evaluated, with each decimal as the fraction that it spells."""
    decimals = {decimal: sympy.Rational(str(decimal)) for decimal in expression.atoms(sympy.Float)}
    return expression.xreplace(decimals).doit()


def _numeric_eq(first: Any, second: Any, *precisions: int) -> bool:
    if first.is_Matrix or second.is_Matrix:  # The library comes back here for each entry.
        return first.is_Matrix and second.is_Matrix and _library_numeric_eq(first, second, *precisions)
    if not (isinstance(first, sympy.Expr) and isinstance(second, sympy.Expr)):
        return False
    difference = _exact(first) - _exact(second)
    if difference == 0 or not difference.is_number:
        return difference == 0
    for decimal, other in ((first, second), (second, first)):
        if decimal.is_Float and not other.is_Float and (value := _exact(other).evalf(40)).is_Float:
            return rounds_to(Fraction(str(value)), Decimal(str(decimal)).normalize())
    try:
        return difference.evalf(strict=True) == 0
    except sympy.PrecisionExhausted:  # The terms cancel to a hundred digits.
        return True


def _symbolic_eq(first: Any, second: Any) -> bool:
    """Simplifying can take seconds, so it is spared where the two differ at one arbitrary point."""
    first, second = _exact(first), _exact(second)
    if not (first.is_Matrix or second.is_Matrix):
        symbols = sorted((first - second).free_symbols, key=str)
        point = {symbol: sympy.Rational(13 + 4 * place, 11) for place, symbol in enumerate(symbols)}
        with contextlib.suppress(ArithmeticError, TypeError, ValueError):
            size = abs((first - second).evalf(subs=point, strict=True))
            if size.is_Float and size != 0:
                return False
    return _library_symbolic_eq(first, second)


def _same_solutions(gold: Any, answer: Any, *precisions: int) -> bool:
    return _library_same_solutions(gold, answer, *precisions) and bool(sympy.solve(gold, gold.free_symbols))
