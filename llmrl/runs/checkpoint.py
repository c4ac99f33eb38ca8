"""Checkpoints: a model folder that transformers or peft opens, plus what a resumed run needs.

Everything is safetensors or JSON, so loading runs no code. Tensors are whole, whatever the number of ranks.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from torch import Tensor

from llmrl.distributed.ranks import Ranks
from llmrl.distributed.weights import Weights
from llmrl.errors import UsageError
from llmrl.learner.optimizer import Optimizer
from llmrl.models.adapters import may_be_saved
from llmrl.models.cpu import return_freed_memory
from llmrl.models.deferred import Deferred, is_deferred, lent, readable
from llmrl.models.network import Networks
from llmrl.models.rounding import dither
from llmrl.models.saving import load_weights, save_pretrained
from llmrl.models.witness import WITNESS_FILE, check_witness, is_finer_than_bf16, witness_of
from llmrl.runs.files import CARD, among_others, whole_or_nothing, writing
from llmrl.runs.identity import trained_fingerprint
from llmrl.runs.parts import Parts, read_parts
from llmrl.runs.state import STATE_FILE, State
lazy from llmrl.distributed.slices import on_host_of


class Store:
    """Writes and reads one session's models and checkpoints. Every rank must make the same calls."""

    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        origins: Sequence[Path],
        networks: Networks,
        weights: Weights,
        optimizer: Optimizer,
        ranks: Ranks,
    ) -> None:
        """`origins` are the folders that the model was loaded from."""
        self._model, self._tokenizer, self._weights, self._optimizer = model, tokenizer, weights, optimizer
        self.origins, self._ranks = origins, ranks
        is_finer = networks.policy.dtype == torch.float32 and not hasattr(model, "peft_config")
        self._witness = partial(witness_of, model, finer_than_bf16=is_finer)
        buffers = torch.nn.ModuleDict(networks.trained).named_buffers()
        self._critic: dict[str, Any] = {
            **{name: master for name, master in weights.masters.items() if not name.startswith("policy.model.")},
            **{name: buffer for name, buffer in buffers if ".value_head." in name},
        }

    @property
    def updates_begun(self) -> int:
        return self._optimizer.updates_begun

    def _sliced_on_main(self, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Those that are in slices, whole on rank 0's host."""
        gathered = {name: on_host_of(0, w, self._ranks.rank) for name, w in weights.items() if isinstance(w, Deferred)}
        return {name: tensor for name, tensor in gathered.items() if tensor is not None}

    def _with_model[T](self, work: Callable[[], T]) -> T:
        """To read a model that is in slices takes every rank. Any other takes one."""
        if not is_deferred(self._model):
            return self._ranks.on_main(work)
        return_freed_memory()
        return work()

    def _write(
        self,
        place: Callable[[Mapping[str, str]], AbstractContextManager[Path]],
        card: str | None = None,
        state: State | None = None,
    ) -> None:
        """Rank 0 makes the folder, and seals it only after every rank has written its part there."""
        model, ranks = self._model, self._ranks
        checksums: dict[str, str] = {}
        with ExitStack() as staging:
            folder = ranks.on_main(lambda: staging.enter_context(place(checksums)).absolute())
            parts = Parts(ranks, folder, checksums)
            texts = {WITNESS_FILE: self._with_model(self._witness)} | ({CARD: card} if card else {})
            has_adapter = hasattr(model, "peft_config")
            in_parts = not has_adapter and (ranks.size > 1 or ranks.shards)
            adapter = self._sliced_on_main(may_be_saved(model) if has_adapter else {})

            def write_on_main() -> None:
                with writing(folder), lent(model, adapter):
                    save_pretrained(model, folder, original_names=state is None, with_weights=not in_parts)
                    self._tokenizer.save_pretrained(folder)
                    for name, text in texts.items():
                        (folder / name).write_text(text, encoding="utf-8")
                    if state:
                        state.write(folder)

            ranks.on_main(write_on_main)
            if in_parts:
                parts.write_model(model, original_names=state is None)
            parts.write("critic", self._critic)
            parts.write("optimizer", self._moments() if state else {})
            ranks.on_main(staging.close)

    def _moments(self) -> dict[str, Tensor]:
        return {
            f"{name}/{kind}": tensor
            for name, master in self._weights.masters.items()
            for kind, tensor in self._optimizer.adamw.state.get(master, {}).items()
        }

    def _refuse_origin(self, path: Path) -> None:
        if path.resolve() in self.origins:
            raise UsageError(f"{path} holds the model that training started from. Save to another folder.")

    def save_model(self, path: Path, step: int | None = None, card: str | None = None) -> None:
        """To a folder of the user's, which may hold other files."""
        self._refuse_origin(path)
        if self._ranks.on_main((path / STATE_FILE).exists):
            raise UsageError(f"{path} is a checkpoint. Save to another folder.")
        self._write(partial(among_others, path, step), card)

    def replace_model(self, path: Path, step: int, card: str | None = None) -> None:
        """To one of a run's own folders, all at once."""
        self._refuse_origin(path)
        self._write(partial(whole_or_nothing, path, step), card)

    def save_checkpoint(self, path: Path, state: State) -> None:
        state = replace(state, weights=self._with_model(partial(trained_fingerprint, self._model)))
        self._write(partial(whole_or_nothing, path, state.position.step), state=state)

    def load_checkpoint(self, path: Path, *, same_model: bool = True) -> None:
        """Without `same_model`, the frozen weights have been changed on purpose."""
        self._ranks.together(partial(self._read, path))
        self._weights.adopt()
        if same_model:
            self._with_model(partial(check_witness, self._model, path))
        # An fp32 run that goes on in bf16.
        if self._weights.rounded and is_finer_than_bf16(path / WITNESS_FILE):
            self._weights.move_masters(self._weights.rounded, dither)
            self._weights.refresh()

    @readable()
    @torch.no_grad()
    def _read(self, path: Path) -> None:
        """Where weights are in slices, a rank reads only its own rows."""
        try:
            load_weights(self._model, path)
            self._fill(self._critic, path, "critic")
            self._fill(self._moments(), path, "optimizer")
        except (OSError, KeyError, SafetensorError) as error:
            raise UsageError(f"{path} is not a whole checkpoint of this model ({error!r}).") from error

    def _fill(self, tensors: Mapping[str, Any], path: Path, stem: str) -> None:
        missing = set(tensors)
        for name, stored in read_parts(path, stem) if tensors else ():
            tensors[name].copy_(self._weights.part(stored, tensors[name]))
            missing.discard(name)
        # Adam has no moments for a weight that it has never updated.
        if missing and stem != "optimizer":
            raise KeyError(min(missing))
