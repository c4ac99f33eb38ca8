"""What a policy must know about its environment's spaces, in a form that can be saved as JSON."""

import math
from dataclasses import dataclass
from typing import Any, Self

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Discrete, Tuple

from llmrl.errors import UsageError


@dataclass(frozen=True)
class Spaces:
    observation_shape: list[int]  # a Box's shape, or how many values each Discrete part takes
    discrete_observations: bool
    action_size: int  # how many actions there are, or how many numbers make one
    action_bounds: list[Any] | None = None  # [low, high], each in the Box's shape; None for discrete actions

    @classmethod
    def of(cls, env: gym.Env) -> Self:
        observations, actions = env.observation_space, env.action_space
        parts = observations.spaces if isinstance(observations, Tuple) else [observations]
        sizes = [int(part.n) for part in parts if isinstance(part, Discrete) and part.start == 0]
        discrete = len(sizes) == len(parts)
        if not discrete and not isinstance(observations, Box):
            raise UsageError(
                f"observations must be a Box, a Discrete that starts at 0 or a Tuple of those Discretes, not "
                f"{observations}; gymnasium.wrappers.FlattenObservation turns most spaces into a Box"
            )
        shape = sizes if discrete else list(observations.shape or ())
        if isinstance(actions, Discrete) and actions.start == 0:
            return cls(shape, discrete, int(actions.n))
        if isinstance(actions, Box) and np.issubdtype(actions.dtype, np.floating):
            return cls(shape, discrete, actions.low.size, [actions.low.tolist(), actions.high.tolist()])
        raise UsageError(f"actions must be a Discrete that starts at 0 or a Box of floats, not {actions}")

    @property
    def observation_size(self) -> int:
        """The number of states, or of numbers in an observation."""
        return math.prod(self.observation_shape)

    @property
    def discrete_actions(self) -> bool:
        return self.action_bounds is None

    def require_same(self, env_spaces: Spaces) -> None:
        if self != env_spaces:
            raise UsageError(f"the policy is for {self}, but the environment has {env_spaces}")

    def state(self, observation: Any) -> int:
        """A discrete observation's row in a table."""
        if isinstance(observation, tuple):
            return int(np.ravel_multi_index(observation, self.observation_shape))
        return int(observation)

    def features(self, observation: Any) -> np.ndarray:
        """[observation_size] of float32, one-hot for a discrete observation. A copy: environments reuse arrays."""
        if not self.discrete_observations:
            return np.array(observation, dtype=np.float32).ravel()
        one_hot = np.zeros(self.observation_size, dtype=np.float32)
        one_hot[self.state(observation)] = 1
        return one_hot

    def env_action(self, action: Any) -> Any:
        """What the environment is given. Learning uses the unclipped action, whose density the policy knows."""
        if self.action_bounds is None:
            return int(action)
        low, high = np.array(self.action_bounds, dtype=np.float32)
        return action.reshape(low.shape).clip(low, high)
