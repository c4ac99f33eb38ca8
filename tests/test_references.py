import json
import subprocess
import sys

import pytest

from llmrl import RunError
from llmrl.references import describe, resolve

POOLED = """
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

from neighbour_{number} import NUMBER

def check(text):
    return NUMBER

def reward(texts, method):
    with ProcessPoolExecutor(1, multiprocessing.get_context(method)) as pool:
        return list(pool.map(check, texts))
"""
# Like `python -m llmrl`, `python -c` leaves workers no main module to import.
CALLER = """
import sys
from llmrl.references import resolve
for method in ("forkserver", "spawn", "fork"):
    print(*(resolve(reference)(["a"], method) for reference in sys.argv[1:]))
"""


def write(path, text):
    path.parent.mkdir(exist_ok=True)
    path.write_text(text)
    return path


def test_workers_find_files_that_share_a_name_with_each_other_and_a_module(tmp_path):
    references = []
    for number in (1, 2):
        folder = tmp_path / f"v{number}.0 é%41"
        write(folder / f"neighbour_{number}.py", f"NUMBER = {number}")
        references.append(f"{write(folder / 'json.py', POOLED.format(number=number))}:reward")
    run = subprocess.run([sys.executable, "-c", CALLER, *references], capture_output=True, text=True, timeout=120)
    assert run.stdout.splitlines() == ["[1] [2]"] * 3, run.stderr


def test_describe_finds_a_files_function_again(tmp_path):
    reference = f"{write(tmp_path / 'a.b' / 'json.py', 'def loads(): ...')}:loads"
    assert describe(resolve(reference)) == reference
    assert resolve(reference) is resolve(reference) and resolve("json:loads") is json.loads


def test_a_file_that_exits_is_an_error(tmp_path):
    with pytest.raises(RunError, match=r"Importing .*quits\.py raised SystemExit\(0\)"):
        resolve(f"{write(tmp_path / 'quits.py', 'import sys; sys.exit(0)')}:reward")


@pytest.mark.parametrize("first", ["state", "reader"])
def test_a_file_and_a_neighbours_import_of_it_are_one_module(tmp_path, first):
    files = {
        "state": write(tmp_path / f"state_{first}.py", "CALLS = []"),
        "reader": write(tmp_path / f"reader_{first}.py", f"from state_{first} import CALLS"),
    }
    found = resolve(f"{files.pop(first)}:CALLS")
    assert resolve(f"{files.popitem()[1]}:CALLS") is found
