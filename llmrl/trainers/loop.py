"""The training loop: steps, with their logs, evaluations and checkpoints."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any

from transformers.trainer_utils import TrainOutput

from llmrl.errors import RunError, UsageError
from llmrl.evaluation.results import Evaluation
from llmrl.reporting.diagnosis import Diagnosis
from llmrl.reporting.display import Display
from llmrl.reporting.metrics import group_record, is_tied
from llmrl.reporting.trackers import Trackers
from llmrl.runs.checkpoint import Position, Store
from llmrl.runs.folder import RunFolder
from llmrl.runs.signals import Interrupts
from llmrl.trainers.callbacks import Callbacks
from llmrl.trainers.step import Experience, Stepper
from llmrl.types import Task

_MAX_UNSCORED_STEPS = 5


class Loop:
    def __init__(
        self,
        stepper: Stepper,
        store: Store,
        eval_tasks: Sequence[Task],
        callbacks: Callbacks,
        trackers: Trackers,
        display: Display,
    ) -> None:
        self._stepper, self._store, self._eval_tasks = stepper, store, eval_tasks
        self._callbacks, self._trackers, self._display = callbacks, trackers, display
        self._config = config = stepper.config
        self._ranks, self._state = stepper.collector.ranks, stepper.collector.trainer_state
        self._folder = RunFolder(config.output_dir)
        self._diagnosis = Diagnosis(config.compares_groups)
        self._interrupts = Interrupts(noted_only=self._ranks.size > 1)
        self.position = Position(beta=config.beta)
        self._saved_step = 0
        self._settled_updates = stepper.learner.updates_begun
        self._unscored_steps = 0

    def open(
        self, resume: bool | str | Path | None, recorded_config: Mapping[str, Any], model_folders: Sequence[Path]
    ) -> None:
        """Claims the run's folder, and loads the checkpoint if there is one to resume from."""
        config, folder = self._config, self._folder
        self._stepper.learner.plan(self._state.max_steps)
        checkpoint = self._ranks.on_main(
            lambda: folder.starting_point(resume, config.overwrite_output_dir, model_folders)
        )
        if checkpoint is not None:
            self.position = self._store.load_checkpoint(checkpoint)
            self._display.say(f"Resuming after step {self.position.step}, from {checkpoint}.")
        continues = checkpoint is not None and folder.holds(checkpoint)
        self._saved_step = self.position.step if continues else 0
        self._state.best_metric = self.position.best_reward
        self._state.global_step, self._state.log_history = self.position.step, []

        def start() -> None:
            step, evaluated = self.position.step, self.position.evaluated_step or 0
            last_steps = {"metrics": step, "completions": step, "evaluations": evaluated}
            folder.start(recorded_config, last_steps if continues else None)
            self._trackers.start(folder.path, recorded_config)

        self._ranks.on_main(start)

    def run(self) -> TrainOutput:
        self._callbacks.running = True
        with self._interrupts.caught():
            try:
                self._callbacks.call("on_train_begin")
                self._train()
                self._callbacks.call("on_train_end")
            except BaseException as error:
                self._rescue(error)
                raise
            finally:
                self._callbacks.running = False
                self._display.close()
                self._trackers.close()
        history = self._state.log_history
        losses = [metrics["loss"] for metrics in history if "loss" in metrics]
        latest = {name: value for metrics in history[-2:] for name, value in metrics.items()}
        return TrainOutput(self.position.step, fmean(losses or [0.0]), latest)

    def _train(self) -> None:
        config, callbacks = self._config, self._callbacks
        # A checkpoint taken on the way out may precede its step's evaluation.
        if self.position.step == 0 or self._is_due(config.eval_steps):
            self._evaluate()
        while not self._is_finished() and not callbacks.take("should_training_stop"):
            callbacks.call("on_step_begin")
            experience = self._stepper.explore(self.position)
            self._stop_if_signalled()
            with self._interrupts.held():
                position, metrics = self._stepper.learn(self.position, experience)
                self._ranks.on_main(lambda: self._record(metrics, experience))  # noqa: B023
                self.position, self._settled_updates = position, self._stepper.learner.updates_begun
            self._state.global_step = self.position.step
            self._state.epoch = self._stepper.schedule.epochs(self.position.cursor)
            self._state.log_history.append(metrics)
            callbacks.call("on_step_end")
            callbacks.call("on_log", logs=metrics)
            self._stop_if_nothing_is_scored(experience)
            self._stop_if_signalled()
            if callbacks.take("should_evaluate") or self._is_due(config.eval_steps):
                self._evaluate()
            if callbacks.take("should_save") or self._is_due(config.save_steps):
                self._save_checkpoint()
                self._stop_if_signalled()

        self._display.close()
        self._evaluate()
        if config.save_steps:
            self._save_checkpoint()
        with self._interrupts.held():
            self._store.save_model(self._folder.path / "final", replace=True)
        self._display.say(f"The trained model is in {self._folder.path / 'final'}.")

    def _is_finished(self) -> bool:
        # Resampling uses up the epochs in fewer steps than planned.
        epochs = self._stepper.schedule.epochs(self.position.cursor)
        out_of_rows = self._config.max_steps is None and epochs >= self._config.num_train_epochs
        return out_of_rows or self.position.step >= self._state.max_steps

    def _stop_if_nothing_is_scored(self, experience: Experience) -> None:
        self._unscored_steps = self._unscored_steps + 1 if experience.metrics["reward"] is None else 0
        if self._unscored_steps >= _MAX_UNSCORED_STEPS:
            cause = experience.error or "every reward returned None"
            raise RunError(f"No completion has been scored for {_MAX_UNSCORED_STEPS} steps: {cause}.")

    def _is_due(self, interval: int | None) -> bool:
        return bool(interval and self.position.step % interval == 0)

    def _stop_if_signalled(self) -> None:
        if number := max(self._ranks.gather(lambda: self._interrupts.pending or 0)):
            self._interrupts.deliver(number)

    def _record(self, metrics: dict[str, Any], experience: Experience) -> None:
        step = metrics["step"]
        group = next((group for group in experience.groups if not is_tied(group)), experience.groups[0])
        advantages = {id(target.episode): float(target.advantages.mean()) for target in experience.targets}
        self._folder.append("metrics", metrics)
        self._folder.append("completions", {"step": step, **group_record(group, advantages)})
        self._trackers.log(metrics, step)
        self._display.step(metrics, self._state.max_steps)
        for warning in self._diagnosis.observe(metrics, group.episodes[0].text, experience.error):
            self._display.warn(warning)

    def _evaluate(self) -> None:
        position = self.position
        if not self._eval_tasks or position.evaluated_step == position.step:
            return
        evaluation = Evaluation.run(self._stepper.collector, self._eval_tasks)
        metrics = {"step": position.step, **evaluation.metrics(position.baseline)}
        title = f"After step {position.step}" if position.step else "Before training"
        self._display.say("\n".join(evaluation.describe(title, position.baseline)))

        reward, best = metrics["eval_reward"], position.best_reward
        with self._interrupts.held():
            if reward is not None and (best is None or reward > best):
                best = reward
                if self._config.keep_best:
                    self._store.save_model(self._folder.path / "best", replace=True)
            self._ranks.on_main(lambda: self._folder.append("evaluations", metrics))
            baseline = position.baseline if position.step else evaluation.prompt_rewards
            self.position = replace(position, baseline=baseline, best_reward=best, evaluated_step=position.step)
        self._trackers.log(metrics, position.step)
        self._state.log_history.append(metrics)
        self._callbacks.call("on_evaluate", metrics=metrics)
        self._state.best_metric = best

    def _save_checkpoint(self) -> None:
        if self.position.step == self._saved_step:
            return
        with self._interrupts.held():
            self._ranks.on_main(self._folder.flush_logs)
            self._store.save_checkpoint(self._folder.path / f"checkpoint-{self.position.step}", self.position)
            self._saved_step = self.position.step
            self._ranks.on_main(lambda: self._folder.prune_checkpoints(self._config.save_total_limit))
        self._callbacks.call("on_save")

    def _rescue(self, error: BaseException) -> None:
        """Keeps the finished steps, if the weights are still those of the last one."""
        # Other ranks join in the save only after an error that they all share.
        shared = self._ranks.size == 1 or isinstance(error, UsageError | RunError | KeyboardInterrupt | SystemExit)
        mid_update = self._stepper.learner.updates_begun != self._settled_updates
        if mid_update or not shared or not self._config.save_steps or not self.position.step:
            return
        try:
            self._save_checkpoint()
        except Exception as failure:
            self._display.warn(f"Could not save a checkpoint on the way out: {failure}")
        else:
            self._display.say(f"Stopped. Step {self.position.step} is saved; go on with resume_from_checkpoint.")
