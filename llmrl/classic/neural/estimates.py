"""Advantages and value targets, estimated with a critic."""

from typing import NamedTuple

import torch
from torch import Tensor

from llmrl.advantages import gae
from llmrl.classic.neural.networks import Critic
from llmrl.classic.neural.rollout import Transitions


class Estimates(NamedTuple):
    advantages: Tensor  # [steps]
    targets: Tensor  # [steps]: what the critic should have said. Neither carries a gradient


@torch.no_grad()
def gae_estimates(critic: Critic, batch: Transitions, gamma: float, lam: float) -> Estimates:
    """With lam 0 the target is r + gamma V(s'). With lam 1 it is the return, bootstrapped only where that is cut."""
    values = critic(batch.observations)
    next_values = critic(batch.next_observations).masked_fill(batch.terminated, 0)
    advantages = gae(batch.rewards, values, next_values, batch.ends, gamma, lam)
    return Estimates(advantages, advantages + values)


@torch.no_grad()
def n_step_estimates(critic: Critic, batch: Transitions, gamma: float, n: int) -> Estimates:
    """The target is n rewards, or as many as are left, and then the value of the state reached."""
    ahead = batch.look_ahead(n, gamma)
    targets = ahead.rewards + ahead.discounts * critic(ahead.reached)
    return Estimates(targets - critic(batch.observations), targets)
