"""From scored groups to targets, and from targets to a loss. Only this package asks which algorithm is running."""

from llmrl.algorithms.algorithm import Algorithm
from llmrl.algorithms.grpo import GRPO
from llmrl.algorithms.ppo import PPO
from llmrl.config import PPOConfig, TrainingConfig


def algorithm_for(config: TrainingConfig) -> Algorithm:
    return PPO(config) if isinstance(config, PPOConfig) else GRPO(config)
