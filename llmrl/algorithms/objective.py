"""The loss of a minibatch, as a weighted sum over its actions."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from llmrl import losses
from llmrl.models.network import Outputs
from llmrl.types import Target


@dataclass(frozen=True)
class LossSettings:
    trust_region: losses.TrustRegion
    epsilon: float
    epsilon_high: float | None
    max_ratio: float
    importance_sampling_level: Literal["token", "sequence"]
    normalizer: losses.Normalizer
    normalizer_length: int | None
    max_completion_length: int
    sampler_correction_cap: float | None
    kl_in: Literal["loss", "reward"]
    entropy_coef: float
    vf_coef: float = 0.0
    cliprange_value: float | None = None


class Objective:
    """Each action's weight holds the minibatch's normaliser, so any split into micro-batches gives one gradient."""

    def __init__(self, targets: Sequence[Target], settings: LossSettings, beta: float, *, critic_only: bool) -> None:
        self._settings, self._beta = settings, beta
        lengths = torch.tensor([target.episode.num_actions for target in targets])
        limit = settings.normalizer_length or settings.max_completion_length
        needed = [index for index, target in enumerate(targets) if self._has_gradient(target)]
        self._targets = [targets[index] for index in needed]
        self._weights = losses.action_weights(lengths, settings.normalizer, limit)[needed].float()
        self.episodes = [target.episode for target in self._targets]
        self.trains_policy = not critic_only
        self.trains_critic = any(target.returns is not None for target in targets)
        self.needs_entropy = settings.entropy_coef > 0

    def _has_gradient(self, target: Target) -> bool:
        regularised = self._settings.entropy_coef > 0 or target.reference_logprobs is not None
        return regularised or target.returns is not None or bool(torch.as_tensor(target.advantages).any())

    def sums(self, indices: Sequence[int], outputs: Outputs) -> dict[str, Tensor]:
        """The "loss" of these episodes under whichever heads gave `outputs`, and sums over actions for the metrics."""
        targets = [self._targets[index] for index in indices]
        lengths = torch.tensor([target.episode.num_actions for target in targets])
        heads = []
        if outputs.logprobs is not None:
            heads.append(self._policy_terms(targets, lengths, outputs.logprobs, outputs.entropies))
        if outputs.values is not None and self.trains_critic:
            heads.append(self._value_terms(targets, outputs.values))
        terms = torch.stack([terms for terms, _ in heads]).sum(0)
        weights = self._weights[list(indices)].repeat_interleave(lengths).to(terms.device)
        recorded = {name: values.detach().sum() for _, record in heads for name, values in record.items()}
        return {"loss": (terms * weights).sum(), **recorded}

    def _policy_terms(
        self, targets: Sequence[Target], lengths: Tensor, logprobs: Tensor, entropies: Tensor | None
    ) -> tuple[Tensor, dict[str, Tensor]]:
        settings = self._settings
        old = _joined([target.old_logprobs for target in targets], logprobs, lengths)
        # Given text has no sampler to correct for.
        sampled = _joined([target.episode.logprobs or None for target in targets], old, lengths)
        by_sequence = settings.importance_sampling_level == "sequence"
        surrogate = losses.clipped_surrogate(
            logprobs,
            old,
            _joined([target.advantages for target in targets], logprobs, lengths),
            trust_region=settings.trust_region,
            epsilon=settings.epsilon,
            epsilon_high=settings.epsilon_high,
            max_ratio=settings.max_ratio,
            sequences=torch.repeat_interleave(lengths).to(logprobs.device) if by_sequence else None,
        )
        terms = surrogate.loss
        record = {
            "approx_kl": losses.k3(old, logprobs),
            "clipped_low": surrogate.clipped_low,
            "clipped_high": surrogate.clipped_high,
            "sampler_gap": (old - sampled).abs(),
        }
        if settings.sampler_correction_cap is not None:
            terms = terms * losses.sampler_correction(old, sampled, settings.sampler_correction_cap)
        if entropies is not None and settings.entropy_coef:
            terms = terms - settings.entropy_coef * entropies
        if targets[0].reference_logprobs is not None:
            reference = _joined([target.reference_logprobs for target in targets], logprobs, lengths)
            record |= {"kl": losses.k3(old, reference), "reply_kl": old - reference}
            if settings.kl_in == "loss":
                terms = terms + self._beta * losses.kl_loss(logprobs, old, reference)
        return terms, record

    def _value_terms(self, targets: Sequence[Target], values: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        lengths = torch.tensor([target.episode.num_actions for target in targets])
        old_values = _joined([target.old_values for target in targets], values, lengths)
        returns = _joined([target.returns for target in targets], values, lengths)
        errors, clipped = losses.value_loss(values, old_values, returns, self._settings.cliprange_value)
        return self._settings.vf_coef * errors, {"value_loss": errors, "clipped_values": clipped}


def _joined(parts: Sequence[Tensor | Sequence[float] | float | None], fallback: Tensor, lengths: Tensor) -> Tensor:
    """[actions] from each episode's part, with `fallback`'s values, detached, for an episode that has none."""
    filled = (torch.as_tensor(torch.nan if part is None else part, dtype=torch.float32) for part in parts)
    joined = torch.cat([part.expand(length) for part, length in zip(filled, lengths.tolist())]).to(fallback.device)
    missing = torch.tensor([part is None for part in parts]).repeat_interleave(lengths).to(fallback.device)
    return torch.where(missing, fallback.detach(), joined)


_PER_ACTION = {
    "kl": "kl",
    "approx_kl": "approx_kl",
    "clipped_low": "clip_ratio/low_mean",
    "clipped_high": "clip_ratio/high_mean",
    "sampler_gap": "sampling/sampling_logp_difference/mean",
    "value_loss": "value_loss",
    "clipped_values": "clip_ratio/value_mean",
}


def summarise(sums: Mapping[str, float], actions: int, episodes: int) -> dict[str, float]:
    """Metrics from `Objective.sums`, added up over micro-batches and ranks."""
    metrics = {name: sums[key] / actions for key, name in _PER_ACTION.items() if key in sums}
    if "approx_kl" in sums:
        metrics["clip_ratio/region_mean"] = (sums["clipped_low"] + sums["clipped_high"]) / actions
    if "reply_kl" in sums:
        metrics["kl_per_reply"] = sums["reply_kl"] / episodes
    return {"loss": sums.get("loss", 0.0), **metrics, "actions": actions, "episodes": episodes}


def combine(minibatches: Sequence[Mapping[str, float]]) -> dict[str, float]:
    """The means of several results of `summarise`, each over whatever that metric is a mean of."""

    def mean(name: str) -> float:
        unit = "episodes" if name == "kl_per_reply" else "actions"
        weights = [1 if name == "loss" else each[unit] for each in trained]
        return sum(each[name] * weight for each, weight in zip(trained, weights)) / sum(weights)

    trained = [each for each in minibatches if each["actions"]]
    names = [name for name in trained[0] if name not in ("actions", "episodes")] if trained else []
    return {"loss": 0.0} | {name: mean(name) for name in names}
