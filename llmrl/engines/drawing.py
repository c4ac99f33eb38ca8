"""Draws tokens by inverting the cumulative distribution, each reply from a random stream of its own."""

import math
import random
from collections.abc import Sequence

import torch
from torch import Tensor

from llmrl.engines.protocol import Reply, Request, Sampling
from llmrl.errors import RunError
from llmrl.models.fast.compiled import compiled_on_gpu
from llmrl.models.heads import tempered
from llmrl.types import Finish

_BLOCK = 128

type Drawn = tuple[list[int], list[float]]  # tokens and their log-probabilities


class Draft:
    """A reply being written. What it draws depends on its seed and position, never on its neighbours."""

    __slots__ = ("finish", "ids", "logprobs", "max_tokens", "request", "stream")

    def __init__(self, request: Request) -> None:
        self.request, self.max_tokens = request, request.max_tokens
        self.ids, self.logprobs = list(request.begun[0]), list(request.begun[1])
        self.finish: Finish | None = None
        self.rewind()

    def rewind(self) -> None:
        """Takes back any number that was drawn for a token that never came."""
        self.stream = random.Random(self.request.seed)
        for _ in self.ids:
            self.stream.random()


def _keep_likeliest(scores: Tensor, top_k: int, top_p: float) -> Tensor:
    ranked, order = scores.topk(min(top_k or scores.shape[-1], scores.shape[-1]))
    probabilities = ranked.softmax(-1)
    ranked = ranked.masked_fill(probabilities.cumsum(-1) - probabilities >= top_p, -torch.inf)
    return torch.full_like(scores, -torch.inf).scatter_(-1, order, ranked)


def _invert(weights: Tensor, fractions: Tensor) -> tuple[Tensor, Tensor]:
    """In each row, the entry at this fraction of the total weight, and how far through it that is. [rows, 1] each."""
    cumulative = weights.cumsum(-1)
    # A threshold above 0 and at most the total always lands on an entry with some weight.
    thresholds = fractions.clamp(2**-25, 1) * cumulative[:, -1:]
    entries = (cumulative < thresholds).sum(-1, keepdim=True).clamp_(max=weights.shape[-1] - 1)
    # A GPU sums in parallel, and its rounding can leave a sliver of the range to an entry that has none.
    entries = entries.where(weights.gather(1, entries) > 0, weights.argmax(-1, keepdim=True))
    return entries, 1 - (cumulative.gather(1, entries) - thresholds) / weights.gather(1, entries)


@compiled_on_gpu(batched=4)
def _draw_from(logits: Tensor, uniforms: Tensor, rows: Tensor, temperature: Tensor | float) -> tuple[Tensor, Tensor]:
    probabilities = tempered(logits, temperature).softmax(-1)
    if padding := -logits.shape[-1] % _BLOCK:
        probabilities = torch.nn.functional.pad(probabilities, (0, padding))
    # A running sum is slow, so it finds a block first, and then a token in that block.
    blocks = probabilities.unflatten(-1, (-1, _BLOCK))
    block, fractions = _invert(blocks.sum(-1)[rows], 1 - uniforms[:, None])
    chosen = blocks[rows, block.squeeze(1)]
    place, _ = _invert(chosen, fractions)
    return (block * _BLOCK + place).squeeze(1), chosen.gather(1, place).squeeze(1).log()


def draw(
    logits: Tensor, uniforms: Tensor, sampling: Sampling, temperatures: Tensor | None = None, rows: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """A token and its log-probability for each uniform number, from its own row of logits or the one in `rows`.

    `temperatures`, [rows, 1], stands in for the sampling's own. Greedy tokens are scored at temperature 1.
    """
    rows = torch.arange(len(logits), device=logits.device) if rows is None else rows
    if sampling.temperature == 0:
        chosen, tokens = logits.float().log_softmax(-1).max(-1)
        return tokens[rows], chosen[rows]
    temperature = sampling.temperature if temperatures is None else temperatures
    if sampling.top_k or sampling.top_p < 1:
        logits, temperature = _keep_likeliest(tempered(logits, temperature), sampling.top_k, sampling.top_p), 1.0
    return _draw_from(logits, uniforms, rows, temperature)


def next_uniforms(drafts: Sequence[Draft]) -> list[float]:
    return [draft.stream.random() for draft in drafts]


def accept(drafts: Sequence[Draft], drawn: Drawn, sampling: Sampling) -> list[Reply]:
    """Adds a token to each draft that is still open, and returns those that it finished."""
    if not math.isfinite(sum(drawn[1])):
        raise RunError("The model's logits are not finite. If training diverged, lower learning_rate.")
    replies, may_stop = [], sampling.may_stop
    for draft, token, logprob in zip(drafts, *drawn):
        if draft.finish is None:
            draft.ids.append(token)
            draft.logprobs.append(logprob)
            may_end = may_stop(token) or len(draft.ids) >= draft.max_tokens
            if may_end and (reason := sampling.finish(draft.ids, draft.max_tokens)):
                draft.finish = reason
                replies.append(Reply(draft.request.key, tuple(draft.ids), tuple(draft.logprobs), reason))
    return replies


def extend(
    drafts: Sequence[Draft], logits: Tensor, sampling: Sampling, rows: Sequence[int] | None = None
) -> list[Reply]:
    """Draws a token for each draft, from its own row of logits or the one in `rows`, and waits for them."""
    uniforms = torch.tensor(next_uniforms(drafts), device=logits.device)
    shared = None if rows is None else torch.tensor(rows, device=logits.device)
    tokens, logprobs = draw(logits, uniforms, sampling, rows=shared)
    # One read from the device for both. fp32 holds any token's id exactly.
    ids, chosen = torch.stack([tokens.float(), logprobs]).tolist()
    return accept(drafts, (list(map(int, ids)), chosen), sampling)
