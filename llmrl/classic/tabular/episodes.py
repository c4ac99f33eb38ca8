"""Episodes played one step at a time, as the tabular learners need them."""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from llmrl.classic.config import TabularConfig
from llmrl.classic.environments import EnvLike, gamma_for, make_env
from llmrl.classic.mdp import draw
from llmrl.classic.result import History, Progress, Result
from llmrl.classic.spaces import Spaces
from llmrl.classic.tabular.policy import TabularPolicy, TabularResult, epsilon_greedy
from llmrl.errors import RunError, UsageError


class Step(NamedTuple):
    state: Any
    action: Any
    reward: float
    next_state: Any
    terminated: bool

    def target(self, next_value: float, gamma: float) -> float:
        """r + gamma next_value. A time limit is not termination: the next state's value still counts."""
        return self.reward if self.terminated else self.reward + gamma * next_value


def play(
    env: gym.Env, choose: Callable[[Any], Any], history: History, encode: Callable[[Any], Any] = lambda state: state
) -> Iterator[Step]:
    """One episode. Each action is chosen only when its step is asked for, so it sees the updates made so far."""
    state, total_reward, terminated, truncated = encode(env.reset()[0]), 0.0, False, False
    while not (terminated or truncated):
        action = choose(state)
        observation, reward, terminated, truncated, _ = env.step(action)
        step = Step(state, action, float(reward), encode(observation), terminated)
        state, total_reward = step.next_state, total_reward + step.reward
        history.total_steps += 1
        if not math.isfinite(total_reward):
            break  # add_episode reports it, before it reaches a table
        yield step
    history.add_episode(total_reward, terminated)


class TabularRun:
    """A seeded environment with finitely many states and actions, and the record of its episodes."""

    predicts = False

    def __init__(self, env: EnvLike, config: TabularConfig, seed: int, progress: Progress | None) -> None:
        self.env, self.config = make_env(env), config
        self.spaces = Spaces.of(self.env)
        if not (self.spaces.discrete_observations and self.spaces.discrete_actions):
            kind = "actions" if self.spaces.discrete_observations else "observations"
            raise UsageError(f"tabular methods need discrete {kind}, and these are continuous; use a neural method")
        self.states, self.actions = self.spaces.observation_size, self.spaces.action_size
        self.gamma = gamma_for(self.env, config, predicts=self.predicts)
        self.rng, self.history = np.random.default_rng(seed), History(progress)
        self.env.reset(seed=int(self.rng.integers(2**63)))

    @property
    def done(self) -> float:
        """The share of the run's episodes that have finished."""
        return len(self.history.returns) / self.config.episodes

    def episode(self, choose: Callable[[int], int]) -> Iterator[Step]:
        return play(self.env, choose, self.history, self.spaces.state)

    def follow(self, policy: np.ndarray) -> Iterator[Step]:
        return self.episode(lambda state: draw(policy[state], self.rng))

    def explore(self, action_values: np.ndarray, epsilon: float, state: int) -> int:
        return draw(epsilon_greedy(action_values[state], epsilon), self.rng)

    def control(self, action_values: np.ndarray) -> TabularResult:
        self.check_convergence(action_values)
        policy = TabularPolicy(epsilon_greedy(action_values, 0), self.spaces)
        return Result(policy, action_values.max(-1), self.history, action_values)

    def check_convergence(self, values: np.ndarray) -> None:
        if not np.isfinite(values).all():
            raise RunError("the values overflowed: lower step_size, or use weighted importance sampling")
        if self.gamma == 1 and not self.history.terminations and values.any():
            raise RunError("no episode terminated, so the values cannot converge at gamma 1: use a gamma below 1")
