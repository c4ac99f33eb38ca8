"""What a training run says on the terminal."""

import json
from collections import deque
from collections.abc import Mapping
from datetime import timedelta
from statistics import fmean
from typing import Any

from llmrl.progress import Screen

_COLUMNS = {
    "teacher KL": ("teacher_kl", ".3g"),
    "length": ("completions/mean_length", ".0f"),
    "truncated": ("completions/clipped_ratio", ".0%"),
    "entropy": ("entropy", ".2f"),
    "kl": ("kl", ".3g"),
    "explained": ("explained_variance", ".2f"),
}


def printable(text: str) -> str:
    """Control characters spelled out, so that no model or dataset can drive the terminal."""
    return "".join(char if char.isprintable() or char == "\n" else ascii(char)[1:-1] for char in text)


def shortened(text: str, limit: int) -> str:
    """Its start and its end."""
    return text if len(text) <= limit else f"{text[: limit // 2]} [...] {text[-limit // 2 :]}"


def call_text(call: Mapping[str, Any]) -> str:
    """One of a message's `tool_calls`."""
    return f"{call['function']['name']}({json.dumps(call['function']['arguments'], ensure_ascii=False)})"


class Display:
    def __init__(self, enabled: bool = True) -> None:
        self._screen = Screen(enabled=enabled)
        self._durations: deque[float] = deque(maxlen=10)

    def say(self, text: str, style: str | None = None) -> None:
        self._screen.say(printable(text), style)

    def warn(self, text: str) -> None:
        self.say(f"Warning: {text}", style="yellow")

    def step(self, metrics: Mapping[str, Any], total: int) -> None:
        step, reward = metrics["step"], metrics.get("reward")
        self._durations.append(metrics["step_time"])
        left = timedelta(seconds=round(fmean(self._durations) * (total - step)))
        lead = f"{left} left  step {step}/{total}"
        if "reward" in metrics:
            lead = f"reward {'-' if reward is None else format(reward, '.3f')}  {lead}"
        rest = "  ".join(f"{label} {metrics[key]:{form}}" for label, (key, form) in _COLUMNS.items() if key in metrics)
        self._screen.progress(lead, f"{rest}  {metrics['step_time']:.1f} s", step, total)

    def close(self) -> None:
        self._screen.close()
