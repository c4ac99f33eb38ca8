"""Notices, in plain words, when a run is not learning."""

from collections import deque
from collections.abc import Callable, Mapping
from typing import Any

from llmrl.errors import RunError
from llmrl.redaction import scrubbed

_PATIENCE = 3
_MAX_UNSCORED_STEPS = 5
_COLLAPSED_ENTROPY_SHARE = 0.05
_RUNAWAY_KL = 1.0


_WARNINGS = {
    "empty": "No completion was trained on: each was unscored, masked by mask_truncated_completions, or in a tied "
    "group that max_resamples dropped. Check that the rewards return numbers, or raise max_completion_length.",
    "tied": "For {patience} steps every group has tied (mean reward {reward}), so there is nothing to learn from. The "
    "task may be too hard or already solved, the reward may not find the answer in the reply, or replies may be cut "
    "short. A sample: {sample!r}",
    "truncated": "Most replies ({completions/clipped_ratio:.0%}) are truncated at the length limit, so the model may "
    "learn brevity rather than the task. Raise max_completion_length unless you intend this.",
    "entropy": "Entropy has collapsed from {first_entropy:.3g} to {entropy:.3g}, so the model has stopped exploring. "
    "Unless the task is solved, lower learning_rate or raise beta or entropy_coef.",
    "critic": "The critic predicts far worse than a constant would (explained variance {explained_variance:.3g}), so "
    "the advantages are mostly its noise. Lower value_head_learning_rate, or set critic_warmup_steps.",
    "error": "An environment or agent failed, which leaves its episode unscored: {error}",
    "kl": "KL to the starting model has run away, to {kl:.3g} nats a token. Read the completions for signs of reward "
    "hacking, and lower learning_rate or raise beta.",
}


class Diagnosis:
    def __init__(self, compares_groups: bool, may_learn_from_ties: bool = False) -> None:
        self._compares_groups, self._may_learn_from_ties = compares_groups, may_learn_from_ties
        self._recent: deque[Mapping[str, Any]] = deque(maxlen=_PATIENCE)
        self._first_entropy: float | None = None
        self._said: set[str] = set()
        self._unscored_steps, self._error = 0, ""

    def observe(self, metrics: Mapping[str, Any], sample: str, error: str | None = None) -> list[str]:
        """Warnings that this step brings. Each kind is given once."""
        self._recent.append(metrics)
        # In a run without rewards, only an environment's failure leaves an episode unscored.
        is_unscored = metrics["reward"] is None if "reward" in metrics else metrics.get("episodes/ended_by_error") == 1
        self._unscored_steps = self._unscored_steps + 1 if is_unscored else 0
        self._error = error or "every reward returned None"
        self._first_entropy = self._first_entropy or metrics["entropy"]
        symptoms = self._symptoms() | {"error": error is not None}
        new = [kind for kind, present in symptoms.items() if present and kind not in self._said]
        self._said.update(new)
        facts = {**metrics, "patience": _PATIENCE, "sample": sample[:300], "first_entropy": self._first_entropy}
        return [_WARNINGS[kind].format_map(facts | {"error": scrubbed(error or "")}) for kind in new]

    def raise_if_hopeless(self) -> None:
        if self._unscored_steps >= _MAX_UNSCORED_STEPS:
            raise RunError(
                f"No completion has been scored for {_MAX_UNSCORED_STEPS} steps: {str(self._error).rstrip('.')}."
            )

    def _symptoms(self) -> dict[str, bool]:
        def lasting(holds: Callable[[Mapping[str, Any]], bool]) -> bool:
            return len(self._recent) == _PATIENCE and all(map(holds, self._recent))

        return {
            "empty": self._recent[-1]["completions/trained"] == 0,
            "tied": lasting(self._is_stuck_on_ties),
            "truncated": lasting(lambda step: "reward" in step and step["completions/clipped_ratio"] > 0.5),
            "entropy": lasting(lambda step: step["entropy"] < _COLLAPSED_ENTROPY_SHARE * (self._first_entropy or 0)),
            "kl": lasting(lambda step: step.get("kl", 0) > _RUNAWAY_KL),
            "critic": lasting(_critic_is_noise),
        }

    def _is_stuck_on_ties(self, metrics: Mapping[str, Any]) -> bool:
        if "reward" not in metrics or (self._may_learn_from_ties and metrics["grad_norm"]):
            return False
        return not has_signal(metrics, self._compares_groups)


def _critic_is_noise(metrics: Mapping[str, Any]) -> bool:
    # Once rewards hardly vary, any critic explains little of them, and does no harm.
    spread, squared_error = metrics.get("reward_std") or 0, 2 * metrics.get("value_loss", 0)
    return bool(spread) and metrics.get("explained_variance", 0) < -3 and squared_error > 4 * spread**2


def has_signal(metrics: Mapping[str, Any], compares_groups: bool) -> bool:
    """Whether a step's rewards tell any completion from another that it is measured against."""
    return metrics["frac_reward_zero_std"] < 1 if compares_groups else bool(metrics["reward_std"])
