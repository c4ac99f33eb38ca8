from llmrl.config import GRPOConfig
from llmrl.trainers.trainer import Trainer


class GRPOTrainer(Trainer):
    """Group relative policy optimisation (Shao et al. 2024). `GRPOConfig.preset` selects its relatives."""

    config_class = GRPOConfig
