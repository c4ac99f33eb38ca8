"""The docs' Python examples run, with a tiny model in place of the real one."""

import re
import runpy
import shlex
import sys
from pathlib import Path

import pytest

from llmrl.cli import main

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLES = {
    f"{page.stem}-{number}": code
    for page in PAGES
    for number, code in enumerate(re.findall(r"```python\n(?!# \w+\.py\n)(.*?)```", page.read_text(), re.DOTALL), 1)
}


@pytest.mark.parametrize("name", EXAMPLES)
def test_example_runs(name, model_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    code = EXAMPLES[name].replace("HuggingFaceTB/SmolLM2-135M-Instruct", model_folder)
    code = re.sub(r"total_steps=[\d_]+", "total_steps=2000", code)
    exec(compile(code, name, "exec"), {"__name__": "example"})
    assert bool(list(tmp_path.glob("runs/*/final"))) == (".train(" in code)


@pytest.mark.parametrize("command", re.findall(r"^llmrl (classic .*)", (ROOT / "docs/methods.md").read_text(), re.M))
@pytest.mark.long
def test_each_methods_command_runs(command, tmp_path):
    is_neural, is_planner = "CartPole" in command, "iteration" in command
    short = [] if is_planner else ["--total_steps", "1200"] if is_neural else ["--episodes", "20"]
    assert not main([*command.split(), *short, "--eval_episodes", "2", "--output_dir", str(tmp_path)])
    assert (tmp_path / "learning_curve.png").exists()


def test_the_tutorial_runs(model_folder, tmp_path, monkeypatch):
    """Its files are written and its commands are run, on a tiny model for one step."""
    monkeypatch.chdir(tmp_path)
    text = (ROOT / "docs/tutorial.md").read_text().replace("HuggingFaceTB/SmolLM2-135M-Instruct", model_folder)
    (tmp_path / "recipes").symlink_to(ROOT / "recipes")
    for content, name in re.findall(r"```\w+\n(# ([\w.]+)\n.*?)```", text, re.DOTALL):
        (tmp_path / name).write_text(re.sub(r"(max_steps|eval_size): \d+", r"\1: 1", content))
    for program, *arguments in map(shlex.split, re.findall(r"(?m)^(?:llmrl|python) .*", text)):
        if program == "python":
            monkeypatch.setattr(sys, "argv", arguments)
            runpy.run_path(arguments[0], run_name="__main__")
        else:
            # A random model finds no order number, which `check` has to notice.
            assert (main(arguments) or 0) == (arguments[0] == "check")
    assert (tmp_path / "orders-model/model.safetensors").exists() and (tmp_path / "runs/orders/report.html").exists()


def test_the_reference_is_what_the_source_gives():
    script = runpy.run_path(str(ROOT / "scripts/reference.py"))
    assert script["PAGE"].read_text() == script["page"](), "run scripts/reference.py"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_and_named_files_exist(page):
    text = page.read_text()
    linked = [page.parent / link for link in re.findall(r"\]\((?!http)([^)#]+)", text)]
    named = [ROOT / path for path in re.findall(r"\b(?:recipes|scripts)/[\w/]+\.\w+", text)]
    assert [path for path in linked + named if not path.exists()] == []
