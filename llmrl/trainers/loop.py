"""The training loop. A step goes from tasks to groups, to targets, to new weights."""

import math
import random
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from statistics import fmean
from typing import Any

import torch

from llmrl.algorithms import Algorithm
from llmrl.algorithms.objective import combine
from llmrl.config import TrainingConfig
from llmrl.data.mixture import Mixture
from llmrl.data.schedule import Schedule
from llmrl.data.ties import after_groups
from llmrl.distributed.ranks import Ranks
from llmrl.errors import HookError, RunError, UsageError
from llmrl.evaluation.results import Evaluation, EvaluationSettings
from llmrl.reporting.metrics import agent_datasets, rollout_metrics
from llmrl.rollout.collector import Collector
from llmrl.rollout.sampler import RolloutSettings
from llmrl.rollout.stopwatch import Stopwatch
from llmrl.runs.run import Run
from llmrl.runs.state import Position
from llmrl.seeds import derive_seed, seeded_globals
from llmrl.session import Session
from llmrl.trainers.callbacks import Callbacks
from llmrl.trainers.supply import Supply
from llmrl.types import Cursor, Group, Target, Task


@dataclass(frozen=True)
class Experience:
    """The part of a step that leaves the weights alone, and so can be abandoned."""

    groups: list[Group]
    targets: list[Target]
    cursor: Cursor
    metrics: dict[str, Any]
    stopwatch: Stopwatch
    started: float


def steps_for(schedule: Schedule | Mixture, config: TrainingConfig) -> int:
    if config.max_steps is not None:
        return config.max_steps
    if schedule.epoch_size is None:
        raise UsageError(f"{schedule.name} is a stream of unknown length, so set max_steps.")
    return math.ceil(config.num_train_epochs * schedule.epoch_size / config.prompts_per_step)


class _CutShort(HookError):
    """`loss_func` failed after some of a step's updates. They cannot be undone, so the step ends there and counts."""

    step: tuple[Position, dict[str, Any]]


@dataclass(frozen=True)
class Loop:
    session: Session
    algorithm: Algorithm
    ranks: Ranks
    schedule: Schedule | Mixture
    collector: Collector
    eval_tasks: Sequence[Task]
    callbacks: Callbacks
    config: TrainingConfig
    rows_repeat: bool  # whether every rank would draw the same ones

    def train(self, run: Run) -> None:
        config, callbacks = self.config, self.callbacks
        self.session.set_finished_steps(run.position.step)
        callbacks.begin_training(run.position.step, self.schedule.epochs(run.position.cursor), run.position.best_reward)
        # A checkpoint taken on the way out may precede its step's evaluation.
        if run.position.step == 0 or run.is_due(config.eval_steps):
            self._evaluate(run)

        with self._supply(config.max_staleness) as supply:
            while not self._is_over(run):
                self._step(run, supply)

        callbacks.end_epoch()
        self._evaluate(run)
        if config.save_steps:
            self._save_checkpoint(run)
        run.save_final()
        callbacks.call("on_train_end")

    def _step(self, run: Run, supply: Supply) -> None:
        config, callbacks = self.config, self.callbacks
        run.stop_if_needed()  # A signal may have come during an evaluation.
        callbacks.begin_step()
        experience = self._explore(run.position, supply)
        with run.uninterrupted():
            try:
                position, metrics = self.learn(run.position, experience)
            except _CutShort as cut:
                run.finish_step(*cut.step, experience.groups, experience.targets)
                raise
            run.finish_step(position, metrics, experience.groups, experience.targets)
        callbacks.end_step(metrics, self.schedule.epochs(position.cursor))
        run.stop_if_needed()
        if callbacks.take("should_evaluate") or run.is_due(config.eval_steps):
            self._evaluate(run)
        if callbacks.take("should_save") or run.is_due(config.save_steps):
            # A step is saved once, and a run that goes on from here has to know of the closing evaluation.
            if self._is_over(run):
                self._evaluate(run)
            self._save_checkpoint(run)

    @contextmanager
    def _supply(self, max_staleness: int) -> Iterator[Supply]:
        config, on_ranks = self.config, self.ranks.together if self.rows_repeat else self.ranks.on_main

        def draw(position: Position) -> tuple[list[Task], Cursor]:
            ties = position.ties if self.algorithm.draws_by_signal else None
            return on_ranks(partial(self.schedule.draw, position.cursor, config.prompts_per_step, ties))

        with self.collector.pipeline(config.select(RolloutSettings), ahead=max_staleness > 0) as pipeline:
            yield Supply(pipeline, draw, self._is_finished, config.seed, max_staleness)

    def explore(self, position: Position) -> Experience:
        """For one step on its own, with nothing sampled ahead."""
        with self._supply(0) as supply:
            return self._explore(position, supply)

    def _explore(self, position: Position, supply: Supply) -> Experience:
        """Samples, scores, and works out what to train towards."""
        config, stopwatch, started = self.config, Stopwatch(), time.perf_counter()
        cursor, resamples, staleness = position.cursor, self.algorithm.max_resamples, 0
        sampled: list[Group] = []
        kept: list[Group] = []
        logged: dict[str, float] = {}
        for attempt in range(1 + resamples):
            delivery = supply.take(replace(position, cursor=cursor), attempt, stopwatch)
            groups, cursor, staleness = delivery.groups, delivery.cursor, max(staleness, delivery.staleness)
            sampled, logged = sampled + groups, delivery.logged | logged
            kept += [group for group in groups if not (resamples and group.is_tied)]
            if len(kept) >= config.prompts_per_step:
                break
        errors = [episode.error or "" for group in sampled for episode in group.episodes]
        if position.step == 0 and all(errors):
            example = errors[0].rstrip(".")
            raise RunError(f"Every episode of the first step failed in its environment, as with {example}.")
        with stopwatch.timing("targets"), seeded_globals(derive_seed(config.seed, "targets", position.step)):
            targets, estimates = self.algorithm.targets(
                kept[: config.prompts_per_step], position.beta, self.session.measure, self.ranks
            )
        if staleness and config.sampler_correction_cap is None:
            # No weight corrects for the older policy, so the ratio has to.
            targets = [replace(target, old_logprobs=torch.tensor(target.episode.logprobs)) for target in targets]
        with_agents = agent_datasets(self.collector.worlds)
        metrics = rollout_metrics(sampled, with_agents, has_rewards=self.algorithm.setup.has_rewards)
        metrics |= {"completions/trained": len(targets), **estimates}
        if config.max_staleness:
            metrics["staleness"] = staleness
        rows = self.schedule.rows_drawn(cursor) - self.schedule.rows_drawn(position.cursor)
        if (skipped := rows - len(sampled)) or config.skip_long_prompts:
            metrics["rows_skipped"] = skipped
        metrics |= {name: value for name, value in logged.items() if name not in metrics}
        return Experience(sampled, targets, cursor, metrics, stopwatch, started)

    def learn(self, position: Position, experience: Experience) -> tuple[Position, dict[str, Any]]:
        step, beta, stopwatch = position.step + 1, position.beta, experience.stopwatch
        with stopwatch.timing("update"):
            updated, failure = self._update(experience.targets, step, beta)
        metrics: dict[str, Any] = {"step": step, **experience.metrics, **({"beta": beta} if beta else {})}
        metrics |= {name: value for name, value in updated.items() if name not in metrics}  # A loss_func may log any.
        metrics |= {"step": step, **stopwatch.metrics(time.perf_counter() - experience.started)}
        beta = self.algorithm.next_beta(beta, updated.get("kl_per_reply"))
        position = replace(position, step=step, cursor=experience.cursor, beta=beta)
        if self.algorithm.draws_by_signal:
            epoch_of = partial(self.schedule.epoch_of, cursor=position.cursor)
            position = replace(position, ties=after_groups(position.ties, experience.groups, epoch_of))
        if failure is not None:
            cut = _CutShort(f"{failure} Step {step} ended there, with {updated['updates']} of its updates made.")
            cut.step = position, metrics
            raise cut from failure
        return position, metrics

    def _update(self, targets: Sequence[Target], step: int, beta: float) -> tuple[dict[str, float], HookError | None]:
        """All the epochs and minibatches of one step, or those before a failure of `loss_func`."""
        session, target_kl = self.session, self.config.target_kl
        rate, losses, failure = session.next_learning_rate, [], None
        updates: list[dict[str, float]] = []
        for minibatch in self._minibatches(targets, step):
            try:
                losses.append(session.forward_backward(minibatch, beta=beta, critic_only=self.algorithm.warms_up(step)))
            except HookError as error:
                if not any(update["updates"] for update in updates):
                    raise
                failure = error
                break
            if target_kl is not None and losses[-1].get("approx_kl", 0) > target_kl:
                session.zero_grad()
                break
            updates.append(session.optim_step(ends_step=False))
        session.set_finished_steps(step)
        norms = [update["grad_norm"] for update in updates if update["updates"]]
        metrics = {"grad_norm": fmean(norms or [0.0]), "learning_rate": rate, "updates": len(norms)}
        if not_finite := sum(update.get("updates_not_finite", 0) for update in updates):
            metrics["updates_not_finite"] = not_finite
        return combine(losses) | metrics, failure

    def _minibatches(self, targets: Sequence[Target], step: int) -> Iterator[list[Target]]:
        """These depend on seed, step and epoch alone, never on ranks or the token budget."""
        count = min(self.config.num_minibatches, len(targets))
        for epoch in range(self.config.num_iterations):
            stream = random.Random(derive_seed(self.config.seed, "minibatches", step, epoch))
            # A prompt's episodes stay side by side, so that a minibatch computes few prompts.
            places = {ids: stream.random() for ids in dict.fromkeys(target.episode.prompt_key for target in targets)}
            order = sorted(targets, key=lambda target: (places[target.episode.prompt_key], stream.random()))
            yield from (order[len(order) * n // count : len(order) * (n + 1) // count] for n in range(count))

    def _is_over(self, run: Run) -> bool:
        return self._is_finished(run.position) or self.callbacks.asks("should_training_stop")

    def _is_finished(self, position: Position) -> bool:
        # Resampling uses up the epochs in fewer steps than planned.
        epochs = self.schedule.epochs(position.cursor)
        out_of_rows = self.config.max_steps is None and epochs >= self.config.num_train_epochs
        return out_of_rows or position.step >= steps_for(self.schedule, self.config)

    def evaluate(self, tasks: Sequence[Task]) -> Evaluation:
        session, setup = self.session, self.algorithm.setup
        settings = EvaluationSettings.of(self.config, has_rewards=setup.has_rewards)
        evaluation = Evaluation.run(self.collector, tasks, settings)
        if setup.has_teacher and settings.is_sampled:
            return evaluation.with_teacher_kl(session.logprobs, session.teacher_logprobs)
        return evaluation

    def _evaluate(self, run: Run) -> None:
        if self.eval_tasks and run.position.evaluated_step != run.position.step:
            metrics = run.finish_evaluation(self.evaluate(self.eval_tasks))
            self.callbacks.end_evaluation(metrics, run.position.best_reward)

    def _save_checkpoint(self, run: Run) -> None:
        if run.save_checkpoint():
            self.callbacks.call("on_save")
        run.stop_if_needed()
