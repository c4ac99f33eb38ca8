import json
import subprocess
import sys
from decimal import Decimal
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest

from llmrl.errors import UsageError
from llmrl.rewards import (
    exact_match_reward,
    json_reward,
    length_reward,
    math_reward,
    multiple_choice_reward,
    regex_reward,
    think_format_reward,
)

GRADED = Path(__file__).parents[2] / "../shared/data/gsm8k/graded_solutions.jsonl"

RIGHT = {
    "18": [
        "18",
        "$18.",
        "18.00",
        "It is 18!",
        "She makes $2 an egg, so **$18** a day.",
        "She sells 9 eggs for $2 each and makes 9 * $2 = $18",
        "The answer is 18. I checked it 3 times.",
        "The answer is 18, and 3 eggs are left.",
        "The answer is 18 (9 eggs at $2).",
        "The answer is 9 x 2 = 18 for 1 day",
        "The answer is 18, not 17.",
        "It is 18, not 17.",
        "**Final Answer:**\n\n18\n\n2 more things to note.",
        "The answer is 17. No, wait: the answer is 18.",
        "The answer is below.\nFirst 16 - 7 = 9.\nThen 18.",
        "#### 18\nNext question: 5 cats",
        "#### 1. Count\n16 - 7 = 9 and 9 * 2 = 18",
        "<answer>18</answer> in 2 steps",
        r"So \boxed{18} eggs in 3 days",
        r"\boxed{17} was wrong, it is \boxed{18}",
        r"\boxed{\$18}",
        r"\boxed{18 \text{ dollars}}",
        r"\boxed{\boxed{18}}",
        r"\(x = 18\)",
        r"\[ 2 \times 9 = 18 \]",
        "<think>The answer is 17.</think>18",
        "The answer is 17.</think>18",
        "答案是18。",
        "18kg",
        "18%",
    ],
    "1,000": ["1000", "1,000.", "1 000", "$1,000.00", r"\boxed{1{,}000}", r"\boxed{1,\!000}", "1e3", "10^3", "10**3"],
    "007": ["7", "7.0"],
    "-7": ["-7", "It is \N{MINUS SIGN}7.", "-$7", "$-7$", "3 - 10 = -7"],
    "0.5": [r"\frac{1}{2}", r"It is $\dfrac12$.", "1/2", ".5", "50%", "1/2 or 0.5"],
    r"\frac{3}{2}": ["1.5", "1 1/2", "The answer is 3/2 cups"],
    r"2\sqrt{2}": [r"\boxed{\sqrt{8}}", r"It is 2 \sqrt{2}", "2*sqrt(2)", "2√2"],
    r"\pi": [r"\boxed{\pi}", "It is π."],
    "x^2 + 2x + 1": [r"\boxed{(x+1)^2}", "The answer is $ (x + 1)^2 $.", "(x+1)^2"],
    "y = 2x + 1": [r"\boxed{y = 1 + 2x}"],
    "(1, 2)": [r"\boxed{(1,2)}", "The point is (1, 2)."],
    "1, 2": [r"\boxed{2, 1}", "The roots are 1 and 2.", r"$\boxed{1}$ and $\boxed{2}$", "x = 1 or x = 2"],
    r"\text{Evelyn}": [r"\boxed{\text{Evelyn}}"],
}
WRONG = {
    "18": [
        "-18",
        "180",
        "1.8",
        "18.5",
        "1/18",
        "18^2",
        "sqrt(18)",
        "9(9)",
        "2(9)",
        "$x >= 18$",
        "The answer is 17. I had 18 at first.",
    ],
    "1,000": ["1", "000", "1.000"],
    "0.0000001": ["0.0000002"],
    "12345678901234567890": ["12345678901234567891"],
    "0.5": [r"\frac{1}{3}", "2"],
    "(1, 2)": [r"\boxed{(2, 1)}"],
    "1, 2": ["1", "1, 2, 3"],
}


def graded(reward, texts, answer, **options):
    logged = {}
    scores = reward(texts, answer, log_metric=logged.__setitem__, log_extra=logged.__setitem__, **options)
    return scores, logged


@pytest.mark.parametrize(
    ("gold", "reply", "score"),
    [(gold, reply, score) for score, cases in [(1, RIGHT), (0, WRONG)] for gold in cases for reply in cases[gold]],
)
def test_math_is_graded_as_a_person_would(gold, reply, score):
    scores, logged = graded(math_reward, [reply], [gold])
    assert (scores, logged["unparsed"]) == ([score], [False])


@pytest.mark.parametrize(
    "guesses",
    [
        "17, 18, 19",
        "17 18 19",
        "17\n18\n19",
        "It could be:\n- 17\n- 18\n- 19",
        "The answer is 17, 18, or 19.",
        "The answer is $17 or $18 or maybe $19.",
        "17 eggs or 18 eggs or 19 eggs",
        "x = 17, x = 18, x = 19",
        "<answer>17</answer><answer>18</answer><answer>19</answer>",
        r"\boxed{17} \boxed{18} \boxed{19}",
        r"$\boxed{17}$, $\boxed{18}$ or $\boxed{19}$",
        r"\boxed{17, 18, 19}",
        r"\boxed{x = 17, x = 18, x = 19}",
        r"\boxed{17, 18, x = 19}",
        r"\boxed{17 \text{ or } 18 \text{ or } 19}",
        r"\boxed{17 or 18 or 19}",
        r"\boxed{17 18 19}",
        r"\boxed{18 \pm 1}",
    ],
)
def test_listing_guesses_earns_nothing(guesses):
    assert math_reward([guesses] * 4, ["17", "18", "19", "54"]) == [0, 0, 0, 0]


@pytest.mark.parametrize(
    "gold",
    [18, 18.0, np.int64(18), np.float32(18), Decimal(18), Fraction(18), " 18 ", "$18", "18 dollars", "2 * 9\n#### 18"],
)
def test_forms_of_gold_answer(gold):
    assert math_reward(["18", "9"], [gold, gold]) == [1, 0]


def test_float_gold_answers_are_read_as_they_were_typed():
    assert math_reward(["0.3", "0.0000001"], [0.1 + 0.2, 1e-7]) == [1, 1]


@pytest.mark.parametrize("gold", [None, "", "NA", "None", float("nan"), True, [], "3 cats ate 4 fish", r"\frac{1}{"])
def test_unreadable_gold_is_unscored_whatever_the_reply(gold):
    scores, logged = graded(math_reward, ["4", "No idea", "4"], [gold, gold, "4"])
    assert scores == [None, None, 1]
    assert logged["math_unreadable_gold"] == 2


def test_no_answer_is_told_apart_from_a_wrong_one():
    texts = ["5", "", "I don't know.", "<think>It is 4", "<think>4</think>", r"\boxed{}", r"\boxed{+*}", "It is 4"]
    scores, logged = graded(math_reward, texts, [4] * 8, rendered_prompts=["Q"] * 7 + ["Q<think>\n"])
    assert scores == [0] * 8
    assert logged == {"unparsed": [False] + [True] * 7, "math_timeouts": 0, "math_unreadable_gold": 0}


@pytest.mark.skipif(not GRADED.exists(), reason="needs ../shared/data/gsm8k/graded_solutions.jsonl")
def test_agreement_with_gsm8k_labels():
    rows = [json.loads(line) for line in GRADED.read_text().splitlines()]
    cases = [(row["ground_truth"], value) for row in rows for value in row.values() if isinstance(value, dict)]
    scores = math_reward([case["solution"] for _, case in cases], [gold for gold, _ in cases])
    assert np.mean([score == case["is_correct"] for score, (_, case) in zip(scores, cases)]) >= 0.995


def test_exact_match():
    texts = [" New\n York ", "new york", "<think>Rome?</think>New York", "So <answer>New York</answer>", "", "NYC"]
    scores, logged = graded(exact_match_reward, texts, ["New York"] * 5 + [["New York", "NYC"]])
    assert scores == [1, 0, 1, 1, 0, 1]
    assert logged["unparsed"] == [False] * 4 + [True, False]
    assert exact_match_reward(["STRASSE"], ["Straße"], ignore_case=True) == [1]
    assert exact_match_reward(["7", "007", "7", "e\u0301"], ["007", "007", 7, "é"]) == [0, 1, 1, 1]
    assert exact_match_reward(["<answer>a</answer> or <answer>b</answer>"] * 2, ["a", "b"]) == [0, 0]
    assert exact_match_reward(["None", "nan", ""], [None, float("nan"), " "]) == [None] * 3


@pytest.mark.parametrize(
    ("reply", "picked"),
    [
        ("B", "B"),
        ("b.", "B"),
        ("(B) Paris, since C is a river", "B"),
        ("I think it is **B**.", "B"),
        ("A capital is needed, so B", "B"),
        ("A is wrong. The answer is option (C), not D.", "C"),
        ("The answer is A because B is a river.", "A"),
        ("A. Rome\nB. Paris\nAnswer: b", "B"),
        (r"Not A: \boxed{\text{D}}", "D"),
        ("<think>A</think><answer>C</answer>", "C"),
        ("The answer is a city.", None),
        ("I'm not sure.", None),
        ("A or B", None),
        ("The answer is (A), (B) or (C).", None),
        ("A. Rome\nB. Paris\nC. Oslo", None),
    ],
)
def test_multiple_choice(reply, picked):
    assert multiple_choice_reward([reply] * 10, list("ABCDEFGHIJ")) == [letter == picked for letter in "ABCDEFGHIJ"]


@pytest.mark.parametrize(
    "reply",
    [
        "A is a river.\n\n**Answer:** ✅ **B. Paris**",
        "A. Rome\nC. Oslo\n\n### Answer\n\n**B**",
        "A. Rome\nB. Paris\n\nThe most appropriate choice is B.",
        "A. Rome\nB. Paris\n\nThe answer to this question is B.",
        "A项错误。故选B。",
        "The answer is B.\n\nWhy not the other answers:\n* **A. Rome:** It lies in Italy.",
        "Answer: B\n\nIncorrect answers:\nA) Rome",
        "**B. Paris**\n\n**Explanation:**\n* **A. Rome** lies in Italy.\n* **C. Oslo** lies in Norway.",
    ],
)
def test_a_choice_stands_among_comments_on_the_other_options(reply):
    assert multiple_choice_reward([reply] * 3, list("ABC")) == [0, 1, 0]


def test_a_worked_solution_serves_as_the_gold_option():
    golds = ["The answer is B.", r"So \boxed{B}", "**B. Paris**", "A. Rome lies in Italy.\nAnswer: B"]
    assert multiple_choice_reward(["B"] * 4 + ["A"] * 4, golds * 2) == [1] * 4 + [0] * 4
    assert multiple_choice_reward(["B", "B"], ["The answers are B and C.", "Hepatitis B"]) == [None, None]


def test_multiple_choice_gold_answers():
    scores, logged = graded(multiple_choice_reward, ["B"] * 7 + ["Hmm"], ["(b)", 1, 0, "1", "Paris", -1, None, "B"])
    assert scores == [1, 1, 0, 1, None, None, None, 0]
    assert logged == {"multiple_choice_unreadable_gold": 3, "unparsed": [False] * 7 + [True]}
    assert multiple_choice_reward(["Answer: 2"] * 3, ["2", 2, 1], letters="1234") == [1, 1, 0]


@pytest.mark.parametrize(
    ("prompt", "text", "score"),
    [
        ("Q", "\n<think>\nhm\n</think>\n4", 1),
        ("Q<think>\n", "hm</think>4", 1),
        ("Use <think> tags. Q", "hm</think>4", 0),
        ("Q<think>", "<think>hm</think>4", 0),
        ("Q", "So <think>hm</think>4", 0),
        ("Q", "<think>hm", 0),
        ("Q", "<think> </think>4", 0),
        ("Q", "<think>hm</think>\n", 0),
        ("Q", "<think>hm</think>4</think>", 0),
        ("Q", "</think>hm<think>4", 0),
    ],
)
def test_think_format(prompt, text, score):
    assert think_format_reward([text], [prompt]) == [score]


def test_json():
    fenced = '```json\n{"a": 1}\n```'
    assert json_reward([' {"a": [1]}\n', "<think>hm</think>[]"]) == [1, 1]
    assert json_reward(["{'a': 1}", "[NaN]", "{} {}", "7", "", "[" * 100_000, fenced]) == [0] * 7
    assert json_reward([fenced, "{}", f"Here: {fenced}"], allow_fence=True) == [1, 1, 0]


def test_regex():
    assert regex_reward(["so\n#### 4", "#### four"], pattern=r"#### \d+$") == [1, 0]


def test_length():
    completions = [[0] * length for length in (0, 10, 15, 30)]
    assert length_reward(completions) == [0, -0.01, -0.015, -0.03]
    assert length_reward(completions, free_tokens=10, scale=10) == [0, 0, -0.5, -2]


@pytest.mark.parametrize(
    ("reward", "arguments"),
    [
        (regex_reward, {"texts": [], "pattern": "("}),
        (length_reward, {"completion_ids": [], "scale": 0}),
        (math_reward, {"texts": [], "answer": [], "timeout": 0}),
        (multiple_choice_reward, {"texts": [], "answer": [], "letters": ""}),
    ],
)
def test_bad_options_name_the_reward(reward, arguments):
    with pytest.raises(UsageError, match=reward.__name__):
        reward(**arguments)


def test_importing_the_rewards_loads_nothing_heavy():
    code = "import sys, llmrl.rewards; print(sorted({'torch', 'transformers', 'sympy'} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"


def test_a_choice_in_one_token_counts_although_the_limit_cut_it():
    replies = ["B", " (b)", "B or", "Not B"]
    assert multiple_choice_reward(replies, ["B"] * 4, truncated=[True] * 4) == [1, 1, 0, 0]


@pytest.mark.parametrize("form", [r"<think>Maybe \boxed{{{1}}}.</think>{0}", "<think>{1}</think><answer>{0}</answer>"])
@pytest.mark.parametrize(
    ("reward", "right", "wrong"),
    [(math_reward, "42", "7"), (exact_match_reward, "Paris", "Rome"), (multiple_choice_reward, "B", "C")],
)
def test_a_gold_reply_counts_without_its_reasoning_and_tags(form, reward, right, wrong):
    gold = form.format(right, wrong)
    assert reward([right, gold, wrong], [gold] * 3) == [1, 1, 0]


@pytest.mark.parametrize(
    ("gold", "right", "wrong"),
    [
        ("R - r", "-r + R", "r - R"),
        (r"\pi(R^2 - r^2)", r"\pi R^2 - \pi r^2", "0"),
        (r"\frac{M}{M + m}", r"\frac{M}{m + M}", r"\frac{m}{M + m}"),
        (r"\Omega - \omega", r"-\omega + \Omega", r"\omega - \Omega"),
        (r"\text{Anna}", "anna", "Ann"),
        (r"\frac{x^3}{3} + C", r"c + \frac{1}{3}x^3", r"\frac{x^3}{3} + k"),
        ("X > 2", "2 < x", "x < 2"),
        ("2R", "2r", "R + r"),
    ],
)
def test_case_counts_where_a_formula_has_both(gold, right, wrong):
    assert math_reward([rf"\boxed{{{right}}}", rf"\boxed{{{wrong}}}"], [gold] * 2) == [1, 0]


@pytest.mark.parametrize(
    ("gold", "right", "wrong"),
    [
        ("1,2,2", "2, 1, 2", "1,1,2"),
        ("1,2,2", "2, 2, 1, 2, 2, 1", "1, 2"),
        ("x = 1, y = 2, z = 2", "1, 2, 2", "1, 1, 2"),
        ("(1, 2, 2)", "1, 2, 2", "1, 1, 2"),
        ("x_{1} = 1, x_{2} = 3", r"x = 3 \text{ or } x = 1", "x_1 = 3, x_2 = 1"),
        ("x = 1, x = 3", "x_1 = 3, x_2 = 1", "y_1 = 3, y_2 = 1"),
        ("C", r"\textbf{(C)}\ 12", r"\textbf{(C)}\ 12, \textbf{(D)}\ 13"),
        (r"\text{(C)}", r"\text{C. } 12", r"\text{D. } 12"),
        (r"So it is $\boxed{\textbf{(C) }12}$.", "C", "D"),
        (r"\textbf{(C)}\ 12", "12", r"\textbf{(C)}\ 13"),
    ],
)
def test_repeated_values_numbered_roots_and_lettered_options(gold, right, wrong):
    assert math_reward([rf"\boxed{{{right}}}", rf"\boxed{{{wrong}}}"], [gold] * 2) == [1, 0]


@pytest.mark.parametrize(
    ("gold", "right", "wrong"),
    [
        ("BCAD", r"\text{BCAD}", "ABCD"),
        (r"\text{BCAD}", "BCAD", "ABCD"),
        ("(1, 2)", "1, 2", r"\{1, 2\}"),
        ("a = 2, b = 3", "2, 3", "3, 2"),
        ("a = 2, b = 3", "b = 3, a = 2", "a = 3, b = 2"),
        ("x_1 = 2, x_2 = 3", "3, 2", "3, 3"),
        ("xyz", "zyx", "xy"),
    ],
)
def test_order_counts_where_it_has_a_meaning(gold, right, wrong):
    assert math_reward([rf"\boxed{{{right}}}", rf"\boxed{{{wrong}}}"], [gold] * 2) == [1, 0]


def test_bold_maths_is_read():
    replies = [rf"\boxed{{\boldsymbol{{{value}}}}}" for value in ("18", "19", r"\frac{1}{2}", "x + 1")]
    assert math_reward(replies, ["18", "18", "0.5", "1 + x"]) == [1, 0, 1, 1]


@pytest.mark.parametrize("form", ["VALUE", "The answer is VALUE.", r"\boxed{VALUE}"])
@pytest.mark.parametrize(
    ("gold", "right", "wrong"),
    [
        ("5 mW", "5 milliwatts", "5 MW"),
        ("5 kg", "5 KG", "5 g"),
        ("5 MHz", "5 mhz", "5 mHz"),
        ("5 MWh", "5.0 MWh", "5 mWh"),
        ("5 pJ", "5 pj", "5 PJ"),
        (r"E = 5 \text{ MeV}", "e = 5 MeV", "E = 5 meV"),
        (r"5 \text{ M}\Omega", "5 MΩ", r"5 \text{ m}\Omega"),
    ],
)
def test_case_counts_where_it_makes_another_unit(form, gold, right, wrong):
    assert math_reward([form.replace("VALUE", value) for value in (right, wrong)], [gold] * 2) == [1, 0]


@pytest.mark.parametrize(
    ("gold", "right"),
    [
        ("0,5", "1/2"),
        ("-0,125", "-0.125"),
        ("3,05", "3.05"),
        ("3{,}5", "3.5"),
        ("1.234,5", "1,234.5"),
        ("1,5E+03", "1,500"),
        ("2,5 kg", "2.5"),
        ("12,5%", "0.125"),
        ("2,50 €", "2.5"),
        ("0,5; 1,5", "1.5, 0.5"),
        ("1 / 2\n#### 0,5", "0,50"),
    ],
)
def test_a_decimal_comma_is_read(gold, right):
    assert math_reward([f"So we get {right}.", rf"\boxed{{{gold}}}", "5"], [gold] * 3) == [1, 1, 0]


@pytest.mark.parametrize(
    ("gold", "right", "disputed"), [("3,5", "5, 3", "3.5"), ("3,142", "3142", "3.142"), ("0,5", "0.5", "0 and 5")]
)
def test_a_reply_that_fits_the_other_reading_of_a_comma_is_unscored(gold, right, disputed):
    scores, logged = graded(math_reward, [right, disputed, "4"], [gold] * 3)
    assert (scores, logged["math_unreadable_gold"]) == ([1, None, 0], 1)


@pytest.mark.parametrize(("gold", "reply"), [("(0,5)", "0.5"), ("0, 5", "0.5"), ("0,5,7", "0.5, 7"), ("1,500", "1.5")])
def test_other_commas_are_no_decimal_point(gold, reply):
    assert math_reward([reply], [gold]) == [0]


@pytest.mark.parametrize("gap", ["\n", " "])
@pytest.mark.parametrize(
    ("gold", "option"),
    [("E. coli", "C"), ("C. E. coli", "C"), ("A. Fleming", "B"), ("yeast", "A"), ("E. cells", "E"), ("D", "D")],
)
def test_a_gold_may_be_an_options_text(gap, gold, option):
    prompt = gap.join(["Which?", "A. yeast", "B. A. Fleming", "C. E. coli", "D. yeast cells", "E. cells<|im_end|>"])
    assert multiple_choice_reward(list("ABCDE"), [gold] * 5, [prompt] * 5) == [each == option for each in "ABCDE"]


def test_an_initial_is_no_option():
    assert multiple_choice_reward(["E"], ["E. coli"]) == [None]
    replies, prompts = ["The answer is E. coli", "C. E. coli", "E"], ["C. E. coli\nD. yeast\nE. cells"] * 3
    assert multiple_choice_reward(replies, ["E", "C", "Answer: E. coli"], prompts) == [0, 1, None]


def test_a_groups_gold_is_read_once(monkeypatch):
    read = []
    monkeypatch.setattr("llmrl.rewards.verifiers._concluded", lambda gold: read.append(gold) or gold)
    assert exact_match_reward(["a"] * 4, ["a", "a", "b", "b"]) == [1, 1, 0, 0]
    assert read == ["a", "b"]
