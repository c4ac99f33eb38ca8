"""A supervised warm start with TRL's SFTTrainer, and then GRPO, on the quickstart task.

    python recipes/sft_then_grpo.py HuggingFaceTB/SmolLM2-135M-Instruct runs/warm

GRPO learns nothing until some replies earn a reward. A few worked examples teach the form of the answer first.
"""

import argparse
import os
import random
import runpy
from pathlib import Path

# Read when huggingface_hub is first imported. TRL's trainers report their use without it.
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

import torch
from datasets import Dataset
from trl import SFTConfig, SFTTrainer

from llmrl import GRPOConfig, GRPOTrainer

ADDITION = runpy.run_path(str(Path(__file__).with_name("addition.py")))


def warm_start(model, rows, folder):
    examples = [
        {"prompt": row["prompt"], "completion": [{"role": "assistant", "content": f"It is {row['total']}."}]}
        for row in rows
    ]
    on_gpu = torch.cuda.is_available()
    config = SFTConfig(
        folder, num_train_epochs=1, learning_rate=5e-5, save_strategy="no", use_cpu=not on_gpu, bf16=on_gpu
    )
    trainer = SFTTrainer(model, config, train_dataset=Dataset.from_list(examples))
    trainer.train()
    trainer.save_model(folder)


def main(model, output_dir, examples=64, held_out=200, **grpo_options):
    warm = Path(output_dir, "sft")
    if warm.exists():
        raise SystemExit(f"{warm} already exists. Choose another output folder.")
    rows = [row | {"prompt": [{"role": "user", "content": row["prompt"]}]} for row in ADDITION["questions"]()]
    random.Random(0).shuffle(rows)
    eval_rows, train_rows = rows[:held_out], rows[held_out:]
    warm_start(model, train_rows[:examples], str(warm))
    config = GRPOConfig(output_dir=Path(output_dir, "grpo"), max_completion_length=32, **grpo_options)
    GRPOTrainer(warm, ADDITION["correct"], config, train_rows, eval_rows).train()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("output_dir")
    parser.add_argument("--examples", type=int, default=64, help="supervised examples")
    parser.add_argument("--max_steps", type=int, default=20, help="GRPO steps")
    main(**vars(parser.parse_args()))
