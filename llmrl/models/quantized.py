"""What a 4-bit base from bitsandbytes needs, so that several networks can share its weights."""

from typing import Any

import torch
from torch import nn

from llmrl.errors import UsageError


def is_quantized(weight: nn.Parameter) -> bool:
    """Such a weight holds packed codes, even where its dtype is a floating one, and must never be cast."""
    return hasattr(weight, "quant_state")


def quantized_layers(model: nn.Module) -> list[Any]:
    return [layer for layer in model.modules() if any(map(is_quantized, layer.parameters(recurse=False)))]


def keep_trainable(model: nn.Module) -> None:
    """On some CPUs, a pass without gradients would repack the weights in place, for a kernel with no backward pass."""
    if getattr(model, "is_loaded_in_8bit", False):
        raise UsageError("An 8-bit base is not supported. Load it with load_in_4bit, or without quantization.")
    for layer in quantized_layers(model):
        if getattr(layer.weight.quant_state, "packing_format_for_cpu", False):
            raise UsageError(
                "This 4-bit model has already run on the CPU, where bitsandbytes repacked it for inference only. "
                "Load it again, and give it to the trainer before calling it."
            )
        layer.support_avx512bf16_for_cpu = False


def compute_in(model: nn.Module, dtype: torch.dtype) -> None:
    """The run's precision decides, not `bnb_4bit_compute_dtype`, whose default is fp32."""
    for layer in quantized_layers(model):
        layer.compute_dtype, layer.compute_type_is_set = dtype, True
