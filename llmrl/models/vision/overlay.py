"""Lays the features and rotary positions of pictures over one packed forward pass."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from llmrl.models.attention.interface import Layout
from llmrl.models.attention.tree import TwoWay
from llmrl.models.hardware import upload
from llmrl.models.recurrent.mixers import Router
from llmrl.models.trunk import hidden_states, language_model
from llmrl.pictures import FIRST_KEY, Seen


class Stretch(NamedTuple):
    """Some tokens of one episode, in a row. Stretches may share tokens of the pass, as the branches of a tree do."""

    pictures: Seen  # all of the episode's
    start: int  # in the episode
    tokens: np.ndarray  # where each is in the pass


class Overlay:
    def __init__(self, stretches: Iterable[Stretch], length: int) -> None:
        self._length = length
        self._offsets: np.ndarray | None = None  # [axes, tokens]
        self._parts: dict[int, tuple[np.ndarray, Tensor]] = {}  # tokens of the pass and their features, by the first
        self.two_way_layers: frozenset[int] = frozenset()
        for stretch in stretches:
            self._add_features(stretch)
            self._add_offsets(stretch)

    def _add_features(self, stretch: Stretch) -> None:
        for places, features in stretch.pictures:
            if places[-1] >= stretch.start:
                first, stop = np.searchsorted(places, [stretch.start, stretch.start + len(stretch.tokens)])
                if first < stop:
                    tokens = stretch.tokens[np.array(places[first:stop]) - stretch.start]
                    self._parts[int(tokens[0])] = tokens, features.embeddings[:, first:stop]
                    self.two_way_layers = features.two_way_layers

    def _add_offsets(self, stretch: Stretch) -> None:
        shift = 0
        for places, features in stretch.pictures:
            if features.offsets is None:
                continue
            if self._offsets is None:
                self._offsets = np.zeros((len(features.offsets), self._length), np.int64)
            first, stop = (max(place - stretch.start, 0) for place in (places[0], places[-1] + 1))
            inside, done = stretch.tokens[first:stop], max(stretch.start - places[0], 0)
            self._offsets[:, inside] = shift + features.offsets[:, done : done + len(inside)]
            shift += features.shift
            self._offsets[:, stretch.tokens[stop:]] = shift

    @property
    def blocks(self) -> list[range]:
        """Each run of one picture's placeholders, as tokens of the pass."""
        runs = (np.split(tokens, np.flatnonzero(np.diff(tokens) > 1) + 1) for tokens, _ in self._parts.values())
        return [range(run[0], run[-1] + 1) for each in runs for run in each]

    @property
    def two_way(self) -> TwoWay | None:
        if not self.two_way_layers:
            return None
        last = torch.arange(self._length)
        for block in self.blocks:
            last[block.start : block.stop] = block[-1]
        return TwoWay(self.two_way_layers, last)

    def hidden_states(
        self, model: Any, input_ids: Tensor, layout: Layout | None = None, recurrence: Router | None = None
    ) -> Tensor:
        """As the function of that name, for tokens in which pictures have their keys."""
        ids = input_ids.masked_fill(input_ids >= FIRST_KEY, model.config.image_token_id)
        with language_model(model).register_forward_pre_hook(self._rewrite, with_kwargs=True):
            return hidden_states(model, ids, layout, recurrence)

    def _rewrite(self, module: nn.Module, positional: Any, named: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        embedded, changed = named["inputs_embeds"], dict[str, Any]()
        if self._offsets is not None:
            offsets = upload(torch.from_numpy(self._offsets), embedded.device)
            changed["position_ids"] = named["position_ids"] + (offsets[:, None] if len(offsets) > 1 else offsets)
        if self._parts:
            tokens, features = zip(*(self._parts[first] for first in sorted(self._parts)))
            rows = upload(torch.from_numpy(np.concatenate(tokens)), embedded.device)
            inputs, *deeper = upload(torch.cat(features, 1), embedded.device).to(embedded.dtype)
            changed["inputs_embeds"] = embedded.index_copy(1, rows, inputs[None])
            if deeper:
                is_visual = torch.zeros_like(embedded[..., 0], dtype=torch.bool).index_fill_(1, rows, True)
                changed |= {"visual_pos_masks": is_visual, "deepstack_visual_embeds": deeper}
        return positional, named | changed
