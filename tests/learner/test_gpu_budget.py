"""The token budget on a real device: `pytest -m gpu`."""

import gc

import pytest
import torch

from llmrl.learner import budget
from tests.learner.test_budget import random_targets, tokens_for
from tests.tiny import flat_gradient, make_model, make_session, relative_error

pytestmark = pytest.mark.gpu

# 110M parameters.
MID_SIZED = {
    "vocab_size": 32000,
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_hidden_layers": 8,
    "num_attention_heads": 12,
    "num_key_value_heads": 4,
    "head_dim": 64,
    "max_position_embeddings": 4096,
    "initializer_range": 0.02,
}
LENGTHS = [1000] * 24


def mid_sized_session(family="llama", **options):
    layers = {"layer_types": ["conv", "full_attention"] * 4} if family == "lfm2" else {}
    return make_session(model=make_model(family, **MID_SIZED, **layers), precision="bf16", **options)


def peak_of(work):
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    work()
    return torch.cuda.max_memory_allocated() - before


@pytest.mark.parametrize(
    ("family", "checkpointing"),
    [("llama", False), ("llama", True), ("lfm2", False)],
    ids=["packed", "recomputed", "hybrid"],
)
def test_the_prediction_is_above_the_allocators_peak_and_near_it(monkeypatch, family, checkpointing):
    # The logits' room is for a temperature and an entropy term.
    session = mid_sized_session(family, gradient_checkpointing=checkpointing, entropy_coef=0.01)
    targets = random_targets(LENGTHS, temperature=0.7)
    session.optimizer.make_state()
    assert tokens_for(session, targets) >= sum(LENGTHS)
    peak = peak_of(lambda: session.forward_backward(targets))
    session.zero_grad()
    monkeypatch.setattr(budget, "_CUDA_SHARE", 1)
    monkeypatch.setattr(budget, "available_memory", lambda _: peak)
    assert tokens_for(session, targets) < sum(LENGTHS)
    monkeypatch.setattr(budget, "available_memory", lambda _: 2 * peak)
    assert tokens_for(session, targets) >= sum(LENGTHS)


def test_a_pass_that_really_runs_out_of_memory_gives_the_same_gradient(caplog):
    session, targets = mid_sized_session(), random_targets(LENGTHS)
    session.forward_backward(targets)
    expected = flat_gradient(session.weights.masters.values()).cpu()
    session.zero_grad()
    peak = peak_of(lambda: session.forward_backward(targets))
    session.zero_grad()
    torch.cuda.empty_cache()
    # The budget cannot see this limit, which only the allocator knows.
    limit = torch.cuda.memory_allocated() + 0.6 * peak
    torch.cuda.set_per_process_memory_fraction(limit / torch.cuda.mem_get_info()[1])
    try:
        session.forward_backward(targets)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert "ran out of memory" in caplog.text
    assert relative_error(flat_gradient(session.weights.masters.values()), expected) < 0.03
