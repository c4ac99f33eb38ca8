"""Attention over pages in torch's own operators, for any device.

Tokens are grouped into bands. Pages that a band's tokens all read are multiplied once for the band, as matrices.
Each token's other pages are read where they lie, as weighted sums of their rows, for which keys are stored transposed.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from llmrl.engines.builtin.pages import Plan
from llmrl.engines.builtin.pool import Pool
from llmrl.engines.builtin.table import PageTable
from llmrl.models.attention.interface import Scoring, additive_mask
from llmrl.models.attention.precision import are_too_coarse, product_in_fp32, starts_in_fp32
from llmrl.models.probe import AttentionKind

# On a CPU, a band's calls cost about this many multiplications, and making a page a matrix this many reads of it.
_BAND_COST, _REPACKING_READS = 2**21, 9
_BAND_TOKENS = 96


class _Span(NamedTuple):
    """Some tokens of a run."""

    tokens: range
    pages: tuple[int, ...]  # up to the last token's
    first: int  # of those pages, the first that is inside the window


def _spans(plan: Plan, page_size: int, scoring: Scoring) -> Iterator[_Span]:
    for pages, start, count, end in zip(plan.pages, plan.starts, plan.counts, accumulate(plan.counts)):
        for done in range(0, count, _BAND_TOKENS):
            tokens = range(end - count + done, min(end - count + done + _BAND_TOKENS, end))
            first = max(scoring.window_start(start + done), 0) // page_size
            yield _Span(tokens, tuple(pages[: (start + done + len(tokens) - 1) // page_size + 1]), first)


def _into_bands(spans: list[_Span], kind: AttentionKind, page_size: int) -> Iterator[tuple[list[_Span], int]]:
    """Each band's spans, and how many leading pages they all share."""
    read_cost = kind.shape.heads * kind.shape.key_dim * page_size

    def saving(tokens: int, pages: int) -> int:
        return (tokens * kind.group - _REPACKING_READS) * pages * read_cost - _BAND_COST

    readers: Counter[int] = Counter()
    for span in spans:
        readers.update(span.pages if len(span.tokens) == 1 else dict.fromkeys(span.pages, len(span.tokens)))
    sharers = defaultdict(list)
    for span in spans:
        best, shared = max(
            (saving(min(readers[page], _BAND_TOKENS), count - span.first), count)
            for count, page in enumerate(span.pages[span.first :], span.first + 1)
        )
        sharers[span.pages[:shared] if best > 0 else ()].append(span)

    for shared_pages, alike in sharers.items():
        # A band is as wide as its longest span, so much shorter ones start another.
        widths = {span: len(span.pages) - max(len(shared_pages), span.first) for span in alike}
        alike.sort(key=widths.__getitem__, reverse=True)
        band: list[_Span] = []
        left, taken = sum(len(span.tokens) for span in alike), 0
        for span in alike:
            is_full = shared_pages and taken + len(span.tokens) > _BAND_TOKENS
            if band and (is_full or (widths[band[0]] - widths[span]) * left * kind.group * read_cost > _BAND_COST):
                yield band, len(shared_pages)
                band, taken = [], 0
            band.append(span)
            left, taken = left - len(span.tokens), taken + len(span.tokens)
        yield band, len(shared_pages)


class _Store(NamedTuple):
    """Views of one layer's pages. Making them at each step would cost as much as using them."""

    key_slots: Tensor  # [heads, pages, page size, dim]
    value_slots: Tensor
    key_rows: Tensor  # [pages x heads x dim, page size]
    value_rows: Tensor  # [pages x heads x page size, dim]
    value_pages: Tensor  # [pages x heads, page size x dim]

    @classmethod
    def of(cls, keys: Tensor, values: Tensor, size: int) -> _Store:
        keys, by_slot = keys.unflatten(2, (-1, size)), values.unflatten(2, (size, -1))
        slots = keys.permute(1, 0, 3, 2), by_slot.transpose(0, 1)
        return cls(*slots, keys.flatten(0, 2), by_slot.flatten(0, 2), values.flatten(0, 1))


def _weighted_sums(table: Tensor, rows: Tensor, starts: Tensor, weights: Tensor) -> Tensor:
    return torch.embedding_bag(table, rows, starts, False, 0, False, weights, True)[0]


class _Band:
    """The index tables of one band, for all layers of one kind."""

    def __init__(self, spans: list[_Span], shared: int, table: PageTable, kind: AttentionKind, pool: Pool) -> None:
        (heads, dim, _), group, scoring = kind.shape, kind.group, kind.scoring
        size, spans = pool.page_size, sorted(spans, key=lambda span: span.tokens.start)
        tokens = np.array([*span.tokens for span in spans])
        counts = [len(span.tokens) for span in spans]
        firsts, ends = np.repeat([(max(span.first, shared), len(span.pages)) for span in spans], counts, 0).T
        # Places in an episode's list of pages. A short one repeats its last page, which is masked and not read.
        common = np.arange(min(shared, *(span.first for span in spans)), shared)
        own = firsts[:, None] + np.arange((ends - firsts).max())
        places = np.concatenate([np.broadcast_to(common, (len(tokens), len(common))), own], 1)
        pages = table.pages[table.offsets[tokens, None] + np.minimum(places, ends[:, None] - 1)]

        def on_device(array: np.ndarray) -> Tensor:
            return torch.from_numpy(array).to(pool.device)

        def rows(blocks: Tensor, count: int) -> Tensor:
            """Of the store, where each head of each page has `count`."""
            return blocks[..., None] * count + torch.arange(count, dtype=torch.int32, device=pool.device)

        def starts(lengths: np.ndarray) -> Tensor:
            return on_device(np.cumulative_sum(lengths.ravel(), dtype=np.int32, include_initial=True))

        self.tokens, self._shape, self._group = on_device(tokens), (heads, len(tokens) * group, -1), group
        self._widths = [len(common) * size, own.shape[1] * size]
        # Pages before these are behind every token. A window may hide any page.
        behind = 0 if scoring.window else table.positions[tokens].min() // size
        self._key_positions = on_device((places[:, behind:, None] * size + np.arange(size)).reshape(len(tokens), -1))
        self._first_masked = int(behind) * size

        blocks = pages * heads + np.arange(heads, dtype=np.int32)[:, None, None]  # [heads, tokens, pages]
        shared_blocks = on_device(blocks[:, 0, : len(common)])
        self._shared_keys, self._shared_values = rows(shared_blocks, dim).mT.flatten(), shared_blocks.flatten()

        # A read is one query with one of its own pages. is_read: [heads x tokens x group, own pages].
        is_read = np.tile((own < ends[:, None]).repeat(group, 0), (heads, 1))
        queries, columns = is_read.nonzero()
        read = on_device(blocks.reshape(-1, places.shape[1])[queries // group, len(common) + columns])
        self._read_queries = on_device(queries)
        self._read_shares = on_device(queries * places.shape[1] + len(common) + columns)
        self._keys, self._values = rows(read, dim).flatten(), rows(read, size).flatten()
        self._key_starts, self._value_starts = starts(is_read * dim), starts(is_read.sum(1) * size)
        self._size = size

    def move_to(self, positions: Tensor, scoring: Scoring, dtype: torch.dtype) -> None:
        """Of the pass's tokens. Nothing else changes from step to step, until a row leaves or takes a page."""
        positions = positions[self.tokens, None]
        visible = (self._key_positions <= positions) & scoring.in_window(positions, self._key_positions)
        self._mask = additive_mask(visible, dtype).repeat_interleave(self._group, 0)

    @cached_property
    def _keys_apart(self) -> tuple[Tensor, Tensor]:
        """The rows of keys that the weighted sums read, and where each sum finds its own among those."""
        by_page = self._keys.view(len(self._read_queries), -1)
        firsts, places = by_page[:, :1].unique(return_inverse=True)
        within = by_page[0] - by_page[0, 0]
        return (firsts[:, None] + within).flatten(), (places.int() * len(within) + within).flatten()

    def _scores(self, query: Tensor, keys: Tensor, *, in_fp32: bool) -> Tensor:
        """query: [heads, tokens x group, dim]."""
        (heads, _, dim), (shared, own), parts = query.shape, self._widths, []
        if shared:
            matrix = keys.index_select(0, self._shared_keys).view(heads, dim, -1)
            parts.append((product_in_fp32 if in_fp32 else torch.bmm)(query, matrix))
        if own:
            table, rows, weights = keys, self._keys, query.flatten(0, 1).index_select(0, self._read_queries).view(-1)
            if in_fp32:
                read, rows = self._keys_apart
                table, weights = keys.index_select(0, read).float(), weights.float()
            parts.append(_weighted_sums(table, rows, self._key_starts, weights).view(self._shape))
        return torch.cat(parts, -1) if shared and own else parts[0]

    def attend(self, query: Tensor, store: _Store, scoring: Scoring) -> Tensor:
        heads, tokens, group, _ = query.shape
        for in_fp32 in (starts_in_fp32(query), True):
            queries = (query if in_fp32 else query * scoring.scale).flatten(1, 2)
            scores = self._scores(queries, store.key_rows, in_fp32=in_fp32)
            scores = scoring.cap(scores.mul_(scoring.scale) if in_fp32 else scores)
            scores[..., self._first_masked :].add_(self._mask)
            if not are_too_coarse(scores):
                break
        shares = scoring.softmax(scores).to(query.dtype) if in_fp32 else scoring.softmax(scores)
        shared, own = self._widths
        if own:
            weights = shares.view(-1, self._size).index_select(0, self._read_shares).view(-1)
            mixed = _weighted_sums(store.value_rows, self._values, self._value_starts, weights)
        if shared:
            matrix = store.value_pages.index_select(0, self._shared_values).view(heads, shared, -1)
            factors = shares[..., :shared], matrix
            mixed = mixed.view(self._shape).baddbmm_(*factors) if own else torch.bmm(*factors)
        return mixed.view(heads, tokens, group, -1)


class PortableLayout:
    @staticmethod
    def page_size(dtype: torch.dtype) -> int:
        """Rows of keys under 128 bytes would make the weighted sums twice as slow."""
        return 128 // dtype.itemsize

    def __init__(self, pool: Pool, plan: Plan) -> None:
        self._pool, self._plan, self._table = pool, plan, PageTable.of(plan, pool.page_size)
        table = self._table
        self.positions, sources, pages, offsets = (
            torch.from_numpy(each).to(pool.device)
            for each in (table.positions, table.sources, *np.divmod(table.slots, pool.page_size))
        )
        self._sources = sources if plan.echoes else None
        self._slots = slice(None), pages, offsets
        self._bands: dict[AttentionKind, list[_Band]] = {}

    def _bands_for(self, kind: AttentionKind) -> list[_Band]:
        pool, size = self._pool, self._pool.page_size
        spans = list(_spans(self._plan, size, kind.scoring))
        last_spans, bands = pool.memo.get(kind, (None, []))
        if spans != last_spans:
            bands = [_Band(*each, self._table, kind, pool) for each in _into_bands(spans, kind, size)]
            pool.memo[kind] = spans, bands
        for band in bands:
            band.move_to(self.positions, kind.scoring, pool.dtype)
        return bands

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        pool, kind = self._pool, self._pool.kinds[layer]
        if (store := pool.memo.get(layer)) is None:
            keys, values = pool.layers[layer]
            store = pool.memo[layer] = _Store.of(keys, values, pool.page_size)
        if self._sources is not None:
            key, value = key.index_select(1, self._sources), value.index_select(1, self._sources)
        store.key_slots[self._slots], store.value_slots[self._slots] = key, value

        if (bands := self._bands.get(kind)) is None:
            bands = self._bands[kind] = self._bands_for(kind)
        if len(bands) == 1:
            return bands[0].attend(query, store, scoring)
        output = query.new_empty(*query.shape[:-1], value.shape[-1])
        for band in bands:
            output.index_copy_(1, band.tokens, band.attend(query.index_select(1, band.tokens), store, scoring))
        return output
