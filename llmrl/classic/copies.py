"""Several independent instances of one task, for the methods that play episodes side by side."""

import inspect
from copy import deepcopy
from typing import Any

import gymnasium as gym
from gymnasium.utils import EzPickle

from llmrl.classic.environments import EnvLike, make_env
from llmrl.classic.spaces import Spaces
from llmrl.errors import UsageError

_ADVICE = "pass its id, or a factory: a function that makes a new environment each time, such as `lambda: MyEnv(...)`"
_COPY_HOOKS = ("__deepcopy__", "__reduce__", "__reduce_ex__", "__getstate__", "__setstate__")


def make_copies(env: EnvLike, count: int) -> list[gym.Env]:
    """An id, an MDP or a factory is made anew for each. An instance is copied, if that is sure to keep the task."""
    first = make_env(env)
    envs = [first, *(_copy(first) if isinstance(env, gym.Env) else make_env(env) for _ in range(count - 1))]
    if len({id(each.unwrapped) for each in envs}) < count:
        raise UsageError(f"this method needs {count} environments, but got the same one more than once; {_ADVICE}")
    if any(Spaces.of(each) != Spaces.of(first) for each in envs):
        raise UsageError("the factory must make the same task each time, but its environments' spaces differ")
    return envs


def _copy(env: gym.Env) -> gym.Env:
    copies: dict[int, Any] = {}  # by the id of each original; under its own id, deepcopy lists the originals
    try:
        copy = deepcopy(env, copies)
    except Exception as error:
        raise UsageError(f"{env.unwrapped} cannot be copied ({error}); {_ADVICE}") from error
    for original in copies.get(id(copies), [env]):
        if fault := _difference(original, copies):
            raise UsageError(f"a copy of {env.unwrapped} could be another task, since {fault}; {_ADVICE}")
    return copy


def _difference(original: Any, copies: dict[int, Any]) -> str | None:
    """Why the copy of one object in an environment might not behave as the original does."""
    kind = type(original)
    # EzPickle, which MuJoCo and Box2D use, calls the constructor again and so forgets whatever was set later.
    if isinstance(original, gym.Env | EzPickle) and any(
        getattr(kind, hook, None) is not getattr(object, hook, None) for hook in _COPY_HOOKS
    ):
        return f"{kind.__name__} has its own way to be copied"
    for name, value in getattr(original, "__dict__", {}).items():
        copied = getattr(copies.get(id(original), original), "__dict__", {}).get(name)
        if isinstance(value, int | float | str) and repr(copied) != repr(value):
            return f"copying changes {kind.__name__}.{name}"
    # Functions are shared, not copied, so every copy's would read the original's state.
    for function in _functions(original):
        if _reads_original(function, copies):
            return f"the function {function.__qualname__} refers to the original"
    return None


def _functions(holder: Any) -> list[Any]:
    """Those among its items or attributes. Tuples are searched too, since deepcopy lists none that it can share."""
    held = holder if isinstance(holder, dict | list | tuple) else getattr(holder, "__dict__", {})
    items = held.values() if isinstance(held, dict) else held
    return [*filter(inspect.isfunction, items), *[*_functions(item) for item in items if isinstance(item, tuple)]]


def _reads_original(function: Any, copies: dict[int, Any]) -> bool:
    if (function.__module__ or "").startswith("gymnasium.") and "render" not in function.__code__.co_names:
        return False  # but for AddRenderObservation's, its wrappers' functions read only the spaces
    variables = inspect.getclosurevars(function)
    captured = [*variables.nonlocals.values(), *variables.globals.values(), *(function.__defaults__ or ())]
    owners = [each.__self__ for each in captured if inspect.ismethod(each)]
    owners += [each for each in captured if isinstance(each, gym.Env) or each is variables.nonlocals.get("self")]
    return any(id(each) in copies for each in owners)
