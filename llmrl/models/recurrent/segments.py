"""Cuts a packed pass into segments, each of which starts from the state in which another has ended."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import count
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from llmrl.models.hardware import upload
from llmrl.models.recurrent.mixers import Mixer, State
from llmrl.types import Tree

START = 0  # the slot that holds zeros
# One more call of a mixer costs about as much as this many tokens.
CALL_TOKENS = 32


class Segment(NamedTuple):
    tokens: Sequence[int]  # of the pass, in order
    source: int  # the slot of the state before them
    target: int | None  # the slot for the state after them, if anything needs it


def segments_of(tree: Tree) -> list[Segment]:
    """A branch starts from its parent's final state, unless the parent is so short that each may as well repeat it."""
    ends, slots, segments = tree.ends.numpy(), count(START + 1), []
    # Along a stretch without branches, all tokens have the same last descendant.
    starts = [0, *(np.flatnonzero(np.diff(ends)) + 1).tolist()]
    stops = dict(zip(starts, [*starts[1:], len(ends)]))

    def siblings(start: int, end: int) -> Iterator[int]:
        while start < end:
            yield start
            start = int(ends[start])

    pending: list[tuple[int, list[int], int]] = [(root, [], START) for root in siblings(0, len(ends))]
    while pending:
        start, repeated, source = pending.pop()
        tokens, children = [*repeated, *range(start, stops[start])], list(siblings(stops[start], ends[start]))
        if not children:
            segments.append(Segment(tokens, source, None))
        # A mixer has a path of its own for a single token, without a backward pass.
        elif len(tokens) > 1 and len(tokens) * (len(children) - 1) > CALL_TOKENS:
            segments.append(Segment(tokens, source, target := next(slots)))
            tokens, source = [], target
        pending += [(child, tokens, source) for child in children]
    return segments


def _batched(segments: Sequence[Segment]) -> list[list[Segment]]:
    """Padding would change a final state, so only segments that leave none are of different lengths in one batch."""
    depths: dict[int, int] = {}
    exact = defaultdict(list)
    for segment in segments:
        if segment.target is not None:
            depth = depths[segment.target] = depths.get(segment.source, 0) + 1
            exact[depth, len(segment.tokens)].append(segment)
    padded: list[list[Segment]] = []
    padding = 0
    for segment in sorted((each for each in segments if each.target is None), key=lambda each: -len(each.tokens)):
        padding += len(padded[-1][0].tokens) - len(segment.tokens) if padded else 0
        if not padded or padding > 2 * CALL_TOKENS:
            padded.append([])
            padding = 0
        padded[-1].append(segment)
    return [*(exact[key] for key in sorted(exact)), *padded]


class Recurrence:
    """Runs each mixer over a pass's segments. Each comes after the one whose state it starts from."""

    def __init__(
        self,
        segments: Sequence[Segment],
        blanks: Mapping[int, State],
        device: torch.device,
        *,
        are_stores: bool = False,
    ) -> None:
        """`blanks` has each layer's state with no rows or, with `are_stores`, the slots to read and overwrite."""
        self._states, self._are_stores = blanks, are_stores
        self._slots = 1 + max(segment.target or START for segment in segments)
        self._batches: list[tuple[Tensor, Tensor, Tensor | None]] = []
        places, done = np.zeros(1 + max(segment.tokens[-1] for segment in segments), np.int64), 0
        for batch in _batched(segments):
            leaves_state = batch[0].target is not None
            tokens = np.zeros((len(batch), max(len(batch[0].tokens), 1 if leaves_state else 2)), np.int64)
            for row, segment in zip(tokens, batch):
                row[: len(segment.tokens)] = segment.tokens
                places[row[: len(segment.tokens)]] = np.arange(done, done + len(segment.tokens))
                done += len(row)
            sources, targets = upload(torch.tensor([(each.source, each.target or 0) for each in batch]), device).T
            self._batches.append((upload(torch.from_numpy(tokens), device), sources, targets if leaves_state else None))
        self._places = upload(torch.from_numpy(places), device)

    def mix(self, mixer: Mixer, hidden: Tensor) -> Tensor:
        stores, outputs = self._states[mixer.layer], []
        if not self._are_stores:
            stores = {
                key: hidden.new_zeros(self._slots, *blank.shape[1:], dtype=blank.dtype) for key, blank in stores.items()
            }
        for tokens, sources, targets in self._batches:
            rows = hidden.index_select(0, tokens.flatten()).unflatten(0, tokens.shape)
            output, state = mixer.run(rows, {key: store.index_select(0, sources) for key, store in stores.items()})
            outputs.append(output.flatten(0, 1))
            if targets is not None:
                for key, store in stores.items():
                    store.index_copy_(0, targets, state[key].to(store.dtype))
        return torch.cat(outputs).index_select(0, self._places)
