"""Decides whether the answers that a reply commits to are the gold answer."""

import functools
import re
from collections import Counter
from collections.abc import Sequence

from llmrl.rewards.maths.answers import final_answers, formulas
from llmrl.rewards.maths.gold import Gold
from llmrl.rewards.maths.notation import TEXT_COMMAND, spelling, tidy
from llmrl.rewards.maths.numbers import Number, rounds_to, same_number, with_decimal_points, with_e_notation
from llmrl.rewards.maths.process import LatexComparer
from llmrl.rewards.maths.units import units_conflict
from llmrl.rewards.maths.values import NAME, Value, option_letter, read_values
from llmrl.rewards.verdicts import Verdict

_LATEX = LatexComparer()


class MathGrader:
    """For one batch of replies."""

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        # The replies of a group often agree, and a timeout should be waited for once.
        self._compare_latex = functools.cache(self._ask_math_verify)

    def grade(self, reply: str, gold: Gold | None, prompt: str, cut: bool) -> Verdict:
        if gold is None:
            return Verdict.UNREADABLE_GOLD
        if not cut and reply == gold.text:
            return Verdict.RIGHT
        verdict = self._grade_reading(reply, gold, prompt, cut)
        # A reply that is right only if the gold's comma means something else cannot be judged.
        if gold.rival and verdict is not Verdict.RIGHT:
            is_disputed = self._grade_reading(reply, gold.rival, prompt, cut) is Verdict.RIGHT
            return Verdict.UNREADABLE_GOLD if is_disputed else verdict
        return verdict

    def _grade_reading(self, reply: str, gold: Gold, prompt: str, cut: bool) -> Verdict:
        if gold.has_decimal_comma:
            reply, prompt = with_decimal_points(reply), with_decimal_points(prompt)
        answers = final_answers(reply, gold.expected, prompt, cut=cut)
        if _repeats_gold(", ".join(answers), gold):
            return Verdict.RIGHT
        if not gold.values:
            return Verdict.UNREADABLE_GOLD
        guesses = [value for answer in answers for value in read_values(answer, gold.values[0])]
        if not guesses:
            return Verdict.UNPARSED
        letter = option_letter(answers[0]) if len(set(guesses)) == 1 else ""
        if letter and [spelling(value.whole) for value in gold.values] == [letter]:
            return Verdict.RIGHT
        verdict = self._compare_lists(gold.values, guesses)
        return Verdict.WRONG if verdict is Verdict.RIGHT and _copies_question(gold, guesses, prompt) else verdict

    def _compare_lists(self, golds: Sequence[Value], listed: Sequence[Value]) -> Verdict:
        gold, guesses = golds[0], list(dict.fromkeys(listed))
        # A repeat only says a value again, unless the gold has a place for it, as `(1, 2, 2)` has.
        if joined := _as_collection(listed if len(listed) == gold.latex.count(",") + 1 else guesses, like=golds):
            return self._compare_latex(gold.latex, joined)
        if joined := _as_collection(golds, like=guesses):
            return self._compare_latex(joined, guesses[0].latex)
        if len(golds) == len(listed) and _are_unknowns(golds) and not any(guess.left for guess in listed):
            return Verdict.of(all(verdict is Verdict.RIGHT for verdict in map(self._compare, golds, listed)))
        if len(golds) > 1:
            unmatched = set(golds)
            given: Counter[str] = Counter()
            for guess, count in Counter(listed).items():
                matched = [gold for gold in golds if self._compare(gold, guess) is Verdict.RIGHT]
                if not matched:
                    return self._compare(gold, guess)
                unmatched -= set(matched)
                given.update(dict.fromkeys((gold.latex for gold in matched), count))
            return Verdict.of(not unmatched and _has_repeats_of(golds, given))
        # In `1/3 or 0.33`, the second only says the first again.
        distinct = [guess for guess in guesses if not _is_estimate(guess, gold)] or guesses
        verdicts = (self._compare(gold, guess) for guess in distinct)
        return next((verdict for verdict in verdicts if verdict is not Verdict.RIGHT), Verdict.RIGHT)

    def _compare(self, gold: Value, guess: Value) -> Verdict:
        if units_conflict(gold.unit, guess.unit) or _is_other_time(gold, guess) or re.search(r"\bnot\b", guess.left):
            return Verdict.WRONG
        # `f(x) = 2x` may be answered with `y = 2x`, but `x = 5` not with `y = 5`.
        is_renamed = gold.left and guess.left and not _is_same_name(gold.left, guess.left)
        if gold.is_equation or (is_renamed and not ("(" in gold.left and NAME.fullmatch(guess.left))):
            return self._compare_latex(gold.whole, guess.whole)
        if gold.number and guess.number:
            return Verdict.of(any(same_number(*pair) for pair in _readings(gold, gold.number, guess, guess.number)))
        if spelling(gold.latex) == spelling(guess.latex):
            return Verdict.RIGHT
        if _has_lost_order(gold.latex, guess.latex):
            return Verdict.WRONG
        # Whatever else equals a plain number is arithmetic that remains to be done, so math-verify need not be asked.
        if gold.number:
            content = re.sub(r"\\[a-z]++ ?\{ ?\}", "", guess.latex)
            return Verdict.WRONG if any(map(str.isalnum, content)) else Verdict.UNPARSED
        return self._compare_latex(gold.latex, guess.latex)

    def _ask_math_verify(self, gold: str, guess: str) -> Verdict:
        try:
            equal = _LATEX.equal(gold, guess, self._timeout)
        except TimeoutError:
            return Verdict.TIMED_OUT
        return Verdict.UNPARSED if equal is None else Verdict.of(equal)


def _repeats_gold(answer: str, gold: Gold) -> bool:
    """Case aside, unless it makes another unit: `5 KG` is `5 kg`, but `5 MW` is not `5 mW`."""
    if spelling(answer) not in gold.expected.spellings:
        return False
    guesses = read_values(answer, gold.values[0]) if any(value.unit for value in gold.values) else []
    return not any(units_conflict(value.unit, guess.unit) for value, guess in zip(gold.values, guesses))


def _as_collection(values: Sequence[Value], like: Sequence[Value]) -> str | None:
    """The list `1, 2` as `(1, 2)` or `\\{1, 2\\}`, where the other side is a single tuple or set."""
    if len(values) < 2 or len(like) > 1 or any("," in value.latex for value in values):
        return None
    listed = ", ".join(value.latex for value in values)
    if re.search(r"\\\{|\\cup", like[0].latex):
        return rf"\{{{listed}\}}"
    return f"({listed})" if re.fullmatch(r"\(.*,.*\)", like[0].latex) else None


def _are_unknowns(golds: Sequence[Value]) -> bool:
    """As in `a = 2, b = 3`, whose values come in that order if they are not named. Roots have none."""
    names = {spelling(gold.left).partition("_")[0] for gold in golds if NAME.fullmatch(gold.left)}
    return len(names) == len(golds) > 1


def _has_lost_order(gold: str, guess: str) -> bool:
    """math-verify takes the ordering `BCAD` for a product, and the set `\\{1, 2\\}` for the pair `(1, 2)`."""
    is_set = re.fullmatch(r"\\\{[^(\[<>]*+", guess) and not re.search(r"\\[lg]e|\\in\b", guess)
    return bool(re.fullmatch(rf"(?:{TEXT_COMMAND} ?\{{)?[A-Z]{{3,}}+\}}?", gold) or (is_set and gold.startswith("(")))


def _has_repeats_of(golds: Sequence[Value], given: Counter[str]) -> bool:
    """`1, 2, 2` is not `1, 1, 2`. Shares are compared, since either side may say its whole list twice."""
    wanted = Counter(gold.latex for gold in golds)
    return len(wanted) == len(golds) or len({given[latex] / count for latex, count in wanted.items()}) == 1


def _is_same_name(first: str, second: str) -> bool:
    """Roots may be numbered or not: `x_1` is `x`, but not `x_2`."""
    short, long = sorted(map(spelling, (first, second)), key=len)
    return short in (long, re.sub(r"_\d\Z", "", long))


def _readings(gold: Value, wanted: Number, guess: Value, given: Number) -> list[tuple[Number, Number]]:
    """`35%` is both 0.35 and, to a question that asks how many percent, 35."""
    if gold.percent == guess.percent:
        return [(wanted, given)]
    return [(wanted, given), (wanted.hundredth(), given) if gold.percent else (wanted, given.hundredth())]


def _is_other_time(gold: Value, guess: Value) -> bool:
    """As ratios, 4:30 and 2:15 would be equal."""
    return gold.latex != guess.latex and all(re.fullmatch(r"[12]?\d:[0-5]\d", item.latex) for item in (gold, guess))


def _is_estimate(guess: Value, gold: Value) -> bool:
    if not (gold.number and guess.number) or gold.number.decimal is not None:
        return False
    decimal = (guess.number.hundredth() if guess.percent else guess.number).decimal
    return decimal is not None and rounds_to(gold.number.value, decimal, min_digits=2)


def _copies_question(gold: Gold, guesses: Sequence[Value], prompt: str) -> bool:
    """Whether the answer is a formula of the prompt's, such as the `\\sqrt{8}` in `Simplify \\sqrt{8}`."""
    written = [guess.latex if NAME.fullmatch(guess.left) else guess.whole for guess in guesses]
    rewritten = {_parts(latex) for latex in written if len(_parts(latex)) > 1}
    rewritten -= {_parts(latex) for value in gold.values for latex in (value.latex, value.whole)}
    if not rewritten or not prompt:
        return False
    asked = (latex for formula in formulas(tidy(prompt)) for latex in (formula.value, *formula.value.split("=")))
    return any(_parts(latex) in rewritten for latex in asked)


def _parts(latex: str) -> tuple[str, ...]:
    """A formula's numerals, letters and functions, which stay the same when it is only put in another order."""
    parts = re.findall(r"\d[\d.]*+(?:e[-+]?\d++)?|\\?sqrt|\\[A-Za-z]++|[A-Za-z]", with_e_notation(latex))
    return tuple(sorted(part.lstrip("\\") for part in parts if part not in (r"\frac", r"\cdot", r"\times", r"\div")))
