"""The policy update that PPO and GRPO share: several passes of the language-model trainers' loss over one batch."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from llmrl.classic.config import SurrogateConfig
from llmrl.classic.neural.networks import StochasticPolicy
from llmrl.classic.neural.optimizer import Optimizer
from llmrl.classic.neural.rollout import Transitions
from llmrl.losses import clipped_surrogate


def improve_policy(
    policy: StochasticPolicy,
    optimizer: Optimizer,
    batch: Transitions,
    advantages: Tensor,
    config: SurrogateConfig,
    rng: np.random.Generator,
) -> None:
    with torch.no_grad():
        old_logprobs = policy.distribution(batch.observations).log_prob(batch.actions)
    columns = batch.observations, batch.actions, old_logprobs, advantages
    for observations, actions, old, advantage in minibatches(columns, config, rng):
        distribution = policy.distribution(observations)
        loss = clipped_surrogate(
            distribution.log_prob(actions), old, advantage, trust_region=config.trust_region, epsilon=config.epsilon
        ).loss
        if config.entropy_coef:
            loss = loss - config.entropy_coef * distribution.entropy()
        optimizer.descend(loss.mean())


def minibatches(
    columns: tuple[Tensor, ...], config: SurrogateConfig, rng: np.random.Generator
) -> Iterator[tuple[Tensor, ...]]:
    """Every row once in each epoch, in a new order."""
    size = len(columns[0])
    for _ in range(config.epochs):
        order = torch.from_numpy(rng.permutation(size))
        for rows in order.tensor_split(min(config.num_minibatches, size)):
            yield tuple(column.index_select(0, rows) for column in columns)
