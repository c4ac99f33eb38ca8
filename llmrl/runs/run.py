"""A run while it trains: where it stands, and what it writes and shows on the way."""

import secrets
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from llmrl.distributed.ranks import Ranks
from llmrl.errors import HookError, RewardError
from llmrl.evaluation.results import Evaluation
from llmrl.progress import expendable_output
from llmrl.reporting.diagnosis import Diagnosis
from llmrl.reporting.display import Display
from llmrl.reporting.metrics import Decode, group_record, group_to_log
from llmrl.reporting.trackers import TrackedRun, Trackers
from llmrl.runs import settings_file
from llmrl.runs.checkpoint import Store
from llmrl.runs.folder import RunFolder, Start
from llmrl.runs.identity import Identity
from llmrl.runs.signals import Interrupts
from llmrl.runs.state import Position, State
from llmrl.types import Group, Target

# The event that each kind of error leaves, and the inputs that may then be repaired before a resume.
_FAILURES: dict[type[Exception], tuple[str, tuple[str, ...]]] = {
    RewardError: ("a reward failed", ("reward_funcs",)),
    HookError: ("a hook failed", ("advantage_func", "loss_func")),
}

type Card = Callable[[int, Sequence[Mapping[str, Any]]], str]  # a model card, from the step and the evaluations so far


class Run:
    """Every rank has one, and makes the same calls. Only rank 0 writes."""

    def __init__(
        self,
        identity: Identity,
        store: Store,
        ranks: Ranks,
        total_steps: int,
        diagnosis: Diagnosis,
        card: Card,
        decode: Decode,
    ) -> None:
        self._identity, self._store, self._ranks, self._total_steps = identity, store, ranks, total_steps
        self._config = config = identity.config
        self._folder, self._trackers = RunFolder(config.output_dir), Trackers(config.report_to)
        self.display = Display(enabled=ranks.is_main)
        self._diagnosis, self._card, self._decode = diagnosis, card, decode
        self.evaluations: list[dict[str, Any]] = []
        self._interrupts = Interrupts(noted_only=ranks.size > 1)
        self.position = Position(beta=config.beta)
        self._run_id = secrets.token_hex(4)
        self._saved_step = 0
        self._settled_updates = store.updates_begun
        self.owns_folder = False

    @contextmanager
    def opened(
        self, resume: bool | str | Path | None, allow_changes: Collection[str], settings: Mapping[str, Any]
    ) -> Iterator[None]:
        """Locks the folder and loads any checkpoint. If the block fails, the last finished step is saved."""
        self._identity.check_names(allow_changes)
        with ExitStack() as stack:
            self._ranks.on_main(lambda: stack.enter_context(self._folder.locked()))
            stack.enter_context(expendable_output())
            stack.callback(self._trackers.close)
            stack.callback(self.display.close)
            self._open(resume, allow_changes, settings_file.shareable(settings))
            stack.enter_context(self._interrupts.caught())
            try:
                yield
            except BaseException as error:
                self._rescue(error)
                raise

    def _open(self, resume: bool | str | Path | None, allowed: Collection[str], settings: Mapping[str, Any]) -> None:
        folder, overwrite = self._folder, self._config.overwrite_output_dir
        start = self._ranks.on_main(lambda: folder.find_start(resume, overwrite, self._store.origins))
        changes = self._load(start, allowed) if start.checkpoint else []
        step, self.owns_folder = self.position.step, start.continues

        def begin() -> None:
            if start.continues:
                for damage in folder.go_on(start, step, self.position.evaluated_step):
                    self.display.warn(damage)
            else:
                folder.begin(overwrite=overwrite)
            if start.checkpoint:
                self.display.say(f"Resuming after step {step}, from {start.checkpoint}.")
                folder.append("events", {"step": step, "event": "resumed", "changes": changes})
            for change in changes:
                self.display.say(f"Going on although {change}.")
            folder.write_settings(settings)
            self._trackers.start(TrackedRun(folder.path, name, self._run_id, step, settings))

        name = self._config.run_name or folder.path.name
        self._ranks.on_main(begin)
        if start.continues:
            self.evaluations = self._ranks.on_main(lambda: list(folder.read("evaluations")))

    def _load(self, start: Start, allowed: Collection[str]) -> list[str]:
        """Returns what has changed on purpose."""
        assert start.checkpoint is not None
        state = self._ranks.on_main(partial(State.read, start.checkpoint))
        events = self._ranks.on_main(lambda: list(self._folder.read("events")) if start.continues else [])
        recent = {each.get("event") for each in events if each["step"] >= state.position.step}
        failed = [*inputs for event, inputs in _FAILURES.values() if event in recent]
        self._identity, self.position, changes = self._ranks.together(
            partial(self._identity.resumed, start.checkpoint, state, allowed, failed=failed)
        )
        same_model = not {change.name for change in changes} & {"model", "model_init_kwargs"}
        self._store.load_checkpoint(start.checkpoint, same_model=same_model)
        if start.continues:
            self._saved_step, self._run_id = self.position.step, state.run_id or self._run_id
        else:
            self.position = replace(self.position, best_reward=None)  # That model stays in the other run's folder.
        return [change.description for change in changes]

    def _take_over_folder(self) -> None:
        if not self.owns_folder and (aside := self._ranks.on_main(self._folder.take_over)):
            self.display.say(f"An earlier attempt left no checkpoint. What it wrote is now in {aside}.")
        self.owns_folder = True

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
            group = group_to_log(groups, position.step)
            error = next((episode.error for group in groups for episode in group.episodes if episode.error), None)
            self._folder.append("metrics", metrics)
            self._folder.append("completions", {"step": position.step, **group_record(group, targets, self._decode)})
            self._trackers.log(metrics, position.step)
            self.display.step(metrics, self._total_steps)
            for warning in self._diagnosis.observe(metrics, group.episodes[0].text, error):
                self.display.warn(warning)
                self._folder.append("events", {"step": position.step, "event": "warning", "text": warning})

        self._take_over_folder()
        # First, so that the step is still saved if a tracker fails.
        self.position, self._settled_updates = position, self._store.updates_begun
        self._ranks.on_main(record)

    def finish_evaluation(self, evaluation: Evaluation) -> dict[str, Any]:
        position = self.position
        metrics = {"step": position.step, **evaluation.metrics(position.baseline)}
        title = f"After step {position.step}" if position.step else "Before training"
        self.display.say("\n".join(evaluation.describe(title, position.baseline)))

        def record() -> None:
            details = {"held_out": self._identity.held_out, "samples": evaluation.samples(self._decode)}
            self._folder.append("evaluations", metrics | details)

        reward, best = metrics["eval_reward"], position.best_reward
        self.evaluations.append(metrics)
        with self._interrupts.held():
            if reward is not None and (best is None or reward > best):
                best = reward
                if self._config.keep_best:
                    self._save_model(self._folder.home / "best")
            self._ranks.on_main(record)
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
            self._take_over_folder()
            self._ranks.on_main(self._folder.flush_logs)
            state = self._identity.state(self.position, self._run_id)
            self._store.save_checkpoint(self._folder.path / f"checkpoint-{step}", state)
            self._saved_step = step
            self._ranks.on_main(lambda: self._folder.prune_checkpoints(self._config.save_total_limit))
        return True

    def save_final(self) -> None:
        self.display.close()
        with self._interrupts.held():
            self._take_over_folder()
            self._save_model(self._folder.path / "final")
        self.display.say(f"The trained model is in {self._folder.path / 'final'}.")

    def _save_model(self, path: Path) -> None:
        self._store.replace_model(path, self.position.step, self._card(self.position.step, self.evaluations))

    def _rescue(self, error: BaseException) -> None:
        """Keeps the finished steps, if the weights are still those of the last one."""
        for kind, (event, _) in _FAILURES.items():
            if isinstance(error, kind) and self._ranks.is_main:
                with suppress(OSError):
                    self._folder.append("events", {"step": self.position.step, "event": event, "error": str(error)})
        mid_update = self._store.updates_begun != self._settled_updates
        if mid_update or not self._ranks.all_have(error) or not self._config.save_steps or not self.owns_folder:
            return
        try:
            self.save_checkpoint()
        except Exception as failure:
            self.display.warn(f"Could not save a checkpoint on the way out: {failure}")
        else:
            self.display.say(f"Stopped. Step {self.position.step} is saved; go on with resume_from_checkpoint.")
