"""What training asks of the weights, whether each rank holds them all or a slice."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import Protocol

from torch import Tensor, nn

from llmrl.models.rounding import Move

# Runs this rank's backward passes, and calls its argument before the last micro-batch.
type Backward = Callable[[Callable[[], None]], None]


class Weights(Protocol):
    """Every rank must make the same calls."""

    # The trained fp32 weights, as "policy.model.…", "policy.value_head.…", "critic.model.…" and "critic.value_head.…".
    masters: dict[str, nn.Parameter]
    rounded: frozenset[str]  # the masters that the networks compute with in bf16
    version: int  # changes whenever the weights may have

    def backward_passes(self, passes: Backward) -> None:
        """Runs them, and meanwhile begins to sum the ranks' gradients."""

    def sum_gradients(self) -> None:
        """Leaves the sum of all ranks' gradients in the masters."""

    def drop_gradients(self) -> None: ...

    def move_masters(self, names: Iterable[str], move: Move) -> None:
        """The networks follow at the next `refresh`."""

    def refresh(self) -> None:
        """Brings the networks up to date after an optimizer step."""

    def restore_model(self) -> None:
        """Leaves the user's model whole, unless it was loaded in slices."""

    def adopt(self) -> None:
        """Brings the networks up to date after a write to the user's model."""

    def in_model(self) -> AbstractContextManager[None]:
        """Within the block, the user's model is whole."""

    def in_engine(self) -> AbstractContextManager[None]:
        """Within the block, an engine in this process can read the whole policy."""

    def whole(self, tensor: Tensor) -> Tensor:
        """A master, or optimizer state shaped like one, in full."""

    def part(self, tensor: Tensor, master: nn.Parameter) -> Tensor:
        """The inverse of `whole`."""
