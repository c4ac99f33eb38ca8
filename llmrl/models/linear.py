"""Faster linear layers for decoding on a CPU. These oneDNN operators are private, so only this file calls them."""

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from llmrl.models.hardware import working_memory

_TYPICAL_ROWS = 32


class ReorderedLinear(nn.Module):
    """Keeps a copy of the weight in the order that the kernel reads it, instead of reordering it at every token."""

    def __init__(self, layer: nn.Linear | Conv1D) -> None:
        super().__init__()
        self.weight, self.bias = layer.weight, layer.bias
        self._transposed = isinstance(layer, Conv1D)
        self._reordered: Tensor | None = None

    def forget(self) -> None:
        self._reordered = None

    def forward(self, inputs: Tensor) -> Tensor:
        if self._reordered is None:
            weight = self.weight.T.contiguous() if self._transposed else self.weight
            self._reordered = torch.ops.mkldnn._reorder_linear_weight(weight, _TYPICAL_ROWS)
        return torch.ops.mkldnn._linear_pointwise(inputs, self._reordered, self.bias, "none", [], "")


def reorder_linears(model: nn.Module, device: torch.device) -> list[ReorderedLinear]:
    """Swaps in reordered layers where the processor has the kernels and the copies fit."""
    weight = next(model.parameters())
    supported = device.type == "cpu" and torch.backends.mkldnn.is_available() and torch.cpu._is_avx2_supported()
    if not supported or (weight.dtype == torch.bfloat16 and not torch.cpu._is_avx512_bf16_supported()):
        return []
    layers = {name: layer for name, layer in model.named_modules() if type(layer) in (nn.Linear, Conv1D)}
    if sum(layer.weight.nbytes for layer in layers.values()) > working_memory(device) // 2:
        return []
    reordered = {name: ReorderedLinear(layer) for name, layer in layers.items()}
    for name, layer in reordered.items():
        model.set_submodule(name, layer)
    return list(reordered.values())
