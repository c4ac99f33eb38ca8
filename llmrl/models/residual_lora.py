"""LoRA that starts from part of the base's weights, and leaves the base with the rest: PiSSA, OLoRA and the like.

The model is then W - s B0 A0 + s B A. On the untouched base W, that is a plain LoRA of twice the rank, with the
factors [B, -B0] and [A; A0]. It is saved so, since nothing that opens it later could be sure to repeat the start.
"""

import re
from typing import Any

import torch
from torch import Tensor
lazy from peft import get_peft_model_state_dict

from llmrl.errors import UsageError
from llmrl.models.internals import original_names
from llmrl.models.origin import Place, stored_tensor
from llmrl.models.quantized import is_quantized

_RESIDUAL = ("pissa", "olora", "corda", "astra", "lora_ga")
_FACTOR = re.compile(r"\.lora_(?:embedding_)?([AB])(?:\.weight)?$")


def initialisation(config: Any) -> str:
    return str(getattr(config, "init_lora_weights", "")).lower()


def is_residual(config: Any) -> bool:
    return initialisation(config).startswith(_RESIDUAL)


def is_repeatable(config: Any) -> bool:
    """Whether peft gets the same base again on loading. The other starts draw random numbers or read data."""
    return not is_residual(config) or initialisation(config) in ("pissa", "olora")


def note_start(model: Any) -> None:
    """For a PeftModel whose adapter is still as peft initialised it."""
    if is_residual(model.active_peft_config):
        weights = get_peft_model_state_dict(model, adapter_name=model.active_adapter, save_embedding_layers=False)
        model.llmrl_start = {
            name: w.detach().to("cpu", copy=True) for name, w in weights.items() if _FACTOR.search(name)
        }


def adopt_start(model: Any) -> None:
    """For the user's own PeftModel, whose adapter is at its start if it still adds up to the stored base."""
    config = model.active_peft_config
    if not is_residual(config) or start_of(model):
        return
    if not _differs_from_base(model):
        note_start(model)
    elif not is_repeatable(config):
        raise UsageError(
            f"This adapter has been trained since init_lora_weights={initialisation(config)!r} changed its base, so "
            "it could not be saved for the original base. Merge it, and save the result as a new base."
        )


@torch.no_grad()
def _differs_from_base(model: Any) -> bool:
    base, adapter = model.get_base_model(), model.active_adapter
    name, layer = next((name, layer) for name, layer in base.named_modules() if adapter in getattr(layer, "lora_A", ()))
    (original,) = original_names(base, [f"{name}.weight"])
    stored = stored_tensor(
        Place(base.name_or_path, {}), [original, original.removeprefix(f"{base.base_model_prefix}.")]
    )
    rest = layer.base_layer.weight
    if stored is None or is_quantized(rest):
        return False
    error = (rest.float() + layer.get_delta_weight(adapter).float()).cpu() - stored.float()
    return bool(error.norm() > max(2 * torch.finfo(rest.dtype).eps, 1e-5) * stored.float().norm())


def start_of(model: Any) -> dict[str, Tensor]:
    """A0 and B0, under their names in an adapter's file. Empty for any other adapter."""
    return getattr(model, "llmrl_start", {})


def _is_up(name: str) -> bool:
    return _FACTOR.findall(name) == ["B"]


def as_plain_weights(model: Any, weights: dict[str, Tensor]) -> dict[str, Tensor]:
    def joined(name: str, start: Tensor) -> Tensor:
        return torch.cat([weights[name], (-start if _is_up(name) else start).to(weights[name])], int(_is_up(name)))

    return weights | {name: joined(name, start) for name, start in start_of(model).items()}


def as_trained_weights(model: Any, weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """The inverse of `as_plain_weights`, which leaves an adapter of the trained rank as it is."""
    return weights | {name: weights[name][: len(w), : w.shape[1]] for name, w in start_of(model).items()}


def plain_settings(model: Any) -> dict[str, Any]:
    """The changes to the adapter's config that go with `as_plain_weights`. They keep the scale s."""
    if not start_of(model):
        return {}
    config = model.active_peft_config
    factor = 2**0.5 if config.use_rslora else 2
    return {
        "init_lora_weights": True,
        "r": 2 * config.r,
        "lora_alpha": factor * config.lora_alpha,
        "rank_pattern": {name: 2 * rank for name, rank in config.rank_pattern.items()},
        "alpha_pattern": {name: factor * alpha for name, alpha in config.alpha_pattern.items()},
        **dict.fromkeys(("corda_config", "astra_config", "lora_ga_config")),
    }
