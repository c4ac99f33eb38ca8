"""The docs' Python examples run, with a tiny model in place of the real one."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLES = {
    f"{page.stem}-{number}": code
    for page in PAGES
    for number, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL), 1)
}


@pytest.mark.parametrize("name", EXAMPLES)
def test_example_runs(name, model_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    code = EXAMPLES[name].replace("HuggingFaceTB/SmolLM2-135M-Instruct", model_folder)
    exec(compile(code, name, "exec"), {"__name__": "example"})
    assert bool(list(tmp_path.glob("runs/*/final"))) == (".train(" in code)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_and_named_files_exist(page):
    text = page.read_text()
    linked = [page.parent / link for link in re.findall(r"\]\((?!http)([^)#]+)", text)]
    named = [ROOT / path for path in re.findall(r"\b(?:recipes|scripts)/[\w/]+\.\w+", text)]
    assert [path for path in linked + named if not path.exists()] == []
