"""Writes the least that vLLM needs to load a policy: no critic, no tokenizer, and no more bits than it keeps."""

from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
lazy from peft import get_peft_model_state_dict

from llmrl.errors import UsageError
from llmrl.models.adapters import ADAPTER_FILE, amend_config
from llmrl.models.internals import original_names, with_original_names
from llmrl.models.names import PEFT_PREFIX
from llmrl.models.network import Network
from llmrl.models.residual_lora import as_plain_weights, start_of
from llmrl.models.rounding import rounded_at_random


def adapter_rank(model: Any) -> int | None:
    """None for a model without an adapter. Refuses training that a LoRA file could not carry to the server."""
    if not hasattr(model, "peft_config"):
        return None
    config = model.active_peft_config
    others = [name for name, weight in model.named_parameters() if weight.requires_grad and "lora_" not in name]
    if config.peft_type != "LORA" or config.use_dora or others:
        cause = f"{others[0]} is trained" if others else "the adapter is of another kind"
        raise UsageError(f"vLLM loads only plain LoRA adapters, but {cause}. Train plain LoRA, or the full weights.")
    return max([config.r, *config.rank_pattern.values()]) * (2 if start_of(model) else 1)


@torch.no_grad()
def gather_weights(policy: Network, dtype: torch.dtype, *, adapter: bool, keep: bool) -> dict[str, Tensor]:
    """The weights as the policy computes with them, on the CPU. All ranks call this, but only one need `keep` them."""
    weights, seen = {}, set()
    for name, tensor in policy.model.state_dict(keep_vars=True).items():
        if id(tensor) in seen or (adapter and "lora_" not in name):
            continue
        seen.add(id(tensor))
        # Buffers, and the few weights that a model holds in fp32 whatever its precision, stay as they are.
        is_cast = isinstance(tensor, nn.Parameter) and tensor.is_floating_point() and name not in policy.fp32_names
        computed = tensor.to(policy.dtype) if is_cast else tensor
        whole = computed.full_tensor() if isinstance(computed, DTensor) else computed
        if keep:
            weights[name] = (_as_served(name, whole, dtype) if is_cast else whole).detach().cpu()
    return weights


def _as_served(name: str, weight: Tensor, dtype: torch.dtype) -> Tensor:
    # Rounding to the nearest would hide most updates from a server that is coarser than the trainer.
    return rounded_at_random(name, weight, dtype) if dtype.itemsize < weight.itemsize else weight.to(dtype)


def write_full(folder: Path, model: Any, weights: dict[str, Tensor]) -> None:
    """Under the names of the original checkpoint, which are those that vLLM knows."""
    _write(folder / "model.safetensors", with_original_names(model, weights))


def write_adapter(folder: Path, model: Any, weights: dict[str, Tensor]) -> None:
    wrapped = {PEFT_PREFIX + name: weight for name, weight in weights.items()}
    # Left to decide about the embeddings, peft would ask the hub about the base model.
    adapter = get_peft_model_state_dict(model, wrapped, model.active_adapter, save_embedding_layers=False)
    _write(folder / ADAPTER_FILE, _as_vllm_names_them(model.get_base_model(), as_plain_weights(model, adapter)))
    model.active_peft_config.save_pretrained(folder)
    amend_config(model, folder)


def _as_vllm_names_them(base: Any, adapter: dict[str, Tensor]) -> dict[str, Tensor]:
    """vLLM follows transformers where that has moved a layer, but not where it has renamed one, as in DeepSeek V4."""
    layers = {key: key.removeprefix(PEFT_PREFIX).rpartition(".lora_")[0] for key in adapter}
    original = dict(zip(layers.values(), original_names(base, [f"{layer}.weight" for layer in layers.values()])))
    original = {layer: name.removesuffix(".weight") for layer, name in original.items()}
    if all(layer.split(".")[-1] == name.split(".")[-1] for layer, name in original.items() if layer != "lm_head"):
        return adapter
    return {key.replace(layer, original[layer], 1): adapter[key] for key, layer in layers.items()}


def write_empty(folder: Path) -> None:
    _write(folder / "model.safetensors", {})


def _write(file: Path, weights: dict[str, Tensor]) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    save_file({name: weight.contiguous() for name, weight in weights.items()}, file)
    # safetensors may leave the file to its owner alone, and the server can be another user.
    file.chmod(file.parent.stat().st_mode & 0o666)
