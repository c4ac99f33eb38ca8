"""Checks targets that may come from a user's own loop."""

from collections.abc import Sequence
from dataclasses import fields, replace
from typing import Any

import torch
from torch import Tensor

from llmrl.errors import UsageError
from llmrl.types import Episode, Target


def checked_episodes(episodes: Sequence[Episode]) -> list[Episode]:
    if isinstance(episodes, Episode):
        raise UsageError("Expected a list of episodes. Put a single one in brackets.")
    listed = list(episodes)
    for index, episode in enumerate(listed):
        if not isinstance(episode, Episode):
            raise UsageError(
                f"Expected a flat list of episodes from sample() or episode(), but item {index} is {episode!r:.60}."
            )
        if not episode.num_actions:
            raise UsageError(f"Episode {index} has no actions.")
    return listed


def checked_targets(targets: Sequence[Target], *, has_critic: bool) -> list[Target]:
    """The same targets, with each of their numbers as a finite tensor of [actions] on the CPU."""
    if isinstance(targets, Target):
        raise UsageError("Expected a list of targets. Put a single one in brackets.")
    listed = list(targets)
    for index, target in enumerate(listed):
        if not isinstance(target, Target):
            raise UsageError(f"Expected a flat list of Target(episode, advantage), but item {index} is {target!r:.60}.")
    checked_episodes([target.episode for target in listed])
    with_returns = {target.returns is not None for target in listed}
    if True in with_returns and not has_critic:
        raise UsageError("Targets with returns train a critic, and only a PPOConfig gives the session one.")
    if len(with_returns) > 1:
        raise UsageError("Some of these targets have returns and some have none. Pass them in separate calls.")
    return [replace(target, **_tensors(target, index)) for index, target in enumerate(listed)]


def by_sequence(target: Target) -> list[Target]:
    """A checked target for each branch of its episode."""
    if not target.episode.branches:
        return [target]
    sequences, tensors = target.episode.sequences, [getattr(target, field.name) for field in fields(Target)[1:]]
    lengths = [each.num_actions for each in sequences]
    parts = ([None] * len(lengths) if tensor is None else tensor.split(lengths) for tensor in tensors)
    return [Target(*row) for row in zip(sequences, *parts)]


def _tensors(target: Target, index: int) -> dict[str, Any]:
    given = {field.name: getattr(target, field.name) for field in fields(Target)[1:]}
    return {
        name: per_action(value, target.episode, f"Target {index}: {name}", UsageError)
        for name, value in given.items()
        if value is not None or name == "advantages"
    }


def per_action(given: Any, episode: Episode, what: str, error: type[Exception]) -> Tensor:
    """A finite tensor of [actions] on the CPU, from a number or a tensor that `what` describes."""
    count = episode.num_actions
    try:
        values: Tensor = torch.as_tensor(given).detach().float().cpu()
    except TypeError, ValueError, RuntimeError:
        raise error(f"{what} must be a number or a tensor, not {given!r:.60}.") from None
    if values.shape not in ((), (count,)):
        raise error(
            f"{what} has shape {list(values.shape)}, but its episode has {count} actions. "
            "Give one number, or one for each action."
        )
    if not values.isfinite().all():
        raise error(f"{what} is not finite. Dividing by the deviation of a tied group is a common cause.")
    return values.expand(count)
