"""Pictures of a run. They are plain matplotlib figures, made without pyplot, so they need no display."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from gymnasium.envs.toy_text import CliffWalkingEnv, FrozenLakeEnv
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from llmrl.classic.environments import EnvLike, make_env
from llmrl.classic.examples import GRID_MOVES
from llmrl.classic.mdp import MDP, MDPEnv
from llmrl.classic.result import History, Result
from llmrl.classic.tabular.policy import TabularPolicy
from llmrl.errors import UsageError

_MAX_LABELLED_CELLS = 400


def running_mean(values: Sequence[float], window: int) -> np.ndarray:
    """The mean of the last `window` values at each point, and of all of them before there are that many."""
    totals = np.cumsum(values, dtype=float)
    totals[window:] = totals[window:] - totals[:-window]
    return totals / np.minimum(np.arange(1, len(totals) + 1), window)


def plot_learning_curve(history: History, title: str = "") -> Figure:
    """Returns against environment steps, or a planner's Bellman error against iterations."""
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    if history.residuals:
        axes.plot(range(1, len(history.residuals) + 1), history.residuals, marker=".")
        axes.set_yscale("symlog", linthresh=1e-10)  # a log axis with room for an error of exactly 0
        axes.set(xlabel="iteration", ylabel="largest Bellman error", ylim=(0, None))
    else:
        window = min(100, max(1, len(history.returns) // 20))
        axes.plot(history.steps, history.returns, ".", color="C0", alpha=0.2, markersize=3, label="episode")
        axes.plot(history.steps, running_mean(history.returns, window), color="C1", label=f"mean of {window}")
        axes.set(xlabel="environment steps", ylabel="return")
        axes.legend(loc="lower right")
    axes.set_title(title)
    return figure


class Grid(NamedTuple):
    shape: tuple[int, int]
    moves: Sequence[tuple[int, int]]  # each action's direction, as (rows, columns)
    occupied: np.ndarray  # [states], bool: false for holes, cliffs and goals, where no action is ever taken


def grid_of(env: EnvLike) -> Grid | None:
    """The layout of FrozenLake, CliffWalking or an MDP with a `grid_shape`, and None for anything else."""
    env = make_env(env)
    inner: Any = env.unwrapped
    if isinstance(inner, FrozenLakeEnv):
        shape, moves = (inner.nrow, inner.ncol), GRID_MOVES[::-1]
    elif isinstance(inner, CliffWalkingEnv):
        shape, moves = inner.shape, GRID_MOVES
    elif isinstance(inner, MDPEnv) and inner.mdp.grid_shape is not None:
        shape, moves = inner.mdp.grid_shape, GRID_MOVES
    else:
        return None
    mdp = MDP.from_env(env)
    return Grid(shape, moves, (mdp.start > 0) | (mdp.transitions.sum(0) > 0))


def plot_grid(result: Result, env: EnvLike, title: str = "") -> Figure:
    """Each cell's value as a colour and a number, with arrows for the policy's likeliest actions."""
    grid = grid_of(env)
    if grid is None:
        raise UsageError("only FrozenLake, CliffWalking and MDPs with a grid_shape can be drawn as a grid")
    rows, columns = grid.shape
    states = np.arange(rows * columns)
    values = np.array([result.values(state) for state in states]) if callable(result.values) else result.values
    shown = np.where(grid.occupied, 0.0 if values is None else values, np.nan).reshape(grid.shape)

    cell = min(0.8, 12 / max(grid.shape))
    figure = Figure(figsize=(cell * columns + 1.5, cell * rows + 0.8), layout="constrained")
    axes = figure.subplots()
    image = axes.imshow(shown, cmap="summer")
    axes.set(title=title, xticks=[], yticks=[], facecolor="0.3")
    if values is not None:
        figure.colorbar(image, label="value")
    if len(states) <= _MAX_LABELLED_CELLS:
        for state in states[grid.occupied]:
            _label_cell(axes, grid, state, result.policy, "" if values is None else f"{values[state]:.3g}")
    return figure


def _label_cell(axes: Axes, grid: Grid, state: int, policy: Any, text: str) -> None:
    row, column = divmod(state, grid.shape[1])
    axes.text(column, row + 0.42, text, ha="center", va="bottom", fontsize=8)
    actions = [policy.act(state)]
    if isinstance(policy, TabularPolicy):
        actions = list(np.flatnonzero(policy.probabilities[state] == policy.probabilities[state].max()))
    for action in actions:
        down, right = grid.moves[action]
        axes.arrow(column, row - 0.12, 0.16 * right, 0.16 * down, head_width=0.1, head_length=0.1, color="black")
