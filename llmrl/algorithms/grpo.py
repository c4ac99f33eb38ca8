"""GRPO and its relatives: a completion's baseline is the other completions, and there is no critic."""

from collections.abc import Sequence

import torch

from llmrl.advantages import group_relative, is_tied, leave_one_out, returns_to_go, whiten
from llmrl.algorithms.algorithm import Algorithm, Measure, Measured, episode_ends
from llmrl.config import GRPOConfig
from llmrl.types import Group, Target


class GRPO(Algorithm):
    config: GRPOConfig

    @property
    def max_resamples(self) -> int:
        return self.config.max_resamples

    def targets(self, groups: Sequence[Group], beta: float, measure: Measure) -> tuple[list[Target], dict[str, float]]:
        estimate = self._whitened_returns if self.config.advantage == "returns" else self._within_groups
        return (estimate(groups, beta, measure) if groups else []), {}

    def _within_groups(self, groups: Sequence[Group], beta: float, measure: Measure) -> list[Target]:
        config = self.config
        rewards = torch.full((len(groups), config.num_generations), torch.nan, dtype=torch.float64)
        episodes = {}
        for row, group in enumerate(groups):
            for column, (episode, score) in enumerate(zip(group.episodes, group.scores)):
                if score.reward is not None and episode.num_actions:
                    episodes[row, column] = episode
                    rewards[row, column] = self.shaped(episode, score.reward)

        # A tied group has no gradient unless a KL or entropy term gives it one.
        idle = is_tied(rewards) & (beta == 0 and config.entropy_coef == 0)
        needed = [place for place in episodes if not idle[place[0]]]
        measured = dict(zip(needed, measure([episodes[place] for place in needed], with_policy=self.needs_policy)))
        for place, each in measured.items():
            rewards[place] -= self.kl_penalty(each, beta).sum()

        others_only = config.advantage == "leave_one_out"
        advantages = leave_one_out(rewards) if others_only else group_relative(rewards, config.scale_rewards)
        return [
            measured.get(place, Measured(episode)).target(advantages[place].repeat(episode.num_actions))
            for place, episode in episodes.items()
            if self.is_trained(episode)
        ]

    def _whitened_returns(self, groups: Sequence[Group], beta: float, measure: Measure) -> list[Target]:
        """REINFORCE++ (Hu 2025)."""
        measured, rewards = self.trained_episodes(groups, beta, measure)
        if not measured:
            return []
        lengths = [each.episode.num_actions for each in measured]
        advantages = whiten(returns_to_go(rewards, episode_ends(lengths), gamma=1.0))
        return [each.target(own) for each, own in zip(measured, advantages.split(lengths))]
