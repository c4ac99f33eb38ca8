"""Advantage actor-critic (Mnih et al. 2016): one gradient step for each short rollout, judged by a critic."""

import numpy as np

from llmrl.classic.config import ActorCriticConfig
from llmrl.classic.environments import EnvLike
from llmrl.classic.neural.agent import Agent
from llmrl.classic.neural.estimates import Estimates, gae_estimates, n_step_estimates
from llmrl.classic.neural.networks import Critic, StochasticPolicy, ValueFunction
from llmrl.classic.neural.rollout import Collector, Transitions
from llmrl.classic.result import History, Progress, Result


def actor_critic(
    env: EnvLike, config: ActorCriticConfig = ActorCriticConfig(), seed: int = 0, *, progress: Progress | None = None
) -> Result[StochasticPolicy, ValueFunction]:
    rng, history = np.random.default_rng(seed), History(progress)
    collector = Collector(env, config.num_envs, rng, history)
    agent = Agent(collector.spaces, config, rng)

    while history.total_steps < config.total_steps:
        agent.anneal(history)
        batch = collector.steps(agent.policy.choose, config.rollout_steps)
        advantages, targets = _estimates(agent.critic, batch, config)
        distribution = agent.policy.distribution(batch.observations)
        logprobs, entropy = distribution.log_prob(batch.actions), distribution.entropy()
        agent.policy_optimizer.descend(-(logprobs * advantages + config.entropy_coef * entropy).mean())
        value_loss = agent.fit_critic(batch.observations, targets)
        history.add_update(entropy=entropy.mean().item(), value_loss=value_loss)
        agent.observe(batch.observations)
    return Result(agent.policy, agent.critic.value, history)


def _estimates(critic: Critic, batch: Transitions, config: ActorCriticConfig) -> Estimates:
    if config.advantage == "n_step":
        return n_step_estimates(critic, batch, config.gamma, config.n_steps)
    return gae_estimates(critic, batch, config.gamma, config.lam if config.advantage == "gae" else 0.0)
