"""Attention over pages in one fused kernel, for prefill and decoding alike."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from llmrl.engines.builtin.pages import Plan
from llmrl.engines.builtin.pool import Pool
from llmrl.engines.builtin.table import PageTable
from llmrl.models.attention.fused import OPTIONS, Tiling, by_token, power_of_two
from llmrl.models.attention.interface import Scoring
from llmrl.models.hardware import upload
lazy from llmrl.engines.builtin import kernels

# With few rows, each one's keys are split among programs, until there are about this many to fill the GPU.
_PROGRAMS, _MAX_PARTS = 512, 16


class Columns[T](NamedTuple):
    """What the kernels read. In a decode step, each has an entry for each row."""

    positions: T  # [tokens]
    sources: T  # [slots]
    slots: T
    firsts: T  # [tiles]
    counts: T
    stops: T
    tables: T


def columns_of(pool: Pool, plan: Plan, tile_tokens: int) -> tuple[Columns[np.ndarray], Tensor]:
    """Also the page table that they point into, which must be kept until the pass has been launched."""
    table = PageTable.of(plan, pool.page_size)
    pages = upload(torch.from_numpy(table.pages), pool.device)
    firsts = table.sources[: len(plan.ids)]
    if len(firsts) > len(plan.counts):
        within_run = table.positions - np.repeat(plan.starts, plan.counts)
        firsts = firsts[within_run % tile_tokens == 0]
    counts = np.append(firsts[1:], len(plan.ids)) - firsts
    tables = pages.data_ptr() + pages.itemsize * table.offsets[firsts]
    stops = table.positions[firsts] + counts
    return Columns(table.positions, table.sources, table.slots, firsts, counts, stops, tables), pages


class FusedLayout:
    page_size = 16

    def __init__(self, pool: Pool, columns: Columns[Tensor], tile_tokens: int, pages: Tensor | None = None) -> None:
        self._pool, self._columns, self._tile_tokens, self._pages = pool, columns, tile_tokens, pages
        self.positions = columns.positions

    @classmethod
    def of(cls, pool: Pool, plan: Plan) -> FusedLayout:
        tile_tokens = 1
        if len(plan.ids) > len(plan.counts):
            tile_tokens = min(max(Tiling.of(k.shape, pool.dtype).block // k.group, 1) for k in pool.kinds.values())
        columns, pages = columns_of(pool, plan, tile_tokens)
        # Each column starts on a multiple of 16 bytes, since Triton compiles again for any that does not.
        sizes = [len(column) + len(column) % 2 for column in columns]
        joined = np.concatenate([np.resize(column, size) for column, size in zip(columns, sizes)])
        parts = upload(torch.from_numpy(joined), pool.device).split(sizes)
        return cls(pool, Columns(*(part[: len(column)] for part, column in zip(parts, columns))), tile_tokens, pages)

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        # Triton launches on the thread's current GPU, whichever holds the tensors.
        with torch.cuda.device_of(query):
            return self._launch(layer, query, key, value, scoring)

    def _launch(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        pool, (_, sources, slots, *tiles) = self._pool, self._columns
        shape, group, *_ = pool.kinds[layer]
        tiling, addresses, tokens = Tiling.of(shape, pool.dtype), pool.addresses[layer], query.shape[1]
        # The kernels take the type of the pool's addresses from these.
        query, key, value = (by_token(states.to(pool.dtype)) for states in (query, key, value))
        sizes = {"PAGE": pool.page_size, "HEADS": shape.heads, **tiling.dims}
        states, rows = (key, value, key.stride(0), value.stride(0)), power_of_two(shape.heads)
        kernels.store[len(slots),](*states, addresses, sources, slots, ROWS=rows, **sizes, **OPTIONS)

        output = partial = normalisers = query.new_empty(tokens, shape.heads, group, shape.value_dim)
        parts = min(max(_PROGRAMS // (tokens * shape.heads), 1), _MAX_PARTS) if self._tile_tokens == 1 else 1
        if parts > 1:
            normalisers = query.new_empty(tokens * shape.heads * group, parts, dtype=torch.float32)
            partial = normalisers.new_empty(*normalisers.shape, shape.value_dim)
        kernels.attend[len(tiles[0]), shape.heads, parts](
            *(query, query.stride(0), partial, normalisers, addresses, *tiles, scoring.sinks, scoring.scale),
            GROUP=group,
            ROWS=max(power_of_two(self._tile_tokens * group), 16),
            IS_SPLIT=parts > 1,
            **scoring.kernel_constants,
            **sizes,
            **tiling.launch,
        )
        if parts > 1:
            kernels.join[len(partial),](
                partial,
                normalisers,
                output,
                parts,
                _MAX_PARTS,
                shape.value_dim,
                tiling.dims["WIDTH"],
                num_warps=1,
                **OPTIONS,
            )
        return output.transpose(0, 1)
