"""Work that every rank gives up together when one runs out of memory, so that all can try again."""

import gc
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor
lazy from torch.distributed.fsdp import FSDPModule

from llmrl.distributed.ranks import TIMEOUT, Ranks
from llmrl.distributed.weights import Weights
from llmrl.errors import RunError
from llmrl.models.network import Networks


class OutOfMemory(RunError):
    """Raised on every rank. `rank` is the first that ran out."""

    def __init__(self, message: str = "", rank: int = 0) -> None:
        super().__init__(message)
        self.rank = rank


class _CalledOff(Exception):
    """Another rank has run out of memory, and will not join the collective that this one was about to start."""


@dataclass(frozen=True)
class _Checked:
    """One of FSDP's collectives, in the form that it takes a custom one, with a check before it."""

    check: Callable[[], None]
    collective: Callable[..., Any]

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(*size, dtype=dtype, device=device)

    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, **options: Any) -> Any:
        self.check()
        return self.collective(output_tensor, input_tensor, **options)


class Lockstep:
    """Under DDP even a failed pass joins all of its collectives, so the ranks compare notes at its end.

    Under FSDP2 each layer has some, and a rank that has started one waits until all join it. So the ranks that share
    a copy of the model vote before each. One that has run out of memory casts the next vote from its exception
    handler, and no rank starts that collective. Votes go between the hosts over gloo: they need no device memory, and
    do not wait for the device.
    """

    def __init__(self, ranks: Ranks, networks: Networks, weights: Weights) -> None:
        self._ranks, self._weights = ranks, weights
        self._started: set[Any] = set()  # sharded networks that have run; FSDP cannot reset the others
        self._voters: Any = None
        if ranks.slices > 1:
            self._voters, _ = dist.new_subgroups(ranks.slices, backend="gloo", timeout=TIMEOUT)
        for network in vars(networks).values():
            if ranks.shards and isinstance(network, FSDPModule):
                self._watch(network)

    def _watch(self, network: Any) -> None:
        network.register_forward_pre_hook(lambda module, _: self._started.add(module), prepend=True)
        for module in network.modules():
            if isinstance(module, FSDPModule):
                module.set_custom_all_gather(cast(Any, _Checked(self._go_on, dist.all_gather_single)))
                module.set_custom_reduce_scatter(cast(Any, _Checked(self._go_on, dist.reduce_scatter_single)))

    def attempt[T](self, work: Callable[[], T]) -> list[T]:
        """Every rank's result of `work`, or `OutOfMemory`. A backward pass may then have left part of its gradient."""
        outcome = self._run(work)
        if outcome[1] is not None and self._ranks.device.type == "cuda":
            # Only here has the traceback let go of the pass's tensors, and NCCL needs some room for what follows.
            gc.collect()
            torch.cuda.empty_cache()
        outcomes = self._ranks.gather(lambda: outcome)
        for rank, (_, failure) in enumerate(outcomes):
            if failure is not None:
                self._reset()
                raise OutOfMemory(failure, rank)
        return [result for result, _ in outcomes]

    def _run(self, work: Callable[[], Any]) -> tuple[Any, str | None]:
        """The result, and this rank's own failure. Each rank's last vote is the same one."""
        try:
            result, failure = work(), None
        except _CalledOff:
            return None, None
        except torch.OutOfMemoryError as error:
            result, failure = None, str(error)
        self._has_any_failed(failure is not None)
        return result, failure

    def _has_any_failed(self, has_failed: bool) -> bool:
        vote = torch.tensor(int(has_failed))
        if self._voters is not None:
            dist.all_reduce(vote, group=self._voters)
        return bool(vote)

    def _go_on(self) -> None:
        if self._has_any_failed(False):
            raise _CalledOff

    def _reset(self) -> None:
        """On ranks that finished too: one that kept a weight gathered would skip its next all-gather."""
        gradients = [(master, master.grad) for master in self._weights.masters.values()]
        for network in self._started:
            network.reset_iter_state()
        # FSDP has dropped them, though a failed scoring pass leaves them whole.
        for master, gradient in gradients:
            master.grad = gradient
