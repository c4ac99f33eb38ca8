"""Temporal-difference control. The two methods differ only in the next action that they bootstrap from."""

from functools import partial

import numpy as np

from llmrl.classic.config import TDControlConfig
from llmrl.classic.environments import EnvLike
from llmrl.classic.result import Progress
from llmrl.classic.tabular.episodes import Step, TabularRun
from llmrl.classic.tabular.policy import TabularResult


def sarsa(
    env: EnvLike, config: TDControlConfig = TDControlConfig(), seed: int = 0, *, progress: Progress | None = None
) -> TabularResult:
    """Q(s, a) += alpha (r + gamma Q(s', a') - Q(s, a)) for the a' taken, so Q counts the cost of exploring."""
    run = TabularRun(env, config, seed, progress)
    q = np.zeros((run.states, run.actions))
    for _ in range(config.episodes):
        alpha, explore = config.step_size_at(run.done), partial(run.explore, q, config.epsilon_at(run.done))
        steps = run.episode(explore)
        step = next(steps)
        for following in steps:
            _update(q, step, following.action, alpha, run.gamma)
            step = following
        _update(q, step, explore(step.next_state), alpha, run.gamma)
    return run.control(q)


def q_learning(
    env: EnvLike, config: TDControlConfig = TDControlConfig(), seed: int = 0, *, progress: Progress | None = None
) -> TabularResult:
    """Q(s, a) += alpha (r + gamma max Q(s', .) - Q(s, a)), so Q is the greedy policy's, whatever was explored."""
    run = TabularRun(env, config, seed, progress)
    q = np.zeros((run.states, run.actions))
    for _ in range(config.episodes):
        alpha, explore = config.step_size_at(run.done), partial(run.explore, q, config.epsilon_at(run.done))
        for step in run.episode(explore):
            _update(q, step, q[step.next_state].argmax(), alpha, run.gamma)
    return run.control(q)


def _update(q: np.ndarray, step: Step, next_action: int, alpha: float, gamma: float) -> None:
    target = step.target(q[step.next_state, next_action], gamma)
    q[step.state, step.action] += alpha * (target - q[step.state, step.action])
