"""Finds changes to the user's model that the networks and the optimizer cannot follow."""

from torch import nn
lazy from peft.tuners.tuners_utils import BaseTunerLayer

from llmrl.errors import UsageError


class Wiring:
    """Which of a model's weights are trained. The networks have modules of their own, and take only their values."""

    def __init__(self, model: nn.Module, *, is_sharded: bool) -> None:
        self._is_sharded = is_sharded
        self._trained = self._trained_in(model)

    def _trained_in(self, model: nn.Module) -> dict[str, int]:
        """Sharding swaps the weights in and out itself, so there only their names can be compared."""
        weights = model.named_parameters()
        return {name: 0 if self._is_sharded else id(weight) for name, weight in weights if weight.requires_grad}

    def require_same(self, model: nn.Module) -> None:
        if changed := self._trained_in(model).items() ^ self._trained.items():
            raise UsageError(
                f"The model's {min(changed)[0]} has been frozen, unfrozen, replaced or switched off since the session "
                "or trainer was made, which can follow only new values written in place. Undo that, or make a new one."
            )
        if hasattr(model, "peft_config") and any(isinstance(m, BaseTunerLayer) and m.merged for m in model.modules()):
            raise UsageError("The model's adapter is merged, and would count twice. Call unmerge_adapter() first.")
