"""The memory of the KV cache."""

from collections.abc import Hashable, Mapping
from typing import Any

import torch
from torch import Tensor

from llmrl.models.hardware import upload
from llmrl.models.probe import AttentionKind
from llmrl.models.recurrent.mixers import State

_CLEARED_AHEAD = 8


class Pool:
    """For each layer, keys and values as [pages, heads, page size x dim]. Attention decides the order within a page."""

    def __init__(
        self, kinds: dict[int, AttentionKind], page_size: int, dtype: torch.dtype, device: torch.device
    ) -> None:
        self.kinds, self.page_size, self.dtype, self.device = kinds, page_size, dtype, device
        # Kernels find the pages through these, so a recorded graph outlives the memory of any one rollout.
        self.addresses = torch.zeros(max(kinds) + 1, 2, dtype=torch.long, device=device)
        self.release()

    @property
    def token_bytes(self) -> int:
        return sum(heads * sum(dims) for (heads, *dims), *_ in self.kinds.values()) * self.dtype.itemsize

    def release(self) -> None:
        self.layers: dict[int, list[Tensor]] = {}
        self.memo: dict[Hashable, Any] = {}  # what a layout keeps from pass to pass, while the memory stays
        self.capacity = self.cleared = 0

    def reserve(self, capacity: int) -> None:
        """Called once in a rollout, unless episodes that begin late need more pages than the first ones did."""
        addresses = torch.zeros(self.addresses.shape, dtype=torch.long)
        for layer, ((heads, *dims), *_) in self.kinds.items():
            sizes = [(capacity, heads, self.page_size * dim) for dim in dims]
            stores = [torch.empty(size, dtype=self.dtype, device=self.device) for size in sizes]
            for store, old in zip(stores, self.layers.get(layer, ())):
                store[: self.cleared] = old[: self.cleared]
            self.layers[layer], addresses[layer] = stores, torch.tensor([store.data_ptr() for store in stores])
        self.addresses.copy_(addresses)
        self.capacity, self.memo = capacity, {}

    def prepare(self, touched: int, copies: dict[int, int]) -> None:
        """Before a pass that uses only the first `touched` pages."""
        if touched > self.cleared:
            # A masked key or value is still multiplied, so it must be finite. A CPU pays only for what it clears.
            end = min(touched + _CLEARED_AHEAD, self.capacity) if self.device.type == "cpu" else self.capacity
            for store in self._stores():
                store[self.cleared : end] = 0
            self.cleared = end
        if copies:
            targets, sources = upload(torch.tensor([list(copies), list(copies.values())]), self.device)
            for store in self._stores():
                store.index_copy_(0, targets, store.index_select(0, sources))

    def _stores(self) -> list[Tensor]:
        return [*stores for stores in self.layers.values()]


class StateStore:
    """For each recurrent layer, its state as [slots, ...]. It grows as the scheduler takes slots."""

    def __init__(self, blanks: Mapping[int, State], device: torch.device) -> None:
        self.layers = {
            layer: {key: blank.to(device) for key, blank in state.items()} for layer, state in blanks.items()
        }
        self._capacity = 0

    def prepare(self, touched: int) -> None:
        if touched > self._capacity:
            self._capacity = touched + touched // 4 + _CLEARED_AHEAD
            for state in self.layers.values():
                for key, old in state.items():
                    state[key] = old.new_zeros(self._capacity, *old.shape[1:])
                    state[key][: len(old)] = old
