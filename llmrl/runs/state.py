"""The JSON part of a checkpoint: how far the run has come, and which run it is."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from llmrl.errors import UsageError
from llmrl.runs.files import MANIFEST, find_damage, read_manifest
lazy from llmrl.types import Cursor

FORMAT_VERSION = 3
STATE_FILE, OPTIMIZER_FILE = "llmrl_state.json", "optimizer.safetensors"

# By argument of the trainer, a digest of each thing about it. None where that cannot be known.
Inputs = dict[str, dict[str, str | None]]
_FORMAT_1_INPUTS = {
    "the starting model": "model",
    "the adapter's config": "peft_config",
    "the tokenizer": "processing_class",
    "tools or environment_factory": "tools",
}


@dataclass(frozen=True)
class Position:
    """How far a run has come. With the seed, this fixes the schedule and every random draw that follows."""

    beta: float
    step: int = 0
    cursor: Cursor = 0
    baseline: list[float | None] | None = None  # each held-out prompt's reward before training
    best_reward: float | None = None
    evaluated_step: int | None = None
    ties: dict[str, list[int]] = field(default_factory=dict)  # for draw_by_signal


@dataclass(frozen=True)
class State:
    trainer: str
    position: Position
    config: dict[str, Any]  # without secrets
    identity: Inputs
    run_id: str | None  # names the run to trackers
    weights: str | None  # a fingerprint of the trained ones
    format_version: int = FORMAT_VERSION

    def write(self, folder: Path) -> None:
        (folder / STATE_FILE).write_text(json.dumps(asdict(self), indent=1))

    @classmethod
    def read(cls, folder: Path) -> State:
        stored = json.loads((folder / STATE_FILE).read_bytes())
        if stored["format_version"] > FORMAT_VERSION:
            raise UsageError(f"{folder} has format {stored['format_version']}, which needs a later release of llmrl.")
        if stored["format_version"] == 1:
            identity = {_FORMAT_1_INPUTS.get(name, name): {name: value} for name, value in stored["identity"].items()}
            stored |= {"identity": identity, "run_id": None, "weights": None}
        return cls(**stored | {"position": Position(**stored["position"])})


def is_checkpoint(folder: Path) -> bool:
    """Whether llmrl wrote it as one, whole or not."""
    listed = (read_manifest(folder) or {"files": ()})["files"]
    return STATE_FILE in listed or any((folder / name).exists() for name in (STATE_FILE, OPTIMIZER_FILE))


def checkpoint_damage(folder: Path) -> str | None:
    try:
        state = State.read(folder)
    except UsageError:
        raise
    except (OSError, ValueError, KeyError, TypeError) as error:
        return f"{STATE_FILE} cannot be read ({type(error).__name__})"
    if state.format_version > 1 and read_manifest(folder) is None:
        return f"{MANIFEST} cannot be read"
    if not any(folder.glob("optimizer*.safetensors")) or not any(folder.glob("*model*.safetensors")):
        return "a safetensors file is missing"
    return find_damage(folder)
