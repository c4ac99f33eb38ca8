"""Finds out, by trying, whether a model can take the packed path and what it does to its logits."""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from llmrl.errors import UsageError
from llmrl.models.attention.interface import IMPLEMENTATION, TRIAL_IMPLEMENTATION, Scoring, UnsupportedAttention
from llmrl.models.attention.llama4 import follow_llama4_rules
from llmrl.models.attention.tree import TreeLayout
from llmrl.models.internals import attention_implementation
from llmrl.models.recurrent.mixers import Mixer, State, find_mixers
from llmrl.models.recurrent.segments import START, Recurrence, Segment
from llmrl.models.trunk import has_experts, hidden_states, language_model, output_head
from llmrl.types import Tree

_ATTENDING = {"full_attention", "sliding_attention", "chunked_attention", "hybrid"}
_NOT_ATTENDING = {"linear_attention", "conv", "mlp", "moe"}


class CacheShape(NamedTuple):
    heads: int
    key_dim: int
    value_dim: int


class AttentionKind(NamedTuple):
    shape: CacheShape
    group: int  # queries for each key head
    scoring: Scoring  # without sinks, which are weights
    has_sinks: bool = False

    def trial_scoring(self, device: torch.device) -> Scoring:
        sinks = torch.linspace(-1, 3, self.shape.heads * self.group, device=device).view(-1, self.group)
        return self.scoring._replace(sinks=sinks if self.has_sinks else None)


@dataclass(frozen=True)
class Traits:
    dtype: torch.dtype  # of its arithmetic; `model.dtype` is only that of its first weight
    plain_reason: str | None  # why the model cannot be packed; None where it can
    attention: dict[int, AttentionKind]  # by layer, on the packed path
    position_switch: int | None  # a pass with a longer row encodes all positions differently; None if none is to come
    context: int | None  # most tokens in one sequence
    logit_scale: float = 1.0
    logit_cap: float | None = None
    states: dict[int, State] = field(default_factory=dict)  # by recurrent layer, with no rows, on the packed path

    @property
    def state_bytes(self) -> int:
        return sum(each.shape[1:].numel() * each.itemsize for state in self.states.values() for each in state.values())

    @property
    def logit_copies(self) -> int:
        """How many tensors of their size `finish_logits` and the head make."""
        return 1 + (self.logit_scale != 1) + 3 * bool(self.logit_cap)

    def finish_logits(self, logits: Tensor) -> Tensor:
        if self.logit_scale != 1:
            logits = logits * self.logit_scale
        return (logits / self.logit_cap).tanh() * self.logit_cap if self.logit_cap else logits


def context_length(config: Any) -> int | None:
    text = config.get_text_config()
    limit = getattr(text, "max_position_embeddings", None) or getattr(text, "max_seq_len", None)  # MPT's name
    return limit if limit and limit > 0 else None


def agree(actual: Tensor, expected: Tensor, dtype: torch.dtype) -> bool:
    """Whether two results of arithmetic in `dtype` differ by no more than its rounding explains."""
    tolerance = 1e-3 if dtype == torch.float32 else 0.08
    return bool((actual.float() - expected.float()).norm() <= tolerance * expected.float().norm())


def probe_tokens(model: Any, count: int) -> Tensor:
    vocabulary = model.config.get_text_config().vocab_size
    return torch.randint(vocabulary, (count,), generator=torch.Generator().manual_seed(0)).to(model.device)


@torch.no_grad()
def adopt(model: Any, dtype: torch.dtype, max_length: int | None) -> Traits:
    """Examines a private copy of a model, and leaves it set to the packed path if that gives its own results.

    `max_length` is the longest sequence to come, if known.
    """
    # Our passes need no mask, but GPT-2 would warn of one wherever they begin or end with its padding token.
    for part in (module for module in model.modules() if isinstance(module, PreTrainedModel)):
        vars(part)["warn_if_padding_and_no_attention_mask"] = lambda *_: None
    # A vision or audio tower keeps its own attention.
    config, text = model.config.get_text_config(), language_model(model)
    # SDPA silently drops the soft-capping of attention scores.
    own = "eager" if getattr(config, "attn_logit_softcapping", None) else attention_implementation(text)
    text.set_attn_implementation(own)
    scale, cap = _logit_transform(model) if output_head(model) is not None else (1.0, None)

    switch = rope_switch(config)
    context = context_length(config)
    if switch is not None and max_length is not None and max_length <= switch:
        switch, context = None, switch
    try:
        if switch is not None:
            raise UnsupportedAttention(f"its position encoding changes once a sequence passes {switch} tokens")
        reason, (kinds, states) = None, _try_packing(model, config, dtype)
    except UnsupportedAttention as error:
        text.set_attn_implementation(own)
        reason, kinds, states = str(error), {}, {}
    if reason and output_head(model) is not None and _looks_ahead(model, dtype):
        raise UsageError(
            f"{type(model).__name__} is not causal as it is configured: what it predicts at a token depends on later "
            "ones. Check is_decoder, is_causal and use_bidirectional_attention in its config."
        )
    return Traits(dtype, reason, kinds, switch, context, scale, cap, states)


def _looks_ahead(model: Any, dtype: torch.dtype) -> bool:
    """Whether a text's end changes its start. Rounding may do so once, through the choice of experts."""

    def differs(ids: Tensor) -> bool:
        first, second = (hidden_states(model, torch.cat([ids[:2], end])[None])[:2] for end in ids[2:].chunk(2))
        return bool(first.isfinite().all()) and not agree(first, second, dtype)

    return all(map(differs, probe_tokens(model, 42).chunk(3)))


def rope_switch(config: Any) -> int | None:
    """The length past which RoPE rescales all of a call's positions, where that is inside the context."""
    rope = getattr(config, "rope_parameters", None) or {}
    for settings in (rope, *(nested for nested in rope.values() if isinstance(nested, dict))):
        if settings.get("rope_type") == "longrope":
            return settings.get("original_max_position_embeddings") or config.original_max_position_embeddings
    return None


def _logit_transform(model: Any) -> tuple[float, float | None]:
    """Fits cap * tanh(scale * x / cap) to what the model does after its head, by feeding it known values."""
    head, ids = output_head(model), probe_tokens(model, 1)[None]
    known = torch.tensor([2.0**-12, 2.0**40, 2.0**41, -3.0, 7.0, 40.0], dtype=torch.float64)

    def substitute(module: nn.Module, inputs: Any, logits: Tensor) -> Tensor:
        repeats = math.ceil(logits.shape[-1] / len(known))
        return known.float().repeat(repeats)[: logits.shape[-1]].to(logits.device).expand(logits.shape).clone()

    with head.register_forward_hook(substitute):
        logits = model(input_ids=ids, use_cache=False).logits[0, 0].cpu().double()
    scale = float(logits[0] / known[0])
    cap = float(logits[1]) if logits[1] == logits[2] else None
    scale = 1.0 if abs(scale - 1) < 1e-6 else scale
    fed = known[torch.arange(len(logits)) % len(known)] * scale
    if not torch.allclose(logits, (fed / cap).tanh() * cap if cap else fed, rtol=1e-4):
        raise UsageError(f"{type(model).__name__} changes its logits in a way other than scaling and soft-capping.")
    return scale, cap


class _Recorder(TreeLayout):
    def __init__(self, tree: Tree, device: torch.device) -> None:
        super().__init__(tree, device)
        self.windows: list[tuple[int, int | None]] = []
        self.kinds: dict[int, AttentionKind] = {}

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        self.windows.append((layer, scoring.window))
        shape = CacheShape(len(key), key.shape[-1], value.shape[-1])
        self.kinds[layer] = AttentionKind(
            shape, query.shape[2], scoring._replace(sinks=None), scoring.sinks is not None
        )
        return super().attend(layer, query, key, value, scoring)


class _StateRecorder:
    """Runs each mixer along the whole pass, to learn the shapes of its state."""

    def __init__(self) -> None:
        self.states: dict[int, State] = {}

    def mix(self, mixer: Mixer, hidden: Tensor) -> Tensor:
        output, state = mixer.run(hidden[None], {})
        self.states[mixer.layer] = {key: each[:0].cpu().clone() for key, each in state.items()}
        return output[0]


def _declared_windows(config: Any, mixers: list[Any]) -> list[tuple[int, int | None]]:
    """By attention layer. A short probe cannot see long-range behaviour, so that is read from the config."""
    window = getattr(config, "sliding_window", None) or None
    kinds = getattr(config, "layer_types", None)
    if kinds is None:
        return list(enumerate([window] * config.num_hidden_layers))
    if others := set(kinds) - _ATTENDING - (_NOT_ATTENDING if mixers else set()):
        raise UnsupportedAttention(f"it has {' and '.join(sorted(others))} layers")
    attending = [(layer, kind) for layer, kind in enumerate(kinds) if kind in _ATTENDING]
    sizes = {"sliding_attention": window, "chunked_attention": getattr(config, "attention_chunk_size", None)}
    return [(layer, sizes.get(kind)) for layer, kind in attending]


def _try_packing(model: Any, config: Any, dtype: torch.dtype) -> tuple[dict[int, AttentionKind], dict[int, State]]:
    text = language_model(model)
    mixers: list[Any] = find_mixers(text)
    windows = _declared_windows(config, mixers)
    # No hybrid model says that it is compatible, though its attention layers may be. The probe will tell.
    is_reachable = all(hasattr(mixer, "layer_idx") for mixer in mixers) if mixers else text.is_backend_compatible()
    if not (windows and is_reachable):
        raise UnsupportedAttention("it mixes tokens outside transformers' attention interface")
    for mixer in mixers:
        mixer.forward = Mixer(mixer)
    follow_llama4_rules(text)

    # Rounding can send a token to other experts, which other tokens will not repeat. A real difference is in every try.
    tries = 3 if dtype != torch.float32 and has_experts(text) else 1
    # Three shared tokens, then two branches of six. Mixers take the second in two parts, as they would when decoding.
    texts, second = probe_tokens(model, 15 * tries).view(tries, 15), [0, 1, 2, *range(9, 15)]
    tree = Tree(torch.tensor([*range(9), *range(3, 9)]), torch.tensor([15] * 3 + [9] * 6 + [15] * 6))
    segments = [Segment(range(3), START, 1), Segment(range(3, 9), 1, None), Segment([9], 1, 2)]
    segments.append(Segment(range(10, 15), 2, None))
    own, found = attention_implementation(text), _StateRecorder()
    for ids in texts:
        text.set_attn_implementation(own)
        expected = hidden_states(model, ids[None, second])
        text.set_attn_implementation(TRIAL_IMPLEMENTATION)
        recorder, recurrence = _Recorder(tree, model.device), None
        try:
            if mixers:
                hidden_states(model, ids[None], TreeLayout(tree, model.device), found)
                recurrence = Recurrence(segments, found.states, model.device)
            actual = hidden_states(model, ids[None], recorder, recurrence)[second]
        except (TypeError, AttributeError, LookupError, RuntimeError) as error:
            raise UnsupportedAttention(f"a packed forward pass fails ({error})") from error
        if recorder.windows != windows or sum(map(bool, found.states.values())) != len(mixers):
            raise UnsupportedAttention("its layers and their windows are not those that its config declares")
        if agree(actual, expected, dtype):
            text.set_attn_implementation(IMPLEMENTATION)
            return recorder.kinds, found.states
    raise UnsupportedAttention("a packed forward pass differs from its own")
