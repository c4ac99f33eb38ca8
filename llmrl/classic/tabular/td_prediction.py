"""Temporal-difference prediction: learn a policy's values during the episode, from the values of later states."""

from collections import deque

import numpy as np

from llmrl.classic.config import NStepTDConfig, TDConfig, TDLambdaConfig
from llmrl.classic.environments import EnvLike
from llmrl.classic.result import Progress
from llmrl.classic.tabular.episodes import Step
from llmrl.classic.tabular.policy import PolicyLike, TabularResult
from llmrl.classic.tabular.prediction import PredictionRun


def td_zero(
    env: EnvLike,
    config: TDConfig = TDConfig(),
    seed: int = 0,
    *,
    policy: PolicyLike = None,
    progress: Progress | None = None,
) -> TabularResult:
    """V(s) += alpha (r + gamma V(s') - V(s))"""
    run = PredictionRun(env, config, seed, policy, progress)
    values = run.values
    for _ in run.episodes():
        alpha = config.step_size_at(run.done)
        for step in run.follow(run.policy):
            values[step.state] += alpha * (step.target(values[step.next_state], run.gamma) - values[step.state])
    return run.result()


def n_step_td(
    env: EnvLike,
    config: NStepTDConfig = NStepTDConfig(),
    seed: int = 0,
    *,
    policy: PolicyLike = None,
    progress: Progress | None = None,
) -> TabularResult:
    """V(s_t) moves towards r_t + ... + gamma^(n-1) r_(t+n-1) + gamma^n V(s_(t+n))."""
    run = PredictionRun(env, config, seed, policy, progress)
    values = run.values
    window: deque[Step] = deque()

    def update_oldest(alpha: float) -> None:
        target = values[window[-1].next_state]
        for step in reversed(window):
            target = step.target(target, run.gamma)
        state = window.popleft().state
        values[state] += alpha * (target - values[state])

    for _ in run.episodes():
        alpha = config.step_size_at(run.done)
        for step in run.follow(run.policy):
            window.append(step)
            if len(window) == config.n_steps:
                update_oldest(alpha)
        while window:
            update_oldest(alpha)
    return run.result()


def td_lambda(
    env: EnvLike,
    config: TDLambdaConfig = TDLambdaConfig(),
    seed: int = 0,
    *,
    policy: PolicyLike = None,
    progress: Progress | None = None,
) -> TabularResult:
    """Each TD error updates every state of the episode so far, by an accumulating trace that decays by gamma lambda."""
    run = PredictionRun(env, config, seed, policy, progress)
    values = run.values
    for _ in run.episodes():
        alpha, traces = config.step_size_at(run.done), np.zeros(run.states)
        for step in run.follow(run.policy):
            traces[step.state] += 1
            values += alpha * (step.target(values[step.next_state], run.gamma) - values[step.state]) * traces
            traces *= run.gamma * config.lam
    return run.result()
