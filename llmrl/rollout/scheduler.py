"""Decides which episodes are in the cache. No tensors here."""

from collections import deque
from dataclasses import dataclass, replace

from llmrl.rollout.engine import Request
from llmrl.types import Tokens


@dataclass
class Seat:
    """An episode's place in the cache: a prefix that it may share, then tokens of its own."""

    key: int
    prefix: int  # names the prefix
    prefix_length: int
    room: int  # most tokens of its own
    cached: int = 0  # tokens of its own so far


class Scheduler:
    """Seats requests in order. Each gets room for its whole episode at once, and keeps it unless memory runs out."""

    def __init__(self, max_tokens: int, max_seats: int) -> None:
        self.seats: dict[int, Seat] = {}
        self.prefixes: list[Tokens] = []
        self._max_tokens, self._max_seats = max_tokens, max_seats
        self._prefix_names: dict[Tokens, int] = {}
        self._waiting: deque[tuple[Request, Seat]] = deque()
        self._evicted: dict[int, Seat] = {}

    def enqueue(self, request: Request) -> None:
        seat = self._evicted.pop(request.key) if request.key in self._evicted else self._new_seat(request)
        self._waiting.append((request, seat))

    def _new_seat(self, request: Request) -> Seat:
        # The last prompt token is decoded like a sampled one, so that prefill needs no logits.
        prefix = request.ids[:-1]
        name = self._prefix_names.setdefault(prefix, len(self.prefixes))
        if name == len(self.prefixes):
            self.prefixes.append(prefix)
        return Seat(request.key, name, len(prefix), request.max_length - len(request.ids))

    @property
    def can_admit(self) -> bool:
        if not self._waiting or len(self.seats) >= self._max_seats:
            return False
        return not self.seats or self._tokens([*self.seats.values(), self._waiting[0][1]]) <= self._max_tokens

    def admit(self) -> list[Request]:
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

    @staticmethod
    def _tokens(seats: list[Seat]) -> int:
        """The cache is rectangular, so each entry costs as much as the longest."""
        prefixes = {seat.prefix for seat in seats}
        longest_prefix = max(seat.prefix_length for seat in seats)
        return len(prefixes) * longest_prefix + len(seats) * max(seat.room for seat in seats)
