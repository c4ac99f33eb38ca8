"""The policy update that PPO and GRPO share: several passes of the language-model trainers' loss over one batch."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import torch
from torch import Tensor

from llmrl.classic.config import SurrogateConfig
from llmrl.classic.neural.networks import StochasticPolicy
from llmrl.classic.neural.optimizer import Optimizer
from llmrl.classic.neural.rollout import Transitions
from llmrl.losses import clipped_surrogate, k3


def improve_policy(
    policy: StochasticPolicy,
    optimizer: Optimizer,
    batch: Transitions,
    advantages: Tensor,
    config: SurrogateConfig,
    rng: np.random.Generator,
) -> dict[str, float]:
    """Returns how far the policy moved, measured on the whole batch."""
    surrogate = partial(clipped_surrogate, trust_region=config.trust_region, epsilon=config.epsilon)
    with torch.no_grad():
        before = policy.distribution(batch.observations)
        old_logprobs, entropy = before.log_prob(batch.actions), before.entropy()

    # When all advantages are 0 there is nothing to learn, and Adam's momentum would still move the weights.
    if advantages.any() or config.entropy_coef:
        columns = batch.observations, batch.actions, old_logprobs, advantages
        for observations, actions, old, advantage in minibatches(columns, config, rng):
            distribution = policy.distribution(observations)
            loss = surrogate(distribution.log_prob(actions), old, advantage).loss
            if config.entropy_coef:
                loss = loss - config.entropy_coef * distribution.entropy()
            optimizer.descend(loss.mean())

    with torch.no_grad():
        logprobs = policy.distribution(batch.observations).log_prob(batch.actions)
    final = surrogate(logprobs, old_logprobs, advantages)
    return {
        "kl": k3(old_logprobs, logprobs).mean().item(),
        "clip_fraction": (final.clipped_low | final.clipped_high).float().mean().item(),
        "entropy": entropy.mean().item(),
    }


def minibatches(
    columns: tuple[Tensor, ...], config: SurrogateConfig, rng: np.random.Generator
) -> Iterator[tuple[Tensor, ...]]:
    """Every row once in each epoch, in a new order."""
    size = len(columns[0])
    for _ in range(config.epochs):
        order = torch.from_numpy(rng.permutation(size))
        for rows in order.tensor_split(min(config.num_minibatches, size)):
            yield tuple(column.index_select(0, rows) for column in columns)
