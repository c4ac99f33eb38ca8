"""Adds up the time that each phase of a step takes."""

import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager


class Stopwatch:
    def __init__(self) -> None:
        self.seconds: Counter[str] = Counter()
        self.engine_seconds = 0.0  # in which the engine had work, whatever the phase

    @contextmanager
    def timing(self, name: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.seconds[f"time/{name}"] += time.perf_counter() - start  # type: ignore[assignment]

    def metrics(self, step_time: float) -> dict[str, float]:
        """The phases, and the share of the step in which each side had to wait for the other."""
        for_groups = self.seconds["time/rollout"] + self.seconds["time/reward"]
        waits = {"trainer": for_groups / step_time, "sampler": max(1 - self.engine_seconds / step_time, 0.0)}
        return {"step_time": step_time, **self.seconds, **{f"wait_time/{side}": each for side, each in waits.items()}}
