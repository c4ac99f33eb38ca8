"""Times the working tree beside an earlier revision. They take steps in turn, since the host's speed drifts."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from meter import Meter, peak_bytes

HERE = Path(__file__).resolve().parent


class TurnTaking(Meter):
    """Reports each step, and waits for a line before the next."""

    _started = None

    def mark(self):
        if self._started:
            print("step", 1000 * (time.perf_counter() - self._started) / self.tokens, peak_bytes() / 1e9, flush=True)
        if not sys.stdin.readline():
            os._exit(0)
        self._started, self.tokens = time.perf_counter(), 0


def side(tree, name, steps, folder):
    from workloads import WORKLOADS

    workload = WORKLOADS[name]
    sys.path.insert(0, tree)
    if workload.algorithm != "generate":
        # A revision's own script knows how to set up its trainer.
        sys.path.insert(0, f"{tree}/scripts/benchmarks")
    import run_llmrl

    measure = run_llmrl.generating if workload.algorithm == "generate" else run_llmrl.training
    measure(workload, int(steps), folder, TurnTaking())


def take_step(process):
    print(file=process.stdin, flush=True)
    line = next((line for line in process.stdout if line.startswith("step ")), None)
    return [*map(float, line.split()[1:])] if line else sys.exit(f"This failed: {' '.join(map(str, process.args))}")


def compare(trees, name, steps, folder):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL, "text": True}
    commands = (
        [sys.executable, __file__, "side", tree, name, str(steps + 1), tempfile.mkdtemp(dir=folder)] for tree in trees
    )
    with subprocess.Popen(next(commands), **pipes) as old, subprocess.Popen(next(commands), **pipes) as new:
        results = {old: [], new: []}
        for step in range(steps + 1):
            for process in (old, new) if step % 2 else (new, old):
                results[process].append(take_step(process))
    (old_times, old_memory), (new_times, new_memory) = (zip(*each[1:]) for each in results.values())
    ratios = sorted(before / after for before, after in zip(old_times, new_times))
    print(
        f"| `{name}` | {median(old_times):.2f} ms, {old_memory[-1]:.2f} GB | {median(new_times):.2f} ms, "
        f"{new_memory[-1]:.2f} GB | {median(ratios):.2f}x ({ratios[0]:.2f} to {ratios[-1]:.2f}) |",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gsm8k", type=Path, help="GSM8K's test.jsonl")
    parser.add_argument("revision")
    parser.add_argument("workloads", nargs="+")
    parser.add_argument("--steps", type=int, default=3, help="timed steps, after one to warm up")
    options = parser.parse_args()
    os.environ["GSM8K"] = str(options.gsm8k.resolve(strict=True))
    print(f"| Workload | {options.revision} | Now | Speed-up |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory() as earlier:
        archive = subprocess.check_output(["git", "archive", options.revision], cwd=HERE.parents[1])
        subprocess.run(["tar", "-x", "-C", earlier], input=archive, check=True)
        for name in options.workloads:
            compare([earlier, HERE.parents[1]], name, options.steps, folder)


if __name__ == "__main__":
    side(*sys.argv[2:]) if sys.argv[1:2] == ["side"] else main()
