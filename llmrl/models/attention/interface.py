"""The one attention function that transformers calls. It hands the work to the layout of the forward pass."""

from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

IMPLEMENTATION, TRIAL_IMPLEMENTATION = "llmrl", "llmrl_trial"


class UnsupportedAttention(Exception):
    """The model asks for something that a layout cannot give."""


class Scoring(NamedTuple):
    """How one layer turns products of queries and keys into scores."""

    scale: float
    window: int | None
    softcap: float | None
    sinks: Tensor | None = None  # [kv heads, queries a head]: each one's score for attending to nothing
    is_chunked: bool = False  # the window does not slide, but starts again at each multiple of its size

    def cap(self, scores: Tensor) -> Tensor:
        """Soft-caps in place."""
        return scores.div_(self.softcap).tanh_().mul_(self.softcap) if self.softcap else scores

    def softmax(self, scores: Tensor) -> Tensor:
        """In place. scores: [kv heads, tokens, queries a head, keys], or with the middle two flattened."""
        if self.sinks is None:
            return torch.softmax(scores, -1, out=scores)
        heads, group = self.sinks.shape
        kept = (scores.float().logsumexp(-1).view(heads, -1, group) - self.sinks[:, None]).sigmoid()
        return torch.softmax(scores, -1, out=scores).mul_(kept.view(*scores.shape[:-1], 1))

    def window_start(self, positions: Any) -> Any:
        """The first position that each of these can see, which may be negative."""
        if self.window is None:
            return 0
        return positions - (positions % self.window if self.is_chunked else self.window - 1)

    def in_window(self, query_positions: Tensor, key_positions: Tensor) -> Tensor | bool:
        return self.window is None or key_positions >= self.window_start(query_positions)

    @property
    def kernel_constants(self) -> dict[str, float]:
        """The kernels take a chunk as a negative window."""
        return {"WINDOW": (self.window or 0) * (-1 if self.is_chunked else 1), "SOFTCAP": self.softcap or 0.0}


class Layout(Protocol):
    """Which tokens of a forward pass attend to which."""

    positions: Tensor  # [tokens]

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        """query: [kv heads, tokens, queries a head, dim], as is the result. key, value: [kv heads, tokens, dim]."""


def additive_mask(visible: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.zeros_like(visible, dtype=dtype).masked_fill_(~visible, -torch.inf)


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    layout: Layout,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    position_ids: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    if attention_mask is not None or any(isinstance(other, Tensor) for other in others.values()):
        raise UnsupportedAttention("its attention takes a bias or a mask of its own")
    _, heads, tokens, dim = query.shape
    grouped = query.view(key.shape[1], -1, tokens, dim).transpose(1, 2)
    sinks = None if s_aux is None else s_aux.float().view(key.shape[1], -1)
    scoring = Scoring(dim**-0.5 if scaling is None else scaling, sliding_window, softcap, sinks)
    layer: Any = module.layer_idx
    output = layout.attend(layer, grouped, key.squeeze(0), value.squeeze(0), scoring)
    # Some models take a view of it.
    return output.transpose(0, 1).reshape(1, tokens, heads, -1).contiguous(), None


def _window_as_mask(
    q_length: int, kv_length: int, device: Any, local_size: int | None = None, **others: Any
) -> Tensor | None:
    """Stands in for a mask, with its window in every entry. It has a mask's shape, since some models slice theirs."""
    if local_size is None:
        return None
    return torch.full((1, 1, q_length, kv_length), local_size, dtype=torch.int32, device=device)


def _trial_attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **named: Any
) -> tuple[Tensor, None]:
    """The model's own pass obeys its mask, whatever window a layer names. A short text cannot tell them apart."""
    window = None
    if attention_mask is not None and attention_mask.dtype == torch.int32:
        window, attention_mask = int(attention_mask.max()), None
    # Llama 4's chunks reach the layout in another way.
    if window != named.get("sliding_window") and not hasattr(module, "attn_temperature_tuning"):
        raise UnsupportedAttention("a layer's mask has another window than the layer asks for")
    return _attention(module, query, key, value, attention_mask, **named)


AttentionInterface.register(IMPLEMENTATION, _attention)
AttentionInterface.register(TRIAL_IMPLEMENTATION, _trial_attention)
AttentionMaskInterface.register(TRIAL_IMPLEMENTATION, _window_as_mask)
