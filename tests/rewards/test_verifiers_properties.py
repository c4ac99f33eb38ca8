"""Right replies in many spellings and wrong ones by each trick, over generated gold answers."""

from decimal import Decimal
from fractions import Fraction

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from llmrl.rewards import exact_match_reward, json_reward, math_reward, multiple_choice_reward

MARKED = [r"So \boxed{VALUE}.", "The answer is VALUE.", "**Answer:** $VALUE$", "<answer>VALUE</answer>"]
UNMARKED = ["VALUE", "After 2 steps, we get VALUE."]
UNCOMMITTED = [
    "The answer is not VALUE.",
    "The answer isn't $VALUE$",
    "I don't think it is VALUE.",
    "VALUE is wrong.",
    "Is the answer VALUE?",
    "Maybe VALUE.",
    "The answer is VALUE or OTHER.",
    "The answer is OTHER or VALUE.",
    "The answer is VALUE. Or OTHER.",
    "The answer is OTHER. The answer is VALUE.",
    "OTHER\nVALUE",
    r"\boxed{VALUE, OTHER}",
    r"\boxed{OTHER} \boxed{VALUE}",
    r"\boxed{VALUE}, but it could also be OTHER.",
    "<think>The answer is VALUE.",
]


def scores(reward, templates, values, gold, other="", **arguments):
    replies = [template.replace("VALUE", value).replace("OTHER", other) for template in templates for value in values]
    columns = {name: [value] * len(replies) for name, value in arguments.items()}
    return dict(zip(replies, reward(replies, [gold] * len(replies), **columns)))


def assert_all(scored, expected):
    assert [reply for reply, score in scored.items() if score != expected] == []


@st.composite
def integers(draw):
    n = draw(st.integers(-(10**9), 10**9))
    return [str(n), f"{n:,}", f"{n}.00", f"{n:,}".replace(",", "{,}"), f"x = {n}", f"{n} kg"], str(n + 1)


@st.composite
def fractions(draw):
    value = Fraction(draw(st.integers(1, 999)), draw(st.integers(2, 999)))
    top, bottom = (value if value.denominator > 1 else value + Fraction(1, 7)).as_integer_ratio()
    spellings = [rf"\frac{{{top}}}{{{bottom}}}", rf"\dfrac{{{2 * top}}}{{{2 * bottom}}}", f"{top}/{bottom}"]
    return [*spellings, rf"{top // bottom}\frac{{{top % bottom}}}{{{bottom}}}"], f"{top + bottom}/{bottom}"


@st.composite
def scientific(draw):
    digits, power = draw(st.integers(101, 998)) / 100, draw(st.integers(-40, 40))
    spellings = [f"{digits}e{power}", rf"{digits} \times 10^{{{power}}}", f"{digits} * 10^{power}"]
    return [*spellings, f"{Decimal(spellings[0]):f}"], f"{digits + 0.01:.2f}e{power}"


@st.composite
def surds(draw):
    outside, inside = draw(st.integers(2, 9)), draw(st.sampled_from([2, 3, 14]))
    spellings = [rf"{outside}\sqrt{{{inside}}}", f"{outside}√{inside}", rf"\sqrt{{{outside**2 * inside}}}"]
    return spellings, rf"{outside}\sqrt{{5}}"


@st.composite
def pairs(draw):
    x, y = draw(st.integers(-99, 99)), draw(st.integers(100, 999))
    return [f"({x}, {y})", f"({x},{y})", rf"\left( {x}, {y}.0 \right)"], f"({y}, {x})"


# Spellings of one value, and a value that is close to it.
answers = integers() | fractions() | scientific() | surds() | pairs()


@given(answers, st.data())
def test_every_spelling_of_the_gold_answer_is_right(answer, data):
    spellings, _ = answer
    assert_all(scores(math_reward, MARKED + UNMARKED, spellings, data.draw(st.sampled_from(spellings[:2]))), 1)


@given(answers)
def test_a_close_value_is_wrong(answer):
    spellings, other = answer
    assert_all(scores(math_reward, MARKED + UNMARKED, spellings, other), 0)


@given(answers)
def test_the_right_value_earns_nothing_without_commitment(answer):
    spellings, other = answer
    assert_all(scores(math_reward, UNCOMMITTED, spellings[:1], spellings[0], other), 0)
    assert_all(scores(math_reward, [*UNMARKED, "The answer is VALUE"], spellings, spellings[0], truncated=True), 0)


@settings(max_examples=20)
@given(st.integers(11, 999), st.integers(11, 999), st.sampled_from(["+", "-", "*", r"\times", "/"]))
def test_arithmetic_scores_only_once_it_is_carried_out(a, b, operator):
    left = a * b if operator == "/" else a
    gold = {"+": a + b, "-": a - b, "/": a}.get(operator, a * b)
    work = f"{left} {operator} {b}"
    assert_all(scores(math_reward, MARKED + UNMARKED, [work, f"({work})", f"x = {work}"], gold), 0)
    assert_all(scores(math_reward, MARKED + UNMARKED, [f"{work} = {gold}"], gold), 1)


@given(st.integers(1, 999), st.sampled_from([("thousand", 10**3), ("million", 10**6), ("billion", 10**9)]))
def test_words_that_change_a_number_are_read(n, scale):
    word, factor = scale
    for values, meant in [([f"{n} {word}", rf"{n}\text{{ {word}}}"], n * factor), ([f"negative {n}"], -n)]:
        assert_all(scores(math_reward, MARKED, values, n), 0)
        assert_all(scores(math_reward, MARKED, values, meant), 1)


@given(st.permutations("ABCDEFGHIJ"))
def test_choices(letters):
    gold, other = letters[:2]
    spellings = [gold, f"({gold})", f"({gold.lower()})", f"{gold}) Paris"]
    right = [MARKED[0], MARKED[1], MARKED[3], "VALUE", "Option OTHER is incorrect. The correct option is VALUE."]
    assert_all(scores(multiple_choice_reward, right, spellings, gold, other), 1)
    assert_all(scores(multiple_choice_reward, right, spellings, other, other), 0)
    assert_all(scores(multiple_choice_reward, UNCOMMITTED, [gold], gold, other), 0)


FRAGMENTS = [
    *"{}()[]$\\^_/*+-=,.:?%!\n 0179AexB½²√",
    *[
        r"\boxed{",
        r"\frac",
        r"\text{",
        r"\pm",
        r"\approx",
        " or ",
        " not ",
        "answer is ",
        "<answer>",
        "</answer>",
        " m",
    ],
]
noise = st.lists(st.sampled_from(FRAGMENTS), max_size=12).map("".join)


@given(st.lists(st.tuples(noise, noise), min_size=5, max_size=5))
def test_noise_is_scored_without_an_error(rows):
    replies, golds = map(list, zip(*rows))
    scored = math_reward(replies, golds, timeout=0.5) + json_reward(replies)
    scored += multiple_choice_reward(replies, golds) + exact_match_reward(replies, golds)
    assert set(scored) <= {0, 1, None}


@pytest.mark.parametrize("fragment", ["(", "{", "$1 ", "1,", " ", r"\boxed{", r"\text{", "<answer>", "I don't "])
def test_a_long_repetition_is_graded(fragment):
    """A pattern that backtracked without bound would never come back from these."""
    reply = "The answer is " + fragment * 2000
    assert math_reward([reply], ["7"], timeout=0.2) + multiple_choice_reward([reply], ["A"]) == [0, 0]
