"""transformers gives a model that it loads onto a GPU kernels from the hub, and chooses again with each new mode."""

from typing import Any

import torch
lazy from kernels import Mode, get_kernelized_layers

from llmrl.models.internals import keep_kernels_in_any_mode
from llmrl.models.recurrent.mixers import Mixer


def _has_hub_kernels(model: Any) -> bool:
    found = get_kernelized_layers(model)
    return bool(found.layers or found.funcs)


def choose_hub_kernels(model: Any, *, for_training: bool) -> None:
    """For a private copy. It trains in eval mode, whose kernels may give no gradient, and say nothing."""
    if not _has_hub_kernels(model):
        return
    # A new choice also resets the forward pass of each layer that could have a kernel.
    mixers = {module: module.forward for module in model.modules() if isinstance(module.forward, Mixer)}
    model.set_use_kernels(True, mode=Mode.TRAINING if for_training else Mode.INFERENCE)
    keep_kernels_in_any_mode(model)
    for module, mixer in mixers.items():
        module.forward = mixer


def moved_to(model: Any, device: torch.device) -> Any:
    """In place. A kernel runs on one type of device."""
    if model.device.type != device.type and _has_hub_kernels(model):
        model.reset_kernels()
    return model.to(device)
