"""Times a run to a held-out reward, with and without draw_by_signal, where four prompts in five always tie.

The task is the tutorial's: to find the order number in a message. The other prompts get no reward, whatever the reply.
"""

import argparse
import random
import runpy
import tempfile
from contextlib import redirect_stdout
from pathlib import Path
from statistics import fmean

from transformers import TrainerCallback
from workloads import MODEL

from llmrl import GRPOConfig, GRPOTrainer

USEFUL_ROWS, HELD_OUT_ROWS, MAX_STEPS = 8, 32, 150


def make_rows():
    row, draw = runpy.run_path(str(Path(__file__).parents[2] / "recipes/make_orders.py"))["row"], random.Random(0)
    rows = [
        {"message": text, "order": str(order)} for text, order in map(row, [draw] * (5 * USEFUL_ROWS + HELD_OUT_ROWS))
    ]
    hopeless = [row | {"order": None} for row in rows[HELD_OUT_ROWS + USEFUL_ROWS :]]
    return rows[HELD_OUT_ROWS:][:USEFUL_ROWS] + hopeless, rows[:HELD_OUT_ROWS]


def finds_order(texts, order):
    return [len(own) / len(text) if own and own in text else 0.0 for text, own in zip(texts, order)]


def time_to_reward(target, prompts_per_step, seed, by_signal):
    """Seconds in steps, so that evaluating does not count, and the steps."""

    class StopAtTarget(TrainerCallback):
        def on_evaluate(self, args, state, control, metrics, **kwargs):
            control.should_training_stop = metrics["eval_reward"] >= target

    with tempfile.TemporaryDirectory() as folder, redirect_stdout(None):
        options = {"max_steps": MAX_STEPS, "eval_steps": 3, "save_steps": 0, "max_completion_length": 10}
        options |= {"system_prompt": "Answer briefly.", "prompts_per_step": prompts_per_step}
        options |= {"prompt_template": "{message} Reply with only the order number."}
        config = GRPOConfig(output_dir=folder, seed=seed, draw_by_signal=by_signal, **options)
        trainer = GRPOTrainer(MODEL, finds_order, config, *make_rows(), callbacks=[StopAtTarget()])
        trainer.train()
    steps = [step for step in trainer.state.log_history if "step_time" in step]
    seconds, sampling = (sum(step[name] for step in steps) for name in ("step_time", "time/rollout"))
    reached = "" if len(steps) < MAX_STEPS else ", without reaching it"
    times = f"{seconds:.0f} s, {sampling:.0f} of them sampling"
    print(f"seed {seed}, draw_by_signal={by_signal}: {times}; {len(steps)} steps{reached}", flush=True)
    return seconds


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", type=float, default=0.5)
    parser.add_argument("--prompts-per-step", type=int, default=4)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    options = parser.parse_args()
    task = options.target, options.prompts_per_step
    pairs = [[time_to_reward(*task, seed, each) for each in (False, True)] for seed in options.seeds]
    plain, by_signal = map(fmean, zip(*pairs))
    print(f"Drawing by signal takes {by_signal / plain:.2f} of the time: {by_signal:.0f} s against {plain:.0f} s.")
