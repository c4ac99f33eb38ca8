"""A plan as arrays, from which both kinds of attention start."""

from typing import NamedTuple

import numpy as np

from llmrl.engines.builtin.pages import Plan


class PageTable(NamedTuple):
    pages: np.ndarray  # all runs' pages, end to end
    offsets: np.ndarray  # [tokens], where each token's run begins in `pages`
    positions: np.ndarray  # [tokens]
    # Token sources[n] is stored in slots[n]. Every token comes once, in order, and then the plan's echoes.
    sources: np.ndarray
    slots: np.ndarray

    @classmethod
    def of(cls, plan: Plan, page_size: int) -> PageTable:
        pages = np.frombuffer(bytearray().join(plan.pages), np.int32)
        lengths = np.fromiter(map(len, plan.pages), np.int64, len(plan.pages))
        offsets, positions = lengths.cumsum() - lengths, np.fromiter(plan.starts, np.int64, len(lengths))
        sources = np.arange(len(plan.ids))
        if len(sources) > len(lengths):
            counts = np.array(plan.counts)
            offsets, positions = offsets.repeat(counts), sources + (positions + counts - counts.cumsum()).repeat(counts)
        slots = pages[offsets + positions // page_size].astype(np.int64) * page_size + positions % page_size
        if plan.echoes:
            sources, slots = np.concatenate([[sources, slots], np.array(plan.echoes).T], 1)
        return cls(pages, offsets, positions, sources, slots)
