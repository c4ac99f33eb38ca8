"""A run's folder. One run at a time owns it, and replaces only what llmrl wrote there."""

import math
import re
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

lazy import filelock

from llmrl.errors import UsageError
from llmrl.runs import logs, settings_file
from llmrl.runs.files import clear_leftovers, flush_to_disk, holds_model, read_manifest, remove
from llmrl.runs.state import State, checkpoint_damage, is_checkpoint

_CHECKPOINT = re.compile(r"checkpoint-(\d+)")
_SAVED = re.compile(r"checkpoint-\d+|final|best")
_MODELS = ("final", "best")
_STARTING = ".starting"


@dataclass(frozen=True)
class Start:
    checkpoint: Path | None
    continues: bool  # the run that the folder holds
    damaged: dict[Path, str]  # later checkpoints, each with what is wrong


def step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.rpartition("-")[2])


class RunFolder:
    """A new run in a used folder writes beside the old one, and takes its place only once it has a step."""

    def __init__(self, path: str | Path) -> None:
        self.path = self.home = Path(path).expanduser()  # `home` is where the run writes for now
        self._old: list[Path] = []
        self._keeps_old = False

    @contextmanager
    def locked(self) -> Iterator[None]:
        """The system drops the lock when its process ends, however that happens."""
        if self.path.is_file():
            raise UsageError(f"output_dir {self.path} is a file.")
        lock = filelock.FileLock(self.path / ".llmrl.lock", blocking=False)
        try:
            lock.acquire()
        except filelock.Timeout:
            raise UsageError(f"Another run is using {self.path}. Wait for it, or choose another output_dir.") from None
        except OSError as error:
            raise UsageError(f"Cannot write in output_dir {self.path}: {error}") from error
        try:
            yield
        finally:
            shutil.rmtree(self.path / _STARTING, ignore_errors=True)
            lock.release()

    def checkpoints(self) -> list[Path]:
        """Ours, oldest first."""
        return sorted(filter(is_checkpoint, self._numbered()), key=step_of)

    def _numbered(self) -> list[Path]:
        return [path for path in self.path.glob("checkpoint-*") if _CHECKPOINT.fullmatch(path.name)]

    def newest_whole_checkpoint(self) -> tuple[Path | None, dict[Path, str]]:
        """And what is wrong with each later one."""
        damaged: dict[Path, str] = {}
        for checkpoint in reversed(self.checkpoints()):
            if (damage := checkpoint_damage(checkpoint)) is None:
                return checkpoint, damaged
            damaged[checkpoint] = damage
        return None, damaged

    def checkpointed_options(self) -> dict[str, Any]:
        """Those of the newest checkpoint that can be read, if there is one."""
        for checkpoint in reversed(self.checkpoints()):
            with suppress(OSError, ValueError, KeyError, TypeError):
                return State.read(checkpoint).config
        return {}

    def _results(self) -> list[Path]:
        """What it would hurt to lose."""
        models = filter(holds_model, (self.path / name for name in _MODELS))
        return [*self.checkpoints(), *models, *self.path.glob("metrics.jsonl")]

    def _logs(self) -> list[Path]:
        return [self.home / name for name in logs.LOGS if (self.home / name).exists()]

    def check_free(self, resume: bool | str | Path | None, overwrite: bool) -> None:
        """Refuses to lose results that the user has not given up."""
        if self.path.is_file():
            raise UsageError(f"output_dir {self.path} is a file.")
        is_ours = bool(self.checkpoints()) or settings_file.describes_a_run(self.path)
        passed = max(map(step_of, self.checkpoints()), default=0) if resume else 0
        ahead = (path for path in self._numbered() if step_of(path) > passed and not is_checkpoint(path))
        theirs = [path for path in ahead if holds_model(path) and read_manifest(path) is None]
        if theirs := theirs + ([] if is_ours else self._results() + self._logs()):
            raise UsageError(
                f"{self.path} holds a {theirs[0].name} that llmrl did not write. Choose another output_dir."
            )
        if resume is True:
            if not self.checkpoints() and holds_model(self.path / "final"):
                raise UsageError(f"{self.path} holds a finished run without a checkpoint, which cannot be resumed.")
        elif resume and not Path(resume).expanduser().is_dir():
            raise UsageError(f"resume_from_checkpoint: {resume} is not a folder.")
        elif self._results() and not overwrite and not (resume and self._holds(Path(resume))):
            raise UsageError(
                f"{self.path} already holds a run. Choose another output_dir, go on with resume_from_checkpoint, "
                "or replace it with overwrite_output_dir."
            )

    def _holds(self, path: Path) -> bool:
        return path.expanduser().resolve().parent == self.path.resolve()

    def find_start(self, resume: bool | str | Path | None, overwrite: bool, needed: Sequence[Path]) -> Start:
        """Changes nothing. `needed` are the folders of the starting model."""
        self.check_free(resume, overwrite)
        asked = Path(resume).expanduser() if resume and resume is not True else None
        continues = self._holds(asked) if asked else bool(resume and self.checkpoints())
        newest, damaged = self.newest_whole_checkpoint() if continues else (None, {})
        checkpoint = asked or newest or next(iter(damaged), None)
        if checkpoint not in (None, newest) and (damage := checkpoint_damage(checkpoint)):
            raise UsageError(f"{checkpoint} is not a whole checkpoint: {damage}.")
        if continues and checkpoint and newest and checkpoint.name != newest.name:
            raise UsageError(f"{self.path} goes on past {checkpoint.name}. To branch off, choose another output_dir.")
        if model := next((path for path in self._results() if path.resolve() in needed), None):
            raise UsageError(f"A run in {self.path} would delete the model {model}. Choose another output_dir.")
        return Start(checkpoint, continues, damaged)

    def go_on(self, start: Start, step: int, evaluated_step: int | None) -> Iterator[str]:
        """Takes the folder back to a checkpoint's step. Yields what it found damaged."""
        self._clear_leftovers()
        for checkpoint, damage in start.damaged.items():
            aside = checkpoint.rename(self._unused_name(f"damaged-{checkpoint.name}"))
            yield f"{checkpoint} is damaged: {damage}. It is now {aside.name}."
        last_steps = {"evaluations": -1 if evaluated_step is None else evaluated_step, "events": math.inf}
        for log in self._logs():
            if lines := logs.cut(log, last_steps.get(log.stem, step)):
                yield f"Dropped {len(lines)} damaged lines from {log}, the first of them line {lines[0]}."

    def begin(self, *, overwrite: bool) -> None:
        """Starts a new run. Without `overwrite`, an earlier one's results will be moved and not deleted."""
        self._clear_leftovers()
        results = self._results()
        self._old = list(dict.fromkeys([*results, *self._logs(), *self.path.glob("tensorboard/**/events.out.*")]))
        self._old += self.path.glob("tensorboard/*/hparams.yml")
        self._keeps_old = bool(results) and not overwrite
        if self._old:
            self.home = self.path / _STARTING
            self.home.mkdir()

    def take_over(self) -> Path | None:
        """Puts the new run in the old one's place. Returns where that went, if it was kept."""
        if self.home == self.path:
            return None
        aside = self._unused_name("earlier") if self._keeps_old else None
        for path in [*self._old, *settings_file.own_files(self.path)]:
            if aside:
                (moved := aside / path.relative_to(self.path)).parent.mkdir(parents=True, exist_ok=True)
                path.rename(moved)
            else:
                remove(path)
        for path in list(self.home.iterdir()):
            target = self.path / (settings_file.NAMES[1] if (self.path / path.name).is_file() else path.name)
            added = target.rename(self.path / f".{path.name}.added") if target.is_dir() else None
            path.rename(target)
            if added:  # by the user, to the old run's best/
                shutil.copytree(added, target, dirs_exist_ok=True)
                shutil.rmtree(added)
        self.home.rmdir()
        self.home = self.path
        return aside

    def _unused_name(self, stem: str) -> Path:
        return next(path for number in count(1) if not (path := self.path / f"{stem}.{number}").exists())

    def _clear_leftovers(self) -> None:
        """Of a run that was killed while it saved."""
        shutil.rmtree(self.path / _STARTING, ignore_errors=True)
        clear_leftovers(self.path, _SAVED)

    def write_settings(self, settings: Mapping[str, Any]) -> None:
        settings_file.write(self.home, settings)

    def append(self, log: str, record: Mapping[str, Any]) -> None:
        logs.append(self.home / f"{log}.jsonl", record)

    def read(self, log: str) -> Iterator[dict[str, Any]]:
        return logs.records(self.path / f"{log}.jsonl")

    def flush_logs(self) -> None:
        for log in self._logs():
            flush_to_disk(log)

    def prune_checkpoints(self, keep: int | None) -> None:
        for path in self.checkpoints()[: -keep if keep else 0]:
            remove(path)
