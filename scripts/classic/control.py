"""Trains each neural method at its defaults on five seeds, and makes the table and plot in docs/classic.md.

python scripts/classic/control.py train [NAME ...]    # skips runs that are already in --folder
python scripts/classic/control.py report              # fails if a method misses its goal on two seeds or more

Set OMP_NUM_THREADS=1: more threads only slow these small networks down.
"""

import argparse
import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure

from llmrl import classic
from llmrl.classic.config import NeuralConfig
from llmrl.classic.plots import running_mean

SEEDS, SEEDS_NEEDED, EVALUATION_SEED = range(5), 4, 1000
CARTPOLE, PENDULUM = "CartPole-v1", "Pendulum-v1"
GOALS = {CARTPOLE: 475, PENDULUM: -250}


class Experiment(NamedTuple):
    learn: Callable
    config: NeuralConfig
    env: str = CARTPOLE
    must_pass: bool = True


EXPERIMENTS = {
    "dqn": Experiment(classic.dqn, classic.DQNConfig()),
    "dqn-one-step": Experiment(classic.dqn, classic.DQNConfig(n_steps=1), must_pass=False),
    "reinforce": Experiment(classic.reinforce, classic.ReinforceConfig()),
    "reinforce-baseline": Experiment(classic.reinforce, classic.ReinforceConfig(baseline=True)),
    "actor-critic": Experiment(classic.actor_critic, classic.ActorCriticConfig()),
    "ppo": Experiment(classic.ppo, classic.PPOConfig()),
    "grpo": Experiment(classic.grpo, classic.GRPOConfig()),
    "ppo-pendulum": Experiment(classic.ppo, classic.PPOConfig(), PENDULUM),
}


def train(name, seeds, folder):
    learn, config, env, _ = EXPERIMENTS[name]
    for seed in seeds:
        if not (path := folder / f"{name}-{seed}.json").exists():
            result = learn(env, config, seed)
            score = classic.evaluate(result.policy, env, seed=EVALUATION_SEED).mean()
            path.write_text(
                json.dumps({"score": score, "steps": result.history.steps, "returns": result.history.returns})
            )
            print(f"{name}, seed {seed}: {score:.1f}", flush=True)


def draw_curves(axes, name, runs):
    _, config, env, _ = EXPERIMENTS[name]
    for run in runs:
        axes.plot(np.divide(run["steps"], 1000), running_mean(run["returns"], 20), linewidth=0.8)
    axes.axhline(GOALS[env], color="gray", linestyle=":")
    axes.set(title=name, xlim=(0, config.total_steps / 1000))


def report(folder, image):
    figure, failed = Figure(figsize=(11, 5), layout="constrained"), []
    print("| Run | Environment | Steps | Return for seeds 0 to 4 | Reach the goal |\n|---|---|---|---|---|")
    for axes, (name, (_, config, env, must_pass)) in zip(figure.subplots(2, 4).flat, EXPERIMENTS.items()):
        runs = [json.loads((folder / f"{name}-{seed}.json").read_text()) for seed in SEEDS]
        passes = sum(run["score"] >= GOALS[env] for run in runs)
        scores = ", ".join(f"{run['score']:.0f}" for run in runs)
        print(f"| {name} | {env} | {config.total_steps:,} | {scores} | {passes} of {len(runs)} |")
        draw_curves(axes, name, runs)
        if must_pass and passes < SEEDS_NEEDED:
            failed.append(name)
    figure.supxlabel("thousands of environment steps")
    figure.supylabel("training return, mean of 20 episodes")
    figure.savefig(image, dpi=80)
    if failed:
        sys.exit(f"missed the goal: {', '.join(failed)}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("action", choices=["train", "report"])
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"by default all of {', '.join(EXPERIMENTS)}")
    parser.add_argument("--seeds", type=int, nargs="+", default=SEEDS, help="the seeds to train, by default 0 to 4")
    parser.add_argument("--folder", type=Path, default=Path("runs/classic-control"))
    parser.add_argument("--image", type=Path, default=Path("docs/images/classic_control.png"))
    args = parser.parse_args()
    if unknown := set(args.names) - set(EXPERIMENTS):
        parser.error(f"unknown names {sorted(unknown)}")
    if args.action == "train":
        args.folder.mkdir(parents=True, exist_ok=True)
        for name in args.names or EXPERIMENTS:
            train(name, args.seeds, args.folder)
    else:
        report(args.folder, args.image)
