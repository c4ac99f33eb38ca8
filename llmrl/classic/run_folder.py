"""The files that `llmrl classic` leaves behind."""

import csv
from collections.abc import Iterable, Mapping
from pathlib import Path
from tempfile import TemporaryFile

import gymnasium as gym
import numpy as np

from llmrl.classic.plots import has_value_plot, plot_grid, plot_learning_curve, plot_values
from llmrl.classic.result import History, Result
from llmrl.classic.states import grid_of, state_parts
from llmrl.classic.storage import save_policy
from llmrl.errors import UsageError


def prepare_folder(folder: Path) -> None:
    """Finds out before training, not after it, that the results cannot be written."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        TemporaryFile(dir=folder).close()
    except OSError as error:
        raise UsageError(f"cannot write to {folder}: {error.strerror}") from error


def write_run(folder: Path, result: Result, env: gym.Env, title: str) -> None:
    save_policy(result.policy, folder, overwrite=True)
    history = result.history
    _write_csv(folder / "history.csv", _history_columns(history))
    plot_learning_curve(history, title).savefig(folder / "learning_curve.png")

    # Not every run writes these, and an overwritten run's must not pass for this one's.
    for name in "updates.csv", "values.csv", "grid.png", "values.png":
        (folder / name).unlink(missing_ok=True)
    if history.updates:
        _write_csv(
            folder / "updates.csv", {name: [row[name] for row in history.updates] for name in history.updates[0]}
        )
    if isinstance(result.values, np.ndarray):
        columns = {"state": range(len(result.values)), **state_parts(env), "value": result.values}
        _write_csv(folder / "values.csv", columns)
    if grid_of(env) is not None:
        plot_grid(result, env, title).savefig(folder / "grid.png")
    elif has_value_plot(result, env):
        plot_values(result, env, title).savefig(folder / "values.png")


def _history_columns(history: History) -> dict[str, Iterable[float]]:
    if history.residuals:
        return {"iteration": range(1, len(history.residuals) + 1), "residual": history.residuals}
    columns: dict[str, Iterable[float]] = {"step": history.steps, "return": history.returns}
    if curve := history.value_curve():
        columns.update([curve])
    return columns


def _write_csv(path: Path, columns: Mapping[str, Iterable[float]]) -> None:
    with path.open("w", newline="") as file:
        csv.writer(file, lineterminator="\n").writerows([columns, *zip(*columns.values())])
