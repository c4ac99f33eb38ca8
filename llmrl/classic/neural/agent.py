"""A policy and a critic that learn side by side, each at its own rate."""

import numpy as np
from torch import Tensor

from llmrl.classic.config import CriticConfig
from llmrl.classic.neural.networks import Critic, initial_policy
from llmrl.classic.neural.optimizer import Optimizer
from llmrl.classic.result import History
from llmrl.classic.spaces import Spaces
from llmrl.losses import value_loss


class Agent:
    def __init__(self, spaces: Spaces, config: CriticConfig, rng: np.random.Generator) -> None:
        self.policy, self.critic = initial_policy(spaces, config, rng), Critic.initial(spaces, config, rng)
        self.policy_optimizer = Optimizer(self.policy, config.learning_rate, config)
        self._critic_optimizer = Optimizer(self.critic, config.value_learning_rate, config)

    def anneal(self, history: History) -> None:
        self.policy_optimizer.anneal(history)
        self._critic_optimizer.anneal(history)

    def fit_critic(self, observations: Tensor, targets: Tensor) -> float:
        """One gradient step on half the squared error. Returns that loss."""
        values = self.critic(observations)
        errors, _ = value_loss(values, values.detach(), targets)
        loss = errors.mean()
        self._critic_optimizer.descend(loss)
        return loss.item()

    def observe(self, observations: Tensor) -> None:
        self.policy.observe(observations)
        self.critic.observe(observations)
