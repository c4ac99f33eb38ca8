"""Pictures of a run. They are plain matplotlib figures, made without pyplot, so they need no display."""

from collections.abc import Sequence
from itertools import product
from typing import Any

import gymnasium as gym
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.image import AxesImage

from llmrl.classic.environments import EnvLike, make_env
from llmrl.classic.result import History, Result
from llmrl.classic.states import Grid, grid_of, is_blackjack
from llmrl.classic.tabular.policy import TabularPolicy
from llmrl.errors import UsageError

_MAX_LABELLED_CELLS = 400


def running_mean(values: Sequence[float], window: int) -> np.ndarray:
    """The mean of the last `window` values at each point, and of all of them before there are that many."""
    totals = np.cumsum(values, dtype=float)
    totals[window:] = totals[window:] - totals[:-window]
    return totals / np.minimum(np.arange(1, len(totals) + 1), window)


def plot_learning_curve(history: History, title: str = "") -> Figure:
    """A planner's Bellman error, a prediction method's error, or returns with each metric of the updates below."""
    metrics = list(history.latest_metrics())
    figure = Figure(figsize=(7, 4 + 1.2 * len(metrics)), layout="constrained")
    heights = [3] + [1] * len(metrics)
    axes, *panels = figure.subplots(len(heights), sharex=True, squeeze=False, height_ratios=heights).flat
    if history.residuals:
        axes.plot(range(1, len(history.residuals) + 1), history.residuals, marker=".")
        axes.set_yscale("symlog", linthresh=1e-10)  # a log axis with room for an error of exactly 0
        axes.set(xlabel="iteration", ylabel="largest Bellman error", ylim=(0, None))
    elif history.value_errors:
        axes.plot(range(1, len(history.value_errors) + 1), history.value_errors)
        axes.set(xlabel="episode", ylabel="root-mean-square error of the values", ylim=(0, None))
    elif changes := history.value_changes:
        _draw_noisy(axes, range(1, len(changes) + 1), changes)
        axes.set(xlabel="episode", ylabel="largest change in a value")
    else:
        _draw_noisy(axes, history.steps, history.returns)
        axes.set_ylabel("return")
        figure.axes[-1].set_xlabel("environment steps")
    for panel, name in zip(panels, metrics):
        panel.plot([update["step"] for update in history.updates], [update[name] for update in history.updates])
        panel.set_ylabel(name.replace("_", " "))
    axes.set_title(title)
    return figure


def _draw_noisy(axes: Axes, places: Sequence[int], values: Sequence[float]) -> None:
    window = min(100, max(1, len(values) // 20))
    axes.plot(places, values, ".", color="C0", alpha=0.2, markersize=3, label="episode")
    axes.plot(places, running_mean(values, window), color="C1", label=f"mean of {window}")
    axes.legend(loc="lower right")


def has_value_plot(result: Result, env: gym.Env) -> bool:
    return is_blackjack(env) or isinstance(result.values, np.ndarray)


def plot_values(result: Result, env: EnvLike, title: str = "") -> Figure:
    """Blackjack's values and policy by hand and dealer's card. For any other table, each state's value."""
    env = make_env(env)
    if not has_value_plot(result, env):
        raise UsageError("only Blackjack and a tabular method's values can be drawn state by state")
    figure = Figure(figsize=(8, 4), layout="constrained")
    figure.suptitle(title)
    if is_blackjack(env):
        for usable_ace, axes in enumerate(figure.subplots(1, 2)):
            image = _draw_blackjack(axes, result, usable_ace)
        if result.values is not None:
            figure.colorbar(image, ax=figure.axes, label="value")
    else:
        axes = figure.subplots()
        axes.plot(result.values, "o", markersize=4)
        axes.set(xlabel="state", ylabel="value")
    return figure


def _draw_blackjack(axes: Axes, result: Result, usable_ace: int) -> AxesImage:
    """Sums start at 12, since a lower hand can always take a card. S is stick and H is hit."""
    sums, cards, values = range(12, 22), range(1, 11), np.zeros((10, 10))
    for (row, total), (column, card) in product(enumerate(sums), enumerate(cards)):
        hand = total, card, usable_ace
        values[row, column] = 0 if result.values is None else result.value_of(hand)
        letters = "".join("SH"[action] for action in _likeliest_actions(result.policy, hand))
        axes.text(column, row, letters, ha="center", va="center", fontsize=8)
    axes.set_xticks(range(10), ["A", *map(str, cards[1:])])
    axes.set_yticks(range(10), map(str, sums))
    axes.set(xlabel="dealer's card", ylabel="player's sum", title="usable ace" if usable_ace else "no usable ace")
    return axes.imshow(values, origin="lower", cmap="summer", vmin=-1, vmax=1)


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
    for action in _likeliest_actions(policy, state):
        down, right = grid.moves[action]
        axes.arrow(column, row - 0.12, 0.16 * right, 0.16 * down, head_width=0.1, head_length=0.1, color="black")


def _likeliest_actions(policy: Any, observation: Any) -> list[int]:
    if not isinstance(policy, TabularPolicy):
        return [policy.act(observation)]
    chances = policy.probabilities[policy.spaces.state(observation)]
    return np.flatnonzero(chances == chances.max()).tolist()
