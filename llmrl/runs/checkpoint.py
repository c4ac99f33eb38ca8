"""Checkpoints: a model folder that transformers or peft opens, plus what a resumed run needs.

Everything is safetensors or JSON, so loading runs no code. Tensors are whole, whatever the number of ranks.
"""

import hashlib
import json
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from llmrl.config import TrainingConfig
from llmrl.distributed.ranks import Ranks
from llmrl.distributed.weights import Weights
from llmrl.errors import UsageError
from llmrl.learner.optimizer import Optimizer
from llmrl.models.network import Networks
from llmrl.models.saving import ADAPTER_FILE, load_weights, save_pretrained
from llmrl.runs.folder import whole_or_nothing

FORMAT_VERSION = 1
_STATE, _OPTIMIZER, _CRITIC = "llmrl_state.json", "optimizer.safetensors", "critic.safetensors"


@dataclass(frozen=True)
class Position:
    """How far a run has come. With the seed, this fixes the schedule and every random draw that follows."""

    beta: float
    step: int = 0
    cursor: int = 0  # rows drawn from the dataset
    baseline: list[float | None] | None = None  # each held-out prompt's reward before training
    best_reward: float | None = None
    evaluated_step: int | None = None


def fingerprint(weights: Iterable[Tensor]) -> str:
    """Tells models apart by a sample of each tensor, whether they were loaded in bf16 or fp32."""
    samples = [
        weight.detach().flatten()[:: max(weight.numel() // 64, 1)].bfloat16().float().cpu() for weight in weights
    ]
    return hashlib.blake2b(b"".join(sample.numpy().tobytes() for sample in samples), digest_size=16).hexdigest()


class Store:
    """Writes and reads one trainer's models and checkpoints. Every rank must make the same calls."""

    def __init__(
        self, model: Any, tokenizer: Any, networks: Networks, weights: Weights, optimizer: Optimizer, ranks: Ranks
    ) -> None:
        self._model, self._tokenizer, self._weights, self._optimizer = model, tokenizer, weights, optimizer
        self._ranks = ranks
        buffers = torch.nn.ModuleDict(networks.trained).named_buffers()
        self._critic: dict[str, Any] = {
            **{name: master for name, master in weights.masters.items() if not name.startswith("policy.model.")},
            **{name: buffer for name, buffer in buffers if ".value_head." in name},
        }

    @property
    def updates_begun(self) -> int:
        return self._optimizer.updates_begun

    def _whole(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        gathered = ((name, self._weights.whole(tensor.detach())) for name, tensor in tensors.items())
        return {name: tensor.cpu().contiguous() for name, tensor in gathered if self._ranks.is_main}

    def _write_model(self, folder: Path, critic: dict[str, Tensor], *, original_names: bool = True) -> None:
        save_pretrained(self._model, folder, original_names=original_names)
        self._tokenizer.save_pretrained(folder)
        if critic:
            save_file(critic, folder / _CRITIC)

    def save_model(self, path: Path, *, replace: bool) -> None:
        """With `replace`, nothing that `path` held stays; without, the files are written among its own."""
        critic = self._whole(self._critic)

        def write() -> None:
            if not replace:
                if (path / ("config.json" if hasattr(self._model, "peft_config") else ADAPTER_FILE)).exists():
                    raise UsageError(
                        f"An adapter and a whole model would be mixed up in {path}. Choose another folder."
                    )
                (path / _CRITIC).unlink(missing_ok=True)
                return self._write_model(path, critic)
            with whole_or_nothing(path) as folder:
                self._write_model(folder, critic)

        with self._weights.in_model():
            self._ranks.on_main(write)

    def save_checkpoint(self, path: Path, state: Mapping[str, Any]) -> None:
        critic = self._whole(self._critic)
        moments = self._whole(
            {
                f"{name}/{kind}": tensor
                for name, master in self._weights.masters.items()
                for kind, tensor in self._optimizer.adamw.state.get(master, {}).items()
            }
        )

        def write() -> None:
            with whole_or_nothing(path) as folder:
                self._write_model(folder, critic, original_names=False)
                save_file(moments, folder / _OPTIMIZER)
                (folder / _STATE).write_text(json.dumps(state, indent=1, default=str))

        with self._weights.in_model():
            self._ranks.on_main(write)

    def load_checkpoint(self, path: Path) -> None:
        with _read_from(path):
            with torch.no_grad(), self._weights.in_model(changed=True):
                load_weights(self._model, path)
                stored = load_file(path / _CRITIC) if self._critic else {}
                for name, master in self._critic.items():
                    master.copy_(self._weights.part(stored[name], master))
            for key, tensor in load_file(path / _OPTIMIZER).items():
                name, _, kind = key.rpartition("/")
                master = self._weights.masters[name]
                self._optimizer.adamw.state[master][kind].copy_(
                    tensor if kind == "step" else self._weights.part(tensor, master)
                )


@contextmanager
def _read_from(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, KeyError, SafetensorError, json.JSONDecodeError) as error:
        raise UsageError(f"{path} is not a whole checkpoint of this model ({error!r}).") from error


def state_of(position: Position, config: TrainingConfig, identity: Mapping[str, str]) -> dict[str, Any]:
    return {
        "format_version": FORMAT_VERSION,
        "trainer": type(config).__name__,
        "position": asdict(position),
        "config": asdict(config),
        "identity": dict(identity),
    }


def read_state(path: Path) -> dict[str, Any]:
    with _read_from(path):
        return json.loads((path / _STATE).read_bytes())


def check_same_run(path: Path, state: Mapping[str, Any], config: TrainingConfig, identity: Mapping[str, str]) -> None:
    if state["format_version"] > FORMAT_VERSION:
        raise UsageError(f"{path} has format {state['format_version']}, which needs a later release of llmrl.")
    if state["trainer"] != type(config).__name__:
        raise UsageError(f"{path} was written under a {state['trainer']}, not a {type(config).__name__}.")
    now = json.loads(json.dumps(asdict(config), default=str))
    before = {field.name: field.default for field in fields(config)} | state["config"]
    changes = [
        f"{field.name} was {before[field.name]!r} and is now {now[field.name]!r}"
        for field in fields(config)
        if not field.metadata["free_on_resume"] and before[field.name] != now[field.name]
    ]
    changes = changes or [
        f"{name} is not the same" for name, digest in identity.items() if state["identity"].get(name) != digest
    ]
    if changes:
        raise UsageError(
            f"Cannot resume from {path}: {'; '.join(changes)}. Undo that, or start a new run with this "
            "checkpoint as its model."
        )
