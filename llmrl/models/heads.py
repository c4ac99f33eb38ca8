"""From hidden states to log-probabilities and values."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

_CHUNK_LOGITS = 3 * 2**24
_GPU_CHUNK_FACTOR = 5
# On a CPU the softmax runs over slices that stay in the cache.
_CPU_SLICE_LOGITS = 2**19


def token_logprobs(
    to_logits: Callable[[Tensor], Tensor],
    hidden: Tensor,
    actions: Tensor,
    *,
    vocabulary: int,
    temperature: float,
    with_entropy: bool,
) -> tuple[Tensor, Tensor]:
    """Log-probabilities and entropies (zeros unless asked for), [actions] each, from a chunk of logits at a time."""

    def score(hidden: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
        return _LogSoftmaxAt.apply(to_logits(hidden), actions, temperature, with_entropy)

    size = max(_CHUNK_LOGITS * (_GPU_CHUNK_FACTOR if hidden.is_cuda else 1) // vocabulary, 1)
    # The backward pass starts with the last chunk, which alone needs no recomputing. So the short one goes first.
    whole, rest = divmod(len(hidden), size)
    sizes = [rest] * bool(rest) + [size] * whole
    *earlier, last = zip(hidden.split(sizes), actions.split(sizes))
    chunks = [checkpoint(score, *chunk, use_reentrant=False, preserve_rng_state=False) for chunk in earlier]
    logprobs, entropies = zip(*chunks, score(*last))
    return torch.cat(logprobs), torch.cat(entropies)


def _slices(logits: Tensor) -> list[slice]:
    size = max(_CPU_SLICE_LOGITS // logits.shape[1], 2) if logits.is_cpu else len(logits)
    return [slice(start, start + size) for start in range(0, len(logits), size)]


def tempered(logits: Tensor, temperature: float) -> Tensor:
    return logits.float() if temperature == 1 else logits.float() / temperature


class _LogSoftmaxAt(torch.autograd.Function):
    """Works in fp32, but keeps only the logits, in their own precision."""

    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, actions: Tensor, temperature: float, with_entropy: bool
    ) -> tuple[Tensor, Tensor]:
        chosen, entropies = (logits.new_zeros(len(logits), dtype=torch.float32) for _ in range(2))
        for rows in _slices(logits):
            logprobs = tempered(logits[rows], temperature).log_softmax(-1)
            chosen[rows] = logprobs.gather(1, actions[rows, None]).squeeze(1)
            if with_entropy:
                entropies[rows] = -logprobs.exp().mul_(logprobs).sum(-1)
        ctx.save_for_backward(logits, actions, chosen, entropies)
        ctx.temperature, ctx.with_entropy = temperature, with_entropy
        return chosen, entropies

    @staticmethod
    def backward(ctx: Any, chosen_grad: Tensor, entropy_grad: Tensor) -> tuple[Tensor | None, ...]:
        logits, actions, chosen, entropies = ctx.saved_tensors
        chosen_grad, entropy_grad = chosen_grad / ctx.temperature, entropy_grad / ctx.temperature
        logits_grad = torch.empty_like(logits)
        for rows in _slices(logits):
            # The softmax works in fp32 inside, and its result is about to be rounded anyway.
            scores = (
                logits[rows]
                if ctx.temperature == 1 and not ctx.with_entropy
                else tempered(logits[rows], ctx.temperature)
            )
            factor = chosen_grad[rows, None]
            if ctx.with_entropy:
                factor = factor + entropy_grad[rows, None] * (scores.log_softmax(-1) + entropies[rows, None])
            torch.mul(scores.softmax(-1), -factor.to(scores.dtype), out=logits_grad[rows])
        # For the chosen token that would lose 1 - p to rounding.
        own = -chosen_grad * chosen.expm1() - entropy_grad * chosen.exp() * (chosen + entropies)
        logits_grad.scatter_(1, actions[:, None], own[:, None].to(logits.dtype))
        return logits_grad, None, None, None


class ValueHead(nn.Module):
    """A linear read-out in fp32, zero at the start.

    A few of a language model's features are hundreds of times larger than the rest, and would drown them. So the
    head reads features standardised by their spread in `sample`, [tokens, width], which also frees its learning
    rate from the model.
    """

    centre: Tensor
    spread: Tensor

    def __init__(self, sample: Tensor) -> None:
        super().__init__()
        std, mean = torch.std_mean(sample.float(), 0)
        self.register_buffer("centre", mean)
        self.register_buffer("spread", (std + 0.1 * std.median() + 1e-6) * len(std) ** 0.5)
        self.weight = nn.Parameter(torch.zeros_like(mean))
        self.bias = nn.Parameter(mean.new_zeros(1))

    @torch.no_grad()
    def imitate(self, weight: Tensor) -> None:
        """From now on gives `hidden @ weight`."""
        self.weight.copy_(weight.float() * self.spread)
        self.bias.copy_(weight.float() @ self.centre)

    def forward(self, hidden: Tensor) -> Tensor:
        return (hidden.float() - self.centre) @ (self.weight.float() / self.spread) + self.bias.float()
