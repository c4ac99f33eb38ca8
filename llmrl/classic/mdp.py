"""Finite Markov decision processes, stored sparsely, and an environment that samples one."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import gymnasium as gym
import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse

from llmrl.errors import UsageError

_SUM_TOLERANCE = 1e-6  # admits probabilities that were rounded to float32


@dataclass(frozen=True, eq=False)
class MDP:
    """A list of outcomes (s, a) -> (s', r), in order of `pairs`. Build one with `from_arrays` or `from_env`."""

    num_actions: int
    pairs: np.ndarray  # [outcomes]: state * num_actions + action
    probabilities: np.ndarray  # [outcomes]
    next_states: np.ndarray  # [outcomes]
    rewards: np.ndarray  # [outcomes]
    terminated: np.ndarray  # [outcomes], bool
    start: np.ndarray  # [states]: the distribution of the first state
    grid_shape: tuple[int, int] | None = None  # set for a grid world whose actions are up, right, down, left
    undiscounted: bool = False  # tabular methods then default to gamma 1; see `gamma_for`

    def __post_init__(self) -> None:
        totals = self.expectation(1.0)
        wrong = ~(np.abs(totals - 1) <= _SUM_TOLERANCE)
        wrong.flat[self.pairs[self.probabilities < 0]] = True
        if wrong.any():
            state, action = np.argwhere(wrong)[0]
            raise UsageError(
                f"transition probabilities must be non-negative and sum to 1; those of state {state}, "
                f"action {action} sum to {totals[state, action]:.7g}"
            )
        if not np.isfinite(self.rewards).all():
            raise UsageError("rewards must be finite")
        # Left as it is, a sum of 1 + 1e-7 would act as a discount above 1.
        object.__setattr__(self, "probabilities", self.probabilities / totals.flat[self.pairs])
        object.__setattr__(self, "start", distributions(self.start, "start"))

    @classmethod
    def from_arrays(
        cls, transitions: Any, rewards: ArrayLike, *, terminal: ArrayLike = (), start: ArrayLike | None = None
    ) -> Self:
        """A finite MDP from its tables.

        transitions: [states, actions, states], or a scipy sparse [states * actions, states].
        rewards: [states, actions] or [states, actions, states].
        terminal: the states that end an episode, as indices or a mask. Their own rows are ignored.
        start: [states] of probabilities; by default uniform over the states that are not terminal.
        """
        rewards = np.asarray(rewards, dtype=float)
        if not sparse.issparse(transitions):
            transitions = np.asarray(transitions, dtype=float)
        states, actions = _sizes(transitions.shape, rewards.shape)
        is_terminal = _state_mask(terminal, states)
        start = ~is_terminal / (~is_terminal).sum() if start is None else np.asarray(start, dtype=float)
        if start.shape != (states,):
            raise UsageError(f"start must hold a probability for each of {states} states, not shape {start.shape}")

        matrix = sparse.csr_array(transitions.reshape(states * actions, states), dtype=float)
        ended = np.repeat(is_terminal, actions)
        stay = sparse.csr_array((ended * 1.0, (np.arange(len(ended)), np.arange(len(ended)) // actions)))
        outcomes = (sparse.diags_array(~ended * 1.0) @ matrix + stay).tocoo()
        pairs, next_states = outcomes.coords
        paid = rewards.reshape(len(ended), -1)[pairs, next_states if rewards.ndim == 3 else 0]
        paid[ended[pairs]] = 0
        return cls(actions, pairs, outcomes.data, next_states, paid, is_terminal[next_states], start)

    @classmethod
    def from_env(cls, env: gym.Env) -> MDP:
        """Reads a toy-text environment's table `P`. Wrappers, the time limit among them, are not part of it."""
        inner: Any = env.unwrapped
        if isinstance(inner, MDPEnv):
            return inner.mdp
        if not (hasattr(inner, "P") and hasattr(inner, "initial_state_distrib")):
            raise UsageError(
                f"planning needs a model, and {inner} has no `P` and `initial_state_distrib` as FrozenLake-v1 does; "
                "use a method that learns from samples"
            )
        if getattr(inner, "fickle_passenger", False) and inner.fickle_probability > 0:
            raise UsageError(
                "planning needs a model, and Taxi's `P` leaves out fickle_passenger, whose change of mind is no part "
                "of the state; turn it off, or use a method that learns from samples"
            )
        actions = int(inner.action_space.n)
        outcomes = [
            (state * actions + action, *outcome)
            for state in range(inner.observation_space.n)
            for action in range(actions)
            for outcome in inner.P[state][action]
        ]
        pairs, probabilities, next_states, rewards, terminated = map(np.array, zip(*outcomes))
        start = np.asarray(inner.initial_state_distrib)
        return cls(actions, pairs, probabilities, next_states, rewards.astype(float), terminated.astype(bool), start)

    @property
    def num_states(self) -> int:
        """How many states there are, terminal ones included."""
        return len(self.start)

    @cached_property
    def transitions(self) -> sparse.csr_array:
        """[states * actions, states]. Terminating outcomes are left out, as nothing follows them."""
        kept = ~self.terminated & (self.probabilities > 0)
        shape = (self.num_states * self.num_actions, self.num_states)
        return sparse.csr_array((self.probabilities[kept], (self.pairs[kept], self.next_states[kept])), shape=shape)

    @cached_property
    def expected_rewards(self) -> np.ndarray:
        """[states, actions]: the mean reward of each action in each state."""
        return self.expectation(self.rewards)

    @cached_property
    def can_terminate(self) -> np.ndarray:
        """[states, actions], bool"""
        return self.expectation(self.terminated) > 0

    def under(self, policy: np.ndarray) -> tuple[sparse.csr_array, np.ndarray]:
        """The [states, states] transitions and [states] rewards of following a [states, actions] policy."""
        pairs = np.flatnonzero(policy)
        choice = sparse.csr_array(
            (policy.ravel()[pairs].astype(float), (pairs // self.num_actions, pairs)), (self.num_states, policy.size)
        )
        return choice @ self.transitions, choice @ self.expected_rewards.ravel()

    def expectation(self, quantity: np.ndarray | float) -> np.ndarray:
        """[states, actions]: the mean of a quantity that is given for each outcome."""
        totals = np.bincount(self.pairs, self.probabilities * quantity, self.num_states * self.num_actions)
        return totals.reshape(self.num_states, self.num_actions)


class MDPEnv(gym.Env):
    def __init__(self, mdp: MDP) -> None:
        self.mdp = mdp
        self.observation_space = gym.spaces.Discrete(mdp.num_states)
        self.action_space = gym.spaces.Discrete(mdp.num_actions)
        self._first_outcome = np.searchsorted(mdp.pairs, np.arange(mdp.num_states * mdp.num_actions + 1))

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[int, dict]:
        super().reset(seed=seed)
        self._state = draw(self.mdp.start, self.np_random)
        return self._state, {}

    def step(self, action: int) -> tuple[int, float, bool, bool, dict]:
        pair = self._state * self.mdp.num_actions + action
        first, last = self._first_outcome[pair], self._first_outcome[pair + 1]
        outcome = first + draw(self.mdp.probabilities[first:last], self.np_random)
        self._state = int(self.mdp.next_states[outcome])
        return self._state, float(self.mdp.rewards[outcome]), bool(self.mdp.terminated[outcome]), False, {}


def draw(probabilities: np.ndarray, rng: np.random.Generator) -> int:
    """An index drawn from one distribution, without the checks that make `rng.choice` slow."""
    cumulative = probabilities.cumsum()
    return int(cumulative.searchsorted(rng.random() * cumulative[-1], side="right"))


def distributions(probabilities: ArrayLike, name: str) -> np.ndarray:
    """Checks that each row is a probability distribution, and removes its rounding error."""
    rows = np.asarray(probabilities, dtype=float)
    totals = rows.sum(-1, keepdims=True)
    if (rows < 0).any() or not (np.abs(totals - 1) <= _SUM_TOLERANCE).all():
        worst = totals.flat[np.abs(totals - 1).argmax()]
        raise UsageError(f"{name} probabilities must be non-negative and sum to 1; found a sum of {worst:.7g}")
    return rows / totals


def _sizes(transitions: tuple[int, ...], rewards: tuple[int, ...]) -> tuple[int, int]:
    if len(rewards) >= 2 and 0 not in rewards:
        states, actions = rewards[:2]
        full = (states, actions, states)
        if transitions in (full, (states * actions, states)) and rewards in (full, full[:2]):
            return states, actions
    raise UsageError(
        "transitions must be [states, actions, states] or [states * actions, states], and rewards [states, actions] "
        f"or [states, actions, states]; got {transitions} and {rewards}"
    )


def _state_mask(terminal: ArrayLike, states: int) -> np.ndarray:
    mask = np.zeros(states, dtype=bool)
    if states > 2 and np.shape(terminal) == (states,) and np.isin(terminal, [0, 1]).all():
        terminal = np.asarray(terminal, dtype=bool)  # as indices, [0, 0, 1] would end states 0 and 1
    try:
        mask[np.asarray(terminal) if np.size(terminal) else []] = True
    except IndexError as error:
        raise UsageError(f"terminal must be state indices or a boolean mask: {error}") from error
    if mask.all():
        raise UsageError("every state is terminal")
    return mask
