"""Quantized models: bitsandbytes' weights are shared as they are, FP8 and MXFP4 are dequantized, others refused."""

from typing import Any

import torch
from torch import nn
lazy from transformers.quantizers import AutoQuantizationConfig

from llmrl.errors import UsageError
from llmrl.models.deferred import Deferred

_DEQUANTIZED, _KEPT = ("fp8", "mxfp8", "mxfp4"), "bitsandbytes"


def quantization_of(config: Any) -> dict[str, Any]:
    """The settings that a model's config declares, with `quant_method` as text. Empty for a model without any."""
    found = getattr(config, "quantization_config", None) or getattr(
        config.get_text_config(), "quantization_config", None
    )
    if not found:
        return {}
    settings = dict(found if isinstance(found, dict) else found.to_dict())
    method = _KEPT if settings.get("load_in_4bit") or settings.get("load_in_8bit") else settings.get("quant_method")
    return settings | {"quant_method": getattr(method, "value", method) or "an unnamed method"}


def unknown_quantization(name: str, method: str) -> UsageError:
    return UsageError(
        f"{name} is quantized with {method}, which llmrl cannot compute with. Give the unquantized model. To save "
        "memory, load that in 4 bits with bitsandbytes."
    )


def dequantizing_arguments(name: str, config: Any) -> dict[str, Any]:
    """For `from_pretrained`, which on some GPUs would keep FP8 or MXFP4 codes, for kernels with no backward pass."""
    settings = quantization_of(config)
    if not settings or settings["quant_method"] == _KEPT:
        return {}
    if settings["quant_method"] not in _DEQUANTIZED:
        raise unknown_quantization(name, settings["quant_method"])
    return {"quantization_config": AutoQuantizationConfig.from_dict(settings | {"dequantize": True})}


def require_known_weights(model: Any) -> None:
    """Codes that were taken for numbers would be cast up without their scales, and make another model."""
    name, text_config = model.config.name_or_path or "The model", model.config.get_text_config()
    method = quantization_of(model.config).get("quant_method")
    if method in _DEQUANTIZED:
        if getattr(model, "is_quantized", True):
            raise UsageError(
                f"{name} holds {method} codes, which cannot be trained through. Give a {method} checkpoint by its "
                "name or folder, with no quantization_config, and llmrl dequantizes it."
            )
        # transformers has dequantized it, but clears only the outer config. A saved copy would claim to hold codes.
        del text_config.quantization_config
    elif method not in (None, _KEPT):
        raise unknown_quantization(name, method)
    for key, weight in model.named_parameters():
        is_plain = type(weight.data) in (torch.Tensor, Deferred)
        is_codes = (weight.dtype.itemsize == 1 and weight.dtype != torch.bool) or not is_plain
        if is_codes and not type(weight).__module__.startswith(_KEPT):
            raise unknown_quantization(
                name, f"an unknown method ({key} is a {type(weight).__name__} of {weight.dtype})"
            )


def is_quantized(weight: nn.Parameter) -> bool:
    """Such a weight holds packed codes, even where its dtype is a floating one, and must never be cast."""
    return hasattr(weight, "quant_state")


def quantized_layers(model: nn.Module) -> list[Any]:
    return [layer for layer in model.modules() if any(map(is_quantized, layer.parameters(recurse=False)))]


def stays_quantized(model: Any) -> bool:
    """Also for a model whose weights have yet to load."""
    return quantization_of(model.config).get("quant_method") == _KEPT or bool(quantized_layers(model))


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
