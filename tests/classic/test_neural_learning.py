import gymnasium as gym
import numpy as np
import pytest
import torch

from llmrl import classic
from llmrl.classic import MDP, ActorCriticConfig, DQNConfig, GRPOConfig, PPOConfig, ReinforceConfig
from llmrl.errors import RunError, UsageError

# Small batches, so that a few hundred steps are enough to learn from.
QUICK = {
    "reinforce": (classic.reinforce, ReinforceConfig, {}),
    "baseline": (classic.reinforce, ReinforceConfig, {"baseline": True}),
    "one_step": (classic.actor_critic, ActorCriticConfig, {"advantage": "one_step", "rollout_steps": 2}),
    "n_step": (classic.actor_critic, ActorCriticConfig, {"advantage": "n_step", "rollout_steps": 4, "n_steps": 2}),
    "gae": (classic.actor_critic, ActorCriticConfig, {"rollout_steps": 4}),
    "ppo": (classic.ppo, PPOConfig, {"rollout_steps": 8, "epochs": 4, "num_minibatches": 2}),
    "grpo": (classic.grpo, GRPOConfig, {"epochs": 2, "num_minibatches": 1}),
    "dqn": (
        classic.dqn,
        DQNConfig,
        {"rollout_steps": 16, "gradient_steps": 8, "target_update_interval": 8, "learning_starts": 0},
    ),
}
POLICY_GRADIENTS = [name for name in QUICK if name != "dqn"]


def train(name, env, steps, seed=0, **settings):
    learn, config, quick = QUICK[name]
    return learn(env, config(**{"total_steps": steps, "hidden_sizes": (16,), **quick, **settings}), seed)


class Mirror(gym.Env):
    """One step, in which the best action equals the observation."""

    observation_space = action_space = gym.spaces.Box(-3, 3, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.shown = self.np_random.choice([-0.5, 0.5], 1).astype(np.float32)
        return self.shown, {}

    def step(self, action):
        assert action in self.action_space
        return self.shown, -float((action - self.shown)[0] ** 2), True, False, {}


@pytest.mark.parametrize("name", QUICK)
@pytest.mark.long
def test_a_delayed_reward_is_found(name):
    # Action 0 takes 0.3 and stops. Action 1, then 0, then 1 earns 3; a wrong turn earns nothing.
    rewards = [[0.3, 0], [0, 0], [0, 3], [0, 0]]
    mdp = MDP.from_arrays(np.eye(4)[[[3, 1], [2, 3], [3, 3], [3, 3]]], rewards, terminal=[3], start=[1, 0, 0, 0])
    result = train(name, mdp, 2500, learning_rate=0.01)
    assert classic.evaluate(result.policy, mdp, episodes=1) == [3]
    assert np.mean(result.history.returns[-50:]) > 2


@pytest.mark.parametrize("name", POLICY_GRADIENTS)
@pytest.mark.long
def test_continuous_actions(name):
    policy = train(name, Mirror(), 4000, learning_rate=0.005).policy
    assert [policy.act([shown])[0] for shown in (-0.5, 0.5)] == pytest.approx([-0.5, 0.5], abs=0.2)


class Dial(gym.Env):
    """One step, in which the best action is `best`. Missing it by `unit` costs 1."""

    observation_space = gym.spaces.Discrete(1)

    def __init__(self, space, best, unit):
        self.action_space, self.best, self.unit = space, np.array(best), np.array(unit)

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        assert action.dtype == self.action_space.dtype
        assert ((self.action_space.low <= action) & (action <= self.action_space.high)).all()
        return 0, -float((((action - self.best) / self.unit) ** 2).sum()), True, False, {}


LARGEST = float(np.finfo(np.float32).max)


@pytest.mark.parametrize(
    ("name", "low", "high", "dtype", "best", "unit"),
    [
        *((name, [100], [200], np.float32, [120], [25]) for name in ("ppo", "grpo", "baseline", "gae")),
        ("ppo", [-0.003, -9000, 7], [0.001, -1000, 7], np.float32, [0, -6000, 7], [0.001, 2000, 1]),
        ("ppo", [100, -np.inf, -LARGEST], [np.inf, -50, LARGEST], np.float32, [102, -52, 1], [1, 1, 1]),
        ("ppo", [1e9 + 0.1], [1e9 + 0.5], np.float64, [1e9 + 0.4], [0.1]),
    ],
)
@pytest.mark.long
def test_actions_are_learned_within_any_bounds(name, low, high, dtype, best, unit, tmp_path):
    env = Dial(gym.spaces.Box(np.array(low, dtype), np.array(high, dtype), dtype=dtype), best, unit)
    classic.save_policy(train(name, env, 1500, learning_rate=0.02).policy, tmp_path)
    np.testing.assert_allclose((classic.load_policy(tmp_path).act(0) - env.best) / env.unit, 0, atol=0.35)


@pytest.mark.parametrize("name", ["baseline", "one_step", "n_step", "gae", "ppo", "dqn"])
@pytest.mark.long
def test_a_time_limit_bootstraps(name, endless_reward):
    fast = {"learning_rate" if name == "dqn" else "value_learning_rate": 0.1}
    assert train(name, endless_reward, 3000, gamma=0.9, **fast).values(0) == pytest.approx(10, abs=0.2)


@pytest.mark.parametrize("name", ["reinforce", "gae", "ppo", "grpo"])
@pytest.mark.long
def test_an_entropy_bonus_keeps_the_worse_action_alive(name):
    bandit = classic.random_walk(1)
    plain, bonus = (train(name, bandit, 800, learning_rate=0.03, entropy_coef=c).history for c in (0, 3))
    assert np.mean(bonus.returns[-200:]) < 0.8 < np.mean(plain.returns[-200:])


def test_only_clipping_stops_a_long_update():
    def chance_of_the_better_action(trust_region):
        settings = {"epochs": 100, "learning_rate": 0.003, "trust_region": trust_region}
        return train("ppo", classic.random_walk(1), 1, **settings).policy(torch.eye(3)[1]).softmax(-1)[1]

    assert 0.59 < chance_of_the_better_action("clip") < 0.8 < chance_of_the_better_action("none")


@pytest.mark.long
def test_ppo_learns_cartpole():
    policy = classic.ppo("CartPole-v1", PPOConfig(total_steps=12_000)).policy
    assert classic.evaluate(policy, "CartPole-v1", episodes=5).mean() > 200


@pytest.mark.parametrize(
    ("name", "env"), [*((name, "CartPole-v1") for name in QUICK), ("ppo", "Pendulum-v1"), ("grpo", "FrozenLake-v1")]
)
def test_the_seed_decides_the_run_and_global_generators_are_left_alone(name, env):
    state = torch.get_rng_state()
    first, again, other = (train(name, env, 1700 if env == "Pendulum-v1" else 400, seed) for seed in (1, 1, 2))
    assert first.history == again.history != other.history
    torch.testing.assert_close(first.policy.state_dict(), again.policy.state_dict(), atol=0, rtol=0)
    assert torch.equal(torch.get_rng_state(), state)


def test_observation_statistics_are_saved_and_frozen(tmp_path):
    policy = train("ppo", "Pendulum-v1", 256).policy
    classic.save_policy(policy, tmp_path)
    loaded = classic.load_policy(tmp_path)
    returns = [classic.evaluate(each, "Pendulum-v1", 2, sample=True).tolist() for each in (policy, loaded)]
    assert returns[0] == returns[1]
    assert loaded.normalizer.count == 256
    torch.testing.assert_close(loaded.state_dict(), classic.load_policy(tmp_path).state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf, 1e30])
@pytest.mark.parametrize("name", ["ppo", "grpo", "dqn"])
def test_observations_that_are_not_finite_stop_the_run(name, value):
    env = gym.wrappers.TransformObservation(gym.make("CartPole-v1"), lambda each: [*each[1:], value], None)
    with pytest.raises(RunError, match=r"observation .* is not finite"):
        train(name, env, 1)
    with pytest.raises(RunError, match=r"observation .* is not finite"):
        classic.evaluate(train(name, "CartPole-v1", 1).policy, env)


def test_dqn_refuses_continuous_actions():
    with pytest.raises(UsageError, match="discrete actions"):
        classic.dqn("Pendulum-v1")
