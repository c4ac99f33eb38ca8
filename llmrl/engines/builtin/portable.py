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


def _spans(plan: Plan, page_size: int, window: int | None) -> Iterator[_Span]:
    for pages, start, count, end in zip(plan.pages, plan.starts, plan.counts, accumulate(plan.counts)):
        for done in range(0, count, _BAND_TOKENS):
            tokens = range(end - count + done, min(end - count + done + _BAND_TOKENS, end))
            first = max(start + done - window + 1, 0) // page_size if window else 0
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
        # Places in an episode's list of pages. A short one repeats its last page, under the mask.
        common = np.arange(min(shared, *(span.first for span in spans)), shared)
        own = firsts[:, None] + np.arange((ends - firsts).max())
        places = np.concatenate([np.broadcast_to(common, (len(tokens), len(common))), own], 1)
        pages = table.pages[table.offsets[tokens, None] + np.minimum(places, ends[:, None] - 1)]

        def on_device(array: np.ndarray) -> Tensor:
            return torch.from_numpy(array).to(pool.device)

        def rows(blocks: Tensor, count: int) -> Tensor:
            """Of the store, where each head of each page has `count`."""
            return blocks[..., None] * count + torch.arange(count, dtype=torch.int32, device=pool.device)

        def starts(end: int, step: int) -> Tensor:
            return torch.arange(0, end + 1, step, dtype=torch.int32, device=pool.device)

        self.tokens, self._shape = on_device(tokens), (heads, len(tokens), group, -1)
        self._widths = [len(common) * size, own.shape[1] * size]
        # Pages before these are behind every token. A window may hide any page.
        behind = 0 if scoring.window else table.positions[tokens].min() // size
        key_positions = on_device((places[:, behind:, None] * size + np.arange(size)).reshape(len(tokens), -1))
        positions = on_device(table.positions[tokens, None])
        visible = (key_positions <= positions) & scoring.in_window(positions, key_positions)
        self._mask, self._first_masked = additive_mask(visible, pool.dtype)[:, None], int(behind) * size

        blocks = on_device(pages * heads + np.arange(heads, dtype=np.int32)[:, None, None])  # [heads, tokens, pages]
        self._shared_keys = rows(blocks[:, 0, : len(common)], dim).mT.flatten()
        self._shared_values = blocks[:, 0, : len(common)].flatten()
        blocks = blocks[:, :, None, len(common) :].expand(self._shape)
        self._keys, self._values = rows(blocks, dim).flatten(), rows(blocks, size).flatten()
        self._key_starts, self._value_starts = (
            starts(len(self._keys), dim),
            starts(len(self._values), self._widths[1] or 1),
        )
        self._size = size

    @cached_property
    def _keys_apart(self) -> tuple[Tensor, Tensor]:
        """The rows of keys that the weighted sums read, and where each sum finds its own among those."""
        by_page = self._keys.view(len(self._key_starts) - 1, -1)
        firsts, places = by_page[:, :1].unique(return_inverse=True)
        within = by_page[0] - by_page[0, 0]
        return (firsts[:, None] + within).flatten(), (places.int() * len(within) + within).flatten()

    def _scores(self, query: Tensor, keys: Tensor, *, in_fp32: bool) -> Tensor:
        """query: [heads, tokens, group, dim]. keys: [pages x heads x dim, page size]."""
        (heads, _, _, dim), (shared, own), parts = query.shape, self._widths, []
        if shared:
            factors = query.flatten(1, 2), keys.index_select(0, self._shared_keys).view(heads, dim, -1)
            parts.append((product_in_fp32(*factors) if in_fp32 else torch.bmm(*factors)).view(self._shape))
        if own:
            weights = query.unsqueeze(3).expand(-1, -1, -1, own // self._size, -1).flatten()
            table, rows = keys, self._keys
            if in_fp32:
                read, rows = self._keys_apart
                table, weights = keys.index_select(0, read).float(), weights.float()
            parts.append(_weighted_sums(table, rows, self._key_starts, weights).view(self._shape))
        return torch.cat(parts, -1) if shared and own else parts[0]

    def attend(self, query: Tensor, keys: Tensor, values: Tensor, scoring: Scoring) -> Tensor:
        """values: [pages x heads, page size, dim]."""
        for in_fp32 in (starts_in_fp32(query), True):
            scores = self._scores(query if in_fp32 else query * scoring.scale, keys, in_fp32=in_fp32)
            scores = scoring.cap(scores.mul_(scoring.scale) if in_fp32 else scores)
            scores[..., self._first_masked :].add_(self._mask)
            if not are_too_coarse(scores):
                break
        shares = scoring.softmax(scores).to(query.dtype)
        (shared, own), dim, mixed = self._widths, values.shape[-1], None
        if own:
            weights = (shares[..., shared:] if shared else shares).flatten()
            mixed = _weighted_sums(values.view(-1, dim), self._values, self._value_starts, weights).view(self._shape)
        if shared:
            matrix = values.index_select(0, self._shared_values).view(len(query), -1, dim)
            product = torch.bmm(shares[..., :shared].contiguous().flatten(1, 2), matrix).view(self._shape)
            mixed = product if mixed is None else mixed.add_(product)
        assert mixed is not None
        return mixed


class PortableLayout:
    # Narrower rows of keys would make the weighted sums twice as slow.
    page_size = 64

    def __init__(self, pool: Pool, plan: Plan) -> None:
        self._pool, self._plan, self._table = pool, plan, PageTable.of(plan, pool.page_size)
        table = self._table
        self.positions, sources, self._pages, self._offsets = (
            torch.from_numpy(each).to(pool.device)
            for each in (table.positions, table.sources, *np.divmod(table.slots, pool.page_size))
        )
        self._sources = sources if plan.echoes else None
        self._bands: dict[AttentionKind, list[_Band]] = {}

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        pool, size, heads = self._pool, self._pool.page_size, len(key)
        keys, values = pool.layers[layer]
        if self._sources is not None:
            key, value = key.index_select(1, self._sources), value.index_select(1, self._sources)
        keys.view(pool.capacity, heads, -1, size)[self._pages, :, :, self._offsets] = key.transpose(0, 1)
        values.view(pool.capacity, heads, size, -1)[self._pages, :, self._offsets] = value.transpose(0, 1)
        keys, values = keys.view(-1, size), values.view(-1, size, value.shape[-1])

        kind = pool.kinds[layer]
        if (bands := self._bands.get(kind)) is None:
            spans = list(_spans(self._plan, size, scoring.window))
            bands = self._bands[kind] = [
                _Band(*each, self._table, kind, pool) for each in _into_bands(spans, kind, size)
            ]
        if len(bands) == 1:
            return bands[0].attend(query, keys, values, scoring)
        output = query.new_empty(*query.shape[:-1], value.shape[-1])
        for band in bands:
            output.index_copy_(1, band.tokens, band.attend(query.index_select(1, band.tokens), keys, values, scoring))
        return output
