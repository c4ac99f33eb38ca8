"""Sets the value head's scale from the first episodes that it meets."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from llmrl.distributed.weights import Weights
from llmrl.learner.passes import MicroBatch, Passes
from llmrl.models.network import Network
from llmrl.types import Episode

_MAX_EPISODES = 32


@torch.no_grad()
def standardise_value_head(network: Network, episodes: Sequence[Episode], passes: Passes, weights: Weights) -> None:
    """Does nothing after the first time. The head's values stay as they are."""
    head = network.value_head
    if head is None or head.is_standardised or not episodes:
        return

    def moments(micro_batches: Iterator[MicroBatch]) -> Tensor:
        """[3, width]: the sums of the features to the powers 0, 1 and 2."""
        sums = torch.zeros(3, len(head.centre), dtype=torch.float64)
        for micro_batch in micro_batches:
            seen: list[Tensor] = []
            with head.register_forward_pre_hook(lambda _, inputs, seen=seen: seen.append(inputs[0].cpu().double())):
                network(micro_batch.batch, value_head_only=True)
            sums += micro_batch.counts * torch.stack([seen[0].pow(power).sum(0) for power in range(3)])
        return sums

    count, total, squares = sum(passes.run(episodes[:: -(-len(episodes) // _MAX_EPISODES)], moments), torch.zeros(()))
    head.standardise(total / count, squares / count)
    weight, bias = (master for name, master in weights.masters.items() if ".value_head." in name)
    start = weights.whole(weight).to(head.centre.device, copy=True)
    if start.any():
        weight.copy_(weights.part(start * head.spread, weight))
        bias.add_(weights.part((start @ head.centre)[None], bias))
        weights.refresh()
