"""Tries the fused kernel against the portable path, and graphs against a plain pass, before a rollout uses them."""

from collections.abc import Callable
from contextlib import closing

import torch
from torch import Tensor

from llmrl.engines.builtin.fused import FusedLayout
from llmrl.engines.builtin.graphs import PLAIN_SAMPLING
from llmrl.engines.builtin.pages import Plan
from llmrl.engines.builtin.pool import Pool
from llmrl.engines.builtin.portable import PortableLayout
from llmrl.engines.builtin.rollout import Budget, BuiltinRollout, Runner
from llmrl.engines.builtin.scheduler import Scheduler
from llmrl.engines.protocol import Reply, Request
from llmrl.models.attention.interface import Layout
from llmrl.models.attention.tree import TreeLayout
from llmrl.models.probe import AttentionKind, agree, probe_tokens
from llmrl.packing import build_tree


def kernel_agrees(kind: AttentionKind, dtype: torch.dtype, device: torch.device) -> bool:
    """On random states, so it needs none of the model's weights."""
    ways = (FusedLayout.of, FusedLayout.page_size), (PortableLayout, PortableLayout.page_size(dtype))
    actual, expected = (attended(layout, Pool({0: kind}, size, dtype, device)) for layout, size in ways)
    return all(agree(*pair, dtype) for pair in zip(actual, expected, strict=True))


def attended(layout: Callable[[Pool, Plan], Layout], pool: Pool) -> list[Tensor]:
    """A prefill and a decode step, of prompts that part within a page."""
    (heads, key_dim, value_dim), group, *_ = pool.kinds[0]
    scoring, generator = pool.kinds[0].trial_scoring(pool.device), torch.Generator().manual_seed(0)
    scheduler = Scheduler(pool.page_size, 2**16, 8)
    for key, prompt in enumerate([(0,) * 90, (0,) * 70 + (1,) * 5, (0,) * 90, (2,)]):
        scheduler.submit(Request(key, prompt, 1, 0, 100))
    pool.reserve(scheduler.size_pool())

    def attend(plan: Plan) -> Tensor:
        pool.prepare(scheduler.pages.touched, plan.copies)
        query, key, value = (
            torch.randn(heads, len(plan.ids), *dims, generator=generator).to(pool.device, pool.dtype)
            for dims in ((group, key_dim), (key_dim,), (value_dim,))
        )
        return layout(pool, plan).attend(0, query, key, value, scoring)

    return [*map(attend, scheduler.prefills(2**16)), attend(scheduler.step(ahead=True)[0])]


def graphs_agree(runner: Runner) -> bool:
    """Whether one plain pass gives a short rollout's tokens the log-probabilities that the graphs drew them with."""
    network, tokens = runner.network, tuple(probe_tokens(runner.network.model, 8).tolist())
    prompts = [tokens[:3], tokens[:3], tokens[3:7], tokens[7:]]
    replies: list[Reply] = []
    with closing(BuiltinRollout(runner, Budget(2**10, 8, 2**10), PLAIN_SAMPLING)) as rollout:
        for key, prompt in enumerate(prompts):
            rollout.submit(Request(key, prompt, 3 + key, key, 16))
        while rollout.busy:
            replies += rollout.step()

    ids, tree, paths = build_tree([prompts[reply.key] + reply.ids[:-1] for reply in replies])
    hidden = runner.trunk(ids[None].to(network.device), TreeLayout(tree, network.device))
    sources = [*path[-len(reply.ids) :].tolist() for path, reply in zip(paths, replies)]
    logprobs = network.logits(hidden[sources]).float().log_softmax(-1).cpu()
    expected = logprobs[range(len(sources)), [*reply.ids for reply in replies]]
    errors = (torch.tensor([*reply.logprobs for reply in replies]) - expected).abs()
    # A wrong state would move a log-probability by about the spread of its row. Rounding can change a token's experts.
    tolerance = 1e-3 if network.dtype == torch.float32 else 0.1
    return bool((errors / logprobs.nan_to_num(neginf=0).std(-1)).quantile(0.75) <= tolerance)
