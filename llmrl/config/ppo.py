"""PPO's options."""

from dataclasses import dataclass, fields
from typing import Any, ClassVar, Literal

from llmrl.config.options import option
from llmrl.config.training import TrainingConfig

type Lambda = float | Literal["adaptive"]


def _with_default(name: str, default: Any) -> Any:
    shared = next(field for field in fields(TrainingConfig) if field.name == name)
    changed = option(default, "")
    changed.metadata = shared.metadata
    return changed


@dataclass(frozen=True, kw_only=True)
class PPOConfig(TrainingConfig):
    command: ClassVar[str] = "llmrl ppo"

    kl_in: Literal["loss", "reward"] = _with_default("kl_in", "reward")

    critic: Literal["shared", "separate"] = option(
        "shared", "The value head sits on the policy's trunk, or on a copy (under LoRA, a second adapter)."
    )
    critic_model: str | None = option(None, "A reward model to start a separate critic from.")
    critic_learning_rate: float | None = option(
        None, "Rate of a separate critic's trunk; learning_rate if unset.", at_least=0
    )
    value_head_learning_rate: float = option(1e-2, "Rate of the value head.", at_least=0)
    critic_warmup_steps: int = option(0, "First steps, in which only the critic learns.", at_least=0)
    vf_coef: float = option(0.1, "Weight of the value loss.", above=0)
    cliprange_value: float | None = option(0.2, "How far a step may move a value; null for no clipping.", above=0)
    gamma: float = option(1.0, "Discount for each token.", at_least=0, at_most=1)
    lam: Lambda = option(
        0.95, "GAE's lambda for the policy. adaptive is 1 - 1 / (0.05 x length).", at_least=0, at_most=1
    )
    critic_lam: float = option(1.0, "GAE's lambda for the critic's targets.", at_least=0, at_most=1)
    whiten_advantages: bool = option(True, "Give a step's advantages mean 0 and variance 1.")

    def _contradictions(self) -> list[tuple[bool, str]]:
        return [
            (
                self.critic_model is not None and self.critic == "shared",
                "critic_model is a model of its own, so it needs critic=separate.",
            ),
            (
                self.critic_learning_rate is not None and self.critic == "shared",
                "A shared critic's trunk is the policy, which learns at learning_rate. "
                "Set value_head_learning_rate, or critic=separate.",
            ),
            (
                self.critic_warmup_steps >= (self.max_steps or float("inf")),
                "critic_warmup_steps covers all of max_steps, so the policy would never learn.",
            ),
            *super()._contradictions(),
        ]
