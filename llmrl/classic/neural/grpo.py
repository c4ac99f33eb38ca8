"""Group relative policy optimisation (Shao et al. 2024): PPO whose baseline is other episodes from the same start."""

import numpy as np
from torch import Tensor

from llmrl.advantages import group_relative, returns_to_go
from llmrl.classic.config import GRPOConfig
from llmrl.classic.environments import EnvLike
from llmrl.classic.neural.networks import StochasticPolicy, initial_policy
from llmrl.classic.neural.optimizer import Optimizer
from llmrl.classic.neural.rollout import Collector, Transitions
from llmrl.classic.neural.surrogate import improve_policy
from llmrl.classic.result import History, Progress, Result


def grpo(
    env: EnvLike, config: GRPOConfig = GRPOConfig(), seed: int = 0, *, progress: Progress | None = None
) -> Result[StochasticPolicy, None]:
    """A reset seed plays the part of the prompt, and an episode that of a completion."""
    rng, history = np.random.default_rng(seed), History(progress)
    collector = Collector(env, config.groups_per_update * config.group_size, rng, history)
    policy = initial_policy(collector.spaces, config, rng)
    optimizer = Optimizer(policy, config.learning_rate, config)

    while history.total_steps < config.total_steps:
        optimizer.anneal(history)
        batch = collector.episodes(policy.choose, config.group_size)
        advantages = group_advantages(batch, config)
        history.add_update(**improve_policy(policy, optimizer, batch, advantages, config, rng))
        if advantages.any():  # new statistics change the policy too, and tied groups give no reason to
            policy.observe(batch.observations)
    return Result(policy, None, history)


def group_advantages(batch: Transitions, config: GRPOConfig) -> Tensor:
    """[steps]: every action gets its episode's return, standardised within the group."""
    returns = returns_to_go(batch.rewards, batch.ends, config.gamma)[batch.episode_starts()]
    advantages = group_relative(returns.view(-1, config.group_size))
    return advantages.flatten().float().repeat_interleave(batch.episode_lengths())
