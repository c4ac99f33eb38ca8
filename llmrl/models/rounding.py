"""Keeps updates that are smaller than a step of bf16, as nearly all of a run's are.

A weight that was stored in bf16 lies in the middle of the values that round to it, so rounding hides its updates until
they add up to half a step. Meanwhile the optimizer pushes on, and the fp32 weights become a model that was never
sampled. From a random place among those values, a weight crosses to a neighbour as often as is right.
"""

from collections.abc import Callable
from functools import reduce

import torch
from torch import Tensor

from llmrl.models.deferred import every, whole
from llmrl.seeds import derive_seed

# bf16 is the upper half of fp32's bits. Of the values of the lower half, one is a tie between two neighbours.
_PLACES = 2**16 - 1
_NUMBERS_AT_ONCE = 2**22


def _are_even(residuals: Tensor) -> Tensor:
    """For each row. Even ones lie a quarter of a step from bf16 on average, and hardly ever four errors less."""
    error = (48 * residuals.shape[1]) ** -0.5
    return residuals.abs().float().mean(1) > max(0.25 - 4 * error, 0) * _PLACES


@torch.no_grad()
def spread(
    name: str,
    weight: Tensor,
    *,
    keeps_rounded: bool,
    shape: torch.Size | None = None,
    own_rows: Callable[[Tensor], Tensor] = lambda rows: rows,
) -> None:
    """Moves each number of an fp32 matrix by less than a step of bf16, in place. For a slice, `shape` is the whole's.

    With `keeps_rounded`, each still rounds to the same bf16, and rows that are spread evenly already stay as they are.
    Without, each rounds up or down at random.
    """
    if weight.dim() < 2 or not weight.numel():
        return
    # An offset is the sum of a draw for its row and one for its column. Any two are independent, and a rank can work
    # out those of its slice alone.
    generator = torch.Generator().manual_seed(derive_seed("rounding", name))
    rows, *others = (torch.randint(_PLACES, (n,), generator=generator).int() for n in shape or weight.shape)
    columns = reduce(lambda sums, draws: sums[..., None] + draws, (each.to(weight.device) for each in others))
    count = max(_NUMBERS_AT_ONCE // columns.numel(), 1)
    for part, draws in zip(weight.detach().split(count), own_rows(rows).to(weight.device).split(count), strict=True):
        bits = part.view(torch.int32)
        offsets = (draws.view(-1, *[1] * len(others)) + columns) % _PLACES - _PLACES // 2
        if keeps_rounded:
            residuals = bits - part.bfloat16().float().view(torch.int32)
            offsets -= residuals
            offsets[_are_even(residuals.flatten(1))] = 0
        # An offset could turn a zero or an infinity into NaN.
        bits += offsets.masked_fill_((part.abs() < torch.finfo().tiny) | ~part.isfinite(), 0)


def sample_of(weight: Tensor) -> Tensor:
    """A few of its numbers in bf16, which are the same before and after `rounded_at_random`."""
    return every(weight, _sample_step(weight)).bfloat16()


def _sample_step(weight: Tensor) -> int:
    return max(weight.numel() // 64, 1)


def rounded_at_random(name: str, weight: Tensor) -> Tensor:
    """To one of its two bf16 neighbours, so that it is right on average."""
    moved = whole(weight).to(torch.float32, copy=True, memory_format=torch.contiguous_format)
    spread(name, moved, keeps_rounded=False)
    moved.view(-1)[:: _sample_step(weight)] = sample_of(weight)
    return moved.bfloat16()
