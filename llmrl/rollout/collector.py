"""What it takes to sample and score groups. Each rank does a share, and all get every group."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

from llmrl.distributed.ranks import Ranks
from llmrl.envs.world import World
from llmrl.rewards.scoring import Scorer
from llmrl.rollout.pipeline import Pipeline
from llmrl.rollout.sampler import RolloutSettings, Sampler
from llmrl.rollout.stopwatch import Stopwatch
from llmrl.types import Group, Task


@dataclass(frozen=True)
class Collector:
    sampling: Callable[[], AbstractContextManager[Sampler]]  # gives a sampler that has the current weights
    scorer: Scorer
    worlds: Mapping[Any, World]  # by dataset
    ranks: Ranks
    trainer_state: Any

    def pipeline(self, settings: RolloutSettings, *, ahead: bool = False) -> Pipeline:
        return Pipeline(self.sampling, self.scorer, self.worlds, self.ranks, self.trainer_state, settings, ahead=ahead)

    def collect(
        self, tasks: Sequence[Task], seed: int, settings: RolloutSettings, stopwatch: Stopwatch
    ) -> tuple[list[Group], dict[str, float]]:
        """A group for each task, all from the current weights, and the means of what the rewards logged.

        They are not to be trained on, so their pictures' features stay on the rank that made them.
        """
        with self.pipeline(settings) as pipeline:
            pipeline.add(tasks, seed)
            return pipeline.take(stopwatch, keeps_features=False)
