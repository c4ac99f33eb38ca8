"""A few log-probabilities of the live model, saved beside it. Whatever is loaded from there must give them again."""

import hashlib
import json
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from llmrl.errors import UsageError
from llmrl.models.deferred import every, readable
from llmrl.models.internals import attention_implementation
from llmrl.models.probe import context_length, probe_tokens

WITNESS_FILE = "llmrl_witness.json"
_TOKENS = 32
# Median gaps in nats that rounding stays well below. A quantized run may be opened on its unquantized base.
_TOLERANCES = {"fp32": 5e-3, "half": 0.3, "quantized": 1.5}


def fingerprint(weights: Iterable[Tensor]) -> str:
    """Tells models apart by a sample of each tensor, whether they were loaded in bf16 or fp32, whole or in slices."""
    samples = [every(weight, max(weight.numel() // 64, 1)).bfloat16().float().cpu() for weight in weights]
    return hashlib.blake2b(b"".join(sample.numpy().tobytes() for sample in samples), digest_size=16).hexdigest()


@readable()
@torch.no_grad()
def own_logprobs(model: Any, ids: list[int]) -> Tensor:
    """[tokens, vocabulary], from the model's own forward pass without dropout."""
    modes, own = {module: module.training for module in model.modules()}, attention_implementation(model)
    # SDPA silently drops the soft-capping of attention scores.
    is_capped = own != "eager" and getattr(model.config.get_text_config(), "attn_logit_softcapping", None)
    try:
        if is_capped:
            model.set_attn_implementation("eager")
        logits = model.eval()(input_ids=torch.tensor([ids], device=model.device), use_cache=False).logits
    finally:
        if is_capped:
            model.set_attn_implementation(own)
        for module, mode in modes.items():
            module.training = mode
    return logits[0].float().log_softmax(-1).cpu()


def probe_ids(model: Any) -> list[int]:
    return probe_tokens(model, min(_TOKENS, context_length(model.config) or _TOKENS)).tolist()


def _scores(model: Any, ids: list[int]) -> Tensor:
    return own_logprobs(model, ids)[range(len(ids) - 1), ids[1:]].nan_to_num(0.0, neginf=-1e4)


def _precision(model: Any) -> str:
    if getattr(model, "is_quantized", False):
        return "quantized"
    return "half" if any(weight.dtype.itemsize == 2 for weight in model.parameters()) else "fp32"


def _base_fingerprint(model: Any) -> str | None:
    """Of the weights under an adapter, since in bf16 a close relative's log-probabilities would pass for rounding."""
    start = getattr(getattr(model, "active_peft_config", None), "init_lora_weights", None)
    under = [weight for name, weight in model.named_parameters() if name.endswith(".base_layer.weight")]
    is_as_stored = start in (True, False, "gaussian") and not getattr(model, "is_quantized", False)
    return fingerprint(under) if is_as_stored and all(weight.dtype != torch.float16 for weight in under) else None


def witness_of(model: Any, *, sampled_in_fp32: bool) -> str:
    """For a model in slices, every rank must call this, and `check_witness`."""
    ids = probe_ids(model)
    logprobs = _scores(model, ids).tolist()
    witness = {"ids": ids, "logprobs": logprobs, "precision": _precision(model), "base": _base_fingerprint(model)}
    return json.dumps(witness | {"sampled_in_fp32": sampled_in_fp32})


def was_sampled_in_fp32(folder: Path) -> bool:
    """Whether a run was rewarded for these very weights, and not for their nearest bf16 ones."""
    with suppress(OSError, ValueError, KeyError, TypeError):  # Loading the model reports a damaged file.
        return bool(json.loads((folder / WITNESS_FILE).read_bytes())["sampled_in_fp32"])
    return False


def check_witness(model: Any, folder: Path) -> float | None:
    """How far `model` is from the one that was saved in `folder`, or None if that left no log-probabilities."""
    file = folder / WITNESS_FILE
    if not file.is_file():
        return None
    advice = f"If you changed the model on purpose, delete {file}."
    try:
        witness = json.loads(file.read_bytes())
        ids, expected, base = witness["ids"], torch.tensor(witness["logprobs"]), witness["base"]
        tolerance = max(_TOLERANCES[witness["precision"]], _TOLERANCES[_precision(model)])
    except (ValueError, KeyError, TypeError) as error:
        raise UsageError(f"{file} is damaged ({error!r}). Delete it to load the model unchecked.") from error
    adapter = getattr(model, "active_peft_config", None)
    if base and adapter and _base_fingerprint(model) not in (None, base):
        raise UsageError(
            f"The adapter in {folder} was trained on other weights than its base, {adapter.base_model_name_or_path}, "
            f"has now. Restore that base. {advice}"
        )
    fits = max(ids) < model.config.get_text_config().vocab_size
    gap = float((_scores(model, ids) - expected).abs().median()) if fits else torch.inf
    if not gap <= tolerance:
        cause = "Its base or its weights" if adapter else "Its weights or its config"
        raise UsageError(
            f"What loads from {folder} is not the model that was saved there: its log-probabilities differ by "
            f"{gap:.2g}, and rounding explains {tolerance:g} at most. {cause} have changed since. {advice}"
        )
    return gap
