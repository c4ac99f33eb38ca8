"""Backward passes, whose gradients add up until the optimizer takes them."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, Protocol

from torch import Tensor

from llmrl.distributed.weights import Weights
from llmrl.learner.passes import MicroBatch, Passes
from llmrl.models.network import Networks, Outputs
from llmrl.types import Episode


class Loss(Protocol):
    episodes: list[Episode]
    trains_policy: bool
    trains_critic: bool
    needs_entropy: bool

    def sums(self, indices: Sequence[int], outputs: Outputs) -> dict[str, Tensor]:
        """The "loss" of these episodes, and any other numbers that are to be added up."""


class Gradients:
    """The gradients are always those of whole losses.

    A failed backward pass leaves part of one. A copy to go back to would take 4 bytes a weight, so the losses are
    kept instead, and run again.
    """

    def __init__(self, networks: Networks, weights: Weights, passes: Passes) -> None:
        self._networks, self._weights, self._passes = networks, weights, passes
        self.losses: list[Loss] = []
        self._are_whole = True

    def add(self, loss: Loss) -> dict[str, float]:
        """Returns the loss's sums over all micro-batches and ranks."""
        totals: Counter[str] = Counter()
        if loss.episodes:
            for sums in self._passes.run(loss.episodes, partial(self._add_share, loss)):
                totals.update(sums)
            # Not before: a rank that has finished its share starts again if another fails.
            self._are_whole = True
        self.losses.append(loss)
        return dict(totals)

    def _add_share(self, loss: Loss, micro_batches: Iterator[MicroBatch]) -> dict[str, float]:
        self.repair()
        self._are_whole = False
        totals: dict[str, Any] = {}
        self._weights.backward_passes(partial(self._backward, loss, micro_batches, totals))
        return {name: float(value) for name, value in totals.items()}

    def _backward(
        self, loss: Loss, micro_batches: Iterator[MicroBatch], totals: dict[str, Any], before_last: Callable[[], None]
    ) -> None:
        for indices, batch, temperature, counts, is_last in micro_batches:
            if is_last:
                before_last()
            for network in self._networks.trained.values():
                is_policy = network is self._networks.policy
                if (is_policy and loss.trains_policy) or (network.value_head is not None and loss.trains_critic):
                    outputs = network(
                        batch,
                        temperature=temperature,
                        with_entropy=loss.needs_entropy,
                        value_head_only=is_policy and not loss.trains_policy,
                    )
                    sums = loss.sums(indices, outputs)
                    (sums["loss"] * counts).backward()
                    totals |= {name: totals.get(name, 0) + value.detach() for name, value in sums.items() if counts}

    def repair(self) -> None:
        """Takes out whatever a failed backward pass has left."""
        if self._are_whole:
            return
        losses = self.losses
        self.clear()
        try:
            for loss in losses:
                self.add(loss)
        except BaseException:
            self.losses, self._are_whole = losses, False
            raise

    def clear(self) -> None:
        self._weights.drop_gradients()
        self.losses, self._are_whole = [], True
