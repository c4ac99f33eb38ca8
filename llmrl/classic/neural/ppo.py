"""Proximal policy optimisation (Schulman et al. 2017): actor-critic that reuses each rollout within a trust region."""

from statistics import fmean

import numpy as np

from llmrl.advantages import whiten
from llmrl.classic.config import PPOConfig
from llmrl.classic.environments import EnvLike
from llmrl.classic.neural.agent import Agent
from llmrl.classic.neural.estimates import gae_estimates
from llmrl.classic.neural.networks import StochasticPolicy, ValueFunction
from llmrl.classic.neural.rollout import Collector
from llmrl.classic.neural.surrogate import improve_policy, minibatches
from llmrl.classic.result import History, Progress, Result


def ppo(
    env: EnvLike, config: PPOConfig = PPOConfig(), seed: int = 0, *, progress: Progress | None = None
) -> Result[StochasticPolicy, ValueFunction]:
    rng, history = np.random.default_rng(seed), History(progress)
    collector = Collector(env, config.num_envs, rng, history)
    agent = Agent(collector.spaces, config, rng)

    while history.total_steps < config.total_steps:
        agent.anneal(history)
        batch = collector.steps(agent.policy.choose, config.rollout_steps)
        advantages, targets = gae_estimates(agent.critic, batch, config.gamma, config.lam)
        metrics = improve_policy(agent.policy, agent.policy_optimizer, batch, whiten(advantages), config, rng)
        losses = [agent.fit_critic(*minibatch) for minibatch in minibatches((batch.observations, targets), config, rng)]
        history.add_update(**metrics, value_loss=fmean(losses))
        agent.observe(batch.observations)
    return Result(agent.policy, agent.critic.value, history)
