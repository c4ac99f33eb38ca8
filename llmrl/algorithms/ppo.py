"""PPO: a token's baseline is a critic's value of the text before it."""

from collections.abc import Sequence
from typing import Any

import torch

from llmrl.advantages import gae, length_adaptive_lambda, whiten
from llmrl.algorithms.algorithm import Algorithm, Measure, episode_ends
from llmrl.config import PPOConfig
from llmrl.errors import UsageError
from llmrl.models.loading import ModelSource
from llmrl.models.network import Network
from llmrl.types import Group, Target


class PPO(Algorithm):
    config: PPOConfig

    def targets(self, groups: Sequence[Group], beta: float, measure: Measure) -> tuple[list[Target], dict[str, float]]:
        config = self.config
        measured, rewards = self.trained_episodes(groups, beta, measure)
        if not measured:
            return [], {}
        lengths = [each.episode.num_actions for each in measured]
        ends = episode_ends(lengths)
        values = torch.cat([each.values for each in measured if each.values is not None]).double()
        # The reward has judged a truncated reply as it stands, so that ends the episode as much as EOS does.
        next_values = values.roll(-1).masked_fill(ends, 0)

        sizes = torch.tensor(lengths)
        lam = (
            length_adaptive_lambda(sizes.double()).repeat_interleave(sizes) if config.lam == "adaptive" else config.lam
        )
        advantages = gae(rewards, values, next_values, ends, config.gamma, lam)
        returns = values + gae(rewards, values, next_values, ends, config.gamma, config.critic_lam)
        if config.whiten_advantages:
            advantages = whiten(advantages)

        metrics = {"value_mean": float(values.mean())}
        if (variance := returns.var(correction=0)) > 1e-12:
            metrics["explained_variance"] = float(1 - (returns - values).var(correction=0) / variance)
        parts = zip(measured, advantages.split(lengths), returns.split(lengths))
        return [each.target(own_advantages, own_returns) for each, own_advantages, own_returns in parts], metrics

    @property
    def needs_policy(self) -> bool:
        return self.config.critic == "shared" or super().needs_policy

    def warms_up(self, step: int) -> bool:
        return step <= self.config.critic_warmup_steps

    def learning_rates(self, policy_rate: float) -> dict[str, float]:
        own = self.config.critic_learning_rate
        rates = {"critic": policy_rate if own is None else own, "value_head": self.config.value_head_learning_rate}
        return super().learning_rates(policy_rate) | rates

    def add_critic(self, policy: Network, tokenizer: Any, max_length: int | None) -> Network | None:
        if self.config.critic == "shared":
            policy.add_value_head()
            return None
        if self.config.critic_model is None:
            critic = policy.fork("critic")
            critic.add_value_head()
            return critic
        source = ModelSource(self.config.critic_model)
        if not tokenizer.get_vocab().items() <= source.tokenizer().get_vocab().items():
            raise UsageError(f"critic_model reads the policy's token ids, but {source.name} has another vocabulary.")
        classifier = source.load_classifier(policy.dtype, policy.device)
        head = getattr(classifier, "score", None)
        if head is None or head.out_features != 1:
            raise UsageError(f"critic_model must be a causal model with one output, which {source.name} is not.")
        critic = Network.of(classifier.base_model.requires_grad_(), policy.dtype, max_length)
        if critic.batch_shape != policy.batch_shape:
            raise UsageError("critic_model and the policy must both take the packed path, or both the plain one.")
        critic.add_value_head(head.weight[0])
        return critic
