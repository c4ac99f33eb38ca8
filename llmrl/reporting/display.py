"""Progress on the terminal: a live bar there, and plain lines anywhere else."""

from collections import deque
from collections.abc import Mapping
from datetime import timedelta
from statistics import fmean
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn
from rich.table import Column

_COLUMNS = {
    "length": ("completions/mean_length", ".0f"),
    "truncated": ("completions/clipped_ratio", ".0%"),
    "entropy": ("entropy", ".2f"),
    "kl": ("kl", ".3g"),
    "explained": ("explained_variance", ".2f"),
}


def printable(text: str) -> str:
    """Control characters spelled out, so that no model or dataset can drive the terminal."""
    return "".join(char if char.isprintable() or char == "\n" else ascii(char)[1:-1] for char in text)


class Display:
    def __init__(self, enabled: bool = True) -> None:
        self._console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True, quiet=not enabled)
        self._bar: Progress | None = None
        self._durations: deque[float] = deque(maxlen=10)

    def say(self, text: str, style: str | None = None) -> None:
        self._console.print(printable(text), style=style)

    def warn(self, text: str) -> None:
        self.say(f"Warning: {text}", style="yellow")

    def step(self, metrics: Mapping[str, Any], total: int) -> None:
        step, reward = metrics["step"], metrics["reward"]
        self._durations.append(metrics["step_time"])
        left = timedelta(seconds=round(fmean(self._durations) * (total - step)))
        lead = f"reward {'-' if reward is None else format(reward, '.3f')}  {left} left  step {step}/{total}"
        rest = "  ".join(f"{label} {metrics[key]:{form}}" for label, (key, form) in _COLUMNS.items() if key in metrics)
        if not self._console.is_interactive:
            self.say(f"{lead}  {rest}  {metrics['step_time']:.1f} s")
            return
        if self._bar is None:
            columns = (
                TextColumn("{task.description}", style="bold", markup=False),
                BarColumn(bar_width=12),
                TextColumn("{task.fields[rest]}", markup=False, table_column=Column(ratio=1, no_wrap=True)),
            )
            self._bar = Progress(*columns, console=self._console, auto_refresh=False, expand=True)
            self._bar.add_task(lead, total=total, rest=rest)
            self._bar.start()
        self._bar.update(self._bar.task_ids[0], description=lead, completed=step, rest=rest, refresh=True)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.stop()
            self._bar = None
