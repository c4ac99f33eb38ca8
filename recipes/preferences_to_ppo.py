"""From chosen/rejected pairs to PPO: TRL trains the reward model, and llmrl trains the policy on it.

    python recipes/preferences_to_ppo.py MODEL pairs.jsonl runs/helpful

Each row has `prompt`, `chosen` and `rejected`, all as text or all as lists of messages.
"""

import argparse
import os
from pathlib import Path

# Read when huggingface_hub is first imported. TRL's trainers report their use without it.
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

import torch
from trl import RewardConfig, RewardTrainer

from llmrl import PPOConfig, PPOTrainer
from llmrl.data.files import load_rows


def train_reward_model(model, pairs, folder):
    on_gpu = torch.cuda.is_available()
    config = RewardConfig(output_dir=folder, report_to="none", save_strategy="no", use_cpu=not on_gpu, bf16=on_gpu)
    trainer = RewardTrainer(model, config, train_dataset=pairs)
    trainer.train()
    trainer.save_model(folder)
    return trainer


def main(model, pairs_file, output_dir, **ppo_options):
    reward_model = Path(output_dir, "reward_model")
    if reward_model.exists():
        raise SystemExit(f"{reward_model} already exists. Choose another output folder.")
    pairs = load_rows(str(pairs_file), wanted=("prompt", "chosen", "rejected"))
    reward_trainer = train_reward_model(model, pairs, str(reward_model))
    config = PPOConfig(
        output_dir=Path(output_dir, "ppo"), beta=0.05, critic="separate", critic_model=reward_model, **ppo_options
    )
    PPOTrainer(model, str(reward_model), config, pairs.select_columns("prompt")).train()
    return reward_trainer


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in ("model", "pairs_file", "output_dir"):
        parser.add_argument(name)
    parser.add_argument("--max_steps", type=int, help="PPO steps; one pass over the prompts if unset")
    main(**vars(parser.parse_args()))
