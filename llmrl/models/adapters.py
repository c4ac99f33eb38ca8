"""Writes and opens adapters, so that what is opened on the untouched base is the model that was trained."""

import json
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load, load_file, save_file
from torch import Tensor
lazy from peft import PeftConfig, PeftModel, get_peft_model, set_peft_model_state_dict
lazy from peft.tuners.tuners_utils import BaseTunerLayer

from llmrl.errors import UsageError
from llmrl.models.names import plain_name
from llmrl.models.origin import Place, origin_of
from llmrl.models.residual_lora import (
    as_plain_weights,
    as_trained_weights,
    initialisation,
    is_repeatable,
    is_residual,
    note_start,
    plain_settings,
    start_of,
)
from llmrl.models.trunk import has_experts, output_head

ADAPTER_FILE, _CONFIG_FILE = "adapter_model.safetensors", "adapter_config.json"


def save_adapter(model: Any, folder: Path) -> None:
    resized = _resized_embeddings(model)
    model.save_pretrained(
        folder, selected_adapters=[model.active_adapter], save_embedding_layers=False if resized else "auto"
    )
    # peft puts an adapter with any other name in a subfolder, where nothing looks for it.
    if model.active_adapter != "default":
        for file in (folder / model.active_adapter).iterdir():
            file.replace(folder / file.name)
        (folder / model.active_adapter).rmdir()
    if resized or start_of(model):
        weights = as_plain_weights(model, load((folder / ADAPTER_FILE).read_bytes()))
        save_file(resized | weights, folder / ADAPTER_FILE, {"format": "pt"})
    amend_config(model, folder)


def may_be_saved(model: Any) -> dict[str, Tensor]:
    """The weights that `save_adapter` can need: the adapter's own, and the embeddings and the head."""
    size = model.config.get_text_config().vocab_size
    return {
        name: weight
        for name, weight in model.named_parameters()
        if weight.requires_grad or model.active_adapter in name.split(".") or weight.shape[:1] == (size,)
    }


def _resized_embeddings(model: Any) -> dict[str, Tensor]:
    """The base has none of their new rows. peft misses a multimodal model's, and any beside an adapted head."""
    size = model.config.get_text_config().vocab_size
    if origin_of(model.get_base_model()).vocabulary in (None, size):
        return {}
    frozen = ((name, weight) for name, weight in model.named_parameters() if not weight.requires_grad)
    return {name: weight.detach().cpu() for name, weight in frozen if weight.shape[:1] == (size,)}


def amend_config(model: Any, folder: Path) -> None:
    """Corrects the config that peft has written for this model's adapter."""
    changes, base, config = plain_settings(model), model.get_base_model(), model.active_peft_config
    if config.peft_type == "LORA" and not config.target_parameters and has_experts(base):
        # peft shortens the names to the likes of "down_proj", which on loading it takes to mean the experts too.
        layers = {name: layer for name, layer in base.named_modules() if isinstance(layer, BaseTunerLayer)}
        changes["target_modules"] = [
            name for name, each in layers.items() if model.active_adapter in getattr(each, "r", ())
        ]
    if revision := origin_of(base).revision:
        changes["revision"] = revision
    if changes:
        file = folder / _CONFIG_FILE
        file.write_text(json.dumps(json.loads(file.read_bytes()) | changes, indent=2, sort_keys=True))


def load_adapter_weights(model: Any, folder: Path) -> None:
    """In place. Raises KeyError for a trained weight that the file lacks, or a stored one that the model does."""
    weights = as_trained_weights(model, load_file(folder / ADAPTER_FILE))
    report = set_peft_model_state_dict(model, weights, model.active_adapter)
    trained = {name for name, weight in model.named_parameters() if weight.requires_grad}
    if unmatched := trained.intersection(report.missing_keys) or report.unexpected_keys:
        raise KeyError(min(unmatched))


def open_adapter(base: Any, place: Place, weights: Mapping[str, Tensor]) -> Any:
    """`base` with the trainable adapter at `place`, whose tensors are `weights`."""
    config = PeftConfig.from_pretrained(place.name, **place.hub_kwargs)
    if not is_repeatable(config):
        raise UsageError(
            f"The adapter {place.name} was trained on a base that init_lora_weights={initialisation(config)!r} had "
            "changed, in a way that cannot be repeated. Resume its run and save it again, or convert it to plain "
            "LoRA with peft's path_initial_model_for_weight_conversion."
        )
    _fit_vocabulary(base, weights)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Found missing adapter keys")
        try:
            if not is_residual(config):
                return PeftModel.from_pretrained(base, place.name, is_trainable=True, **place.hub_kwargs)
            config.inference_mode = False
            model = get_peft_model(base, config)
            note_start(model)
            if missing := model.load_adapter(place.name, "default", is_trainable=True, **place.hub_kwargs).missing_keys:
                raise UserWarning(f"it lacks {missing[0]}")
            return model
        except torch.OutOfMemoryError:
            raise
        except (UserWarning, RuntimeError) as error:
            raise UsageError(f"The adapter {place.name} does not fit {base.name_or_path}: {error!s:.300}") from error


def merge_adapter(model: Any) -> Any:
    """The transformers model with the adapter added to its weights, in place."""
    base = model.get_base_model()
    layers = base.get_input_embeddings(), output_head(base)
    embeddings, head = (layer.get_base_layer() if isinstance(layer, BaseTunerLayer) else layer for layer in layers)
    # An adapter on one of two tied layers would be merged into both.
    if head is not None and head.weight is embeddings.weight and (embeddings, head) != layers:
        head.weight = torch.nn.Parameter(head.weight.detach().clone(), requires_grad=False)
        base.config.tie_word_embeddings = base.config.get_text_config().tie_word_embeddings = False
    return model.merge_and_unload()


def _fit_vocabulary(base: Any, weights: Mapping[str, Tensor]) -> None:
    """An adapter that was trained after tokens were added holds the embeddings, at their new size."""
    own = base.get_input_embeddings().weight
    name = next(name for name, weight in base.named_parameters(remove_duplicate=False) if weight is own)
    sizes = [len(weight) for stored, weight in weights.items() if plain_name(stored) == name]
    if sizes and sizes[0] != len(own):
        base.resize_token_embeddings(sizes[0], mean_resizing=False)
