"""From scored groups to targets, and from targets to a loss. Only this package asks which algorithm is running."""

from llmrl.algorithms.algorithm import Algorithm, Setup
from llmrl.algorithms.grpo import GRPO
from llmrl.algorithms.ppo import PPO
from llmrl.config import PPOConfig, TrainingConfig


def algorithm_for(config: TrainingConfig, setup: Setup | None = None) -> Algorithm:
    setup = setup or Setup()
    return PPO(config, setup) if isinstance(config, PPOConfig) else GRPO(config, setup)
