"""Multiplies each token's rows by the bank entry that the token reads."""

from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from llmrl.engines.builtin.cache import Bank
from llmrl.models.attention.precision import product_in_fp32

# On a CPU, starting a matrix product costs about this many multiplications, and repacking an entry this many reads.
_START_COST, _REPACKING_COST = 2**22, 9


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
    cells: Tensor  # [tokens]
    tokens: Tensor  # [cells]; an empty cell repeats token 0, and its result is never read
    subset: Tensor | None = None  # the grid's entries, where those are not all of the bank's
    summed: bool = False  # whether products are weighted sums of an entry's rows, read where they lie

    @classmethod
    def in_order(cls, bank: Bank, count: int) -> Grid:
        order = torch.arange(count, device=bank.device)
        return cls(bank, order, order)

    @classmethod
    def fitted(cls, bank: Bank, entries: list[int], group: int) -> Grid:
        """The cheapest grid for tokens that read `entries`, with `group` queries for each key."""
        counts = Counter(entries)
        width, size, subset = max(counts.values()), bank.size, None
        reads, device = len(entries) * group, bank.device
        if device.type == "cpu" and (reads - _REPACKING_COST * len(counts)) * bank.entry_size < _START_COST:
            return cls.in_order(bank, len(entries))._replace(subset=torch.tensor(entries), summed=True)
        # Copying out a few entries is cheaper than multiplying by all of them.
        if len(counts) * 4 <= bank.size:
            places = {entry: place for place, entry in enumerate(counts)}
            entries = [places[entry] for entry in entries]
            size, subset = len(counts), torch.tensor(list(counts), device=device)
        cells = assign_cells(entries, width)
        tokens = np.zeros(size * width, dtype=np.int64)
        tokens[cells] = np.arange(len(cells))
        return cls(bank, torch.tensor(cells, device=device), torch.from_numpy(tokens).to(device), subset)

    def product(self, rows: Tensor, out: Tensor) -> Callable[[Tensor], object]:
        """A function that fills `out` with `rows` times a layer's factor, from `Bank.factors`.

        rows: [heads, cells, group, inner]. out: [heads, cells, group, outer], in their dtype or in fp32.
        """
        (heads, _, group, inner), outer, size = rows.shape, out.shape[-1], self.bank.size

        def multiply(factor: Tensor) -> Tensor:
            return (
                torch.bmm(rows, factor, out=out)
                if out.dtype == rows.dtype
                else out.copy_(product_in_fp32(rows, factor))
            )

        if self.subset is None:
            rows, out = rows.view(heads * size, -1, inner), out.view(heads * size, -1, outer)
            return multiply
        matrices = (torch.arange(heads, device=rows.device)[:, None] * size + self.subset).flatten()
        if not self.summed:
            rows, out = rows.view(len(matrices), -1, inner), out.view(len(matrices), -1, outer)
            return lambda factor: multiply(factor.index_select(0, matrices))
        indices = (matrices[:, None].int() * inner + torch.arange(inner, dtype=torch.int32).repeat(group)).flatten()
        starts = torch.arange(0, len(indices) + 1, inner, dtype=torch.int32)
        weights, sums = rows.flatten(), out.view(-1, outer)

        def add_up(factor: Tensor) -> Tensor:
            table, shares = (factor, weights) if out.dtype == rows.dtype else (factor.float(), weights.float())
            return sums.copy_(
                torch.embedding_bag(table.view(-1, outer), indices, starts, False, 0, False, shares, True)[0]
            )

        return add_up
