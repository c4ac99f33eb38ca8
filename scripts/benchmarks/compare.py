"""Times llmrl beside TRL, each in a process of its own. Run it on an idle machine."""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path

from workloads import WORKLOADS

HERE = Path(__file__).parent
# The fastest micro-batch size found for TRL on each workload.
TRL_MICRO_BATCH = {"short": 2, "few-shot": 2, "lora": 2, "tools": 2, "ppo": 8}
# llmrl tunes glibc's allocator by itself. These give the peer the same.
TUNED_ALLOCATOR = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**31 - 1)}


def run(script, *arguments, **environment):
    command = [sys.executable, HERE / script, *map(str, arguments)]
    finished = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    if finished.returncode:
        sys.exit(finished.stderr)
    result = json.loads(finished.stdout.splitlines()[-1])
    print(script, *arguments, {name: round(value, 2) for name, value in result.items()}, flush=True)
    return result


def trl_with_ppo():
    """TRL 1.12.0, in a folder that goes ahead of the installed release."""
    folder = HERE.parents[1] / ".venv-trl-1.12"
    if not folder.exists():
        install = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", folder, "trl==1.12.0"]
        subprocess.run(install, check=True)
    return {"PYTHONPATH": str(folder)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gsm8k", type=Path, help="GSM8K's test.jsonl")
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS), help=f"any of {', '.join(WORKLOADS)}")
    parser.add_argument("--steps", type=int, default=2, help="timed steps, after one to warm up")
    parser.add_argument("--trl-defaults", action="store_true", help="also run TRL at its defaults, for its memory")
    options = parser.parse_args()
    os.environ.update(GSM8K=str(options.gsm8k.resolve(strict=True)), HF_HUB_DISABLE_TELEMETRY="1")

    steps, peers, lines = options.steps + 1, {}, []
    for name in options.workloads:
        ours = run("run_llmrl.py", name, steps)
        peer_name = name.removesuffix("-shared")
        if peer_name not in peers:
            release = trl_with_ppo() if WORKLOADS[name].algorithm == "ppo" else {}
            size = TRL_MICRO_BATCH[peer_name]
            peers[peer_name] = run("run_trl.py", peer_name, steps, size, **release, **TUNED_ALLOCATOR)
            if options.trl_defaults:
                run("run_trl.py", peer_name, 1, "defaults", **release)
        peer = peers[peer_name]
        cells = [f"{side['ms_per_token']:.1f} ms, {side['peak_gb']:.1f} GB" for side in (ours, peer)]
        lines.append(f"| `{name}` | {' | '.join(cells)} | {peer['ms_per_token'] / ours['ms_per_token']:.1f}x |")
    print("\n| Workload | llmrl, a token | TRL at its fastest | Speed-up |\n|---|---|---|---|", *lines, sep="\n")


if __name__ == "__main__":
    main()
