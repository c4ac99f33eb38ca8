"""Faster linear layers for decoding on a CPU. These oneDNN operators are private, so only this file calls them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from llmrl.models.hardware import working_memory

_TYPICAL_ROWS = 32
# Siblings that usually read the same input.
_MERGED = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"))


class Product:
    """One matrix product for several layers, with a copy of their weights in the order that the kernel reads them."""

    def __init__(self, layers: Sequence[Any]) -> None:
        self._layers = layers
        self.forget()

    def forget(self) -> None:
        self._weight: Tensor | None = None
        self._inputs: Tensor | None = None
        self._outputs: Sequence[Tensor] = ()

    def output(self, index: int, inputs: Tensor) -> Tensor:
        if self._weight is None:
            weights = [layer.weight.T if isinstance(layer, Conv1D) else layer.weight for layer in self._layers]
            self._weight = torch.ops.mkldnn._reorder_linear_weight(torch.cat(weights), _TYPICAL_ROWS)
            self._bias = None if self._layers[0].bias is None else torch.cat([layer.bias for layer in self._layers])
            self._widths = [len(weight) for weight in weights]
        if inputs is not self._inputs:
            product = torch.ops.mkldnn._linear_pointwise.default(inputs, self._weight, self._bias, "none", [], "")
            if len(self._layers) == 1:
                return product
            self._inputs, self._outputs = inputs, product.split_with_sizes(self._widths, -1)
        output = self._outputs[index]
        if index == len(self._layers) - 1:
            self._inputs, self._outputs = None, ()
        return output


class _Share(nn.Module):
    def __init__(self, layer: Any, product: Product, index: int) -> None:
        super().__init__()
        self.weight, self.bias = layer.weight, layer.bias
        self._product, self._index = product, index

    def forward(self, inputs: Tensor) -> Tensor:
        return self._product.output(self._index, inputs)


def _siblings(name: str, layers: dict[str, Any]) -> list[str]:
    parent, dot, own = name.rpartition(".")
    for names in ([f"{parent}{dot}{each}" for each in group] for group in _MERGED if own in group):
        if set(names) <= layers.keys() and len({(layers[n].in_features, layers[n].bias is None) for n in names}) == 1:
            return names
    return [name]


def reorder_linears(model: nn.Module, device: torch.device) -> list[Product]:
    """Swaps in reordered layers where the processor has the kernels and the copies fit."""
    weight = next(model.parameters())
    supported = device.type == "cpu" and torch.backends.mkldnn.is_available() and torch.cpu._is_avx2_supported()
    if not supported or (weight.dtype == torch.bfloat16 and not torch.cpu._is_avx512_bf16_supported()):
        return []
    layers: dict[str, Any] = {
        name: layer for name, layer in model.named_modules() if type(layer) in (nn.Linear, Conv1D)
    }
    if sum(layer.weight.nbytes for layer in layers.values()) > working_memory(device) // 2:
        return []
    products = []
    for names in dict.fromkeys(tuple(_siblings(name, layers)) for name in layers):
        products.append(Product([layers[name] for name in names]))
        for index, name in enumerate(names):
            model.set_submodule(name, _Share(layers[name], products[-1], index))
    return products
