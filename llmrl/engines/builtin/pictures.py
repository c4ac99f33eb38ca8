"""Passes of the built-in engine over episodes that have pictures."""

from collections.abc import Iterator, Sequence
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from llmrl.engines.builtin.pages import Plan
from llmrl.engines.builtin.pool import Pool
from llmrl.engines.builtin.portable import PortableLayout
from llmrl.models.attention.interface import Layout, Scoring, additive_mask
from llmrl.models.hardware import upload
from llmrl.models.network import Network
from llmrl.models.recurrent.mixers import Router
from llmrl.models.vision.overlay import Overlay, Stretch
from llmrl.pictures import Seen, Shown


def look_at(network: Network, pictures: Sequence[Shown]) -> Seen:
    """The features stay with the pictures, and so reach the rest of the group, the update and the other ranks."""
    seen = network.features(pictures)
    for shown, (_, features) in zip(pictures, seen):
        shown.picture.features = features
    return seen


def _stretches(plan: Plan) -> Iterator[Stretch]:
    for pictures, start, count, end in zip(plan.pictures, plan.starts, plan.counts, accumulate(plan.counts)):
        if pictures:
            yield Stretch(pictures, start, np.arange(end - count, end))


def position_shifts(plan: Plan) -> list[int]:
    """For each row of a decode step, its rotary position minus its place in the cache."""
    return [sum(features.shift for _, features in pictures) for pictures in plan.pictures]


def hidden_with_pictures(
    network: Network, pool: Pool, plan: Plan, keys: Tensor, layout: Layout, recurrence: Router | None = None
) -> Tensor:
    overlay = Overlay(_stretches(plan), len(plan.ids))
    if overlay.two_way_layers:
        layout = _TwoWayLayout(layout, pool, plan, overlay)
    return overlay.hidden_states(network.model, keys, layout, recurrence)


class _TwoWayLayout:
    """Lets a causal layout store the pass's keys and values, and then works out the pictures' own rows again."""

    def __init__(self, causal: Layout, pool: Pool, plan: Plan, overlay: Overlay) -> None:
        self._causal, self._pool, self._layers = causal, pool, overlay.two_way_layers
        self.positions = causal.positions
        self._blocks: list[tuple[range, int, Tensor]] = []  # tokens, the episode's length after them, and its pages
        ends = np.cumsum(plan.counts)
        for block in overlay.blocks:
            run = int(np.searchsorted(ends, block.start, side="right"))
            length = plan.starts[run] + plan.counts[run] - int(ends[run]) + block.stop
            pages = torch.tensor(plan.pages[run][: -(-length // pool.page_size)])
            self._blocks.append((block, length, upload(pages, pool.device)))

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        output = self._causal.attend(layer, query, key, value, scoring)
        for block, length, pages in self._blocks if layer in self._layers else ():
            keys, values = (states[:, :length].float() for states in self._read(layer, pages))
            queries = query[:, block.start : block.stop].float() * scoring.scale
            scores = scoring.cap(torch.einsum("htgd,hkd->htgk", queries, keys))
            places = torch.arange(length, device=scores.device)
            if isinstance(visible := scoring.in_window(places[-len(block) :, None], places), Tensor):
                scores += additive_mask(visible, scores.dtype)[:, None]
            output[:, block.start : block.stop] = torch.einsum("htgk,hkd->htgd", scoring.softmax(scores), values)
        return output

    def _read(self, layer: int, pages: Tensor) -> tuple[Tensor, Tensor]:
        """Keys and values, each as [heads, tokens, dim]."""
        size = self._pool.page_size
        keys, values = (store[pages].transpose(0, 1) for store in self._pool.layers[layer])
        is_transposed = isinstance(self._causal, PortableLayout)
        keys = keys.unflatten(2, (-1, size)).mT if is_transposed else keys.unflatten(2, (size, -1))
        return keys.flatten(1, 2), values.unflatten(2, (size, -1)).flatten(1, 2)
