"""A mixer's two costly functions, with fewer passes over memory than transformers' versions for a CPU.

The mixer's own forward pass calls these in place of the functions of the same purpose in its file.
"""

import inspect
from collections.abc import Callable
from functools import cache
from types import FunctionType
from typing import Any

import torch
from torch import Tensor
from transformers.activations import ACT2FN

_CHUNK = 64
_activation = cache(ACT2FN.__getitem__)


def _convolution(
    conv1d: Any, inputs: Tensor, cache: Any, layer_idx: int, activation: str | None = None, state_idx: int = 0, **_: Any
) -> Tensor:
    """inputs: [rows, channels, tokens]. Channels stay last in memory, as the layers before and after have them."""
    taps, tokens = conv1d.weight[:, 0].T.float().contiguous().unbind(), inputs.shape[-1]
    joined = cache.update_conv_state(inputs, layer_idx, conv_kernel_size=len(taps), state_idx=state_idx).mT.float()
    outputs = joined[:, :tokens] * taps[0]
    for shift, tap in enumerate(taps[1:], 1):
        outputs.addcmul_(joined[:, shift : shift + tokens], tap)
    if conv1d.bias is not None:
        outputs += conv1d.bias
    outputs = outputs.to(inputs.dtype)
    return (_activation(activation)(outputs) if activation else outputs).mT


def _unit(states: Tensor) -> Tensor:
    return states * (torch.linalg.vector_norm(states, dim=-1, keepdim=True).square() + 1e-6).rsqrt()


def _one_token(memory: Tensor, query: Tensor, key: Tensor, value: Tensor, g: Tensor, beta: Tensor) -> Tensor:
    """Overwrites the memory."""
    read, recalled = torch.bmm(torch.cat([query, key], 1), memory.mul_(g.exp())).chunk(2, 1)
    written = (value - recalled).mul_(beta)
    memory.addcmul_(key.mT, written)
    return read.addcmul((query * key).sum(-1, keepdim=True), written)


def _one_chunk(
    memory: Tensor, query: Tensor, key: Tensor, value: Tensor, g: Tensor, beta: Tensor
) -> tuple[Tensor, Tensor]:
    """What a token writes depends on what the earlier ones wrote, which makes a triangular system."""
    logs = g.cumsum(1)
    since_start, until_end = logs.exp(), (logs[:, -1:] - logs).exp()
    between = (logs - logs.mT).tril().exp().tril()
    fresh = beta * value.addcmul(since_start, key @ memory, value=-1)
    written = torch.linalg.solve_triangular(key @ key.mT * (between * beta), fresh, upper=False, unitriangular=True)
    read = torch.baddbmm(since_start * (query @ memory), query @ key.mT * between, written)
    return read, torch.baddbmm(since_start[:, -1:] * memory, key.mT, until_end * written)


def _delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    *,
    initial_state: Tensor | None,
    use_qk_l2norm_in_kernel: bool = False,
    **_: Any,
) -> tuple[Tensor, Tensor]:
    """The gated delta rule (Yang, Kautz and Hatamizadeh, 2024), in fp32. Inputs are [rows, tokens, heads, ...].

    A head's memory M decays by exp(g), then gains key (x) beta * (value - key @ M). The output is query @ M.
    """
    (rows, tokens, heads, width), dtype, dim = value.shape, query.dtype, key.shape[-1]
    query, key, value, g, beta = (
        each.transpose(1, 2).to(torch.float32, memory_format=torch.contiguous_format).flatten(0, 1)
        for each in (query, key, value, g[..., None], beta[..., None])
    )
    if use_qk_l2norm_in_kernel:
        query, key = _unit(query), _unit(key)
    if len(key) < len(value):
        query, key = (each.repeat_interleave(len(value) // len(each), 0) for each in (query, key))
    inputs = query, key, value, g, beta
    memory = value.new_zeros(len(value), dim, width) if initial_state is None else initial_state.flatten(0, 1).float()
    if tokens == 1 and not torch.is_grad_enabled():
        read = _one_token(memory, *inputs)
    else:
        reads = []
        for chunk in zip(*(each.split(_CHUNK, 1) for each in inputs)):
            read, memory = _one_chunk(memory, *chunk)
            reads.append(read)
        read = torch.cat(reads, 1)
    read = (read * dim**-0.5).unflatten(0, (rows, heads)).transpose(1, 2)
    return read.to(dtype, memory_format=torch.contiguous_format), memory.unflatten(0, (rows, heads))


_STAND_INS = {
    "causal_conv1d_forward": _convolution,
    "torch_chunk_gated_delta_rule": _delta_rule,
    "torch_recurrent_gated_delta_rule": _delta_rule,
}


@cache
def lean_forward(mixer_class: Any) -> Callable[..., Tensor]:
    """The class's own forward pass. Only this copy of it sees the stand-ins, so the user's model is as it was."""
    own = inspect.unwrap(mixer_class.forward)
    copy = FunctionType(own.__code__, own.__globals__ | _STAND_INS, own.__name__, own.__defaults__, own.__closure__)
    copy.__kwdefaults__ = own.__kwdefaults__
    return copy
