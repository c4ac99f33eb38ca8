"""Attention for prefill, which fills the bank of prefixes, and for decoding, which reads both banks."""

from collections import Counter
from collections.abc import Sequence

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


class _Grid:
    """Lines tokens up beside the bank entry that they read, so that one product serves all who share it."""

    def __init__(self, bank: Bank, entries: list[int], device: torch.device) -> None:
        self._bank = bank
        counts = Counter(entries)
        self._width = max(counts.values())
        # Copying out a few entries is cheaper than multiplying by all of them.
        few = len(counts) * 4 <= bank.size
        self._subset = torch.tensor(list(counts), device=device) if few else None
        self._size = len(counts) if few else bank.size
        next_cell = {entry: (place if few else entry) * self._width for place, entry in enumerate(counts)}
        cells = []
        for entry in entries:
            cells.append(next_cell[entry])
            next_cell[entry] += 1
        aligned = cells == list(range(self._size * self._width))
        self._cells = None if aligned else torch.tensor(cells, device=device)
        # An empty cell repeats token 0, and its result is never read.
        tokens = np.zeros(self._size * self._width, dtype=np.int64)
        tokens[cells] = np.arange(len(cells))
        self._tokens = torch.from_numpy(tokens).to(device)

    def _times(self, rows: Tensor, store: Tensor, transpose: bool) -> Tensor:
        heads, _, group, inner = rows.shape
        if self._cells is not None:
            rows = rows.index_select(1, self._tokens)
        if self._subset is not None:
            store = store.index_select(1, self._subset)
        store = store.flatten(0, 1)
        product = torch.bmm(rows.reshape(heads * self._size, -1, inner), store.mT if transpose else store)
        product = product.view(heads, self._size * self._width, group, -1)
        return product if self._cells is None else product.index_select(1, self._cells)

    def scores(self, layer: int, query: Tensor) -> Tensor:
        return self._times(query, self._bank.layers[layer][0], transpose=True)

    def mix(self, layer: int, probabilities: Tensor) -> Tensor:
        return self._times(probabilities, self._bank.layers[layer][1], transpose=False)


class DecodeLayout:
    """New tokens of seated episodes. `tokens` gives each one's seat and its index among the seat's own tokens."""

    def __init__(self, tokens: Sequence[tuple[Seat, int]], prefixes: Bank, own: Bank, device: torch.device) -> None:
        entries = [own.entries[seat.key] for seat, _ in tokens]
        self._prefix_grid = _Grid(prefixes, [prefixes.entries[seat.prefix] for seat, _ in tokens], device)
        self._own_grid = _Grid(own, entries, device)
        self._own, self._split = own, prefixes.capacity
        rows = [(seat.prefix_length, index, entry) for (seat, index), entry in zip(tokens, entries)]
        self._prefix_lengths, indices, own_entries = torch.tensor(rows, device=device).unbind(1)
        self._places = own_entries * own.capacity + indices
        self.positions = self._prefix_lengths + indices
        self._masks: dict[int | None, Tensor] = {}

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
