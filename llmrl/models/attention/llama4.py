"""Llama 4's long-range rules, which its attention module does not tell the attention function.

Some layers attend within chunks. The others sharpen their queries as the position grows, and the module takes a
token's place in the pass for its position.
"""

from typing import Any, NamedTuple

from torch import Tensor, nn

from llmrl.models.attention.interface import Layout, Scoring


class _Adjusted(NamedTuple):
    positions: Tensor
    inner: Layout
    chunk: int | None
    sharpness: Tensor | None  # [tokens]

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        if self.sharpness is not None:
            query = (query * self.sharpness[:, None, None]).to(query.dtype)
        if self.chunk:
            scoring = scoring._replace(window=self.chunk, is_chunked=True)
        return self.inner.attend(layer, query, key, value, scoring)


class _Forward:
    def __init__(self, module: Any) -> None:
        self._module, self._forward, config = module, module.forward, module.config
        is_chunked = config.layer_types[module.layer_idx] == "chunked_attention"
        self._chunk = config.attention_chunk_size if is_chunked else None

    def __call__(self, *arguments: Any, layout: Layout | None = None, **named: Any) -> Any:
        if layout is None:
            return self._forward(*arguments, **named)
        module, sharpness = self._module, None
        if (is_tuned := module.attn_temperature_tuning) and not module.use_rope:
            sharpness = 1 + module.attn_scale * ((layout.positions + 1) // module.floor_scale).float().log1p()
        module.attn_temperature_tuning = False
        try:
            adjusted = _Adjusted(layout.positions, layout, self._chunk, sharpness)
            return self._forward(*arguments, layout=adjusted, **named)
        finally:
            module.attn_temperature_tuning = is_tuned


def follow_llama4_rules(model: nn.Module) -> None:
    for module in model.modules():
        if hasattr(module, "attn_temperature_tuning"):
            module.forward = _Forward(module)
