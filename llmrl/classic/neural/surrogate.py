"""The policy update that PPO and GRPO share: several passes of the language-model trainers' loss over one batch."""

from collections.abc import Iterator
from itertools import pairwise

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
        old_logprobs, _ = policy.score(batch.observations, batch.actions)
    columns = batch.observations, batch.actions, old_logprobs, advantages
    for observations, actions, old, advantage in minibatches(columns, config, rng):
        logprobs, entropy = policy.score(observations, actions, with_entropy=config.entropy_coef > 0)
        surrogate = clipped_surrogate(
            logprobs, old, advantage, trust_region=config.trust_region, epsilon=config.epsilon
        )
        loss = surrogate.loss - config.entropy_coef * entropy if config.entropy_coef else surrogate.loss
        optimizer.descend(loss.mean())


def minibatches(
    columns: tuple[Tensor, ...], config: SurrogateConfig, rng: np.random.Generator
) -> Iterator[tuple[Tensor, ...]]:
    """Every row once in each epoch, in a new order."""
    size, arrays = len(columns[0]), [column.numpy() for column in columns]
    cuts = np.cumsum([0, *map(len, np.array_split(arrays[0], min(config.num_minibatches, size)))])
    for _ in range(config.epochs):
        order = rng.permutation(size)
        for start, stop in pairwise(cuts):
            yield tuple(torch.from_numpy(array.take(order[start:stop], 0)) for array in arrays)
