"""Samples and scores groups. Each rank does a share, and all get every group."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from llmrl.config import TrainingConfig
from llmrl.distributed.ranks import Ranks
from llmrl.distributed.replicated import ReplicatedWeights
from llmrl.envs.world import World
from llmrl.rewards.scoring import Scorer
from llmrl.rollout.sampler import Sampler
from llmrl.rollout.stopwatch import Stopwatch
from llmrl.seeds import derive_seed, seeded_globals
from llmrl.types import Episode, Group, Score, Task


@dataclass
class Collector:
    sampler: Sampler
    scorer: Scorer
    world: World | None
    config: TrainingConfig
    ranks: Ranks
    trainer_state: Any
    weights: ReplicatedWeights | None = None  # of a policy that is being trained
    _synced_version: int | None = None

    @contextmanager
    def _current_policy(self, stopwatch: Stopwatch) -> Iterator[None]:
        """Syncing here, not after the update, means that an engine's failure cannot cost a finished step."""
        engine = self.sampler.engine
        with ExitStack() as stack:
            if self.weights is not None:
                with stopwatch.timing("sync"):
                    if self._synced_version != self.weights.version:
                        engine.sync_weights()
                        self._synced_version = self.weights.version
                    stack.enter_context(self.weights.for_sampling(engine))
            yield

    def collect(
        self, tasks: Sequence[Task], seed: int, stopwatch: Stopwatch, *, evaluating: bool = False
    ) -> tuple[list[Group], dict[str, float]]:
        """A group for each task, and the means of what the rewards logged."""
        config = self.config
        settings: dict[str, Any] = {
            "num_generations": config.num_generations_eval if evaluating else config.num_generations,
            "max_completion_length": (evaluating and config.eval_max_completion_length) or config.max_completion_length,
            "temperature": config.eval_temperature if evaluating else config.temperature,
            "top_k": config.eval_top_k if evaluating else 0,
            "top_p": config.eval_top_p if evaluating else 1.0,
            "stop_strings": config.stop_strings,
            "max_turns": config.max_turns,
            "max_turn_length": config.max_turn_length,
        }
        own_tasks = self.ranks.share(tasks)
        seeds = [derive_seed(seed, index) for index in self.ranks.share(range(len(tasks)))]

        def work() -> tuple[list[tuple[tuple[Episode, ...], tuple[Score, ...]]], dict[str, list[float]]]:
            count = len(own_tasks) * settings["num_generations"]
            # Environments stay open until the rewards have looked at them.
            with self.world.scenes(count) if self.world else nullcontext(None) as scenes:
                with stopwatch.timing("rollout"):
                    sampled = self.sampler.sample(own_tasks, seeds, scenes=scenes, **settings)
                with stopwatch.timing("reward"):
                    rows = [(e.opening(task), e) for task, episodes in zip(own_tasks, sampled) for e in episodes]
                    environments = [scene.environment for scene in scenes or ()]
                    scores, logged = self.scorer.score(rows, self.trainer_state, environments)
            remaining = iter(scores)
            return [(tuple(episodes), tuple(next(remaining) for _ in episodes)) for episodes in sampled], logged

        with self._current_policy(stopwatch), seeded_globals(derive_seed(seed, "globals", self.ranks.rank)):
            shares, logs = zip(*self.ranks.gather(work))
        groups = [Group(task, *results) for task, results in zip(tasks, self.ranks.merge(shares))]
        names = dict.fromkeys(name for log in logs for name in log)
        return groups, {
            name: fmean(values) for name in names if (values := [v for log in logs for v in log.get(name, ())])
        }
