"""Where the trained fp32 weights live when each rank holds all of them."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from itertools import compress
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from llmrl.distributed.ranks import Ranks
from llmrl.models.loading import without_wrapper
from llmrl.models.network import Networks


def _accumulate(master: nn.Parameter, working: Tensor) -> None:
    assert working.grad is not None
    master.grad = working.grad.float() if master.grad is None else master.grad.add_(working.grad)
    working.grad = None


class ReplicatedWeights:
    """Networks compute with bf16 copies, whose gradients add up in fp32 masters. The policy's are the user's own."""

    def __init__(self, ranks: Ranks, model: Any, networks: Networks) -> None:
        self._ranks = ranks
        self.version = 0
        own = {f"policy.model.{name}": weight for name, weight in without_wrapper(model).named_parameters()}
        self.masters: dict[str, nn.Parameter] = {}
        self._copies: list[tuple[nn.Parameter, nn.Parameter]] = []
        for name, working in nn.ModuleDict(networks.trained).named_parameters():
            if not working.requires_grad:
                continue
            master = working if working.dtype == torch.float32 else own.get(name)
            self.masters[name] = master = nn.Parameter(working.detach().float()) if master is None else master
            if master is not working:
                working.register_post_accumulate_grad_hook(partial(_accumulate, master))
                self._copies.append((working, master))

    @torch.no_grad()
    def refresh(self) -> None:
        self.version += 1
        for working, master in self._copies:
            working.copy_(master)

    def sum_gradients(self) -> None:
        if self._ranks.size == 1:
            return
        masters = list(self.masters.values())
        has_gradient = zip(*self._ranks.gather(lambda: [master.grad is not None for master in masters]))
        pending: list[Any] = []
        for master in compress(masters, map(any, has_gradient)):
            if master.grad is None:
                master.grad = torch.zeros_like(master)
            pending.append(dist.all_reduce(master.grad, async_op=True))
        for reduction in pending:
            reduction.wait()

    def drop_gradients(self) -> None:
        # A working copy still has one if adding it to its master failed.
        for weight in (*self.masters.values(), *(working for working, _ in self._copies)):
            weight.grad = None

    def restore_model(self) -> None:
        """They never left it."""

    @contextmanager
    def in_model(self, *, changed: bool = False) -> Iterator[None]:
        yield
        if changed:
            self.refresh()

    def in_engine(self) -> AbstractContextManager[None]:
        return nullcontext()

    def whole(self, tensor: Tensor) -> Tensor:
        return tensor

    def part(self, tensor: Tensor, master: nn.Parameter) -> Tensor:
        return tensor.to(master.device)
