"""One side of `time-to-reward`: run_to_reward.py (llmrl | trl) SEED

Trains on the quickstart task until the mean reward of the last five steps reaches 0.6.
"""

import random
import runpy
import sys
import tempfile
import time
from pathlib import Path
from statistics import fmean

from meter import report
from run_trl import shared_settings
from transformers import AutoTokenizer, TrainerCallback
from workloads import MODEL, Workload, peer_dtype

import llmrl

ADDITION = runpy.run_path(str(Path(__file__).parents[2] / "recipes/addition.py"))
WORK = Workload(prompts=8, generations=8, max_tokens=32)
GOAL, WINDOW, MAX_STEPS, HELD_OUT, TRL_MICRO_BATCH = 0.6, 5, 100, 200, 8


def questions(seed):
    system = {"role": "system", "content": "Answer briefly."}
    rows = [row | {"prompt": [system, {"role": "user", "content": row["prompt"]}]} for row in ADDITION["questions"]()]
    random.Random(seed).shuffle(rows)
    return rows[:HELD_OUT], rows[HELD_OUT:]


class Race(TrainerCallback):
    def __init__(self):
        self._tokenizer = AutoTokenizer.from_pretrained(MODEL)
        self.rewards = []

    def grade(self, completion_ids, total):
        texts = self._tokenizer.batch_decode(completion_ids, skip_special_tokens=True)
        return ADDITION["correct"](texts, total, [ids[-1] != self._tokenizer.eos_token_id for ids in completion_ids])

    def reward(self, completion_ids, total, **kwargs):
        grades = self.grade(completion_ids, total)
        self.rewards.append(fmean(grades))
        return grades

    @property
    def is_won(self):
        return len(self.rewards) >= WINDOW and fmean(self.rewards[-WINDOW:]) >= GOAL

    def on_train_begin(self, *args, **kwargs):
        self._started = time.perf_counter()

    def on_step_end(self, args, state, control, **kwargs):
        self.seconds = time.perf_counter() - self._started
        control.should_training_stop |= self.is_won
        print(f"step {len(self.rewards)}, {self.seconds:.0f} s: {self.rewards[-1]:.2f}", file=sys.stderr)


def make_trainer(side, seed, rows, race, folder):
    settings = {
        "output_dir": folder,
        "seed": seed,
        "learning_rate": 1e-5,
        "max_steps": MAX_STEPS,
        "shuffle_dataset": False,
        "num_generations": WORK.generations,
        "max_completion_length": WORK.max_tokens,
    }
    if side == "llmrl":
        config = llmrl.GRPOConfig(prompts_per_step=WORK.prompts, **settings)
        return llmrl.GRPOTrainer(MODEL, race.reward, config, rows, callbacks=[race])
    import trl
    from datasets import Dataset

    # Here bf16 weights make a step no faster, and most updates at this rate would round away in them.
    precision = {"bf16": peer_dtype() == "bfloat16", "model_init_kwargs": {"dtype": "float32"}}
    config = trl.GRPOConfig(**shared_settings(WORK, TRL_MICRO_BATCH, folder) | settings | precision)
    return trl.GRPOTrainer(MODEL, race.reward, config, Dataset.from_list(rows), callbacks=[race])


def held_out_score(generator, rows, race):
    groups = generator.generate([row["prompt"] for row in rows], temperature=0, max_completion_length=WORK.max_tokens)
    return fmean(race.grade([list(episode.completion_ids) for (episode,) in groups], [row["total"] for row in rows]))


def main(side, seed, folder):
    (held_out, rows), race = questions(seed), Race()
    trainer = make_trainer(side, seed, rows, race, f"{folder}/run")
    trainer.train()
    if not race.is_won:
        sys.exit(f"{side} did not reach a reward of {GOAL} in {MAX_STEPS} steps.")
    trainer.save_model(f"{folder}/model")
    score = held_out_score(llmrl.RolloutGenerator(f"{folder}/model"), held_out, race)
    report({"seconds": race.seconds, "steps": len(race.rewards), "held_out": score})


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(sys.argv[1], int(sys.argv[2]), scratch)
