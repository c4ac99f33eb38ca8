"""RL fine-tuning for causal language models. Names are imported on first use, so `import llmrl` is instant."""

import importlib
from typing import TYPE_CHECKING, Any

from llmrl.envs import Feedback
from llmrl.errors import RunError, UsageError

if TYPE_CHECKING:
    from llmrl.algorithms.grpo import GRPOTrainer
    from llmrl.algorithms.ppo import PPOTrainer
    from llmrl.config import GRPOConfig, PPOConfig
    from llmrl.rewards.models import RewardModel
    from llmrl.rollout.generator import RolloutGenerator

__all__ = [
    "Feedback",
    "GRPOConfig",
    "GRPOTrainer",
    "PPOConfig",
    "PPOTrainer",
    "RewardModel",
    "RolloutGenerator",
    "RunError",
    "UsageError",
]

_HOMES = {
    "GRPOConfig": "config",
    "PPOConfig": "config",
    "RewardModel": "rewards.models",
    "RolloutGenerator": "rollout.generator",
    "GRPOTrainer": "algorithms.grpo",
    "PPOTrainer": "algorithms.ppo",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'llmrl' has no attribute {name!r}")
    return getattr(importlib.import_module(f"llmrl.{_HOMES[name]}"), name)
