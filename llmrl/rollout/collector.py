"""Samples and scores groups. Each rank does a share, and all get every group."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from llmrl.distributed.ranks import Ranks
from llmrl.envs.world import World
from llmrl.rewards.scoring import Scorer
from llmrl.rollout.sampler import RolloutSettings, Sampler
from llmrl.rollout.stopwatch import Stopwatch
from llmrl.seeds import derive_seed, seeded_globals
from llmrl.types import Episode, Group, Score, Task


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

        def work() -> tuple[list[tuple[tuple[Episode, ...], tuple[Score, ...]]], dict[str, list[float]]]:
            count = len(own_tasks) * settings.num_generations
            # Environments stay open until the rewards have looked at them.
            with self.world.scenes(count) if self.world else nullcontext(None) as scenes:
                with stopwatch.timing("rollout"):
                    sampled = sampler.sample(own_tasks, [derive_seed(seed, n) for n in places], settings, scenes)
                with stopwatch.timing("reward"):
                    rows = [(e.opening(task), e) for task, episodes in zip(own_tasks, sampled) for e in episodes]
                    environments = [scene.environment for scene in scenes or ()]
                    scores, logged = self.scorer.score(rows, self.trainer_state, environments)
            remaining = iter(scores)
            return [(tuple(episodes), tuple(next(remaining) for _ in episodes)) for episodes in sampled], logged

        with ExitStack() as stack:
            with stopwatch.timing("sync"):
                sampler = stack.enter_context(self.sampling())
            with seeded_globals(derive_seed(seed, "globals", self.ranks.rank)):
                shares, logs = zip(*self.ranks.gather(work))
        groups = [Group(task, *results) for task, results in zip(tasks, self.ranks.merge(shares))]
        names = dict.fromkeys(name for log in logs for name in log)
        return groups, {name: fmean(values) for name in names if (values := [*log.get(name, ()) for log in logs])}
