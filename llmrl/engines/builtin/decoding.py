"""Attention for decoding, which reads all the banks of the cache."""

import math
from collections.abc import Sequence
from functools import reduce

import torch
from torch import Tensor

from llmrl.engines.builtin.cache import Cache, Places
from llmrl.engines.builtin.grids import Grid
from llmrl.engines.builtin.scheduler import Seat
from llmrl.models.attention.interface import Scoring, additive_mask
from llmrl.models.attention.precision import are_too_coarse, starts_in_fp32


class _Workspace:
    """The buffers and index tables of one step, for all its layers of one kind.

    Small calls are most of a step's time. So each buffer holds every grid, as [heads, cells, group, ...] in turn,
    and one `index_select` moves rows between the order of the tokens and that of all the grids.
    """

    def __init__(self, grids: Sequence[Grid], query: Tensor, value_dim: int, mask: Tensor, *, in_fp32: bool) -> None:
        heads, count, group, key_dim = query.shape
        capacities = [grid.bank.capacity for grid in grids]
        block = math.gcd(*capacities)  # scores move in rows of this many
        blocks = [capacity // block for capacity in capacities]

        def numbered(*shapes: tuple[int, ...]) -> list[Tensor]:
            sizes = [math.prod(shape) for shape in shapes]
            numbers = torch.arange(sum(sizes), device=query.device).split_with_sizes(sizes)
            return [part.view(shape) for part, shape in zip(numbers, shapes)]

        def to_cells(parts: Sequence[Tensor]) -> Tensor:
            return torch.cat([part.index_select(1, grid.tokens).flatten() for part, grid in zip(parts, grids)])

        def to_tokens(parts: Sequence[Tensor]) -> list[Tensor]:
            return [part.index_select(1, grid.cells) for part, grid in zip(parts, grids)]

        def buffer(widths: Sequence[int], row: int, dtype: torch.dtype = query.dtype) -> tuple[Tensor, list[Tensor]]:
            sizes = [heads * len(grid.tokens) * group * width for grid, width in zip(grids, widths)]
            whole = query.new_empty(sum(sizes), dtype=dtype)
            parts = zip(whole.split_with_sizes(sizes), widths)
            return whole.view(-1, row), [part.view(heads, -1, group, width) for part, width in parts]

        # Each order is found by moving the numbers of a buffer's rows as the rows themselves must move.
        query_rows, share_rows = numbered((count, heads))[0], numbered((heads, count, group, sum(blocks)))[0]
        score_rows = numbered(*((heads, len(grid.tokens), group, each) for grid, each in zip(grids, blocks)))
        mix_rows = numbered(*((heads, len(grid.tokens)) for grid in grids))
        self._query_order = to_cells([query_rows.T] * len(grids))
        self._score_order = torch.cat(to_tokens(score_rows), -1).flatten()
        self._share_order = to_cells(share_rows.split_with_sizes(blocks, -1))
        self._mix_order = torch.stack(to_tokens(mix_rows)).mT.flatten()

        self._query_rows, queries = buffer([key_dim] * len(grids), group * key_dim)
        self._share_rows, shares = buffer(capacities, block)
        self._score_rows, scores = buffer(capacities, block, torch.float32) if in_fp32 else (self._share_rows, shares)
        self._mix_rows, mixes = buffer([value_dim] * len(grids), group * value_dim)
        self._joined = self._score_rows.new_empty(heads, count, group, sum(capacities))
        self._joined_rows = self._joined.view(-1, block)
        self._term_rows = query.new_empty(len(self._mix_order), group * value_dim)
        self._terms = self._term_rows.view(len(grids), count, heads, group, value_dim).transpose(1, 2).unbind()
        self._by_keys = [(grid.bank, grid.product(*pair)) for grid, *pair in zip(grids, queries, scores)]
        self._by_values = [(grid.bank, grid.product(*pair)) for grid, *pair in zip(grids, shares, mixes)]
        self._mask, self._in_fp32 = mask, in_fp32

    def attend(self, layer: int, query: Tensor, scoring: Scoring) -> Tensor | None:
        """Its result lasts until the next call. None if the scores need fp32."""
        query = query.transpose(0, 1) if self._in_fp32 else query.transpose(0, 1) * scoring.scale
        torch.index_select(query.reshape(-1, self._query_rows.shape[1]), 0, self._query_order, out=self._query_rows)
        for bank, multiply in self._by_keys:
            multiply(bank.factors[layer][0])
        torch.index_select(self._score_rows, 0, self._score_order, out=self._joined_rows)
        scores = scoring.cap(self._joined.mul_(scoring.scale) if self._in_fp32 else self._joined).add_(self._mask)
        if are_too_coarse(scores):
            return None
        shares = scores.softmax(-1).to(query.dtype)
        torch.index_select(shares.view_as(self._joined_rows), 0, self._share_order, out=self._share_rows)
        for bank, multiply in self._by_values:
            multiply(bank.factors[layer][1])
        torch.index_select(self._mix_rows, 0, self._mix_order, out=self._term_rows)
        return reduce(Tensor.add_, self._terms)


class DecodeLayout:
    """New tokens of seated episodes."""

    def __init__(self, grids: Sequence[Grid], bounds: Tensor, places: Places) -> None:
        """grids: for the own tokens, the prefixes and any root. bounds: [3, tokens], as `Seat.bounds` gives them."""
        root_ends, prefix_ends, self.positions = bounds
        self._grids, self._places = grids, places
        # The positions at which each grid's keys start and stop, for each token.
        self._spans = [(prefix_ends, self.positions + 1), (root_ends, prefix_ends), (root_ends * 0, root_ends)]
        self._workspaces: dict[tuple[object, ...], _Workspace] = {}

    @classmethod
    def fitted(cls, tokens: Sequence[tuple[Seat, int]], cache: Cache, group: int) -> DecodeLayout:
        """For just these tokens, each given by its seat and its index among the seat's own."""
        root, prefixes, own = cache
        entries = [own.entries[seat.key] for seat, _ in tokens]
        read = {own: entries, prefixes: [prefixes.entries[seat.prefix] for seat, _ in tokens], root: [0] * len(tokens)}
        rows = [(*seat.bounds(index), entry, index) for (seat, index), entry in zip(tokens, entries)]
        table = torch.tensor(list(zip(*rows)), device=own.device)
        grids = [Grid.fitted(bank, each, group) for bank, each in read.items() if bank.size]
        return cls(grids, table[:3], (table[3], table[4]))

    def _mask(self, scoring: Scoring, dtype: torch.dtype) -> Tensor:
        visible = []
        for grid, (starts, stops) in zip(self._grids, self._spans):
            keys = starts[:, None] + torch.arange(grid.bank.capacity, device=starts.device)
            visible.append((keys < stops[:, None]) & scoring.in_window(self.positions[:, None], keys))
        return additive_mask(torch.cat(visible, 1), dtype)[:, None]

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        self._grids[0].bank.write(layer, self._places, key, value)
        for in_fp32 in (starts_in_fp32(query), True):
            kind = (scoring.window, query.shape, value.shape, in_fp32)
            if kind not in self._workspaces:
                mask = self._mask(scoring, query.dtype)
                self._workspaces[kind] = _Workspace(self._grids, query, value.shape[-1], mask, in_fp32=in_fp32)
            if (mixed := self._workspaces[kind].attend(layer, query, scoring)) is not None:
                return mixed
        raise AssertionError("fp32 scores are never too coarse")
