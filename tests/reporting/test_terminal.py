import pytest

from llmrl.reporting.diagnosis import Diagnosis
from llmrl.reporting.display import Display

HEALTHY = {
    "step": 1,
    "step_time": 30.0,
    "reward": 0.5,
    "reward_std": 0.5,
    "frac_reward_zero_std": 0.2,
    "entropy": 1.0,
    "completions/clipped_ratio": 0.1,
    "completions/trained": 8,
}


@pytest.mark.parametrize("terminal", ["0", "1"])
def test_markup_and_escape_codes_stay_text(capsys, monkeypatch, terminal):
    monkeypatch.setenv("TTY_COMPATIBLE", terminal)
    Display().say("[bold red]x[/oops] :smile: \x1b[2J\x9b\r\u202e")
    assert capsys.readouterr().out == r"[bold red]x[/oops] :smile: \x1b[2J\x9b\r\u202e" + "\n"


def test_plain_lines_lead_with_reward_and_time_left(capsys):
    Display().step(HEALTHY, total=5)
    assert capsys.readouterr().out == "reward 0.500  0:02:00 left  step 1/5  truncated 10%  entropy 1.00  30.0 s\n"


@pytest.mark.parametrize(
    ("symptom", "words"),
    [
        ({"frac_reward_zero_std": 1}, "A sample: 'the {sample}'"),
        ({"entropy": 0.01}, "Entropy has collapsed"),
        ({"kl": 3.0}, "run away"),
        ({"completions/clipped_ratio": 0.9}, "(90%) are truncated"),
    ],
)
def test_lasting_symptoms_are_named_once(symptom, words):
    diagnosis = Diagnosis(compares_groups=True)
    said = [diagnosis.observe(step, "the {sample}") for step in [HEALTHY] * 3 + [HEALTHY | symptom] * 5]
    assert [len(warnings) for warnings in said] == [0, 0, 0, 0, 0, 1, 0, 0]
    assert words in said[5][0]
