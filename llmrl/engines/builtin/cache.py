"""Storage for keys and values."""

from collections.abc import Collection
from typing import NamedTuple

import torch
from torch import Tensor

from llmrl.models.probe import CacheShape

Places = tuple[Tensor, Tensor]  # each token's entry, and its index there


class Bank:
    """For each layer, keys and values as [heads, entries, capacity, dim], with an entry for each name.

    Attention multiplies by these tensors whole, so they are kept close to the size of what they hold.
    """

    def __init__(
        self, shapes: dict[int, CacheShape], dtype: torch.dtype, device: torch.device, growth: int, min_fill: float
    ) -> None:
        """Capacity is a multiple of `growth`. Free entries are dropped once no more than `min_fill` are in use."""
        self.entries: dict[int, int] = {}
        self.size = self.capacity = self.resizes = 0
        self.layers = {
            layer: tuple(torch.zeros(heads, 0, 0, dim, dtype=dtype, device=device) for dim in dims)
            for layer, (heads, *dims) in shapes.items()
        }
        # The same memory as attention multiplies by it: [heads x entries, dim, capacity] and [..., capacity, dim].
        self.factors: dict[int, tuple[Tensor, Tensor]] = {}
        self.device, self._growth, self._min_fill = device, growth, min_fill

    @property
    def entry_size(self) -> int:
        """How many numbers an entry's keys take in one layer."""
        heads, _, capacity, dim = next(iter(self.layers.values()))[0].shape
        return heads * capacity * dim

    def hold(self, names: Collection[int], length: int) -> list[int]:
        """Keeps just these names, with room for `length` tokens each. Returns the names that are new."""
        self.entries = {name: entry for name, entry in self.entries.items() if name in names}
        capacity = -(-max(length, 1) // self._growth) * self._growth
        if capacity != self.capacity or not self._min_fill * self.size < len(names) <= self.size:
            self._resize(len(names), capacity)
        new = [name for name in names if name not in self.entries]
        self.entries.update(zip(new, sorted(set(range(self.size)) - set(self.entries.values()))))
        return new

    def write(self, layer: int, places: Places, key: Tensor, value: Tensor) -> None:
        """key, value: [heads, tokens, dim]."""
        for store, states in zip(self.layers[layer], (key, value)):
            store[:, *places] = states

    def _resize(self, size: int, capacity: int) -> None:
        kept = torch.tensor(list(self.entries.values()), dtype=torch.long, device=self.device)
        length = min(capacity, self.capacity)

        # Layer by layer, so that the cache never exists twice.
        for layer, (keys, values) in self.layers.items():
            new_keys = keys.new_zeros(len(keys), size, keys.shape[-1], capacity)
            new_values = values.new_zeros(len(values), size, capacity, values.shape[-1])
            new_keys[:, : len(kept), :, :length] = keys.mT.index_select(1, kept)[..., :length]
            new_values[:, : len(kept), :length] = values.index_select(1, kept)[:, :, :length]
            self.layers[layer] = new_keys.mT, new_values
            self.factors[layer] = new_keys.flatten(0, 1), new_values.flatten(0, 1)
        self.entries = {name: entry for entry, name in enumerate(self.entries)}
        self.size, self.capacity = size, capacity
        self.resizes += 1


class Cache(NamedTuple):
    """An episode's keys lie in these three, in this order."""

    root: Bank  # one entry, or none
    prefixes: Bank
    own: Bank
