"""Forward passes over episodes: split into micro-batches by the token budget, and shared out among ranks."""

import logging
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import islice
from typing import NamedTuple

import torch
from torch import Tensor

from llmrl.distributed.lockstep import Lockstep, OutOfMemory
from llmrl.distributed.ranks import Ranks
from llmrl.distributed.weights import Weights
from llmrl.errors import RunError
from llmrl.learner.budget import Budget
from llmrl.models.network import Network, Networks, Outputs
from llmrl.packing import Packer
from llmrl.types import Batch, Episode

logger = logging.getLogger("llmrl")


class MicroBatch(NamedTuple):
    indices: list[int]  # of its episodes
    batch: Batch
    temperature: float
    counts: bool  # Sharded ranks must run in step, so one with nothing to do runs an episode that does not count.
    is_last: bool  # on this rank


class _Size(NamedTuple):
    tokens: int
    episodes: int


def _noted(micro_batches: Iterator[MicroBatch], sizes: list[_Size]) -> Iterator[MicroBatch]:
    for micro_batch in micro_batches:
        sizes.append(_Size(micro_batch.batch.input_ids.numel(), len(micro_batch.indices)))
        yield micro_batch


class Passes:
    """Every rank must make the same calls, with the same episodes."""

    def __init__(self, networks: Networks, weights: Weights, ranks: Ranks, max_tokens: int | None) -> None:
        self._policy, self._ranks = networks.policy, ranks
        self._lockstep = Lockstep(ranks, networks, weights)
        self._budget = Budget(networks, weights, ranks, self._lockstep, max_tokens)

    def run[T](
        self, episodes: Sequence[Episode], work: Callable[[Iterator[MicroBatch]], T], network: Network | None = None
    ) -> list[T]:
        """Every rank's result of `work` on its own micro-batches, which are packed for `network` or the policy.

        Each time that any rank runs out of memory, all run `work` again on smaller ones, which changes only rounding.
        """
        while True:
            budget = self._budget.tokens(episodes)
            begun: list[_Size] = []
            micro_batches = self._micro_batches(episodes, budget, network or self._policy)
            try:
                return self._lockstep.attempt(partial(work, _noted(micro_batches, begun)))
            except OutOfMemory as error:
                failed = self._ranks.gather(begun.copy)[error.rank]
                self._shrink(budget, failed[-1] if failed else _Size(budget, 1), error)

    def _shrink(self, budget: int, failed: _Size, error: OutOfMemory) -> None:
        where = f" on rank {error.rank}" if self._ranks.size > 1 else ""
        if failed.episodes == 1 and failed.tokens >= budget:
            raise RunError(
                f"One episode of {failed.tokens:,} tokens does not fit in memory{where}, even in a pass of its own. "
                f"Lower max_completion_length, or set gradient_checkpointing or use_peft. {error}"
            ) from error
        smaller = max(min(budget, failed.tokens) // 2, 1)
        self._budget.lower_to(smaller)
        if self._ranks.is_main:
            message = "A pass of %d tokens ran out of memory%s. Going on as with max_tokens_per_batch=%d."
            logger.warning(message, failed.tokens, where, smaller)

    def _micro_batches(self, episodes: Sequence[Episode], budget: int, network: Network) -> Iterator[MicroBatch]:
        packer = Packer(network.batch_shape, budget, network.branch_tokens)
        planned: list[tuple[list[int], float, bool]] = []
        for temperature in dict.fromkeys(episode.temperature for episode in episodes):
            alike = [index for index, episode in enumerate(episodes) if episode.temperature == temperature]
            for part in self._ranks.share(packer.split([episodes[index] for index in alike], self._ranks.size)):
                if part or self._ranks.shards:
                    planned.append(([alike[place] for place in part or [0]], temperature, bool(part)))
        for number, (indices, temperature, counts) in enumerate(planned, 1):
            batch = packer.pack([episodes[index] for index in indices])
            yield MicroBatch(indices, batch, temperature, counts, number == len(planned))

    @torch.no_grad()
    def measure(self, network: Network, episodes: Sequence[Episode]) -> list[Outputs]:
        """Each episode's log-probabilities and values under `network`, on every rank."""
        if any(episode.branches for episode in episodes):
            parts = iter(self.measure(network, [*episode.sequences for episode in episodes]))
            by_head = (zip(*islice(parts, len(episode.sequences))) for episode in episodes)
            return [Outputs(*(None if head[0] is None else torch.cat(head) for head in heads)) for heads in by_head]

        def measure_share(micro_batches: Iterator[MicroBatch]) -> dict[int, Outputs]:
            results: dict[int, Outputs] = {}
            for indices, batch, temperature, counts, _ in micro_batches:
                outputs = network(batch, temperature=temperature)
                lengths = [episodes[index].num_actions for index in indices]
                logprobs, values = (_by_episode(head, lengths) for head in (outputs.logprobs, outputs.values))
                results |= {index: Outputs(p, None, v) for index, p, v in zip(indices, logprobs, values) if counts}
            return results

        results = {**share for share in self.run(episodes, measure_share, network)} if episodes else {}
        return [results[index] for index in range(len(episodes))]


def _by_episode(flat: Tensor | None, lengths: list[int]) -> Sequence[Tensor | None]:
    return [None] * len(lengths) if flat is None else [part.clone() for part in flat.cpu().split(lengths)]
