"""Plain LoRA layers that add their update in place, where peft's make three more tensors of the output's size."""

from typing import Any

from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from llmrl.models.fast.swapping import replace_modules
from llmrl.models.internals import is_patched


class LeanLora(nn.Module):
    """Its weights keep peft's names."""

    def __init__(self, own: Any) -> None:
        super().__init__()
        self.base_layer, self.lora_A, self.lora_B = own.base_layer, own.lora_A, own.lora_B
        self.in_features = own.in_features
        self._scales = {name: own.scaling[name] for name in own.active_adapters if name in own.lora_A}

    @property
    def weight(self) -> Tensor:
        return self.base_layer.weight

    @property
    def bias(self) -> Tensor | None:
        return self.base_layer.bias

    @property
    def adapters(self) -> list[tuple[Any, Any, float]]:
        """The weights A and B, and the scale, of each that is active."""
        return [(self.lora_A[name].weight, self.lora_B[name].weight, scale) for name, scale in self._scales.items()]

    def forward(self, inputs: Tensor) -> Tensor:
        rows = inputs.flatten(0, -2)
        outputs = self.base_layer(rows)
        for down, up, scale in self.adapters:
            outputs.addmm_(rows @ down.T, up.T, alpha=scale)
        return outputs.unflatten(0, inputs.shape[:-1])


def _is_plain_lora(layer: Any) -> bool:
    if (type(layer).__module__, type(layer).__name__) != ("peft.tuners.lora.layer", "Linear"):
        return False
    special = layer.lora_variant or layer.merged or layer.disable_adapters or any(layer.lora_bias.values())
    is_uniform = len({weight.dtype for weight in layer.parameters()}) == 1
    is_stock = type(layer.base_layer) in (nn.Linear, Conv1D) and not any(map(is_patched, layer.modules()))
    return is_stock and is_uniform and not special


def use_lean_loras(model: nn.Module) -> None:
    replace_modules(model, _is_plain_lora, LeanLora)


def drop_idle_loras(model: nn.Module) -> None:
    """For a frozen model. A new adapter's B is zero, so it adds nothing."""

    def is_idle(module: Any) -> bool:
        return isinstance(module, LeanLora) and not any(up.any() for _, up, _ in module.adapters)

    replace_modules(model, is_idle, lambda lora: lora.base_layer)
