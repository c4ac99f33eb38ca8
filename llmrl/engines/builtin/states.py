"""Which slots hold the episodes' recurrent states. No tensors here.

Keys and values can be shared up to any token, but a state only where it was kept: at the end of a prompt, and
where prompts part.
"""

import sys
from collections.abc import Hashable, Sequence
from itertools import pairwise

from llmrl.engines.builtin.pages import Pages
from llmrl.models.recurrent.segments import CALL_TOKENS, START, Segment
from llmrl.packing import shared_length
from llmrl.types import Tokens


class States:
    def __init__(self) -> None:
        self._forks: dict[int, set[Tokens]] = {}  # by length
        self.clear()

    def clear(self) -> None:
        self.slots = Pages(1)
        self.slots.capacity = sys.maxsize
        self.slots.take()  # START
        self._held: dict[Hashable, dict[int, int]] = {}  # each episode's slots, by the tokens that lead to them
        self._spent: list[int] = []

    def expect(self, prompts: Sequence[Tokens]) -> None:
        """They are sorted."""
        for first, second in pairwise(prompts):
            if first != second and (length := shared_length(first, second)) >= CALL_TOKENS:
                self._forks.setdefault(length, set()).add(first[:length])

    def next_stop(self, text: Tokens, done: int) -> int:
        """Where a run from `done` should end, so that its state can be kept."""
        lengths = (length for length in sorted(self._forks) if length >= done + CALL_TOKENS)
        return next((length for length in lengths if text[:length] in self._forks[length]), len(text))

    def usable(self, donor: Hashable, shared: int) -> int:
        """How many of the first `shared` tokens another episode can take over."""
        return max((length for length in self._held.get(donor, ()) if length <= shared), default=0)

    def borrow(self, episode: Hashable, donor: Hashable, length: int) -> None:
        held = {known: slot for known, slot in self._held.get(donor, {}).items() if known <= length}
        self.slots.share(held.values())
        self.slots.drop(self._held.pop(episode, {}).values())
        if held:
            self._held[episode] = held

    def advance(self, episode: Hashable, start: int, tokens: range, *, keeps: bool) -> Segment:
        """`tokens` of a pass follow the episode's first `start`. With `keeps`, the state before them stays."""
        held = self._held.setdefault(episode, {})
        source = target = held.get(start, START)
        if keeps or self.slots.is_shared(source):
            target = self.slots.take()
        if not keeps:
            del held[start]
            # Not dropped yet, or another segment might overwrite it before this one has read it.
            self._spent += [source] * (target != source)
        held[start + len(tokens)] = target
        return Segment(tokens, source, target)

    def begin_pass(self) -> None:
        self.slots.drop(self._spent)
        self._spent = []
