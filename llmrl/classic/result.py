"""What every algorithm returns."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from llmrl.errors import RunError, UsageError

type Progress = Callable[[History], None]


@dataclass
class History:
    """Learners record each finished episode, and planners each iteration. `progress` is called after either."""

    progress: Progress | None = field(default=None, repr=False, compare=False)
    total_steps: int = 0  # environment steps so far
    terminations: int = 0  # episodes that ended by themselves, not at the time limit
    returns: list[float] = field(default_factory=list, repr=False)  # undiscounted, exploration included
    steps: list[int] = field(default_factory=list, repr=False)  # total_steps at the end of each episode
    residuals: list[float] = field(default_factory=list, repr=False)  # the largest Bellman error of each iteration
    # After each episode of a prediction method: the root-mean-square error of the values where the exact ones can be
    # found, and elsewhere the largest change in a value.
    value_errors: list[float] = field(default_factory=list, repr=False)
    value_changes: list[float] = field(default_factory=list, repr=False)
    updates: list[dict[str, float]] = field(default_factory=list, repr=False)  # a neural method's metrics, by batch

    def add_episode(self, total_reward: float, terminated: bool) -> None:
        if not math.isfinite(total_reward):
            raise RunError(f"the environment's rewards in episode {len(self.returns) + 1} sum to {total_reward}")
        self.returns.append(total_reward)
        self.steps.append(self.total_steps)
        self.terminations += bool(terminated)
        self._report()

    def add_update(self, **metrics: float) -> None:
        self.updates.append({"step": self.total_steps, **metrics})

    def add_residual(self, residual: float) -> None:
        self.residuals.append(residual)
        self._report()

    def latest_metrics(self) -> dict[str, float]:
        return {name: value for update in self.updates[-1:] for name, value in update.items() if name != "step"}

    def value_curve(self) -> tuple[str, list[float]] | None:
        """Whichever of its two curves a prediction method recorded, and its name."""
        if self.value_errors:
            return "value_error", self.value_errors
        return ("value_change", self.value_changes) if self.value_changes else None

    def _report(self) -> None:
        if self.progress is not None:
            self.progress(self)


@dataclass(frozen=True, eq=False)
class Result[PolicyT, ValuesT]:
    """What an algorithm has learned, and its record of the run."""

    policy: PolicyT
    values: ValuesT  # a [states] array; from neural methods a function of the observation, or None with no critic
    history: History
    action_values: np.ndarray | None = None  # [states, actions], from planners and tabular control

    def value_of(self, observation: Any) -> float:
        """One observation's value, from a table or a network. A Blackjack hand is `(20, 10, 0)`."""
        values: Any = self.values
        policy: Any = self.policy
        if values is None:
            raise UsageError("this method learns no values")
        return values(observation) if callable(values) else float(values[policy.spaces.state(observation)])
