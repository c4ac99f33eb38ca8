"""The built-in engine: each distinct prefix is prefilled once, and replies join and leave the batch one by one."""

import torch

from llmrl.models.hardware import working_memory
from llmrl.models.linear import reorder_linears
from llmrl.models.network import Network
from llmrl.models.trunk import hidden_states
from llmrl.packing import Packer, build_tree
from llmrl.rollout.cache import Bank
from llmrl.rollout.engine import Reply, Request, Sampling
from llmrl.rollout.layouts import DecodeLayout, PrefillLayout
from llmrl.rollout.sampling import Draft, extend
from llmrl.rollout.scheduler import Scheduler, Seat


class BuiltinEngine:
    is_local = True

    def __init__(self, view: Network, device: torch.device, max_cache_tokens: int | None) -> None:
        self._network = view
        self._reordered = reorder_linears(view.model, device)
        self._max_cache_tokens = max_cache_tokens

    def sync_weights(self) -> None:
        for layer in self._reordered:
            layer.forget()

    def start(self, sampling: Sampling) -> "BuiltinRollout":
        network = self._network
        shapes = network.traits.cache_shapes.values()
        token_bytes = sum(shape.heads * (shape.key_dim + shape.value_dim) for shape in shapes) * network.dtype.itemsize
        return BuiltinRollout(
            network, sampling, self._max_cache_tokens or working_memory(network.device) // token_bytes
        )


class BuiltinRollout:
    def __init__(self, network: Network, sampling: Sampling, max_cache_tokens: int) -> None:
        self._network, self._sampling = network, sampling
        # Past these sizes a pass is no faster for each token, and only takes more memory.
        on_cpu = network.device.type == "cpu"
        max_seats, self._max_pass_tokens, growth = (256, 2048, 32) if on_cpu else (1024, 16384, 128)
        self._scheduler = Scheduler(max_cache_tokens, max_seats)
        self._prefixes, self._own = (
            Bank(network.traits.cache_shapes, network.dtype, network.device, growth) for _ in range(2)
        )
        self._drafts: dict[int, Draft] = {}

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
        self._prefixes.layers.clear()
        self._own.layers.clear()

    @torch.inference_mode()
    def step(self) -> list[Reply]:
        self._drafts.update((request.key, Draft(request)) for request in self._scheduler.admit())
        seats = self._scheduler.seats
        active = [(seats[key], draft) for key, draft in self._drafts.items()]

        lengths = {seat.prefix: seat.prefix_length for seat in seats.values()}
        self._prefill(self._prefixes.hold(lengths, max(lengths.values())))
        needed = [len(draft.request.ids) + len(draft.ids) - seat.prefix_length for seat, draft in active]
        self._own.hold(seats, max(*needed, *(seat.cached for seat in seats.values())))
        self._catch_up([(seat, draft) for seat, draft in active if not draft.ids])

        active.sort(key=lambda pair: self._own.entries[pair[0].key])
        hidden = self._forward([(seat, (draft.ids or draft.request.ids)[-1]) for seat, draft in active])
        replies = extend([draft for _, draft in active], self._network.logits(hidden), self._sampling)
        for reply in replies:
            del self._drafts[reply.key]
        return replies

    def _prefill(self, names: list[int]) -> None:
        names = [name for name in names if self._scheduler.prefixes[name]]
        if not names:
            return
        prefixes = [self._scheduler.prefixes[name] for name in names]
        for part in Packer("tree", self._max_pass_tokens).split_sequences(prefixes):
            ids, tree, paths = build_tree([prefixes[index] for index in part])
            named_paths = {names[index]: path for index, path in zip(part, paths)}
            layout = PrefillLayout(tree, named_paths, self._prefixes, self._network.device)
            hidden_states(self._network.model, ids[None].to(self._network.device), layout)

    def _catch_up(self, resumed: list[tuple[Seat, Draft]]) -> None:
        """Caches what was added to episodes between their turns, but for the last token."""
        pending = [(seat, draft.request.ids[seat.prefix_length + seat.cached : -1]) for seat, draft in resumed]
        while pending := [(seat, ids) for seat, ids in pending if ids]:
            width = max(self._max_pass_tokens // max(len(pending), 8), 1)
            self._forward([(seat, token) for seat, ids in pending for token in ids[:width]])
            pending = [(seat, ids[width:]) for seat, ids in pending]

    def _forward(self, tokens: list[tuple[Seat, int]]) -> torch.Tensor:
        places = []
        for seat, _ in tokens:
            places.append((seat, seat.cached))
            seat.cached += 1
        device = self._network.device
        ids = torch.tensor([[token for _, token in tokens]], device=device)
        return hidden_states(self._network.model, ids, DecodeLayout(places, self._prefixes, self._own, device))
