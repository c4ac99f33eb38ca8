"""A run while it trains: where it stands, and what it writes and shows on the way."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from llmrl.config import TrainingConfig
from llmrl.distributed.ranks import Ranks
from llmrl.errors import RunError, UsageError
from llmrl.evaluation.results import Evaluation
from llmrl.progress import expendable_output
from llmrl.reporting.diagnosis import Diagnosis
from llmrl.reporting.display import Display
from llmrl.reporting.metrics import group_record
from llmrl.reporting.trackers import Trackers
from llmrl.runs.checkpoint import Position, Store, check_same_run, read_state, state_of
from llmrl.runs.folder import RunFolder
from llmrl.runs.signals import Interrupts
from llmrl.types import Group, Target


class Run:
    """Every rank has one, and makes the same calls. Only rank 0 writes."""

    def __init__(
        self, config: TrainingConfig, identity: Mapping[str, str], store: Store, ranks: Ranks, total_steps: int
    ) -> None:
        self._config, self._identity, self._store, self._ranks = config, identity, store, ranks
        self._total_steps = total_steps
        self._folder, self._trackers = RunFolder(config.output_dir), Trackers(config.report_to)
        self.display = Display(enabled=ranks.is_main)
        self._diagnosis = Diagnosis(config.compares_groups)
        self._interrupts = Interrupts(noted_only=ranks.size > 1)
        self.position = Position(beta=config.beta)
        self._saved_step = 0
        self._settled_updates = store.updates_begun

    @contextmanager
    def opened(
        self, resume: bool | str | Path | None, recorded_config: Mapping[str, Any], model_folders: Sequence[Path]
    ) -> Iterator[None]:
        """Claims the folder and loads any checkpoint. If the block fails, the last finished step is saved."""
        self._open(resume, recorded_config, model_folders)
        with self._interrupts.caught(), expendable_output():
            try:
                yield
            except BaseException as error:
                self._rescue(error)
                raise
            finally:
                self.display.close()
                self._trackers.close()

    def _open(
        self, resume: bool | str | Path | None, recorded_config: Mapping[str, Any], model_folders: Sequence[Path]
    ) -> None:
        config, folder = self._config, self._folder
        checkpoint = self._ranks.on_main(
            lambda: folder.starting_point(resume, config.overwrite_output_dir, model_folders)
        )
        if checkpoint is not None:
            state = read_state(checkpoint)
            check_same_run(checkpoint, state, config, self._identity)
            self._store.load_checkpoint(checkpoint)
            self.position = Position(**state["position"])
            self.display.say(f"Resuming after step {self.position.step}, from {checkpoint}.")
        continues = checkpoint is not None and folder.holds(checkpoint)
        self._saved_step = self.position.step if continues else 0

        def start() -> None:
            step, evaluated = self.position.step, self.position.evaluated_step or 0
            last_steps = {"metrics": step, "completions": step, "evaluations": evaluated}
            folder.start(recorded_config, last_steps if continues else None)
            self._trackers.start(folder.path, recorded_config)

        self._ranks.on_main(start)

    def is_due(self, interval: int | None) -> bool:
        return bool(interval and self.position.step % interval == 0)

    @contextmanager
    def uninterrupted(self) -> Iterator[None]:
        """A signal stops the run before the block or waits until after it."""
        self.stop_if_needed()
        with self._interrupts.held():
            yield

    def stop_if_needed(self) -> None:
        """Stops all ranks together, if any got a signal or if the run cannot learn."""

        def check() -> int:
            self._diagnosis.raise_if_hopeless()
            return self._interrupts.pending or 0

        if number := max(self._ranks.gather(check)):
            self._interrupts.deliver(number)

    def finish_step(
        self, position: Position, metrics: dict[str, Any], groups: Sequence[Group], targets: Sequence[Target]
    ) -> None:
        def record() -> None:
            group = next((group for group in groups if not group.is_tied), groups[0])
            error = next((episode.error for group in groups for episode in group.episodes if episode.error), None)
            self._folder.append("metrics", metrics)
            self._folder.append("completions", {"step": position.step, **group_record(group, targets)})
            self._trackers.log(metrics, position.step)
            self.display.step(metrics, self._total_steps)
            for warning in self._diagnosis.observe(metrics, group.episodes[0].text, error):
                self.display.warn(warning)

        self._ranks.on_main(record)
        self.position, self._settled_updates = position, self._store.updates_begun

    def finish_evaluation(self, evaluation: Evaluation) -> dict[str, Any]:
        position = self.position
        metrics = {"step": position.step, **evaluation.metrics(position.baseline)}
        title = f"After step {position.step}" if position.step else "Before training"
        self.display.say("\n".join(evaluation.describe(title, position.baseline)))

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
        return metrics

    def save_checkpoint(self) -> bool:
        """Whether this step had none yet."""
        step = self.position.step
        if step == self._saved_step:
            return False
        with self._interrupts.held():
            self._ranks.on_main(self._folder.flush_logs)
            state = state_of(self.position, self._config, self._identity)
            self._store.save_checkpoint(self._folder.path / f"checkpoint-{step}", state)
            self._saved_step = step
            self._ranks.on_main(lambda: self._folder.prune_checkpoints(self._config.save_total_limit))
        return True

    def save_final(self) -> None:
        self.display.close()
        with self._interrupts.held():
            self._store.save_model(self._folder.path / "final", replace=True)
        self.display.say(f"The trained model is in {self._folder.path / 'final'}.")

    def _rescue(self, error: BaseException) -> None:
        """Keeps the finished steps, if the weights are still those of the last one."""
        # Other ranks join in the save only after an error that they all share.
        shared = self._ranks.size == 1 or isinstance(error, UsageError | RunError | KeyboardInterrupt | SystemExit)
        mid_update = self._store.updates_begun != self._settled_updates
        if mid_update or not shared or not self._config.save_steps or not self.position.step:
            return
        try:
            self.save_checkpoint()
        except Exception as failure:
            self.display.warn(f"Could not save a checkpoint on the way out: {failure}")
        else:
            self.display.say(f"Stopped. Step {self.position.step} is saved; go on with resume_from_checkpoint.")
