"""The built-in engine: each distinct prefix is prefilled once, and replies join and leave the batch one by one."""

import logging
from dataclasses import dataclass
from functools import cached_property, partial

import torch

from llmrl.engines.builtin.cache import Bank, Cache
from llmrl.engines.builtin.decoding import DecodeLayout
from llmrl.engines.builtin.graph_check import replay_works
from llmrl.engines.builtin.graphs import Recorder, ReplayedDecoder, recorder_for
from llmrl.engines.builtin.prefill import PrefillLayout
from llmrl.engines.builtin.scheduler import Scheduler, Seat
from llmrl.engines.drawing import Draft, extend
from llmrl.engines.protocol import Reply, Request, Sampling
from llmrl.models.fast.fused_trunk import Trunk, choose_trunk
from llmrl.models.fast.linear import reorder_linears
from llmrl.models.hardware import working_memory
from llmrl.models.network import Network
from llmrl.packing import Packer, build_tree
from llmrl.types import Tokens

logger = logging.getLogger("llmrl")

_MIN_PASS_TOKENS = 256


@dataclass
class Budget:
    """A rollout that runs out of memory lowers this, for itself and for those that follow."""

    cache_tokens: int | None  # None for as many as the free memory holds
    pass_tokens: int


class BuiltinEngine:
    is_local = reports_tempered = True

    def __init__(self, view: Network, device: torch.device, max_cache_tokens: int | None) -> None:
        self._network = view
        self._reordered = reorder_linears(view.model, device)
        self._trunk = choose_trunk(view)
        self.free_memory()  # choosing made copies, which a resumed run would find stale
        # Past this size a pass is no faster for each token, and only takes more memory.
        self._budget = Budget(max_cache_tokens, 2048 if device.type == "cpu" else 16384)

    def load_weights(self) -> None:
        self.free_memory()  # Its reordered copies are made again when they are next used.

    def free_memory(self) -> None:
        for layer in self._reordered:
            layer.forget()

    def start(self, sampling: Sampling) -> BuiltinRollout:
        return BuiltinRollout(self._network, self._trunk, self._budget, sampling, self._recorder)

    @cached_property
    def _recorder(self) -> Recorder | None:
        """Checked as the first rollout starts, since a sharded policy is not on the device before."""
        network = self._network
        record = recorder_for(network.device)
        start = partial(BuiltinRollout, network, self._trunk, Budget(None, _MIN_PASS_TOKENS))
        return record if record and replay_works(network, record, start) else None


def _affordable_tokens(network: Network) -> int:
    shapes = network.traits.cache_shapes.values()
    token_bytes = sum(shape.heads * (shape.key_dim + shape.value_dim) for shape in shapes) * network.dtype.itemsize
    return working_memory(network.device) // token_bytes


class BuiltinRollout:
    def __init__(
        self, network: Network, trunk: Trunk, budget: Budget, sampling: Sampling, record: Recorder | None
    ) -> None:
        self._trunk, self._group = trunk, max(kind.group for kind in network.traits.attention.values())
        self._network, self._budget, self._sampling, self._record = network, budget, sampling, record
        max_seats, self._growth = (256, 32) if network.device.type == "cpu" else (1024, 128)
        self._scheduler = Scheduler(budget.cache_tokens or _affordable_tokens(network), max_seats)
        self._drafts: dict[int, Draft] = {}
        self._evicted: dict[int, Draft] = {}
        self._empty_cache()

    def _empty_cache(self) -> None:
        network, record = self._network, self._record
        # Each resize costs a new recording, which is dearer than a few idle rows.
        min_fill = 0.0 if record else 0.75
        bank = partial(Bank, network.traits.cache_shapes, network.dtype, network.device, self._growth, min_fill)
        self._cache = Cache(bank(), bank(), bank())
        self._replayed = ReplayedDecoder(network, self._cache, record) if record else None

    @property
    def busy(self) -> bool:
        return bool(self._drafts) or self._scheduler.can_admit

    def submit(self, request: Request) -> None:
        if request.key in self._scheduler.seats:
            self._drafts[request.key] = Draft(request)
        else:
            self._scheduler.enqueue(request)

    def release(self, key: int) -> None:
        self._scheduler.release(key)

    def close(self) -> None:
        self._empty_cache()

    @torch.inference_mode()
    def step(self) -> list[Reply]:
        try:
            return self._step()
        except torch.OutOfMemoryError:
            if len(self._scheduler.seats) == 1:
                raise
        # Only here has the traceback let go of the step's tensors.
        self._shrink()
        return []

    def _shrink(self) -> None:
        """Starts again with half the cache. Drafts keep their tokens, and are cached anew as their turns come."""
        self._empty_cache()
        torch.cuda.empty_cache()
        budget = self._budget
        budget.cache_tokens = self._scheduler.evict_all()
        budget.pass_tokens = max(budget.pass_tokens // 2, _MIN_PASS_TOKENS)
        logger.warning("Sampling ran out of memory, and goes on with max_cache_tokens=%d.", budget.cache_tokens)
        for draft in self._drafts.values():
            draft.rewind()
            self._scheduler.enqueue(draft.request)
        self._evicted |= self._drafts
        self._drafts = {}

    def _step(self) -> list[Reply]:
        for request in self._scheduler.admit():
            key = request.key
            self._drafts[key] = self._evicted.pop(key) if key in self._evicted else Draft(request)
        seats = self._scheduler.seats
        active = [(seats[key], draft) for key, draft in self._drafts.items()]

        self._cache_prefixes()
        needed = [len(draft.request.ids) + len(draft.ids) - seat.prefix_length for seat, draft in active]
        spare = 1 if self._replayed else 0
        self._cache.own.hold(seats, max(*needed, *(seat.cached + spare for seat in seats.values())))
        self._catch_up([(seat, draft) for (seat, draft), count in zip(active, needed) if seat.cached < count - 1])

        active.sort(key=lambda pair: self._cache.own.entries[pair[0].key])
        tokens = [(seat, (draft.ids or draft.request.ids)[-1]) for seat, draft in active]
        hidden = self._replayed.decode(tokens) if self._replayed else self._forward(tokens)
        replies = extend([draft for _, draft in active], self._network.logits(hidden), self._sampling)
        for reply in replies:
            del self._drafts[reply.key]
        return replies

    def _cache_prefixes(self) -> None:
        scheduler, cache = self._scheduler, self._cache
        if scheduler.root and cache.root.hold([0], len(scheduler.root)):
            self._prefill({0: scheduler.root}, cache.root, 0)
        users = {seat.prefix: seat for seat in scheduler.seats.values()}
        new = cache.prefixes.hold(users, max(seat.prefix_length - seat.root_length for seat in users.values()))
        for known in {users[name].root_length for name in new}:
            rests = {name: scheduler.prefixes[name][known:] for name in new if users[name].root_length == known}
            self._prefill({name: rest for name, rest in rests.items() if rest}, cache.prefixes, known)

    def _prefill(self, texts: dict[int, Tokens], bank: Bank, known: int) -> None:
        """Stores each text under its name. They all follow the first `known` tokens of the root."""
        names, sequences, device = list(texts), list(texts.values()), self._network.device
        for part in Packer("tree", self._budget.pass_tokens).split_sequences(sequences):
            ids, tree, paths = build_tree([sequences[index] for index in part])
            named_paths = {names[index]: path for index, path in zip(part, paths)}
            layout = PrefillLayout(tree, named_paths, bank, self._cache.root, known, device)
            self._trunk(ids[None].to(device), layout)

    def _catch_up(self, behind: list[tuple[Seat, Draft]]) -> None:
        """Caches what was added to episodes between their turns, or lost in an eviction, but for the last token."""
        pending = [
            (seat, (*draft.request.ids, *draft.ids)[seat.prefix_length + seat.cached : -1]) for seat, draft in behind
        ]
        while pending := [(seat, ids) for seat, ids in pending if ids]:
            width = max(self._budget.pass_tokens // max(len(pending), 8), 1)
            self._forward([(seat, token) for seat, ids in pending for token in ids[:width]])
            pending = [(seat, ids[width:]) for seat, ids in pending]

    def _forward(self, tokens: list[tuple[Seat, int]]) -> torch.Tensor:
        places = [(seat, seat.claim_slot()) for seat, _ in tokens]
        device = self._network.device
        ids = torch.tensor([[token for _, token in tokens]], device=device)
        return self._trunk(ids, DecodeLayout.fitted(places, self._cache, self._group))
