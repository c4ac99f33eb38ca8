"""A resumed run goes on in the same tracked run. Nothing here uses a network."""

import json
import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

SCRIPT = """
import json, sys
from tests.tiny import make_trainer

for folder, steps in (("a", 1), ("a", 3), ("b", 1)):
    options = {"max_steps": steps, "save_steps": 1, "report_to": ["wandb", "trackio"], "run_name": f"named-{folder}"}
    make_trainer(f"{sys.argv[1]}/{folder}", **options).train(resume_from_checkpoint=True)

from trackio.sqlite_storage import SQLiteStorage

logs = [SQLiteStorage.get_logs("llmrl", name) for name in sorted(SQLiteStorage.get_runs("llmrl")) if "named" in name]
print(json.dumps([[log["step"] for log in each if "reward" in log] for each in logs]))
"""


@pytest.mark.long
def test_wandb_and_trackio_keep_one_run_across_resumes(tmp_path):
    pytest.importorskip("wandb")
    homes = ("WANDB_DIR", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR", "TRACKIO_DIR")
    offline = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", **dict.fromkeys(homes, str(tmp_path))}
    command = [sys.executable, "-c", SCRIPT, tmp_path, "--api_key", "TYPEDSECRET"]
    done = subprocess.run(
        command, env=os.environ | offline, cwd=Path(__file__).parents[2], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout.splitlines()[-1]) == [[1, 2, 3], [1]]
    legs = sorted(tmp_path.glob("wandb/offline-run-*/*.wandb"))
    assert sorted(Counter(leg.stem for leg in legs).values()) == [1, 2]
    assert all(b"frac_reward_zero_std" in leg.read_bytes() and b"TYPEDSECRET" not in leg.read_bytes() for leg in legs)
