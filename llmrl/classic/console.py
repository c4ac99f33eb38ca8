"""What `llmrl classic` shows in the terminal."""

import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from datetime import timedelta
from statistics import fmean

import gymnasium as gym
import numpy as np

from llmrl.classic.config import Config, NeuralConfig, TabularConfig
from llmrl.classic.environments import make_mdp
from llmrl.classic.result import History, Progress, Result
from llmrl.progress import Screen

_RECENT_EPISODES = 50
_SECONDS_BETWEEN_LINES = 5
_SAMPLED_STARTS = 200


@contextmanager
def progress_bar(title: str, config: Config) -> Iterator[Progress]:
    """A live bar in a terminal, and a line every few seconds in a log."""
    with closing(Screen(stderr=True, transient=True)) as screen:
        interval = 0.1 if screen.is_live else _SECONDS_BETWEEN_LINES
        started = shown = time.monotonic()

        def show(history: History) -> None:
            nonlocal shown
            if time.monotonic() < shown + interval:
                return
            shown = time.monotonic()
            completed, total, status = _status(history, config)
            if total is not None:
                left = (shown - started) * max(total - completed, 0) / completed
                status = f"{timedelta(seconds=round(left))} left, {status}"
            screen.progress(title, status, completed, total)

        yield show


def _status(history: History, config: Config) -> tuple[int, int | None, str]:
    if isinstance(config, NeuralConfig):
        unit, completed, total = "step", history.total_steps, config.total_steps
    elif isinstance(config, TabularConfig):
        unit, completed, total = "episode", len(history.returns), config.episodes
    else:
        return 0, None, f"iteration {len(history.residuals):,}, Bellman error {history.residuals[-1]:.2g}"
    if curve := history.value_curve():
        name, values = curve
        metrics = {name: values[-1]}
    else:
        metrics = {"return": fmean(history.returns[-_RECENT_EPISODES:]), **history.latest_metrics()}
    return completed, total, f"{unit} {completed:,}/{total:,}, {_listed(metrics)}"


def _listed(metrics: dict[str, float]) -> str:
    return ", ".join(f"{name.replace('_', ' ')} {value:.4g}" for name, value in metrics.items())


def describe_learning(history: History) -> str | None:
    """The figures that the progress line ended on, since a short run shows no such line."""
    if history.value_errors:
        return f"root-mean-square error of the values: {history.value_errors[-1]:.3g}"
    return f"last update: {_listed(history.latest_metrics())}" if history.updates else None


def describe_start_value(result: Result, env: gym.Env, seed: int) -> str:
    """Exact for a planner, which has the start distribution. A learner's values are averaged over sampled starts."""
    if result.history.residuals:
        return f"start value: {make_mdp(env).start @ result.values:.6f}"
    env.reset(seed=seed)
    return f"estimated start value: {fmean(result.value_of(env.reset()[0]) for _ in range(_SAMPLED_STARTS)):.4g}"


def describe_returns(returns: np.ndarray) -> str:
    return f"return over {len(returns)} episodes: mean {returns.mean():.4g}, standard deviation {returns.std():.3g}"
