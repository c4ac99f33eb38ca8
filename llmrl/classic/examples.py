"""Small problems with known answers, from Sutton and Barto's "Reinforcement Learning: An Introduction"."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
from scipy import sparse

from llmrl.classic.mdp import MDP

GRID_MOVES = [(-1, 0), (0, 1), (1, 0), (0, -1)]  # up, right, down, left, as (rows, columns)


def gridworld(size: int = 4) -> MDP:
    """Each move costs 1, walls stop it, and two opposite corners end the episode."""
    states = size * size
    cells = np.stack(np.divmod(np.arange(states), size), axis=-1)
    next_states = (cells[:, None] + GRID_MOVES).clip(0, size - 1).reshape(-1, 2) @ [size, 1]
    transitions = sparse.eye_array(states, format="csr")[next_states]
    mdp = MDP.from_arrays(transitions, np.full((states, len(GRID_MOVES)), -1.0), terminal=[0, states - 1])
    return replace(mdp, grid_shape=(size, size), undiscounted=True)


def random_walk(size: int = 5) -> MDP:
    """`size` states in a row between two terminal ones. Actions step left and right; the right end pays 1."""
    states = size + 2
    transitions = np.stack([np.eye(states, k=-1), np.eye(states, k=1)], axis=1)
    rewards = np.zeros((states, 2))
    rewards[size, 1] = 1
    mdp = MDP.from_arrays(transitions, rewards, terminal=[0, states - 1], start=np.eye(states)[states // 2])
    return replace(mdp, undiscounted=True)


EXAMPLES: dict[str, Callable[..., MDP]] = {"gridworld": gridworld, "random-walk": random_walk}
