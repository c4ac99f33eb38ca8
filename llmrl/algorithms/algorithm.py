"""What an algorithm decides: its critic, and the way from scored groups to targets."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, ClassVar, Protocol

import torch
from torch import Tensor

from llmrl.advantages import whiten
from llmrl.algorithms.hooks import AdvantageHook, Hook, LossHook
from llmrl.config import TrainingConfig
from llmrl.config.options import refuse
from llmrl.distributed.ranks import Ranks
from llmrl.models.network import Network
from llmrl.types import Episode, Group, Target, Task

_SURROGATE_OPTIONS = ("trust_region", "epsilon", "epsilon_high", "max_ratio", "importance_sampling_level")


@dataclass(frozen=True)
class Setup:
    """What a run has beside its config."""

    advantage_func: AdvantageHook | None = None
    loss_func: LossHook | None = None
    has_teacher: bool = False
    has_rewards: bool = True

    @property
    def may_learn_from_ties(self) -> bool:
        return bool(self.has_teacher or self.advantage_func or self.loss_func)


@dataclass(frozen=True)
class Measured:
    """An episode as the networks see it before the update. Tensors are [actions], and None where not needed."""

    episode: Episode
    logprobs: Tensor | None = None
    reference_logprobs: Tensor | None = None
    values: Tensor | None = None
    teacher_logprobs: Tensor | None = None

    def target(self, advantages: Tensor | float, returns: Tensor | None = None) -> Target:
        scores = self.logprobs, self.reference_logprobs, self.values
        return Target(self.episode, advantages, *scores, returns, self.teacher_logprobs)


@dataclass(frozen=True)
class Rewarded:
    """The episodes of one group that have a reward."""

    task: Task
    measured: list[Measured]
    rewards: Tensor  # [episodes], in float64
    token_rewards: list[Tensor]  # [actions] each: the same rewards, where they were earned

    @property
    def episodes(self) -> list[Episode]:
        return [each.episode for each in self.measured]

    @property
    def signals(self) -> dict[str, Any]:
        values = [each.values.double() for each in self.measured if each.values is not None]
        return {"rewards": self.rewards, "token_rewards": self.token_rewards} | ({"values": values} if values else {})


def last_action(length: int) -> Tensor:
    """[actions], true at the last."""
    return torch.arange(length) == length - 1


class Measure(Protocol):
    def __call__(self, episodes: Sequence[Episode], *, with_policy: bool) -> list[Measured]: ...


class Algorithm(ABC):
    estimator_options: ClassVar[tuple[str, ...]]  # those that an advantage_func replaces

    def __init__(self, config: TrainingConfig, setup: Setup) -> None:
        self.config, self.setup = config, setup

    # From groups to targets

    def targets(
        self, groups: Sequence[Group], beta: float, measure: Measure, ranks: Ranks
    ) -> tuple[list[Target], dict[str, float]]:
        """A target for each episode to train on, and metrics."""
        rewarded = self._rewarded(groups, beta, measure)
        if not rewarded:
            return [], {}
        rows = zip([*group.measured for group in rewarded], self._advantages(rewarded, ranks))
        trained = [(each, advantages) for each, advantages in rows if self.is_trained(each.episode)]
        if self.whitens:
            parts = [advantages for _, advantages in trained]
            trained = list(zip([each for each, _ in trained], whiten(torch.cat(parts)).split([*map(len, parts)])))
        return self.with_returns([each.target(advantages) for each, advantages in trained], rewarded)

    def _advantages(self, groups: Sequence[Rewarded], ranks: Ranks) -> list[Tensor]:
        """[actions] for each episode."""
        if (hook := self.setup.advantage_func) is None:
            estimator = Hook(self.estimator(groups))
            results = (zip(estimator.call(group.signals), group.episodes) for group in groups)
            return [own.expand(episode.num_actions) for result in results for own, episode in result]
        # Once, so that the ranks agree even if the function draws random numbers.
        return ranks.on_main(lambda: [*self._own_advantages(hook, group) for group in groups])

    def _own_advantages(self, hook: AdvantageHook, group: Rewarded) -> list[Tensor]:
        return hook.advantages(group.task, group.episodes, group.signals)

    def _rewarded(self, groups: Sequence[Group], beta: float, measure: Measure) -> list[Rewarded]:
        scored = [(group.task, rows) for group in groups if (rows := self._scored(group))]
        needed = [not self.is_idle([reward for _, reward in rows], beta) for _, rows in scored]
        episodes = [episode for (_, rows), is_needed in zip(scored, needed) if is_needed for episode, _ in rows]
        results, rewarded = iter(measure(episodes, with_policy=self.needs_policy)), []
        for (task, rows), is_needed in zip(scored, needed):
            measured = list(islice(results, len(rows))) if is_needed else [Measured(episode) for episode, _ in rows]
            penalties = [self._kl_penalty(each, beta) for each in measured]
            totals = [reward - float(penalty.sum()) for (_, reward), penalty in zip(rows, penalties)]
            by_token = [_token_rewards(*row) - penalty for row, penalty in zip(rows, penalties)]
            rewarded.append(Rewarded(task, measured, torch.tensor(totals, dtype=torch.float64), by_token))
        return rewarded

    def _scored(self, group: Group) -> list[tuple[Episode, float]]:
        """Each episode that counts, with its shaped reward. In a run without rewards, that is 0."""
        rewards = (score.reward if self.setup.has_rewards else 0.0 for score in group.scores)
        return [
            (episode, self._shaped(episode, reward))
            for episode, reward in zip(group.episodes, rewards)
            if reward is not None and episode.error is None and self.counts(episode)
        ]

    def _shaped(self, episode: Episode, reward: float) -> float:
        """With DAPO's penalty for running into the last part of the length limit (Yu et al. 2025)."""
        buffer = self.config.overlong_buffer * self.config.max_completion_length
        longest = max(len(each.completion_ids) for each in episode.sequences)
        overrun = longest - (self.config.max_completion_length - buffer)
        return reward - max(overrun, 0) / buffer if buffer else reward

    def _kl_penalty(self, measured: Measured, beta: float) -> Tensor:
        """[actions]: beta x k1 where the KL goes in the reward, and zeros otherwise."""
        if self.config.kl_in == "loss" or measured.logprobs is None or measured.reference_logprobs is None:
            return torch.zeros(measured.episode.num_actions)
        return beta * (measured.logprobs - measured.reference_logprobs)

    @abstractmethod
    def estimator(self, groups: Sequence[Rewarded]) -> Callable[..., Any]:
        """The built-in `advantage_func` for these groups."""

    @property
    @abstractmethod
    def whitens(self) -> bool:
        """Whether a step's advantages are brought to mean 0 and variance 1."""

    def with_returns(self, targets: list[Target], groups: Sequence[Rewarded]) -> tuple[list[Target], dict[str, float]]:
        """Adds what a critic learns from, and its metrics."""
        return targets, {}

    def is_trained(self, episode: Episode) -> bool:
        return episode.num_actions > 0 and not (self.config.mask_truncated_completions and episode.truncated)

    def counts(self, episode: Episode) -> bool:
        """Whether the advantage function sees it."""
        return self.is_trained(episode)

    def is_idle(self, rewards: Sequence[float], beta: float) -> bool:
        """Whether a group with these rewards is sure to have no gradient."""
        return False

    @property
    def needs_policy(self) -> bool:
        """Whether the targets need a pass of the policy. A step's only update can use its own log-probabilities."""
        return self.config.updates_per_step > 1 or (self.config.beta > 0 and self.config.kl_in == "reward")

    # The run

    def check(self) -> None:
        """Refuses options that do not fit the run's rewards, teacher and hooks."""
        refuse([reason for broken, reason in self._contradictions() if broken])

    def _contradictions(self) -> list[tuple[bool, str]]:
        config, setup = self.config, self.setup
        replaced = {name: "loss_func" for name in _SURROGATE_OPTIONS if setup.loss_func}
        replaced |= {name: "advantage_func" for name in self.estimator_options if setup.advantage_func}
        return [
            (config.keep_best and not setup.has_rewards, "keep_best goes by the evaluation's reward, so it needs one."),
            (config.chose("teacher_coef") and not setup.has_teacher, "teacher_coef needs teacher_model."),
            *(
                (config.chose(name), f"{name} does nothing here, since {by} replaces it.")
                for name, by in replaced.items()
            ),
        ]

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

    @property
    def draws_by_signal(self) -> bool:
        return False

    def next_beta(self, beta: float, kl_per_reply: float | None) -> float:
        """Ziegler et al.'s (2019) proportional controller, with their gain of 0.1."""
        target = self.config.adaptive_kl_target
        if target is None or kl_per_reply is None:
            return beta
        return beta * (1 + 0.1 * min(max(kl_per_reply / target - 1, -0.2), 0.2))


def _token_rewards(episode: Episode, reward: float) -> Tensor:
    """[actions], in float64: each turn's reward where it was earned, and the rest at the end."""
    rewards = torch.tensor(episode.action_rewards or (0.0,) * episode.num_actions, dtype=torch.float64)
    rewards[-1] += reward - rewards.sum()
    return rewards
