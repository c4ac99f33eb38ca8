"""One answer taken apart: `v = 3 \\text{ m/s}` has a name, a value and a unit."""

import re
from dataclasses import dataclass

from llmrl.rewards.maths.notation import TEXT_COMMAND, items, split_outside_brackets, unwrap
from llmrl.rewards.maths.numbers import Number, read_number
from llmrl.rewards.maths.units import split_unit

# `x`, `x_1`, `\theta`, `f(x)`
NAME = re.compile(r"(?:[A-Za-z]|\\(?!pi|infty)[A-Za-z]++)(?:_(?:\w|\{[^{}]*+\}))?(?: ?\(\w\))?")
# `(C) 18`, `\text{Total: } 18`
_LABEL = re.compile(r"(?:\\[a-z]++ ?\{ ?(?:\([A-E]\)|[A-Za-z ]+?(?::| is)) ?\}|\([A-E]\) ) ?(?=[-\d\\])")


@dataclass(frozen=True)
class Value:
    left: str  # What stands before the first `=`, if anything does.
    latex: str
    unit: str
    number: Number | None
    percent: bool

    @property
    def is_equation(self) -> bool:
        """`2x + y = 5` is one, while `x = 5` only names a value and `2 + 3 = 5` works one out."""
        return bool(re.search(r"(?<![\\A-Za-z])[A-Za-z]", self.left)) and not NAME.fullmatch(self.left)

    @property
    def whole(self) -> str:
        latex = self.latex + (r"\%" if self.percent else "")
        return f"{self.left} = {latex}" if self.left else latex


def read_values(latex: str, like: Value | None = None) -> list[Value]:
    """Each value that `latex` lists. Where the notation is ambiguous, it is read in the form of the gold `like`."""
    latex = unwrap(latex)
    label = _LABEL.match(latex)
    return [_read_value(item, like) for item in items(latex[label.end() :] if label else latex)]


def option_letter(latex: str) -> str:
    """The `c` of `\\textbf{(C) } 18`, in small letters as `spelling` has it. Empty if another option is named too."""
    plain = re.sub(rf"{TEXT_COMMAND}|[{{}}]", " ", unwrap(latex)).strip()
    label = re.match(r"\(([A-E])\)|([A-E])[.:)] ++(?![A-Za-z])", plain)  # `E. coli` has none.
    return (label[1] or label[2]).lower() if label and not re.search(r"\b[A-E]\b", plain[label.end() :]) else ""


def _read_value(latex: str, like: Value | None) -> Value:
    expects_number = like is not None and like.number is not None
    estimates = split_outside_brackets(latex, r"\\approx") or [latex]
    if len(estimates) == 1:
        latex = estimates[0]
    else:
        # `\frac{1}{3} \approx 0.33` answers with 0.33 only if the gold is a decimal too.
        expects_decimal = like is not None and like.number is not None and like.number.decimal is not None
        latex = "=".join(estimates) if expects_decimal or NAME.fullmatch(estimates[0]) else estimates[0]
    sides = split_outside_brackets(latex, "&?=") or [latex]
    values = [_side(side, sides[0] if place else "", expects_number) for place, side in enumerate(sides)]
    # `85 = 47 + 38` has its result first.
    is_reversed = expects_number and values[0].number and not re.search(r"[A-Za-z]", sides[-1].replace(r"\times", ""))
    return values[0] if is_reversed and not values[-1].number else values[-1]


def _side(latex: str, left: str, expects_number: bool) -> Value:
    latex, unit = split_unit(latex, letters_are_units=expects_number)
    bare = latex.removesuffix("%").removesuffix("\\").strip() if latex.endswith("%") else latex
    return Value(left, bare, unit, read_number(bare), bare != latex)
