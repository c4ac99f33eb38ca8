"""AdamW, with its schedule, gradient clipping and a guard against non-finite gradients."""

import math
import warnings
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import nn
from transformers import get_scheduler

from llmrl.distributed.weights import Weights
from llmrl.errors import RunError, UsageError
from llmrl.models.rounding import spread

_MAX_NON_FINITE_IN_A_ROW = 3


@dataclass(frozen=True)
class OptimizerSettings:
    lr_scheduler_type: str
    warmup_steps: float
    max_steps: int | None
    schedule_points_per_step: int
    adam_beta1: float
    adam_beta2: float
    adam_epsilon: float
    weight_decay: float
    max_grad_norm: float

    def __post_init__(self) -> None:
        if self.lr_scheduler_type != "constant" and self.max_steps is None:
            raise UsageError(f"lr_scheduler_type={self.lr_scheduler_type} needs max_steps, where the rate reaches 0.")
        if 0 < self.warmup_steps < 1 and self.max_steps is None:
            raise UsageError("warmup_steps below 1 is a share of max_steps, which is not set.")

    @property
    def schedule_length(self) -> int:
        return (self.max_steps or 0) * self.schedule_points_per_step

    @property
    def warmup_length(self) -> int:
        return math.ceil(self.warmup_steps * self.schedule_length) if self.warmup_steps < 1 else int(self.warmup_steps)


def _role(name: str) -> str:
    return "value_head" if ".value_head." in name else name.partition(".")[0]


class Optimizer:
    def __init__(self, weights: Weights, rates: Mapping[str, float], settings: OptimizerSettings) -> None:
        """`rates` is by role: "policy", "critic" and "value_head"."""
        self._weights, self._settings = weights, settings
        self._by_role: dict[str, list[nn.Parameter]] = {}
        for name, master in weights.masters.items():
            self._by_role.setdefault(_role(name), []).append(master)
        self.adamw = torch.optim.AdamW(
            [
                {"params": members, "lr": rates[role], "weight_decay": settings.weight_decay * is_matrix}
                for role, masters in self._by_role.items()
                for is_matrix in (True, False)
                if (members := [master for master in masters if (master.dim() > 1) == is_matrix])
            ],
            betas=(settings.adam_beta1, settings.adam_beta2),
            eps=settings.adam_epsilon,
            fused=True,
        )
        kind = settings.lr_scheduler_type.replace("constant", "constant_with_warmup")
        self.scheduler = get_scheduler(kind, self.adamw, settings.warmup_length, settings.schedule_length)
        self.updates_begun = 0
        self._non_finite = 0
        self._unspread = self._rounded = frozenset(name for name in weights.rounded if rates[_role(name)])

    @property
    def learning_rate(self) -> float:
        return self.adamw.param_groups[0]["lr"]

    def make_state(self) -> None:
        """Adam would make its moments after the first backward pass, which had then taken their memory for its own."""
        for master in self._weights.masters.values():
            if master not in self.adamw.state:
                moments = {name: torch.zeros_like(master) for name in ("exp_avg", "exp_avg_sq")}
                self.adamw.state[master] = {"step": torch.zeros((), device=master.device), **moments}

    def reset(self) -> None:
        self.adamw.state.clear()
        self._unspread = self._rounded
        self.make_state()
        self.seek(0)

    def seek(self, finished_steps: int) -> None:
        """Sets the rates for the step after these."""
        self.scheduler.last_epoch = finished_steps * self._settings.schedule_points_per_step - 1
        self.advance()

    def advance(self) -> None:
        """Moves one point along the schedule."""
        # torch takes a schedule that moves before the first update for a mistake, but a resumed run's does.
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            self.scheduler.step()

    def update(self) -> dict[str, float]:
        """Applies the gradients, unless there are none or they are not finite. `grad_norm` is before clipping."""
        settings = self._settings
        if settings.lr_scheduler_type != "constant" and self.scheduler.last_epoch >= settings.schedule_length:
            raise UsageError(f"The {settings.lr_scheduler_type} schedule ended at max_steps={settings.max_steps}.")
        self._weights.sum_gradients()
        # Each role is clipped alone, or the value head's large early gradients would shrink the policy's.
        trained = ([master for master in masters if master.grad is not None] for masters in self._by_role.values())
        norms = [self._clip(masters) for masters in trained if masters]
        metrics = {"grad_norm": 0.0, "learning_rate": self.learning_rate, "updates": 0}
        if not norms:
            return metrics
        if not math.isfinite(sum(norms)):
            self._non_finite += 1
            if self._non_finite >= _MAX_NON_FINITE_IN_A_ROW:
                raise RunError(
                    f"The gradient was not finite {self._non_finite} times in a row; none of those updates was "
                    "applied. Lower learning_rate, check the scale of the rewards, or set precision to fp32."
                )
            return metrics | {"updates_not_finite": 1}
        self._non_finite = 0
        self.updates_begun += 1
        self._spread_before_first_update()
        self.adamw.step()
        # The fused step does not mark its writes, by which another session on the same model would notice them.
        torch.autograd.graph.increment_version(self._weights.masters.values())
        self._weights.refresh()
        return metrics | {"grad_norm": norms[0], "updates": 1}

    def _spread_before_first_update(self) -> None:
        """No sooner, so that a weight which is never updated stays exactly as it came. A resumed one has had it."""
        masters, state = self._weights.masters, self.adamw.state
        moving = {name for name in self._unspread if masters[name].grad is not None}
        self._weights.move_masters((name for name in moving if not state[masters[name]].get("step")), spread)
        self._unspread -= moving

    def _clip(self, masters: list[nn.Parameter]) -> float:
        norm = self._weights.whole(nn.utils.get_total_norm([master.grad for master in masters]))  # type: ignore[misc]
        if 0 < self._settings.max_grad_norm < norm:
            nn.utils.clip_grads_with_norm_(masters, self._settings.max_grad_norm, norm)
        return float(norm)
