"""What an environment makes of a turn."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class Feedback:
    """Return this from `on_reply` or from a tool. `reward` goes to the turn just taken, and `done` ends the episode."""

    content: str = ""
    reward: float = 0.0
    done: bool = False

    def __post_init__(self) -> None:
        if not math.isfinite(self.reward):
            raise ValueError(f"a turn's reward must be finite, not {self.reward}")
