"""Agreement and speed of `math_reward` on GSM8K's labelled model solutions.

Usage: python scripts/benchmarks/math_reward.py graded_solutions.jsonl
The file has the layout of `example_model_solutions.jsonl` in OpenAI's grade-school-math repository.
"""

import argparse
import json
import statistics
import time
from pathlib import Path

from llmrl.rewards import math_reward

BATCH = 64
REPEATS = 5


def grade(texts: list[str], golds: list[str]) -> tuple[list[float | None], float]:
    """The scores, and answers a second when they are graded a step's worth at a time."""
    start = time.perf_counter()
    scores = [s for i in range(0, len(texts), BATCH) for s in math_reward(texts[i : i + BATCH], golds[i : i + BATCH])]
    return scores, len(texts) / (time.perf_counter() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("graded_solutions", type=Path)
    rows = [json.loads(line) for line in parser.parse_args().graded_solutions.read_text().splitlines()]
    cases = [(row["ground_truth"], value) for row in rows for value in row.values() if isinstance(value, dict)]
    runs = [grade([case["solution"] for _, case in cases], [gold for gold, _ in cases]) for _ in range(REPEATS)]
    agreed = sum(score == case["is_correct"] for score, (_, case) in zip(runs[0][0], cases))
    print(f"GSM8K: agrees with {agreed} of {len(cases)} labels")
    print(f"GSM8K: {statistics.median(rate for _, rate in runs):,.0f} answers a second (median of {REPEATS})")

    # Plain numbers never reach math-verify, so time it apart, on answers that no cache has seen. Half are right.
    grade([r"\boxed{\sqrt{4}}"], ["2"])  # Starts its process.
    numerators = range(1, 301)
    texts = [rf"The answer is $\boxed{{\frac{{{2 * n + n % 2}\pi}}{{14}}}}$." for n in numerators]
    scores, rate = grade(texts, [rf"\frac{{{n}}}{{7}}\pi" for n in numerators])
    print(f"distinct LaTeX formulas: {rate:,.0f} answers a second, {scores.count(1)} of {len(scores)} right")


if __name__ == "__main__":
    main()
