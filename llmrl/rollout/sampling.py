"""Draws tokens by inverting the cumulative distribution, each reply from a random stream of its own."""

import random
from collections.abc import Sequence

import torch
from torch import Tensor

from llmrl.errors import RunError
from llmrl.models.heads import tempered
from llmrl.rollout.engine import Reply, Request, Sampling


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


def _keep_likeliest(logprobs: Tensor, top_k: int, top_p: float) -> Tensor:
    ranked, order = logprobs.topk(min(top_k or logprobs.shape[-1], logprobs.shape[-1]))
    probabilities = ranked.softmax(-1)
    ranked = ranked.masked_fill(probabilities.cumsum(-1) - probabilities >= top_p, -torch.inf)
    return torch.full_like(logprobs, -torch.inf).scatter_(-1, order, ranked).log_softmax(-1)


def draw(logits: Tensor, uniforms: Tensor, sampling: Sampling) -> tuple[Tensor, Tensor]:
    """Tokens and their log-probabilities, [rows] each. Greedy tokens are scored at temperature 1."""
    logprobs = tempered(logits, sampling.temperature or 1.0).log_softmax(-1)
    if sampling.temperature == 0:
        chosen, tokens = logprobs.max(-1)
        return tokens, chosen
    truncated = sampling.top_k or sampling.top_p < 1
    if truncated:
        logprobs = _keep_likeliest(logprobs, sampling.top_k, sampling.top_p)
    cumulative = logprobs.exp().cumsum_(-1)
    # A threshold above 0 and at most the total always lands on a token with some probability.
    thresholds = (1 - uniforms[:, None]).clamp(min=2**-25) * cumulative[:, -1:]
    tokens = torch.searchsorted(cumulative, thresholds).clamp_(max=logits.shape[-1] - 1)
    if truncated:
        # A GPU sums in parallel, and its rounding can leave a sliver of the range to a token that was ruled out.
        tokens = tokens.where(logprobs.gather(1, tokens).isfinite(), logprobs.argmax(-1, keepdim=True))
    return tokens.squeeze(1), logprobs.gather(1, tokens).squeeze(1)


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
