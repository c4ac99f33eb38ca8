"""What an algorithm decides: its critic, and the way from scored groups to targets."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from llmrl.config import TrainingConfig
from llmrl.models.network import Network
from llmrl.types import Episode, Group, Target


@dataclass(frozen=True)
class Measured:
    """An episode as the networks see it before the update. Tensors are [actions], and None where not needed."""

    episode: Episode
    logprobs: Tensor | None = None
    reference_logprobs: Tensor | None = None
    values: Tensor | None = None

    def target(self, advantages: Tensor, returns: Tensor | None = None) -> Target:
        return Target(self.episode, advantages, self.logprobs, self.reference_logprobs, self.values, returns)


def episode_ends(lengths: Sequence[int]) -> Tensor:
    """[actions], true at the last action of each of the episodes laid end to end."""
    ends = torch.zeros(sum(lengths), dtype=torch.bool)
    ends[torch.tensor(lengths).cumsum(0) - 1] = True
    return ends


class Measure(Protocol):
    def __call__(self, episodes: Sequence[Episode], *, with_policy: bool) -> list[Measured]: ...


class Algorithm(ABC):
    def __init__(self, config: TrainingConfig) -> None:
        self.config = config

    @abstractmethod
    def targets(self, groups: Sequence[Group], beta: float, measure: Measure) -> tuple[list[Target], dict[str, float]]:
        """A target for each episode to train on, and metrics."""

    def add_critic(self, policy: Network, tokenizer: Any, max_length: int | None) -> Network | None:
        """Gives the policy a value head, or returns a critic of its own."""
        return None

    def learning_rates(self, policy_rate: float) -> dict[str, float]:
        return {"policy": policy_rate}

    def warms_up(self, step: int) -> bool:
        """Whether only the critic learns in this step, which counts from 1."""
        return False

    @property
    def max_resamples(self) -> int:
        return 0

    def next_beta(self, beta: float, kl_per_reply: float | None) -> float:
        """Ziegler et al.'s (2019) proportional controller, with their gain of 0.1."""
        target = self.config.adaptive_kl_target
        if target is None or kl_per_reply is None:
            return beta
        return beta * (1 + 0.1 * min(max(kl_per_reply / target - 1, -0.2), 0.2))

    @property
    def needs_policy(self) -> bool:
        """Whether the targets need a pass of the policy. A step's only update can use its own log-probabilities."""
        return self.config.updates_per_step > 1 or (self.config.beta > 0 and self.config.kl_in == "reward")

    def is_trained(self, episode: Episode) -> bool:
        return episode.num_actions > 0 and not (self.config.mask_truncated_completions and episode.truncated)

    def shaped(self, episode: Episode, reward: float) -> float:
        """With DAPO's penalty for running into the last part of the length limit (Yu et al. 2025)."""
        buffer = self.config.overlong_buffer * self.config.max_completion_length
        overrun = len(episode.completion_ids) - (self.config.max_completion_length - buffer)
        return reward - max(overrun, 0) / buffer if buffer else reward

    def token_rewards(self, measured: Measured, reward: float, beta: float) -> Tensor:
        """[actions], in float64: each turn's reward where it was earned, the rest at the end, and any KL penalty."""
        episode = measured.episode
        rewards = torch.tensor(episode.action_rewards or (0.0,) * episode.num_actions, dtype=torch.float64)
        rewards[-1] += self.shaped(episode, reward) - rewards.sum()
        return rewards - self.kl_penalty(measured, beta)

    def kl_penalty(self, measured: Measured, beta: float) -> Tensor:
        """[actions]: beta x k1 where the KL goes in the reward, and zeros otherwise."""
        if self.config.kl_in == "loss" or measured.logprobs is None or measured.reference_logprobs is None:
            return torch.zeros(measured.episode.num_actions)
        return beta * (measured.logprobs - measured.reference_logprobs)

    def trained_episodes(self, groups: Sequence[Group], beta: float, measure: Measure) -> tuple[list[Measured], Tensor]:
        """The episodes to train on, and their token rewards end to end."""
        rows = [
            (episode, score.reward)
            for group in groups
            for episode, score in zip(group.episodes, group.scores)
            if score.reward is not None and self.is_trained(episode)
        ]
        measured = measure([episode for episode, _ in rows], with_policy=self.needs_policy)
        rewards = [self.token_rewards(each, reward, beta) for each, (_, reward) in zip(measured, rows)]
        return measured, torch.cat(rewards or [torch.zeros(0)])
