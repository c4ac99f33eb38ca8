"""Faster linear layers for decoding on a CPU."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from llmrl.models.fast.lora import LeanLora
from llmrl.models.hardware import working_memory
from llmrl.models.internals import cpu_has_reordered_linear, is_patched, reordered, reordered_linear

# Siblings that usually read the same input.
_MERGED = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"))


class _Parts(NamedTuple):
    """A layer computes inputs @ (weight + up @ down).T + bias. Without an adapter, the rank is 0."""

    weight: Tensor  # [outputs, inputs]
    bias: Tensor | None
    down: Tensor  # [rank, inputs]
    up: Tensor  # [outputs, rank]


def _parts(layer: Any) -> _Parts:
    base = getattr(layer, "base_layer", layer)
    weight = base.weight.T if isinstance(base, Conv1D) else base.weight
    adapters = layer.adapters if isinstance(layer, LeanLora) else []
    downs, ups = [down for down, *_ in adapters], [up * scale for _, up, scale in adapters]
    return _Parts(weight, base.bias, torch.cat([weight[:0], *downs]), torch.cat([weight[:, :0], *ups], 1))


class Product:
    """One matrix product for several layers, with a copy of their weights in the order that the kernel reads them.

    Adapters' first halves join that product. Merging them into bf16 weights would round small updates away.
    """

    def __init__(self, layers: Sequence[Any]) -> None:
        self._layers = layers
        self.forget()

    def forget(self) -> None:
        self._weight: Tensor | None = None
        self._inputs: Tensor | None = None
        self._outputs: Sequence[Tensor] = ()

    def _prepare(self) -> None:
        weights, biases, downs, ups = zip(*map(_parts, self._layers))
        self._weight = reordered(torch.cat(weights + downs))
        self._up = torch.block_diag(*ups).T
        self._rank = len(self._up)
        self._bias = None if biases[0] is None else nn.functional.pad(torch.cat(biases), (0, self._rank))
        self._widths = [len(weight) for weight in weights]

    def __call__(self, inputs: Tensor) -> Tensor:
        """All the layers' outputs, side by side."""
        if self._weight is None:
            self._prepare()
        assert self._weight is not None
        product = reordered_linear(inputs, self._weight, self._bias)
        if not self._rank:
            return product
        base, low = product.tensor_split([-self._rank], -1)
        return (low @ self._up).add_(base)

    def output(self, index: int, inputs: Tensor) -> Tensor:
        if len(self._layers) == 1:
            return self(inputs)
        if inputs is not self._inputs:
            self._inputs, self._outputs = inputs, self(inputs).split_with_sizes(self._widths, -1)
        output = self._outputs[index]
        if index == len(self._layers) - 1:
            self._inputs, self._outputs = None, ()
        return output


class _Share(nn.Module):
    def __init__(self, layer: Any, product: Product, index: int) -> None:
        super().__init__()
        self.weight, self.bias = layer.weight, layer.bias
        self.product, self._index = product, index

    def forward(self, inputs: Tensor) -> Tensor:
        return self.product.output(self._index, inputs)


def product_of(*layers: nn.Module) -> Product:
    """The one product that gives these layers' outputs."""
    products = {layer.product if isinstance(layer, _Share) else None for layer in layers}
    if (product := products.pop()) is None or products:
        raise LookupError("these layers were not reordered together")
    return product


def _siblings(name: str, layers: dict[str, Any]) -> list[str]:
    parent, dot, own = name.rpartition(".")
    for names in ([f"{parent}{dot}{each}" for each in group] for group in _MERGED if own in group):
        if set(names) <= layers.keys() and len({(layers[n].in_features, layers[n].bias is None) for n in names}) == 1:
            return names
    return [name]


def reorder_linears(model: nn.Module, device: torch.device) -> list[Product]:
    """Swaps in reordered layers where the processor has the kernels and the copies fit."""
    if device.type != "cpu" or not cpu_has_reordered_linear(next(model.parameters()).dtype):
        return []
    linears: dict[str, Any] = {
        name: layer
        for name, layer in model.named_modules()
        if type(layer) in (nn.Linear, Conv1D, LeanLora) and not is_patched(layer)
    }
    inner = {id(part) for layer in linears.values() for part in layer.modules() if part is not layer}
    # peft's trainable tokens ask what type of layer they wrap.
    layers = {name: layer for name, layer in linears.items() if id(layer) not in inner and "token_adapter" not in name}
    if sum(layer.weight.nbytes for layer in layers.values()) > working_memory(device) // 2:
        return []
    products = []
    for names in dict.fromkeys(tuple(_siblings(name, layers)) for name in layers):
        products.append(Product([layers[name] for name in names]))
        for index, name in enumerate(names):
            model.set_submodule(name, _Share(layers[name], products[-1], index))
    return products
