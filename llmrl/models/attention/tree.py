"""Attention over a prefix tree, in plain matrix products.

The tree is cut into tiles of neighbouring queries, and a tile reads only the keys that some query in it can see.
Scores are recomputed in the backward pass, so memory grows with the tokens and not with their square.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from llmrl.models.attention.interface import Scoring, additive_mask
from llmrl.models.attention.precision import are_too_coarse, product_in_fp32, starts_in_fp32
from llmrl.models.internals import softmax_backward
from llmrl.types import Tree


def _rounded(keys: int) -> int:
    """oneDNN compiles a kernel for each shape, so key counts are rounded up to eight for each doubling."""
    return keys + -keys % max(32, 2 ** keys.bit_length() // 16)


class _Tile(NamedTuple):
    queries: slice
    keys: Tensor  # [kv heads x keys], rows of the flattened keys
    mask: Tensor  # [queries, 1, last keys]; every query sees the keys before those


class TwoWay(NamedTuple):
    """In these layers, a token of a picture attends to the rest of that picture too."""

    layers: frozenset[int]
    last: Tensor  # [tokens], the last token that each attends to


class TreeLayout:
    def __init__(self, tree: Tree, device: torch.device, two_way: TwoWay | None = None) -> None:
        self.positions = tree.positions.to(device)
        self._tree, self._two_way = tree, two_way
        self._tile_size = 96 if device.type == "cpu" else 512
        self._tiles: dict[tuple[Any, ...], list[_Tile]] = {}

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        last = self._two_way.last if self._two_way and layer in self._two_way.layers else None
        kind = (scoring.window, len(key), last is None)
        if kind not in self._tiles:
            starts = range(0, len(self._tree.positions), self._tile_size)
            self._tiles[kind] = [self._tile(start, key, scoring, last) for start in starts]
        states = query, key.contiguous(), value.contiguous()
        return _TiledAttention.apply(*states, scoring.sinks, self._tiles[kind], scoring)

    def _tile(self, start: int, key: Tensor, scoring: Scoring, last: Tensor | None) -> _Tile:
        positions, ends = self._tree.positions, self._tree.ends
        heads, tokens, _ = key.shape
        stop = min(start + self._tile_size, tokens)
        reach = stop if last is None else int(last[stop - 1]) + 1
        reachable = (ends[:reach] > start) & scoring.in_window(positions[start:stop].min(), positions[:reach])
        keys = reachable.nonzero().squeeze(1)
        count = len(keys)
        keys = torch.nn.functional.pad(keys, (0, _rounded(count) - count))
        queries = torch.arange(start, stop)[:, None]
        visible = (keys <= (queries if last is None else last[queries])) & (queries < ends[keys])
        visible &= scoring.in_window(positions[queries], positions[keys])
        visible[:, count:] = False
        rows = (torch.arange(heads)[:, None] * tokens + keys).flatten()
        seen_by_all = int(visible.all(0).cumprod(0).sum()) // 32 * 32
        mask = additive_mask(visible[:, seen_by_all:].to(key.device), key.dtype)[:, None]
        return _Tile(slice(start, stop), rows.to(key.device), mask)


def _read(states: Tensor, tile: _Tile) -> Tensor:
    heads, _, dim = states.shape
    return states.view(-1, dim).index_select(0, tile.keys).view(heads, -1, dim)


def _scaled_queries(query: Tensor, tile: _Tile, scoring: Scoring) -> Tensor:
    return (query[:, tile.queries] * scoring.scale).flatten(1, 2)


def _scores(query: Tensor, keys: Tensor, tile: _Tile, scoring: Scoring, *, in_fp32: bool) -> Tensor:
    """Before the cap and the mask."""
    if in_fp32:
        return product_in_fp32(query[:, tile.queries].flatten(1, 2), keys.mT).mul_(scoring.scale)
    return torch.bmm(_scaled_queries(query, tile, scoring), keys.mT)


def _masked(scores: Tensor, tile: _Tile) -> Tensor:
    queries, _, masked = tile.mask.shape
    scores.unflatten(1, (queries, -1))[..., scores.shape[-1] - masked :].add_(tile.mask)
    return scores


class _TiledAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, tiles: list[_Tile], scoring: Scoring
    ) -> Tensor:
        """`sinks` are the scoring's, given again so that they get a gradient."""
        ctx.save_for_backward(query, key, value)
        ctx.tiles, ctx.scoring, ctx.in_fp32 = tiles, scoring, []
        heads, tokens, group, _ = query.shape
        output = query.new_empty(tokens, heads, group, value.shape[-1]).transpose(0, 1)
        for tile in tiles:
            keys = _read(key, tile)
            for in_fp32 in (starts_in_fp32(query), True):
                scores = _masked(scoring.cap(_scores(query, keys, tile, scoring, in_fp32=in_fp32)), tile)
                if not are_too_coarse(scores):
                    break
            ctx.in_fp32.append(in_fp32)
            mixed = torch.bmm(scoring.softmax(scores).to(value.dtype), _read(value, tile))
            output[:, tile.queries] = mixed.unflatten(1, (-1, group))
        return output

    @staticmethod
    def backward(ctx: Any, output_grad: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value = ctx.saved_tensors
        scoring: Scoring = ctx.scoring
        query_grad = torch.empty_like(query)
        # A shared prefix collects a term from every tile, which is too many to add up in bf16.
        key_grad, value_grad = (torch.zeros_like(states, dtype=torch.float32) for states in (key, value))
        sinks_grad = None if scoring.sinks is None else torch.zeros_like(scoring.sinks)
        for tile, in_fp32 in zip(ctx.tiles, ctx.in_fp32):
            queries, keys = _scaled_queries(query, tile, scoring), _read(key, tile)
            mixed_grad = output_grad[:, tile.queries].flatten(1, 2)
            scores = _scores(query, keys, tile, scoring, in_fp32=True) if in_fp32 else torch.bmm(queries, keys.mT)
            scores = scoring.cap(scores)
            cap_slope = 1 - (scores / scoring.softcap).square() if scoring.softcap else None
            probabilities = scoring.softmax(_masked(scores, tile))
            scores_grad = softmax_backward(torch.bmm(mixed_grad, _read(value, tile).mT).to(scores.dtype), probabilities)
            if sinks_grad is not None:
                # A softmax's gradients add up to 0, the sink's included.
                sinks_grad -= scores_grad.sum(-1, dtype=torch.float32).unflatten(1, (len(tile.mask), -1)).sum(1)
            if cap_slope is not None:
                scores_grad *= cap_slope
            scores_grad, probabilities = scores_grad.to(query.dtype), probabilities.to(query.dtype)
            query_grad[:, tile.queries] = torch.bmm(scores_grad, keys).unflatten(1, (len(tile.mask), -1))
            for total, left, right in ((key_grad, scores_grad, queries), (value_grad, probabilities, mixed_grad)):
                total.flatten(0, 1).index_add_(0, tile.keys, torch.bmm(left.mT, right).flatten(0, 1).float())
        return (
            query_grad.mul_(scoring.scale),
            key_grad.to(key.dtype),
            value_grad.to(value.dtype),
            sinks_grad,
            None,
            None,
        )
