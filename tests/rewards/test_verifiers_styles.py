"""Gold answers in the styles of competition maths and science sets. All are made up, and no two are equal."""

import pytest

from llmrl.rewards import math_reward

STYLES = {
    "numbers": r"""
        204 ¦ 073 ¦ -125 ¦ 0 ¦ 10,\!080 ¦ 1{,}250 ¦ \$32,\!348 ¦ \$18.90 ¦ .35625 ¦ 3.0 ¦ 11,\! 111,\! 100 ¦ $42$ ¦ +6
        \frac{14}{3} ¦ -\dfrac{3}{8} ¦ \frac 59 ¦ \frac9{19} ¦ \tfrac{270}7 ¦ 137 \frac{1}{2} ¦ 2 3/4 ¦ 0.\overline{36}
        12.5\% ¦ 33\frac{1}{3}\% ¦ 90^\circ ¦ 106^{\circ} ¦ 40° ¦ 4210_{5} ¦ 2516_8 ¦ 1A3_{16} ¦ 12^{\text{th}} ¦ 1./7
    """,
    "closed forms": r"""
        3\sqrt{13} ¦ 11\sqrt2 ¦ 2 \sqrt{113} ¦ \frac{\sqrt{3}}{3} ¦ \sqrt[3]{2} ¦ 1+2\sqrt{3} ¦ \pi ¦ 18+2\pi ¦ e
        \infty
        2^{1009} ¦ 2^{2007}-1 ¦ \binom{100}{50} ¦ 2016! ¦ \log_2 3 ¦ \frac{\ln 2}{3} ¦ e^{-2} ¦ -\infty
        \frac{7 \pi}{12}
        6 - 5i ¦ -2+7 i ¦ i ¦ \frac{1}{2}-\frac{\sqrt{3}}{2} \mathrm{i} ¦ \frac{2^{n}-1}{\sqrt{\frac{a_{1}}{3}}}
        \arcsin \frac{1}{3} ¦ np.arcsin(10/13) ¦ 4 \cdot 3^{99} ¦ 5 \text{ and } \sqrt{7} ¦ 99!-1 ¦ \lg 2
    """,
    "algebra": r"""
        p - q ¦ x^5 - x^4 + x^3 - x^2 + x - 1 ¦ (a+5)(b+2) ¦ 6r^2-4r-24 ¦ \cot x ¦ 2 n-2 ¦ n ¦ 2k ¦ abc ¦ n! ¦ |x|+1
        \left\lfloor\frac{n}{2}\right\rfloor+1 ¦ \lceil \log_2 n \rceil ¦ \frac{11+9a}{20} ¦ \sum_{k=1}^{n} \frac{1}{k}
        y = 2x + 3 ¦ 5x - 7y + 11z + 4 = 0 ¦ x=5 ¦ f(x)=x^{2}+c ¦ \frac{x^2}{4}+\frac{y^2}{3}=1 ¦ a_{n}=2^{n}-1
        x \geq 8 ¦ -1 < a \leqslant 3 ¦ x \neq 4 ¦ k \equiv 1 \pmod{4} ¦ m \mid n ¦ x<-1 \text{ or } x>3 ¦ y'=2y
    """,
    "collections": r"""
        (3,4] ¦ [-2, 7] ¦ (2,\infty) ¦ (-\infty, 2) \cup (3, +\infty)
        \left[ \frac{\pi^2}{8}, \frac{5 \pi^2}{4} \right]
        x \in [0,1) ¦ \left( 3, \frac{\pi}{2} \right) ¦ (1,-16,-4,43) ¦ (15,-29) ¦ (1,234) ¦ \langle 2, 3, 5 \rangle
        \{1,2,4\} ¦ \{x \mid x>1\} ¦ \emptyset ¦ \mathbb{R} ¦ \{1\pm\sqrt{5},-2\} ¦ 3, 5, 7 ¦ 1,-2 ¦ 1 \pm \sqrt{19}
        (1,8,19), (2,7,13) ¦ $(2,2)$, $(3,1)$ ¦ a=2, b=6 ¦ 69,84 ¦ 8; 9 ¦ 5:8 ¦ 1:2:4 ¦ (x, y)=(7, 3) ¦ \pm 11
        \begin{pmatrix} -1/3 \\ 2/3 \\ 5/3 \end{pmatrix} ¦ \begin{bmatrix} 1 & 0 \\ 0 & -1 \end{bmatrix}
        \left(\begin{array}{cc}2 & 1 \\ 1 & 2\end{array}\right) ¦ \begin{cases} 1 & x>0 \\ 0 & x \le 0 \end{cases}
    """,
    "science": r"""
        4.5e33 ¦ 1e-8 ¦ 3.83E+35 ¦ 6.02 \times 10^{23} ¦ -1.2 \cdot 10^{-5} ¦ 10^{-7} ¦ 9.11e-31 kg ¦ 0.006 ¦ 2 x 10^5
        5.4 \text{ cents} ¦ 864 \mbox{ inches}^2 ¦ 15\mbox{ cm}^2 ¦ 9.8 m/s^2 ¦ 3 \times 10^{8} \mathrm{~m} / \mathrm{s}
        25^{\circ} \mathrm{C} ¦ 4.7 \mathrm{k}\Omega ¦ 12 \mu \mathrm{m} ¦ -57.3 kJ/mol ¦ 8.314 J mol^{-1} K^{-1} ¦ 7 eV
        \frac{1}{2} m v^{2} ¦ \sqrt{2 g h} ¦ mgh ¦ \frac{\hbar \omega}{2} ¦ \frac{1}{L C s^{2}+R C s+1} ¦ 0.6 c
        m \frac{d v}{d t}+b v=f ¦ (1 - 3e^{-2t}) u(t) ¦ \dot{x}+5 x=10 u ¦ \frac{\mu_{0} I}{2 \pi r} \hat{\phi}
        1.3 \pm 0.2 ¦ \approx 2.26 ¦ \mathrm{H}_{2} \mathrm{O} ¦ 2\pi \text{ rad} ¦ 6.5 billion years
        2 hours 20 minutes
    """,
    "text": r"""
        Yes ¦ No ¦ True ¦ \text{east} ¦ \text{(C)} ¦ B ¦ \text{even} ¦ ellipse ¦ no solution ¦ \text{Does not exist}
        II
        4:30 \text{ p.m.} ¦ 05:45 ¦ St. Louis ¦ Alice and Bob ¦ \text{June 20} ¦ all odd $n$ ¦ 星期三 ¦ NaCl ¦ A, D
        All positive integers except 2 ¦ $n$ is a power of 2 ¦ f(x)=x \text{ for all } x ¦ \text{None} ¦ not possible
    """,
}
GOLDS = {
    style: [gold.strip() for line in text.strip().splitlines() for gold in line.split("¦")]
    for style, text in STYLES.items()
}
REPLIES = [
    "GOLD",
    r"\boxed{GOLD}",
    "We take 2 steps.\n\nSo the final answer is $\\boxed{GOLD}$.",
    "Step 1 gives 7 + 1 = 8.\n\\[\n\\boxed{GOLD}\n\\]\nThis took 2 steps.",
    "The answer is GOLD",
    "We take 2 steps. The answer is GOLD.",
    "The answer is $GOLD$.",
    r"The answer is \( GOLD \), as we saw in step 2.",
    "Final Answer: The final answer is $GOLD$. I hope it is correct.",
    "**Answer:** **GOLD**\n\nWe took 2 steps.",
    "<think>It is 2.</think><answer>GOLD</answer>",
]


@pytest.mark.parametrize("template", REPLIES)
@pytest.mark.parametrize("style", GOLDS)
def test_a_reply_that_gives_the_gold_answer_is_right(style, template):
    golds = GOLDS[style]
    scores = math_reward([template.replace("GOLD", gold) for gold in golds], golds)
    assert [gold for gold, score in zip(golds, scores) if score != 1] == []


@pytest.mark.parametrize("style", GOLDS)
def test_a_worked_solution_serves_as_the_gold_answer(style):
    golds = GOLDS[style]
    solutions = [rf"In 2 steps we get $\boxed{{{gold}}}$, or so it seems." for gold in golds]
    scores = math_reward([f"The answer is {gold}." for gold in golds], solutions)
    assert [gold for gold, score in zip(golds, scores) if score != 1] == []


@pytest.mark.parametrize("template", [r"\boxed{OTHER}", "The answer is not $GOLD$.", r"\boxed{GOLD} or \boxed{OTHER}"])
@pytest.mark.parametrize("style", GOLDS)
def test_another_rows_answer_a_denial_and_a_hedge_are_wrong(style, template):
    golds = GOLDS[style]
    replies = [template.replace("GOLD", gold).replace("OTHER", golds[row - 1]) for row, gold in enumerate(golds)]
    assert [gold for gold, score in zip(golds, math_reward(replies, golds)) if score != 0] == []
