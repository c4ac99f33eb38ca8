"""A few log-probabilities of the live model, saved beside it. Whatever is loaded from there must give them again."""

import hashlib
import json
import logging
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from llmrl.errors import UsageError
from llmrl.models.deferred import is_deferred, readable
from llmrl.models.internals import attention_implementation
from llmrl.models.probe import context_length, probe_tokens
from llmrl.models.rounding import sample_of

logger = logging.getLogger("llmrl")

WITNESS_FILE = "llmrl_witness.json"
_TOKENS = 32
# Median gaps in nats that rounding stays well below. A quantized run may be opened on its unquantized base.
_TOLERANCES = {"fp32": 5e-3, "half": 0.3, "quantized": 1.5}


class _Witness(NamedTuple):
    ids: list[int]
    logprobs: list[float]
    precision: str
    base: str | None
    finer_than_bf16: bool = False


def fingerprint(weights: Iterable[Tensor]) -> str:
    """Tells models apart by a sample of each tensor, whether they were loaded in bf16 or fp32, whole or in slices."""
    samples = [sample_of(weight).float().cpu() for weight in weights]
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
        with torch.autocast(model.device.type, enabled=False):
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
    # TF32 rounds the inputs of each product to fp16's digits.
    is_rounded = torch.backends.cuda.matmul.fp32_precision == "tf32"
    return "half" if is_rounded or any(weight.dtype.itemsize == 2 for weight in model.parameters()) else "fp32"


def _base_fingerprint(model: Any) -> str | None:
    """Of the weights under an adapter, since in bf16 a close relative's log-probabilities would pass for rounding."""
    start = getattr(getattr(model, "active_peft_config", None), "init_lora_weights", None)
    under = [weight for name, weight in model.named_parameters() if name.endswith(".base_layer.weight")]
    is_as_stored = start in (True, False, "gaussian") and not getattr(model, "is_quantized", False)
    return fingerprint(under) if is_as_stored and all(weight.dtype != torch.float16 for weight in under) else None


def witness_of(model: Any, *, finer_than_bf16: bool) -> str:
    """For a model in slices, every rank must call this, and `check_witness`."""
    ids = probe_ids(model)
    try:
        scores = _scores(model, ids).tolist()
    except Exception as error:  # Training runs copies, so a kernel that refuses fp32 weights would first show here.
        if is_deferred(model) and isinstance(error, torch.OutOfMemoryError):
            raise  # The other ranks may be waiting to gather a weight.
        logger.warning("The model is saved without log-probabilities to check it by, since its pass failed: %r", error)
        ids, scores = ids[:1], []
    return json.dumps(_Witness(ids, scores, _precision(model), _base_fingerprint(model), finer_than_bf16)._asdict())


def _read(file: Path) -> _Witness:
    try:
        stored = json.loads(file.read_bytes())
        witness = _Witness(**{name: stored[name] for name in _Witness._fields if name in stored})
        if witness.precision not in _TOLERANCES or len(torch.tensor(witness.logprobs)) != len(witness.ids) - 1:
            raise ValueError("its parts do not fit together")
    except (ValueError, TypeError) as error:
        raise UsageError(f"{file} is damaged ({error!r}). Delete it to load the model unchecked.") from error
    return witness


def is_finer_than_bf16(file: Path | None) -> bool:
    """Whether the weights beside this witness hold training that rounding to the nearest bf16 would undo."""
    return file is not None and file.is_file() and _read(file).finer_than_bf16


def has_logprobs(folder: Path) -> bool:
    return (folder / WITNESS_FILE).is_file() and bool(_read(folder / WITNESS_FILE).logprobs)


def check_witness(model: Any, folder: Path) -> float | None:
    """How far `model` is from the one that was saved in `folder`, or None if that left no log-probabilities."""
    file = folder / WITNESS_FILE
    if not file.is_file():
        return None
    advice = f"If you changed the model on purpose, delete {file}."
    ids, expected, precision, base, _ = _read(file)
    tolerance = max(_TOLERANCES[precision], _TOLERANCES[_precision(model)])
    adapter = getattr(model, "active_peft_config", None)
    if base and adapter and _base_fingerprint(model) not in (None, base):
        raise UsageError(
            f"The adapter in {folder} was trained on other weights than its base, {adapter.base_model_name_or_path}, "
            f"has now. Restore that base. {advice}"
        )
    if not expected:
        return None
    fits = max(ids) < model.config.get_text_config().vocab_size
    gap = float((_scores(model, ids) - torch.tensor(expected)).abs().median()) if fits else torch.inf
    if not gap <= tolerance:
        cause = "Its base or its weights" if adapter else "Its weights or its config"
        raise UsageError(
            f"What loads from {folder} is not the model that was saved there: its log-probabilities differ by "
            f"{gap:.2g}, and rounding explains {tolerance:g} at most. {cause} have changed since. {advice}"
        )
    return gap
