"""REINFORCE (Williams 1992): raise each action's log-probability in proportion to the return that followed."""

import numpy as np
import torch
from torch import Tensor

from llmrl.advantages import returns_to_go
from llmrl.classic.config import ReinforceConfig
from llmrl.classic.environments import EnvLike
from llmrl.classic.neural.agent import Agent
from llmrl.classic.neural.estimates import gae_estimates
from llmrl.classic.neural.networks import StochasticPolicy, ValueFunction
from llmrl.classic.neural.rollout import Collector, Transitions
from llmrl.classic.result import History, Progress, Result


def reinforce(
    env: EnvLike, config: ReinforceConfig = ReinforceConfig(), seed: int = 0, *, progress: Progress | None = None
) -> Result[StochasticPolicy, ValueFunction | None]:
    """With `config.baseline`, the learned value also stands in for what a time limit cut off."""
    rng, history = np.random.default_rng(seed), History(progress)
    collector = Collector(env, config.episodes_per_update, rng, history)
    agent = Agent(collector.spaces, config, rng)

    while history.total_steps < config.total_steps:
        agent.anneal(history)
        batch = collector.episodes(agent.policy.choose)
        metrics = {"entropy": agent.policy.distribution(batch.observations).entropy().mean().item()}
        if config.baseline:
            advantages, returns = gae_estimates(agent.critic, batch, config.gamma, lam=1.0)
            metrics["value_loss"] = agent.fit_critic(batch.observations, returns)
        else:
            advantages = returns_to_go(batch.rewards, batch.ends, config.gamma)
        agent.policy_optimizer.descend(reinforce_loss(agent.policy, batch, advantages, config))
        history.add_update(**metrics)
        agent.observe(batch.observations)
    return Result(agent.policy, agent.critic.value if config.baseline else None, history)


def reinforce_loss(policy: StochasticPolicy, batch: Transitions, advantages: Tensor, config: ReinforceConfig) -> Tensor:
    """Summed over steps and averaged over episodes. With `discount_gradient`, its mean gradient is exactly -J's."""
    lengths = batch.episode_lengths()
    if config.discount_gradient:
        time = torch.arange(len(advantages)) - batch.episode_starts().repeat_interleave(lengths)
        advantages = advantages * config.gamma**time
    distribution = policy.distribution(batch.observations)
    logprobs, entropy = distribution.log_prob(batch.actions), distribution.entropy()
    return -(logprobs * advantages + config.entropy_coef * entropy).sum() / len(lengths)
