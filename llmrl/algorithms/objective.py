"""The loss of a minibatch, as a weighted sum over its actions."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from statistics import fmean
from typing import Any, Literal

import torch
from torch import Tensor

from llmrl import losses
from llmrl.algorithms.hooks import Hook, LossHook
from llmrl.errors import HookError
from llmrl.models.network import Outputs
from llmrl.types import Target

_SAMPLER_GAP, _REPLY_KL = "sampling/sampling_logp_difference/mean", "kl_per_reply"
_COUNTS = ("actions", "episodes")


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
    teacher_coef: float
    vf_coef: float = 0.0
    cliprange_value: float | None = None


def clipped_loss(
    logprobs: Tensor,
    old_logprobs: Tensor,
    advantages: Tensor,
    sequences: Tensor,
    log_metric: Callable[[str, Tensor], None],
    settings: LossSettings,
) -> Tensor:
    """The built-in `loss_func`."""
    surrogate = losses.clipped_surrogate(
        logprobs,
        old_logprobs,
        advantages,
        trust_region=settings.trust_region,
        epsilon=settings.epsilon,
        epsilon_high=settings.epsilon_high,
        max_ratio=settings.max_ratio,
        sequences=sequences if settings.importance_sampling_level == "sequence" else None,
    )
    log_metric("clip_ratio/low_mean", surrogate.clipped_low)
    log_metric("clip_ratio/high_mean", surrogate.clipped_high)
    log_metric("clip_ratio/region_mean", surrogate.clipped_low | surrogate.clipped_high)
    return surrogate.loss


class Objective:
    """Each action's weight holds the minibatch's normaliser, so any split into micro-batches gives one gradient."""

    def __init__(
        self,
        targets: Sequence[Target],
        settings: LossSettings,
        beta: float,
        *,
        loss_func: LossHook | None,
        skips_zero_advantages: bool,
        critic_only: bool,
    ) -> None:
        self._settings, self._beta, self._loss_func = settings, beta, loss_func
        self._built_in = Hook(partial(clipped_loss, settings=settings))
        lengths = torch.tensor([target.episode.num_actions for target in targets])
        limit = settings.normalizer_length or settings.max_completion_length
        skips = skips_zero_advantages and not settings.entropy_coef
        needed = [index for index, target in enumerate(targets) if not (skips and _has_no_signal(target))]
        self._targets = [targets[index] for index in needed]
        self._weights = losses.action_weights(lengths, settings.normalizer, limit)[needed].float()
        self.episodes = [target.episode for target in self._targets]
        self.trains_policy = not critic_only
        self.trains_critic = any(target.returns is not None for target in targets)
        self.needs_entropy = settings.entropy_coef > 0 or (loss_func is not None and loss_func.takes("entropies"))
        self._failure: HookError | None = None

    def raise_any_failure(self) -> None:
        """A failure of `loss_func` waits for this call, since other ranks wait for this one inside the passes."""
        if self._failure is not None:
            raise self._failure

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
        record = {"approx_kl": losses.k3(old, logprobs), _SAMPLER_GAP: (old - sampled).abs()}
        advantages = _joined([target.advantages for target in targets], logprobs, lengths)
        if any(target.teacher_logprobs is not None for target in targets):
            # As an advantage, the negated gap has the gradient of KL(policy || teacher) at the action's state.
            gap = old - _joined([target.teacher_logprobs for target in targets], old, lengths)
            advantages, record["teacher_kl"] = advantages - settings.teacher_coef * gap, gap
        reference = None
        if targets[0].reference_logprobs is not None:
            reference = _joined([target.reference_logprobs for target in targets], logprobs, lengths)
            record |= {"kl": losses.k3(old, reference), _REPLY_KL: old - reference}
        terms = self._surrogate(
            logprobs=logprobs,
            old_logprobs=old,
            advantages=advantages,
            reference_logprobs=reference,
            entropies=entropies,
            sequences=_sequences(lengths, logprobs.device),
            log_metric=partial(_log_metric, record, logprobs),
        )
        if settings.sampler_correction_cap is not None:
            terms = terms * losses.sampler_correction(old, sampled, settings.sampler_correction_cap)
        if entropies is not None and settings.entropy_coef:
            terms = terms - settings.entropy_coef * entropies
        if reference is not None and settings.kl_in == "loss":
            terms = terms + self._beta * losses.kl_loss(logprobs, old, reference)
        return terms, record

    def _surrogate(self, **available: Any) -> Tensor:
        if self._loss_func is None:
            return self._built_in.call(available)
        if self._failure is None:
            try:
                return self._loss_func.terms(available)
            except HookError as error:
                self._failure = error
        return 0 * available["logprobs"]

    def _value_terms(self, targets: Sequence[Target], values: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        lengths = torch.tensor([target.episode.num_actions for target in targets])
        old_values = _joined([target.old_values for target in targets], values, lengths)
        returns = _joined([target.returns for target in targets], values, lengths)
        errors, clipped = losses.value_loss(values, old_values, returns, self._settings.cliprange_value)
        return self._settings.vf_coef * errors, {"value_loss": errors, "clip_ratio/value_mean": clipped}


def _has_no_signal(target: Target) -> bool:
    others = target.reference_logprobs, target.teacher_logprobs, target.returns
    return all(other is None for other in others) and not torch.as_tensor(target.advantages).any()


def ignores_zero_advantages(loss_func: LossHook, targets: Sequence[Target], device: torch.device) -> bool:
    """Whether those of the targets that have nothing but advantages of 0 are without a gradient under `loss_func`."""
    episodes = [target.episode for target in targets if _has_no_signal(target)]
    if not episodes or not all(episode.logprobs for episode in episodes):
        return False
    logprobs = torch.tensor([*episode.logprobs for episode in episodes], device=device)
    lengths = torch.tensor([episode.num_actions for episode in episodes])
    return loss_func.is_flat_without_advantage(logprobs, _sequences(lengths, device))


def _sequences(lengths: Tensor, device: torch.device) -> Tensor:
    """[actions], the index of each one's episode."""
    return torch.repeat_interleave(lengths).to(device)


def _log_metric(record: dict[str, Tensor], like: Tensor, name: str, values: Tensor | float) -> None:
    if name in record or name in ("loss", *_COUNTS):
        raise ValueError(f"the metric {name!r} is logged already")
    record[name] = torch.as_tensor(values).to(like).expand_as(like)


def _joined(parts: Sequence[Tensor | Sequence[float] | float | None], fallback: Tensor, lengths: Tensor) -> Tensor:
    """[actions] from each episode's part, with `fallback`'s values, detached, for an episode that has none."""
    filled = (torch.as_tensor(torch.nan if part is None else part, dtype=torch.float32) for part in parts)
    joined = torch.cat([part.expand(length) for part, length in zip(filled, lengths.tolist())]).to(fallback.device)
    missing = torch.tensor([part is None for part in parts]).repeat_interleave(lengths).to(fallback.device)
    return torch.where(missing, fallback.detach(), joined)


def summarise(sums: Mapping[str, float], actions: int, episodes: int) -> dict[str, float]:
    """Metrics from `Objective.sums`, added up over micro-batches and ranks."""
    means = {name: total / (episodes if name == _REPLY_KL else actions) for name, total in sums.items()}
    return means | {"loss": sums.get("loss", 0.0), "actions": actions, "episodes": episodes}


def combine(minibatches: Sequence[Mapping[str, float]]) -> dict[str, float]:
    """The means of several results of `summarise`, each over whatever that metric is a mean of."""

    def mean(name: str) -> float:
        unit = "episodes" if name == _REPLY_KL else "actions"
        weights = [1 if name == "loss" else each[unit] for each in trained]
        return fmean([each.get(name, 0.0) for each in trained], weights)

    trained = [each for each in minibatches if each["actions"]]
    names = dict.fromkeys(name for each in trained for name in each if name not in _COUNTS)
    return {"loss": 0.0} | {name: mean(name) for name in names}
