"""Draws the steps' tasks, up to `max_staleness` steps before they are trained on."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from llmrl.rollout.pipeline import Pipeline
from llmrl.rollout.stopwatch import Stopwatch
from llmrl.runs.state import Position
from llmrl.session import rollout_seed
from llmrl.types import Cursor, Group, Task


@dataclass(frozen=True)
class Delivery:
    groups: list[Group]
    logged: dict[str, float]  # by the rewards
    cursor: Cursor  # after its rows
    staleness: int  # steps that have finished since it began


@dataclass(frozen=True)
class Supply:
    """Batches are trained on in the order in which they were drawn, however long each takes.

    So no reply gains by being quick, and a checkpoint's cursor says which rows have been trained on. Taking finished
    groups first would gain little: a slow one would still hold up the last step that may train on it.
    """

    pipeline: Pipeline
    draw: Callable[[Position], tuple[list[Task], Cursor]]  # the batch that starts there, and the cursor after it
    is_finished: Callable[[Position], bool]
    seed: int
    max_staleness: int
    _drawn: deque[tuple[int, Cursor]] = field(default_factory=deque)  # each batch's first step, and the cursor after it

    def take(self, position: Position, attempt: int, stopwatch: Stopwatch) -> Delivery:
        """The batch that starts at `position`. Each step takes at least one, so none outstays `max_staleness`."""
        drawn = self._drawn
        while len(drawn) <= self.max_staleness:
            due = replace(position, step=position.step + len(drawn), cursor=drawn[-1][1] if drawn else position.cursor)
            if drawn and self.is_finished(due):
                break
            tasks, cursor = self.draw(due)
            self.pipeline.add(tasks, rollout_seed(self.seed, due.step, attempt))
            drawn.append((position.step, cursor))
        first_step, cursor = drawn.popleft()
        return Delivery(*self.pipeline.take(stopwatch), cursor, position.step - first_step)
