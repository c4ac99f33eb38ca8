"""Several schedules as one, each giving its share of the tasks."""

import math
from bisect import bisect
from collections import Counter
from collections.abc import Iterable, Mapping
from itertools import accumulate

from llmrl.config.mixture import Part
from llmrl.data.schedule import Schedule, Survey, digest
from llmrl.data.ties import Ties
from llmrl.types import Cursor, Task

# The fractional parts of its multiples spread evenly over any stretch, so every step is close to the weights.
_GOLDEN_RATIO = (1 + 5**0.5) / 2


class Mixture:
    """Its cursor holds the tasks drawn so far, and each schedule's own cursor. It starts as 0, like any other."""

    def __init__(self, schedules: Mapping[str, Schedule], parts: Mapping[str, Part]) -> None:
        self.schedules, weights = schedules, {name: part.weight for name, part in parts.items()}
        self._options = {name: part.prompt_options for name, part in parts.items()}
        self._names = [name for name, weight in weights.items() if weight]
        self._shares = {name: weights[name] / sum(weights.values()) for name in self._names}
        self._bounds = list(accumulate(self._shares.values()))[:-1]
        self.reader = schedules[self._names[0]].reader
        sizes = [schedules[name].epoch_size for name in self._names]
        # An epoch is as many tasks as there are rows in all. Small datasets of great weight repeat within it.
        self.epoch_size = None if None in sizes else sum(filter(None, sizes))
        self.has_epochs = any(sizes)
        self.held_out_rows = [*schedule.held_out_rows for schedule in schedules.values()]
        self.name = next((name for name, size in zip(self._names, sizes) if size is None), "The mixture")

    def leave_out(self, eval_tasks: Iterable[Task]) -> None:
        """From every dataset, since two may have a prompt in common."""
        tasks = list(eval_tasks)
        for schedule in self.schedules.values():
            schedule.leave_out(tasks)

    def limit_context(self, context: int | None) -> None:
        for schedule in self.schedules.values():
            schedule.limit_context(context)
        self.reader = self.schedules[self._names[0]].reader

    def survey(self, *, every_row: bool = False) -> Survey:
        parts = [self.schedules[name].survey(every_row=every_row) for name in self._names]
        fingerprint = digest([self._shares, self._options, [part.fingerprint for part in parts]])
        return Survey(
            sum(part.rows for part in parts),
            [*part.lengths for part in parts],
            next((part.fingerprint for part in parts if not part.repeats), fingerprint),
            sum(part.evaluated for part in parts),
            parts[0].first_prompt,
        )

    def epochs(self, cursor: Cursor) -> float:
        return _parts(cursor)[0] / self.epoch_size if self.epoch_size else 0.0

    def rows_drawn(self, cursor: Cursor) -> int:
        return sum(_parts(cursor)[1].values())

    def epoch_of(self, task: Task, cursor: Cursor) -> int | None:
        assert task.dataset is not None
        return self.schedules[task.dataset].epoch_of(task, _parts(cursor)[1].get(task.dataset, 0))

    def draw(self, cursor: Cursor, size: int, ties: Ties | None = None) -> tuple[list[Task], Cursor]:
        drawn, rows = _parts(cursor)
        places = (math.modf((number + 0.5) * _GOLDEN_RATIO)[0] for number in range(drawn, drawn + size))
        order = [self._names[bisect(self._bounds, place)] for place in places]
        tasks = {}
        for name, count in Counter(order).items():
            own, rows[name] = self.schedules[name].draw(rows.get(name, 0), count, ties)
            tasks[name] = iter(own)
        return [next(tasks[name]) for name in order], {"tasks": drawn + size, "rows": rows}


def _parts(cursor: Cursor) -> tuple[int, dict[str, int]]:
    return (0, {}) if isinstance(cursor, int) else (cursor["tasks"], dict(cursor["rows"]))
