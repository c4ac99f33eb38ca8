"""Experience for the neural methods, from copies of an environment that share each forward pass."""

import math
from collections.abc import Callable, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from llmrl.classic.copies import make_copies
from llmrl.classic.environments import EnvLike
from llmrl.classic.result import History
from llmrl.classic.spaces import Spaces

type Choose = Callable[[np.ndarray, np.random.Generator], np.ndarray]


class Transitions(NamedTuple):
    """Each copy's steps in order, one copy after another."""

    observations: Tensor  # [steps, observation_size]
    actions: Tensor  # [steps], or [steps, action_size] as sampled, before clipping
    rewards: Tensor  # [steps]
    next_observations: Tensor  # at an episode's end its final observation, never the next episode's first
    terminated: Tensor  # [steps], bool: nothing follows, so the next state is worth 0
    ends: Tensor  # [steps], bool: the next row does not continue this one (terminated, timed out or batch over)

    def episode_starts(self) -> Tensor:
        """[episodes]: the first row of each."""
        return self.ends.roll(1).nonzero().squeeze(-1)

    def episode_lengths(self) -> Tensor:
        return self.ends.nonzero().squeeze(-1) + 1 - self.episode_starts()

    def look_ahead(self, n: int, gamma: float) -> Lookahead:
        """From each row, n steps or as many as come before an end."""
        last = torch.arange(len(self.rewards))
        rewards, discounts = self.rewards, torch.full_like(self.rewards, gamma)
        for _ in range(n - 1):
            continues = ~self.ends[last]
            last = last + continues
            rewards = rewards + continues * discounts * self.rewards[last]
            discounts = torch.where(continues, discounts * gamma, discounts)
        discounts = discounts.masked_fill(self.terminated[last], 0)
        return Lookahead(self.observations, self.actions, rewards, discounts, self.next_observations[last])


class Lookahead(NamedTuple):
    """A step's n-step target is rewards + discounts * value(reached)."""

    observations: Tensor
    actions: Tensor
    rewards: Tensor  # [steps]: the discounted sum along the way
    discounts: Tensor  # [steps]: gamma to the number of steps taken, or 0 after termination
    reached: Tensor  # [steps, observation_size]


class Collector:
    """Steps and resets each copy itself. gymnasium's vector environments spend a step on each reset instead."""

    def __init__(self, env: EnvLike, copies: int, rng: np.random.Generator, history: History) -> None:
        self._envs = make_copies(env, copies)
        self.spaces = Spaces.of(self._envs[0])
        self._rng, self._history = rng, history
        self._observations = np.zeros((copies, self.spaces.observation_size), dtype=np.float32)
        self._returns = [0.0] * copies
        self._restart(group_size=1)

    def steps(self, choose: Choose, count: int) -> Transitions:
        """`count` steps of each copy, going on from where the last call stopped."""
        rows: list[list[tuple]] = [[] for _ in self._envs]
        for _ in range(count):
            for index, action in enumerate(choose(self._observations, self._rng)):
                if self._step(index, action, rows[index]):
                    self._reset(index)
        return _stack(rows)

    def episodes(self, choose: Choose, group_size: int = 1) -> Transitions:
        """One whole episode of each copy. Each run of `group_size` copies is reset with one seed."""
        self._restart(group_size)
        rows: list[list[tuple]] = [[] for _ in self._envs]
        running = list(range(len(self._envs)))
        while running:
            actions = choose(self._observations[running], self._rng)
            running = [index for index, action in zip(running, actions) if not self._step(index, action, rows[index])]
        return _stack(rows)

    def _step(self, index: int, action: np.ndarray, rows: list[tuple]) -> bool:
        """Appends one transition to `rows`, and says whether it ended the episode."""
        observation, reward, terminated, truncated, _ = self._envs[index].step(self.spaces.env_action(action))
        features, reward, ended = self.spaces.features(observation), float(reward), bool(terminated or truncated)
        rows.append((self._observations[index].copy(), action, reward, features, bool(terminated), ended))
        self._observations[index] = features
        self._returns[index] += reward
        self._history.total_steps += 1
        if ended or not math.isfinite(reward):  # add_episode refuses that reward, before anything learns from it
            self._history.add_episode(self._returns[index], terminated)
        return ended

    def _restart(self, group_size: int) -> None:
        seeds = self._rng.integers(2**63, size=len(self._envs) // group_size).repeat(group_size)
        for index, seed in enumerate(seeds.tolist()):
            self._reset(index, seed)

    def _reset(self, index: int, seed: int | None = None) -> None:
        self._observations[index] = self.spaces.features(self._envs[index].reset(seed=seed)[0])
        self._returns[index] = 0.0


def _stack(rows: Sequence[Sequence[tuple]]) -> Transitions:
    batch = Transitions(*(torch.from_numpy(np.array(column)) for column in zip(*chain(*rows))))
    batch.ends[np.cumsum([len(copy) for copy in rows]) - 1] = True
    return batch._replace(rewards=batch.rewards.float())
