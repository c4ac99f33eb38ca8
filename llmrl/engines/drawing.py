"""Draws tokens by inverting the cumulative distribution, each reply from a random stream of its own."""

import random
from collections.abc import Sequence

import torch
from torch import Tensor

from llmrl.engines.protocol import Reply, Request, Sampling
from llmrl.errors import RunError
from llmrl.models.heads import tempered

_BLOCK = 128


class Draft:
    """A reply being written. What it draws depends on its seed and position, never on its neighbours."""

    def __init__(self, request: Request) -> None:
        self.request = request
        self.ids: list[int] = []
        self.logprobs: list[float] = []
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
    entries = torch.searchsorted(cumulative, thresholds).clamp_(max=weights.shape[-1] - 1)
    # A GPU sums in parallel, and its rounding can leave a sliver of the range to an entry that has none.
    entries = entries.where(weights.gather(1, entries) > 0, weights.argmax(-1, keepdim=True))
    return entries, 1 - (cumulative.gather(1, entries) - thresholds) / weights.gather(1, entries)


def draw(logits: Tensor, uniforms: Tensor, sampling: Sampling) -> tuple[Tensor, Tensor]:
    """Tokens and their log-probabilities, [rows] each. Greedy tokens are scored at temperature 1."""
    scores = tempered(logits, sampling.temperature or 1.0)
    if sampling.temperature == 0:
        chosen, tokens = scores.log_softmax(-1).max(-1)
        return tokens, chosen
    if sampling.top_k or sampling.top_p < 1:
        scores = _keep_likeliest(scores, sampling.top_k, sampling.top_p)
    probabilities = scores.softmax(-1)
    if padding := -scores.shape[-1] % _BLOCK:
        probabilities = torch.nn.functional.pad(probabilities, (0, padding))
    # A running sum is slow, so it finds a block first, and then a token in that block.
    blocks = probabilities.unflatten(-1, (-1, _BLOCK))
    block, fractions = _invert(blocks.sum(-1), 1 - uniforms[:, None])
    place, _ = _invert(blocks.take_along_dim(block[..., None], 1).squeeze(1), fractions)
    tokens = block * _BLOCK + place
    return tokens.squeeze(1), probabilities.gather(1, tokens).squeeze(1).log()


def extend(drafts: Sequence[Draft], logits: Tensor, sampling: Sampling) -> list[Reply]:
    """Adds a token to each draft, and returns those that it finished."""
    uniforms = torch.tensor([draft.stream.random() for draft in drafts], device=logits.device)
    tokens, logprobs = draw(logits, uniforms, sampling)
    if not logprobs.isfinite().all():
        raise RunError("The model's logits are not finite. If training diverged, lower learning_rate.")
    replies = []
    for draft, token, logprob in zip(drafts, tokens.tolist(), logprobs.tolist()):
        draft.ids.append(token)
        draft.logprobs.append(logprob)
        if finish := sampling.finish(draft.ids, draft.request.max_tokens):
            replies.append(Reply(draft.request.key, tuple(draft.ids), tuple(draft.logprobs), finish))
    return replies
