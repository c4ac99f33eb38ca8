"""The frozen model of on-policy distillation, which scores the policy's own tokens."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from llmrl.errors import UsageError
from llmrl.models.loading import ModelSource, without_wrapper
from llmrl.models.network import Network, rebuild


def require_same_tokens(name: str, source: ModelSource, tokenizer: Any) -> None:
    """For a model that reads the policy's token ids. It may know more tokens than the policy does."""
    if not tokenizer.get_vocab().items() <= source.tokenizer().get_vocab().items():
        raise UsageError(f"{name} reads the policy's token ids, but {source.name} has another vocabulary.")


def teacher_source(teacher: Any, policy: ModelSource, tokenizer: Any, init_kwargs: Mapping[str, Any]) -> ModelSource:
    """Checks what can be checked before the weights load."""
    if isinstance(teacher, ModelSource):
        return teacher
    source = ModelSource(teacher, init_kwargs)
    if source.name:
        require_same_tokens("teacher_model", source, tokenizer)
    own, theirs = (each.config.get_text_config().vocab_size for each in (policy, source))
    # A model that was built in memory has no tokenizer, and only its size can tell.
    if theirs < own or (theirs != own and not source.name):
        raise UsageError(
            f"teacher_model has another vocabulary: it scores {theirs:,} token ids, and the policy samples {own:,}."
        )
    return source


def load_teacher(
    source: ModelSource, policy: Any, dtype: torch.dtype, device: torch.device, max_length: int | None
) -> Network:
    """`policy` is the model in training. A loaded teacher is neither copied nor frozen in its owner's hands."""
    model = without_wrapper(source.load(dtype, device))
    if {*map(id, model.parameters())} & {*map(id, policy.parameters())}:
        raise UsageError("teacher_model shares weights with the policy, and would move with it. Load it separately.")
    frozen = rebuild(model, lambda _, weight: nn.Parameter(weight.detach(), False) if weight.requires_grad else weight)
    return Network.of(frozen, dtype, max_length)
