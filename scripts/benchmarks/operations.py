"""Times what surrounds the training step, on SmolLM2-135M-Instruct. Commands include their start-up."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, redirect_stdout
from pathlib import Path

import psutil
from transformers import TrainerCallback
from workloads import MODEL, reward_model, varied_reward

import llmrl

QUICKSTART = ["--config", "recipes/addition_grpo.yaml"]


def say(text):
    print(text, file=sys.__stdout__, flush=True)


@contextmanager
def timed(label):
    started = time.perf_counter()
    yield
    say(f"{label}: {time.perf_counter() - started:.2f} s")


def command(label, *arguments, code=0):
    with timed(label):
        finished = subprocess.run(["llmrl", *map(str, arguments)], capture_output=True, text=True)
    if finished.returncode != code:
        sys.exit(finished.stderr)


def small_trainer(folder, model=MODEL, rows=None, callbacks=None, **settings):
    settings = {"max_steps": 1, "prompts_per_step": 2, "num_generations": 4, "max_completion_length": 8, **settings}
    rows = rows or [{"prompt": f"Count up from {n}." * (1 + n % 5)} for n in range(100)]
    config = llmrl.GRPOConfig(output_dir=str(folder), **settings)
    return llmrl.GRPOTrainer(model, varied_reward, config, rows, callbacks=callbacks)


def parsing(folder):
    command("llmrl --help", "--help")
    command("llmrl grpo --help", "grpo", "--help")
    command("a mistyped option", "grpo", "--learning_rat", 1, code=2)


def evaluation(folder):
    for prompts in (100, 1000):
        command(f"llmrl eval on {prompts} prompts", "eval", *QUICKSTART, "--eval_size", prompts)


def judging(folder):
    reward_model("auto").save_pretrained(folder)
    judge = llmrl.RewardModel(str(folder), MODEL)
    for groups in (4, 40):
        prompts = [f"{n // 8}" + " word" * 200 for n in range(8 * groups)]
        with timed(f"a reward model on {groups} x 8 replies of 50 tokens to prompts of 200"):
            judge(prompts, [f" {n % 8}" + " more" * 48 for n in range(8 * groups)])


def checkpoints(folder):
    class TimeSaving(TrainerCallback):
        def on_log(self, *args, **kwargs):
            self._started = time.perf_counter()

        def on_save(self, *args, **kwargs):
            say(f"saving a checkpoint: {time.perf_counter() - self._started:.2f} s")

    class TimeLoading(TrainerCallback):
        def on_train_begin(self, *args, **kwargs):
            say(f"loading it: {time.perf_counter() - started:.2f} s")

    small_trainer(folder, callbacks=[TimeSaving()]).train()
    trainer, started = small_trainer(folder, callbacks=[TimeLoading()]), time.perf_counter()
    trainer.train(resume_from_checkpoint=True)


def export(folder):
    small_trainer(folder / "run", use_peft=True).train()
    command("llmrl export of an adapter", "export", folder / "run", folder / "merged")


def report(folder):
    small_trainer(folder).train()
    for log in (folder / "metrics.jsonl", folder / "completions.jsonl"):
        line = json.loads(log.read_text())
        log.write_text("".join(json.dumps(line | {"step": step}) + "\n" for step in range(1, 10_001)))
    command("llmrl report on 10,000 steps", "report", folder)


def rows(folder):
    for count in (100_000, 1_000_000):
        file = folder / f"{count}.jsonl"
        file.write_text("".join(f'{{"prompt": "What is {n} + 1?", "answer": {n + 1}}}\n' for n in range(count)))
        with timed(f"a trainer and its first step on {count:,} rows"):
            small_trainer(folder / str(count), rows=str(file), save_steps=0).train()


def memory(folder):
    class Watch(TrainerCallback):
        def on_step_end(self, args, state, *others, **kwargs):
            if state.global_step in (10, 50, 100, 150, 200):
                say(f"distilgpt2's memory after step {state.global_step}: {psutil.Process().memory_info().rss:,} B")

    small_trainer(folder, "distilbert/distilgpt2", callbacks=[Watch()], max_steps=200, learning_rate=1e-6).train()


PARTS = {part.__name__: part for part in (parsing, evaluation, judging, checkpoints, export, report, rows, memory)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(PARTS), help=f"any of {', '.join(PARTS)}")
    os.chdir(Path(__file__).resolve().parents[2])
    for name in parser.parse_args().parts:
        with tempfile.TemporaryDirectory() as scratch, redirect_stdout(sys.stderr):
            PARTS[name](Path(scratch))
