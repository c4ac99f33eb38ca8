"""Attention for prefill, which fills the bank of prefixes, and for decoding, which reads both banks."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from llmrl.models.attention import Scoring, additive_mask
from llmrl.models.tree_attention import TreeLayout
from llmrl.rollout.cache import Bank
from llmrl.rollout.scheduler import Seat
from llmrl.types import Tree


class PrefillLayout(TreeLayout):
    """A tree of prefixes, each of whose paths is stored under its name."""

    def __init__(self, tree: Tree, paths: dict[int, np.ndarray], bank: Bank, device: torch.device) -> None:
        super().__init__(tree, device)
        places = [bank.entries[name] * bank.capacity + np.arange(len(path)) for name, path in paths.items()]
        self._bank = bank
        self._places = torch.from_numpy(np.concatenate(places)).to(device)
        self._tokens = torch.from_numpy(np.concatenate(list(paths.values()))).to(device)

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        self._bank.write(layer, self._places, key.index_select(1, self._tokens), value.index_select(1, self._tokens))
        return super().attend(layer, query, key, value, scoring)


def assign_cells(entries: list[int], width: int) -> list[int]:
    """A cell for each token, in a grid that has `width` of them for each entry."""
    if width == 1:
        return entries
    taken = dict.fromkeys(entries, 0)
    cells = []
    for entry in entries:
        cells.append(entry * width + taken[entry])
        taken[entry] += 1
    return cells


class Grid(NamedTuple):
    """Lines tokens up beside the bank entry that they read, so that one product serves all who share it."""

    bank: Bank
    cells: Tensor | None = None  # [tokens]; None where the tokens fill the grid in order
    tokens: Tensor | None = None  # [cells]; an empty cell repeats token 0, and its result is never read
    subset: Tensor | None = None  # the grid's entries, where those are not all of the bank's

    @classmethod
    def fitted(cls, bank: Bank, entries: list[int], device: torch.device) -> "Grid":
        """The smallest grid for tokens that read `entries`."""
        counts = Counter(entries)
        width, size, subset = max(counts.values()), bank.size, None
        # Copying out a few entries is cheaper than multiplying by all of them.
        if len(counts) * 4 <= bank.size:
            places = {entry: place for place, entry in enumerate(counts)}
            entries = [places[entry] for entry in entries]
            size, subset = len(counts), torch.tensor(list(counts), device=device)
        cells = assign_cells(entries, width)
        if cells == list(range(size * width)):
            return cls(bank, subset=subset)
        tokens = np.zeros(size * width, dtype=np.int64)
        tokens[cells] = np.arange(len(cells))
        return cls(bank, torch.tensor(cells, device=device), torch.from_numpy(tokens).to(device), subset)

    def _times(self, rows: Tensor, store: Tensor, transpose: bool) -> Tensor:
        heads, _, group, inner = rows.shape
        if self.tokens is not None:
            rows = rows.index_select(1, self.tokens)
        if self.subset is not None:
            store = store.index_select(1, self.subset)
        store = store.flatten(0, 1)
        product = torch.bmm(rows.reshape(len(store), -1, inner), store.mT if transpose else store)
        product = product.view(heads, rows.shape[1], group, -1)
        return product if self.cells is None else product.index_select(1, self.cells)

    def scores(self, layer: int, query: Tensor) -> Tensor:
        return self._times(query, self.bank.layers[layer][0], transpose=True)

    def mix(self, layer: int, probabilities: Tensor) -> Tensor:
        return self._times(probabilities, self.bank.layers[layer][1], transpose=False)


class DecodeLayout:
    """New tokens of seated episodes."""

    def __init__(self, prefixes: Grid, own: Grid, prefix_lengths: Tensor, indices: Tensor, places: Tensor) -> None:
        """[tokens] each: a token's index among its seat's own, and its place in their bank."""
        self._prefix_grid, self._own_grid = prefixes, own
        self._own, self._split = own.bank, prefixes.bank.capacity
        self._prefix_lengths, self._places = prefix_lengths, places
        self.positions = prefix_lengths + indices
        self._masks: dict[int | None, Tensor] = {}

    @classmethod
    def fitted(
        cls, tokens: Sequence[tuple[Seat, int]], prefixes: Bank, own: Bank, device: torch.device
    ) -> "DecodeLayout":
        """For just these tokens, each given by its seat and its index among the seat's own."""
        entries = [own.entries[seat.key] for seat, _ in tokens]
        prefix_grid = Grid.fitted(prefixes, [prefixes.entries[seat.prefix] for seat, _ in tokens], device)
        rows = [(seat.prefix_length, index, entry) for (seat, index), entry in zip(tokens, entries)]
        prefix_lengths, indices, own_entries = torch.tensor(rows, device=device).unbind(1)
        places = own_entries * own.capacity + indices
        return cls(prefix_grid, Grid.fitted(own, entries, device), prefix_lengths, indices, places)

    def _mask(self, scoring: Scoring, dtype: torch.dtype) -> Tensor:
        columns = torch.arange(self._split + self._own.capacity, device=self.positions.device)
        lengths, queries = self._prefix_lengths[:, None], self.positions[:, None]
        in_prefix = columns < self._split
        keys = torch.where(in_prefix, columns, columns - self._split + lengths)
        visible = torch.where(in_prefix, keys < lengths, keys <= queries) & scoring.in_window(queries, keys)
        return additive_mask(visible, dtype)[:, None]

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        self._own.write(layer, self._places, key, value)
        if scoring.window not in self._masks:
            self._masks[scoring.window] = self._mask(scoring, query.dtype)
        query = (query * scoring.scale).contiguous()
        scores = torch.cat([self._prefix_grid.scores(layer, query), self._own_grid.scores(layer, query)], -1)
        probabilities = scoring.cap(scores).add_(self._masks[scoring.window]).softmax(-1)
        shared, own = probabilities.tensor_split([self._split], -1)
        return self._prefix_grid.mix(layer, shared).add_(self._own_grid.mix(layer, own))
