"""Decides which episodes are in the cache. No tensors here."""

from collections import deque
from dataclasses import dataclass, replace

from llmrl.engines.protocol import Request
from llmrl.packing import shared_length
from llmrl.types import Tokens

# A root costs each layer two more products, so it must save at least this many cached tokens.
_MIN_ROOT_SAVING = 512


@dataclass
class Seat:
    """An episode's place in the cache: a prefix that it may share, then tokens of its own."""

    key: int
    prefix: int  # names the prefix
    prefix_length: int
    room: int  # most tokens of its own
    root_length: int = 0  # the part of the prefix that is the root
    cached: int = 0  # tokens of its own so far

    def claim_slot(self) -> int:
        """The index of its next own token, which from now on counts as cached."""
        self.cached += 1
        return self.cached - 1

    def bounds(self, index: int) -> tuple[int, int, int]:
        """Where its root and its prefix end, and the position of its own token `index`."""
        return self.root_length, self.prefix_length, self.prefix_length + index


class Scheduler:
    """Seats requests in order. Each gets room for its whole episode at once, and keeps it unless memory runs out.

    The root is what all of the first requests start with, such as a system prompt. It is cached once.
    """

    def __init__(self, max_tokens: int, max_seats: int) -> None:
        self.seats: dict[int, Seat] = {}
        self.prefixes: list[Tokens] = []
        self.root: Tokens = ()
        self._max_tokens, self._max_seats = max_tokens, max_seats
        self._prefix_names: dict[Tokens, int] = {}
        self._waiting: deque[tuple[Request, Seat]] = deque()
        self._evicted: dict[int, Seat] = {}
        self._has_begun = False

    def enqueue(self, request: Request) -> None:
        seat = self._evicted.pop(request.key) if request.key in self._evicted else self._new_seat(request)
        self._waiting.append((request, seat))

    def _new_seat(self, request: Request) -> Seat:
        # The last prompt token is decoded like a sampled one, so that prefill needs no logits.
        prefix = request.ids[:-1]
        name = self._prefix_names.setdefault(prefix, len(self.prefixes))
        if name == len(self.prefixes):
            self.prefixes.append(prefix)
        root_length = len(self.root) if prefix[: len(self.root)] == self.root else 0
        return Seat(request.key, name, len(prefix), request.max_length - len(request.ids), root_length)

    def _choose_root(self) -> None:
        first, last = min(self.prefixes), max(self.prefixes)
        length = shared_length(first, last)
        if length * (min(len(self.prefixes), self._max_seats) - 1) >= _MIN_ROOT_SAVING:
            self.root = first[:length]
            for _, seat in self._waiting:
                seat.root_length = length

    @property
    def can_admit(self) -> bool:
        if not self._waiting or len(self.seats) >= self._max_seats:
            return False
        return not self.seats or self._tokens([*self.seats.values(), self._waiting[0][1]]) <= self._max_tokens

    def admit(self) -> list[Request]:
        if not self._has_begun:
            self._has_begun = True
            self._choose_root()
        admitted = []
        while self.can_admit:
            request, seat = self._waiting.popleft()
            self.seats[seat.key] = seat
            admitted.append(request)
        return admitted

    def release(self, key: int) -> None:
        del (self.seats if key in self.seats else self._evicted)[key]

    def evict_all(self) -> int:
        """Returns the new budget: half of what was in use. An evicted episode keeps its prefix when it comes back."""
        self._max_tokens = max(self._tokens(list(self.seats.values())) // 2, 1)
        self._evicted.update((key, replace(seat, cached=0)) for key, seat in self.seats.items())
        self.seats.clear()
        return self._max_tokens

    def _tokens(self, seats: list[Seat]) -> int:
        """The cache is rectangular, so each entry costs as much as the longest."""
        prefixes = {seat.prefix for seat in seats}
        longest_prefix = max(seat.prefix_length - seat.root_length for seat in seats)
        return len(self.root) + len(prefixes) * longest_prefix + len(seats) * max(seat.room for seat in seats)
