"""Turns episodes into forward passes in which each distinct prefix appears once."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal

import numpy as np
import torch

from llmrl.types import Batch, Episode, Tokens, Tree


def shared_length(first: Tokens, second: Tokens) -> int:
    if first == second:
        return len(first)
    return next((n for n, (a, b) in enumerate(zip(first, second)) if a != b), min(len(first), len(second)))


def build_tree(sequences: Sequence[Tokens]) -> tuple[torch.Tensor, Tree, list[np.ndarray]]:
    """The tree's token ids, its shape, and for each sequence the place of each of its tokens."""
    capacity = sum(map(len, sequences))
    ids, positions, ends = np.zeros((3, capacity), dtype=np.int64)
    paths = [ids[:0]] * len(sequences)
    size, previous, path = 0, Tokens(), ids[:0]
    # In sorted order, a sequence shares no more with any earlier one than with the one just before it.
    for index in sorted(range(len(sequences)), key=sequences.__getitem__):
        sequence = sequences[index]
        shared = shared_length(previous, sequence)
        new = np.arange(size, size + len(sequence) - shared)
        size += len(new)
        ids[new], positions[new] = sequence[shared:], np.arange(shared, len(sequence))
        paths[index] = path = np.concatenate([path[:shared], new])
        ends[path] = size
        previous = sequence
    return torch.from_numpy(ids[:size]), Tree(torch.from_numpy(positions[:size]), torch.from_numpy(ends[:size])), paths


def _added_tokens(ordered: Sequence[Tokens]) -> list[int]:
    """What each of these sorted sequences adds to a tree of those before it."""
    return [len(second) - shared_length(first, second) for first, second in pairwise([(), *ordered])]


def _inputs(episode: Episode) -> Tokens:
    """Every token that precedes the last action."""
    return episode.prompt_key + episode.completion_ids[: episode.action_offsets[-1]]


@dataclass(frozen=True)
class Packer:
    """`shape` is a prefix tree, right-padded rows, or one sequence at a time, as the model allows."""

    shape: Literal["tree", "rows", "single"]
    max_tokens: int
    branch_tokens: int = 0  # counted for each further branch of a tree

    def split(self, episodes: Sequence[Episode], multiple: int = 1) -> list[list[int]]:
        return self.split_sequences([_inputs(episode) for episode in episodes], multiple)

    def split_sequences(self, sequences: Sequence[Tokens], multiple: int = 1) -> list[list[int]]:
        """Indices for each of the fewest passes within the budget, rounded up to `multiple`, with even loads.

        A sequence over the budget gets a pass to itself. Passes that only make up the multiple are empty.
        """
        if self.shape == "tree":
            order = sorted(range(len(sequences)), key=sequences.__getitem__)
            added = [count and count + self.branch_tokens for count in _added_tokens([sequences[n] for n in order])]
        else:
            order = sorted(range(len(sequences)), key=lambda index: -len(sequences[index]))

        def fill(budget: int) -> list[list[int]]:
            parts: list[list[int]] = []
            load = width = 0
            for place, index in enumerate(order):
                load += added[place] if self.shape == "tree" else width
                if not parts or load > budget or self.shape == "single":
                    parts.append([])
                    load = width = len(sequences[index])
                parts[-1].append(index)
            return parts

        count = -(-len(fill(self.max_tokens)) // multiple) * multiple
        parts = fill(bisect_left(range(self.max_tokens), True, key=lambda budget: len(fill(budget)) <= count))
        return parts + [[] for _ in range(count - len(parts))]

    def tree_tokens(self, episodes: Sequence[Episode], multiple: int = 1) -> int:
        """In all passes together, each of which repeats the prefixes that it shares with others."""
        parts = self.split(episodes, multiple)
        return sum(sum(_added_tokens([_inputs(episodes[index]) for index in part])) for part in parts)

    def pack(self, episodes: Sequence[Episode]) -> Batch:
        sequences = [_inputs(episode) for episode in episodes]
        tree = None
        if self.shape == "tree":
            ids, tree, paths = build_tree(sequences)
            ids = ids[None]
        else:
            # Padding follows the text, where a causal model cannot see it.
            width = max(map(len, sequences))
            ids = torch.tensor([sequence + (0,) * (width - len(sequence)) for sequence in sequences])
            paths = list(np.arange(ids.numel()).reshape(ids.shape))
        source = [
            path[np.array(episode.action_offsets) + len(episode.prompt_ids) - 1]
            for episode, path in zip(episodes, paths)
        ]
        actions = [episode.completion_ids[offset] for episode in episodes for offset in episode.action_offsets]
        pictures = [(episode.pictures, path) for episode, path in zip(episodes, paths) if episode.pictures]
        return Batch(ids, tree, torch.from_numpy(np.concatenate(source)), torch.tensor(actions), pictures)
