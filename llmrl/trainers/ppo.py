from llmrl.config import PPOConfig
from llmrl.trainers.trainer import Trainer


class PPOTrainer(Trainer):
    """Proximal policy optimisation (Schulman et al. 2017) with a token-level critic and GAE."""

    config_class = PPOConfig
