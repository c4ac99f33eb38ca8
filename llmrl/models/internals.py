"""The private parts of torch and transformers that llmrl relies on. tests/models/test_internals.py guards each."""

from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn
lazy from transformers.core_model_loading import revert_weight_conversion

_TYPICAL_ROWS = 32


def cpu_has_bf16() -> bool:
    return torch.cpu._is_avx512_bf16_supported()


def cpu_has_reordered_linear(dtype: torch.dtype) -> bool:
    has_kernels = torch.backends.mkldnn.is_available() and torch.cpu._is_avx2_supported()
    return has_kernels and (dtype != torch.bfloat16 or cpu_has_bf16())


def reordered(weight: Tensor) -> Tensor:
    """A copy in the order that oneDNN reads it, for `reordered_linear`."""
    return torch.ops.mkldnn._reorder_linear_weight(weight, _TYPICAL_ROWS)


def reordered_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(inputs, weight, bias, "none", [], "")


def softmax_backward(output_grad: Tensor, probabilities: Tensor) -> Tensor:
    return torch._softmax_backward_data(output_grad, probabilities, -1, probabilities.dtype)


def of_any_length(tensor: Tensor, *dims: int) -> Tensor:
    """Tells torch.compile to make one kernel for all sizes of these dimensions."""
    torch._dynamo.maybe_mark_dynamic(tensor, list(dims))
    return tensor


def recompile_limit(count: int) -> AbstractContextManager[Any]:
    return torch._dynamo.config.patch(recompile_limit=count)


def is_patched(module: nn.Module) -> bool:
    """Whether someone has added a hook to it, or replaced its forward pass."""
    return bool(module._forward_hooks or module._forward_pre_hooks) or "forward" in vars(module)


def edit_counts(model: nn.Module) -> list[int]:
    """For each trained weight, a number that grows when it is written in place, other than through `.data`."""
    return [weight._version for weight in model.parameters() if weight.requires_grad]


def stays_in_fp32(model: Any, name: str) -> bool:
    """Whether transformers keeps this weight in fp32 whatever the model's precision."""
    return not set(model._keep_in_fp32_modules_strict or ()).isdisjoint(name.split("."))


def layer_class_names(model: Any) -> set[str]:
    return set(model._no_split_modules or ())


def attention_implementation(model: Any) -> str:
    return model.config._attn_implementation


def with_original_names(model: Any, weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """The weights as the model's checkpoint had them, before transformers renamed or fused any."""
    return revert_weight_conversion(model, weights)
