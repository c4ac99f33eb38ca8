import os
import pty
import subprocess
import sys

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


def test_a_terminal_gets_a_bar(capsys, monkeypatch):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm")
    display = Display()
    for step in (1, 2):
        display.step(HEALTHY | {"step": step}, total=5)
    display.close()
    shown = capsys.readouterr().out
    assert "step 2/5" in shown and "━" in shown and shown.count("\n") == 1


# Each says something, waits until its watcher has left, and goes on. Finishing exits with 7.
WATCHED = {
    "display": f"""
from llmrl.reporting.display import Display
display = Display()
display.step({HEALTHY}, total=5)
input()
display.step({HEALTHY}, total=5)
display.warn("nobody reads this")
display.close()
print("nor this", file=sys.stderr)
""",
    "print": """
from llmrl.progress import expendable_output
with expendable_output():
    print("started", flush=True)
    input()
    print("x" * 100_000)
""",
    "buffered print": """
from llmrl.progress import expendable_output
with expendable_output():
    print("started", flush=True)
    input()
    print("no newline", end="")
""",
}


@pytest.mark.parametrize("connect", [os.pipe, pty.openpty])
@pytest.mark.parametrize("program", WATCHED)
def test_losing_the_display_changes_nothing(program, connect, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)
    watcher, output = connect()
    command = [sys.executable, "-c", f"import sys\n{WATCHED[program]}\nsys.exit(7)"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=output, stderr=output) as process:
        os.close(output)
        assert os.read(watcher, 1)
        os.close(watcher)
        process.communicate(b"\n")
    assert process.returncode == 7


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
