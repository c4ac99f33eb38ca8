"""Which weights stay in fp32 when the rest of a model is in bf16, such as the routers of many MoE models."""

from typing import Any

import torch
from transformers import PreTrainedModel
from transformers.utils.generic import is_flash_attention_requested

from llmrl.models.internals import fp32_pattern, skeleton
from llmrl.models.names import plain_name
from llmrl.models.quantized import is_quantized
from llmrl.models.rounding import rounded_at_random


def fp32_names(model: Any) -> frozenset[str]:
    """Those that transformers loads in fp32: by the model's patterns, or because its code creates them so."""
    pattern, built = fp32_pattern(model), skeleton(type(model), model.config)
    created = {name for name, weight in built.named_parameters() if weight.dtype == torch.float32}
    names = {name: plain_name(name) for name, _ in model.named_parameters()}
    return frozenset(name for name, plain in names.items() if plain in created or (pattern and pattern.search(plain)))


def cast_weights(model: Any, dtype: torch.dtype, *, at_random: bool = False) -> Any:
    """In place, as loading in `dtype` would. `model.to(dtype)` would also round the buffers and the fp32 weights."""
    kept = fp32_names(model)
    for name, weight in model.named_parameters():
        if weight.is_floating_point() and not is_quantized(weight):
            own = torch.float32 if name in kept else dtype
            is_drawn = at_random and own == torch.bfloat16
            weight.data = rounded_at_random(name, weight.data) if is_drawn else weight.data.to(own)
    return model


def with_usable_attention(model: Any, dtype: torch.dtype) -> Any:
    """In place, for a model that is also to compute in `dtype`. FlashAttention takes only half precision on a GPU."""
    if torch.float32 in (dtype, model.dtype) or model.device.type == "cpu":
        for part in model.modules():
            if isinstance(part, PreTrainedModel) and is_flash_attention_requested(part.config):
                part.set_attn_implementation({"": part.get_correct_attn_implementation(None)})
    return model
