"""Settings, as frozen dataclasses that are checked when built. Nothing here imports torch."""

from llmrl.config.grpo import GRPOConfig
from llmrl.config.ppo import PPOConfig
from llmrl.config.training import TrainingConfig

__all__ = ["GRPOConfig", "PPOConfig", "TrainingConfig"]
