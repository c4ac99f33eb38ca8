"""Attention over a prefix tree in fused kernels, for a GPU."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from llmrl.models.attention.interface import Scoring
from llmrl.models.hardware import upload
from llmrl.models.probe import CacheShape
from llmrl.types import Tree
lazy from llmrl.models.attention import kernels

OPTIONS = {"enable_fp_fusion": True}  # for every launch, since Triton's default is changing
# By the bytes of a padded head: tokens in a block, and blocks loaded ahead. scripts/compile_kernels.py checks that
# these fit the 99 KB of shared memory that the smallest cards give a program.
_TILINGS = {128: (64, 3), 256: (64, 2), 512: (32, 2), 1024: (16, 2)}


def power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def by_token(states: Tensor) -> Tensor:
    """From [heads, tokens, ...] to [tokens, heads, ...], in which each token's numbers are contiguous."""
    states = states.transpose(0, 1)
    return states if states[0].is_contiguous() else states.contiguous()


class Tiling(NamedTuple):
    """A kernel's sizes for one shape of head."""

    dims: dict[str, int]
    block: int
    stages: int

    @classmethod
    def of(cls, shape: CacheShape, dtype: torch.dtype) -> Tiling:
        width = max(power_of_two(max(shape.key_dim, shape.value_dim)), 16)
        # fp32 products do not use the tensor cores, and take minutes to compile in large blocks.
        size = max(width * dtype.itemsize, 128 if dtype.itemsize == 2 else 1024)
        return cls(
            {"KEY_DIM": shape.key_dim, "VALUE_DIM": shape.value_dim, "WIDTH": width}, *_TILINGS.get(size, (16, 1))
        )

    @property
    def launch(self) -> dict[str, int]:
        return {"BLOCK": self.block, "num_stages": self.stages, **OPTIONS}


class _Blocks(NamedTuple):
    """A tree, padded to whole blocks, with the blocks of keys that each block of queries meets and the reverse."""

    keys_met: Tensor
    queries_met: Tensor
    ends: Tensor
    positions: Tensor

    @classmethod
    def of(cls, tree: Tree, scoring: Scoring, block: int) -> _Blocks:
        """From each block's extremes, never from all pairs of tokens. Padding sees only itself."""
        tokens, device = len(tree.ends), tree.ends.device
        padding = torch.arange(tokens, tokens + -tokens % block, device=device)
        ends, positions = torch.cat([tree.ends, padding + 1]).int(), torch.cat([tree.positions, padding * 0]).int()
        lowest, highest = positions.view(-1, block).aminmax(dim=1)
        keys = torch.arange(0, len(ends), block, device=device)
        meet = (keys <= keys[:, None]) & (keys[:, None] < ends.view(-1, block).amax(1))
        meet &= scoring.in_window(lowest[:, None], highest)
        keys_met, queries_met = (
            torch.cat([grid.sum(1, keepdim=True), grid.byte().argsort(dim=1, descending=True, stable=True)], 1)
            for grid in (meet, meet.T)
        )
        return cls(keys_met.int().contiguous(), queries_met.int().contiguous(), ends, positions)


class FusedTreeLayout:
    def __init__(self, tree: Tree, device: torch.device) -> None:
        self._tree = Tree(*upload(torch.stack([tree.positions, tree.ends]), device))
        self.positions = self._tree.positions
        self._blocks: dict[tuple[int | None, int], _Blocks] = {}

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        tiling = Tiling.of(CacheShape(len(key), key.shape[-1], value.shape[-1]), query.dtype)
        if (kind := (scoring.window, tiling.block)) not in self._blocks:
            self._blocks[kind] = _Blocks.of(self._tree, scoring, tiling.block)
        settings = {"tokens": key.shape[1], "scale": scoring.scale, "HEADS": len(key), "GROUP": query.shape[2]}
        settings |= scoring.kernel_constants | tiling.dims | tiling.launch
        states = (each.transpose(0, 1).contiguous() for each in (query, key, value))
        # Triton launches on the thread's current GPU, which in a tool's thread is the first on every rank.
        with torch.cuda.device_of(query):
            return _FusedAttention.apply(*states, scoring.sinks, self._blocks[kind], settings).transpose(0, 1)


class _FusedAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, blocks: _Blocks, settings: Any
    ) -> Tensor:
        keys_met, _, *tree = blocks
        grid = len(keys_met), query.shape[1] * query.shape[2]
        output = query.new_empty(*query.shape[:-1], value.shape[-1])
        normalisers = query.new_empty(grid[1], len(blocks.ends), dtype=torch.float32)
        kernels.forward[grid](query, key, value, output, normalisers, sinks, keys_met, *tree, **settings)
        ctx.save_for_backward(query, key, value, output, normalisers, sinks)
        ctx.blocks, ctx.settings, ctx.grid = blocks, settings, grid
        return output

    @staticmethod
    def backward(ctx: Any, output_grad: Tensor) -> tuple[Tensor | None, ...]:
        *states, output, normalisers, sinks = ctx.saved_tensors
        keys_met, queries_met, *tree = ctx.blocks
        output_grad, sums = output_grad.contiguous(), (normalisers, torch.empty_like(normalisers))
        query_grad, key_grads, value_grads = (torch.empty_like(each) for each in (states[0], states[0], output))
        kernels.query_backward[ctx.grid](
            *states, output, output_grad, query_grad, *sums, keys_met, *tree, **ctx.settings
        )
        kernels.key_backward[ctx.grid](
            *states, output_grad, key_grads, value_grads, *sums, queries_met, *tree, **ctx.settings
        )
        sinks_grad = (
            None if sinks is None else -((sinks.view(-1, 1) - normalisers).exp() * sums[1]).sum(1).view_as(sinks)
        )
        return query_grad, key_grads.sum(2), value_grads.sum(2), sinks_grad, None, None
