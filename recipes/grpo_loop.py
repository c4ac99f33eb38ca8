"""GRPO as a loop of your own, on the quickstart task: python recipes/grpo_loop.py"""

import random

import torch
from addition import correct, questions

from llmrl import GRPOConfig, Session, Target


def grpo_step(session, rows, reward):
    targets, rewards = [], []
    for row, group in zip(rows, session.sample(rows)):
        scores = torch.tensor([reward(row, episode) for episode in group], dtype=torch.float64)
        advantages = (scores - scores.mean()) / (scores.std() + 1e-4)
        targets += [Target(episode, advantage) for episode, advantage in zip(group, advantages)]
        rewards.append(scores)
    return {"reward": float(torch.cat(rewards).mean()), **session.forward_backward(targets), **session.optim_step()}


def is_right(row, episode):
    return correct([episode.text], [row["total"]], [episode.truncated])[0]


if __name__ == "__main__":
    config = GRPOConfig(
        system_prompt="Answer briefly.", max_completion_length=32, max_steps=70, lr_scheduler_type="linear"
    )
    session = Session("HuggingFaceTB/SmolLM2-135M-Instruct", config)
    rows = random.Random(0).sample(questions(), 200 + 8 * config.max_steps)
    held_out, rows = rows[:200], rows[200:]
    for step in range(config.max_steps):
        print(f"step {step + 1}: reward {grpo_step(session, rows[8 * step :][:8], is_right)['reward']:.3f}")
    replies = session.sample(held_out, num_generations=1, temperature=0)
    print(
        f"{sum(is_right(row, reply) for row, (reply,) in zip(held_out, replies)) / 200:.1%} of held-out sums are right."
    )
    session.save_model("runs/grpo_loop")
