"""Turns an id, a gymnasium environment, an MDP or a factory into an environment whose episodes are sure to end."""

from collections.abc import Callable
from typing import Any

import gymnasium as gym
from gymnasium.envs.toy_text import BlackjackEnv
from gymnasium.wrappers import TimeLimit

from llmrl.classic.config import TableConfig
from llmrl.classic.examples import EXAMPLES
from llmrl.classic.mdp import MDP, MDPEnv
from llmrl.errors import UsageError

type EnvLike = str | gym.Env | MDP | Callable[[], gym.Env | MDP]

DEFAULT_STEP_LIMIT = 1000
DEFAULT_GAMMA = 0.99


def make_env(env: EnvLike, max_episode_steps: int | None = None, **env_kwargs: Any) -> gym.Env:
    """`env_kwargs` go to `gymnasium.make`. An environment with no time limit gets one of 1,000 steps."""
    if max_episode_steps is not None and max_episode_steps < 1:
        raise UsageError(f"max_episode_steps must be at least 1, not {max_episode_steps}")
    if isinstance(env, str):
        env = _from_id(env, max_episode_steps, env_kwargs)
    elif env_kwargs:
        raise UsageError(f"{sorted(env_kwargs)} can only be given with an environment's id")
    elif callable(env) and not isinstance(env, gym.Env):
        env = env()
    if isinstance(env, MDP):
        env = MDPEnv(env)
    if not isinstance(env, gym.Env):
        raise UsageError(
            f"expected an id, an MDP, one gymnasium.Env or a function that makes one, not {type(env).__name__}; "
            "algorithms that need several copies make their own"
        )
    if max_episode_steps is None and _has_time_limit(env):
        return env
    return TimeLimit(env, max_episode_steps or DEFAULT_STEP_LIMIT)


def make_mdp(env: EnvLike) -> MDP:
    return env if isinstance(env, MDP) else MDP.from_env(make_env(env))


def gamma_for(env: gym.Env | MDP, config: TableConfig, *, predicts: bool) -> float:
    """A tabular method's discount. Unless `config` sets it, Sutton and Barto's undiscounted tasks get 1."""
    if config.gamma is not None:
        return config.gamma
    task = env if isinstance(env, MDP) else env.unwrapped
    task = task.mdp if isinstance(task, MDPEnv) else task
    if isinstance(task, BlackjackEnv):
        return 1.0
    # Where steps are free, dithering ties with going to the goal at gamma 1, so finding a policy needs a discount.
    if isinstance(task, MDP) and task.undiscounted and (predicts or (task.rewards < 0).any()):
        return 1.0
    return DEFAULT_GAMMA


def _from_id(name: str, max_episode_steps: int | None, env_kwargs: dict[str, Any]) -> gym.Env | MDP:
    try:
        if name in EXAMPLES:
            return EXAMPLES[name](**env_kwargs)
        return gym.make(name, max_episode_steps=max_episode_steps, **env_kwargs)
    except (gym.error.Error, ImportError, TypeError, KeyError, ValueError) as error:
        raise UsageError(f"cannot make the environment {name!r}: {error}") from error


def _has_time_limit(env: gym.Env) -> bool:
    return isinstance(env, TimeLimit) or (isinstance(env, gym.Wrapper) and _has_time_limit(env.env))
