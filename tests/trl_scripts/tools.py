"""An agent with a tool, as TRL's users write it: tools.py MODEL DATA.jsonl"""

import sys

from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer


def add(a: int, b: int) -> int:
    """Adds two integers.

    Args:
        a: The first.
        b: The second.
    """
    return a + b


def answer_reward(completions, answer, **kwargs):
    return [float(gold.split()[-1] in turns[-1]["content"]) for turns, gold in zip(completions, answer)]


def brevity_reward(completion_ids, **kwargs):
    return [-len(ids) / 100 for ids in completion_ids]


model_name, data_file = sys.argv[1:]
dataset = Dataset.from_json(data_file, cache_dir="cache")
trainer = GRPOTrainer(
    model=model_name,
    tools=[add],
    reward_funcs=[answer_reward, brevity_reward],
    train_dataset=dataset.map(lambda row: {"prompt": [{"role": "user", "content": row["question"]}]}),
    args=GRPOConfig(
        "outputs/tools",
        use_cpu=True,
        max_steps=1,
        max_completion_length=16,
        max_tool_calling_iterations=2,
        reward_weights=[1.0, 0.5],
        chat_template_kwargs={"enable_thinking": False},
    ),
)
trainer.train()
trainer.save_model("outputs/tools")
