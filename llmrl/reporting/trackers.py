"""Experiment trackers, through accelerate."""

import importlib.util
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from accelerate.tracking import LOGGER_TYPE_TO_CLASS

from llmrl.errors import UsageError


def _names(report_to: str | Sequence[str]) -> list[str]:
    return [name for name in ([report_to] if isinstance(report_to, str) else report_to) if name != "none"]


def require_installed(report_to: str | Sequence[str]) -> None:
    for name in _names(report_to):
        if importlib.util.find_spec(name) is None:
            raise UsageError(f"report_to names {name}, which is not installed. Run `pip install {name}`.")


class Trackers:
    def __init__(self, report_to: str | Sequence[str]) -> None:
        self._names = _names(report_to)
        self._open: list[Any] = []

    def start(self, folder: Path, config: Mapping[str, Any]) -> None:
        for name in self._names:
            kind = LOGGER_TYPE_TO_CLASS[name]
            tracker = kind("tensorboard", folder) if name == "tensorboard" else kind("llmrl", name=folder.name)
            tracker.start()
            tracker.store_init_configuration(
                {key: value if isinstance(value, int | float) else str(value) for key, value in config.items()}
            )
            self._open.append(tracker)

    def log(self, metrics: Mapping[str, Any], step: int) -> None:
        numbers = {key: value for key, value in metrics.items() if isinstance(value, int | float) and key != "step"}
        for tracker in self._open:
            tracker.log(numbers, step=step)

    def close(self) -> None:
        while self._open:
            self._open.pop().finish()
