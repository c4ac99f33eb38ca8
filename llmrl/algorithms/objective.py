"""The loss of one micro-batch, as a weighted sum over its actions."""

from collections.abc import Sequence

import torch
from torch import Tensor

from llmrl import losses
from llmrl.config import PPOConfig, TrainingConfig
from llmrl.models.network import Outputs
from llmrl.types import Target


class Objective:
    def __init__(
        self, targets: Sequence[Target], weights: Tensor, config: TrainingConfig, device: torch.device
    ) -> None:
        """weights: [episodes], the weight of each of an episode's actions."""
        self._targets, self._config, self._device = targets, config, device
        lengths = torch.tensor([target.episode.num_actions for target in targets])
        self._weights = weights.float().repeat_interleave(lengths).to(device)
        self._sequences = torch.arange(len(targets)).repeat_interleave(lengths).to(device)
        self.sums: dict[str, Tensor] = {"actions": lengths.sum(), "episodes": torch.tensor(len(targets))}

    def _joined(self, field: str) -> Tensor | None:
        parts = [getattr(target, field) for target in self._targets]
        return None if parts[0] is None else torch.cat(parts).float().to(self._device)

    def _record(self, **per_action: Tensor) -> None:
        for name, values in per_action.items():
            self.sums[name] = self.sums.get(name, 0) + values.detach().sum()

    def loss(self, outputs: Outputs, beta: float) -> Tensor:
        """The terms for whichever heads gave `outputs`."""
        terms = torch.zeros_like(self._weights)
        if outputs.logprobs is not None:
            terms = terms + self._policy_terms(outputs.logprobs, outputs.entropies, beta)
        if outputs.values is not None:
            terms = terms + self._value_terms(outputs.values)
        self._record(loss=terms * self._weights)
        return (terms * self._weights).sum()

    def _policy_terms(self, logprobs: Tensor, entropies: Tensor | None, beta: float) -> Tensor:
        config = self._config
        old, reference, advantages = map(self._joined, ("old_logprobs", "reference_logprobs", "advantages"))
        old = logprobs.detach() if old is None else old
        sampled = torch.tensor([p for target in self._targets for p in target.episode.logprobs], device=self._device)
        assert advantages is not None and entropies is not None
        surrogate = losses.clipped_surrogate(
            logprobs,
            old,
            advantages,
            trust_region=config.trust_region,
            epsilon=config.epsilon,
            epsilon_high=config.epsilon_high,
            max_ratio=config.max_ratio,
            sequences=self._sequences if config.importance_sampling_level == "sequence" else None,
        )
        terms = surrogate.loss
        if config.sampler_correction_cap is not None:
            terms = terms * losses.sampler_correction(old, sampled, config.sampler_correction_cap)
        if config.entropy_coef:
            terms = terms - config.entropy_coef * entropies
        if reference is not None:
            self._record(kl=losses.k3(old, reference), reply_kl=old - reference)
            if config.kl_in == "loss":
                terms = terms + beta * losses.kl_loss(logprobs, old, reference)
        self._record(
            approx_kl=losses.k3(old, logprobs),
            clipped_low=surrogate.clipped_low,
            clipped_high=surrogate.clipped_high,
            sampler_gap=(old - sampled).abs(),
        )
        return terms

    def _value_terms(self, values: Tensor) -> Tensor:
        config, old_values, returns = self._config, self._joined("old_values"), self._joined("returns")
        assert isinstance(config, PPOConfig) and old_values is not None and returns is not None
        errors, clipped = losses.value_loss(values, old_values, returns, config.cliprange_value)
        self._record(value_loss=errors, clipped_values=clipped)
        return config.vf_coef * errors


_PER_ACTION = {
    "kl": "kl",
    "approx_kl": "approx_kl",
    "clipped_low": "clip_ratio/low_mean",
    "clipped_high": "clip_ratio/high_mean",
    "sampler_gap": "sampling/sampling_logp_difference/mean",
    "value_loss": "value_loss",
    "clipped_values": "clip_ratio/value_mean",
}


def summarise(sums: dict[str, float]) -> dict[str, float]:
    """Metrics from `Objective.sums`, added up over micro-batches and ranks."""
    metrics = {name: sums[key] / sums["actions"] for key, name in _PER_ACTION.items() if key in sums}
    if "approx_kl" in sums:
        metrics["clip_ratio/region_mean"] = (sums["clipped_low"] + sums["clipped_high"]) / sums["actions"]
    if "reply_kl" in sums:
        metrics["kl_per_reply"] = sums["reply_kl"] / sums["episodes"]
    return metrics
