"""Runs a recipe on a real model, and fails unless it learns. Other flags go to llmrl.

python scripts/sanity/learns.py sentiment_ppo
"""

import argparse
import json
import os
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path
from statistics import fmean

from llmrl.cli import main as llmrl

LAST_STEPS = 10


def read(folder, name):
    return [json.loads(line) for line in Path(folder, f"{name}.jsonl").read_text().splitlines()]


def distinct_word_pairs(groups):
    replies = [reply["turns"][-1]["content"] for group in groups for reply in group["completions"]]
    pairs = [pair for reply in replies for pair in pairwise(reply.lower().split())]
    return len(set(pairs)) / len(pairs)


def sentiment(folder):
    steps, held_out = read(folder, "metrics")[-LAST_STEPS:], read(folder, "evaluations")[-1]
    yield "held-out positive probability", held_out["eval_reward"], 0.85, 1
    yield "KL, nats a reply", fmean(step["kl_per_reply"] for step in steps), 0, 10
    yield "explained variance", fmean(step["explained_variance"] for step in steps), 0.3, 1
    yield (
        "share of word pairs that are distinct",
        distinct_word_pairs(read(folder, "completions")[-LAST_STEPS:]),
        0.7,
        1,
    )


def accuracy(before_at_most, after_at_least):
    def checks(folder):
        before, *_, after = read(folder, "evaluations")
        yield "held-out success before", before["eval_correct"], 0, before_at_most
        yield "held-out success after", after["eval_correct"], after_at_least, 1

    return checks


def doors_agent(folder):
    """It returns 1 for the safe door, and 0.2 for knocking."""
    yield "held-out reward", read(folder, "evaluations")[-1]["eval_reward"], 1.1, 1.2


def doors(folder):
    print("A policy that ignores the environment's reply succeeds at most 0.5 of the time.")
    return accuracy(0.55, 0.9)(folder)


CHECKS = {
    "addition_grpo": accuracy(0.1, 0.7),
    "addition_ppo": accuracy(0.1, 0.6),
    "one_liners_grpo": accuracy(0.65, 0.72),
    "sentiment_ppo": sentiment,
    "doors_grpo": doors,
    "doors_ppo": doors,
    "doors_agent_grpo": doors_agent,
    "shapes_grpo": accuracy(0.5, 0.7),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("recipe", choices=CHECKS)
    options, flags = parser.parse_known_args()
    os.chdir(Path(__file__).parents[2])
    started = time.perf_counter()
    with tempfile.TemporaryDirectory() as folder:
        command = [options.recipe.rpartition("_")[2], "--config", f"recipes/{options.recipe}.yaml"]
        if code := llmrl([*command, *flags, "--output_dir", folder]):
            return code
        results = [
            (name, value, low, high, low <= value <= high) for name, value, low, high in CHECKS[options.recipe](folder)
        ]
    print(f"\n{options.recipe} took {time.perf_counter() - started:.0f} s.")
    for name, value, low, high, holds in results:
        print(f"{'ok  ' if holds else 'FAIL'} {name}: {value:.3f} (wanted {low} to {high})")
    return int(not all(result[-1] for result in results))


if __name__ == "__main__":
    sys.exit(main())
