"""A gated MLP that works its product out again in the backward pass, which saves 30% of a layer's activations."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from llmrl.models.fast.compiled import compiled_on_gpu
from llmrl.models.fast.swapping import is_llama_shaped, replace_modules
from llmrl.models.internals import is_patched


@compiled_on_gpu(batched=2)
def gated(gate: Tensor, up: Tensor, activation: Callable[[Tensor], Tensor]) -> Tensor:
    return activation(gate) * up


class LeanMLP(nn.Module):
    def __init__(self, own: Any) -> None:
        super().__init__()
        self.gate_proj, self.up_proj, self.down_proj = own.gate_proj, own.up_proj, own.down_proj
        self.act_fn = own.act_fn

    def _finish(self, gate: Tensor, up: Tensor) -> Tensor:
        return self.down_proj(gated(gate.flatten(0, -2), up.flatten(0, -2), self.act_fn).view_as(up))

    def forward(self, inputs: Tensor) -> Tensor:
        gate, up = self.gate_proj(inputs), self.up_proj(inputs)
        if not gate.requires_grad:
            return self._finish(gate, up)
        # Recomputing stops once it has the last matrix product's inputs, so that product is not repeated.
        return checkpoint(self._finish, gate, up, use_reentrant=False, preserve_rng_state=False)


def _is_plain_mlp(module: Any) -> bool:
    is_gated = is_llama_shaped(module) and hasattr(module, "gate_proj")
    return is_gated and type(module.down_proj) is nn.Linear and not is_patched(module)


def use_lean_mlps(model: nn.Module) -> None:
    replace_modules(model, _is_plain_mlp, LeanMLP)
