"""What the prediction methods share: a fixed policy, a table of its values, and a record of how wrong they are."""

from collections.abc import Iterator

import gymnasium as gym
import numpy as np
from gymnasium import wrappers
from scipy.sparse.csgraph import dijkstra

from llmrl.classic.config import TabularConfig
from llmrl.classic.environments import EnvLike
from llmrl.classic.mdp import MDP
from llmrl.classic.result import Progress, Result
from llmrl.classic.tabular.episodes import TabularRun
from llmrl.classic.tabular.planning import exact_values
from llmrl.classic.tabular.policy import PolicyLike, TabularPolicy, TabularResult, policy_table
from llmrl.errors import UsageError

# Any other wrapper may change rewards, states or actions, and then the model describes another task.
_HARMLESS_WRAPPERS = (
    wrappers.TimeLimit,
    wrappers.OrderEnforcing,
    wrappers.PassiveEnvChecker,
    wrappers.RecordEpisodeStatistics,
)


class PredictionRun(TabularRun):
    predicts = True

    def __init__(
        self, env: EnvLike, config: TabularConfig, seed: int, policy: PolicyLike, progress: Progress | None
    ) -> None:
        super().__init__(env, config, seed, progress)
        self.policy = policy_table(policy, self.states, self.actions)
        self.values = np.zeros(self.states)

    def episodes(self) -> Iterator[int]:
        """Counts the run's episodes, and scores `values` after each. The policy is fixed, so returns show nothing."""
        answer = _answer(self.env, self.policy, self.gamma)
        for number in range(self.config.episodes):
            before = self.values.copy()
            yield number
            if answer is None:
                self.history.value_changes.append(float(np.abs(self.values - before).max()))
            else:
                states, exact = answer
                self.history.value_errors.append(float(np.sqrt(np.mean((self.values[states] - exact) ** 2))))

    def result(self) -> TabularResult:
        self.check_convergence(self.values)
        return Result(TabularPolicy(self.policy, self.spaces), self.values, self.history)


def _answer(env: gym.Env, policy: np.ndarray, gamma: float) -> tuple[np.ndarray, np.ndarray] | None:
    """The states that the policy can act in, and their exact values. None without a model that can be solved."""
    while isinstance(env, _HARMLESS_WRAPPERS):
        env = env.env
    if isinstance(env, gym.Wrapper):
        return None
    try:
        mdp = MDP.from_env(env)
        exact = exact_values(mdp, policy, gamma)
    except UsageError:
        return None
    reached = np.isfinite(dijkstra(mdp.under(policy)[0], indices=np.flatnonzero(mdp.start), min_only=True))
    return reached, exact[reached]
