"""One step: tasks -> groups -> targets -> new weights."""

import time
from dataclasses import dataclass, replace
from typing import Any

from llmrl.algorithms.algorithm import Estimator
from llmrl.config import GRPOConfig, TrainingConfig
from llmrl.data.schedule import Schedule
from llmrl.errors import RunError
from llmrl.learner.gradients import Learner
from llmrl.reporting.metrics import is_tied, rollout_metrics
from llmrl.rollout.collector import Collector
from llmrl.rollout.stopwatch import Stopwatch
from llmrl.runs.checkpoint import Position
from llmrl.seeds import derive_seed
from llmrl.types import Group, Target


@dataclass(frozen=True)
class Experience:
    """The part of a step that leaves the weights alone, and so can be abandoned."""

    groups: list[Group]
    targets: list[Target]
    cursor: int
    metrics: dict[str, Any]
    stopwatch: Stopwatch
    started: float

    @property
    def error(self) -> str | None:
        """The first that an environment raised."""
        return next((episode.error for group in self.groups for episode in group.episodes if episode.error), None)


def adapted_beta(beta: float, kl: float, target: float) -> float:
    """Ziegler et al.'s (2019) proportional controller, with their gain of 0.1."""
    return beta * (1 + 0.1 * min(max(kl / target - 1, -0.2), 0.2))


@dataclass(frozen=True)
class Stepper:
    schedule: Schedule
    collector: Collector
    estimator: Estimator
    learner: Learner
    config: TrainingConfig

    def explore(self, position: Position) -> Experience:
        config, stopwatch, started = self.config, Stopwatch(), time.perf_counter()
        resamples = config.max_resamples if isinstance(config, GRPOConfig) else 0
        cursor = position.cursor
        sampled: list[Group] = []
        kept: list[Group] = []
        logged: dict[str, float] = {}
        for attempt in range(1 + resamples):
            tasks, cursor = self.schedule.draw(cursor, config.prompts_per_step)
            seed = derive_seed(config.seed, "rollout", position.step, attempt)
            groups, more = self.collector.collect(tasks, seed, stopwatch)
            sampled, logged = sampled + groups, more | logged
            kept += [group for group in groups if not (resamples and is_tied(group))]
            if len(kept) >= config.prompts_per_step:
                break
        errors = [episode.error for group in sampled for episode in group.episodes]
        if position.step == 0 and all(errors):
            raise RunError(f"Every episode of the first step failed in its environment, as with {errors[0]}.")
        with stopwatch.timing("targets"):
            targets, estimates = self.estimator.targets(kept[: config.prompts_per_step], position.beta)
        metrics = {**rollout_metrics(sampled), "completions/trained": len(targets), **estimates}
        if config.skip_long_prompts:
            metrics["rows_skipped"] = cursor - position.cursor - len(sampled)
        metrics |= {name: value for name, value in logged.items() if name not in metrics}
        return Experience(sampled, targets, cursor, metrics, stopwatch, started)

    def learn(self, position: Position, experience: Experience) -> tuple[Position, dict[str, Any]]:
        step, beta, stopwatch = position.step + 1, position.beta, experience.stopwatch
        with stopwatch.timing("update"):
            updated = self.learner.update(experience.targets, step, beta)
        metrics: dict[str, Any] = {"step": step, **experience.metrics, **updated, **({"beta": beta} if beta else {})}
        metrics |= {"step": step, "step_time": time.perf_counter() - experience.started, **stopwatch.seconds}
        if self.config.adaptive_kl_target is not None and "kl_per_reply" in updated:
            beta = adapted_beta(beta, updated["kl_per_reply"], self.config.adaptive_kl_target)
        return replace(position, step=step, cursor=experience.cursor, beta=beta), metrics
