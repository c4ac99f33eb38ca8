"""Faster linear layers for decoding."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from llmrl.models.fast.lora import LeanLora
from llmrl.models.hardware import total_memory, working_memory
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
    """One matrix product for several layers, with a copy of their weights, on a CPU in the order that oneDNN reads.

    Adapters' first halves join that product. Merging them into bf16 weights would round small updates away.
    """

    def __init__(self, layers: Sequence[Any], *, copies: bool) -> None:
        """Without `copies`, it only calls the layers."""
        self._layers, self._copies = layers, copies
        self._tensors: list[Tensor] = []  # the weight, the adapters' second halves, and any bias
        self.forget()

    def forget(self) -> None:
        """A GPU's copy keeps its memory, whose address a recorded graph holds."""
        self._is_current = False
        self._tensors = [tensor for tensor in self._tensors if tensor.is_cuda]
        self._inputs: Tensor | None = None
        self._outputs: Sequence[Tensor] = ()

    @torch.inference_mode()
    def prepare(self) -> None:
        if self._is_current or not self._copies:
            return
        weights, biases, downs, ups = zip(*map(_parts, self._layers))
        rank = sum(map(len, downs))
        # A GPU's fast kernels need widths that are multiples of 8.
        self._widths, self._rank = [len(weight) for weight in weights], rank + -rank % 8
        padding = weights[0].new_zeros(self._rank - rank, weights[0].shape[1])
        weight, up = torch.cat([*weights, *downs, padding]), torch.block_diag(*ups)
        tensors = [weight if weight.is_cuda else reordered(weight), nn.functional.pad(up, (0, len(padding))).T]
        tensors += [] if biases[0] is None else [nn.functional.pad(torch.cat(biases), (0, self._rank))]
        self._tensors = [old.copy_(new) for old, new in zip(self._tensors, tensors)] or tensors
        self._is_current = True

    def __call__(self, inputs: Tensor) -> Tensor:
        """All the layers' outputs, side by side."""
        self.prepare()
        if not self._copies:
            outputs = [layer(inputs) for layer in self._layers]
            return torch.cat(outputs, -1) if len(outputs) > 1 else outputs[0]
        weight, up, *bias = self._tensors
        product = (nn.functional.linear if inputs.is_cuda else reordered_linear)(inputs, weight, *bias)
        if not self._rank:
            return product
        base, low = product.tensor_split([-self._rank], -1)
        return (low @ up).add_(base)

    def output(self, index: int, inputs: Tensor) -> Tensor:
        if not self._copies:
            return self._layers[index](inputs)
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
        # As a submodule, it keeps an adapter among the model's parameters, whose addresses recorded graphs watch.
        self.layer, self.product, self._index = layer, product, index

    def forward(self, inputs: Tensor) -> Tensor:
        return self.product.output(self._index, inputs)


def product_of(*layers: nn.Module) -> Product:
    """The one product that gives these layers' outputs."""
    products = {layer.product if isinstance(layer, _Share) else None for layer in layers}
    if (product := products.pop()) is None or products:
        raise LookupError("these layers were not merged")
    return product


def _siblings(name: str, layers: dict[str, Any]) -> list[str]:
    parent, dot, own = name.rpartition(".")
    for names in ([f"{parent}{dot}{each}" for each in group] for group in _MERGED if own in group):
        if set(names) <= layers.keys() and len({(layers[n].in_features, layers[n].bias is None) for n in names}) == 1:
            return names
    return [name]


def merge_linears(model: nn.Module, device: torch.device) -> list[Product]:
    """Swaps in merged layers where the device gains by them. They copy the weights if those fit."""
    if device.type == "cuda":
        # Graphs keep the copies through the update. A model too large for this gains little from fewer calls.
        kinds, room = {nn.Linear, LeanLora}, total_memory(device) // 16
    elif device.type == "cpu" and cpu_has_reordered_linear(next(model.parameters()).dtype):
        kinds, room = {nn.Linear, LeanLora, Conv1D}, working_memory(device) // 2
    else:
        return []
    linears: dict[str, Any] = {
        name: layer for name, layer in model.named_modules() if type(layer) in kinds and not is_patched(layer)
    }
    inner = {id(part) for layer in linears.values() for part in layer.modules() if part is not layer}
    # peft's trainable tokens ask what type of layer they wrap.
    layers = {name: layer for name, layer in linears.items() if id(layer) not in inner and "token_adapter" not in name}
    groups = list(dict.fromkeys(tuple(_siblings(name, layers)) for name in layers))
    # A GPU gains nothing by copying a plain layer alone.
    copied = {names for names in groups if device.type == "cpu" or len(names) > 1 or type(layers[names[0]]) is LeanLora}
    if sum(layers[name].weight.nbytes for names in copied for name in names) > room:
        copied.clear()
    products = []
    for names in groups:
        products.append(Product([layers[name] for name in names], copies=names in copied))
        for index, name in enumerate(names):
            model.set_submodule(name, _Share(layers[name], products[-1], index))
    return products
