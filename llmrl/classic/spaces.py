"""What a policy must know about its environment's spaces, in a form that can be saved as JSON."""

import math
from dataclasses import dataclass, field
from typing import Any, Self

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Discrete, Tuple

from llmrl.errors import RunError, UsageError

_LARGEST_OBSERVATION = 1e18  # its square, which a variance needs, still fits in float32


@dataclass(frozen=True)
class Spaces:
    observation_shape: list[int]  # a Box's shape, or how many values each Discrete part takes
    discrete_observations: bool
    action_size: int  # how many actions there are, or how many numbers make one
    action_bounds: list[Any] | None = None  # [low, high], each in the Box's shape; None for discrete actions
    action_dtype: str = field(default="float32", compare=False)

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
            bounds = [actions.low.tolist(), actions.high.tolist()]
            return cls(shape, discrete, actions.low.size, bounds, actions.low.dtype.name)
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
        try:
            if isinstance(observation, tuple | list) or getattr(observation, "ndim", 0) > 0:
                return int(np.ravel_multi_index(tuple(observation), self.observation_shape))
            if 0 <= observation < self.observation_size and observation == int(observation):
                return int(observation)
        except TypeError, ValueError:
            pass
        sizes = " x ".join(map(str, self.observation_shape))
        raise RunError(f"the observation {observation} is not one of the space's {sizes} states")

    def features(self, observation: Any) -> np.ndarray:
        """[observation_size] of float32, one-hot for a discrete observation. A copy: environments reuse arrays."""
        if not self.discrete_observations:
            features = np.array(observation, dtype=np.float32).ravel()
            if len(features) != self.observation_size:
                raise RunError(f"an observation has {len(features)} numbers, but its space has {self.observation_size}")
            # Normalising would clip an infinity, and hide it.
            if not (np.abs(features) < _LARGEST_OBSERVATION).all():
                raise RunError(f"the observation {observation} is not finite, or is beyond {_LARGEST_OBSERVATION:g}")
            return features
        one_hot = np.zeros(self.observation_size, dtype=np.float32)
        one_hot[self.state(observation)] = 1
        return one_hot

    def env_action(self, action: Any) -> Any:
        """What the environment is given. Learning uses the unclipped action, whose density the policy knows."""
        if self.action_bounds is None:
            return int(action)
        low, high = np.array(self.action_bounds, dtype=self.action_dtype)
        return action.reshape(low.shape).clip(low, high).astype(self.action_dtype)
