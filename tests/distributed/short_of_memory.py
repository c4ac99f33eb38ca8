"""The part of ranked_runs.py in which a rank runs out of memory."""

import os
from contextlib import contextmanager
from functools import cache
from unittest import mock

import torch

from llmrl import RunError
from llmrl.distributed import gradient_sum, lockstep
from llmrl.distributed.ranks import Ranks
from llmrl.learner import budget
from llmrl.models.network import Network
from tests.learner.test_budget import random_targets, tokens_for
from tests.tiny import make_session

RANK = int(os.environ.get("RANK", 0))
EARLIER, LENGTHS = [9, 14], [13, 12, 14, 11, 14, 13, 12, 10]
EPISODES = [target.episode for target in random_targets(EARLIER)]
# Each rank has one micro-batch at first, or two with HALVED.
PLAIN, HALVED = {"max_tokens_per_batch": 60}, {"max_tokens_per_batch": 30}
REFERENCE = PLAIN | {"beta": 0.1}


class Shortage:
    """Raises at the given calls, counted from 1, on one rank."""

    def __init__(self, calls, rank=1):
        self.calls, self.rank, self.count, self.strikes = calls, rank, 0, 0

    def __call__(self, *_):
        self.count += 1
        if self.rank == RANK and self.count in self.calls:
            self.strikes += 1
            raise torch.OutOfMemoryError("Tried to allocate too much.")


def forward(network):
    return lambda session, shortage: (
        getattr(session.networks, network).layers[1].mlp.register_forward_pre_hook(shortage)
    )


def backward(network):
    def arm(module, inputs, output, shortage):
        if output.requires_grad:
            output.register_hook(shortage)

    return lambda session, shortage: (
        getattr(session.networks, network).layers[0].mlp.register_forward_hook(lambda *passed: arm(*passed, shortage))
    )


def after_the_last_collective(session, shortage):
    return session.networks.reference.register_forward_hook(shortage)


def before(owner, name):
    @contextmanager
    def place(session, shortage):
        own = getattr(owner, name)
        with mock.patch.object(owner, name, lambda *args, **options: shortage() or own(*args, **options)):
            yield

    return place


# Where memory runs out, when, and the session's options.
CASES = {
    "second forward": (forward("policy"), Shortage({2}), HALVED),
    "critic's backward": (
        backward("critic"),
        Shortage({1}, rank=0),
        PLAIN | {"kind": "ppo", "critic": "separate", "beta": 0.0},
    ),
    "amid the gradient sum": (backward("policy"), Shortage({2}), HALVED),
    "scoring": (forward("reference"), Shortage({1}), REFERENCE),
    "end of scoring": (after_the_last_collective, Shortage({1}), REFERENCE),
    "again while earlier losses are redone": (backward("policy"), Shortage({1, 2}), PLAIN),
    "recomputing": (forward("policy"), Shortage({2}), PLAIN | {"use_peft": True, "gradient_checkpointing": True}),
    "trial pass": (backward("policy"), Shortage({1}), {}),
}
REPLICATED_CASES = {
    "all-reduce's buffer": (before(gradient_sum.GradientSum, "_send_next"), Shortage({3}), PLAIN),
}
SHARDED_CASES = {
    "reduce-scatter's buffer": (before(lockstep._Checked, "allocate"), Shortage({7}), PLAIN),
}


def gradient(session):
    session.weights.sum_gradients()
    return torch.cat([session.weights.whole(master.grad).flatten() for master in session.weights.masters.values()])


def survive(place, shortage, options):
    """Two calls of `forward_backward`. The second is short of memory."""
    session, shortage = make_session(**options), Shortage(shortage.calls, shortage.rank)
    earlier, targets = (random_targets(lengths, critic="critic" in options) for lengths in (EARLIER, LENGTHS))
    session.forward_backward(earlier)
    with place(session, shortage), mock.patch.object(budget, "_UNMEASURED_TOKENS", 0):
        loss = session.forward_backward(targets)["loss"]
    tokens = tokens_for(session, targets)
    return {
        "strikes": sum(session.ranks.gather(lambda: shortage.strikes)),
        "budgets": session.ranks.gather(lambda: tokens),
        "loss": loss,
        "gradient": gradient(session),
        "scores": torch.cat(session.logprobs(EPISODES)),
    }


def never_enough():
    """It starts before any network has run."""
    session, message = make_session(**REFERENCE), None
    with before(Network, "hidden")(session, Shortage(range(1, 1000))):
        try:
            session.logprobs(EPISODES)
        except RunError as error:
            message = str(error)
    return {"messages": session.ranks.gather(lambda: message), "scores": torch.cat(session.logprobs(EPISODES))}


@cache
def with_plenty(**options):
    return survive(forward("policy"), Shortage(()), options)


def all_cases():
    cases = CASES | (SHARDED_CASES if Ranks.join().shards else REPLICATED_CASES)
    return {name: survive(*case) for name, case in cases.items()} | {"never enough": never_enough()}
