"""Finds out, by trying, whether a packed pass over a picture's features gives the model's own results."""

import hashlib
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
lazy from PIL import Image

from llmrl.errors import UsageError
from llmrl.models.attention.interface import IMPLEMENTATION, UnsupportedAttention
from llmrl.models.attention.tree import TreeLayout
from llmrl.models.probe import Traits, agree
from llmrl.models.recurrent.segments import Recurrence, segments_of
from llmrl.models.trunk import language_model
from llmrl.models.vision.overlay import Overlay, Stretch
from llmrl.models.vision.processor import Processor
from llmrl.models.vision.tower import encode, model_inputs, position_offsets
from llmrl.types import Tree

# Of two shapes, and narrow, since a processor may cut a picture into squares that each cost a pass of the tower.
_SIZES = (256, 64), (64, 192)


class _Observed:
    """One pass through the language model."""

    def __init__(self) -> None:
        self.hidden, self.offsets = torch.empty(0), np.zeros(0)
        self.visible: dict[int, Tensor] = {}  # [queries, keys] by layer, where the model makes masks

    def watching(self, text_model: nn.Module) -> ExitStack:
        hooks = ExitStack()
        hooks.enter_context(text_model.register_forward_hook(self._note_result, with_kwargs=True))
        for module in text_model.modules():
            if hasattr(module, "layer_idx"):
                hooks.enter_context(module.register_forward_pre_hook(self._note_mask, with_kwargs=True))
        return hooks

    def _note_result(self, module: nn.Module, positional: Any, named: dict[str, Any], output: Any) -> None:
        self.hidden = output.last_hidden_state[0]
        self.offsets = position_offsets(named.get("position_ids"), len(self.hidden))

    def _note_mask(self, module: Any, positional: Any, named: dict[str, Any]) -> None:
        if isinstance(mask := named.get("attention_mask"), Tensor) and mask.ndim == 4:
            self.visible[module.layer_idx] = (mask[0, 0] == 0).cpu()


def _own_pass(model: Any, inputs: Mapping[str, Any]) -> _Observed:
    observed, text = _Observed(), language_model(model)
    text.set_attn_implementation("eager")
    try:
        with observed.watching(text.base_model):
            model.base_model(**inputs, use_cache=False)
    finally:
        text.set_attn_implementation(IMPLEMENTATION)
    return observed


def _two_way_layers(visible: Mapping[int, Tensor], blocks: list[range], traits: Traits) -> frozenset[int]:
    """Masks are compared exactly, since in bf16 a wrong one could pass for rounding."""
    layers = frozenset(layer for layer, mask in visible.items() if layer in traits.attention and mask.triu(1).any())
    for layer in layers:
        places = torch.arange(len(visible[layer]))
        expected = places <= places[:, None]
        for block in blocks:
            expected[block.start : block.stop, block.start : block.stop] = True
        if not visible[layer].equal(expected & traits.attention[layer].scoring.in_window(places[:, None], places)):
            raise UsageError("its tokens attend to later ones, other than within a picture")
    return layers


def _examine(model: Any, traits: Traits, processor: Processor) -> tuple[str, frozenset[int]]:
    noise = np.random.default_rng(0)
    images = [Image.fromarray(noise.integers(256, size=(height, width, 3), dtype=np.uint8)) for width, height in _SIZES]
    text = f"See {processor.marker} and {processor.marker} Why?"
    inputs = model_inputs(model, processor, text, images)
    ids = processor.opened.tokenizer(processor.expanded(text, _SIZES), add_special_tokens=False)["input_ids"]
    if ids != inputs["input_ids"][0].tolist():
        raise UsageError("its processor writes a picture's tokens differently beside another picture")
    own, places = _own_pass(model, inputs), processor.places(ids, _SIZES)

    features = [encode(model, processor, image) for image in images]
    stretch = Stretch(list(zip(places, features)), 0, np.arange(len(ids)))
    layers = _two_way_layers(own.visible, Overlay([stretch], len(ids)).blocks, traits)
    features = [replace(each, two_way_layers=layers) for each in features]
    overlay = Overlay([stretch._replace(pictures=list(zip(places, features)))], len(ids))
    tree, packed = Tree(torch.arange(len(ids)), torch.full((len(ids),), len(ids))), _Observed()
    recurrence = Recurrence(segments_of(tree), traits.states, model.device) if traits.states else None
    with packed.watching(language_model(model).base_model):
        overlay.hidden_states(model, inputs["input_ids"], TreeLayout(tree, model.device, overlay.two_way), recurrence)
    if (packed.offsets != own.offsets).any():
        raise UsageError("its positions after a picture are not those of a packed pass")
    if not agree(packed.hidden, own.hidden, traits.dtype):
        raise UsageError("a packed forward pass differs from its own")
    return hashlib.blake2b(features[0].embeddings.float().numpy().tobytes(), digest_size=16).hexdigest(), layers


@torch.no_grad()
def examine(model: Any, traits: Traits, processor: Processor) -> tuple[str, frozenset[int]]:
    """A name for the tower, made from what it computes, and the layers in which a picture's tokens see each other."""
    try:
        return _examine(model, traits, processor)
    except torch.OutOfMemoryError:
        raise
    except (
        UnsupportedAttention,
        TypeError,
        ValueError,
        AttributeError,
        LookupError,
        RuntimeError,
        UsageError,
    ) as error:
        cause = error if isinstance(error, UsageError) else f"a trial fails with {error!r}"
        raise UsageError(f"llmrl cannot show pictures to {processor.model_name}: {cause}.") from error
