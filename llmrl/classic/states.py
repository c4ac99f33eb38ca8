"""What each row of a table of values stands for."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium.envs.toy_text import BlackjackEnv, CliffWalkingEnv, FrozenLakeEnv, TaxiEnv

from llmrl.classic.environments import EnvLike, make_env
from llmrl.classic.examples import GRID_MOVES
from llmrl.classic.mdp import MDP, MDPEnv
from llmrl.classic.spaces import Spaces
from llmrl.errors import UsageError


def state_parts(env: EnvLike) -> dict[str, np.ndarray]:
    """Each named part of a state, as [states]. On a 4 x 4 grid, `row[6]` is 1 and `column[6]` is 2.

    Empty where a state is only a number.
    """
    env = make_env(env)
    spaces = Spaces.of(env)
    if not spaces.discrete_observations:
        raise UsageError("only discrete observations can be listed as states, and these are continuous")
    shape = spaces.observation_shape
    if is_blackjack(env):
        sizes = dict(zip(["player_sum", "dealer_card", "usable_ace"], shape))
    elif isinstance(env.unwrapped, TaxiEnv) and shape == [500]:
        sizes = {"row": 5, "column": 5, "passenger": 5, "destination": 4}
    elif grid := grid_of(env):
        sizes = dict(zip(["row", "column"], grid.shape))
    elif len(shape) > 1:
        sizes = {f"part_{index}": size for index, size in enumerate(shape)}
    else:
        return {}
    return dict(zip(sizes, np.unravel_index(np.arange(spaces.observation_size), list(sizes.values()))))


def is_blackjack(env: gym.Env) -> bool:
    return isinstance(env.unwrapped, BlackjackEnv) and _shows_own_states(env)


def _shows_own_states(env: gym.Env) -> bool:
    return env.observation_space == env.unwrapped.observation_space


class Grid(NamedTuple):
    shape: tuple[int, int]
    moves: Sequence[tuple[int, int]]  # each action's direction, as (rows, columns)
    occupied: np.ndarray  # [states], bool: false for holes, cliffs and goals, where no action is ever taken


def grid_of(env: EnvLike) -> Grid | None:
    """The layout of FrozenLake, CliffWalking or an MDP with a `grid_shape`, and None for anything else."""
    env = make_env(env)
    inner: Any = env.unwrapped
    if not _shows_own_states(env):
        return None
    if isinstance(inner, FrozenLakeEnv):
        shape, moves = (inner.nrow, inner.ncol), GRID_MOVES[::-1]
    elif isinstance(inner, CliffWalkingEnv):
        shape, moves = inner.shape, GRID_MOVES
    elif isinstance(inner, MDPEnv) and inner.mdp.grid_shape is not None:
        shape, moves = inner.mdp.grid_shape, GRID_MOVES
    else:
        return None
    mdp = MDP.from_env(env)
    return Grid(shape, moves, (mdp.start > 0) | (mdp.transitions.sum(0) > 0))
