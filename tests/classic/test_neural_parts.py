import gymnasium as gym
import numpy as np
import pytest
import torch
from scipy import stats

from llmrl.classic import DQNConfig, GRPOConfig, History, PPOConfig, make_env
from llmrl.classic.neural.dqn import ReplayBuffer, q_targets
from llmrl.classic.neural.estimates import gae_estimates, n_step_estimates
from llmrl.classic.neural.grpo import group_advantages
from llmrl.classic.neural.networks import CategoricalPolicy, Critic, GaussianPolicy
from llmrl.classic.neural.normalizer import Normalizer
from llmrl.classic.neural.optimizer import Optimizer
from llmrl.classic.neural.rollout import Collector, Lookahead, Transitions
from llmrl.classic.spaces import Spaces
from llmrl.errors import RunError

CARTPOLE = Spaces([4], False, 2)


def random_actions(features, rng):
    return rng.integers(2, size=len(features))


@pytest.fixture
def collector():
    # With this limit some episodes terminate and some time out.
    return Collector(make_env("CartPole-v1", max_episode_steps=15), 4, np.random.default_rng(0), History())


@pytest.fixture
def critic():
    return Critic.initial(CARTPOLE, PPOConfig(), np.random.default_rng(0))


def test_stored_transitions_equal_those_from_stepping_each_copy_by_hand(collector):
    batches = [collector.steps(random_actions, 25) for _ in range(2)]
    for copy, seed in enumerate(np.random.default_rng(0).integers(2**63, size=4).tolist()):
        env = gym.make("CartPole-v1", max_episode_steps=15)
        observation, _ = env.reset(seed=seed)
        for batch in batches:
            for step in range(25):
                row = Transitions(*(column[copy * 25 + step].tolist() for column in batch))
                following, reward, terminated, truncated, _ = env.step(row.actions)
                ends = terminated or truncated or step == 24
                assert row == (observation.tolist(), row.actions, reward, following.tolist(), terminated, ends)
                observation = env.reset()[0] if terminated or truncated else following
    assert 0 < batches[0].terminated.sum() < batches[0].ends.sum() - 4


def test_a_group_shares_its_start_and_is_its_own_baseline(collector):
    batch = collector.episodes(lambda features, rng: (rng.random(len(features)) < 0.8).astype(int), group_size=2)
    starts, lengths = batch.observations[batch.episode_starts()].tolist(), batch.episode_lengths()
    assert starts[0] == starts[1] != starts[2] == starts[3]
    signs = (lengths - lengths[[1, 0, 3, 2]]).sign()
    assert signs.any()
    expected = (signs / 2**0.5).repeat_interleave(lengths)
    torch.testing.assert_close(group_advantages(batch, GRPOConfig(group_size=2)), expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("n", [1, 3, 500])
def test_n_step_targets_equal_the_formula(collector, critic, n):
    batch, expected = collector.steps(random_actions, 25), []
    for first in range(100):
        last = next(row for row in range(first, 100) if batch.ends[row] or row == first + n - 1)
        tail = 0 if batch.terminated[last] else critic.value(batch.next_observations[last].numpy())
        expected.append(sum(0.9**k for k in range(last - first + 1)) + 0.9 ** (last - first + 1) * tail)
    advantages, targets = n_step_estimates(critic, batch, 0.9, n)
    torch.testing.assert_close(targets, torch.tensor(expected))
    torch.testing.assert_close(advantages, targets - critic(batch.observations))


def test_the_td_target_carries_no_gradient(collector, critic):
    batch = collector.steps(random_actions, 25)
    advantages, targets = gae_estimates(critic, batch, 0.9, lam=0.0)
    torch.testing.assert_close(targets, batch.rewards + 0.9 * critic(batch.next_observations) * ~batch.terminated)
    assert not advantages.requires_grad and not targets.requires_grad


@pytest.mark.parametrize(("double", "expected"), [(False, [5, 1]), (True, [2, 1])])
def test_dqn_targets(double, expected):
    batch = Lookahead(None, None, rewards=torch.ones(2), discounts=torch.tensor([0.5, 0]), reached=None)
    online, target = torch.tensor([[1.0, 0]] * 2), torch.tensor([[2.0, 8]] * 2)
    config = DQNConfig(double=double)
    assert q_targets(lambda _: online, lambda _: target, batch, config).tolist() == expected


def test_replay_keeps_the_latest_transitions():
    replay, added = ReplayBuffer(5), 0
    for size in (3, 4, 12):
        replay.add(Lookahead(*[torch.arange(added, added + size)] * 5))
        added += size
        assert set(replay.sample(200, np.random.default_rng(0)).rewards.tolist()) == set(range(added)[-5:])


def test_running_statistics_equal_those_of_all_the_data():
    data, normalizer = torch.from_numpy(np.random.default_rng(0).normal(50, 3, (30, 2))).float(), Normalizer(2)
    for part in data.split([1, 9, 20]):
        normalizer.observe(part)
    torch.testing.assert_close(normalizer(data), (data - data.mean(0)) / data.std(0, correction=0), atol=1e-4, rtol=0)


def test_categorical_samples_follow_their_scores():
    policy, chances = CategoricalPolicy(Spaces([1], False, 3), [], False), np.array([0.1, 0.3, 0.6])
    policy.layers[-1].bias.data[:] = torch.tensor(chances).log()
    actions = policy.choose(np.zeros((20_000, 1), np.float32), np.random.default_rng(0))
    np.testing.assert_allclose(np.bincount(actions) / 20_000, chances, atol=0.01)
    distribution = policy.distribution(torch.zeros(3, 1))
    logprobs, entropy = distribution.log_prob(torch.arange(3)), distribution.entropy()
    assert logprobs.exp().tolist() == pytest.approx(chances)
    assert entropy[0].item() == pytest.approx(stats.entropy(chances))


def test_gaussian_samples_follow_their_scores_and_only_the_environment_sees_them_clipped():
    policy, normal = GaussianPolicy(Spaces([1], False, 2, [[-2, -2], [2, 2]]), [], False), stats.norm([3, 0], [0.5, 2])
    policy.layers[-1].bias.data[:] = torch.tensor([3, 0])
    policy.log_std.data += torch.tensor([0.5, 2]).log()
    actions = policy.choose(np.zeros((20_000, 1), np.float32), np.random.default_rng(0))
    np.testing.assert_allclose([actions.mean(0), actions.std(0)], [normal.mean(), normal.std()], atol=0.04)
    distribution = policy.distribution(torch.zeros(5, 1))
    logprobs, entropy = distribution.log_prob(torch.from_numpy(actions[:5])), distribution.entropy()
    assert logprobs.tolist() == pytest.approx(normal.logpdf(actions[:5]).sum(-1), rel=1e-5)
    assert entropy[0].item() == pytest.approx(normal.entropy().sum())
    assert policy.act([0.0]).tolist() == [2, 0]


@pytest.mark.parametrize(("anneal", "expected"), [(True, 0.005), (False, 0.02)])
def test_the_learning_rate_falls_with_the_steps_taken(critic, anneal, expected):
    optimizer = Optimizer(critic, 0.02, PPOConfig(total_steps=100, anneal=anneal))
    optimizer.anneal(History(total_steps=75))
    optimizer.descend(-1000 * critic.layers[-1].bias.sum())
    # Adam's first step is as long as its learning rate.
    assert critic.layers[-1].bias.item() == pytest.approx(expected, rel=1e-3)
    assert critic.layers[-1].bias.grad.item() == pytest.approx(-PPOConfig().max_grad_norm)


def test_a_gradient_that_is_not_finite_never_reaches_the_weights(critic):
    with pytest.raises(RunError, match="not finite"):
        Optimizer(critic, 0.02, PPOConfig()).descend(torch.inf * critic(torch.ones(1, 4)).sum())
    assert all(parameter.isfinite().all() for parameter in critic.parameters())
