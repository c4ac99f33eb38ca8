"""Turns an id, a gymnasium environment or an MDP into an environment whose episodes are sure to end."""

from typing import Any

import gymnasium as gym
from gymnasium.wrappers import TimeLimit

from llmrl.classic.examples import EXAMPLES
from llmrl.classic.mdp import MDP, MDPEnv
from llmrl.errors import UsageError

type EnvLike = str | gym.Env | MDP

DEFAULT_STEP_LIMIT = 1000


def make_env(env: EnvLike, max_episode_steps: int | None = None, **env_kwargs: Any) -> gym.Env:
    """`env_kwargs` go to `gymnasium.make`. An environment with no time limit gets `DEFAULT_STEP_LIMIT`."""
    if max_episode_steps is not None and max_episode_steps < 1:
        raise UsageError(f"max_episode_steps must be at least 1, not {max_episode_steps}")
    if isinstance(env, str):
        env = _from_id(env, max_episode_steps, env_kwargs)
    elif env_kwargs:
        raise UsageError(f"{sorted(env_kwargs)} can only be given with an environment's id")
    if isinstance(env, MDP):
        env = MDPEnv(env)
    if not isinstance(env, gym.Env):
        raise UsageError(
            f"expected an id, an MDP or one gymnasium.Env, not {type(env).__name__}; "
            "algorithms that need several copies make their own"
        )
    if max_episode_steps is None and _has_time_limit(env):
        return env
    return TimeLimit(env, max_episode_steps or DEFAULT_STEP_LIMIT)


def make_mdp(env: EnvLike) -> MDP:
    return env if isinstance(env, MDP) else MDP.from_env(make_env(env))


def _from_id(name: str, max_episode_steps: int | None, env_kwargs: dict[str, Any]) -> gym.Env | MDP:
    try:
        if name in EXAMPLES:
            return EXAMPLES[name](**env_kwargs)
        return gym.make(name, max_episode_steps=max_episode_steps, **env_kwargs)
    except (gym.error.Error, ImportError, TypeError, KeyError, ValueError) as error:
        raise UsageError(f"cannot make the environment {name!r}: {error}") from error


def _has_time_limit(env: gym.Env) -> bool:
    return isinstance(env, TimeLimit) or (isinstance(env, gym.Wrapper) and _has_time_limit(env.env))
