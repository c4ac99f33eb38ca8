"""Ranks start equal. They only ever exchange gradients, so any difference at the start would stay."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
import xxhash
from torch import Tensor, nn

from llmrl.distributed.ranks import Ranks
from llmrl.errors import UsageError
from llmrl.models.deferred import Deferred


def _checksum(weight: Tensor) -> int:
    return xxhash.xxh3_64_intdigest(weight.detach().cpu().reshape(-1).view(torch.uint8).numpy().data)


def require_same(ranks: Ranks, values: Mapping[str, Any], advice: str) -> None:
    first, *others = ranks.gather(lambda: dict(values))
    for rank, other in enumerate(others, 1):
        for name in first | other:
            if first.get(name) != other.get(name):
                raise UsageError(f"Rank {rank}'s {name} is not the same as rank 0's. {advice}")


@torch.no_grad()
def start_from_rank_0(model: nn.Module, ranks: Ranks) -> None:
    """Trained weights, such as a new adapter's, are taken from rank 0. Frozen ones must be equal already."""
    if ranks.size == 1:
        return
    # Of a weight that is in slices, no two ranks need agree on anything.
    weights = {name: weight for name, weight in model.named_parameters() if not isinstance(weight, Deferred)}
    outline = {f"weight {n}": (w.shape, w.dtype) if w.requires_grad else _checksum(w) for n, w in weights.items()}
    require_same(ranks, outline, "Load the same model on every rank, and seed whatever makes new frozen weights.")
    for weight in weights.values():
        if weight.requires_grad:
            # A model that is to be sharded is still on the host, where NCCL cannot reach it.
            dist.broadcast(shared := weight.detach().to(ranks.device).contiguous(), 0)
            weight.copy_(shared)
