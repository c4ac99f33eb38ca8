"""Batches of tasks go in, and come out as scored groups in the same order. Each rank does a share of each batch.

A step that adds its batch and takes it again is synchronous. One that leaves later batches in the pipeline samples
ahead: their episodes and async rewards go on in a thread until the next `take`.
"""

import math
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import batched
from statistics import fmean
from threading import Thread
from typing import Any

from llmrl.calls import Pending, on_this_gpu
from llmrl.copies import own_copy
from llmrl.distributed.groups import gather_groups
from llmrl.distributed.ranks import Ranks
from llmrl.envs.world import GlobalsSeeded, Scene, World
from llmrl.errors import UsageError
from llmrl.pictures import forget_features
from llmrl.rewards.arguments import Row
from llmrl.rewards.scoring import Grades, HeadStart, Scorer
from llmrl.rollout.driver import Driver
from llmrl.rollout.sampler import RolloutSettings, Sampler
from llmrl.rollout.stopwatch import Stopwatch
from llmrl.seeds import derive_seed, seeded_globals, watch_for_seeding
from llmrl.types import Episode, Group, Task

# An engine in this process stops for the update once fewer replies are open than this share of a step's. It would
# write so few slowly, so they join the next step's.
_STRAGGLERS = 0.25


@dataclass
class _Share:
    """This rank's groups of one batch, from their first token until they are scored."""

    tasks: Sequence[Task]
    closing: ExitStack = field(default_factory=ExitStack)
    scenes: dict[int, list[Scene]] = field(default_factory=dict)  # by place, where the task has a world
    episodes: dict[int, list[Episode]] = field(default_factory=dict)  # of the groups that have ended, by place
    head_starts: dict[int, HeadStart] = field(default_factory=dict)

    @property
    def has_ended(self) -> bool:
        return len(self.episodes) == len(self.tasks)

    @property
    def open_calls(self) -> list[Pending]:
        return [call for start in self.head_starts.values() for call in start.calls if not call.is_over]

    def rows(self, place: int) -> list[Row]:
        return [(episode.opening(self.tasks[place]), episode) for episode in self.episodes[place]]

    def environments(self, place: int) -> list[Any]:
        return [scene.environment for scene in self.scenes.get(place, ())] or [None] * len(self.episodes[place])


class Pipeline:
    """Use it in a `with` block, which ends whatever is still under way. Every rank makes the same calls."""

    def __init__(
        self,
        sampling: Callable[[], AbstractContextManager[Sampler]],
        scorer: Scorer,
        worlds: Mapping[Any, World],
        ranks: Ranks,
        trainer_state: Any,
        settings: RolloutSettings,
        *,
        ahead: bool,
    ) -> None:
        """With `ahead`, async rewards are called for each group as it ends, and not once for the batch."""
        self._sampling, self._scorer, self._worlds, self._ranks = sampling, scorer, worlds, ranks
        self._state, self._settings, self._is_ahead = trainer_state, settings, ahead
        self._batches: deque[tuple[Sequence[Task], int]] = deque()
        self._shares: deque[_Share] = deque()  # of the batches that have begun
        self._driver: Driver | None = None
        self._stopwatch = Stopwatch()
        self._was_seeded: Callable[[], bool] = bool
        self._background: tuple[Thread, Future[None]] | None = None
        self._failure: BaseException | None = None

    def __enter__(self) -> Pipeline:
        return self

    def __exit__(self, *failure: Any) -> None:
        self._abandon(*failure)

    def add(self, tasks: Sequence[Task], seed: int) -> None:
        """The batch begins in the next `take`, with the weights of that moment."""
        self._batches.append((tasks, seed))

    def take(self, stopwatch: Stopwatch, *, keeps_features: bool = True) -> tuple[list[Group], dict[str, float]]:
        """A group for each task of the oldest batch, and the means of what the rewards logged."""
        (tasks, seed), ranks, self._stopwatch = self._batches[0], self._ranks, stopwatch
        globals_seed = derive_seed(seed, "globals", ranks.rank)

        def work() -> tuple[list[list[Episode]], Grades]:
            self._stop_background()
            if self._failure is not None:
                raise self._failure
            with seeded_globals(derive_seed(globals_seed, "episodes")):
                self._play_oldest(sampler)
            self._batches.popleft()
            share = self._shares.popleft()
            if not keeps_features:
                forget_features(*episode.pictures for group in share.episodes.values() for episode in group)
            # Environments stay open until the rewards have looked at them.
            with share.closing:
                self._go_on_or_rest()
                # What the episodes drew from the global generators makes no difference to a reward.
                with stopwatch.timing("reward"), seeded_globals(globals_seed):
                    return self._grade(share, len(tasks))

        with ExitStack() as stack:
            with stopwatch.timing("sync"):
                sampler = stack.enter_context(self._sampling())
            episodes, grades = zip(*gather_groups(ranks, work))
        self._scorer.require_few_failures(grades)
        scores = ranks.merge([list(batched(share.scores, self._settings.num_generations)) for share in grades])
        groups = [Group(task, tuple(own), given) for task, own, given in zip(tasks, ranks.merge(episodes), scores)]
        return groups, _metrics(grades)

    # From tasks to episodes

    def _play_oldest(self, sampler: Sampler) -> None:
        try:
            self._play(sampler)
        except GlobalsSeeded as seeded:
            self._abandon(GlobalsSeeded, seeded, None)
            if self._is_ahead:
                raise _cannot_overlap() from None
            World.take_turns(self._worlds.values())
            self._play(sampler)

    def _play(self, sampler: Sampler) -> None:
        """Begins the new batches, and drives them all until the oldest needs nothing but grading."""
        self._driver = driver = self._driver or sampler.driver(self._settings)
        with self._watching_globals(), ExitStack() as engagement:
            with self._stopwatch.timing("rollout"):
                engagement.enter_context(driver.engaged())
                while len(self._shares) < len(self._batches):
                    self._begin(sampler, driver, *self._batches[len(self._shares)])
                oldest = self._shares[0]
                stragglers = _STRAGGLERS * len(oldest.tasks) * self._settings.num_generations
                driver.resume_ready()
                while not oldest.has_ended or driver.local_requests > stragglers:
                    self._advance(driver)
            with self._stopwatch.timing("reward"):
                while calls := oldest.open_calls:
                    self._advance(driver, calls)

    @contextmanager
    def _watching_globals(self) -> Iterator[None]:
        """Only while this thread drives. At other times it may seed them itself."""
        self._was_seeded = watch_for_seeding() if self._worlds else bool
        try:
            yield
        finally:
            self._was_seeded = bool

    def _begin(self, sampler: Sampler, driver: Driver, tasks: Sequence[Task], seed: int) -> None:
        size, share = self._settings.num_generations, _Share(self._ranks.share(tasks))
        self._shares.append(share)
        for dataset, world in self._worlds.items():
            if self._is_ahead and world.takes_turns:
                raise _cannot_overlap()
            places = [place for place, task in enumerate(share.tasks) if task.dataset == dataset]
            scenes = share.closing.enter_context(world.scenes(len(places) * size, lambda: self._was_seeded()))
            share.scenes |= zip(places, map(list, batched(scenes, size)))
        # Another thread cannot copy the state while this one changes it.
        state = own_copy(self._state) if self._is_ahead and self._scorer.reads_state else None
        for place, number in enumerate(self._ranks.share(range(len(tasks)))):
            task, own = share.tasks[place], share.scenes.get(place, [])
            on_end = partial(self._end_group, share, place, state)
            sampler.add_group(driver, task, derive_seed(seed, number), self._settings, own, on_end)

    def _end_group(self, share: _Share, place: int, state: Any, episodes: list[Episode]) -> None:
        share.episodes[place] = episodes
        if self._is_ahead:
            start = self._scorer.head_start(share.rows(place), state, share.environments(place))
            share.head_starts[place] = start
            share.closing.callback(start.cancel)

    def _advance(self, driver: Driver, others: Sequence[Pending] = ()) -> None:
        is_busy, started = driver.engine_is_busy, time.perf_counter()
        driver.advance(others)
        if is_busy:
            self._stopwatch.engine_seconds += time.perf_counter() - started

    # From episodes to scores

    def _grade(self, share: _Share, batch_size: int) -> tuple[list[list[Episode]], Grades]:
        size, places = self._settings.num_generations, range(len(share.tasks))
        return [share.episodes[place] for place in places], self._scorer.grade_share(
            [*share.rows(place) for place in places],
            self._state,
            [*share.environments(place) for place in places],
            group_size=size,
            total=batch_size * size,
            head_starts=[start for _, start in sorted(share.head_starts.items())],
        )

    # Between two takes

    def _go_on_or_rest(self) -> None:
        """Hands the driver to a thread if later batches have begun."""
        driver, stop = self._driver, Future[None]()
        if driver is None or not self._shares:
            return self._close_driver()

        def drive() -> None:
            try:
                while not (stop.done() or driver.is_finished):
                    self._advance(driver, [Pending(stop, math.inf)])
            except BaseException as error:  # It waits for the next `take`, so that this step is not lost.
                self._failure = error

        thread = Thread(target=on_this_gpu(drive), name="llmrl-ahead", daemon=True)
        thread.start()
        self._background = thread, stop

    def _stop_background(self) -> None:
        if self._background is not None:
            thread, stop = self._background
            if not stop.done():
                stop.set_result(None)
            thread.join()
            self._background = None

    def _close_driver(self) -> None:
        driver, self._driver = self._driver, None
        if driver is not None:
            driver.close()

    def _abandon(self, *failure: Any) -> None:
        """`failure` is what `__exit__` gets."""
        self._stop_background()
        closing = ExitStack()
        while self._shares:
            closing.push(self._shares.pop().closing)
        closing.callback(self._close_driver)
        closing.__exit__(*failure)


def _cannot_overlap() -> UsageError:
    return UsageError(
        "An environment, tool or async reward seeds a global random generator, so its calls cannot overlap as "
        "max_staleness needs. Give it a generator of its own, such as random.Random(seed), or set max_staleness to 0."
    )


def _metrics(shares: Sequence[Grades]) -> dict[str, float]:
    names = dict.fromkeys(name for share in shares for name in share.metrics)
    metrics = {name: fmean(logged) for name in names if (logged := [*share.metrics.get(name, ()) for share in shares])}
    retries = sum(share.retries for share in shares)
    return metrics | ({"rewards/retries": retries} if retries else {})
