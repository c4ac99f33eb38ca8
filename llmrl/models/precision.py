"""Which weights stay in fp32 when the rest of a model is in bf16, such as the routers of many MoE models."""

from typing import Any

import torch
from torch import Tensor

from llmrl.models.internals import fp32_pattern, skeleton
from llmrl.models.names import plain_name
from llmrl.models.quantized import is_quantized


def fp32_names(model: Any) -> frozenset[str]:
    """Those that transformers loads in fp32: by the model's patterns, or because its code creates them so."""
    pattern, built = fp32_pattern(model), skeleton(type(model), model.config)
    created = {name for name, weight in built.named_parameters() if weight.dtype == torch.float32}
    names = {name: plain_name(name) for name, _ in model.named_parameters()}
    return frozenset(name for name, plain in names.items() if plain in created or (pattern and pattern.search(plain)))


def _rounded_at_random(weight: Tensor, generator: torch.Generator) -> Tensor:
    """To one of its two bf16 neighbours, so that it is right on average. bf16 is the upper half of fp32's bits."""
    noise = torch.randint(2**16, weight.shape, generator=generator, dtype=torch.int32)
    return noise.add_(weight.float().view(torch.int32)).bitwise_and_(-(2**16)).view(torch.float32).bfloat16()


def cast_weights(model: Any, dtype: torch.dtype, *, at_random: bool = False) -> Any:
    """In place, as loading in `dtype` would. `model.to(dtype)` would also round the buffers and the fp32 weights.

    Training moves most weights by less than half a step of bf16, and rounding to the nearest would undo that.
    `at_random` keeps it, for a model on the CPU.
    """
    kept, generator = fp32_names(model), torch.Generator().manual_seed(0)
    for name, weight in model.named_parameters():
        if weight.is_floating_point() and not is_quantized(weight):
            own = torch.float32 if name in kept else dtype
            is_drawn = at_random and own == torch.bfloat16
            weight.data = _rounded_at_random(weight.data, generator) if is_drawn else weight.data.to(own)
    return model
