"""Times a run to a held-out reward, with and without draw_by_signal, where four prompts in five always tie.

The task is to answer with a given word and nothing else. The other prompts get no reward, whatever the reply.
"""

import argparse
import random
import tempfile
from statistics import fmean

from transformers import AutoTokenizer, TrainerCallback
from workloads import MODEL

from llmrl import GRPOConfig, GRPOTrainer

USEFUL_ROWS, HELD_OUT_ROWS, MAX_STEPS = 8, 48, 200


def make_rows():
    words = sorted(word[1:] for word in AutoTokenizer.from_pretrained(MODEL).vocab if word[0] == "Ġ" and word.isalpha())
    words = random.Random(0).sample([word for word in words if 4 <= len(word) <= 7], 5 * USEFUL_ROWS + HELD_OUT_ROWS)
    rows = [{"prompt": f"Repeat the word {word}.", "word": word} for word in words]
    hopeless = [row | {"word": None} for row in rows[HELD_OUT_ROWS + USEFUL_ROWS :]]
    return rows[HELD_OUT_ROWS:][:USEFUL_ROWS] + hopeless, rows[:HELD_OUT_ROWS]


def repeated(texts, word):
    """The share of the reply that is the word."""
    return [len(own) / len(text) if own and own in text else 0.0 for text, own in zip(texts, word)]


def time_to_reward(target, seed, by_signal):
    """Seconds in steps, so that evaluating does not count, and the steps."""

    class StopAtTarget(TrainerCallback):
        def on_evaluate(self, args, state, control, metrics, **kwargs):
            control.should_training_stop = metrics["eval_reward"] >= target

    with tempfile.TemporaryDirectory() as folder:
        options = {"max_steps": MAX_STEPS, "eval_steps": 2, "save_steps": 0, "max_completion_length": 8}
        config = GRPOConfig(output_dir=folder, seed=seed, draw_by_signal=by_signal, as_chat=True, **options)
        trainer = GRPOTrainer(MODEL, repeated, config, *make_rows(), callbacks=[StopAtTarget()])
        trainer.train()
    times = [step["step_time"] for step in trainer.state.log_history if "step_time" in step]
    reached = "" if len(times) < MAX_STEPS else ", without reaching it"
    print(f"seed {seed}, draw_by_signal={by_signal}: {sum(times):.0f} s, {len(times)} steps{reached}", flush=True)
    return sum(times)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", type=float, default=0.8)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    options = parser.parse_args()
    pairs = [[time_to_reward(options.target, seed, each) for each in (False, True)] for seed in options.seeds]
    plain, by_signal = map(fmean, zip(*pairs))
    print(f"Drawing by signal takes {by_signal / plain:.2f} of the time: {by_signal:.0f} s against {plain:.0f} s.")
