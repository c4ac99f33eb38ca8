"""Attention for prefill, which fills the cache with prefixes, and for decoding, which reads all its banks."""

from collections import Counter
from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from llmrl.models.attention import Scoring, additive_mask
from llmrl.models.tree_attention import TreeLayout
from llmrl.rollout.cache import Bank, Cache
from llmrl.rollout.scheduler import Seat
from llmrl.types import Tree


class PrefillLayout(TreeLayout):
    """A tree that follows the first `known` tokens of `root`. Each of its paths is stored in `bank` under its name."""

    def __init__(
        self, tree: Tree, paths: dict[int, np.ndarray], bank: Bank, root: Bank, known: int, device: torch.device
    ) -> None:
        positions = torch.cat([torch.arange(known), tree.positions + known])
        ends = torch.cat([torch.full((known,), len(positions)), tree.ends + known])
        super().__init__(Tree(positions, ends), device, known)
        places = [bank.entries[name] * bank.capacity + np.arange(len(path)) for name, path in paths.items()]
        self._bank, self._root = bank, root
        self._places = torch.from_numpy(np.concatenate(places)).to(device)
        self._tokens = torch.from_numpy(np.concatenate(list(paths.values()))).to(device)

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        self._bank.write(layer, self._places, key.index_select(1, self._tokens), value.index_select(1, self._tokens))
        if self._known:
            pairs = zip(self._root.layers[layer], (key, value))
            key, value = (torch.cat([store[:, 0, : self._known], states], 1) for store, states in pairs)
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

    def __init__(self, root: Bank, prefixes: Grid, own: Grid, bounds: Tensor, places: Tensor) -> None:
        """bounds: [3, tokens], as `Seat.bounds` gives them. places: [tokens], in the bank of own tokens."""
        root_ends, prefix_ends, self.positions = bounds
        self._own, self._places = own.bank, places
        # Each grid, with the positions at which its keys start and stop for each token.
        self._spans = [(own, prefix_ends, self.positions + 1), (prefixes, root_ends, prefix_ends)]
        if root.size:
            self._spans.append((Grid(root), torch.zeros_like(root_ends), root_ends))
        self._grids = [grid for grid, *_ in self._spans]
        self._widths = [grid.bank.capacity for grid in self._grids]
        self._masks: dict[int | None, Tensor] = {}

    @classmethod
    def fitted(cls, tokens: Sequence[tuple[Seat, int]], cache: Cache, device: torch.device) -> "DecodeLayout":
        """For just these tokens, each given by its seat and its index among the seat's own."""
        root, prefixes, own = cache
        entries = [own.entries[seat.key] for seat, _ in tokens]
        prefix_grid = Grid.fitted(prefixes, [prefixes.entries[seat.prefix] for seat, _ in tokens], device)
        rows = [(*seat.bounds(index), entry * own.capacity + index) for (seat, index), entry in zip(tokens, entries)]
        table = torch.tensor(rows, device=device).T
        return cls(root, prefix_grid, Grid.fitted(own, entries, device), table[:3], table[3])

    def _mask(self, scoring: Scoring, dtype: torch.dtype) -> Tensor:
        visible = []
        for grid, starts, stops in self._spans:
            keys = starts[:, None] + torch.arange(grid.bank.capacity, device=starts.device)
            visible.append((keys < stops[:, None]) & scoring.in_window(self.positions[:, None], keys))
        return additive_mask(torch.cat(visible, 1), dtype)[:, None]

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        self._own.write(layer, self._places, key, value)
        if scoring.window not in self._masks:
            self._masks[scoring.window] = self._mask(scoring, query.dtype)
        query = (query * scoring.scale).contiguous()
        scores = torch.cat([grid.scores(layer, query) for grid in self._grids], -1)
        shares = scoring.cap(scores).add_(self._masks[scoring.window]).softmax(-1).split_with_sizes(self._widths, -1)
        return reduce(Tensor.add_, [grid.mix(layer, share) for grid, share in zip(self._grids, shares)])
