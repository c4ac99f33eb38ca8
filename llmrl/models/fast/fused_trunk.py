"""A Llama-shaped trunk for sampling on a CPU, in a third of the calls that transformers' modules make.

There a call costs more than its arithmetic on a few dozen rows. Every other model runs its own modules.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import silu

from llmrl.models.attention.interface import Layout, Scoring
from llmrl.models.attention.tree import TreeLayout
from llmrl.models.fallback import passes_check
from llmrl.models.fast.linear import product_of
from llmrl.models.fast.mlp import LeanMLP
from llmrl.models.fast.swapping import is_llama_shaped
from llmrl.models.internals import is_patched
from llmrl.models.network import Network
from llmrl.models.probe import agree, probe_tokens
from llmrl.models.trunk import hidden_states
from llmrl.types import Tree

Trunk = Callable[[Tensor, Layout], Tensor]


class _Layer:
    """A layer's parts, as plain attributes. Raises `LookupError` unless its linear layers were merged."""

    def __init__(self, layer: Any, scoring: Scoring) -> None:
        attention, mlp = layer.self_attn, layer.mlp
        self.attention_norm, self.mlp_norm = layer.input_layernorm.forward, layer.post_attention_layernorm.forward
        self.head_norms = (attention.q_norm.forward, attention.k_norm.forward) if hasattr(attention, "q_norm") else ()
        self.qkv = product_of(attention.q_proj, attention.k_proj, attention.v_proj)
        self.gate_up = product_of(mlp.gate_proj, mlp.up_proj)
        self.out, self.down = product_of(attention.o_proj), product_of(mlp.down_proj)
        self.scoring = scoring


class _FusedTrunk:
    def __init__(self, network: Network) -> None:
        self._modules, kinds = network.model.base_model, network.traits.attention
        self._layers = [_Layer(layer, kinds[index].scoring) for index, layer in enumerate(self._modules.layers)]
        (self._heads, self._dim, _), self._group, _ = kinds[0]

    def __call__(self, input_ids: Tensor, layout: Layout) -> Tensor:
        heads, group, dim = self._heads, self._group, self._dim
        hidden = self._modules.embed_tokens(input_ids[0])
        count = len(hidden)
        cos, sin = (table.view(count, 1, dim) for table in self._modules.rotary_emb(hidden, layout.positions[None]))
        # Rotary embedding pairs the halves of a head: (a, b) * cos + (b, a) * (-sin, sin).
        sin[..., : dim // 2].neg_()
        rotated = hidden.new_empty(count, heads * (group + 1), dim)
        query, key = rotated.split_with_sizes([heads * group, heads], 1)
        query, key = query.unflatten(1, (heads, group)).transpose(0, 1), key.transpose(0, 1)

        for index, layer in enumerate(self._layers):
            states = layer.qkv(layer.attention_norm(hidden)).view(count, -1, dim)
            turning, value = states.split_with_sizes([heads * (group + 1), heads], 1)
            if layer.head_norms:
                parts = zip(layer.head_norms, turning.tensor_split([-heads], 1))
                turning = torch.cat([norm(part) for norm, part in parts], 1)
            torch.mul(turning, cos, out=rotated).addcmul_(turning.roll(dim // 2, -1), sin)
            mixed = layout.attend(index, query, key, value.transpose(0, 1), layer.scoring)
            hidden += layer.out(mixed.transpose(0, 1).reshape(count, -1))
            gate, up = layer.gate_up(layer.mlp_norm(hidden)).chunk(2, -1)
            hidden += layer.down(silu(gate).mul_(up))
        return self._modules.norm(hidden)


def _is_stock(network: Network) -> bool:
    model, trunk = network.model, network.model.base_model
    if not (is_llama_shaped(model) and is_llama_shaped(trunk)) or network.config.hidden_act != "silu":
        return False
    parts = [part for layer in trunk.layers for part in (layer, layer.self_attn, layer.mlp)]
    known = all(is_llama_shaped(part) or isinstance(part, LeanMLP) for part in parts)
    return known and not any(map(is_patched, (model, trunk, *trunk.layers.modules())))


@torch.inference_mode()
def choose_trunk(network: Network) -> Trunk:
    """The fastest way to a sampler's hidden states, once its linear layers are reordered."""
    own = partial(hidden_states, network.model)
    if not _is_stock(network):
        return own
    try:
        fused = _FusedTrunk(network)
    except LookupError:
        return own

    def agrees() -> bool:
        ids = probe_tokens(network.model, 16)[None]
        layout = TreeLayout(Tree(torch.arange(16), torch.full((16,), 16)), network.device)
        return agree(fused(ids, layout), own(ids, layout), network.dtype)

    return fused if passes_check("fused layers for sampling", agrees) else own
