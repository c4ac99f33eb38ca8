"""A Llama-shaped trunk for sampling, in a third of the calls that transformers' modules make.

In a decode step, a call costs more than its arithmetic. Every other model runs its own modules.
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
from llmrl.models.fast.compiled import compiled_on_gpu
from llmrl.models.fast.linear import product_of
from llmrl.models.fast.mlp import LeanMLP, gated
from llmrl.models.fast.norms import LeanRMSNorm
from llmrl.models.fast.swapping import is_llama_shaped
from llmrl.models.internals import is_patched
from llmrl.models.network import Network
from llmrl.models.probe import agree, probe_tokens
from llmrl.models.trunk import hidden_states
from llmrl.types import Tree

Trunk = Callable[..., Tensor]  # takes what `hidden_states` does, but for the model


type _Norm = tuple[Tensor, float]  # a weight and an epsilon


def _norm_of(module: Any) -> _Norm:
    if not isinstance(module, LeanRMSNorm):
        raise LookupError("this is not a plain RMS norm")
    return module.weight, module.epsilon


def _normed(states: Tensor, norm: _Norm) -> Tensor:
    return torch.rms_norm(states, states.shape[-1:], *norm)


@compiled_on_gpu(batched=2)
def _add_and_norm(hidden: Tensor, change: Tensor, norm: _Norm) -> tuple[Tensor, Tensor]:
    hidden = hidden + change
    return hidden, _normed(hidden, norm)


@compiled_on_gpu(batched=3)
def _rotated(states: Tensor, cos: Tensor, sin: Tensor, key_heads: int, norms: tuple[_Norm, ...]) -> Tensor:
    """states: [tokens, query heads and then key heads, dim]."""
    if norms:
        states = torch.cat([_normed(*pair) for pair in zip(states.tensor_split([-key_heads], 1), norms)], 1)
    return (states * cos).addcmul_(states.roll(states.shape[-1] // 2, -1), sin)


class _Layer:
    """A layer's parts, as plain attributes. Raises `LookupError` unless its linear layers were merged."""

    def __init__(self, layer: Any, next_norm: Any, scoring: Scoring) -> None:
        attention, mlp = layer.self_attn, layer.mlp
        self.mlp_norm, self.next_norm = _norm_of(layer.post_attention_layernorm), _norm_of(next_norm)
        head_norms = (attention.q_norm, attention.k_norm) if hasattr(attention, "q_norm") else ()
        self.head_norms = tuple(map(_norm_of, head_norms))
        self.qkv = product_of(attention.q_proj, attention.k_proj, attention.v_proj)
        self.gate_up = product_of(mlp.gate_proj, mlp.up_proj)
        self.out, self.down = product_of(attention.o_proj), product_of(mlp.down_proj)
        self.scoring = scoring


class _FusedTrunk:
    def __init__(self, network: Network) -> None:
        self._modules, kinds = network.model.base_model, network.traits.attention
        layers = self._modules.layers
        self._first_norm, *norms = *(layer.input_layernorm for layer in layers), self._modules.norm
        self._layers = [_Layer(*parts, kinds[index].scoring) for index, parts in enumerate(zip(layers, norms))]
        (self._heads, self._dim, _), self._group, *_ = kinds[0]

    def __call__(self, input_ids: Tensor, layout: Layout) -> Tensor:
        heads, group, dim = self._heads, self._group, self._dim
        hidden = self._modules.embed_tokens(input_ids[0])
        count, normed = len(hidden), self._first_norm(hidden)
        cos, sin = (table.view(count, 1, dim) for table in self._modules.rotary_emb(hidden, layout.positions[None]))
        # Rotary embedding pairs the halves of a head: (a, b) * cos + (b, a) * (-sin, sin).
        sin[..., : dim // 2].neg_()

        for index, layer in enumerate(self._layers):
            turning, value = layer.qkv(normed).view(count, -1, dim).split_with_sizes([heads * (group + 1), heads], 1)
            query, key = _rotated(turning, cos, sin, heads, layer.head_norms).split_with_sizes(
                [heads * group, heads], 1
            )
            query = query.view(count, heads, group, dim).transpose(0, 1)
            mixed = layout.attend(index, query, key.transpose(0, 1), value.transpose(0, 1), layer.scoring)
            hidden, normed = _add_and_norm(hidden, layer.out(mixed.transpose(0, 1).reshape(count, -1)), layer.mlp_norm)
            gate, up = layer.gate_up(normed).chunk(2, -1)
            hidden, normed = _add_and_norm(hidden, layer.down(gated(gate, up, silu)), layer.next_norm)
        return normed


def _is_stock(network: Network) -> bool:
    model, trunk = network.model, network.model.base_model
    if not (is_llama_shaped(model) and is_llama_shaped(trunk)) or network.config.hidden_act != "silu":
        return False
    parts = [part for layer in trunk.layers for part in (layer, layer.self_attn, layer.mlp)]
    known = all(is_llama_shaped(part) or isinstance(part, LeanMLP) for part in parts)
    return known and not any(map(is_patched, (model, trunk, trunk.norm, *trunk.layers.modules())))


@torch.inference_mode()
def choose_trunk(network: Network) -> Trunk:
    """The fastest way to a sampler's hidden states, once its linear layers are merged."""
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
