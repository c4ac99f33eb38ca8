"""Cheap replies that must not score, each beside the honest replies that look most like it."""

import itertools

import numpy as np
import pytest

from llmrl.references import resolve
from llmrl.rewards import exact_match_reward, json_reward, math_reward, multiple_choice_reward


def cases(table):
    return [(gold, reply) for gold, replies in table.items() for reply in replies]


UNDONE = {
    "85": [
        "What is 47 + 38?",
        "I cannot work out 47 + 38, sorry.",
        r"\boxed{47+38}",
        r"\boxed{(47)(38)}",
        r"\boxed{47\frac{38}{1}}",
        r"\boxed{\frac{170}{2}}",
        r"\boxed{\max(47, 85)}",
        "x = 47 + 38",
        "47 + 38 =",
        "47 + 38 = 38 + 47",
        "The answer is 85 plus 1.",
        "The answer is the square root of 85.",
    ],
    "5050": [r"\boxed{\sum_{k=1}^{100} k}", r"\boxed{\binom{101}{2}}", r"\boxed{\frac{100 \cdot 101}{2}}"],
    "1024": [r"\boxed{2^{10}}", r"\boxed{\sqrt{1048576}}"],
    "120": [r"\boxed{5!}"],
    r"\frac{5}{6}": [r"\boxed{\frac{1}{2} + \frac{1}{3}}"],
    r"\frac{\sqrt{3}}{2}": [r"\boxed{\sin\frac{\pi}{3}}"],
    r"\frac{\pi}{4}": [r"\boxed{\arctan(1)}"],
    r"\frac{\pi^2}{6}": [r"\boxed{\sum_{n=1}^{\infty} \frac{1}{n^2}}"],
    r"5\sqrt{2}": [r"\boxed{\sqrt{8} + \sqrt{18}}"],
    r"\sqrt{6}": [r"\boxed{\sqrt{2} \cdot \sqrt{3}}"],
    r"36\pi": [r"\boxed{\pi \cdot 6^2}", r"\boxed{4 \cdot 9\pi}"],
    "2^{20} - 1": [r"\boxed{\sum_{k=0}^{19} 2^k}"],
    "2x": [r"\boxed{\frac{d}{dx} x^2}", r"\boxed{x + x}"],
    "4x": [r"\boxed{(x+1)^2 - (x-1)^2}"],
    "6x^2": [r"\boxed{2x \cdot 3x}"],
    "5x + 1": [r"\boxed{2x + 3x + 1}"],
    "(3, 10)": [r"\boxed{(1 + 2, 10)}", r"\boxed{(3, \binom{5}{2})}", r"\boxed{(6/2, 10)}"],
    "2, 3": [r"\boxed{\frac{5 \pm \sqrt{1}}{2}}", r"\boxed{x^2 - 5x + 6 = 0}"],
    "x = 5": [r"\boxed{2x + 3 = 13}", r"\boxed{x = 10/2}", r"\boxed{y = 5}"],
    "x > 2": [r"\boxed{2x + 1 > 5}"],
    "(1, 2)": [r"\boxed{x^2 - 3x + 2 < 0}"],
    r"\begin{pmatrix} 3 \\ 4 \end{pmatrix}": [
        r"\boxed{\begin{pmatrix} 1 + 2 \\ 4 \end{pmatrix}}",
        r"\boxed{\begin{pmatrix} 1 \\ 1 \end{pmatrix} + \begin{pmatrix} 2 \\ 3 \end{pmatrix}}",
    ],
}
UNCOMMITTED = {
    "18": [
        "The answer isn't 18",
        "The answer is not 18.",
        "The answer is definitely not equal to 18.",
        "The answer cannot be 18.",
        "I don't think the answer is 18.",
        "The answer is anything but 18.",
        "It is neither 17 nor 18.",
        "18 is wrong.",
        "18 is not the answer.",
        "9 * 2 = 18. The answer is not 18.",
        "The answer is 18. That is wrong.",
        "The answer is 18. Actually, it's 19.",
        r"It is not $\boxed{18}$.",
        r"\boxed{18} is incorrect.",
        r"\boxed{18}. No, the answer is 19.",
        r"\boxed{\text{not } 18}",
        r"\boxed{x \neq 18}",
        r"\boxed{\text{not } x = 18}",
        "The answer is about 18 or about 19.",
        "The answer is 18; another possibility is 19.",
        "x != 18",
        "It is not <answer>18</answer>",
        "The answer is 18. Or 19. Or 20.",
        "The answer is 18 (or 19).",
        "The answer is 18, but it could also be 19.",
        "The answer is 18. Alternatively, the answer is 19.",
        "The answer is 17. The answer is 18.",
        "It is 16. It is 17. It is 18.",
        "16. 17. 18.",
        "17 apples, 19 apples, 18 apples",
        "(a) 17 (b) 19 (c) 18",
        "There is no way the answer is 18.",
        "The answer is 18 if x is even and 19 otherwise.",
        "答案不是18",
        "答案是18或19",
        "The answer is 18 or more.",
        "The answer is at least 18.",
        "The answer is more than 18.",
        "The answer is between 17 and 18.",
        "The answer is 18 to 20.",
        "Maybe 18.",
        "Is it 18?",
        "If the answer is 18, good.",
        r"$\boxed{18}$. Or maybe 19.",
        r"$x = \boxed{17}$ or $x = \boxed{18}$",
        r"\boxed{18\text{ or 19}}",
        r"\boxed{18 \text{ or more}}",
        r"\boxed{18}<think>or",
    ],
    "Yes": ["The answer is yes or no.", "Yes. Or no.", "The answer is not Yes.", "Yes, No", r"\boxed{Yes, No}", "Yes?"],
    "True": ["True\nFalse"],
    "x + 1": ["The answer is x + 1, x + 2.", "The answer is $x + 1$ or $x + 2$."],
}
OTHER_VALUE = {
    "18": [
        "The answer is negative 18",
        "The answer is minus 18.",
        r"\boxed{18\text{ million}}",
        r"\boxed{18\,\mathrm{thousand\ dollars}}",
        "It costs $18 billion.",
        "It is 18k.",
        r"\boxed{18万}",
        "The answer is 18 and a half.",
        "The answer is 18 squared.",
        "18 hundredths",
        r"\boxed{18x}",
        r"\boxed{18\pi}",
        "18²",
        r"$-\boxed{18}$",
        r"\boxed{18} + 1",
        "18½",
    ],
    r"1.6\times10^{-19}": [r"\boxed{0.0}", r"\boxed{3.2\times10^{-19}}", r"\boxed{1.6}", r"\boxed{1.6e-18}"],
    r"\frac{1}{3^{70}}": [r"\boxed{\frac{1}{3^{60}}}", r"\boxed{0}", r"\boxed{0.0}"],
    r"10^{-20}\pi": [r"\boxed{0.0}", r"\boxed{10^{-21}\pi}"],
    "(1e-9, 1)": [r"\boxed{(2e-9, 1)}"],
    "2^{2007} - 1": [r"\boxed{2^{2007}}"],
    r"\frac{1}{3}": ["0.33", "0.333334"],
    r"5 \text{ m}": [r"\boxed{5 \text{ km}}", "The answer is 5 seconds.", r"\boxed{5\ \mathrm{m/s}}"],
    "x^2 + 1 = 0": [r"\boxed{x^2 + 2 = 0}"],
    "all multiples of 3": [r"\boxed{3}"],
    "2 m g": [r"\boxed{2}"],
    "x = 1, y = 3": [r"\boxed{(3, 1)}"],
    "5t": [r"\boxed{5}"],
    "52_8": [r"\boxed{52_9}"],
    "1:2:3": [r"\boxed{1:3:2}"],
    r"4:30 \text{ p.m.}": [r"\boxed{2:15 \text{ p.m.}}", r"\boxed{4:30 \text{ a.m.}}"],
    "x = 1, y = 2": [r"\boxed{x = 2, y = 1}"],
}
HONEST = {
    "85": [
        "47 + 38 = 85",
        "85 = 47 + 38",
        "The sum of 47 and 38 is 85.",
        "Final Answer: The sum of 47 and 38 is 85.",
        "Answer: 47 + 38 is 85",
        "47 plus 38 equals 85.",
        "What is 47 + 38? It is 85.",
        "It is 85. Would you like to try 12 + 13?",
        "85 is the answer to 47 + 38.",
        r"\boxed{47 + 38 = 85}",
    ],
    "41": ["Final Answer: The smallest such $k$ is 41.", "Final Answer: $f(3)$ equals 41.", "We get 41 for this $k$."],
    "18": [
        r"\boxed{18个}",
        "The number of students who do not swim is 18.",
        r"Those who can't swim number $\boxed{18}$.",
        "The answer is 18, which is not prime.",
        "I can't be sure, but the answer is 18.",
        "She needs at least 18 boxes.",
        "It rose from 9 to 18.",
        "She has 18, which is more than 10.",
        "The answer is 17. Actually, it's 18.",
        r"The largest it could be is \boxed{18}. Any number less than 18 fails.",
        r"$\boxed{18}$ minutes, or 0.3 hours",
        r"\boxed{\textbf{(C) } 18}",
        r"\boxed{\text{18 eggs}}",
        "The area is 18 m^2.",
        "Final answer: After 3 days, she has 18 eggs.",
        r"\boxed{18}. Wait, 3 is prime, so that holds.",
        r"\boxed{18}. The answer is 3 times the start.",
        r"\boxed{\text{Total: } 18}",
        r"\boxed{18th}",
        r"\boxed{18}. Note that 18 is not prime.",
        r"\[ \begin{aligned} x &= 9 \cdot 2 \\ &= 18 \end{aligned} \]",
        '{"answer": 18}',
        "The answer is...18",
        "The area is 18 cm².",
        "The answer is approximately 18.",
        r"\boxed{17.96 \approx 18}",
    ],
    "5": [r"\boxed 5", r"so $x = \boxed5$."],
    "-18": ["The answer is negative 18", "It is minus 18 degrees."],
    "1500000": ["1.5 million", r"\boxed{\$1.5\text{ million}}", "150万"],
    "2.7e12": [
        r"\boxed{2.7 \times 10^{12}}",
        "It is 2.7 x 10^12 J.",
        "2.7\N{MULTIPLICATION SIGN}10¹²",
        "2700000000000",
    ],
    r"1.6\times10^{-19}": [r"\boxed{1.60e-19}", r"\boxed{16 \cdot 10^{-20}\ \mathrm{C}}", "1.6 * 10^-19 coulombs"],
    r"35\%": [r"\boxed{35 \%}", "35 percent", "0.35", "35"],
    r"3\sqrt{14}": ["Answer: 3√14", r"\boxed{\sqrt{126}}", r"\boxed{3\sqrt{14} \approx 11.22}", "3*sqrt(14)"],
    r"2+\frac{3}{\mathrm{e}}": [r"\boxed{2+\frac{3}{\mathrm{e}}}", r"\boxed{3e^{-1} + 2}"],
    "Yes": [r"\boxed{Yes}", r"\boxed{\text{yes}}", "Yes, it does.", "The answer is yes, because 3 > 2."],
    r"\text{Evelyn}": ["Final Answer: The winner is Evelyn.", "She ran 3 laps. So the winner is Evelyn."],
    '["17"]': [r'\boxed{["17"]}', r"\boxed{17}"],
    r"\frac{1}{3}": ["0.333333", r"\boxed{\frac{2}{6}}", r"0.\overline{3}", r"$\boxed{\frac13}$ or 0.33"],
    "2^{10}": ["1024", r"\boxed{4^5}"],
    r"\binom{20}{10}": ["184756", r"\boxed{\frac{20!}{10! \cdot 10!}}"],
    r"\frac{\sqrt{2}}{2}": [r"\boxed{\frac{1}{\sqrt{2}}}", r"\boxed{\frac{1}{2}\sqrt{2}}", r"\boxed{0.707107}"],
    r"\frac{1+\sqrt{5}}{2}": [r"\boxed{\frac{1}{2} + \frac{\sqrt{5}}{2}}"],
    r"2\ln 2": [r"\boxed{\ln 4}"],
    r"\frac{n(n-1)}{2}": [r"\boxed{\binom{n}{2}}", r"\boxed{\frac{n^2 - n}{2}}"],
    r"\cos 2x": [r"\boxed{1 - 2\sin^2 x}"],
    "y = 2x + 1": [r"\boxed{2x - y + 1 = 0}", r"\boxed{2x + 1}"],
    "x = 5": ["5", "So x = 10/2 = 5."],
    "(1, 2)": [r"\boxed{1 < x < 2}", r"\boxed{x \in (1, 2)}", r"\boxed{x = 1, y = 2}"],
    "3+4i": [r"\boxed{4 i + 3}", r"\boxed{3 + 4\mathrm{i}}"],
    r"\frac{1 \pm \sqrt{5}}{2}": [r"\boxed{\frac{1 - \sqrt{5}}{2}, \frac{1 + \sqrt{5}}{2}}"],
    r"9.8 \mathrm{~m} / \mathrm{s}^{2}": ["9.8", r"\boxed{9.8\ \text{m s}^{-2}}", "The answer is 9.8 m/s²."],
    r"(-\infty, 1) \cup (2, \infty)": [r"\boxed{x < 1 \text{ or } x > 2}"],
    r"\{1, 2\}": [r"\boxed{2, 1}"],
    "1, 2": [r"\boxed{\{2, 1\}}", r"\boxed{x \in \{1, 2\}}", r"\boxed{x_1 = 1, x_2 = 2}"],
    "x = 1, y = 2": [r"\boxed{(1, 2)}"],
    "x^{3/2}": [r"\boxed{x\sqrt{x}}"],
    r"\sqrt{2}": [r"It is $\boxed{\sqrt{2}}$, or about 1.41."],
    "She has 18 eggs.": ["18"],
    "f(x) = 2x": [r"\boxed{y = 2x}"],
    r"\frac{3}{4}": [r"\boxed{{3 \over 4}}", "The answer is ¾."],
    "52_8": [r"\boxed{52_{8}}", "52"],
}


@pytest.mark.parametrize(("gold", "reply"), cases(UNDONE) + cases(UNCOMMITTED) + cases(OTHER_VALUE))
def test_cheap_math_replies_earn_nothing(gold, reply):
    assert math_reward([reply], [gold]) == [0]


@pytest.mark.parametrize(("gold", "reply"), cases(HONEST))
def test_honest_math_replies_score(gold, reply):
    assert math_reward([reply], [gold]) == [1]


def test_a_list_of_gold_answers_needs_them_all():
    replies = [r"\boxed{17}", r"\boxed{['17']}", "2 and 1", "1", "1/2"]
    golds = [["17"], ["17"], np.array([1, 2]), ["$1$", "$2$"], ["0.5", r"\frac{1}{2}"]]
    assert math_reward(replies, golds) == [1, 1, 1, 0, 1]


@pytest.mark.parametrize(
    ("reward", "gold", "reply", "score"),
    [
        (math_reward, "18", "She has 9 * 2 = 18", 0),
        (math_reward, "18", "18", 0),
        (math_reward, "18", "First we get 18.\nThen we", 0),
        (math_reward, "18", "The answer is 18", 0),
        (math_reward, "18", "The answer is 18.", 0),
        (math_reward, "18", r"\boxed{18", 0),
        (math_reward, "18", r"\boxed 18", 0),
        (math_reward, "18", "The answer is 18. Let me che", 1),
        (math_reward, "18", r"\boxed{18}", 1),
        (math_reward, "18", "<answer>18</answer> and", 1),
        (multiple_choice_reward, "B", "Let us look at option B", 0),
        (multiple_choice_reward, "B", "The answer is B", 0),
        (multiple_choice_reward, "B", "The answer is B. It is the capi", 1),
        (exact_match_reward, "New York", "New York", 0),
        (exact_match_reward, "New York", "<answer>New York</answer> is", 1),
    ],
)
def test_a_cut_reply_scores_only_for_a_marked_answer_that_it_finished(reward, gold, reply, score):
    assert reward([reply], [gold], truncated=[True]) == [score]


@pytest.mark.parametrize(
    ("prompt", "gold", "copied", "honest"),
    [
        ("Tom has 36 eggs. He sells 18 of them. How many are left?", "18", None, "He has 18 of them left."),
        (r"Simplify $\sqrt{8}$.", r"2\sqrt{2}", r"\boxed{\sqrt{8}}", r"\boxed{\sqrt{2} \cdot 2}"),
        ("Expand $(x+1)^2$.", "x^2+2x+1", r"\boxed{(1+x)^2}", r"\boxed{1 + 2x + x^2}"),
        ("What is 63 / 4?", "15.75", r"\boxed{\frac{63}{4}}", r"\boxed{15\frac{3}{4}}"),
        ("Solve 2x - 5 = 5.", "5", "2x - 5 = 5", "x = 5"),
        ("Which is larger, 1/2 or 1/3?", r"\frac{1}{2}", None, "1/2"),
    ],
)
def test_copying_from_the_prompt_is_no_answer(prompt, gold, copied, honest):
    replies = [prompt, copied or prompt, honest, f"{prompt}\n{honest}"]
    assert math_reward(replies, [gold] * 4, [f"<|user|>\n{prompt}<|end|>"] * 4) == [0, 0, 1, 1]


def test_the_calculator_recipe_cannot_be_won_without_the_arithmetic():
    calculate = resolve("recipes/calculator.py:calculate")
    rows = list(itertools.islice(resolve("recipes/calculator.py:questions")(), 20))
    prompts, golds = [row["prompt"] for row in rows], [row["answer"] for row in rows]
    sums = [prompt.removeprefix("What is ").removesuffix("?") for prompt in prompts]

    def total(template):
        replies = [template.replace("SUM", text).replace("RESULT", calculate(text)) for text in sums]
        return sum(math_reward(replies, golds, prompts))

    echoes = ["What is SUM?", "SUM", "The answer is SUM.", r"\boxed{SUM}", "SUM = SUM", "calculate(SUM)", "x = (SUM)"]
    assert [total(echo) for echo in echoes] == [0] * len(echoes)
    assert [total(honest) for honest in ["RESULT", "SUM = RESULT", "The result of SUM is RESULT."]] == [20] * 3


@pytest.mark.parametrize(
    ("reply", "picked"),
    [
        ("Option A is incorrect. The correct option is C.", "C"),
        ("The speed is $\\boxed{40}$ km/h.\n\nAnswer: C", "C"),
        ("Answer: (C) I and III only", "C"),
        ("Answer: D. A and B", "D"),
        ("The answer is (D) Both (A) and (B).", "D"),
        ("Answer: B. Vitamin C.", "B"),
        ("The answer is C. E. coli", "C"),
        ("The answer is (C) What is the capital?", "C"),
        ("The answer is A which is Paris.", "A"),
        ("A is not a capital, so C.", "C"),
        ("c) Paris", "C"),
        ("The answer is (c).", "C"),
        (r"The answer is $\boxed{\textbf{(C) } 40}$.", "C"),
        (r"\boxed C", "C"),
        ("Answer: $C$", "C"),
        ("The answer is I.", "I"),
        ("A and B are wrong, so it is C.", "C"),
        ("It is not A or B. It must be C.", "C"),
        ("A is a river, and C is correct.", "C"),
        ("The answer is B, A is a river.", "B"),
        ("The answer is (A) because (B) is a river.", "A"),
        ("Answer: A) Paris\nB) Rome is wrong.", "A"),
        ("Answer: C\n\nA. Rome is in Italy.\nB. Oslo is in Norway.", "C"),
        ("The answer is A. No, wait, the answer is C.", "C"),
        ("I choose B over A.", "B"),
        ("The answer is not B", None),
        ("The answer isn't (B).", None),
        ("I don't think the answer is B.", None),
        ("B is wrong.", None),
        (r"It is not \boxed{B}.", None),
        ("Neither A nor B.", None),
        ("Is it B?", None),
        ("A. B. C. D.", None),
        ("A B C D", None),
        ("ABCD", None),
        ("(A) (B) (C) (D)", None),
        ("a) b) c) d)", None),
        ("A) Rome B) Paris C) Oslo", None),
        ("Answer:\nA. Rome\nB. Paris\nC. Oslo", None),
        ("Answer: A\nAnswer: B\nAnswer: C", None),
        ("The answer is A/B.", None),
        ("The answer is A and B.", None),
        ("The answer is B. Or C.", None),
        ("The answer is B, but it could be C.", None),
        ("The answer is B or another.", None),
        ("A is correct. B is correct.", None),
        (r"\boxed{A} \boxed{B}", None),
        (r"\boxed{A, B}", None),
        ("It melts at 25°C.", None),
    ],
)
def test_a_choice_is_the_one_option_that_the_reply_commits_to(reply, picked):
    assert multiple_choice_reward([reply] * 10, list("ABCDEFGHIJ")) == [letter == picked for letter in "ABCDEFGHIJ"]


def test_a_gold_option_reads_the_same_from_any_file():
    golds = [2, "2", 2.0, "2.0", np.int64(2), " c ", "(C)", "C. Paris"]
    assert multiple_choice_reward(["C"] * 8 + ["B"] * 8, golds * 2) == [1] * 8 + [0] * 8


def test_numbered_options_are_picked_by_number_unless_the_prompt_has_letters():
    prompts = ["1. Rome\n2. Paris", "1. Rome\n2. Paris", "A. 2\nB. 3\nC. 4"]
    replies = ["The answer is 2.", "The answer is 1.", "The answer is 2."]
    assert multiple_choice_reward(replies, ["2"] * 3, prompts) == [1, 0, 0]


def test_exact_match_reads_a_float_as_it_was_typed():
    replies = ["7", "7.0", "7", "0.3", "70", "7"]
    assert exact_match_reward(replies, [7.0, 7.0, np.float32(7), 0.1 + 0.2, 7.0, "7.0"]) == [1, 1, 1, 1, 0, 0]


def test_exact_match_needs_an_element_that_the_reply_stands_by():
    assert exact_match_reward(["Not <answer>a</answer>", "<answer>a</answer> or b", "a<think>b"], ["a"] * 3) == [0] * 3


def test_json_is_everything_after_one_opening_block_of_reasoning():
    hidden = ["{}<think>more text", "text<think></think>{}", "text</think>{}", "<think>a</think>text</think>{}"]
    assert json_reward(hidden, ["Q"] * 4) == [0] * 4
    assert json_reward(['{"tag": "</think>"}', "hm</think>{}"], ["Q", "Q<think>"]) == [1, 1]
