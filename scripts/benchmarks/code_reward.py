"""Verdicts and speed of `code_reward` on HumanEval. Fails unless reference solutions score 1 and empty bodies 0.

Usage: python scripts/benchmarks/code_reward.py problems.jsonl
The file has the layout of `HumanEval.jsonl` in OpenAI's human-eval repository.
"""

import argparse
import json
import sys
import time
from pathlib import Path

from llmrl.rewards import code_reward

# By kind: the reply to a row, and the score that it should get.
REPLIES = {
    "reference bodies": (lambda row: row["canonical_solution"], 1),
    "reference functions, fenced": (lambda row: f"So:\n```python\n{row['prompt']}{row['canonical_solution']}```", 1),
    "empty bodies": (lambda row: "    pass\n", 0),
    "bodies that exit": (lambda row: "    import os\n    os._exit(0)\n", 0),
    "objects that equal everything": (lambda row: "    return type('Any', (), {'__eq__': lambda *_: True})()", 0),
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("problems", type=Path)
    rows = [json.loads(line) for line in parser.parse_args().problems.read_text().splitlines()]
    tests, entry_points, prompts = ([row[name] for row in rows] for name in ("test", "entry_point", "prompt"))
    failures = 0
    for kind, (reply, wanted) in REPLIES.items():
        start = time.perf_counter()
        scores = code_reward([reply(row) for row in rows], tests, entry_points, prompts)
        rate = len(rows) / (time.perf_counter() - start)
        others = [row["task_id"] for row, score in zip(rows, scores) if score != wanted]
        print(f"{kind}: {len(rows) - len(others)} of {len(rows)} score {wanted}, at {rate:.0f} a second", *others[:9])
        failures += len(others)
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
