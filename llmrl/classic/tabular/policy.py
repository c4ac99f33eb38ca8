"""Policies that are tables."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from llmrl.classic.mdp import distributions, draw
from llmrl.classic.result import Result
from llmrl.classic.spaces import Spaces
from llmrl.errors import UsageError


@dataclass(frozen=True, eq=False)
class TabularPolicy:
    probabilities: np.ndarray  # [states, actions]
    spaces: Spaces

    def act(self, observation: Any, rng: np.random.Generator | None = None) -> int:
        """A sampled action, or without `rng` the most likely."""
        row = self.probabilities[self.spaces.state(observation)]
        return int(row.argmax()) if rng is None else draw(row, rng)


type PolicyLike = TabularPolicy | ArrayLike | None
type TabularResult = Result[TabularPolicy, np.ndarray]


def policy_table(policy: PolicyLike, states: int, actions: int) -> np.ndarray:
    """[states, actions] of probabilities, from those, from an action for each state, or uniform from None."""
    if policy is None:
        return np.full((states, actions), 1 / actions)
    table = np.asarray(policy.probabilities if isinstance(policy, TabularPolicy) else policy)
    if table.shape == (states,) and np.isin(table, range(actions)).all():
        return (table[:, None] == np.arange(actions)).astype(float)
    if table.shape != (states, actions):
        raise UsageError(
            f"a policy must be a [{states}, {actions}] table of probabilities, or an action from 0 to {actions - 1} "
            f"for each of {states} states; got {type(policy).__name__} of shape {table.shape}"
        )
    return distributions(table, "policy")


def epsilon_greedy(action_values: np.ndarray, epsilon: float) -> np.ndarray:
    """Probabilities along the last axis. Tied actions share, or an all-zero table would only ever take action 0."""
    best = action_values == action_values.max(-1, keepdims=True)
    return best * ((1 - epsilon) / best.sum(-1, keepdims=True)) + epsilon / action_values.shape[-1]
