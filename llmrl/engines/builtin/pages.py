"""The KV cache's pages as numbers: which are free, and which of them a forward pass reads and writes."""

import heapq
from array import array
from collections.abc import Iterable
from dataclasses import dataclass, field

from llmrl.models.recurrent.segments import Segment
from llmrl.pictures import Seen

type PageList = array[int]  # of 32-bit numbers, so that many join into one table at the speed of a copy


class Pages:
    """Counts each page's holders. The lowest free page goes first, so that a CPU touches little memory."""

    def __init__(self, size: int) -> None:
        self.size = size  # tokens in a page
        self.capacity = 0
        self._holders: list[int] = []
        self._returned: list[int] = []

    @property
    def touched(self) -> int:
        """Pages from this one on have never been taken."""
        return len(self._holders)

    @property
    def free(self) -> int:
        return self.capacity - len(self._holders) + len(self._returned)

    def count_for(self, tokens: int) -> int:
        return -(-tokens // self.size)

    def take(self) -> int:
        assert self.free, "the scheduler makes room before it plans a pass"
        if not self._returned:
            self._holders.append(1)
            return len(self._holders) - 1
        page = heapq.heappop(self._returned)
        self._holders[page] = 1
        return page

    def is_shared(self, page: int) -> bool:
        return self._holders[page] > 1

    def share(self, pages: Iterable[int]) -> None:
        for page in pages:
            self._holders[page] += 1

    def drop(self, pages: Iterable[int]) -> None:
        for page in pages:
            self._holders[page] -= 1
            if not self._holders[page]:
                heapq.heappush(self._returned, page)


@dataclass
class Plan:
    """One forward pass. Its tokens come in runs, each of which continues one episode.

    Position p of an episode lies in its page p // size. A slot is page * size + p % size.
    """

    ids: list[int] = field(default_factory=list)  # ~n stands for the token that row n of the last step is drawing
    pages: list[PageList] = field(default_factory=list)  # [runs]
    starts: list[int] = field(default_factory=list)  # [runs], the position of each one's first token
    counts: list[int] = field(default_factory=list)  # [runs]
    # Where an episode leaves another in the middle of a page, it gets a copy of that page before the pass...
    copies: dict[int, int] = field(default_factory=dict)  # the source of each new page
    # ...and those of the page's tokens that this very pass computes are stored in both.
    echoes: list[tuple[int, int]] = field(default_factory=list)  # a token of the pass, and its further slot
    segments: list[Segment] = field(default_factory=list)  # [runs], for a model with recurrent layers
    pictures: list[Seen] = field(default_factory=list)  # [runs], if any episode of the rollout has some
