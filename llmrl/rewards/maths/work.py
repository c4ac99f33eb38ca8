"""Finds the work that a formula leaves undone, such as `2 + 3` or a sum. Only `worker` imports this."""

import re
from collections.abc import Iterator
from typing import Any

import sympy

_CALCULUS = (sympy.Sum, sympy.Product, sympy.Integral, sympy.Limit, sympy.Derivative)
# The parser works these out as it reads, so they show only in the text.
_ALREADY_EVALUATED = re.compile(
    r"\\binom ?\{\d++\}|\\(?:gcd|lcm|det|Gamma|max|min|operatorname)|vmatrix|\\\||\| ?[_^]|matrix\} ?\^"
    r"|e\^\{ ?\\ln|\d \d"
)
_DIVISION = re.compile(r"(\d ?)?\\frac\{-?(\d{1,99})\}\{(\d{1,99})\}|(?<![\d.^_])(\d{1,99}) ?(?:/|\\div) ?(\d{1,99})\b")


def leaves_work_undone(gold_latex: str, gold: Any, answer_latex: str, answer: Any) -> bool:
    """Whether the answer leaves a kind of work undone that the gold answer does not."""
    if _is_single_term(gold) and isinstance(answer, sympy.Expr) and answer.has(sympy.Add):
        return True
    return not set(_work(answer_latex, answer)) <= set(_work(gold_latex, gold))


def _is_single_term(expression: Any) -> bool:
    """As `4x` and `2\\sqrt{2}` are. A sum that equals one has terms left to collect."""
    is_scalar = isinstance(expression, sympy.Expr) and not expression.is_Matrix
    return is_scalar and not expression.has(sympy.Add, sympy.Function, *_CALCULUS)


def _work(latex: str, expression: Any) -> Iterator[str]:
    if _ALREADY_EVALUATED.search(latex) or any(map(_is_division, _DIVISION.finditer(latex))):
        yield "arithmetic"
    for root in expression if isinstance(expression, sympy.MatrixBase) else [expression]:
        for node in sympy.preorder_traversal(root):
            if isinstance(node, _CALCULUS):
                yield type(node).__name__
            elif isinstance(node, sympy.Rel) and len(node.free_symbols) == 1 and not _is_solved(node):
                yield "solving"
            elif isinstance(node, sympy.Expr) and _is_arithmetic(node):
                yield "arithmetic"


def _is_division(match: re.Match[str]) -> bool:
    """`36/2` and `47\\frac{38}{1}`, unlike the fraction `3/2` and the mixed number `1\\frac{1}{2}`."""
    top, bottom = int(match[2] or match[4]), int(match[3] or match[5])
    return (bottom > 1 and top % bottom == 0) or bool(match[1] and top >= bottom)


def _is_solved(relation: Any) -> bool:
    return any(side.is_Symbol and not other.free_symbols for side, other in (relation.args, relation.args[::-1]))


def _is_arithmetic(node: Any) -> bool:
    if node.is_Atom or _is_numeral(node):
        return False
    if node.is_Matrix:
        return True
    if node.is_Add:
        terms = [term.doit().as_coeff_Mul()[1] for term in node.args]
        if len(set(terms)) < len(terms):
            return True
    if node.is_Mul:
        factors = [factor for factor in node.args if not factor.is_Number and not _is_numeral(factor)]
        powers = [factor.as_base_exp() for factor in factors if factor.free_symbols]
        bases = [base for base, exponent in powers if exponent.is_Integer]
        roots = [factor for factor in factors if factor.is_Pow and factor.base.is_Number and factor.exp == sympy.S.Half]
        if len(set(bases)) < len(bases) or len(roots) > 1 or sum(map(_is_coefficient, node.args)) > 1:
            return True
    if node.free_symbols:
        return False
    value = node.doit()
    return (value.is_Number and value.is_finite) or (node.is_Function and not value.has(sympy.Function, sympy.E))


def _is_coefficient(factor: Any) -> bool:
    return factor.is_Float or (factor.is_Rational and abs(factor.p) != 1)


def _is_numeral(node: Any) -> bool:
    """The parser's forms of a denominator, a power of ten and a percentage."""
    if node.is_Pow:
        return node.base.is_Number and (node.exp == -1 or (node.base == 10 and node.exp.is_Integer))
    percent = sympy.UnevaluatedExpr(sympy.Rational(1, 100))
    return node == percent or (node.is_Mul and node.args[0].is_Number and node.args[1:] == (percent,))
