"""Where the trained fp32 weights live when each rank holds all of them."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from llmrl.distributed.ranks import Ranks
from llmrl.engines.protocol import Engine
from llmrl.models.loading import without_wrapper
from llmrl.models.network import Networks


def _accumulate(master: nn.Parameter, working: Tensor) -> None:
    assert working.grad is not None
    master.grad = working.grad.float() if master.grad is None else master.grad.add_(working.grad)
    working.grad = None


class ReplicatedWeights:
    """Networks compute with bf16 copies, whose gradients add up in fp32 masters. The policy's are the user's own.

    `masters` is keyed as "policy.model.…", "policy.value_head.…", "critic.model.…" and "critic.value_head.…".
    """

    def __init__(self, ranks: Ranks, model: Any, networks: Networks) -> None:
        self._ranks = ranks
        self.version = 0  # changes whenever the weights may have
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
        """Brings the networks up to date after an optimizer step."""
        self.version += 1
        for working, master in self._copies:
            working.copy_(master)

    def sum_gradients(self, weights: Sequence[nn.Parameter]) -> None:
        if self._ranks.size == 1:
            return
        pending: list[Any] = []
        for weight in weights:
            if weight.grad is None:
                weight.grad = torch.zeros_like(weight)
            pending.append(dist.all_reduce(weight.grad, async_op=True))
        for reduction in pending:
            reduction.wait()

    def restore_model(self) -> None:
        """Leaves the current weights in the user's model."""

    @contextmanager
    def in_model(self, *, changed: bool = False) -> Iterator[None]:
        """Within the block, the user's model holds the current weights. With `changed`, it then hands them back."""
        yield
        if changed:
            self.refresh()

    @contextmanager
    def for_sampling(self, engine: Engine) -> Iterator[None]:
        """Within the block, the engine can read the whole policy."""
        try:
            yield
        finally:
            if engine.is_local:
                engine.sync_weights()  # drops its reordered copies, so that the update can use their memory

    def whole(self, tensor: Tensor) -> Tensor:
        """A master, or optimizer state shaped like one, in full."""
        return tensor

    def part(self, tensor: Tensor, master: nn.Parameter) -> Tensor:
        """The inverse of `whole`."""
        return tensor.to(master.device)
