"""Makes the user's model ready to train."""

from typing import Any

import torch

from llmrl.config import TrainingConfig
from llmrl.errors import UsageError
from llmrl.models.loading import ModelSource
from llmrl.models.quantized import is_quantized, keep_trainable, quantized_layers
from llmrl.seeds import seeded_globals


def wants_adapter(source: ModelSource, config: TrainingConfig, peft_config: Any) -> bool:
    if source.has_adapter and peft_config is not None:
        raise UsageError("The model already has an adapter. Leave out peft_config to train it, or merge it first.")
    return source.has_adapter or config.use_peft or peft_config is not None


def default_learning_rate(source: ModelSource, adapter: bool) -> float:
    """Adam moves each weight by about the rate, so a wider layer's output moves further at the same one."""
    width = source.config.get_text_config().hidden_size
    return float(f"{1e-5 * min(1, 768 / width) * (20 if adapter else 1):.2g}")


def load_trainable(
    source: ModelSource, config: TrainingConfig, peft_config: Any, dtype: torch.dtype, device: torch.device
) -> Any:
    """The model with its trainable weights in fp32, where small updates do not round away."""
    adapter = wants_adapter(source, config, peft_config)
    model = source.load(dtype if adapter else torch.float32, device)
    if not adapter and quantized_layers(model):
        raise UsageError("Quantized weights cannot be trained. Set use_peft to train an adapter on them.")
    keep_trainable(model)
    if adapter and not source.has_adapter:
        from peft import LoraConfig, get_peft_model

        lora = peft_config or LoraConfig(
            r=config.lora_r,
            lora_alpha=config.lora_alpha,
            target_modules=config.lora_target_modules,
            task_type="CAUSAL_LM",
        )
        try:
            with seeded_globals(config.seed):
                model = get_peft_model(model, lora)
        except ValueError as error:
            raise UsageError(f"Cannot add the adapter: {error}") from error

    trainable = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    if not trainable:
        advice = "Load the adapter with is_trainable=True" if adapter else "Unfreeze some weights, or set use_peft"
        raise UsageError(f"The model has nothing to train. {advice}.")
    # LoRA layers convert their own inputs. Any other mix of precisions would break the model's own forward pass.
    for weight in trainable.values() if all("lora_" in name for name in trainable) else model.parameters():
        if weight.is_floating_point() and not is_quantized(weight):
            weight.data = weight.data.float()
    return model
