"""Gradients on an MDP small enough to list every episode, so that their means and variances are exact."""

from itertools import product
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from llmrl.advantages import returns_to_go
from llmrl.classic import MDP, History, PPOConfig, ReinforceConfig
from llmrl.classic.neural.estimates import gae_estimates
from llmrl.classic.neural.networks import CategoricalPolicy
from llmrl.classic.neural.reinforce import reinforce_loss
from llmrl.classic.neural.rollout import Collector, Transitions
from llmrl.classic.neural.surrogate import improve_policy
from llmrl.classic.spaces import Spaces

GAMMA, END = 0.7, 3
CONFIG = ReinforceConfig(gamma=GAMMA, discount_gradient=True)
FEATURES = torch.eye(4)
# States only move up, so an episode has three steps at most.
TRANSITIONS = torch.tensor(
    [
        [[0, 0.7, 0.2, 0.1], [0, 0.2, 0.5, 0.3]],
        [[0, 0, 0.9, 0.1], [0, 0, 0.4, 0.6]],
        [[0, 0, 0, 1], [0, 0, 0, 1]],
        [[0, 0, 0, 0], [0, 0, 0, 0]],
    ]
)
REWARDS = torch.tensor([[1.0, 2], [4, 1], [2, 5], [0, 0]])


@pytest.fixture
def policy():
    policy = CategoricalPolicy(Spaces([4], True, 2), hidden_sizes=[], normalize=False)
    torch.nn.init.normal_(policy.layers[0].weight, std=0.5, generator=torch.Generator().manual_seed(0))
    return policy


def true_values(policy):
    probabilities = policy(FEATURES).softmax(-1)
    transitions = torch.einsum("sa,sat->st", probabilities, TRANSITIONS)
    return torch.linalg.solve(torch.eye(4) - GAMMA * transitions, (probabilities * REWARDS).sum(-1))


def gradient(objective, policy):
    return torch.nn.utils.parameters_to_vector(torch.autograd.grad(objective, list(policy.parameters())))


def all_episodes(policy):
    """(probability, batch) for each possible episode."""
    for path in ([0], [0, 1], [0, 2], [0, 1, 2]):
        states, next_states = torch.tensor(path), torch.tensor([*path[1:], END])
        for choice in product(range(2), repeat=len(path)):
            actions, ends = torch.tensor(choice), next_states == END
            chances = policy(FEATURES).softmax(-1)[states, actions] * TRANSITIONS[states, actions, next_states]
            batch = Transitions(FEATURES[states], actions, REWARDS[states, actions], FEATURES[next_states], ends, ends)
            yield chances.prod().detach(), batch


def moments(policy, estimate):
    """The mean and total variance of a one-episode gradient estimate."""
    chances, gradients = map(torch.stack, zip(*((chance, estimate(batch)) for chance, batch in all_episodes(policy))))
    mean = chances @ gradients
    return mean, chances @ (gradients - mean).square().sum(-1)


def reinforce_gradient(policy, batch, config=CONFIG, baseline=None):
    advantages = returns_to_go(batch.rewards, batch.ends, GAMMA)
    if baseline is not None:
        advantages = gae_estimates(lambda features: features @ baseline, batch, GAMMA, lam=1.0).advantages
    return gradient(-reinforce_loss(policy, batch, advantages, config), policy)


def test_the_mean_gradient_is_exact_only_with_the_discount_factor(policy):
    exact = gradient(true_values(policy)[0], policy)
    torch.testing.assert_close(moments(policy, lambda batch: reinforce_gradient(policy, batch))[0], exact)
    usual, _ = moments(policy, lambda batch: reinforce_gradient(policy, batch, ReinforceConfig(gamma=GAMMA)))
    assert (usual - exact).norm() > 0.2 * exact.norm()


def test_a_baseline_keeps_the_mean_and_lowers_the_variance(policy):
    mean, variance = moments(policy, lambda batch: reinforce_gradient(policy, batch))
    values = true_values(policy).detach()
    baseline_mean, baseline_variance = moments(policy, lambda batch: reinforce_gradient(policy, batch, baseline=values))
    torch.testing.assert_close(baseline_mean, mean)
    assert baseline_variance < variance / 4


@pytest.mark.parametrize("trust_region", ["clip", "none"])
def test_the_surrogates_gradient_at_the_old_policy_is_exact(policy, trust_region):
    def surrogate_gradient(batch):
        steps, losses = len(batch.rewards), []
        advantages = returns_to_go(batch.rewards, batch.ends, GAMMA) * GAMMA ** torch.arange(steps)
        config = PPOConfig(trust_region=trust_region, epochs=1, num_minibatches=1)
        recorder = SimpleNamespace(descend=losses.append)
        improve_policy(policy, recorder, batch, advantages, config, np.random.default_rng(0))
        return gradient(-losses[0] * steps, policy)

    torch.testing.assert_close(moments(policy, surrogate_gradient)[0], gradient(true_values(policy)[0], policy))


def test_sampled_batches_have_that_mean_too(policy):
    mdp = MDP.from_arrays(TRANSITIONS.numpy(), REWARDS.numpy(), terminal=[END], start=[1, 0, 0, 0])
    collector = Collector(mdp, 100, np.random.default_rng(0), History())
    estimates = torch.stack([reinforce_gradient(policy, collector.episodes(policy.choose)) for _ in range(100)])
    error = estimates.mean(0) - gradient(true_values(policy)[0], policy)
    assert (error.abs() <= 4 * estimates.std(0) / 10).all()
