import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch

from llmrl.models.cpu import tune_cpu

LAUNCH = ["/usr/bin/python", "/usr/bin/accelerate", "launch"]
SINGLE = Path(__file__).parents[2] / "recipes/accelerate/single.yaml"


@pytest.mark.parametrize(
    ("command", "environment", "ranks", "threads"),
    [
        (LAUNCH, {}, 1, [8]),
        (LAUNCH, {}, 3, [2]),
        (LAUNCH, {}, 12, [1]),
        (LAUNCH, {"OMP_NUM_THREADS": "1"}, 1, []),
        ([*LAUNCH, "--num_cpu_threads_per_process", "1"], {}, 1, []),
        ([*LAUNCH, "--num-cpu-threads-per-process=1"], {}, 1, []),
        (["bash"], {}, 1, []),
    ],
)
def test_only_the_launchers_own_thread_count_is_replaced(command, environment, ranks, threads, monkeypatch):
    parent, chosen = SimpleNamespace(cmdline=lambda: command, environ=lambda: environment), []
    monkeypatch.setattr(psutil.Process, "parent", lambda self: parent)
    monkeypatch.setattr(psutil, "cpu_count", lambda logical: 8)
    monkeypatch.setattr(os, "process_cpu_count", lambda: 16)
    monkeypatch.setattr(torch, "set_num_threads", chosen.append)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(ranks))
    tune_cpu(torch.device("cpu"))
    assert chosen == threads


@pytest.mark.long
def test_a_launched_process_takes_the_cores(tmp_path, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS")
    script = tmp_path / "threads.py"
    script.write_text(
        "import os, psutil, torch\n"
        "from llmrl.models.cpu import tune_cpu\n"
        "psutil.cpu_count = os.process_cpu_count = lambda logical=True: 5\n"
        "tune_cpu(torch.device('cpu'))\n"
        "print(torch.get_num_threads())\n"
    )
    launch = [sys.executable, "-m", "accelerate.commands.launch", "--config_file", SINGLE]
    assert subprocess.check_output([*launch, script], text=True).split()[-1] == "5"
