"""What every algorithm returns."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from llmrl.errors import RunError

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

    def add_episode(self, total_reward: float, terminated: bool) -> None:
        if not math.isfinite(total_reward):
            raise RunError(f"the environment's rewards in episode {len(self.returns) + 1} sum to {total_reward}")
        self.returns.append(total_reward)
        self.steps.append(self.total_steps)
        self.terminations += bool(terminated)
        self._report()

    def add_residual(self, residual: float) -> None:
        self.residuals.append(residual)
        self._report()

    def _report(self) -> None:
        if self.progress is not None:
            self.progress(self)


@dataclass(frozen=True, eq=False)
class Result[PolicyT, ValuesT]:
    policy: PolicyT
    values: ValuesT  # a [states] array; from neural methods a function of the observation, or None with no critic
    history: History
    action_values: np.ndarray | None = None  # [states, actions], from planners and tabular control
