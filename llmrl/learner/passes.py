"""Forward passes over episodes: split by the token budget, and shared out among ranks."""

from collections.abc import Callable, Iterator, Sequence
from statistics import fmean
from typing import TypeVar

import torch
from torch import Tensor

from llmrl.config import TrainingConfig
from llmrl.distributed.ranks import Ranks
from llmrl.models.hardware import working_memory
from llmrl.models.network import Network, Outputs
from llmrl.packing import Packer
from llmrl.types import Batch, Episode

T = TypeVar("T")

# On a CPU, larger passes are no faster for each token. They pay only by repeating a long prefix less often.
_CPU_TOKENS, _CPU_TOKENS_PER_PROMPT_TOKEN = 1280, 8
_GPU_TOKENS = 32768


def _activation_bytes(network: Network, checkpointing: bool) -> int:
    """A rough upper estimate of what one token keeps for the backward pass."""
    config = network.config
    inner = getattr(config, "intermediate_size", None)
    inner = inner if isinstance(inner, int) else 4 * config.hidden_size
    layer = (16 * config.hidden_size + 4 * inner) * network.dtype.itemsize
    if checkpointing:
        return 2 * layer + config.num_hidden_layers * config.hidden_size * network.dtype.itemsize
    return layer * config.num_hidden_layers


class Passes:
    def __init__(self, policy: Network, config: TrainingConfig, ranks: Ranks) -> None:
        self._policy, self._config, self._ranks = policy, config, ranks
        self._ceiling = config.max_tokens_per_batch or _GPU_TOKENS

    def packer(self, episodes: Sequence[Episode]) -> Packer:
        budget, device = self._ceiling, self._policy.device
        if self._config.max_tokens_per_batch is None:
            fits = working_memory(device) // _activation_bytes(self._policy, self._config.gradient_checkpointing)
            budget = min(budget, *self._ranks.gather(lambda: fits))
            if device.type == "cpu":
                # Long prompts count for more, since they cost more to repeat.
                lengths = [len(episode.prompt_ids) for episode in episodes]
                typical = int(fmean(lengths, lengths)) if self._policy.batch_shape == "tree" else 0
                budget = min(budget, max(_CPU_TOKENS, _CPU_TOKENS_PER_PROMPT_TOKEN * typical))
        return Packer(self._policy.batch_shape, max(budget, 1))

    def split(self, episodes: Sequence[Episode]) -> Iterator[tuple[list[int], Batch, bool]]:
        """This rank's micro-batches: which episodes, packed, and whether they count.

        Sharded ranks must run in step, so one with nothing to do runs an episode that does not count.
        """
        packer = self.packer(episodes)
        for part in self._ranks.share(packer.split(episodes, self._ranks.size)):
            if part or self._ranks.shards:
                yield part or [0], packer.pack([episodes[index] for index in part or [0]]), bool(part)

    def within_memory(self, work: Callable[[], T], episodes: Sequence[Episode]) -> T:
        """Runs `work` again with half the budget each time that memory runs out, which changes only rounding."""
        while True:
            budget = self.packer(episodes).max_tokens
            try:
                return work()
            except torch.OutOfMemoryError:
                longest = max(len(episode.prompt_ids) + len(episode.completion_ids) for episode in episodes)
                if self._ranks.size > 1 or budget <= longest:
                    raise
            self._ceiling = budget // 2
            torch.cuda.empty_cache()

    @torch.no_grad()
    def measure(self, network: Network, episodes: Sequence[Episode]) -> list[Outputs]:
        """Each episode's log-probabilities and values under `network`, on every rank."""
        if not episodes:
            return []

        def measure_share() -> dict[int, Outputs]:
            results = {}
            for part, batch, counts in self.split(episodes):
                outputs = network(batch, temperature=self._config.temperature)
                lengths = [episodes[index].num_actions for index in part]
                logprobs, values = (_by_episode(head, lengths) for head in (outputs.logprobs, outputs.values))
                results.update({index: Outputs(p, None, v) for index, p, v in zip(part, logprobs, values) if counts})
            return results

        share = self.within_memory(measure_share, episodes)
        results = {index: outputs for each in self._ranks.gather(lambda: share) for index, outputs in each.items()}
        return [results[index] for index in range(len(episodes))]


def _by_episode(flat: Tensor | None, lengths: list[int]) -> Sequence[Tensor | None]:
    return [None] * len(lengths) if flat is None else [part.clone() for part in flat.cpu().split(lengths)]
