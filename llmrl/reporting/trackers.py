"""Experiment trackers. A resumed run goes on in the same tracked run."""

import importlib.util
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

lazy import trackio
lazy import wandb
lazy from torch.utils.tensorboard import SummaryWriter

from llmrl.errors import UsageError


@dataclass(frozen=True)
class TrackedRun:
    folder: Path
    name: str
    run_id: str
    finished_steps: int
    settings: Mapping[str, Any]  # without secrets


class _Tracker(NamedTuple):
    log: Callable[[dict[str, float], int], Any]
    close: Callable[[], Any]


def _tensorboard(run: TrackedRun) -> _Tracker:
    # Steps that a killed run logged past its checkpoint are about to be taken again.
    writer = SummaryWriter(
        run.folder / "tensorboard", purge_step=run.finished_steps + 1 if run.finished_steps else None
    )
    flat = {name: value if isinstance(value, int | float) else str(value) for name, value in run.settings.items()}
    writer.add_hparams(flat, {}, run_name="settings")

    def log(numbers: dict[str, float], step: int) -> None:
        for name, value in numbers.items():
            writer.add_scalar(name, value, step)
        writer.flush()

    return _Tracker(log, writer.close)


def _wandb(run: TrackedRun) -> _Tracker:
    # Its metadata would hold the command line, with any key that was typed there.
    settings = wandb.Settings(x_disable_meta=True)
    tracked = wandb.init(project="llmrl", name=run.name, id=run.run_id, resume="allow", settings=settings)
    tracked.config.update(dict(run.settings), allow_val_change=True)
    # Its own count of steps only grows, so it would drop those that are taken again after a kill.
    tracked.define_metric("*", step_metric="step")
    return _Tracker(lambda numbers, step: tracked.log({**numbers, "step": step}), tracked.finish)


def _trackio(run: TrackedRun) -> _Tracker:
    name = f"{run.name}-{run.run_id}"
    tracked = trackio.init(project="llmrl", name=name, resume="allow", config=dict(run.settings))
    return _Tracker(tracked.log, tracked.finish)


_STARTERS = {"tensorboard": _tensorboard, "wandb": _wandb, "trackio": _trackio}


def _names(report_to: str | Sequence[str]) -> list[str]:
    return [name for name in ([report_to] if isinstance(report_to, str) else report_to) if name != "none"]


def require_installed(report_to: str | Sequence[str]) -> None:
    for name in _names(report_to):
        if importlib.util.find_spec(name) is None:
            raise UsageError(f"report_to names {name}, which is not installed. Run `pip install {name}`.")


class Trackers:
    def __init__(self, report_to: str | Sequence[str]) -> None:
        self._names = _names(report_to)
        self._open: list[_Tracker] = []

    def start(self, run: TrackedRun) -> None:
        for name in self._names:
            self._open.append(_STARTERS[name](run))

    def log(self, metrics: Mapping[str, Any], step: int) -> None:
        numbers = {key: value for key, value in metrics.items() if isinstance(value, int | float) and key != "step"}
        for tracker in self._open:
            tracker.log(numbers, step)

    def close(self) -> None:
        while self._open:
            self._open.pop().close()
