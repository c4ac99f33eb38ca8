"""Makes the user's model ready to train."""

import logging
from dataclasses import dataclass
from typing import Any

import torch
lazy from peft import LoraConfig, get_peft_model

from llmrl.errors import UsageError
from llmrl.models.loading import ModelSource, without_wrapper
from llmrl.models.lora_targets import default_targets
from llmrl.models.precision import with_usable_attention
from llmrl.models.quantized import is_quantized, keep_trainable, quantized_layers
from llmrl.models.residual_lora import adopt_start, note_start
from llmrl.models.vision.tower import tower_weights
from llmrl.seeds import seeded_globals

logger = logging.getLogger("llmrl")


@dataclass(frozen=True)
class AdapterSettings:
    use_peft: bool
    lora_r: int
    lora_alpha: int
    lora_target_modules: str | list[str] | None

    def config_for(self, model: Any) -> Any:
        targets = default_targets(model) if self.lora_target_modules is None else self.lora_target_modules
        return LoraConfig(r=self.lora_r, lora_alpha=self.lora_alpha, target_modules=targets, task_type="CAUSAL_LM")


def adapter_to_add(source: ModelSource, peft_config: Any, settings: AdapterSettings) -> Any:
    """A peft config or the settings for one. None where the model has an adapter, or is to be trained without."""
    if source.has_adapter and peft_config is not None:
        raise UsageError("The model already has an adapter. Leave out peft_config to train it, or merge it first.")
    if peft_config is not None or source.has_adapter or not settings.use_peft:
        return peft_config
    return settings


def default_learning_rate(model: Any) -> float:
    """Adam moves each weight by about the rate, so a wider layer's output moves further at the same one."""
    width = model.config.get_text_config().hidden_size
    return float(f"{1e-5 * min(1, 768 / width) * (20 if hasattr(model, 'peft_config') else 1):.2g}")


def _freeze_tower(model: Any) -> None:
    """It gets no gradient in any case, and this saves its optimizer state and the reference's copy of it."""
    weights = tower_weights(without_wrapper(model))
    if hasattr(model, "peft_config") and any(weight.requires_grad for _, weight in weights):
        logger.warning("The vision tower and its projector are frozen, and so is the adapter's part in them.")
    for _, weight in weights:
        weight.requires_grad_(False)
    # Frozen weights must be the same on each rank and at each start. A new adapter's A is random, and has no effect.
    named = dict(weights)
    with seeded_globals(0):
        for name, weight in weights:
            if ".lora_A." in name and not named[name.replace(".lora_A.", ".lora_B.")].any():
                torch.nn.init.kaiming_uniform_(weight, a=5**0.5)


def load_trainable(source: ModelSource, new_adapter: Any, seed: int, dtype: torch.dtype, device: torch.device) -> Any:
    """The model with its trainable weights in fp32, where small updates do not round away."""
    adapter = source.has_adapter or new_adapter is not None
    opens_in_bf16 = dtype == torch.bfloat16 and (adapter or source.is_finer_than_bf16)
    model = source.load(dtype if opens_in_bf16 else torch.float32, device)
    if not adapter and quantized_layers(model):
        raise UsageError("Quantized weights cannot be trained. Set use_peft to train an adapter on them.")
    keep_trainable(model)
    if isinstance(new_adapter, AdapterSettings):
        new_adapter = new_adapter.config_for(model)
    if new_adapter is not None:
        try:
            with seeded_globals(seed):
                model = get_peft_model(model, new_adapter)
        except ValueError as error:
            raise UsageError(f"Cannot add the adapter: {error}") from error
        note_start(model)
    elif adapter:
        adopt_start(model)
    if source.processor().has_read_pictures:
        _freeze_tower(model)

    trainable = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    if not trainable:
        advice = "Load the adapter with is_trainable=True" if adapter else "Unfreeze some weights, or set use_peft"
        raise UsageError(f"The model has nothing to train. {advice}.")
    # LoRA layers convert their own inputs. Any other mix of precisions would break the model's own forward pass.
    for weight in trainable.values() if all("lora_" in name for name in trainable) else model.parameters():
        if weight.is_floating_point() and not is_quantized(weight):
            weight.data = weight.data.float()
    return with_usable_attention(model, dtype)
