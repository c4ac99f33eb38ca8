"""From hidden states to log-probabilities and values."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from llmrl.models.fast.compiled import compiled_on_gpu, compiles_on
from llmrl.models.hardware import total_memory
from llmrl.models.internals import is_patched

_CHUNK_LOGITS = 5 * 2**24
# A GPU's chunk has a logit for so many bytes of the card. It keeps several, a tenth of the card in bf16.
_GPU_BYTES_A_LOGIT, _GPU_KEPT_CHUNKS = 128, 6
# On a CPU the softmax runs over slices that stay in the cache.
_CPU_SLICE_LOGITS = 2**19
_CPU_BLOCKS = 8


def _chunking(vocabulary: int, device: torch.device, copies: int) -> tuple[int, int]:
    """The rows in a chunk, and how many chunks are kept for the backward pass."""
    if device.type != "cuda":
        return max(_CHUNK_LOGITS // vocabulary, 1), 1
    return max(total_memory(device) // (_GPU_BYTES_A_LOGIT * vocabulary * copies), 1), _GPU_KEPT_CHUNKS


def logits_at_once(actions: int, vocabulary: int, device: torch.device, copies: int) -> tuple[int, int]:
    """The most logits that `token_logprobs` holds, and the most of those that are in its fp32 softmax."""
    size, kept = _chunking(vocabulary, device, copies)
    chunk, held = min(actions, size) * vocabulary, min(actions, size * kept) * vocabulary * copies
    if compiles_on(device):
        return held + chunk, 0  # The compiled softmax makes only a chunk's gradient.
    return held, min(chunk, _CPU_SLICE_LOGITS) if device.type == "cpu" else chunk


def token_logprobs(
    to_logits: Callable[[Tensor], list[Tensor]],
    hidden: Tensor,
    actions: Tensor,
    *,
    vocabulary: int,
    temperature: float,
    with_entropy: bool,
    copies: int = 1,
) -> tuple[Tensor, Tensor]:
    """Log-probabilities and entropies (zeros unless asked for), [actions] each, from a chunk of logits at a time.

    `to_logits` makes `copies` tensors of a chunk's size.
    """

    def score(hidden: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
        return _LogSoftmaxAt.apply(actions, temperature, with_entropy, *to_logits(hidden))

    size, kept = _chunking(vocabulary, hidden.device, copies)
    # The backward pass starts with the last chunks, which need no recomputing. So the short one goes first.
    whole, rest = divmod(len(hidden), size)
    sizes = [rest] * bool(rest) + [size] * whole
    chunks = list(zip(hidden.split(sizes), actions.split(sizes)))
    earlier = [checkpoint(score, *chunk, use_reentrant=False, preserve_rng_state=False) for chunk in chunks[:-kept]]
    logprobs, entropies = zip(*earlier, *(score(*chunk) for chunk in chunks[-kept:]))
    return torch.cat(logprobs), torch.cat(entropies)


def logit_blocks(head: nn.Module, hidden: Tensor) -> list[Tensor]:
    """The head's output, side by side. On a CPU narrow products are faster, and fit the holes of the heap."""
    if not hidden.is_cpu or type(head) is not nn.Linear or head.bias is not None or is_patched(head):
        return [head(hidden)]
    return [hidden @ weight.T for weight in head.weight.chunk(_CPU_BLOCKS)]


def _slices(blocks: Sequence[Tensor]) -> Iterator[tuple[slice, Tensor]]:
    """Some rows at a time, with all their logits."""
    count, vocabulary = len(blocks[0]), sum(block.shape[1] for block in blocks)
    size = max(_CPU_SLICE_LOGITS // vocabulary, 2) if blocks[0].is_cpu else count
    for start, parts in zip(range(0, count, size), zip(*(block.split(size) for block in blocks))):
        yield slice(start, start + size), torch.cat(parts, 1) if len(parts) > 1 else parts[0]


def tempered(logits: Tensor, temperature: Tensor | float) -> Tensor:
    return logits.float() / temperature if isinstance(temperature, Tensor) or temperature != 1 else logits.float()


@compiled_on_gpu(batched=2)
def _scored(logits: Tensor, actions: Tensor, temperature: float, with_entropy: bool) -> tuple[Tensor, Tensor | float]:
    logprobs = tempered(logits, temperature).log_softmax(-1)
    entropies = -logprobs.exp().mul_(logprobs).sum(-1) if with_entropy else 0.0
    return logprobs.gather(1, actions[:, None]).squeeze(1), entropies


@compiled_on_gpu(batched=4)
def _logits_grad(
    logits: Tensor, chosen_grad: Tensor, entropy_grad: Tensor, entropies: Tensor, temperature: float, with_entropy: bool
) -> Tensor:
    """But for the chosen tokens' own. The softmax works in fp32 inside, and its result is rounded anyway."""
    scores = logits if temperature == 1 and not with_entropy else tempered(logits, temperature)
    factor = chosen_grad[:, None]
    if with_entropy:
        factor = factor + entropy_grad[:, None] * (scores.log_softmax(-1) + entropies[:, None])
    return scores.softmax(-1).mul_(-factor.to(scores.dtype)).to(logits.dtype)


class _LogSoftmaxAt(torch.autograd.Function):
    """Works in fp32, but keeps only the logits, in their own precision. Slices overwrite them with their gradient."""

    @staticmethod
    def forward(
        ctx: Any, actions: Tensor, temperature: float, with_entropy: bool, *blocks: Tensor
    ) -> tuple[Tensor, Tensor]:
        chosen, entropies = (actions.new_zeros(len(actions), dtype=torch.float32) for _ in range(2))
        for rows, logits in _slices(blocks):
            chosen[rows], entropies[rows] = _scored(logits.detach(), actions[rows], temperature, with_entropy)
        ctx.save_for_backward(actions, chosen, entropies, *blocks)
        ctx.temperature, ctx.with_entropy = temperature, with_entropy
        return chosen, entropies

    @staticmethod
    def backward(ctx: Any, chosen_grad: Tensor, entropy_grad: Tensor) -> tuple[Tensor | None, ...]:
        actions, chosen, entropies, *blocks = ctx.saved_tensors
        chosen_grad, entropy_grad = chosen_grad / ctx.temperature, entropy_grad / ctx.temperature
        # For the chosen token, a product with the softmax would lose 1 - p to rounding.
        own = -chosen_grad * chosen.expm1() - entropy_grad * chosen.exp() * (chosen + entropies)
        grads = [block.detach() for block in blocks]
        for rows, logits in _slices(grads):
            by_row = chosen_grad[rows], entropy_grad[rows], entropies[rows]
            grad = _logits_grad(logits, *by_row, ctx.temperature, ctx.with_entropy)
            # On a CPU, `scatter_` would copy all of it to fp32 and back.
            grad[torch.arange(len(grad), device=grad.device), actions[rows]] = own[rows].to(grad.dtype)
            if grad.shape == grads[0].shape and len(grads) == 1:
                return None, None, None, grad
            for block, part in zip(grads, grad.split(grads[0].shape[1], 1)):
                block[rows] = part
        return None, None, None, *grads


class ValueHead(nn.Module):
    """A linear read-out in fp32, zero at the start.

    A few of a language model's features are hundreds of times larger than the rest, and would drown them. So the
    head reads standardised features, which also frees its learning rate from the model. Their scale is measured once,
    on the run's first episodes: a fixed text could be all unknown tokens to the model.
    """

    centre: Tensor
    spread: Tensor

    def __init__(self, start: Tensor) -> None:
        """At first it gives `hidden @ start`."""
        super().__init__()
        self.weight = nn.Parameter(start.detach().float().clone())
        self.bias = nn.Parameter(self.weight.new_zeros(1))
        self.register_buffer("centre", self.weight.new_zeros(len(start)))
        self.register_buffer("spread", self.weight.new_ones(len(start)))

    @property
    def is_standardised(self) -> bool:
        return bool((self.spread != 1).any())

    def standardise(self, mean: Tensor, mean_square: Tensor) -> None:
        """From the features' moments. The caller rescales the weights, which may be sharded."""
        std = (mean_square - mean.square()).clamp(min=0).sqrt()
        # A few alike states say little of how far later ones will spread.
        spread = (std + 0.1 * std.median()).clamp(min=0.3 * float(mean_square.sqrt().median()) + 1e-6)
        self.centre.copy_(mean)
        self.spread.copy_(spread * len(std) ** 0.5)

    def forward(self, hidden: Tensor) -> Tensor:
        return (hidden.float() - self.centre) @ (self.weight.float() / self.spread) + self.bias.float()
