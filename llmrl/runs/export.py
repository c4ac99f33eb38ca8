"""Merges an adapter, and proves that the result is the same model."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from llmrl.errors import RunError, UsageError
from llmrl.models.loading import ModelSource
from llmrl.models.saving import save_pretrained
from llmrl.runs.folder import whole_or_nothing

_TEXT = "A good test reads the same way twice. What is 47 + 38? The answer is 85."
_TOLERANCE = {"float32": 1e-3, "bfloat16": 0.1}


@torch.no_grad()
def _logprobs(model: Any, ids: Tensor) -> Tensor:
    return model.eval()(input_ids=ids, use_cache=False).logits[0].log_softmax(-1)


def export(source: Path, destination: Path, dtype: str = "float32") -> float:
    """Returns how far the written model's log-probabilities are from the source's, weighted by probability."""
    if destination.exists() and (destination.is_file() or any(destination.iterdir())):
        raise UsageError(f"{destination} already exists. Choose a new folder.")
    if not source.is_dir():
        raise UsageError(f"{source} is not a folder.")
    opened, cpu = ModelSource(source / "final" if (source / "final").is_dir() else source), torch.device("cpu")
    tokenizer, model = opened.tokenizer(), opened.load(torch.float32, cpu)
    ids = torch.tensor([tokenizer(_TEXT)["input_ids"]])
    expected = _logprobs(model, ids)
    merged = model.merge_and_unload() if opened.has_adapter else model
    with whole_or_nothing(destination.resolve()) as folder:
        save_pretrained(merged.to(getattr(torch, dtype)), folder)
        tokenizer.save_pretrained(folder)
        del model, merged
        actual = _logprobs(ModelSource(folder).load(torch.float32, cpu), ids)
        change = float(((actual - expected).abs() * expected.exp()).sum(-1).mean())
        if not change <= _TOLERANCE[dtype]:
            raise RunError(
                f"The merged model's log-probabilities differ by {change:.2g}, so nothing was written. "
                "An adapter on tied embeddings cannot be merged; load it with peft instead."
            )
    return change
