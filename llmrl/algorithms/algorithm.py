"""From scored groups to targets: the one place where GRPO and PPO differ."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from llmrl.config import TrainingConfig
from llmrl.learner.passes import Passes
from llmrl.models.network import Networks, Outputs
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


class Estimator(ABC):
    def __init__(self, config: TrainingConfig, networks: Networks, passes: Passes) -> None:
        self.config, self._networks, self._passes = config, networks, passes

    @abstractmethod
    def targets(self, groups: Sequence[Group], beta: float) -> tuple[list[Target], dict[str, float]]:
        """A target for each episode to train on, and metrics."""

    def is_trained(self, episode: Episode) -> bool:
        return episode.num_actions > 0 and not (self.config.mask_truncated_completions and episode.truncated)

    def shaped(self, episode: Episode, reward: float) -> float:
        """With DAPO's penalty for running into the last part of the length limit (Yu et al. 2025)."""
        buffer = self.config.overlong_buffer * self.config.max_completion_length
        overrun = len(episode.completion_ids) - (self.config.max_completion_length - buffer)
        return reward - max(overrun, 0) / buffer if buffer else reward

    def measure(self, episodes: Sequence[Episode]) -> list[Measured]:
        """Runs only the networks whose results the update cannot get for itself."""
        config, networks = self.config, self._networks
        needs_policy = (
            config.updates_per_step > 1
            or networks.policy.value_head is not None
            or (networks.reference is not None and config.kl_in == "reward")
        )
        policy, reference, critic = (
            self._passes.measure(network, episodes) if network else [Outputs()] * len(episodes)
            for network in (networks.policy if needs_policy else None, networks.reference, networks.critic)
        )
        return [
            Measured(episode, own.logprobs, start.logprobs, valued.values if networks.critic else own.values)
            for episode, own, start, valued in zip(episodes, policy, reference, critic)
        ]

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

    def trained_episodes(self, groups: Sequence[Group], beta: float) -> tuple[list[Measured], Tensor]:
        """The episodes to train on, and their token rewards end to end."""
        rows = [
            (episode, score.reward)
            for group in groups
            for episode, score in zip(group.episodes, group.scores)
            if score.reward is not None and self.is_trained(episode)
        ]
        measured = self.measure([episode for episode, _ in rows])
        rewards = [self.token_rewards(each, reward, beta) for each, (_, reward) in zip(measured, rows)]
        return measured, torch.cat(rewards or [torch.zeros(0)])
