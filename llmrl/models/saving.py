"""Writes a model as transformers or peft would, and reads its trained weights back."""

from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import safe_open

from llmrl.models.adapters import load_adapter_weights, save_adapter
from llmrl.models.internals import untied_weights, with_original_names
from llmrl.models.origin import origin_of


def save_pretrained(model: Any, folder: Path, *, original_names: bool = True, with_weights: bool = True) -> None:
    """Writes a model or, if it has one, just its adapter. Without `original_names`, tensors keep today's names."""
    if hasattr(model, "get_base_model"):
        save_adapter(model, folder)
        origin_of(model.get_base_model()).write_files(folder)
        return
    weights: dict[str, torch.Tensor] | None = None if with_weights else {}
    if with_weights and (unread := origin_of(model).unread_tensors()):
        # They have their original names already, which transformers would convert a second time.
        own = with_original_names(model, untied_weights(model)) if original_names else untied_weights(model)
        weights, original_names = unread | {name: weight.contiguous() for name, weight in own.items()}, False
    settings = model.generation_config
    # transformers loads generation settings, such as top_k without do_sample, that it then refuses to save.
    model.generation_config = type(settings)()
    # Its bar would break into the progress display at every checkpoint.
    hook = transformers.logging.set_tqdm_hook(lambda _, args, kwargs: transformers.logging.EmptyTqdm(*args))
    try:
        model.save_pretrained(folder, state_dict=weights, save_original_format=original_names)
    finally:
        transformers.logging.set_tqdm_hook(hook)
        model.generation_config = settings
    settings.to_json_file(folder / "generation_config.json")
    origin_of(model).write_files(folder)


@torch.no_grad()
def load_weights(model: Any, folder: Path) -> None:
    """The inverse of `save_pretrained` without `original_names`, in place. Raises KeyError for a missing weight."""
    if hasattr(model, "peft_config"):
        load_adapter_weights(model, folder)
        return
    weights = dict(model.named_parameters(remove_duplicate=False))
    missing = {id(weight): name for name, weight in weights.items()}
    for shard in folder.glob("model*.safetensors"):
        with safe_open(shard, "pt") as file:
            for name in weights.keys() & file.keys():
                weights[name].copy_(file.get_tensor(name))
                missing.pop(id(weights[name]), None)
    if missing:
        raise KeyError(min(missing.values()))
