"""Where the trained fp32 weights live when each rank holds all of them."""

from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from llmrl.distributed.gradient_sum import GradientSum
from llmrl.distributed.ranks import Ranks
from llmrl.distributed.weights import Backward
from llmrl.models.loading import without_wrapper
from llmrl.models.network import Networks
from llmrl.models.rounding import Move


def _accumulate(master: nn.Parameter, working: Tensor) -> None:
    assert working.grad is not None
    master.grad = working.grad.float() if master.grad is None else master.grad.add_(working.grad)
    working.grad = None


class ReplicatedWeights:
    """Networks compute with bf16 copies, whose gradients add up in fp32 masters. The policy's are the user's own."""

    def __init__(self, ranks: Ranks, model: Any, networks: Networks) -> None:
        self.version, self.rounded = 0, networks.trained_in_bf16()
        own = {f"policy.model.{name}": weight for name, weight in without_wrapper(model).named_parameters()}
        self.masters: dict[str, nn.Parameter] = {}
        self._copies: list[tuple[nn.Parameter, nn.Parameter]] = []
        self._frozen_copies: list[tuple[nn.Parameter, nn.Parameter]] = []
        for name, working in nn.ModuleDict(networks.trained).named_parameters():
            if not working.requires_grad:
                if own.get(name, working) is not working:
                    self._frozen_copies.append((working, own[name]))
                continue
            master = working if working.dtype == torch.float32 else own.get(name)
            self.masters[name] = master = nn.Parameter(working.detach().float()) if master is None else master
            if master is not working:
                working.register_post_accumulate_grad_hook(partial(_accumulate, master))
                self._copies.append((working, master))
        self._sum = GradientSum(ranks, self._in_backward_order(networks)) if ranks.size > 1 else None

    def _in_backward_order(self, networks: Networks) -> list[tuple[nn.Parameter, nn.Parameter]]:
        """Each trained weight and its master. The networks take turns, each from its last weight to its first."""
        named = [*reversed([*network.named_parameters(role)]) for role, network in networks.trained.items()]
        return [(working, self.masters[name]) for name, working in named if name in self.masters]

    def move_masters(self, names: Iterable[str], move: Move) -> None:
        for name in names:
            move(name, self.masters[name], None)

    @torch.no_grad()
    def refresh(self) -> None:
        self.version += 1
        for working, master in self._copies:
            working.copy_(master)

    @torch.no_grad()
    def adopt(self) -> None:
        self.refresh()
        for working, own in self._frozen_copies:
            working.copy_(own)

    def backward_passes(self, passes: Backward) -> None:
        if self._sum:
            self._sum.during(passes)
        else:
            passes(lambda: None)

    def sum_gradients(self) -> None:
        if self._sum:
            self._sum.finish()

    def drop_gradients(self) -> None:
        # A working copy still has one if adding it to its master failed.
        for weight in (*self.masters.values(), *(working for working, _ in self._copies)):
            weight.grad = None
        if self._sum:
            self._sum.forget()

    def restore_model(self) -> None:
        """They never left it."""

    def in_model(self) -> AbstractContextManager[None]:
        return nullcontext()

    def in_engine(self) -> AbstractContextManager[None]:
        return nullcontext()

    def whole(self, tensor: Tensor) -> Tensor:
        return tensor

    def part(self, tensor: Tensor, master: nn.Parameter) -> Tensor:
        return tensor.to(master.device)
