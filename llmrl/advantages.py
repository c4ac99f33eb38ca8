"""Advantage estimators, on plain tensors.

Group estimators take [groups, size] rewards, with NaN for an unscored episode. Such an episode enters no baseline
and gets 0, as does all of a tied group. Temporal estimators run along dimension 0, over episodes laid end to end.
"""

from typing import Literal

import torch
from torch import Tensor

RewardScale = Literal["group", "batch", "none"]

_STD_EPSILON = 1e-4


def is_tied(rewards: Tensor) -> Tensor:
    """[groups]: whether no two scored episodes differ."""
    missing = rewards.isnan()
    return rewards.masked_fill(missing, -torch.inf).amax(-1) <= rewards.masked_fill(missing, torch.inf).amin(-1)


def _centred(rewards: Tensor) -> tuple[Tensor, Tensor]:
    """Deviations from the group's mean in float64, and the number of scored episodes in each group."""
    rewards = rewards.double()
    deviations = (rewards - rewards.nanmean(-1, keepdim=True)).nan_to_num(0.0)
    # The mean of seven 0.1s is not exactly 0.1, and scaling would turn that into a signal.
    return deviations.masked_fill(is_tied(rewards)[..., None], 0.0), (~rewards.isnan()).sum(-1, keepdim=True)


def reward_scale(rewards: Tensor) -> Tensor:
    """[groups, 1]: the sample deviation, with a little added so that it can divide."""
    spread, count = _centred(rewards)
    return (spread.square().sum(-1, keepdim=True) / (count - 1).clamp(min=1)).sqrt() + _STD_EPSILON


def group_relative(rewards: Tensor, scale: RewardScale = "group") -> Tensor:
    """Each reward minus its group's mean, over the group's or the batch's sample deviation (Shao et al. 2024)."""
    deviations, _ = _centred(rewards)
    if scale == "none":
        return deviations
    return deviations / reward_scale(rewards if scale == "group" else rewards.flatten())


def leave_one_out(rewards: Tensor) -> Tensor:
    """Each reward minus the mean of the others in its group (Kool et al. 2019), so the gradient is unbiased."""
    deviations, count = _centred(rewards)
    return deviations * count / (count - 1).clamp(min=1)


def whiten(values: Tensor) -> Tensor:
    """Zero mean and unit variance over all elements; zeros where they are all equal."""
    deviations, count = _centred(values.flatten())
    return (deviations * (deviations.square().sum() / count + 1e-8).rsqrt()).view_as(values).to(values.dtype)


def _discounted_sum(terms: Tensor, decay: Tensor) -> Tensor:
    """Solves y[t] = terms[t] + decay[t] * y[t + 1] by doubling the horizon, in log2(T) passes."""
    total, decay = terms.clone(), decay.clone()
    horizon = 1
    while horizon < len(total):
        total[:-horizon] += decay[:-horizon] * total[horizon:]
        decay[:-horizon] = decay[:-horizon] * decay[horizon:]
        horizon *= 2
    return total


def returns_to_go(rewards: Tensor, ends: Tensor, gamma: float) -> Tensor:
    """The discounted sum of rewards from each step on. `ends` is true at each episode's last step."""
    return _discounted_sum(rewards, (~ends).to(rewards.dtype) * gamma)


def gae(
    rewards: Tensor, values: Tensor, next_values: Tensor, ends: Tensor, gamma: float, lam: float | Tensor
) -> Tensor:
    """Generalised advantage estimation (Schulman et al. 2016). `lam` may differ from step to step.

    `ends` cuts the trace. `next_values` is the value of the state that each step led to: 0 after a terminal step,
    and the final observation's value where a time limit cut the episode.
    """
    errors = rewards + gamma * next_values - values
    return _discounted_sum(errors, (~ends).to(errors.dtype) * gamma * lam)


def length_adaptive_lambda(lengths: Tensor, alpha: float = 0.05) -> Tensor:
    """1 - 1 / (alpha L) (Yue et al. 2025), which is 0 for replies of up to 1 / alpha tokens."""
    return (1 - 1 / (alpha * lengths)).clamp(min=0)
