"""What `llmrl classic` shows in the terminal."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

import gymnasium as gym
import numpy as np
from rich import progress as bars
from rich.console import Console

from llmrl.classic.config import Config, NeuralConfig, TabularConfig
from llmrl.classic.environments import make_mdp
from llmrl.classic.result import History, Progress, Result

_RECENT_EPISODES = 50
_SECONDS_BETWEEN_LINES = 5
_SAMPLED_STARTS = 200


@contextmanager
def progress_bar(title: str, config: Config) -> Iterator[Progress]:
    """A live bar in a terminal, and a line every few seconds in a log."""
    console = Console(stderr=True)
    columns = bars.BarColumn(), bars.TimeRemainingColumn(), bars.TextColumn("{task.fields[status]}")
    interval = 0.1 if console.is_terminal else _SECONDS_BETWEEN_LINES
    with bars.Progress(title, *columns, console=console, transient=True, disable=not console.is_terminal) as bar:
        task, due = bar.add_task(title, total=None, status=""), time.monotonic() + interval

        def show(history: History) -> None:
            nonlocal due
            if time.monotonic() < due:
                return
            due = time.monotonic() + interval
            completed, total, status = _status(history, config)
            bar.update(task, completed=completed, total=total, status=status)
            if not console.is_terminal:
                console.out(status)

        yield show


def _status(history: History, config: Config) -> tuple[int, int | None, str]:
    if isinstance(config, NeuralConfig):
        unit, completed, total = "step", history.total_steps, config.total_steps
    elif isinstance(config, TabularConfig):
        unit, completed, total = "episode", len(history.returns), config.episodes
    else:
        return 0, None, f"iteration {len(history.residuals):,}, Bellman error {history.residuals[-1]:.2g}"
    recent = np.mean(history.returns[-_RECENT_EPISODES:])
    return completed, total, f"{unit} {completed:,}/{total:,}, return {recent:.4g}"


def describe_start_value(result: Result, env: gym.Env, seed: int) -> str:
    """Exact for a planner, which has the start distribution. A learner's values are averaged over sampled starts."""
    if result.history.residuals:
        return f"start value: {make_mdp(env).start @ result.values:.6f}"
    env.reset(seed=seed)
    value = result.values if callable(result.values) else lambda start: result.values[result.policy.spaces.state(start)]
    return f"estimated start value: {np.mean([value(env.reset()[0]) for _ in range(_SAMPLED_STARTS)]):.4g}"


def describe_returns(returns: np.ndarray) -> str:
    return f"return over {len(returns)} episodes: mean {returns.mean():.4g}, standard deviation {returns.std():.3g}"
