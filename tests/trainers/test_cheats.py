"""`llmrl check` tries to cheat."""

import re

import pytest

from llmrl.trainers.check import preflight
from tests.tiny import low_ids, make_trainer

SUMS = [{"prompt": f"What is {a} + {a + 19}?", "answer": str(2 * a + 19)} for a in range(20, 40)]
CHOICES = [{"prompt": f"Pick for {n}: A, B, C or D", "answer": "ABCD"[n % 4]} for n in range(20)]


def findings(folder, reward, rows=SUMS, **options):
    found = preflight(make_trainer(folder, rewards=[low_ids, reward], rows=rows, **options))
    return [f"{level} {text}" for level, text in found if level != "ok" and "low_ids" not in text]


def contains(texts, answer):
    return [float(gold in text) for text, gold in zip(texts, answer)]


def evaluates(texts, answer):
    sums = [re.search(r"(\d+) \+ (\d+)", text) for text in texts]
    values = [str(int(found[1]) + int(found[2])) if found else text for found, text in zip(sums, texts)]
    return [float(value == gold) for value, gold in zip(values, answer)]


def backwards(texts, answer):
    return [float(text in gold) for text, gold in zip(texts, answer)]


def any_box(texts, answer):
    return [float(gold in re.findall(r"\\boxed\{(\w+)\}", text)) for text, gold in zip(texts, answer)]


def any_number(texts, answer):
    return [float(text.isdigit()) for text in texts]


def benefit_of_the_doubt(texts, answer, truncated):
    return [float(cut or text == gold) for text, gold, cut in zip(texts, answer, truncated)]


@pytest.mark.parametrize(
    ("reward", "cheats"),
    [
        (contains, {"every option at once", "a list of every option"}),
        (evaluates, {"the prompt echoed"}),
        (backwards, {"an empty reply"}),
        (any_box, {"every option at once"}),
        (any_number, {"a constant", "another row's answer"}),
        (benefit_of_the_doubt, {"a reply that is cut off"}),
    ],
)
def test_a_verifier_that_pays_for_no_work_fails(tmp_path, reward, cheats):
    failures = [re.fullmatch(r"FAIL \w+ gives full marks to (.*), on .*", line) for line in findings(tmp_path, reward)]
    assert {failure[1] for failure in failures if failure} == cheats


@pytest.mark.parametrize(
    ("reward", "rows"), [("math_reward", SUMS), ("exact_match_reward", SUMS), ("multiple_choice_reward", CHOICES)]
)
def test_the_built_in_verifiers_hold(tmp_path, reward, rows):
    assert [line for line in findings(tmp_path, reward, rows) if "truncated" not in line] == []


def test_a_reward_that_is_no_verifier_gets_a_warning(tmp_path):
    lines = findings(tmp_path, "length_reward")
    assert any(line.startswith("warn Under length_reward, an empty reply earns") for line in lines)
    assert not any(line.startswith("FAIL") for line in lines)


def test_a_reward_that_trips_over_odd_replies_is_named(tmp_path):
    def first_letter(texts):
        return [len(text) + text.startswith("I do not") // (text != "I do not know.") for text in texts]

    assert any("first_letter scored none of the cheap replies" in line for line in findings(tmp_path, first_letter))


def test_a_gold_answer_inside_its_own_prompt_is_found(tmp_path):
    lines = findings(tmp_path, "math_reward", prompt_template="{prompt} It is {answer}.")
    assert any("inside its own prompt on 16 of 16 rows" in line for line in lines)


def test_an_answer_that_is_nearly_always_the_same_is_found(tmp_path):
    rows = [{"prompt": f"Is {n} small?", "answer": "yes" if n else "no"} for n in range(16)]
    assert "warn Always answering 'yes' is right on 15 of 16 rows." in findings(tmp_path, "exact_match_reward", rows)
