"""Loss terms, one value for each action.

Callers take a weighted sum (see `action_weights`), so no split of a minibatch can change its gradient.
"""

from typing import Literal, NamedTuple

import torch
from torch import Tensor

TrustRegion = Literal["clip", "dual_clip", "cispo", "none"]
Normalizer = Literal["tokens", "sequences", "constant"]

# Keeps exp() and its gradient finite in fp32, far outside any trust region.
_MAX_LOG_RATIO = 20.0


class Surrogate(NamedTuple):
    loss: Tensor  # [actions]
    clipped_low: Tensor  # [actions], bool: the ratio's lower bound was active
    clipped_high: Tensor  # [actions], bool: an upper bound was active


def _bounded(log_ratio: Tensor) -> Tensor:
    return log_ratio.clamp(-_MAX_LOG_RATIO, _MAX_LOG_RATIO)


def clipped_surrogate(
    logprobs: Tensor,
    old_logprobs: Tensor,
    advantages: Tensor,
    *,
    trust_region: TrustRegion = "clip",
    epsilon: float = 0.2,
    epsilon_high: float | None = None,
    max_ratio: float = 3.0,
    sequences: Tensor | None = None,
) -> Surrogate:
    """The importance-sampled policy objective, negated. All tensors are [actions].

    `clip` is PPO's pessimistic bound (Schulman et al. 2017). `dual_clip` also stops the ratio of a bad action at
    `max_ratio` (Ye et al. 2020). `cispo` caps the weight at `max_ratio` but keeps every gradient (MiniMax 2025).
    Given `sequences`, each action's episode index, an episode shares its geometric-mean ratio (Zheng et al. 2025).
    """
    log_ratio = logprobs - old_logprobs
    if sequences is not None:
        lengths = torch.bincount(sequences)
        totals = log_ratio.new_zeros(len(lengths)).index_add(0, sequences, log_ratio.detach())
        # The value is the episode's and the gradient the action's own, so advantages may differ within an episode.
        log_ratio = (totals / lengths)[sequences] + (log_ratio - log_ratio.detach())
    ratio = _bounded(log_ratio).exp()
    never = torch.zeros_like(ratio, dtype=torch.bool)

    if trust_region == "none":
        return Surrogate(-ratio * advantages, never, never)
    if trust_region == "cispo":
        return Surrogate(-ratio.detach().clamp(max=max_ratio) * advantages * logprobs, never, ratio > max_ratio)

    low, high = 1 - epsilon, 1 + (epsilon if epsilon_high is None else epsilon_high)
    cap = max_ratio if trust_region == "dual_clip" else None
    bounded_ratio = torch.where(advantages < 0, ratio.clamp(min=low, max=cap), ratio.clamp(max=high))
    counts = advantages != 0
    return Surrogate(-bounded_ratio * advantages, counts & (bounded_ratio > ratio), counts & (bounded_ratio < ratio))


def k3(logprobs: Tensor, other_logprobs: Tensor) -> Tensor:
    """A non-negative estimate of KL(p || other), unbiased on actions drawn from p (Schulman 2020)."""
    log_ratio = _bounded(other_logprobs - logprobs)
    return log_ratio.expm1() - log_ratio


def kl_loss(logprobs: Tensor, old_logprobs: Tensor, reference_logprobs: Tensor) -> Tensor:
    """Ratio x k3, whose gradient is that of KL(policy || reference). Plain k3 has the opposite KL's."""
    return _bounded(logprobs - old_logprobs).exp() * k3(logprobs, reference_logprobs)


def sampler_correction(old_logprobs: Tensor, sampler_logprobs: Tensor, cap: float) -> Tensor:
    """Truncated importance weights for actions drawn by a sampler that rounds differently from the trainer."""
    return _bounded(old_logprobs - sampler_logprobs).exp().clamp(max=cap)


def value_loss(values: Tensor, old_values: Tensor, returns: Tensor, clip: float | None = None) -> tuple[Tensor, Tensor]:
    """Half the squared error, and where clipping was active. With `clip`, moving further than that earns nothing."""
    error = (values - returns).square()
    if clip is None:
        return error / 2, torch.zeros_like(error, dtype=torch.bool)
    clipped_error = (values.clamp(old_values - clip, old_values + clip) - returns).square()
    clipped = clipped_error > error
    return torch.where(clipped, clipped_error, error) / 2, clipped


def action_weights(lengths: Tensor, normalizer: Normalizer, max_length: int = 1) -> Tensor:
    """The weight of each of an episode's actions. lengths: [episodes] of a whole minibatch, each at least 1."""
    lengths = lengths.double()
    if normalizer == "sequences":
        return 1 / (lengths * len(lengths))
    total = lengths.sum() if normalizer == "tokens" else len(lengths) * max_length
    return torch.ones_like(lengths) / total
