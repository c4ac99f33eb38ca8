"""Samples and scores groups. Each rank does a share, and all get every group."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from itertools import batched
from statistics import fmean
from typing import Any

from llmrl.distributed.groups import gather_groups
from llmrl.distributed.ranks import Ranks
from llmrl.envs.world import Scene, World
from llmrl.rewards.scoring import Grades, Scorer
from llmrl.rollout.sampler import RolloutSettings, Sampler
from llmrl.rollout.stopwatch import Stopwatch
from llmrl.seeds import derive_seed, seeded_globals
from llmrl.types import Episode, Group, Task


@dataclass(frozen=True)
class Collector:
    sampling: Callable[[], AbstractContextManager[Sampler]]  # gives a sampler that has the current weights
    scorer: Scorer
    world: World | None
    ranks: Ranks
    trainer_state: Any

    def collect(
        self, tasks: Sequence[Task], seed: int, settings: RolloutSettings, stopwatch: Stopwatch
    ) -> tuple[list[Group], dict[str, float]]:
        """A group for each task, and the means of what the rewards logged."""
        own_tasks, places = self.ranks.share(tasks), self.ranks.share(range(len(tasks)))
        size, globals_seed = settings.num_generations, derive_seed(seed, "globals", self.ranks.rank)

        def rollout(scenes: Sequence[Scene] | None) -> tuple[list[list[Episode]], Grades]:
            with stopwatch.timing("rollout"):
                sampled = sampler.sample(own_tasks, [derive_seed(seed, n) for n in places], settings, scenes)
            # What the episodes drew from the global generators, and in what order, makes no difference to a reward.
            with stopwatch.timing("reward"), seeded_globals(globals_seed):
                rows = [(e.opening(task), e) for task, episodes in zip(own_tasks, sampled) for e in episodes]
                environments = [scene.environment for scene in scenes or ()]
                return sampled, self.scorer.grade_share(
                    rows, self.trainer_state, environments, group_size=size, total=len(tasks) * size
                )

        def work() -> tuple[list[list[Episode]], Grades]:
            if self.world is None:
                return rollout(None)
            # Environments stay open until the rewards have looked at them.
            with seeded_globals(derive_seed(globals_seed, "episodes")):
                return self.world.play(len(own_tasks) * size, rollout)

        with ExitStack() as stack:
            with stopwatch.timing("sync"):
                sampler = stack.enter_context(self.sampling())
            episodes, grades = zip(*gather_groups(self.ranks, work))
        self.scorer.require_few_failures(grades)
        scores = self.ranks.merge([list(batched(share.scores, size)) for share in grades])
        groups = [Group(task, tuple(own), given) for task, own, given in zip(tasks, self.ranks.merge(episodes), scores)]
        return groups, _metrics(grades)


def _metrics(shares: Sequence[Grades]) -> dict[str, float]:
    names = dict.fromkeys(name for share in shares for name in share.metrics)
    metrics = {name: fmean(logged) for name in names if (logged := [*share.metrics.get(name, ()) for share in shares])}
    retries = sum(share.retries for share in shares)
    return metrics | ({"rewards/retries": retries} if retries else {})
