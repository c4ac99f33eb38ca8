"""Keeps updates that are smaller than a step of bf16, as nearly all of a run's are.

A weight that was stored in bf16 lies in the middle of the values that round to it, so rounding hides its updates until
they add up to half a step. Meanwhile the optimizer pushes on, and the fp32 weights become a model that was never
sampled. From a random place among those values, a weight crosses to a neighbour as often as is right.
"""

from collections.abc import Callable, Iterator
from functools import reduce
from typing import NamedTuple

import torch
from torch import Tensor

from llmrl.models.deferred import every, whole
from llmrl.seeds import derive_seed

# bf16 is the upper half of fp32's bits. Of the values of the lower half, one is a tie between two neighbours.
_PLACES = 2**16 - 1
_NUMBERS_AT_ONCE = 2**22


class Slice(NamedTuple):
    """Where a rank's rows lie in a weight."""

    whole_shape: torch.Size
    own_rows: Callable[[Tensor], Tensor]


type Move = Callable[[str, Tensor, Slice | None], None]  # `spread` or `dither`


def _are_even(residuals: Tensor) -> Tensor:
    """For each row. Even ones lie a quarter of a step from bf16 on average, and hardly ever four errors less."""
    error = (48 * residuals.shape[1]) ** -0.5
    return residuals.abs().float().mean(1) > max(0.25 - 4 * error, 0) * _PLACES


def _offsets(name: str, weight: Tensor, place: Slice | None) -> Iterator[tuple[Tensor, Tensor]]:
    """An fp32 matrix a few rows at a time, and for each number a random change to its bits, within half a step."""
    if weight.dim() < 2 or not weight.numel():
        return
    shape, own_rows = place or Slice(weight.shape, lambda rows: rows)
    # An offset is the sum of a draw for its row and one for its column. Any two are independent, and a rank can work
    # out those of its slice alone.
    generator = torch.Generator().manual_seed(derive_seed("rounding", name))
    rows, *others = (torch.randint(_PLACES, (n,), generator=generator).int() for n in shape)
    columns = reduce(lambda sums, draws: sums[..., None] + draws, (each.to(weight.device) for each in others))
    count = max(_NUMBERS_AT_ONCE // columns.numel(), 1)
    for part, draws in zip(weight.detach().split(count), own_rows(rows).to(weight.device).split(count), strict=True):
        yield part, (draws.view(-1, *[1] * len(others)) + columns) % _PLACES - _PLACES // 2


def _shift(numbers: Tensor, offsets: Tensor) -> None:
    # An offset could turn a zero or an infinity into NaN.
    offsets.masked_fill_((numbers.abs() < torch.finfo().tiny) | ~numbers.isfinite(), 0)
    numbers.view(torch.int32).add_(offsets)


def spread(name: str, weight: Tensor, place: Slice | None = None) -> None:
    """Moves each number to a random one that rounds to the same bf16, in place. Rows that are spread already stay."""
    for part, offsets in _offsets(name, weight, place):
        residuals = part.view(torch.int32) - part.bfloat16().float().view(torch.int32)
        offsets -= residuals
        offsets[_are_even(residuals.flatten(1))] = 0
        _shift(part, offsets)


def dither(name: str, weight: Tensor, place: Slice | None = None, dtype: torch.dtype = torch.bfloat16) -> None:
    """Adds noise in place, so that the nearest value in `dtype` is right on average."""
    finer = round(torch.finfo(torch.bfloat16).eps / torch.finfo(dtype).eps)
    for part, offsets in _offsets(name, weight, place):
        _shift(part, offsets.div_(finer, rounding_mode="trunc"))


def sample_of(weight: Tensor) -> Tensor:
    """A few of its numbers in bf16, which are the same before and after `rounded_at_random`."""
    return every(weight, _sample_step(weight)).bfloat16()


def _sample_step(weight: Tensor) -> int:
    return max(weight.numel() // 64, 1)


def rounded_at_random(name: str, weight: Tensor, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    """To one of its two neighbours in bf16 or fp16, so that it is right on average."""
    moved = whole(weight).to(torch.float32, copy=True, memory_format=torch.contiguous_format)
    dither(name, moved, dtype=dtype)
    step = _sample_step(weight)
    moved.view(-1)[::step] = every(weight, step)
    return moved.to(dtype)
