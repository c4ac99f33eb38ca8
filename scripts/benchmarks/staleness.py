"""What max_staleness gains and costs. Run it from the repository's root. Each run has a process of its own.

python scripts/benchmarks/staleness.py slow-judge     ten quickstart steps with a slow async reward
python scripts/benchmarks/staleness.py vllm-overlap   `lora`, with a real vLLM server on another core; needs GSM8K
python scripts/benchmarks/staleness.py learning       the quickstart at staleness 0 and 2, for three seeds
"""

import argparse
import asyncio
import multiprocessing
import os
import runpy
import tempfile
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from itertools import batched, count
from pathlib import Path
from statistics import fmean

import yaml
from workloads import HEADLINE, LEARNING_RATE, MODEL, rows, varied_reward

GROUP = 8
SEEDS = (1, 2, 3)


def in_own_process(function, *arguments, **keywords):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments, **keywords).result()


def train(model, reward, dataset, **options):
    """The steps' metrics, and the last evaluation's."""
    from llmrl import GRPOConfig, GRPOTrainer

    with tempfile.TemporaryDirectory() as folder, redirect_stdout(None):
        trainer = GRPOTrainer(model, reward, GRPOConfig(**options | {"output_dir": folder, "save_steps": 0}), dataset)
        trainer.train()
    history = trainer.state.log_history
    return [step for step in history if "step_time" in step], history[-1]


def quickstart(delays, **changes):
    """`delays` gives the seconds for which the reward waits, from a group's number and its replies' ids."""
    recipe, numbers = yaml.safe_load(Path("recipes/addition_grpo.yaml").read_text()), count(1)
    correct = runpy.run_path("recipes/addition.py")["correct"]

    async def judge(texts, total, truncated, completion_ids):
        await asyncio.sleep(max([delays(next(numbers), group) for group in batched(completion_ids, GROUP)]))
        return correct(texts, total, truncated)

    model, _, dataset = (recipe.pop(name) for name in ("model", "reward_funcs", "train_dataset"))
    return train(model, judge, dataset, **recipe | changes)


def one_in_ten_is_slow(number, group):
    return 1 if number % 10 else 10


def longer_is_slower(number, group):
    return 0.03 * max(map(len, group))


def no_delay(number, group):
    return 0


def total(steps, *names):
    return sum(step[name] for step in steps for name in names)


def waits(steps):
    seconds = total(steps, "step_time")
    shares = {
        side: sum(step[f"wait_time/{side}"] * step["step_time"] for step in steps) / seconds
        for side in ("trainer", "sampler")
    }
    return ", ".join(f"the {side} waited {share:.0%}" for side, share in shares.items())


def slow_judge(options):
    seconds = {}
    for staleness in (0, 2):
        steps, _ = in_own_process(quickstart, one_in_ten_is_slow, max_steps=10, eval_size=None, max_staleness=staleness)
        seconds[staleness], tokens = total(steps, "step_time"), total(steps, "completions/tokens")
        print(f"Staleness {staleness}: {seconds[staleness]:.1f} s for {tokens} tokens; {waits(steps)}.", flush=True)
    print(f"{seconds[0] / seconds[2]:.2f} times as fast.")


def lora_through(url, core, steps, **options):
    os.sched_setaffinity(0, {core})
    os.environ["OMP_NUM_THREADS"] = "1"
    work = HEADLINE["lora"]
    options |= {"prompts_per_step": work.prompts, "num_generations": work.generations, "beta": work.beta}
    options |= {"use_peft": True, "learning_rate": LEARNING_RATE, "shuffle_dataset": False, "max_steps": steps}
    return train(MODEL, varied_reward, rows(work, steps), vllm_server_base_url=url, **options)[0]


def vllm_overlap(options):
    real_server = runpy.run_path("scripts/vllm/check.py")["real_server"]
    server_core, trainer_core = sorted(os.sched_getaffinity(0))[:2]
    os.sched_setaffinity(0, {server_core})
    os.environ["CORES"] = str(server_core)

    def per_token(steps, *names):
        return 1000 * total(steps, *names) / total(steps, "completions/tokens")

    with tempfile.TemporaryDirectory() as folder, real_server(Path(folder, "server.log")) as url:
        length = {"max_completion_length": options.max_tokens}
        # At staleness 0 the sides take turns, which gives each one's own time. The first step warms up.
        in_turn = in_own_process(lora_through, url, trainer_core, options.steps_in_turn + 1, **length)[1:]
        server = per_token(in_turn, "time/rollout")
        trainer = per_token(in_turn, "step_time") - server
        print(f"Milliseconds a token, in turn: the server {server:.2f}, the trainer {trainer:.2f}.", flush=True)
        steps = in_own_process(lora_through, url, trainer_core, options.steps or 8, max_staleness=1, **length)
    print("Seconds for each step at staleness 1:", *(f"{step['step_time']:.1f}" for step in steps))
    # The first step also samples for the second, and the last samples for none.
    for name, part in (("All steps", steps), ("Without the first and last", steps[1:-1])):
        both = per_token(part, "step_time")
        print(f"{name}: {both:.2f} ms a token, {both / max(server, trainer):.2f} x the slower side; {waits(part)}.")


def learning(options):
    """Sampling ahead meets a reward that is slower on longer replies. At staleness 0, a delay changes nothing."""
    results, length = {0: [], 2: []}, {"max_steps": options.steps} if options.steps else {}
    for seed in SEEDS:
        for staleness, delays in ((2, longer_is_slower), (0, no_delay)):
            steps, evaluation = in_own_process(quickstart, delays, seed=seed, max_staleness=staleness, **length)
            lengths = fmean(step["completions/mean_length"] for step in steps)
            results[staleness].append((evaluation["eval_reward"], evaluation["eval_completions/mean_length"], lengths))
            print(f"Seed {seed}, staleness {staleness}: {described(*results[staleness][-1])}", flush=True)
    for staleness, own in results.items():
        print(f"Mean at staleness {staleness}: {described(*map(fmean, zip(*own)))}")


def described(accuracy, held_out_length, trained_length):
    return f"{accuracy:.1%} held out; replies of {held_out_length:.1f} tokens there, {trained_length:.1f} in training"


if __name__ == "__main__":
    benchmarks = {"slow-judge": slow_judge, "vllm-overlap": vllm_overlap, "learning": learning}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("benchmark", choices=benchmarks)
    parser.add_argument("--steps", type=int, help="of learning (the recipe's), or of vllm-overlap at staleness 1 (8)")
    parser.add_argument("--steps-in-turn", type=int, default=2, help="... and at staleness 0, after one to warm up")
    parser.add_argument("--max-tokens", type=int, default=HEADLINE["lora"].max_tokens, help="in each of its replies")
    given = parser.parse_args()
    benchmarks[given.benchmark](given)
