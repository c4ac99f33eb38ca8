"""Checkpoints: a model folder that transformers or peft opens, plus what a resumed run needs.

Everything is safetensors or JSON, so loading runs no code. Tensors are whole, whatever the number of ranks.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from llmrl.distributed.ranks import Ranks
from llmrl.distributed.weights import Weights
from llmrl.errors import UsageError
from llmrl.learner.optimizer import Optimizer
from llmrl.models.network import Networks
from llmrl.models.saving import load_weights, save_pretrained
from llmrl.models.witness import check_witness, write_witness
from llmrl.runs.files import CARD, among_others, whole_or_nothing
from llmrl.runs.identity import trained_fingerprint
from llmrl.runs.state import OPTIMIZER_FILE, STATE_FILE, State

_CRITIC = "critic.safetensors"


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

    def _write(
        self,
        place: AbstractContextManager[Path],
        card: str | None = None,
        add_state: Callable[[Path], None] | None = None,
    ) -> None:
        critic = self._whole(self._critic)

        def write() -> None:
            with place as folder:
                save_pretrained(self._model, folder, original_names=add_state is None)
                self._tokenizer.save_pretrained(folder)
                write_witness(self._model, folder)
                if card:
                    (folder / CARD).write_text(card, encoding="utf-8")
                if critic:
                    save_file(critic, folder / _CRITIC)
                if add_state:
                    add_state(folder)

        with self._weights.in_model():
            self._ranks.on_main(write)

    def _refuse_origin(self, path: Path) -> None:
        if path.resolve() in self.origins:
            raise UsageError(f"{path} holds the model that training started from. Save to another folder.")

    def save_model(self, path: Path, step: int | None = None, card: str | None = None) -> None:
        """To a folder of the user's, which may hold other files."""
        self._refuse_origin(path)
        if self._ranks.on_main((path / STATE_FILE).exists):
            raise UsageError(f"{path} is a checkpoint. Save to another folder.")
        self._write(among_others(path, step), card)

    def replace_model(self, path: Path, step: int, card: str | None = None) -> None:
        """To one of a run's own folders, all at once."""
        self._refuse_origin(path)
        self._write(whole_or_nothing(path, step), card)

    def save_checkpoint(self, path: Path, state: State) -> None:
        moments = self._whole(
            {
                f"{name}/{kind}": tensor
                for name, master in self._weights.masters.items()
                for kind, tensor in self._optimizer.adamw.state.get(master, {}).items()
            }
        )

        def add_state(folder: Path) -> None:
            save_file(moments, folder / OPTIMIZER_FILE)
            replace(state, weights=trained_fingerprint(self._model)).write(folder)

        self._write(whole_or_nothing(path, state.position.step), add_state=add_state)

    def load_checkpoint(self, path: Path, *, same_model: bool = True) -> None:
        """Without `same_model`, the frozen weights have been changed on purpose."""
        try:
            with torch.no_grad(), self._weights.in_model(changed=True):
                load_weights(self._model, path)
                stored = load_file(path / _CRITIC) if self._critic else {}
                for name, master in self._critic.items():
                    master.copy_(self._weights.part(stored[name], master))
                if same_model:
                    self._ranks.on_main(lambda: check_witness(self._model, path))
            for key, tensor in load_file(path / OPTIMIZER_FILE).items():
                name, _, kind = key.rpartition("/")
                master = self._weights.masters[name]
                moment = self._optimizer.adamw.state[master][kind]
                moment.copy_(tensor if kind == "step" else self._weights.part(tensor, master))
        except (OSError, KeyError, SafetensorError) as error:
            raise UsageError(f"{path} is not a whole checkpoint of this model ({error!r}).") from error
