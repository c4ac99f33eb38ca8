"""Gets a picture's features from the model's own forward pass, which is stopped as it enters the language model."""

from collections.abc import Mapping
from contextlib import suppress
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
lazy from PIL import Image

from llmrl.errors import UsageError
from llmrl.models.trunk import language_model, output_head
from llmrl.models.vision.processor import Processor
from llmrl.pictures import Features


class _Reached(Exception):
    pass


def model_inputs(model: Any, processor: Processor, text: str, images: list[Image.Image]) -> Mapping[str, Any]:
    dtype = language_model(model).get_input_embeddings().weight.dtype
    return processor(text, images, return_tensors="pt").to(model.device, dtype)


def language_inputs(model: Any, inputs: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments that the language model gets."""
    arguments: dict[str, Any] = {}

    def stop(module: nn.Module, positional: Any, named: dict[str, Any]) -> None:
        arguments.update(named)
        raise _Reached

    with language_model(model).register_forward_pre_hook(stop, with_kwargs=True), suppress(_Reached):
        model(**inputs, use_cache=False)
    return arguments


def position_offsets(position_ids: Tensor | None, tokens: int) -> np.ndarray:
    """[axes, tokens], each token's rotary position minus its index."""
    if position_ids is None:
        return np.zeros((1, tokens), np.int64)
    return position_ids.reshape(-1, tokens).cpu().numpy() - np.arange(tokens)


@torch.no_grad()
def encode(model: Any, processor: Processor, image: Image.Image) -> Features:
    inputs = model_inputs(model, processor, f"{processor.marker}.", [image])
    ids, arguments = inputs["input_ids"][0], language_inputs(model, inputs)
    places = (ids == processor.placeholder_id).nonzero()[:, 0].tolist()
    if arguments.get("inputs_embeds") is None or not places:
        raise UsageError("it does not put a picture's features in place of tokens")
    embedded = arguments["inputs_embeds"][0, places]
    embeddings = torch.stack([embedded, *(arguments.get("deepstack_visual_embeds") or ())]).to("cpu", embedded.dtype)
    offsets = position_offsets(arguments.get("position_ids"), len(ids))
    own = offsets[:, places[0] : places[-1] + 1] if offsets.any() else None
    return Features("", embeddings, own, int(offsets[-1, -1]))


def tower_weights(model: Any) -> list[tuple[str, nn.Parameter]]:
    """All but the language model's and the head's, so the projector's too."""
    textual = {id(weight) for weight in chain(language_model(model).parameters(), output_head(model).parameters())}
    return [(name, weight) for name, weight in model.named_parameters() if id(weight) not in textual]
