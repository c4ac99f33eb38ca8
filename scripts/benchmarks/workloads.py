"""The work that both sides of a benchmark do, and how a side reports its result."""

import json
import os
import resource
import sys
import time
import zlib
from dataclasses import dataclass, replace
from itertools import islice, pairwise
from pathlib import Path

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LEARNING_RATE = 1e-6
TURN_TOKENS = 32
TOOL_CALL = {"tool_calls": [{"type": "function", "function": {"name": "look_up", "arguments": {}}}]}


@dataclass(frozen=True)
class Workload:
    algorithm: str = "grpo"
    prompts: int = 4
    generations: int = 8
    max_tokens: int = 192
    examples: int = 0  # worked ones, in the system prompt
    beta: float = 0.0
    lora: bool = False
    epochs: int = 1
    critic: str = "separate"
    turns: int = 1  # each is taken for a tool call, and has at most TURN_TOKENS


_PPO = Workload(algorithm="ppo", prompts=16, generations=1, max_tokens=64, beta=0.05, epochs=2)
WORKLOADS = {
    "short": Workload(),
    "few-shot": Workload(max_tokens=96, examples=4),
    "lora": Workload(beta=0.04, lora=True),
    "tools": Workload(turns=4, max_tokens=448),
    "ppo": _PPO,
    "ppo-shared": replace(_PPO, critic="shared"),
}


def rows(workload, steps):
    with Path(os.environ["GSM8K"]).open() as file:
        problems = [json.loads(line) for line in islice(file, workload.examples + workload.prompts * steps)]
    shots = "\n\n".join(f"Question: {p['question']}\nAnswer: {p['answer']}" for p in problems[: workload.examples])
    system = [{"role": "system", "content": f"Solve the problem as in these examples.\n\n{shots}"}] if shots else []
    return [{"prompt": [*system, {"role": "user", "content": p["question"]}]} for p in problems[workload.examples :]]


def varied_reward(completion_ids, **kwargs):
    """Differs within every group, so that neither side can skip any work."""
    return [zlib.crc32(repr((row, ids)).encode()) / 2**32 for row, ids in enumerate(completion_ids)]


def look_up() -> str:
    """Looks something up."""
    return " word" * 64


def tool_tokenizer():
    """With Qwen2.5's chat template, since TRL refuses SmolLM2's for tools."""
    import trl
    from transformers import AutoTokenizer

    template = Path(trl.__file__).parent / "chat_templates/qwen2_5.jinja"
    tokenizer = AutoTokenizer.from_pretrained(MODEL, padding_side="left")
    tokenizer.chat_template = template.read_text()
    return tokenizer


def reward_model(dtype):
    """The policy's trunk under a random head."""
    import torch
    from transformers import AutoModelForSequenceClassification

    torch.manual_seed(0)
    return AutoModelForSequenceClassification.from_pretrained(MODEL, num_labels=1, dtype=dtype)


class Meter:
    """Make one before importing torch. Each side adds its sampled tokens to `tokens`, and ends each step."""

    def __init__(self):
        self._created = time.perf_counter()
        self._marks = []
        self.tokens = 0

    def callback(self):
        from transformers import TrainerCallback

        meter = self

        class Mark(TrainerCallback):
            def mark(self, *args, **kwargs):
                meter._marks.append((time.perf_counter(), meter.tokens))

            on_train_begin = on_step_end = mark

        return Mark()

    def report(self, **more):
        steps = [(after[0] - before[0], after[1] - before[1]) for before, after in pairwise(self._marks)]
        timed = steps[1:] or steps
        seconds, tokens = map(sum, zip(*timed))
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        result = {
            "ms_per_token": 1000 * seconds / tokens,
            "step_seconds": seconds / len(timed),
            "step_tokens": tokens / len(timed),
            "warm_up_step_seconds": steps[0][0],
            "start_up_seconds": self._marks[0][0] - self._created,
            "peak_gb": peak / 1e9,
        }
        print(json.dumps(result | more))
