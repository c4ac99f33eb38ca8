"""GRPO and its relatives: a completion's baseline is the other completions, and there is no critic."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from llmrl.advantages import group_relative, leave_one_out, returns_to_go, reward_scale
from llmrl.algorithms.algorithm import Algorithm, Rewarded, last_action
from llmrl.algorithms.hooks import AdvantageHook
from llmrl.config import GRPOConfig
from llmrl.types import Episode


def undiscounted_returns(token_rewards: Sequence[Tensor]) -> list[Tensor]:
    """REINFORCE++ (Hu 2025), before whitening."""
    return [returns_to_go(rewards, last_action(len(rewards)), gamma=1.0) for rewards in token_rewards]


class GRPO(Algorithm):
    config: GRPOConfig
    estimator_options = ("advantage", "scale_rewards")

    def estimator(self, groups: Sequence[Rewarded]) -> Callable[..., Any]:
        config = self.config
        if config.advantage != "group_mean":
            return leave_one_out if config.advantage == "leave_one_out" else undiscounted_returns
        if config.scale_rewards != "batch":
            return partial(group_relative, scale=config.scale_rewards)
        scale = reward_scale(torch.cat([group.rewards for group in groups]))
        return lambda rewards: group_relative(rewards, "none") / scale

    def _own_advantages(self, hook: AdvantageHook, group: Rewarded) -> list[Tensor]:
        # The others went unscored. The deviation of one reward is NaN, which is no fault of the function.
        if len(group.episodes) == 1 < self.config.num_generations:
            return [torch.zeros(group.episodes[0].num_actions)]
        return super()._own_advantages(hook, group)

    @property
    def whitens(self) -> bool:
        return self.config.advantage == "returns" and self.setup.advantage_func is None

    def counts(self, episode: Episode) -> bool:
        """A masked episode still serves as a baseline for the others."""
        return self.is_trained(episode) if self.whitens else episode.num_actions > 0

    def is_idle(self, rewards: Sequence[float], beta: float) -> bool:
        is_regularised = beta > 0 or self.config.entropy_coef > 0
        return len(set(rewards)) == 1 and not (self.setup.may_learn_from_ties or self.whitens or is_regularised)

    @property
    def max_resamples(self) -> int:
        return self.config.max_resamples

    @property
    def draws_by_signal(self) -> bool:
        return self.config.draw_by_signal

    def _contradictions(self) -> list[tuple[bool, str]]:
        config, setup = self.config, self.setup
        drops_ties = self.max_resamples > 0 or config.draw_by_signal
        has_rewards = setup.has_rewards or config.overlong_buffer or (config.beta and config.kl_in == "reward")
        compares = drops_ties or (config.compares_groups and has_rewards and not setup.advantage_func)
        return [
            (
                bool(compares) and config.num_generations < 2,
                "GRPO compares the completions of one prompt, so num_generations must be at least 2.",
            ),
            (
                drops_ties and setup.has_teacher,
                "max_resamples and draw_by_signal pass over tied groups, on which a teacher still trains.",
            ),
            (
                setup.advantage_func is not None and setup.advantage_func.requires("values"),
                f"{setup.advantage_func} needs values, which only PPO's critic gives.",
            ),
            *super()._contradictions(),
        ]
