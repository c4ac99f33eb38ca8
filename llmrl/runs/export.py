"""Writes a run's newest model with any adapter merged in, and proves that it is the model that was trained."""

from dataclasses import dataclass
from pathlib import Path

import torch

from llmrl.errors import RunError, UsageError
from llmrl.models.adapters import merge_adapter
from llmrl.models.loading import ModelSource
from llmrl.models.precision import cast_weights
from llmrl.models.saving import save_pretrained
from llmrl.models.witness import WITNESS_FILE, has_logprobs, own_logprobs, probe_ids, witness_of
from llmrl.runs.files import find_damage, holds_model, read_manifest, whole_or_nothing
from llmrl.runs.folder import RunFolder, step_of
from llmrl.runs.state import STATE_FILE, State

_TOLERANCE = {"float32": 1e-3, "bfloat16": 0.1}


@dataclass(frozen=True)
class Exported:
    source: Path
    step: int | None
    change: float  # of the log-probabilities through merging and writing, weighted by probability
    is_witnessed: bool  # whether the source was checked against the live model's log-probabilities
    damaged: dict[Path, str]  # newer weights that could not be used


def _step(folder: Path) -> int | None:
    if (folder / STATE_FILE).exists():
        return State.read(folder).position.step
    return (read_manifest(folder) or {}).get("step")


def newest_weights(source: Path) -> tuple[Path, dict[Path, str]]:
    """In a run's folder, or `source` itself if that is a model. Also what is wrong with any newer ones."""
    folder, final = RunFolder(source), source / "final"
    checkpoint, damaged = folder.newest_whole_checkpoint()
    if checkpoint is None and not (damaged or holds_model(final) or holds_model(source)):
        raise UsageError(f"{source} holds no model: neither its own, nor a final/ or a checkpoint.")
    if checkpoint is None or (holds_model(final) and _is_newer(final, checkpoint, folder)):
        model = final if holds_model(final) or damaged else source
        damage = find_damage(model) if model.is_dir() else None
        if model.is_dir() and damage is None:
            return model, {path: why for path, why in damaged.items() if step_of(path) > (_step(model) or 0)}
        damaged |= {model: damage} if damage else {}
    if checkpoint is None:
        raise UsageError("; ".join(f"{path} is damaged: {why}" for path, why in damaged.items()) + ".")
    return checkpoint, damaged


def _is_newer(final: Path, checkpoint: Path, folder: RunFolder) -> bool:
    if (step := _step(final)) is not None:
        return step >= step_of(checkpoint)
    # Format 1 did not record the step of final/.
    went_on = any(record["step"] > step_of(checkpoint) for record in folder.read("metrics"))
    return went_on and final.stat().st_mtime > checkpoint.stat().st_mtime


def export(source: Path, destination: Path, dtype: str = "float32", *, trust_remote_code: bool = False) -> Exported:
    if destination.exists() and (destination.is_file() or any(destination.iterdir())):
        raise UsageError(f"{destination} already exists. Choose a new folder.")
    if not source.is_dir():
        raise UsageError(f"{source} is not a folder.")
    source, damaged = newest_weights(source)
    # Loading checks a model against the log-probabilities that were saved with it.
    trust = {"trust_remote_code": trust_remote_code}
    opened, cpu = ModelSource(source, trust), torch.device("cpu")
    tokenizer, model = opened.tokenizer(), opened.load(torch.float32, cpu)
    ids = probe_ids(model)
    expected = own_logprobs(model, ids)
    merged = merge_adapter(model) if opened.has_adapter else model
    # A run in bf16 sampled from the nearest bf16 weights, but it added an adapter to them without rounding.
    is_finer = opened.has_adapter or opened.is_finer_than_bf16
    with whole_or_nothing(destination.resolve(), _step(source)) as folder:
        save_pretrained(cast_weights(merged, getattr(torch, dtype), at_random=is_finer), folder)
        tokenizer.save_pretrained(folder)
        del model, merged
        reopened = ModelSource(folder, trust).load(torch.float32, cpu)
        gaps = (own_logprobs(reopened, ids) - expected).abs() * expected.exp()
        change = float(gaps.where(expected.isfinite() | expected.isnan(), 0).sum(-1).mean())
        if not change <= _TOLERANCE[dtype]:
            raise RunError(f"The merged model's log-probabilities differ by {change:.2g}, so nothing was written.")
        (folder / WITNESS_FILE).write_text(witness_of(reopened, finer_than_bf16=is_finer and dtype == "float32"))
    return Exported(source, _step(source), change, has_logprobs(source), damaged)
