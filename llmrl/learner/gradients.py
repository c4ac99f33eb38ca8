"""Turns targets into optimizer steps."""

import math
import random
from collections import Counter
from collections.abc import Sequence
from functools import partial
from statistics import fmean
from typing import Any

import torch
from torch import Tensor, nn
from transformers import get_scheduler

from llmrl.algorithms.objective import Objective, summarise
from llmrl.config import PPOConfig, TrainingConfig
from llmrl.distributed.ranks import Ranks
from llmrl.distributed.replicated import ReplicatedWeights
from llmrl.errors import RunError
from llmrl.learner.passes import Passes
from llmrl.losses import action_weights
from llmrl.models.network import Network
from llmrl.seeds import derive_seed
from llmrl.types import Target

_MAX_NON_FINITE_IN_A_ROW = 3


def _role(name: str) -> str:
    return "value_head" if ".value_head." in name else name.partition(".")[0]


class Learner:
    def __init__(
        self,
        trained: dict[str, Network],
        weights: ReplicatedWeights,
        passes: Passes,
        config: TrainingConfig,
        ranks: Ranks,
    ) -> None:
        self._trained, self._weights, self._passes, self._config, self._ranks = trained, weights, passes, config, ranks
        rates = {"policy": config.learning_rate}
        if isinstance(config, PPOConfig):
            own_rate = config.critic_learning_rate
            rates["critic"] = config.learning_rate if own_rate is None else own_rate
            rates["value_head"] = config.value_head_learning_rate
        groups: dict[tuple[str, bool], list[nn.Parameter]] = {}
        for name, master in weights.masters.items():
            groups.setdefault((_role(name), master.dim() > 1), []).append(master)
        self.optimizer = torch.optim.AdamW(
            [
                {"params": members, "role": role, "lr": rates[role], "weight_decay": config.weight_decay * is_matrix}
                for (role, is_matrix), members in groups.items()
            ],
            fused=True,
        )
        self._non_finite = 0
        self.updates_begun = 0

    def plan(self, total_steps: int) -> None:
        """Starts afresh, with a schedule over `total_steps`."""
        self.optimizer.state.clear()
        # Adam would make these after the first backward pass, which had then taken their memory for its own.
        for master in self._weights.masters.values():
            moments = {name: torch.zeros_like(master) for name in ("exp_avg", "exp_avg_sq")}
            self.optimizer.state[master] = {"step": torch.zeros((), device=master.device), **moments}
        kind = self._config.lr_scheduler_type.replace("constant", "constant_with_warmup")
        self.scheduler = get_scheduler(kind, self.optimizer, self._config.warmup_steps, total_steps)

    def update(self, targets: Sequence[Target], step: int, beta: float) -> dict[str, float]:
        """All the epochs and minibatches of one step, which counts from 1."""
        config = self._config
        for group, factor in zip(self.optimizer.param_groups, self.scheduler.lr_lambdas):
            group["lr"] = group["initial_lr"] * factor(step - 1)
        warming_up = isinstance(config, PPOConfig) and step <= config.critic_warmup_steps
        totals: Counter[str] = Counter()
        losses, norms = [], []
        for minibatch in self._minibatches(targets, step):
            sums = self._compute_gradients(minibatch, beta, warming_up)
            if not sums:
                continue
            totals.update(sums)
            losses.append(sums["loss"])
            if config.target_kl is not None and sums.get("approx_kl", 0) / sums["actions"] > config.target_kl:
                break
            norms.append(self._apply_gradients(warming_up))
        self.optimizer.zero_grad()
        applied = [norm for norm in norms if math.isfinite(norm)]
        return {
            "loss": fmean(losses or [0.0]),
            "grad_norm": fmean(applied or [0.0]),
            "learning_rate": self.optimizer.param_groups[0]["lr"],
            "updates": len(applied),
            **({"updates_not_finite": len(norms) - len(applied)} if len(norms) > len(applied) else {}),
            **summarise(dict(totals)),
        }

    def _minibatches(self, targets: Sequence[Target], step: int) -> list[list[Target]]:
        """These depend on seed, step and epoch alone, never on ranks or the token budget."""
        count = min(self._config.num_minibatches, len(targets))
        minibatches = []
        for epoch in range(self._config.num_iterations):
            stream = random.Random(derive_seed(self._config.seed, "minibatches", step, epoch))
            # A prompt's episodes stay side by side, so that a minibatch computes few prompts.
            places = {ids: stream.random() for ids in dict.fromkeys(target.episode.prompt_ids for target in targets)}
            order = sorted(targets, key=lambda target: (places[target.episode.prompt_ids], stream.random()))
            minibatches += [order[len(order) * n // count : len(order) * (n + 1) // count] for n in range(count)]
        return minibatches

    def _has_gradient(self, target: Target) -> bool:
        regularised = self._config.entropy_coef > 0 or target.reference_logprobs is not None
        return regularised or target.returns is not None or bool(target.advantages.any())

    def _compute_gradients(self, minibatch: list[Target], beta: float, warming_up: bool) -> dict[str, float]:
        config = self._config
        lengths = torch.tensor([target.episode.num_actions for target in minibatch])
        weights = action_weights(lengths, config.normalizer, config.normalizer_length or config.max_completion_length)
        needed = [index for index, target in enumerate(minibatch) if self._has_gradient(target)]
        if not needed:
            return {}
        targets = [minibatch[index] for index in needed]
        backward = partial(self._backward, targets, weights[needed], beta, warming_up)
        share = self._passes.within_memory(backward, [target.episode for target in targets])
        totals: Counter[str] = Counter()
        for sums in self._ranks.gather(lambda: share):
            totals.update(sums)
        return dict(totals)

    def _backward(self, targets: list[Target], weights: Tensor, beta: float, warming_up: bool) -> dict[str, float]:
        self.optimizer.zero_grad()
        config = self._config
        sums: dict[str, Any] = {}
        for part, batch, counts in self._passes.split([target.episode for target in targets]):
            objective = Objective(
                [targets[index] for index in part], weights[part] * counts, config, self._ranks.device
            )
            for role, network in self._trained.items():
                if warming_up and network.value_head is None:
                    continue
                outputs = network(
                    batch,
                    temperature=config.temperature,
                    with_entropy=config.entropy_coef > 0,
                    value_head_only=warming_up and role == "policy",
                )
                objective.loss(outputs, beta).backward()
            if counts:
                sums.update({name: sums.get(name, 0) + value for name, value in objective.sums.items()})
        return {name: float(value) for name, value in sums.items()}

    def _apply_gradients(self, warming_up: bool) -> float:
        """Takes a step unless the gradient is not finite. Returns its norm before clipping."""
        by_role: dict[str, list[nn.Parameter]] = {}
        for group in self.optimizer.param_groups:
            if not (warming_up and group["role"] == "policy"):
                by_role.setdefault(group["role"], []).extend(group["params"])
        # Each is clipped alone, or the value head's large early gradients would shrink the policy's.
        norms = []
        for masters in by_role.values():
            self._weights.sum_gradients(masters)
            gradients = [master.grad for master in masters if master.grad is not None]
            norms.append(norm := float(self._weights.whole(nn.utils.get_total_norm(gradients))))
            if 0 < self._config.max_grad_norm < norm:
                torch._foreach_mul_(gradients, self._config.max_grad_norm / (norm + 1e-6))
        if not math.isfinite(sum(norms)):
            self._non_finite += 1
            if self._non_finite >= _MAX_NON_FINITE_IN_A_ROW:
                raise RunError(
                    f"The gradient was not finite {self._non_finite} times in a row; none of those updates was "
                    "applied. Lower learning_rate, check the scale of the rewards, or set precision to fp32."
                )
            return math.nan
        self._non_finite = 0
        self.updates_begun += 1
        self.optimizer.step()
        self._weights.refresh()
        return norms[0]
