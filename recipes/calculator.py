"""A calculator for the model to call, and questions that need one."""

import ast
import operator
import random
from fractions import Fraction

_OPERATORS = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv}


def _value(node):
    match node:
        case ast.Constant(value=int() | float() as number):
            return Fraction(str(number))
        case ast.UnaryOp(op=ast.USub()):
            return -_value(node.operand)
        case ast.BinOp() if type(node.op) in _OPERATORS:
            return _OPERATORS[type(node.op)](_value(node.left), _value(node.right))
    raise ValueError("only numbers, + - * / and brackets are allowed")


def calculate(expression: str) -> str:
    """Works out an arithmetic expression exactly.

    Args:
        expression: Numbers joined by + - * / and brackets, such as (12 + 3) * 4.
    """
    if len(expression) > 200:
        raise ValueError("the expression is longer than 200 characters")
    result = _value(ast.parse(expression.strip(), mode="eval").body)
    return str(result if result.denominator == 1 else float(result))


def questions():
    draw = random.Random(0)
    while True:
        a, b, c = (draw.randrange(100, 10_000) for _ in range(3))
        yield {"prompt": f"What is {a} * {b} - {c}?", "answer": a * b - c}
