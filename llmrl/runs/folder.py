"""A run's folder: its config, logs, checkpoints and models."""

import json
import math
import os
import re
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml
from safetensors import SafetensorError

from llmrl.errors import RunError, UsageError

_LOGS = ("metrics.jsonl", "evaluations.jsonl", "completions.jsonl")
_CHECKPOINT = re.compile(r"checkpoint-(\d+)")


def _flush_to_disk(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _remove(path: Path) -> None:
    """Renames first, so that a half-deleted folder is never taken for a whole one."""
    if path.is_dir():
        trash = path.with_name(f".{path.name}.old")
        shutil.rmtree(trash, ignore_errors=True)
        shutil.rmtree(path.rename(trash))
    path.unlink(missing_ok=True)


@contextmanager
def whole_or_nothing(path: Path) -> Iterator[Path]:
    """A folder to write into, which takes the place of `path` only once it is complete and on disk."""
    staging = path.with_name(f".{path.name}.partial")
    shutil.rmtree(staging, ignore_errors=True)
    staging.mkdir(parents=True)
    try:
        yield staging
        for written in [*staging.rglob("*"), staging]:
            _flush_to_disk(written)
        replaced = path.rename(staging.with_suffix(".old")) if path.exists() else None
        staging.rename(path)
        _flush_to_disk(path.parent)
        if replaced:
            shutil.rmtree(replaced)
    except (OSError, SafetensorError) as error:
        raise RunError(f"Cannot write {path}: {error}") from error
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def _name_of(value: Any) -> str:
    return str(value).removeprefix("torch.")


def _json_safe(value: Any) -> Any:
    return None if isinstance(value, float) and not math.isfinite(value) else value


class RunFolder:
    def __init__(self, path: str) -> None:
        self.path = Path(path).expanduser()

    def checkpoints(self) -> list[Path]:
        """Oldest first."""
        steps = {path: _CHECKPOINT.fullmatch(path.name) for path in self.path.glob("checkpoint-*")}
        return [path for _, path in sorted((int(match[1]), path) for path, match in steps.items() if match)]

    def holds(self, path: Path | str) -> bool:
        return Path(path).resolve().parent == self.path.resolve()

    def _results(self) -> list[Path]:
        """What it would hurt to lose."""
        named = [self.path / name for name in ("metrics.jsonl", "final", "best")]
        return [path for path in named if path.exists()] + self.checkpoints()

    def starting_point(
        self, resume: bool | str | Path | None, overwrite: bool, needed: Sequence[Path] = ()
    ) -> Path | None:
        """The checkpoint to load, if any. Refuses to lose results that the user has not given up, or `needed`."""
        if self.path.is_file():
            raise UsageError(f"output_dir {self.path} is a file.")
        checkpoints, results = self.checkpoints(), self._results()
        if resume is True:
            if checkpoints:
                return checkpoints[-1]
            if (self.path / "final").exists():
                raise UsageError(f"{self.path} holds a finished run without a checkpoint, which cannot be resumed.")
            overwrite = True
        checkpoint = Path(resume).expanduser() if resume and resume is not True else None
        if checkpoint is not None and not checkpoint.is_dir():
            raise UsageError(f"resume_from_checkpoint: {checkpoint} is not a folder.")
        if checkpoint is not None and self.holds(checkpoint):
            if checkpoints and checkpoints[-1].name != checkpoint.name:
                raise UsageError(
                    f"{self.path} goes on past {checkpoint.name}. To branch off, choose another output_dir."
                )
        elif results and not overwrite:
            raise UsageError(
                f"{self.path} already holds a run. Choose another output_dir, go on with resume_from_checkpoint, "
                "or replace it with overwrite_output_dir."
            )
        elif model := next((path for path in results if path.resolve() in needed), None):
            raise UsageError(
                f"Starting afresh in {self.path} would delete the model {model}. Choose another output_dir."
            )
        return checkpoint

    def start(self, config: Mapping[str, Any], last_steps: Mapping[str, int] | None) -> None:
        """Keeps each log up to its step in `last_steps`. Without those, drops all that an earlier run left."""
        self.path.mkdir(parents=True, exist_ok=True)
        for leftover in [*self.path.glob(".*.partial"), *self.path.glob(".*.old")]:
            if leftover.stem[1:].partition("-")[0] in ("checkpoint", "final", "best"):
                shutil.rmtree(leftover)
        if last_steps is None:
            for path in [*self._results(), *self._logs()]:
                _remove(path)
        for log in self._logs():
            assert last_steps is not None
            with log.open("rb") as lines:
                whole = (line for line in lines if line.endswith(b"\n"))
                os.truncate(log, sum(len(line) for line in whole if json.loads(line)["step"] <= last_steps[log.stem]))
        text = yaml.safe_dump(json.loads(json.dumps(config, default=_name_of)), sort_keys=False, allow_unicode=True)
        (self.path / "config.yaml").write_text(text, encoding="utf-8")

    def _logs(self) -> list[Path]:
        return [self.path / name for name in _LOGS if (self.path / name).exists()]

    def flush_logs(self) -> None:
        for log in self._logs():
            _flush_to_disk(log)

    def append(self, log: str, record: Mapping[str, Any]) -> None:
        with (self.path / f"{log}.jsonl").open("a", encoding="utf-8") as file:
            file.write(json.dumps({key: _json_safe(value) for key, value in record.items()}, default=str) + "\n")

    def prune_checkpoints(self, keep: int | None) -> None:
        for path in self.checkpoints()[: -keep if keep else 0]:
            _remove(path)
