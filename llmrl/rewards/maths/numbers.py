"""Reads and compares values that are written as one number: `18`, `2.7e12`, `\\frac{3}{2}`, `1\\frac{1}{2}`, `35%`."""

import re
from dataclasses import dataclass
from decimal import Decimal
from fractions import Fraction

DECIMAL = r"(?:[1-9]\d{0,2}(?:[, ]\d{3})++(?!\d)|\d++|(?=\.\d))(?:\.\d++)?(?:[eE][-+]?\d{1,3}(?!\d))?"
# `0,5`, `3{,}5` and `1.234,5`, but no part of `1,2,3` or `(1,2)`.
COMMA_NUMERAL = re.compile(
    r"(?<![\d.,])(?P<whole>\d{1,3}(?:[. ]\d{3}){1,9}+|\d++)(?:,|\{,\})(?P<fraction>\d++)(?![.,]\d|\{,\}| ?[)\]])"
)
THOUSANDS = re.compile(r"[1-9]\d{0,2}(?:,|\{,\})\d{3}")

_MIN_ROUNDED_DIGITS = 5
_FLOAT_ERROR = Fraction(1, 10**15)
_MAX_LENGTH = 1000
_EXPONENT = r"10 ?\^ ?(?:[{(] ?([-+]?) ?(\d{1,3}) ?[})]|([-+]?)(\d{1,3})(?![\d.]))(?! ?[\^!])"
_SCIENTIFIC = re.compile(rf"(?<![\d.^_/])(\d++(?:\.\d++)?) ?(?:\\times|\\cdot|[*x]) ?{_EXPONENT}")
_FRACTION = re.compile(r"(?:(\d++) ?(?=\\))?(?:\\frac\{ ?(-?\d++) ?\}\{ ?(-?\d++) ?\}|(\d++) ?[/:] ?(-?\d++))")
_REPEATING = re.compile(r"(\d*+)\.(\d*+)\\(?:overline|bar|dot) ?\{?(\d++)\}?")


@dataclass(frozen=True)
class Number:
    value: Fraction
    decimal: Decimal | None = None  # As written, where it is a decimal and so may have been rounded.

    def hundredth(self) -> Number:
        return Number(self.value / 100, None if self.decimal is None else self.decimal.scaleb(-2))


def with_e_notation(latex: str) -> str:
    """`2.7 \\times 10^{12}` as `2.7e12`."""
    return _SCIENTIFIC.sub(lambda match: f"{match[1]}e{''.join(filter(None, match.groups()[1:]))}", latex)


def with_point(numeral: re.Match[str]) -> str:
    """A match of `COMMA_NUMERAL`, read as a decimal."""
    return f"{re.sub('[. ]', '', numeral['whole'])}.{numeral['fraction']}"


def with_decimal_points(text: str) -> str:
    """`0,5` as `0.5`. A comma that may separate thousands stays."""
    return COMMA_NUMERAL.sub(lambda match: match[0] if THOUSANDS.fullmatch(match[0]) else with_point(match), text)


def read_number(latex: str) -> Number | None:
    """None for anything else, which includes arithmetic that looks like a fraction: `36/2`, `47\\frac{38}{1}`."""
    if len(latex) > _MAX_LENGTH:
        return None
    latex = latex.strip()
    if latex[:1] + latex[-1:] in ("()", "{}", "[]") and "," not in latex:
        latex = latex[1:-1].strip()
    sign = -1 if latex.startswith("-") else 1
    body = latex[1:].lstrip() if latex.startswith(("-", "+")) else latex
    body = with_e_notation("1*" + body if re.fullmatch(_EXPONENT, body) else body)
    if body and re.fullmatch(DECIMAL, body):
        decimal = Decimal(("-" if sign < 0 else "") + re.sub("[, ]", "", body))
        return Number(Fraction(decimal), decimal)
    if match := _FRACTION.fullmatch(body):
        top, bottom = int(match[2] or match[4]), int(match[3] or match[5])
        if bottom == 0 or (top % bottom == 0 and bottom != 1) or (match[1] and not 0 < top < bottom):
            return None
        return Number(sign * (int(match[1] or 0) + Fraction(top, bottom)))
    if match := _REPEATING.fullmatch(body):
        whole, fixed, period = match.groups()
        digits = int(whole + fixed or 0) + Fraction(int(period), 10 ** len(period) - 1)
        return Number(sign * digits / 10 ** len(fixed))
    return None


def rounds_to(value: Fraction, decimal: Decimal, min_digits: int = _MIN_ROUNDED_DIGITS) -> bool:
    """Whether `decimal` is `value`, rounded to `min_digits` significant digits or more. Whole numbers are exact."""
    _, digits, exponent = decimal.as_tuple()
    if len(digits) < min_digits or value.denominator == 1 or exponent == 0:
        return False
    return abs(value - Fraction(decimal)) <= Fraction(10) ** int(exponent) / 2 + abs(value) * _FLOAT_ERROR


def same_number(first: Number, second: Number) -> bool:
    """Exact, except that a long decimal may stand for a fraction."""
    if first.value == second.value:
        return True
    if first.decimal is not None and second.decimal is None:
        return rounds_to(second.value, first.decimal)
    if first.decimal is None and second.decimal is not None:
        return rounds_to(first.value, second.decimal)
    return False
