"""RMS normalisation in fewer passes, which keeps a third as much for the backward pass as transformers' does."""

import inspect
from typing import Any

import torch
from torch import Tensor, nn

from llmrl.models.fast.swapping import replace_modules
from llmrl.models.internals import is_patched


class _RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        exact = inputs.to(torch.float32, copy=True)
        squares = torch.linalg.vector_norm(exact, dim=-1, keepdim=True).square_()
        scale = squares.div_(inputs.shape[-1]).add_(epsilon).rsqrt_()
        unit = exact.mul_(scale).to(inputs.dtype)
        ctx.save_for_backward(unit, weight, scale)
        return unit * weight

    @staticmethod
    def backward(ctx: Any, output_grad: Tensor) -> tuple[Tensor, Tensor | None, None]:
        unit, weight, scale = ctx.saved_tensors
        unit_grad = output_grad * weight
        along = (unit_grad * unit).mean(-1, keepdim=True)
        weight_grad = (output_grad * unit).flatten(0, -2).sum(0) if ctx.needs_input_grad[1] else None
        return unit_grad.addcmul_(unit, along, value=-1).mul_(scale.to(unit.dtype)), weight_grad, None


class LeanRMSNorm(nn.Module):
    def __init__(self, weight: nn.Parameter, epsilon: float) -> None:
        super().__init__()
        self.weight, self.epsilon = weight, epsilon

    def forward(self, inputs: Tensor) -> Tensor:
        # torch's own is one kernel on a GPU, and the fewest calls from Python while decoding.
        if torch.is_inference_mode_enabled() or not inputs.is_cpu:
            return torch.rms_norm(inputs, self.weight.shape, self.weight, self.epsilon)
        return _RMSNorm.apply(inputs, self.weight, self.epsilon)


@torch.no_grad()
def _is_plain_rms_norm(module: Any) -> bool:
    """Judged by what it computes with weights of our choosing, since variants share the name."""
    if not hasattr(module, "variance_epsilon") or [name for name, _ in module.named_parameters()] != ["weight"]:
        return False
    if module.weight.dim() != 1 or len(inspect.signature(module.forward).parameters) != 1:
        return False
    weight, inputs = torch.rand(2, len(module.weight), generator=torch.Generator().manual_seed(0))
    try:
        actual = torch.func.functional_call(module, {"weight": weight}, inputs[None, None])
    except ValueError, RuntimeError:  # A fused one, such as Liger's, takes no tensors from the host.
        return False
    return torch.allclose(actual, torch.rms_norm(inputs, weight.shape, weight, module.variance_epsilon))


def use_lean_norms(model: Any) -> None:
    def is_replaceable(module: Any) -> bool:
        is_candidate = type(module).__name__.endswith("RMSNorm") and not is_patched(module)
        return is_candidate and _is_plain_rms_norm(module) and module.weight.dtype == model.dtype

    replace_modules(model, is_replaceable, lambda norm: LeanRMSNorm(norm.weight, norm.variance_epsilon))
