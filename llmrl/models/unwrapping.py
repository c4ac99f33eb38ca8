"""Takes off what would keep a loaded model from being copied, or saved under its own names."""

from types import FunctionType
from typing import Any

lazy from accelerate.utils import extract_model_from_parallel

from llmrl.errors import UsageError
from llmrl.models.internals import uncompiled


def unwrapped(model: Any) -> Any:
    """In place, without the wrappers of torch.compile and of `accelerator.prepare`."""
    model = extract_model_from_parallel(model, keep_fp32_wrapper=False, keep_torch_compile=False)
    # From the inside out, since a wrapper is part of the names within it.
    for name, module in reversed([*model.named_modules()]):
        if (bare := uncompiled(module)) is not module:
            model.set_submodule(name, bare)
    for name, module in model.named_modules():
        if "forward" not in vars(module):
            continue
        forward = uncompiled(vars(module).pop("forward"))
        if forward != module.forward:
            module.forward = forward
        # A copy of a function is the same function, so the reference would run the policy's weights.
        if isinstance(forward, FunctionType) and any(True for _ in module.parameters()):
            raise UsageError(
                f"The forward pass of {name or 'the model'} was replaced by a function, which would run this model's "
                "weights in llmrl's copies too. Bind it with types.MethodType and use only its `self`, or use a hook."
            )
    return model
