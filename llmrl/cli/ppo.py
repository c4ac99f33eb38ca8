"""llmrl ppo"""

from llmrl.cli.training import train
from llmrl.config import PPOConfig


def main(argv: list[str]) -> None:
    train("ppo", PPOConfig, argv)
