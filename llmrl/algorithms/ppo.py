"""PPO: a token's baseline is a critic's value of the text before it."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from llmrl.advantages import gae, length_adaptive_lambda
from llmrl.algorithms.algorithm import Algorithm, Rewarded, last_action
from llmrl.algorithms.teacher import require_same_tokens
from llmrl.config import PPOConfig
from llmrl.config.ppo import Lambda
from llmrl.errors import UsageError
from llmrl.models.loading import ModelSource
from llmrl.models.network import Network
from llmrl.types import Target


def group_gae(token_rewards: Sequence[Tensor], values: Sequence[Tensor], gamma: float, lam: Lambda) -> Sequence[Tensor]:
    """[actions] for each episode."""
    lengths = torch.tensor([*map(len, values)])
    joined, ends = torch.cat([*values]), torch.cat([last_action(len(own)) for own in values])
    # The reward has judged a truncated reply as it stands, so that ends the episode as much as EOS does.
    next_values = joined.roll(-1).masked_fill(ends, 0)
    decay = length_adaptive_lambda(lengths.double()).repeat_interleave(lengths) if lam == "adaptive" else lam
    return gae(torch.cat([*token_rewards]), joined, next_values, ends, gamma, decay).split(lengths.tolist())


class PPO(Algorithm):
    config: PPOConfig
    estimator_options = ("lam",)

    def estimator(self, groups: Sequence[Rewarded]) -> Callable[..., Any]:
        return partial(group_gae, gamma=self.config.gamma, lam=self.config.lam)

    @property
    def whitens(self) -> bool:
        return self.config.whiten_advantages

    def with_returns(self, targets: list[Target], groups: Sequence[Rewarded]) -> tuple[list[Target], dict[str, float]]:
        rewards, values = [*group.token_rewards for group in groups], [*group.signals["values"] for group in groups]
        errors = torch.cat([*group_gae(rewards, values, self.config.gamma, self.config.critic_lam)])
        returns = torch.cat(values) + errors
        metrics = {"value_mean": float(torch.cat(values).mean())}
        if (variance := returns.var(correction=0)) > 1e-12:
            metrics["explained_variance"] = float(1 - errors.var(correction=0) / variance)
        return [
            replace(target, returns=own) for target, own in zip(targets, returns.split([*map(len, values)]))
        ], metrics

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
        source = ModelSource(self.config.critic_model, self.config.trust_kwargs)
        require_same_tokens("critic_model", source, tokenizer)
        classifier = source.load_classifier(policy.dtype, policy.device)
        head = getattr(classifier, "score", None)
        if head is None or head.out_features != 1:
            raise UsageError(f"critic_model must be a causal model with one output, which {source.name} is not.")
        critic = Network.of(classifier.base_model.requires_grad_(), policy.dtype, max_length)
        if critic.batch_shape != policy.batch_shape:
            raise UsageError("critic_model and the policy must both take the packed path, or both the plain one.")
        critic.add_value_head(head.weight[0])
        return critic
