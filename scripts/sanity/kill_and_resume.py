"""Checks that a run ends where an unbroken one does, after SIGKILL and SIGHUP at random moments, and damaged files."""

import argparse
import json
import os
import random
import signal
import sys
import tempfile
import time
from collections import Counter
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path

os.environ["OMP_NUM_THREADS"] = "1"  # OpenMP's threads do not survive a fork.
os.environ["ACCELERATE_USE_CPU"] = "true"
sys.path.insert(0, str(Path(__file__).parents[2]))

from llmrl.runs.folder import RunFolder, step_of
from llmrl.runs.state import checkpoint_damage
from tests.tiny import HELD_OUT, make_trainer, read_log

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
            trainer = make_trainer(folder, "ppo", max_steps=steps, eval_dataset=HELD_OUT[:2], eval_steps=3, **OPTIONS)
            os.write(announce, b"!")
            trainer.train(resume_from_checkpoint=True)
        code = 0
    except SystemExit as stop:
        code = stop.code
    except Exception as error:
        print(repr(error), flush=True)
    finally:
        os._exit(code)


def results(folder):
    steps = [{name: value for name, value in step.items() if "time" not in name} for step in read_log(folder)]
    weights = [(folder / "final" / f"{name}.safetensors").read_bytes() for name in ("model", "critic")]
    return json.dumps(steps), read_log(folder, "evaluations"), read_log(folder, "completions"), weights


def damage(folder, draw):
    """Spoils the newest checkpoint, if an older one is whole, and adds a blank line to a log."""
    checkpoints = RunFolder(folder).checkpoints()
    if len(checkpoints) < 2 or any(map(checkpoint_damage, checkpoints)):
        return False
    file = checkpoints[-1] / draw.choice(["model.safetensors", "optimizer.safetensors", "llmrl_state.json"])
    content = file.read_bytes()
    file.write_bytes(content[: len(content) // 2].ljust(draw.choice([0, len(content)]), b"\0"))
    with (folder / "metrics.jsonl").open("a") as log:
        log.write("\n")
    return True


def main(kills, scratch):
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # also under nohup
    steps, moments = 6 * kills, random.Random(0)
    unbroken, killed = scratch / "unbroken", scratch / "killed"
    make_trainer(scratch / "warm", "ppo", eval_dataset=HELD_OUT[:2], **OPTIONS).train()
    child, began = start(unbroken, steps), time.perf_counter()
    assert os.waitpid(child, 0)[1] == 0
    step_seconds = (time.perf_counter() - began) / steps

    faults = Counter()
    for _ in range(kills):
        child, number = start(killed, steps), moments.choice([signal.SIGKILL, signal.SIGKILL, signal.SIGHUP])
        time.sleep(moments.uniform(0, 6 * step_seconds))
        os.kill(child, number)
        code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        assert code in (-number, 128 + number), f"the run ended with {code}, and not by its signal"
        faults[number.name] += 1
        faults["during a save"] += any(killed.glob(".checkpoint-*"))
        faults["damaged checkpoints"] += moments.random() < 0.25 and damage(killed, moments)
    reached = step_of(RunFolder(killed).checkpoints()[-1])
    assert os.waitpid(start(killed, steps), 0)[1] == 0
    same = results(killed) == results(unbroken)
    print(f"Over the first {reached} of {steps} steps:", ", ".join(f"{count} {name}" for name, count in faults.items()))
    print("Weights and logs", "equal" if same else "DIFFER from", "the unbroken run's.")
    return int(not same)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    with tempfile.TemporaryDirectory() as folder:
        sys.exit(main(parser.parse_args().kills, Path(folder)))
