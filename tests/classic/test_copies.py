"""Every copy of an environment is the task that was passed in, or the run asks for a factory."""

import threading

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import wrappers

from llmrl import classic
from llmrl.classic.copies import make_copies
from llmrl.cli import main
from llmrl.errors import UsageError


class Lever(gym.Env):
    observation_space, action_space = gym.spaces.Box(0, 1, (1,)), gym.spaces.Discrete(2)
    paying, render_mode = 0, "rgb_array"

    def render(self):
        return np.zeros((1, 1, 3), np.uint8)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.zeros(1, np.float32), {}

    def step(self, action):
        return np.zeros(1, np.float32), float(action == self.paying), True, False, {}


class Rebuilt(Lever, gym.utils.EzPickle):
    """Copied by calling the constructor again, as gymnasium's MuJoCo and Box2D environments are."""


class Shared(Lever):
    def __deepcopy__(self, memo):
        return self


class Forgetful:
    def __init__(self):
        self.friction = 0.5

    def __getstate__(self):
        return {"friction": 1.0}


class Simulator:
    def __init__(self):
        self.readings = [("friction", lambda: self.friction)]


def lever(kind=Lever, **attributes):
    env = kind()
    vars(env).update(paying=1, **attributes)
    return env


def with_a_reward_that_reads_the_original():
    env = lever()
    return wrappers.TransformReward(env, lambda reward: reward * env.paying)


def with_a_table_of_moves():
    env = lever()
    env.moves = {0: lambda: env.paying}
    return env


def with_a_reward_that_calls_the_original():
    env = lever()
    render = env.render
    return wrappers.TransformReward(env, lambda reward: reward + render().sum())


UNCOPYABLE = {
    "rebuilt": lambda: lever(Rebuilt),
    "rebuilt and wrapped": lambda: wrappers.ClipReward(lever(Rebuilt), 0, 1),
    "rebuilt part": lambda: lever(simulator=[gym.utils.EzPickle()]),
    "forgetful part": lambda: lever(simulator=Forgetful()),
    "shared": lambda: lever(Shared),
    "lock": lambda: lever(lock=threading.Lock()),
    "pixels": lambda: wrappers.AddRenderObservation(lever()),
    "closure": with_a_reward_that_reads_the_original,
    "closure in a table": with_a_table_of_moves,
    "closure over a method": with_a_reward_that_calls_the_original,
    "closure in a part": lambda: lever(simulator=Simulator()),
}


@pytest.mark.parametrize("name", UNCOPYABLE)
def test_an_environment_that_copying_could_change_needs_a_factory(name):
    factory = UNCOPYABLE[name]
    with pytest.raises(UsageError, match="a factory"):
        classic.ppo(factory(), classic.PPOConfig(total_steps=1))
    assert [env.unwrapped.paying for env in make_copies(factory, 3)] == [1, 1, 1]


def test_a_factorys_task_is_the_one_learned():
    factory = UNCOPYABLE["rebuilt"]
    policy = classic.ppo(factory, classic.PPOConfig(total_steps=200, rollout_steps=8, epochs=2)).policy
    assert classic.evaluate(policy, factory, episodes=1) == [1]


def test_one_environment_needs_no_copy():
    env = lever(Rebuilt)
    assert [each.unwrapped for each in make_copies(env, 1)] == [env]


def test_a_plain_environment_is_copied_with_its_settings_and_wrappers():
    env = gym.make("Pendulum-v1")
    env.unwrapped.g = 3.0
    for wrap in wrappers.ClipAction, wrappers.FlattenObservation, wrappers.RecordEpisodeStatistics:
        env = wrap(env)
    outcomes = []
    for each in make_copies(wrappers.TransformReward(env, lambda reward: reward / 10), 3):
        each.reset(seed=0)
        observation, reward, *_ = each.step(np.ones(1, np.float32))
        outcomes.append((observation.tolist(), reward))
    assert outcomes == outcomes[:1] * 3


def test_a_factory_must_make_new_environments_of_one_task():
    env, sizes = lever(), iter([3, 4])
    with pytest.raises(UsageError, match="same one more than once"):
        make_copies(lambda: env, 2)
    with pytest.raises(UsageError, match="spaces differ"):
        make_copies(lambda: classic.gridworld(next(sizes)), 2)


def test_the_command_line_makes_each_environment_anew(tmp_path, monkeypatch):
    monkeypatch.setitem(gym.registry, "Rebuilt-v0", gym.envs.registration.EnvSpec("Rebuilt-v0", UNCOPYABLE["lock"]))
    flags = "--env Rebuilt-v0 --total_steps 1 --rollout_steps 2 --epochs 1 --output_dir"
    assert main(["classic", "ppo", *flags.split(), str(tmp_path)]) == 0
