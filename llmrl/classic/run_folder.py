"""The files that `llmrl classic` leaves behind."""

import csv
from collections.abc import Iterable, Sequence
from pathlib import Path
from tempfile import TemporaryFile

import gymnasium as gym
import numpy as np

from llmrl.classic.plots import grid_of, plot_grid, plot_learning_curve
from llmrl.classic.result import Result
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
    if history.residuals:
        _write_csv(folder / "history.csv", ["iteration", "residual"], enumerate(history.residuals, 1))
    else:
        _write_csv(folder / "history.csv", ["step", "return"], zip(history.steps, history.returns))
    plot_learning_curve(history, title).savefig(folder / "learning_curve.png")

    # Not every run writes these two, and an overwritten run's must not pass for this one's.
    values_file, grid_file = folder / "values.csv", folder / "grid.png"
    values_file.unlink(missing_ok=True)
    grid_file.unlink(missing_ok=True)
    if isinstance(result.values, np.ndarray):
        _write_csv(values_file, ["state", "value"], enumerate(result.values.tolist()))
    if grid_of(env) is not None:
        plot_grid(result, env, title).savefig(grid_file)


def _write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[float]]) -> None:
    with path.open("w", newline="") as file:
        csv.writer(file, lineterminator="\n").writerows([header, *rows])
