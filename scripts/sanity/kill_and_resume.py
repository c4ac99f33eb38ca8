"""Kills a run with SIGKILL at random moments, saves included, and checks that it ends where an unbroken one does."""

import argparse
import json
import os
import random
import signal
import sys
import tempfile
import time
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path

os.environ["OMP_NUM_THREADS"] = "1"  # OpenMP's threads do not survive a fork.
os.environ["ACCELERATE_USE_CPU"] = "true"
sys.path.insert(0, str(Path(__file__).parents[2]))

from tests.tiny import ROWS, make_trainer, read_log

OPTIONS = {"critic": "separate", "beta": 0.05, "adaptive_kl_target": 1.0, "num_minibatches": 2, "save_steps": 2}


def start(folder, steps):
    """Trains in a fork, which saves importing everything again. Returns once the trainer is built."""
    built, announce = os.pipe()
    if child := os.fork():
        os.close(announce)
        os.read(built, 1)
        os.close(built)
        return child
    code = 1
    try:
        with open(f"{folder}.log", "w", buffering=1) as log, redirect_stdout(log), redirect_stderr(log):
            trainer = make_trainer(folder, "ppo", max_steps=steps, eval_dataset=ROWS[:2], eval_steps=3, **OPTIONS)
            os.write(announce, b"!")
            trainer.train(resume_from_checkpoint=True)
        code = 0
    except Exception as error:
        print(repr(error), flush=True)
    finally:
        os._exit(code)


def results(folder):
    steps = [{name: value for name, value in step.items() if "time" not in name} for step in read_log(folder)]
    weights = [(folder / "final" / f"{name}.safetensors").read_bytes() for name in ("model", "critic")]
    return json.dumps(steps), read_log(folder, "evaluations"), read_log(folder, "completions"), weights


def main(kills, scratch):
    steps, moments = 6 * kills, random.Random(0)
    unbroken, killed = scratch / "unbroken", scratch / "killed"
    make_trainer(scratch / "warm", "ppo", **OPTIONS).train()
    child, began = start(unbroken, steps), time.perf_counter()
    assert os.waitpid(child, 0)[1] == 0
    step_seconds = (time.perf_counter() - began) / steps

    during_saves = 0
    for _ in range(kills):
        child = start(killed, steps)
        time.sleep(moments.uniform(0, 6 * step_seconds))
        os.kill(child, signal.SIGKILL)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL, "the run ended before its kill"
        during_saves += any(killed.glob(".checkpoint-*"))
    reached = len(read_log(killed))
    assert os.waitpid(start(killed, steps), 0)[1] == 0
    same = results(killed) == results(unbroken)
    print(f"{kills} kills over the first {reached} of {steps} steps, {during_saves} of them with a save under way.")
    print("Weights and logs", "equal" if same else "DIFFER from", "the unbroken run's.")
    return int(not same)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    with tempfile.TemporaryDirectory() as folder:
        sys.exit(main(parser.parse_args().kills, Path(folder)))
