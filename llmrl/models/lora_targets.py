"""Chooses the layers that `use_peft` adapts by default: the plain linear layers that text passes through."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from llmrl.models.network import rebuild
from llmrl.models.probe import probe_tokens
from llmrl.models.trunk import has_experts, hidden_states, output_head

# Routed experts, and what chooses among experts or keys.
_CHOOSING = {"experts", "router", "indexer"}
_GATES_OF_EXPERTS = {"gate", "shared_expert_gate"}
# vLLM multiplies by these weights inside its attention kernels, and would pass an adapter on them by.
_INSIDE_ATTENTION = {"kv_b_proj", "compressor"}


def default_targets(model: Any) -> str | list[str]:
    """Names of modules, or peft's "all-linear" where that means the same."""
    head = output_head(model)
    linear = [
        name for name, layer in model.named_modules() if isinstance(layer, nn.Linear | Conv1D) and layer is not head
    ]
    plain = _plain_on_text(model, linear)
    targets = [name for name in linear if name in plain and _is_adaptable(model, name)]
    is_same = targets == linear and head is model.get_output_embeddings() and not has_experts(model)
    return "all-linear" if is_same else targets


@torch.no_grad()
def _plain_on_text(model: Any, names: list[str]) -> set[str]:
    """Those that a pass over text calls as one matrix product. It calls no vision or audio tower."""
    private, plain = rebuild(model, lambda name, weight: weight), set()

    def note(name: str, layer: nn.Module, inputs: Any, output: Any) -> None:
        width = layer.nf if isinstance(layer, Conv1D) else layer.out_features
        if isinstance(output, Tensor) and output.shape[-1] == width:
            plain.add(name)

    for name in names:
        private.get_submodule(name).register_forward_hook(partial(note, name))
    hidden_states(private, probe_tokens(private, 4)[None])
    return plain


def _is_adaptable(model: nn.Module, name: str) -> bool:
    parent = model
    for part in name.split("."):
        if part in _CHOOSING | _INSIDE_ATTENTION or (part in _GATES_OF_EXPERTS and hasattr(parent, "experts")):
            return False
        # Of a Mamba mixer's projections, the fused kernels on a GPU call only the first.
        if hasattr(parent, "A_log") and hasattr(parent, "D") and part != "in_proj":
            return False
        parent = parent.get_submodule(part)
    return True
