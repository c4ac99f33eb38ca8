"""Attention over a prefix tree in one fused kernel, compiled by torch's flex attention."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from llmrl.models.attention.interface import Scoring
from llmrl.models.internals import of_any_length, recompile_limit
from llmrl.types import Tree

BLOCK = 128
# All lengths share a kernel, but each scoring, head shape and set of needed gradients has its own.
_MAX_KERNELS = 64


class FlexLayout:
    def __init__(self, tree: Tree, device: torch.device) -> None:
        tokens = len(tree.ends)
        # A size of 1 would be compiled apart, so there are at least two blocks. Padding sees only itself.
        padding = torch.arange(tokens, max(-(-tokens // BLOCK), 2) * BLOCK)
        self._tree = Tree(torch.cat([tree.positions, padding * 0]), torch.cat([tree.ends, padding + 1]))
        self._positions, self._ends = (
            of_any_length(values.int().to(device), 0) for values in (self._tree.positions, self._tree.ends)
        )
        self._blocks: dict[int | None, list[Tensor]] = {}
        self.positions = tree.positions.to(device)

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        if scoring.window not in self._blocks:
            partly, wholly = visible_blocks(self._tree, scoring)
            grids = (partly, wholly, partly.T, wholly.T)
            self._blocks[scoring.window] = [each for grid in grids for each in _listed(grid, query.device)]
        heads, tokens, group, _ = query.shape
        padded = [self._padded(states) for states in (query.transpose(1, 2).flatten(0, 1), key, value)]
        with recompile_limit(_MAX_KERNELS):
            output = _kernel()(*padded, self._positions, self._ends, self._blocks[scoring.window], scoring)
        return output[0, :, :tokens].unflatten(0, (heads, group)).transpose(1, 2)

    def _padded(self, states: Tensor) -> Tensor:
        """Always a fresh, contiguous [1, heads, tokens, dim], since other strides would be compiled apart."""
        heads, tokens, dim = states.shape
        padding = states.new_zeros(1, heads, len(self._ends) - tokens, dim)
        return of_any_length(torch.cat([states[None], padding], 2).contiguous(), 2)


def visible_blocks(tree: Tree, scoring: Scoring) -> tuple[Tensor, Tensor]:
    """[query blocks, key blocks] each: where the kernel must ask token by token, and where all see all.

    Worked out from each block's extremes, never from all pairs of tokens.
    """
    first_end, last_end = tree.ends.view(-1, BLOCK).aminmax(dim=1)
    lowest, highest = tree.positions.view(-1, BLOCK).aminmax(dim=1)
    keys = torch.arange(0, len(tree.ends), BLOCK)
    queries = keys[:, None]
    some = (keys <= queries) & (queries < last_end) & scoring.in_window(lowest[:, None], highest)
    every = (keys < queries) & (queries + BLOCK <= first_end) & scoring.in_window(highest[:, None], lowest)
    return some & ~every, every


def _listed(grid: Tensor, device: torch.device) -> tuple[Tensor, Tensor]:
    """As a BlockMask holds it: how many blocks each row has, and their columns ahead of the others."""
    counts, columns = grid.sum(-1), grid.contiguous().argsort(dim=-1, descending=True, stable=True)
    counts, columns = (each[None, None].int().to(device) for each in (counts, columns))
    return of_any_length(counts, 2), of_any_length(columns, 2, 3)


def _attend(
    query: Tensor, key: Tensor, value: Tensor, positions: Tensor, ends: Tensor, blocks: Any, scoring: Scoring
) -> Any:
    def visible(batch: Tensor, head: Tensor, q: Tensor, k: Tensor) -> Tensor:
        in_tree = (k <= q) & (q < ends[k])
        return in_tree if scoring.window is None else in_tree & scoring.in_window(positions[q], positions[k])

    def capped(score: Tensor, batch: Tensor, head: Tensor, q: Tensor, k: Tensor) -> Tensor:
        return (score / scoring.softcap).tanh() * scoring.softcap if scoring.softcap else score

    # The mask is built inside the compiled function, where its lengths are symbols and not constants.
    fields: list[Any] = [(query.shape[2], key.shape[2]), *blocks, (BLOCK, BLOCK), visible]
    return flex_attention(query, key, value, capped, BlockMask(*fields), scoring.scale, enable_gqa=True)


@cache
def _kernel() -> Callable[..., Tensor]:
    return torch.compile(_attend, fullgraph=True, dynamic=False)
