"""In bf16, keys that share a large offset cost our attention at most twice the error of torch's fused kernel."""

from array import array

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from llmrl import RolloutGenerator
from llmrl.engines.builtin import portable
from llmrl.engines.builtin.engine import BuiltinEngine
from llmrl.engines.builtin.pages import Plan
from llmrl.engines.builtin.pool import Pool
from llmrl.models.attention import tree
from llmrl.models.attention.interface import Scoring
from llmrl.models.attention.tree import TreeLayout
from llmrl.models.probe import AttentionKind, CacheShape
from llmrl.types import Tree
from tests.tiny import make_model, make_tokenizer, own_logprobs, relative_error

HEADS, GROUP, TOKENS, CPU = 2, 3, 200, torch.device("cpu")
offsets = pytest.mark.parametrize(("score", "dim"), [(30, 64), (240, 64), (-240, 128), (4000, 128)])


def states(score, dim):
    """Query, key and value, whose scores lie within a few units of `score`."""
    torch.manual_seed(0)
    query, key, value = torch.randn(HEADS, TOKENS, GROUP, dim), *torch.randn(2, HEADS, TOKENS, dim)
    query[..., 0], key[..., 0] = 4.0, score * dim**0.5 / 4
    return [each.bfloat16().requires_grad_() for each in (query, key, value)]


def fused(query, key, value):
    grouped = query.transpose(1, 2).flatten(0, 1)
    output = scaled_dot_product_attention(grouped[None], key[None], value[None], is_causal=True, enable_gqa=True)
    return output[0].unflatten(0, (HEADS, GROUP)).transpose(1, 2)


@pytest.fixture(params=["when needed", "always, as on a GPU"])
def fp32_scores(request, monkeypatch):
    if request.param != "when needed":
        for module in (tree, portable):
            monkeypatch.setattr(module, "starts_in_fp32", lambda query: True)


@offsets
def test_training_attention_and_its_gradients(score, dim, fp32_scores):
    inputs, layout = states(score, dim), TreeLayout(Tree(torch.arange(TOKENS), torch.full((TOKENS,), TOKENS)), CPU)
    output_grad = torch.randn(HEADS, TOKENS, GROUP, dim).bfloat16()

    def results(attend, dtype=torch.bfloat16):
        leaves = [each.detach().to(dtype).requires_grad_() for each in inputs]
        output = attend(*leaves)
        return [output, *torch.autograd.grad(output, leaves, output_grad.to(dtype))]

    ours = results(lambda *leaves: layout.attend(0, *leaves, Scoring(dim**-0.5, None, None)))
    for own, peer, exact in zip(ours, results(fused), results(fused, torch.float64)):
        assert relative_error(own, exact) < 2 * relative_error(peer, exact)


@offsets
@pytest.mark.parametrize("cost", [0, 2**40], ids=["products", "weighted sums"])
@torch.no_grad()
def test_decoding_attention(score, dim, cost, fp32_scores, monkeypatch):
    monkeypatch.setattr(portable, "_BAND_COST", cost)
    (query, key, value), scoring = states(score, dim), Scoring(dim**-0.5, None, None)
    pool = Pool({0: AttentionKind(CacheShape(HEADS, dim, dim), GROUP, scoring)}, 64, torch.bfloat16, CPU)
    pool.reserve(4)
    pool.prepare(4, {})
    layout = portable.PortableLayout(pool, Plan([0] * TOKENS, [array("i", [2, 0, 3, 1])], [0], [TOKENS]))
    own = layout.attend(0, query, key, value, scoring)[:, 100:]
    exact = fused(query.double(), key.double(), value.double())[:, 100:]
    assert relative_error(own, exact) < 2 * relative_error(fused(query, key, value)[:, 100:], exact)


def test_qwen2_with_a_large_key_bias_takes_the_fast_path():
    model = make_model("qwen2", hidden_size=128, initializer_range=0.1, use_sliding_window=False, layer_types=None)
    with torch.no_grad():
        # In the dimensions that rotate most slowly, as in the real models.
        for layer in model.model.layers:
            layer.self_attn.q_proj.bias[15::32], layer.self_attn.k_proj.bias[15::32] = 37, 37
            layer.self_attn.q_proj.weight[15::32], layer.self_attn.k_proj.weight[15::32] = 0, 0
    model.set_attn_implementation("sdpa")
    generator = RolloutGenerator(model, make_tokenizer(), precision="bf16")
    assert isinstance(generator.sampler.engine, BuiltinEngine)
    (episodes,) = generator.generate(["A longer prompt"], num_generations=8, max_completion_length=20)
    sampled = torch.tensor([logprob for episode in episodes for logprob in episode.logprobs])
    assert (sampled - torch.cat([own_logprobs(model, episode) for episode in episodes])).abs().mean() < 0.05
