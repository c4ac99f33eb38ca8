"""Monte Carlo methods: wait for the episode to end, then move each value towards the return that followed.

Where a time limit cut the episode, the current value of its final state stands in for the rest.
"""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from numpy.typing import ArrayLike

from llmrl.advantages import returns_to_go
from llmrl.classic.config import MonteCarloConfig, MonteCarloControlConfig, OffPolicyConfig
from llmrl.classic.environments import EnvLike
from llmrl.classic.result import Progress
from llmrl.classic.tabular.episodes import Step, TabularRun
from llmrl.classic.tabular.policy import PolicyLike, TabularResult, epsilon_greedy, policy_table
from llmrl.classic.tabular.prediction import PredictionRun
from llmrl.errors import UsageError

type Cell = int | tuple[int, int]  # a state in V, or a state and an action in Q


def discounted_returns(rewards: ArrayLike, gamma: float, final_value: float = 0.0) -> np.ndarray:
    """G_t = r_t + gamma G_{t+1} for one episode, where `final_value` is the return after its last reward."""
    terms = torch.from_numpy(np.append(np.asarray(rewards, dtype=float), final_value))
    return returns_to_go(terms, torch.zeros(len(terms), dtype=torch.bool), gamma)[:-1].numpy()


def monte_carlo_prediction(
    env: EnvLike,
    config: MonteCarloConfig = MonteCarloConfig(),
    seed: int = 0,
    *,
    policy: PolicyLike = None,
    progress: Progress | None = None,
) -> TabularResult:
    """V(s) is the mean return after visits to s."""
    run = PredictionRun(env, config, seed, policy, progress)
    values, visits = run.values, np.zeros(run.states)
    for _ in run.episodes():
        steps = list(run.follow(run.policy))
        returns = _returns(steps, values[steps[-1].next_state], run.gamma)
        _average_in(values, visits, [step.state for step in steps], returns, config)
    return run.result()


def monte_carlo_control(
    env: EnvLike,
    config: MonteCarloControlConfig = MonteCarloControlConfig(),
    seed: int = 0,
    *,
    progress: Progress | None = None,
) -> TabularResult:
    """Q(s, a) is the mean return after taking a in s, while acting epsilon-greedily on Q."""
    run = TabularRun(env, config, seed, progress)
    q, visits = np.zeros((run.states, run.actions)), np.zeros((run.states, run.actions))
    for _ in range(config.episodes):
        epsilon = config.epsilon_at(run.done)
        steps = list(run.episode(partial(run.explore, q, epsilon)))
        final = q[steps[-1].next_state]
        returns = _returns(steps, epsilon_greedy(final, epsilon) @ final, run.gamma)
        _average_in(q, visits, [(step.state, step.action) for step in steps], returns, config)
    return run.control(q)


def off_policy_prediction(
    env: EnvLike,
    config: OffPolicyConfig = OffPolicyConfig(),
    seed: int = 0,
    *,
    policy: PolicyLike = None,
    behaviour: PolicyLike = None,
    progress: Progress | None = None,
) -> TabularResult:
    """V of `policy` from episodes of `behaviour`, which by default is `policy` with `config.epsilon` of noise.

    Each visit's return is weighted by the product of policy / behaviour over the actions from there on.
    """
    run = PredictionRun(env, config, seed, policy, progress)
    target = run.policy
    noisy = (1 - config.epsilon) * target + config.epsilon / run.actions
    acting = noisy if behaviour is None else policy_table(behaviour, run.states, run.actions)
    if len(uncovered := np.argwhere((target > 0) & (acting == 0))):
        state, action = uncovered[0]
        raise UsageError(f"the policy takes action {action} in state {state}, but the behaviour policy never does")
    values, totals = run.values, np.zeros(run.states)
    for _ in run.episodes():
        steps, weight = list(run.follow(acting)), 1.0
        returns = _returns(steps, values[steps[-1].next_state], run.gamma)
        for (state, action, *_), observed in zip(reversed(steps), returns[::-1]):
            weight *= target[state, action] / acting[state, action]
            _weigh_in(values, totals, state, observed, weight, config)
    return run.result()


def off_policy_control(
    env: EnvLike, config: OffPolicyConfig = OffPolicyConfig(), seed: int = 0, *, progress: Progress | None = None
) -> TabularResult:
    """Q of the greedy policy from epsilon-greedy episodes. Only what follows the last exploratory action counts."""
    run = TabularRun(env, config, seed, progress)
    q, totals = np.zeros((run.states, run.actions)), np.zeros((run.states, run.actions))
    for _ in range(config.episodes):
        # The target is fixed for the episode. If a lucky return could make its own actions greedy, it would earn a
        # weight that no later episode outgrows.
        target, acting = epsilon_greedy(q, 0), epsilon_greedy(q, config.epsilon)
        steps, weight = list(run.follow(acting)), 1.0
        returns = _returns(steps, q[steps[-1].next_state].max(), run.gamma)
        for (state, action, *_), observed in zip(reversed(steps), returns[::-1]):
            # Q(s, a) is conditioned on a, so a's own ratio only weighs on earlier steps.
            _weigh_in(q, totals, (state, action), observed, weight, config)
            weight *= target[state, action] / acting[state, action]
    return run.control(q)


def _returns(steps: list[Step], final_value: float, gamma: float) -> np.ndarray:
    return discounted_returns([step.reward for step in steps], gamma, 0.0 if steps[-1].terminated else final_value)


def _average_in(
    table: np.ndarray, visits: np.ndarray, cells: Sequence[Cell], returns: np.ndarray, config: MonteCarloConfig
) -> None:
    seen = set()
    for cell, observed in zip(cells, returns):
        if config.visits == "every" or cell not in seen:
            seen.add(cell)
            visits[cell] += 1
            table[cell] += max(1 / visits[cell], config.min_step_size) * (observed - table[cell])


def _weigh_in(
    table: np.ndarray, totals: np.ndarray, cell: Cell, observed: float, weight: float, config: OffPolicyConfig
) -> None:
    """Keeps the cell at sum(weight * return) over the number of returns (ordinary) or sum(weight) (weighted)."""
    share = weight if config.sampling == "weighted" else 1.0
    if share:
        totals[cell] += share
        table[cell] += (weight * observed - share * table[cell]) / totals[cell]
