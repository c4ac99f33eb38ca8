"""DDP's all-reduce, which starts on each gradient while the last backward pass is still computing the next."""

from collections import deque
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from llmrl.distributed.ranks import Ranks
from llmrl.distributed.weights import Backward

_PIECE = 2**24  # numbers in one all-reduce


class GradientSum:
    """Every rank sends the same pieces in the same order, even one that has no episodes or runs out of memory.

    torch's DistributedDataParallel cannot go on after a backward pass that fails on one rank.
    """

    def __init__(self, ranks: Ranks, pairs: Sequence[tuple[nn.Parameter, nn.Parameter]]) -> None:
        """Each pair is the weight that a backward pass reaches and its master, in the order that it reaches them."""
        self._ranks, self._pairs = ranks, pairs
        self._masters = [master for _, master in pairs]
        # Only those that had a gradient last time are sent early. An unused one would hold up all that follow it.
        self._early = list(range(len(pairs)))
        self._reached: set[int] = set()  # on this rank, since the gradients were dropped
        # What a rank sends in place of gradients that it has no room for.
        self._filler = torch.zeros(min(_PIECE, max(map(Tensor.numel, self._masters))), device=ranks.device)
        self._unsent: deque[tuple[int, slice]] = deque()
        self._finished: set[int] | None = None  # by the last backward pass, once that has begun
        self._sent: list[Any] = []

    def during(self, passes: Backward) -> None:
        if not self._ranks.is_main:
            # They hold the sum of the earlier calls, which must count once.
            for index in self._early:
                self._masters[index].grad = None
        self._unsent, self._finished = self._pieces(self._early), None
        try:
            with ExitStack() as hooks:
                for index, (working, _) in enumerate(self._pairs):
                    if working.requires_grad:
                        hook = partial(self._on_gradient, index)
                        hooks.enter_context(working.register_post_accumulate_grad_hook(hook))
                passes(self._before_last)
            self._send_rest()
        except Exception:
            # The sums are worthless now, and `Gradients` will compute them again.
            for _, piece in self._unsent:
                self._sent.append(dist.all_reduce(self._filler[: piece.stop - piece.start], async_op=True))
            self._wait()
            raise
        self._wait()

    def _pieces(self, indices: Sequence[int]) -> deque[tuple[int, slice]]:
        sizes = ((index, self._masters[index].numel()) for index in indices)
        return deque((i, slice(start, min(start + _PIECE, n))) for i, n in sizes for start in range(0, n, _PIECE))

    def _before_last(self) -> None:
        self._finished = set()

    def _on_gradient(self, index: int, _: Tensor) -> None:
        self._reached.add(index)
        if self._finished is not None:
            self._finished.add(index)
            while self._unsent and self._unsent[0][0] in self._finished:
                self._send_next()

    def _send_next(self) -> None:
        index, piece = self._unsent[0]
        master = self._masters[index]
        master.grad = (torch.zeros_like(master) if master.grad is None else master.grad).contiguous()
        self._sent.append(dist.all_reduce(master.grad.view(-1)[piece], async_op=True))
        self._unsent.popleft()

    def _send_rest(self) -> None:
        while self._unsent:
            self._send_next()

    def _wait(self) -> None:
        while self._sent:
            self._sent.pop().wait()

    def finish(self) -> None:
        """Sums those that were not sent early. A weight that no rank's passes reached has no gradient."""
        reached = set().union(*self._ranks.gather(self._reached.copy))
        self._unsent = self._pieces(sorted(reached.difference(self._early)))
        self._send_rest()
        self._wait()
        for index in set(self._early) - reached:
            self._masters[index].grad = None
        self._early = sorted(reached) or self._early

    def forget(self) -> None:
        self._reached.clear()
