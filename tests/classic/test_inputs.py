import math
from dataclasses import dataclass, replace
from typing import Literal

import gymnasium as gym
import numpy as np
import pytest

from llmrl import classic
from llmrl.classic import DQNConfig, GRPOConfig, MonteCarloConfig, PPOConfig, TDControlConfig, make_env
from llmrl.config.options import Checked, option
from llmrl.errors import RunError, UsageError


def with_spaces(**spaces):
    env = gym.make("CartPole-v1")
    for name, space in spaces.items():
        setattr(env, name, space)
    return env


@pytest.mark.parametrize(
    ("learn", "env", "message"),
    [
        (classic.ppo, "CartPol-v1", "Did you mean: `CartPole`"),
        (classic.ppo, gym.make_vec("CartPole-v1", 2), "one gymnasium.Env"),
        (classic.ppo, with_spaces(action_space=gym.spaces.MultiBinary(2)), "actions must be"),
        (classic.ppo, with_spaces(action_space=gym.spaces.Discrete(2, start=1)), "actions must be"),
        (classic.dqn, with_spaces(observation_space=gym.spaces.Text(3)), "observations must be"),
        (classic.sarsa, "CartPole-v1", "discrete observations"),
        (classic.value_iteration, "Blackjack-v1", "needs a model"),
    ],
)
def test_environments_that_cannot_be_used(learn, env, message):
    with pytest.raises(UsageError, match=message):
        learn(env)


@pytest.mark.parametrize(
    ("config", "name", "value"),
    [
        (PPOConfig, "gamma", 1.1),
        (PPOConfig, "gamma", "0.9"),
        (PPOConfig, "learning_rate", float("nan")),
        (PPOConfig, "num_envs", 0),
        (PPOConfig, "epochs", 2.5),
        (PPOConfig, "hidden_sizes", (64, 0)),
        (PPOConfig, "anneal", "false"),
        (GRPOConfig, "group_size", 1),
        (DQNConfig, "learning_starts", 10**9),
        (MonteCarloConfig, "visits", "last"),
        (TDControlConfig, "step_size", 2),
    ],
)
def test_bad_settings(config, name, value):
    with pytest.raises(UsageError, match=name):
        config(**{name: value})


def test_settings_may_come_from_numpy():
    config = PPOConfig(epochs=np.int64(3), gamma=np.float32(0.5), hidden_sizes=[np.int32(8)], max_grad_norm=math.inf)
    assert repr(config) == repr(replace(config, epochs=3, gamma=0.5, hidden_sizes=(8,)))
    assert config.hidden_sizes == (8,)


def test_an_unknown_setting_gets_no_advice_about_language_models():
    with pytest.raises(UsageError, match="llmrl classic ALGORITHM --help"):
        PPOConfig(top_k=1)


def test_options_see_through_type_aliases():
    type Colour = Literal["red", "green"]

    @dataclass
    class Paint(metaclass=Checked):
        colours: Colour | list[Colour] = option("red", "")

    assert Paint(colours=("green",)).colours == ["green"]
    with pytest.raises(UsageError, match=r"must be red \| green \| list\[red \| green\], not 'blue'"):
        Paint(colours="blue")


def test_a_time_limit_can_be_longer_than_the_default():
    env = make_env("CliffWalking-v1", max_episode_steps=1200)
    assert classic.td_zero(env, classic.TDConfig(episodes=1), policy=[0] * 48).history.steps == [1200]


@pytest.mark.parametrize("learn", [classic.q_learning, classic.reinforce, classic.dqn])
def test_rewards_that_are_not_finite(learn):
    with pytest.raises(RunError, match="sum to nan"):
        learn(gym.wrappers.TransformReward(gym.make("FrozenLake-v1"), lambda reward: float("nan")))


@pytest.mark.parametrize(
    ("learn", "name", "observation", "message"),
    [
        (classic.q_learning, "FrozenLake-v1", -1, "not one of the space's 16 states"),
        (classic.td_zero, "FrozenLake-v1", math.inf, "not one of the space's 16 states"),
        (classic.q_learning, "FrozenLake-v1", 0.5, "not one of the space's 16 states"),
        (classic.sarsa, "Blackjack-v1", (40, 1, 0), "not one of the space's 32 x 11 x 2 states"),
        (classic.ppo, "FrozenLake-v1", 16, "not one of the space's 16 states"),
        (classic.ppo, "CartPole-v1", [0.0], "has 1 numbers, but its space has 4"),
    ],
)
def test_observations_outside_their_space(learn, name, observation, message):
    with pytest.raises(RunError, match=message):
        learn(gym.wrappers.TransformObservation(gym.make(name), lambda _: observation, None))


@pytest.mark.parametrize("kind", [list, np.array])
def test_a_tuple_observation_may_be_any_sequence_that_its_space_contains(kind):
    env = gym.wrappers.TransformObservation(gym.make("Blackjack-v1"), kind, None)
    given, plain = (classic.td_zero(each, classic.TDConfig(episodes=20)) for each in (env, "Blackjack-v1"))
    assert given.values.tolist() == plain.values.tolist()


def test_saved_policies_are_guarded(tmp_path):
    policy = classic.value_iteration("FrozenLake-v1").policy
    classic.save_policy(policy, tmp_path)
    with pytest.raises(UsageError, match="already holds"):
        classic.save_policy(policy, tmp_path)
    with pytest.raises(UsageError, match="the policy is for"):
        classic.evaluate(classic.load_policy(tmp_path), "FrozenLake8x8-v1")
    (tmp_path / "policy.safetensors").write_bytes(b"cut short")
    with pytest.raises(UsageError, match="cannot load"):
        classic.load_policy(tmp_path)
