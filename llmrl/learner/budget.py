"""How many tokens a micro-batch may have."""

import math
from collections.abc import Sequence
from functools import cache, partial
from statistics import fmean

from llmrl.distributed.lockstep import Lockstep, OutOfMemory
from llmrl.distributed.ranks import Ranks
from llmrl.distributed.weights import Weights
from llmrl.learner.footprint import activation_bytes, state_bytes, transient_bytes
from llmrl.models.hardware import available_memory
from llmrl.models.network import Networks
from llmrl.packing import Packer
from llmrl.types import Episode

# On a CPU, larger passes are no faster for each token. They pay only by repeating a long prefix less often.
_CPU_TOKENS, _CPU_TOKENS_PER_PROMPT_TOKEN = 1280, 8
_CPU_EXTRA_WORK = 0.02  # that smaller passes may cost, for the memory that they save
_GPU_TOKENS = 32768
# The rest is for fragmentation on CUDA, and elsewhere for the weights and other programs.
_CUDA_SHARE, _HOST_SHARE = 0.8, 0.25
# A trial pass's fixed costs count as its tokens', so a longer one gives a tighter bound. A CPU's fills one tile.
_CUDA_TRIAL_TOKENS, _HOST_TRIAL_TOKENS = 2048, 96
# So few packed tokens are taken to fit: measuring would cost a good part of the work itself.
_UNMEASURED_TOKENS = 512


class Budget:
    """Every rank must make the same calls, and gets the same answer. On a CPU, earlier calls do not change it."""

    def __init__(
        self, networks: Networks, weights: Weights, ranks: Ranks, lockstep: Lockstep, max_tokens: int | None
    ) -> None:
        self._networks, self._weights, self._ranks, self._lockstep = networks, weights, ranks, lockstep
        self._policy, self._is_cuda = networks.policy, ranks.device.type == "cuda"
        self._is_fixed, self._ceiling = max_tokens is not None, max_tokens or _GPU_TOKENS
        self._trial_tokens = _CUDA_TRIAL_TOKENS if self._is_cuda else _HOST_TRIAL_TOKENS
        self._measured: dict[int, float] = {}  # bytes for a row, by its width

    def tokens(self, episodes: Sequence[Episode]) -> int:
        if self._is_fixed:
            return self._ceiling
        limit, shape = self._limit(episodes), self._policy.batch_shape
        widths = sorted(len(episode.prompt_ids) + episode.action_offsets[-1] for episode in episodes)
        is_small = sum(widths) + len(widths) * self._policy.branch_tokens <= _UNMEASURED_TOKENS
        if shape == "single" or (shape == "tree" and is_small):
            return limit
        room = min(self._ranks.gather(lambda: self._room(sum(episode.num_actions for episode in episodes))))
        return max(min(limit, self._packed_tokens(room)) if shape == "tree" else self._padded(widths, limit, room), 1)

    def lower_to(self, tokens: int) -> None:
        """For the rest of the run."""
        self._ceiling = max(min(self._ceiling, tokens), 1)

    def _limit(self, episodes: Sequence[Episode]) -> int:
        """However much memory there is."""
        if self._ranks.device.type != "cpu":
            return self._ceiling
        # Long prompts count for more, since they cost more to repeat.
        lengths = [len(episode.prompt_ids) for episode in episodes]
        typical = int(fmean(lengths, lengths)) if self._policy.batch_shape == "tree" else 0
        most = min(self._ceiling, max(_CPU_TOKENS, _CPU_TOKENS_PER_PROMPT_TOKEN * typical))

        @cache
        def work(tokens: int) -> int:
            return Packer("tree", tokens, self._policy.branch_tokens).tree_tokens(episodes, self._ranks.size)

        smaller = range(_CPU_TOKENS, most, max(_CPU_TOKENS // 2, most // 16))
        return next((tokens for tokens in smaller if work(tokens) <= (1 + _CPU_EXTRA_WORK) * work(most)), most)

    def _room(self, actions: int) -> int:
        """Bytes for activations."""
        spare = available_memory(self._ranks.device) - state_bytes(self._weights.masters.values(), self._ranks)
        share = _CUDA_SHARE if self._is_cuda else _HOST_SHARE
        return int(share * spare) - transient_bytes(self._networks, self._ranks, actions)

    def _packed_tokens(self, room: int) -> int:
        """On the packed path, memory grows in proportion to the tokens."""
        width = self._within_context(self._trial_tokens)
        while self._row_bytes(width) == math.inf and width > 1:
            width //= 2
        return int(room * width / self._row_bytes(width))

    def _padded(self, widths: list[int], limit: int, room: int) -> int:
        """The most tokens, up to `limit`, with which no pass of padded rows outgrows `room`.

        A token's cost depends on its row's width: eager attention is quadratic, and recurrent layers pad a short row
        to a whole chunk. So each width is measured, unless a wider row's figure already shows that it fits.
        """
        for no_wider, width in reversed(list(enumerate(widths, 1))):
            rows = min(no_wider, limit // width)
            bound = min((size for known, size in self._measured.items() if known >= width), default=math.inf)
            if rows > 1 and rows * bound > room:
                fitting = int(room / self._row_bytes(self._within_context(_rounded_up(width))))
                limit = limit if fitting >= rows else max(fitting, 1) * width
        return limit

    def _within_context(self, width: int) -> int:
        return min(width, self._policy.traits.context or width)

    def _row_bytes(self, width: int) -> float:
        """Infinite if a single row runs out of memory."""
        # A host that runs out of memory kills the process, so it tries no more rows than a pass must hold anyway.
        rows = max(self._trial_tokens // width, 1) if self._is_cuda else 1
        while width not in self._measured:
            try:
                trial = partial(activation_bytes, self._networks, self._ranks, rows, width)
                self._measured[width] = max(self._lockstep.attempt(trial))
            except OutOfMemory:
                rows //= 2
                if not rows:
                    self._measured[width] = math.inf
        return self._measured[width]


def _rounded_up(width: int) -> int:
    """To one of four widths for each doubling, so that a run measures few."""
    return width + -width % max(2 ** width.bit_length() // 8, 16)
