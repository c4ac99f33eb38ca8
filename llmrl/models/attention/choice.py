"""Picks the attention for training passes: flex attention where it works, and otherwise tiled products."""

from collections.abc import Callable, Collection

import torch
from torch import Tensor

from llmrl.models.attention.flex import FlexLayout
from llmrl.models.attention.interface import Layout
from llmrl.models.attention.tree import TreeLayout
from llmrl.models.fallback import passes_check
from llmrl.models.probe import AttentionKind, agree
from llmrl.types import Tree

LayoutClass = Callable[[Tree, torch.device], Layout]

# Elsewhere, flex attention has no backward pass.
_FLEX_DEVICES = ("cuda",)


def choose_layout(kinds: Collection[AttentionKind], dtype: torch.dtype, device: torch.device) -> LayoutClass:
    """Tries each kind of layer on random states, so it needs none of the model's weights."""

    def flex_agrees() -> bool:
        return all(
            agree(actual, expected, dtype)
            for kind in kinds
            for trunk in (300, 20)
            for actual, expected in zip(
                *(_probe(each, kind, trunk, dtype, device) for each in (FlexLayout, TreeLayout))
            )
        )

    usable = device.type in _FLEX_DEVICES and passes_check("flex attention", flex_agrees)
    return FlexLayout if usable else TreeLayout


@torch.enable_grad()
def _probe(
    layout: LayoutClass, kind: AttentionKind, trunk: int, dtype: torch.dtype, device: torch.device
) -> list[Tensor]:
    """The output, and the gradients of query, key and value, for `trunk` shared tokens and two branches as long."""
    (heads, key_dim, value_dim), group, scoring = kind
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
    return [output.detach(), *torch.autograd.grad(output, (query, key, value), output_grad)]
