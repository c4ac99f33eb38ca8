"""Recognises the modules whose arithmetic llmrl knows well enough to rearrange, and swaps them."""

from collections.abc import Callable
from typing import Any

from torch import nn

# By name, since a short probe would miss what a relative does only at long range or to large values.
_LLAMA_SHAPED = {f"transformers.models.{name}.modeling_{name}" for name in ("llama", "mistral", "qwen2", "qwen3")}


def is_llama_shaped(module: nn.Module) -> bool:
    return type(module).__module__ in _LLAMA_SHAPED


def replace_modules(model: nn.Module, wanted: Callable[[Any], bool], stand_in: Callable[[Any], nn.Module]) -> None:
    for name, module in list(model.named_modules()):
        if wanted(module):
            model.set_submodule(name, stand_in(module))
