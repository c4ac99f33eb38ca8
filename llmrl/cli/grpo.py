"""llmrl grpo"""

from llmrl.cli.training import train
from llmrl.config import GRPOConfig


def main(argv: list[str]) -> None:
    train("grpo", GRPOConfig, argv)
