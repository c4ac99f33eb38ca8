"""Decides which episodes are in the KV cache, and what each forward pass computes. No tensors here."""

from array import array
from bisect import bisect_left, insort
from collections.abc import Iterator, Sequence
from itertools import chain, count, pairwise
from operator import attrgetter

from llmrl.engines.builtin.pages import PageList, Pages, Plan
from llmrl.engines.builtin.states import States
from llmrl.engines.drawing import Draft
from llmrl.engines.protocol import Request
from llmrl.packing import shared_length
from llmrl.pictures import Seen, past_picture
from llmrl.types import Tokens

# An episode is admitted only if all that are running can still grow by this many tokens.
_HEADROOM = 64
_BY_AGE, _BY_PREFIX = attrgetter("age"), attrgetter("prefix")


class _Episode:
    """It may append to its last page if it took that page itself. Otherwise it copies the page first."""

    __slots__ = ("age", "cached", "draft", "end", "pages", "prefix", "room", "row", "start")

    def __init__(self, age: int, request: Request) -> None:
        self.age = age
        self.pages: PageList = array("i")
        self.cached = 0  # tokens in its pages
        self.room = 0  # tokens that it can hold without taking a page
        self.prefix: Tokens = ()  # what it was admitted with, which later episodes may share
        self.begin_turn(request)

    def begin_turn(self, request: Request) -> None:
        self.draft, self.start = Draft(request), len(request.ids)
        self.end = self.start + request.max_tokens - 1  # a turn's last token is drawn, but not read
        self.cached = min(self.cached, self.start - 1)
        self.row: int | None = None  # in the last step, if it was in that

    @property
    def last_token(self) -> int:
        return (self.draft.ids or self.draft.request.ids)[-1]

    @property
    def context(self) -> Tokens:
        """All but its last token. That one is decoded like a sampled token, so that prefill needs no logits."""
        return (*self.draft.request.ids, *self.draft.ids)[:-1]


class Scheduler:
    """Admits episodes in order while their pages fit. When pages run out, the youngest gives way and waits again."""

    def __init__(self, page_size: int, max_tokens: int, max_rows: int, states: States | None = None) -> None:
        self.pages, self.states = Pages(page_size), states
        self._max_pages, self._max_rows = max_tokens // page_size, max_rows
        self._wanted_pages = self._least_pages = 0
        self._ages = count()
        self._episodes: dict[int, _Episode] = {}
        self._arrivals: list[Request] = []
        self.pictures: dict[int, Seen] = {}  # by episode, where it has any
        self._waiting: list[_Episode] = []  # by age
        self._cached: list[_Episode] = []  # by prefix; running, or between turns
        self._running: dict[_Episode, None] = {}
        self._continued: list[_Episode] = []
        self._next: _Episode | None = None  # while it waits, it keeps the pages that it shares
        self._may_admit = self._is_crowded = False

    @property
    def busy(self) -> bool:
        return bool(self._running or (self._waiting and self._may_admit))

    @property
    def rows(self) -> int:
        return len(self._cached)

    @property
    def drafts(self) -> list[Draft]:
        """Those that are still open, oldest first."""
        return [episode.draft for episode in self._episodes.values() if episode.draft.finish is None]

    @property
    def least_tokens(self) -> int:
        """What the longest episode may need."""
        return self._least_pages * self.pages.size

    def submit(self, request: Request) -> None:
        if episode := self._episodes.get(request.key):
            episode.begin_turn(request)
        else:
            episode = self._episodes[request.key] = _Episode(next(self._ages), request)
            self._arrivals.append(request)
        if episode.pages:
            self._running[episode] = None
            self._continued.append(episode)
        else:
            insort(self._waiting, episode, key=_BY_AGE)
            self._may_admit = not self._is_crowded

    def end_turn(self, key: int) -> None:
        episode = self._episodes[key]
        if self._running.pop(episode, True):
            # It gave way while its last token was being drawn.
            self._waiting.remove(episode)
            if episode is self._next:
                self._keep_for(None)

    def release(self, key: int) -> None:
        episode = self._episodes.pop(key)
        self.pictures.pop(key, None)
        if episode.pages:
            self._uncache(episode)
        self._may_admit, self._is_crowded = True, False

    # How large the pool is

    def size_pool(self) -> int:
        """Pages for all episodes at their longest, within the budget. One episode always fits."""
        pages, arrivals = self.pages, self._arrivals
        if arrivals:
            lengths = [pages.count_for(request.max_length) for request in arrivals]
            prompts = sorted(request.ids[:-1] for request in arrivals)
            self._wanted_pages += sum(lengths) - sum(shared_length(*pair) // pages.size for pair in pairwise(prompts))
            self._least_pages = max(self._least_pages, max(lengths) + 1)
            arrivals.clear()
            if self.states:
                self.states.expect(prompts)
        wanted = max(min(self._wanted_pages + 1, self._max_pages), self._least_pages)
        if wanted > pages.capacity:
            pages.capacity = max(wanted, min(2 * pages.capacity, self._max_pages))
        return pages.capacity

    def start_again(self, max_tokens: int, max_rows: int) -> None:
        """With an empty pool, whatever state a failed pass has left. Drafts keep their tokens."""
        self.pages = Pages(self.pages.size)
        if self.states:
            self.states.clear()
        self._max_pages, self._max_rows = max_tokens // self.pages.size, max_rows
        for episode in self._episodes.values():
            episode.pages, episode.cached, episode.room = array("i"), 0, 0
            episode.draft.rewind()
        self._waiting = [episode for episode in self._episodes.values() if episode.draft.finish is None]
        self._cached, self._running, self._continued, self._next = [], {}, [], None
        self._may_admit, self._is_crowded = True, False

    # Who is in it

    def _pages_needed(self, episode: _Episode, ahead: int) -> int:
        """To decode its next token and `ahead` more."""
        length = max(episode.start + len(episode.draft.ids), episode.cached + 1)
        length = min(length + ahead, episode.end)
        return 0 if length <= episode.room else self.pages.count_for(length) - episode.room // self.pages.size

    def _make_room(self) -> None:
        # Most steps need no count: only a continued episode can need more than one page.
        while self._continued or self.pages.free < len(self._running):
            growing = {*self._continued, *(episode for episode in self._running if episode.cached >= episode.room)}
            if sum(self._pages_needed(episode, 0) for episode in growing) <= self.pages.free:
                return
            if self._next:
                self._keep_for(None)
                continue
            youngest = max(self._cached, key=_BY_AGE)
            self._uncache(youngest)
            if not self._running.pop(youngest, True):
                insort(self._waiting, youngest, key=_BY_AGE)
            self._continued = [episode for episode in self._continued if episode is not youngest]
            # Until an episode ends, whoever came in would only have to give way again.
            self._may_admit, self._is_crowded = False, True

    def _uncache(self, episode: _Episode) -> None:
        first = bisect_left(self._cached, episode.prefix, key=_BY_PREFIX)
        del self._cached[self._cached.index(episode, first)]
        self._borrow(episode, episode, 0)

    def _keep_for(self, episode: _Episode | None) -> None:
        if self._next and self._next is not episode:
            self._borrow(self._next, self._next, 0)
        self._next = episode

    def _borrow(self, episode: _Episode, donor: _Episode, length: int) -> None:
        """Gives it the donor's first `length` tokens, in place of all that it had."""
        if self.states:
            self.states.borrow(episode, donor, length)
        pages = donor.pages[: self.pages.count_for(length)]
        self.pages.share(pages)
        self.pages.drop(episode.pages)
        episode.pages, episode.cached, episode.room = pages, length, length

    def _admit(self) -> Iterator[_Episode]:
        """Each one's context must be planned before the next is taken, since the next may share it."""
        if not (self._may_admit and self._waiting):
            return
        self._may_admit = False
        promised = sum(self._pages_needed(episode, _HEADROOM) for episode in self._running)
        while self._waiting:
            episode = self._waiting[0]
            episode.prefix = episode.context
            # In sorted order, the longest shared start is with a neighbour.
            place = bisect_left(self._cached, episode.prefix, key=_BY_PREFIX)
            for other in self._cached[max(place - 1, 0) : place + 1]:
                length = shared_length(other.prefix, episode.prefix)
                if (length := self.states.usable(other, length) if self.states else length) > episode.cached:
                    self._borrow(episode, other, length)
            self._keep_for(episode)
            fits = promised + self._pages_needed(episode, _HEADROOM) <= self.pages.free
            if self._cached and not (fits and len(self._cached) < self._max_rows):
                return
            del self._waiting[0]
            self._cached.insert(place, episode)
            self._running[episode] = self._next = episode.row = None
            yield episode
            promised += self._pages_needed(episode, _HEADROOM)

    # What each pass computes

    def prefills(self, max_tokens: int) -> Iterator[Plan]:
        """The passes that must come before the next step: for prompts, tools' replies and episodes that gave way."""
        self._make_room()
        continued, self._continued = self._continued, []
        plan, written = self._new_plan(), dict[int, list[tuple[int, int]]]()
        for episode in chain(continued, self._admit()):
            context = episode.context
            while episode.cached < len(context):
                stop = self.states.next_stop(context, episode.cached) if self.states else len(context)
                stop = past_picture(context, min(stop, episode.cached + max_tokens - len(plan.ids)))
                self._add_run(plan, episode, context[episode.cached : stop], written)
                if len(plan.ids) >= max_tokens:
                    yield plan
                    plan, written = self._new_plan(), {}
        if plan.ids:
            yield plan

    def _add_run(
        self, plan: Plan, episode: _Episode, ids: Sequence[int], written: dict[int, list[tuple[int, int]]]
    ) -> None:
        """`written` has, for each page, the tokens of the pass that go there and their offsets."""
        size, start = self.pages.size, episode.cached
        borrowed = episode.pages[-1] if episode.room % size else None
        self._take_pages(plan, episode, start + len(ids))
        if borrowed in written:
            copy = episode.pages[start // size]
            written[copy] = [(token, offset) for token, offset in written[borrowed] if offset < start % size]
            plan.echoes += [(token, copy * size + offset) for token, offset in written[copy]]
        for token, position in enumerate(range(start, start + len(ids)), len(plan.ids)):
            written.setdefault(episode.pages[position // size], []).append((token, position % size))
        self._advance_state(plan, episode, range(len(plan.ids), len(plan.ids) + len(ids)))
        plan.ids += ids
        plan.pages.append(episode.pages)
        plan.starts.append(start)
        plan.counts.append(len(ids))
        if self.pictures:
            plan.pictures.append(self.pictures.get(episode.draft.request.key, ()))
        episode.cached += len(ids)

    def _new_plan(self) -> Plan:
        if self.states:
            self.states.begin_pass()
        return Plan()

    def _advance_state(self, plan: Plan, episode: _Episode, tokens: range) -> None:
        if self.states:
            is_sharable = episode.cached <= len(episode.prefix)
            plan.segments.append(self.states.advance(episode, episode.cached, tokens, keeps=is_sharable))

    def _take_pages(self, plan: Plan, episode: _Episode, length: int) -> None:
        pages = self.pages
        if episode.room % pages.size:
            borrowed, episode.pages[-1] = episode.pages[-1], pages.take()
            plan.copies[episode.pages[-1]] = plan.copies.get(borrowed, borrowed)
            pages.drop([borrowed])
        while len(episode.pages) * pages.size < length:
            episode.pages.append(pages.take())
        episode.room = len(episode.pages) * pages.size

    def step(self, *, ahead: bool) -> tuple[Plan, list[Draft], list[int] | None]:
        """A token for each running episode; their drafts; and each draft's row, where some share one.

        `ahead` says that the last step's tokens are still being drawn. Otherwise they are known, and episodes that
        are the same so far share one row, and their pages.
        """
        plan, running = self._new_plan(), [episode for episode in self._running if episode.cached < episode.end]
        leaders, rows = running, None
        if ahead:
            plan.ids = [episode.last_token if episode.row is None else ~episode.row for episode in running]
        else:
            firsts: dict[tuple[int, ...], _Episode] = {}
            theirs = [firsts.setdefault((each.last_token, each.cached, *each.pages[-1:]), each) for each in running]
            leaders = list(firsts.values())
            plan.ids = [episode.last_token for episode in leaders]
        plan.pages, plan.starts = [episode.pages for episode in leaders], [episode.cached for episode in leaders]
        plan.counts = [1] * len(leaders)
        if self.pictures:
            plan.pictures = [self.pictures.get(episode.draft.request.key, ()) for episode in leaders]
        for row, episode in enumerate(leaders if self.states else ()):
            self._advance_state(plan, episode, range(row, row + 1))
        for row, episode in enumerate(leaders):
            episode.row = row
            episode.cached += 1
            if episode.cached > episode.room:
                self._take_pages(plan, episode, episode.cached)
        if len(leaders) < len(running):
            rows = [leader.row or 0 for leader in theirs]
            for episode, leader in zip(running, theirs):
                if episode is not leader:
                    self._borrow(episode, leader, leader.cached)
        return plan, [episode.draft for episode in running], rows
