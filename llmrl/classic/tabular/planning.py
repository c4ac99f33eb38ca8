"""Dynamic programming: Bellman's equations, solved with a known model."""

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse
from scipy.sparse.linalg import spsolve

from llmrl.classic.config import PlanningConfig, PolicyIterationConfig
from llmrl.classic.environments import EnvLike, gamma_for, make_mdp
from llmrl.classic.mdp import MDP
from llmrl.classic.result import History, Progress, Result
from llmrl.classic.spaces import Spaces
from llmrl.classic.tabular.policy import PolicyLike, TabularPolicy, TabularResult, policy_table
from llmrl.classic.tabular.termination import (
    distances_to_end,
    idle_states,
    require_bounded_rewards,
    starting_actions,
    terminating_actions,
)
from llmrl.errors import RunError, UsageError

# Factorising fills a sparse matrix in. Past this size that can take hours.
MAX_EXACT_STATES = 5000


def action_values(mdp: MDP, values: ArrayLike, gamma: float) -> np.ndarray:
    """Q(s, a) = E[r + gamma V(s')], as [states, actions]."""
    q = mdp.expected_rewards + gamma * (mdp.transitions @ np.asarray(values)).reshape(-1, mdp.num_actions)
    return np.asfortranarray(q)  # numpy's max over a short last axis is several times faster in this layout


def greedy_policy(mdp: MDP, values: ArrayLike, gamma: float) -> np.ndarray:
    """[states]: the best action. At gamma 1 a detour can be free, so ties go to actions that end the episode."""
    q = action_values(mdp, values, gamma)
    if gamma < 1:
        return q.argmax(-1)
    return terminating_actions(mdp, q >= q.max(-1, keepdims=True) - 1e-8 * np.abs(np.asarray(values)).max())


def exact_values(mdp: MDP, policy: PolicyLike, gamma: float) -> np.ndarray:
    """V of a policy, by solving (I - gamma P) V = r."""
    PlanningConfig(gamma=gamma)  # checks its range
    if mdp.num_states > MAX_EXACT_STATES:
        raise UsageError(f"exact evaluation is for up to {MAX_EXACT_STATES} states, not {mdp.num_states}; use sweeps")
    table = _evaluable(mdp, policy, gamma)
    transitions, rewards = mdp.under(table)
    # Idle states are worth 0, and at gamma 1 their loops would make the system singular.
    discounts = sparse.diags_array(gamma * ~idle_states(mdp, table > 0), dtype=float)
    return spsolve(sparse.eye_array(mdp.num_states, format="csr") - discounts @ transitions, rewards)


def policy_evaluation(
    env: EnvLike,
    config: PlanningConfig = PlanningConfig(),
    *,
    policy: PolicyLike = None,
    progress: Progress | None = None,
) -> TabularResult:
    """V and Q of a policy, uniform by default, by repeating V <- r + gamma P V."""
    mdp, history = make_mdp(env), History(progress)
    gamma = gamma_for(mdp, config, predicts=True)
    table = _evaluable(mdp, policy, gamma)
    transitions, rewards = mdp.under(table)
    values = np.zeros(mdp.num_states)
    while not _converged(values, backup := rewards + gamma * (transitions @ values), config, history):
        values = backup
    return _result(mdp, table, backup, gamma, history)


def policy_iteration(
    env: EnvLike, config: PolicyIterationConfig = PolicyIterationConfig(), *, progress: Progress | None = None
) -> TabularResult:
    """Evaluate the policy, make it greedy, repeat. At gamma 1 the first policy terminates or idles."""
    mdp, history = make_mdp(env), History(progress)
    gamma = gamma_for(mdp, config, predicts=False)
    values, states = np.zeros(mdp.num_states), np.arange(mdp.num_states)
    actions = starting_actions(mdp) if gamma == 1 else mdp.expected_rewards.argmax(-1)
    while True:
        values = _evaluate(mdp, actions, values, gamma, config.evaluation_sweeps)
        q = action_values(mdp, values, gamma)
        best = q.max(-1)
        if _converged(values, best, config, history):
            return _optimal(mdp, best, gamma, history)
        _check_divergence(mdp, q, gamma, history)
        # Only a real gain changes an action: switching on a tie could trade the way out for an endless loop.
        gains = best - q[states, actions] > config.tolerance * np.abs(best).max() / 2
        actions[gains] = q[gains].argmax(-1)


def value_iteration(
    env: EnvLike, config: PlanningConfig = PlanningConfig(), *, progress: Progress | None = None
) -> TabularResult:
    """Repeat V(s) <- max_a E[r + gamma V(s')]."""
    mdp, history = make_mdp(env), History(progress)
    gamma = gamma_for(mdp, config, predicts=False)
    if gamma == 1:
        starting_actions(mdp)  # an error if some state can neither end nor idle
    values = np.zeros(mdp.num_states)
    while True:
        q = action_values(mdp, values, gamma)
        best = q.max(-1)
        if _converged(values, best, config, history):
            return _optimal(mdp, best, gamma, history)
        _check_divergence(mdp, q, gamma, history)
        values = best


def _evaluable(mdp: MDP, policy: PolicyLike, gamma: float) -> np.ndarray:
    table = policy_table(policy, mdp.num_states, mdp.num_actions)
    if gamma == 1:
        distances_to_end(mdp, table > 0)
    return table


def _evaluate(mdp: MDP, actions: np.ndarray, values: np.ndarray, gamma: float, sweeps: int | None) -> np.ndarray:
    if sweeps is None:
        return exact_values(mdp, actions, gamma)
    pairs = np.arange(mdp.num_states) * mdp.num_actions + actions
    discounted, rewards = gamma * mdp.transitions[pairs], mdp.expected_rewards.ravel()[pairs]
    for _ in range(sweeps):
        values = rewards + discounted @ values
    return values


def _converged(values: np.ndarray, backup: np.ndarray, config: PlanningConfig, history: History) -> bool:
    residual = float(np.abs(backup - values).max())
    history.add_residual(residual)
    if residual <= config.tolerance * np.abs(backup).max():
        return True
    if len(history.residuals) == config.max_iterations:
        raise RunError(
            f"the values did not converge in {config.max_iterations} iterations, and still change by {residual:.3g}: "
            "lower gamma, or raise max_iterations or tolerance"
        )
    return False


def _check_divergence(mdp: MDP, q: np.ndarray, gamma: float, history: History) -> None:
    """Looks for an endlessly rewarding loop at iterations 1, 2, 4, ..., which at most doubles the work."""
    iteration = len(history.residuals)
    if gamma == 1 and iteration.bit_count() == 1:
        require_bounded_rewards(mdp, policy_table(q.argmax(-1), *q.shape), iteration)


def _optimal(mdp: MDP, values: np.ndarray, gamma: float, history: History) -> TabularResult:
    table = policy_table(greedy_policy(mdp, values, gamma), mdp.num_states, mdp.num_actions)
    if gamma == 1 and np.abs(values[idle_states(mdp, table > 0)]).max(initial=0) > 1e-6 * np.abs(values).max():
        raise UsageError("at gamma 1 a loop without reward leaves the values undetermined; use a gamma below 1")
    return _result(mdp, table, values, gamma, history)


def _result(mdp: MDP, table: np.ndarray, values: np.ndarray, gamma: float, history: History) -> TabularResult:
    policy = TabularPolicy(table, Spaces([mdp.num_states], True, mdp.num_actions))
    return Result(policy, values, history, action_values(mdp, values, gamma))
