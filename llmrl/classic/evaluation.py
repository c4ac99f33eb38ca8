"""Scores a policy on fresh episodes."""

import numpy as np

from llmrl.classic.environments import EnvLike, make_env
from llmrl.classic.neural.networks import NeuralPolicy
from llmrl.classic.result import History
from llmrl.classic.spaces import Spaces
from llmrl.classic.tabular.episodes import play
from llmrl.classic.tabular.policy import TabularPolicy
from llmrl.errors import UsageError

type Policy = TabularPolicy | NeuralPolicy


def evaluate(policy: Policy, env: EnvLike, episodes: int = 100, seed: int = 0, *, sample: bool = False) -> np.ndarray:
    """[episodes] of undiscounted returns, taking the most likely action unless `sample`. The policy is not changed."""
    if episodes < 1:
        raise UsageError(f"episodes must be at least 1, not {episodes}")
    env = make_env(env)
    policy.spaces.require_same(Spaces.of(env))
    rng, history = np.random.default_rng(seed), History()
    env.reset(seed=int(rng.integers(2**63)))
    for _ in range(episodes):
        for _step in play(env, lambda observation: policy.act(observation, rng if sample else None), history):
            pass
    return np.array(history.returns)
