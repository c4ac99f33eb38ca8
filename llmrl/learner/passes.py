"""Forward passes over episodes: split into micro-batches by the token budget, and shared out among ranks."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from llmrl.distributed.ranks import Ranks
from llmrl.distributed.weights import Weights
from llmrl.learner.budget import Budget
from llmrl.models.network import Network, Networks, Outputs
from llmrl.packing import Packer
from llmrl.types import Batch, Episode


class MicroBatch(NamedTuple):
    indices: list[int]  # of its episodes
    batch: Batch
    temperature: float
    counts: bool  # Sharded ranks must run in step, so one with nothing to do runs an episode that does not count.


class Passes:
    """Every rank must make the same calls, with the same episodes."""

    def __init__(self, networks: Networks, weights: Weights, ranks: Ranks, max_tokens: int | None) -> None:
        self._policy, self._ranks = networks.policy, ranks
        self._budget = Budget(networks, weights, ranks, max_tokens)

    def run[T](self, episodes: Sequence[Episode], work: Callable[[Iterator[MicroBatch]], T]) -> list[T]:
        """Every rank's result of `work` on its own micro-batches.

        Each time that memory runs out, `work` runs again on smaller ones, which changes only rounding.
        """
        while True:
            budget = self._budget.tokens(episodes)
            try:
                result = work(self._micro_batches(episodes, budget))
                break
            except torch.OutOfMemoryError:
                longest = max(len(episode.prompt_ids) + len(episode.completion_ids) for episode in episodes)
                if self._ranks.size > 1 or budget <= longest:
                    raise
            self._budget.lower_to(budget // 2)
            torch.cuda.empty_cache()
        return self._ranks.gather(lambda: result)

    def _micro_batches(self, episodes: Sequence[Episode], budget: int) -> Iterator[MicroBatch]:
        packer = Packer(self._policy.batch_shape, budget)
        for temperature in dict.fromkeys(episode.temperature for episode in episodes):
            alike = [index for index, episode in enumerate(episodes) if episode.temperature == temperature]
            for part in self._ranks.share(packer.split([episodes[index] for index in alike], self._ranks.size)):
                if part or self._ranks.shards:
                    indices = [alike[place] for place in part or [0]]
                    batch = packer.pack([episodes[index] for index in indices])
                    yield MicroBatch(indices, batch, temperature, bool(part))

    @torch.no_grad()
    def measure(self, network: Network, episodes: Sequence[Episode]) -> list[Outputs]:
        """Each episode's log-probabilities and values under `network`, on every rank."""

        def measure_share(micro_batches: Iterator[MicroBatch]) -> dict[int, Outputs]:
            results: dict[int, Outputs] = {}
            for indices, batch, temperature, counts in micro_batches:
                outputs = network(batch, temperature=temperature)
                lengths = [episodes[index].num_actions for index in indices]
                logprobs, values = (_by_episode(head, lengths) for head in (outputs.logprobs, outputs.values))
                results |= {index: Outputs(p, None, v) for index, p, v in zip(indices, logprobs, values) if counts}
            return results

        results = {**share for share in self.run(episodes, measure_share)} if episodes else {}
        return [results[index] for index in range(len(episodes))]


def _by_episode(flat: Tensor | None, lengths: list[int]) -> Sequence[Tensor | None]:
    return [None] * len(lengths) if flat is None else [part.clone() for part in flat.cpu().split(lengths)]
