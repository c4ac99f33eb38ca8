"""`llmrl classic`: run a tabular or control algorithm, or evaluate a policy that one saved."""

import argparse
import inspect
import os
import re
import time
from dataclasses import fields
from pathlib import Path
from typing import Any, NamedTuple

from jsonargparse import ArgumentParser, Namespace

from llmrl import classic
from llmrl.classic import config as configs
from llmrl.errors import UsageError
lazy from llmrl.classic.console import describe_learning, describe_returns, describe_start_value, progress_bar
lazy from llmrl.classic.environments import gamma_for
lazy from llmrl.classic.run_folder import prepare_folder, write_run


class Algorithm(NamedTuple):
    config: type[configs.Config]
    summary: str
    predicts: bool = False  # finds the values of a given policy, not a better policy


# Each runs the function in llmrl.classic that has its name, with underscores.
ALGORITHMS = {
    "policy-evaluation": Algorithm(configs.PlanningConfig, "a policy's values, from the model", True),
    "policy-iteration": Algorithm(configs.PolicyIterationConfig, "evaluate and improve in turn, from the model"),
    "value-iteration": Algorithm(configs.PlanningConfig, "optimal values, from the model"),
    "monte-carlo-prediction": Algorithm(configs.MonteCarloConfig, "a policy's values, as mean returns", True),
    "monte-carlo-control": Algorithm(configs.MonteCarloControlConfig, "epsilon-greedy control from returns"),
    "off-policy-prediction": Algorithm(configs.OffPolicyConfig, "a policy's values, by importance sampling", True),
    "off-policy-control": Algorithm(configs.OffPolicyConfig, "greedy control, by importance sampling"),
    "td-zero": Algorithm(configs.TDConfig, "a policy's values, from one-step targets", True),
    "n-step-td": Algorithm(configs.NStepTDConfig, "a policy's values, from n-step targets", True),
    "td-lambda": Algorithm(configs.TDLambdaConfig, "a policy's values, with eligibility traces", True),
    "sarsa": Algorithm(configs.TDControlConfig, "on-policy TD control"),
    "q-learning": Algorithm(configs.TDControlConfig, "off-policy TD control"),
    "dqn": Algorithm(configs.DQNConfig, "Q-learning with a network, replay and a target network"),
    "reinforce": Algorithm(configs.ReinforceConfig, "the policy gradient, with or without a baseline"),
    "actor-critic": Algorithm(configs.ActorCriticConfig, "the policy gradient with a critic's advantages"),
    "ppo": Algorithm(configs.PPOConfig, "actor-critic that reuses each rollout within a trust region"),
    "grpo": Algorithm(configs.GRPOConfig, "PPO with groups of episodes in place of a critic"),
}
_EVALUATE = "score a saved policy"
_SETTINGS_FILE = "config.yaml"


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="llmrl classic", description="Tabular and control algorithms.")
    commands = parser.add_subparsers(dest="command", required=True, metavar="ALGORITHM")
    for name, algorithm in ALGORITHMS.items():
        commands.add_parser(name, help=algorithm.summary)
    commands.add_parser("evaluate", help=_EVALUATE)
    command = parser.parse_args(argv[:1]).command
    if command == "evaluate":
        _evaluate(_evaluation_parser().parse_args(argv[1:]))
    else:
        _train(command, argv[1:])


def _common_parser(command: str, summary: str) -> ArgumentParser:
    parser = ArgumentParser(prog=f"llmrl classic {command}", description=summary)
    parser.add_argument("--env", type=str, required=True, help="A gymnasium id, gridworld or random-walk.")
    parser.add_argument("--env_kwargs", type=dict[str, Any], default={}, help="Such as '{is_slippery: false}'.")
    parser.add_argument("--max_episode_steps", type=int | None, help="By default the environment's own, or else 1000.")
    parser.add_argument("--seed", type=int, default=0, help="The same seed gives the same result.")
    parser.add_argument("--eval_episodes", type=int, default=100, help="Episodes that the policy is scored on.")
    return parser


def _training_parser(name: str) -> ArgumentParser:
    algorithm = ALGORITHMS[name]
    parser = _common_parser(name, algorithm.summary)
    parser.add_argument("--config", action="config", help=f"A file of options, such as a run's {_SETTINGS_FILE}.")
    parser.add_argument("--output_dir", type=str | None, help="By default runs/classic/ALGORITHM-ENV-SEED.")
    parser.add_argument("--overwrite", action="store_true", help="Replace a run that is already in output_dir.")
    if algorithm.predicts:
        parser.add_argument(
            "--policy",
            type=str | None,
            help="What a prediction method evaluates: a tabular run's folder. By default, random actions.",
        )
    for field in fields(algorithm.config):
        parser.add_argument(f"--{field.name}", type=field.type, default=field.default, help=field.metadata["help"])
    return parser


def _evaluation_parser() -> ArgumentParser:
    parser = _common_parser("evaluate", _EVALUATE)
    parser.add_argument("folder", type=str, help="The folder that holds policy.json and policy.safetensors.")
    parser.add_argument("--sample", action="store_true", help="Sample actions instead of taking the most likely.")
    return parser


def _train(name: str, argv: list[str]) -> None:
    algorithm, parser = ALGORITHMS[name], _training_parser(name)
    args = parser.parse_args(argv)
    config = algorithm.config(**{field.name: args[field.name] for field in fields(algorithm.config)})
    folder = Path(args.output_dir or f"runs/classic/{name}-{re.sub(r'[/:]', '-', args.env)}-{args.seed}")
    if not args.overwrite and folder.is_dir() and any(folder.iterdir()):
        raise UsageError(f"{folder} is not empty; choose another --output_dir or pass --overwrite")
    env = _make_env(args)
    if isinstance(config, configs.TableConfig):
        args.gamma = gamma_for(env, config, predicts=algorithm.predicts)  # so that the run's folder records it
    function = getattr(classic, name.replace("-", "_"))
    options: dict[str, Any] = {"seed": args.seed} if "seed" in inspect.signature(function).parameters else {}
    if args.get("policy") is not None:
        options["policy"] = classic.load_policy(args.policy)
    prepare_folder(folder)
    title, started = f"{name} on {args.env}", time.perf_counter()
    with progress_bar(title, config) as progress:
        result = function(lambda: _make_env(args), config, progress=progress, **options)
    print(f"{title} took {time.perf_counter() - started:.1f} s")

    write_run(folder, result, env, title)
    # A file that held these two would let a repeat replace this run unasked.
    args.pop("output_dir"), args.pop("overwrite")
    (folder / _SETTINGS_FILE).write_text(parser.dump(args))
    print(f"saved to {folder}")
    if learning := describe_learning(result.history):
        print(learning)
    if result.values is not None:
        print(describe_start_value(result, env, args.seed))
    print(
        describe_returns(classic.evaluate(result.policy, env, args.eval_episodes, args.seed, sample=algorithm.predicts))
    )


def _evaluate(args: Namespace) -> None:
    env = _make_env(args)
    policy = classic.load_policy(args.folder)
    print(describe_returns(classic.evaluate(policy, env, args.eval_episodes, args.seed, sample=args.sample)))


def _make_env(args: Namespace) -> Any:
    if args.seed < 0 or args.eval_episodes < 1:
        raise UsageError(
            f"seed must be at least 0 and eval_episodes at least 1, not {args.seed} and {args.eval_episodes}"
        )
    # Read when numpy and torch are first imported. These networks are too small to gain from more threads.
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    return classic.make_env(args.env, args.max_episode_steps, **args.env_kwargs)
