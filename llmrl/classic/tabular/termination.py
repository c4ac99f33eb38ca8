"""Whether and how episodes end. At gamma 1 this decides whether values exist at all."""

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import dijkstra

from llmrl.classic.mdp import MDP
from llmrl.errors import UsageError


def idle_states(mdp: MDP, allowed: np.ndarray) -> np.ndarray:
    """[states], bool: no reward can follow, so they are as good as terminal. allowed: [states, actions], bool."""
    paying = (allowed & (mdp.expected_rewards != 0)).any(-1)
    return np.isinf(_distances(mdp.under(allowed)[0], paying))


def distances_to_end(mdp: MDP, allowed: np.ndarray) -> np.ndarray:
    """[states]: the fewest allowed steps to a state that is idle or can terminate. An error if one has no way."""
    last = (allowed & mdp.can_terminate).any(-1) | idle_states(mdp, allowed)
    distances = _distances(mdp.under(allowed)[0], last)
    if np.isinf(distances).any():
        raise UsageError(
            f"the values cannot converge at gamma 1: from state {distances.argmax()} the episode never ends and the "
            "rewards never stop; use a gamma below 1, or a policy and an MDP that terminate"
        )
    return distances


def terminating_actions(mdp: MDP, allowed: np.ndarray) -> np.ndarray:
    """[states]: allowed actions that each have a chance of getting closer to an end, so together they reach one."""
    distances = distances_to_end(mdp, allowed)
    closer = mdp.terminated | (distances[mdp.next_states] < distances[mdp.pairs // mdp.num_actions])
    chance = mdp.expectation(closer)
    return np.where(allowed, chance, -1).argmax(-1)


def starting_actions(mdp: MDP) -> np.ndarray:
    """[states]: actions that idle wherever that can go on for ever, and otherwise reach an end.

    A free loop ties with whichever way out is taken, however costly, so improving a policy would never find it.
    """
    free = mdp.expected_rewards == 0
    while (leaving := free & (mdp.transitions @ ~free.any(-1) > 0).reshape(free.shape)).any():
        free &= ~leaving
    return terminating_actions(mdp, free | ~free.any(-1, keepdims=True))


def require_bounded_rewards(mdp: MDP, policy: np.ndarray, horizon: int) -> None:
    """An error if the policy stays for ever among states that all gain over the next `horizon` steps."""
    transitions, rewards = mdp.under(policy)
    gain = np.zeros(mdp.num_states)
    for _ in range(horizon):
        gain = rewards + transitions @ gain
    exits = (gain <= 1e-9 * np.abs(rewards).max()) | ((policy > 0) & mdp.can_terminate).any(-1)
    if (trapped := np.isinf(_distances(transitions, exits))).any():
        raise UsageError(
            f"the values cannot converge at gamma 1: from state {trapped.argmax()} a loop earns reward for ever; "
            "use a gamma below 1"
        )


def _distances(transitions: sparse.csr_array, targets: np.ndarray) -> np.ndarray:
    """[states]: the fewest transitions to any target, inf where there is no way."""
    return dijkstra(transitions.T, indices=np.flatnonzero(targets), unweighted=True, min_only=True)
