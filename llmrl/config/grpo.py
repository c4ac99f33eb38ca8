"""GRPO's options, and the papers that are settings of them."""

from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from llmrl.config.options import option
from llmrl.config.training import TrainingConfig

_DAPO_SAMPLING = {"max_resamples": 3, "overlong_buffer": 0.2}


@dataclass(frozen=True, kw_only=True)
class GRPOConfig(TrainingConfig):
    presets: ClassVar[dict[str, dict[str, Any]]] = {
        "grpo": {"normalizer": "sequences", "beta": 0.04},
        "dr_grpo": {"normalizer": "constant", "scale_rewards": "none"},
        "dapo": {"epsilon_high": 0.28, **_DAPO_SAMPLING},
        "gspo": {
            "importance_sampling_level": "sequence",
            "normalizer": "sequences",
            "epsilon": 3e-4,
            "epsilon_high": 4e-4,
            "num_minibatches": 4,
        },
        "cispo": {"trust_region": "cispo", "max_ratio": 5.0, **_DAPO_SAMPLING},
        "rloo": {
            "advantage": "leave_one_out",
            "trust_region": "none",
            "normalizer": "constant",
            "normalizer_length": 1,
            "beta": 0.05,
            "kl_in": "reward",
        },
        "reinforce++": {"advantage": "returns", "beta": 0.01, "kl_in": "reward"},
    }

    preset: Literal["grpo", "dr_grpo", "dapo", "gspo", "cispo", "rloo", "reinforce++"] | None = option(
        None, "A paper's settings. Options that you give win over it."
    )
    advantage: Literal["group_mean", "leave_one_out", "returns"] = option(
        "group_mean", "Reward minus the group's mean, minus the others' mean, or whitened returns-to-go."
    )
    scale_rewards: Literal["group", "batch", "none"] = option("group", "Whose deviation divides group_mean.")
    max_resamples: int = option(0, "Extra rollouts a step that replace tied groups with new prompts.", at_least=0)
    draw_by_signal: bool = option(False, "A prompt whose group ties sits out some epochs, and more if it ties again.")

    @property
    def compares_groups(self) -> bool:
        return self.advantage != "returns" or self.max_resamples > 0

    def _contradictions(self) -> list[tuple[bool, str]]:
        return [
            (
                self.advantage != "group_mean" and self.scale_rewards == "batch",
                f"scale_rewards applies to advantage=group_mean, not {self.advantage}.",
            ),
            *super()._contradictions(),
        ]
