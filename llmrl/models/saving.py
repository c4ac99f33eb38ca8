"""Writes a model as transformers or peft would, and reads its trained weights back."""

from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import safe_open
from safetensors.torch import load_file
lazy from peft import set_peft_model_state_dict

ADAPTER_FILE = "adapter_model.safetensors"


def save_pretrained(model: Any, folder: Path, *, original_names: bool = True) -> None:
    """Writes a model or, if it has one, just its adapter. Without `original_names`, tensors keep today's names."""
    if hasattr(model, "get_base_model"):
        model.save_pretrained(folder, selected_adapters=[model.active_adapter])
        # peft puts an adapter with any other name in a subfolder, where nothing looks for it.
        if model.active_adapter != "default":
            for file in (folder / model.active_adapter).iterdir():
                file.replace(folder / file.name)
            (folder / model.active_adapter).rmdir()
        return
    settings = model.generation_config
    # transformers loads generation settings, such as top_k without do_sample, that it then refuses to save.
    model.generation_config = type(settings)()
    # Its bar would break into the progress display at every checkpoint.
    hook = transformers.logging.set_tqdm_hook(lambda _, args, kwargs: transformers.logging.EmptyTqdm(*args))
    try:
        model.save_pretrained(folder, save_original_format=original_names)
    finally:
        transformers.logging.set_tqdm_hook(hook)
        model.generation_config = settings
    settings.to_json_file(folder / "generation_config.json")


@torch.no_grad()
def load_weights(model: Any, folder: Path) -> None:
    """The inverse of `save_pretrained` without `original_names`, in place. Raises KeyError for a missing weight."""
    if hasattr(model, "peft_config"):
        set_peft_model_state_dict(model, load_file(folder / ADAPTER_FILE), model.active_adapter)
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
