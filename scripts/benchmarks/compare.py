"""Times llmrl beside its peers, each in a process of its own. Run it on an idle machine."""

import argparse
import json
import os
import subprocess
import sys
from functools import cache
from pathlib import Path
from statistics import fmean

from workloads import HEADLINE, WIDE, WORKLOADS, peer_dtype

HERE = Path(__file__).resolve().parent
SERVE = HERE.parent / "vllm/serve.sh"
# The fastest micro-batch size found for TRL on each algorithm's workloads.
TRL_MICRO_BATCH = {"grpo": 2, "ppo": 8}
# Shorter sequences get more to a pass, for about as many tokens as two of `short` have.
TRL_SHORT_SEQUENCES = {"replies-of-8": 4, "prompts-of-10": 8, "256-prompts": 32}
# llmrl tunes glibc's allocator by itself. These give the peer the same.
TUNED_ALLOCATOR = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**31 - 1)}


def run(script, *arguments, python=(sys.executable,), timeout=None, **environment):
    command = [*python, HERE / script, *map(str, arguments)]
    finished = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, timeout=timeout)
    if finished.returncode:
        sys.exit(finished.stderr)
    result = json.loads([line for line in finished.stdout.splitlines() if line.startswith('{"')][-1])
    print(script, *arguments, {name: float(f"{value:.4g}") for name, value in result.items()}, flush=True)
    return result


def trl_release(workload):
    """For PPO, TRL 1.12.0 in a folder that goes ahead of the installed release."""
    if workload.algorithm != "ppo":
        return {}
    folder = HERE.parents[1] / ".venv-trl-1.12"
    if not folder.exists():
        install = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", folder, "trl==1.12.0"]
        subprocess.run(install, check=True)
    return {"PYTHONPATH": str(folder)}


@cache
def peer_result(name, steps, generator, micro_batch, trl_defaults):
    workload = WORKLOADS[name]
    if workload.algorithm != "generate":
        if trl_defaults:
            run("run_trl.py", name, 2, "defaults", **trl_release(workload))
        size = micro_batch or TRL_SHORT_SEQUENCES.get(name, TRL_MICRO_BATCH[workload.algorithm])
        return run("run_trl.py", name, steps, size, **trl_release(workload), **TUNED_ALLOCATOR)
    python = (sys.executable,) if generator == "transformers" else (SERVE, "--python")
    cores = f"0-{os.cpu_count() - 1}"
    return run("run_generator.py", name, steps, generator, peer_dtype(), python=python, CORES=cores, **TUNED_ALLOCATOR)


def step_row(name, options):
    steps = options.steps + 1
    ours = run("run_llmrl.py", name, steps)
    cells = [f"{ours['ms_per_token']:.2f} ms, {ours['peak_gb']:.1f} GB", f"{ours['product_share']:.0%}"]
    if options.no_peer:
        return [*cells, "", ""]
    peer_name = name.removesuffix("-shared")
    peer = peer_result(peer_name, steps, options.generator, options.micro_batch, options.trl_defaults)
    speed_up = peer["ms_per_token"] / ours["ms_per_token"]
    # vLLM's memory is in worker processes, which the meter does not see.
    memory = "" if WORKLOADS[name].algorithm == "generate" else f", {peer['peak_gb']:.1f} GB"
    return [*cells, f"{peer['ms_per_token']:.2f} ms{memory}", f"{speed_up:.1f}x"]


def time_to_reward_row(seeds):
    pairs = [[run("run_to_reward.py", side, seed, **TUNED_ALLOCATOR) for side in ("llmrl", "trl")] for seed in seeds]
    ours, peer = ({name: fmean(each[name] for each in side) for name in side[0]} for side in zip(*pairs))
    own_cell, peer_cell = (f"{side['seconds']:.0f} s, {side['held_out']:.0%} right" for side in (ours, peer))
    return [own_cell, "", peer_cell, f"{peer['seconds'] / ours['seconds']:.1f}x"]


def main():
    headline = [*HEADLINE, "time-to-reward"]
    known = [*headline, *WIDE]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gsm8k", type=Path, help="GSM8K's test.jsonl")
    parser.add_argument("workloads", nargs="*", default=headline, help=f"wide, or any of {', '.join(known)}")
    parser.add_argument("--steps", type=int, default=2, help="timed steps, after one to warm up")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2], help="for time-to-reward")
    parser.add_argument("--no-peer", action="store_true", help="time only llmrl")
    parser.add_argument("--generator", choices=["vllm", "vllm-eager", "transformers"], default="vllm")
    parser.add_argument("--micro-batch", type=int, help="TRL's, in place of the fastest found")
    parser.add_argument("--trl-defaults", action="store_true", help="also run TRL at its defaults, for its memory")
    options = parser.parse_args()
    names = list(WIDE) if options.workloads == ["wide"] else options.workloads
    if unknown := set(names) - set(known):
        parser.error(f"there is no workload {min(unknown)}")
    os.environ.update(GSM8K=str(options.gsm8k.resolve(strict=True)), HF_HUB_DISABLE_TELEMETRY="1")

    table = {
        name: time_to_reward_row(options.seeds) if name == "time-to-reward" else step_row(name, options)
        for name in names
    }
    print("\n| Workload | llmrl | Products alone | Peer | Speed-up |\n|---|---|---|---|---|")
    print(*(f"| `{name}` | {' | '.join(cells)} |" for name, cells in table.items()), sep="\n")


if __name__ == "__main__":
    main()
