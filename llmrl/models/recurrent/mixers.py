"""Runs a model's own recurrent or convolution layer, a mixer, from a given state, and takes the one that it leaves."""

from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from llmrl.models.recurrent.lean import lean_forward

# A convolution's last inputs, or a recurrence's memory, each [rows, ...]. A mixer may have several of a kind.
type State = dict[tuple[str, int], Tensor]

_MIN_CHUNK = 8


class _Cache:
    """The part of transformers' cache that a mixer calls. It overwrites nothing, so gradients flow through it."""

    def __init__(self, state: State) -> None:
        self.before = state
        self.after: State = {}

    def get_conv_state(self, layer_idx: int, state_idx: int = 0) -> None:
        """Given one, the mixer would update it in place. Without, it calls `update_conv_state`."""

    def update_conv_state(self, inputs: Tensor, layer_idx: int, *, conv_kernel_size: int, state_idx: int = 0) -> Tensor:
        key, length = ("conv", state_idx), conv_kernel_size - 1
        # Channels are last in memory, as they are in the layer before.
        earlier = self.before[key] if self.before else inputs.new_zeros(len(inputs), length, inputs.shape[1])
        joined = torch.cat([earlier, inputs.mT], 1)
        self.after[key] = joined[:, inputs.shape[-1] :]
        return joined.mT

    def get_recurrent_state(self, layer_idx: int, state_idx: int = 0) -> Tensor | None:
        return self.before.get(("recurrent", state_idx))

    def update_recurrent_state(self, state: Tensor, layer_idx: int, state_idx: int = 0) -> None:
        self.after["recurrent", state_idx] = state

    def get_recurrent_states_to_keep(self, layer_idx: int) -> int:
        return 0


class Router(Protocol):
    def mix(self, mixer: Mixer, hidden: Tensor) -> Tensor:
        """The mixer's output for all the tokens of a pass. Both are [tokens, width]."""


class Mixer:
    """Stands in for a mixer's `forward`. A packed pass brings a `recurrence`, which says who follows whom."""

    def __init__(self, module: Any) -> None:
        self.layer: int = module.layer_idx
        self._module = module
        self._forward: Callable[..., Tensor] = module.forward
        # A GPU may have the family's fused kernels.
        kind: Any = type(module)
        is_stock = kind.__module__.startswith("transformers.") and "forward" not in vars(module)
        self._on_cpu = partial(lean_forward(kind), module) if is_stock else self._forward

    def __call__(self, hidden_states: Tensor, *others: Any, recurrence: Router | None = None, **named: Any) -> Tensor:
        if recurrence is None:
            return self._forward(hidden_states, *others, **named)
        return recurrence.mix(self, hidden_states[0])[None]

    def run(self, hidden: Tensor, state: State) -> tuple[Tensor, State]:
        """hidden: [rows, tokens, width]. An empty state is that of a text's start. `state` may be overwritten."""
        cache, module, forward = _Cache(state), self._module, self._on_cpu if hidden.is_cpu else self._forward
        if (own := getattr(module, "chunk_size", None)) is None:
            return forward(hidden, cache=cache), cache.after
        # Rows are padded to whole chunks, at a cost that grows with the chunk's square.
        module.chunk_size = min(own, max(1 << (hidden.shape[1] - 1).bit_length(), _MIN_CHUNK))
        try:
            return forward(hidden, cache=cache), cache.after
        finally:
            module.chunk_size = own


def find_mixers(model: nn.Module) -> list[nn.Module]:
    """Every recurrent layer that transformers has begins with a short convolution."""
    return [module for module in model.modules() if any(isinstance(child, nn.Conv1d) for child in module.children())]
