"""RL fine-tuning for causal language models. Names are imported on first use, so `import llmrl` is instant."""

lazy from llmrl.config import GRPOConfig, PPOConfig
lazy from llmrl.envs import Feedback
lazy from llmrl.errors import RunError, UsageError
lazy from llmrl.rewards.models import RewardModel
lazy from llmrl.rollout.generator import RolloutGenerator
lazy from llmrl.session import Session
lazy from llmrl.trainers.grpo import GRPOTrainer
lazy from llmrl.trainers.ppo import PPOTrainer
lazy from llmrl.types import Episode, Target

__all__ = [
    "Episode",
    "Feedback",
    "GRPOConfig",
    "GRPOTrainer",
    "PPOConfig",
    "PPOTrainer",
    "RewardModel",
    "RolloutGenerator",
    "RunError",
    "Session",
    "Target",
    "UsageError",
]
