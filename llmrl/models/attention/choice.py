"""Picks the attention for training passes: the fused kernels where they work, and otherwise tiled products."""

from collections.abc import Callable, Collection

import torch
from torch import Tensor

from llmrl.models.attention.fused import FusedTreeLayout, Tiling
from llmrl.models.attention.interface import Layout
from llmrl.models.attention.tree import TreeLayout
from llmrl.models.fallback import passes_check
from llmrl.models.hardware import has_kernels
from llmrl.models.probe import AttentionKind, agree
from llmrl.types import Tree

LayoutClass = Callable[[Tree, torch.device], Layout]


def choose_layout(kinds: Collection[AttentionKind], dtype: torch.dtype, device: torch.device) -> LayoutClass:
    """Tries each kind of layer on random states, so it needs none of the model's weights."""

    def kernels_agree() -> bool:
        return all(kernel_agrees(kind, dtype, device) for kind in kinds)

    usable = has_kernels(device) and passes_check("the fused kernels for training", kernels_agree)
    return FusedTreeLayout if usable else TreeLayout


def kernel_agrees(kind: AttentionKind, dtype: torch.dtype, device: torch.device) -> bool:
    actual, expected = (outputs_and_gradients(each, kind, dtype, device) for each in (FusedTreeLayout, TreeLayout))
    return all(agree(*pair, dtype) for pair in zip(actual, expected))


@torch.enable_grad()
def outputs_and_gradients(
    layout: LayoutClass, kind: AttentionKind, dtype: torch.dtype, device: torch.device
) -> list[Tensor]:
    """The output, and the gradients of its inputs, for some shared tokens and two branches as long."""
    trunk = Tiling.of(kind.shape, dtype).block + 5
    (heads, key_dim, value_dim), group, scoring = kind.shape, kind.group, kind.trial_scoring(device)
    sinks = [] if scoring.sinks is None else [scoring.sinks.requires_grad_()]
    tokens = 3 * trunk
    positions = torch.cat([torch.arange(2 * trunk), torch.arange(trunk, 2 * trunk)])
    ends = torch.tensor([tokens, 2 * trunk, tokens]).repeat_interleave(trunk)
    # Positions are spread out, so that even a long window cuts through the probe.
    tree = Tree(positions * max((scoring.window or 0) // trunk, 1), ends)
    generator = torch.Generator().manual_seed(0)
    query, key, value, output_grad = (
        torch.randn(heads, tokens, *dims, generator=generator).to(device, dtype).requires_grad_()
        for dims in ((group, key_dim), (key_dim,), (value_dim,), (group, value_dim))
    )
    output = layout(tree, device).attend(0, query, key, value, scoring)
    return [output.detach(), *torch.autograd.grad(output, (query, key, value, *sinks), output_grad)]
