"""Hybrid models and attention sinks on the packed path, against the model's own forward pass."""

import random

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers.models.qwen3_5.modeling_qwen3_5 import torch_recurrent_gated_delta_rule

from llmrl.engines.builtin.states import States
from llmrl.models.attention.interface import Scoring
from llmrl.models.network import Network
from llmrl.models.recurrent import lean, segments
from llmrl.models.recurrent.segments import START, segments_of
from llmrl.packing import build_tree
from tests.engines.test_engines import PROMPTS, ROOTED_PROMPTS, converse, counting, generator_for, sample, sampler_error
from tests.families import make_family
from tests.models.test_network import errors
from tests.tiny import make_model, relative_error, spied_run

FAMILIES = ["qwen3_next", "granitemoehybrid", "nemotron_h", "falcon_h1", "gpt_oss"]


@pytest.mark.parametrize("family", FAMILIES)
def test_gradients_and_samples_match_own_forward_pass(family):
    model = make_family(family)
    network = Network.of(model, torch.float32)
    assert network.batch_shape == "tree"
    assert max(errors(model, network)) < 1e-4
    episodes = sample(generator_for(model), ROOTED_PROMPTS[:2] + PROMPTS[:2], max_completion_length=5)
    assert sampler_error(model, episodes) < 1e-4


def test_the_delta_rule_equals_transformers_over_several_chunks_and_for_one_token():
    generator = torch.Generator().manual_seed(0)
    query, key, value, memory, g, beta = (
        torch.randn(2, *shape, generator=generator)
        for shape in ((150, 2, 8), (150, 2, 8), (150, 4, 6), (4, 8, 6), (150, 4), (150, 4))
    )
    # Some heads forget at once, where a ratio of decays would overflow.
    inputs = query, key, value, -g.abs() * torch.tensor([0.01, 0.1, 1, 30]), beta.sigmoid()
    options = {"output_final_state": True, "use_qk_l2norm_in_kernel": True}
    for tokens in (150, 1):
        given = [each[:, :tokens] for each in inputs]
        with torch.no_grad():
            expected = torch_recurrent_gated_delta_rule(*given, initial_state=memory, **options)
            actual = lean._delta_rule(*given, initial_state=memory.clone(), **options)
        assert max(map(relative_error, actual, expected)) < 1e-4


def test_the_sinks_own_gradient_is_right(monkeypatch):
    model = make_family("gpt_oss")
    for name, weight in model.named_parameters():
        weight.requires_grad_("sinks" in name)
    network = Network.of(model, torch.float32)
    assert max(errors(model, network)) < 1e-4
    monkeypatch.setattr(Scoring, "softmax", lambda _, scores: scores.softmax(-1))
    assert errors(model, network)[0] > 1e-3


@pytest.mark.parametrize("family", ["qwen3_5_text", "granitemoehybrid"])
def test_state_passes_through_every_branch_point_and_recomputed_layers(monkeypatch, family):
    monkeypatch.setattr(segments, "CALL_TOKENS", 0)
    model = make_family(family)
    network = Network.of(model, torch.float32)
    network.checkpoint_layers()
    assert max(errors(model, network)) < 1e-4


@given(st.lists(st.lists(st.sampled_from([0, 0, 0, 1]), min_size=1, max_size=50).map(tuple), min_size=1))
def test_each_segment_continues_its_own_text(sequences):
    _, tree, paths = build_tree(sequences)
    leading, read = {START: []}, set()
    for tokens, source, target in segments_of(tree):
        leading[target] = text = [*leading[source], *tokens]
        read.update(tuple(text[: len(text) - back]) for back in range(len(tokens)))
    assert read == {tuple(path[:end]) for path in paths for end in range(1, len(path) + 1)}


def test_comparison_notices_state_that_leaks_between_siblings(monkeypatch):
    model = make_model("qwen3_5_text")
    network, generator = Network.of(model, torch.float32), generator_for(model)
    monkeypatch.setattr(
        "llmrl.models.network.segments_of", lambda tree: [segments.Segment(range(len(tree.ends)), START, None)]
    )
    assert errors(model, network)[0] > 1e-2
    advance = States.advance

    def in_place(self, episode, start, tokens, keeps):
        source = self._held.get(episode, {}).get(start, START)
        if source == START:
            return advance(self, episode, start, tokens, keeps=keeps)
        self._held[episode][start + len(tokens)] = source
        self.slots.share([source])
        return segments.Segment(tokens, source, source)

    monkeypatch.setattr(States, "advance", in_place)
    assert sampler_error(model, sample(generator, ["One start"], max_completion_length=6)) > 1e-2


def test_a_prompt_and_a_long_shared_start_are_computed_once():
    generator, counts = counting(make_model("qwen3_5_text"))
    episodes = sample(generator, ROOTED_PROMPTS, num_generations=4, max_completion_length=1)
    prefixes = {episode.prompt_ids[:end] for episode in episodes for end in range(1, len(episode.prompt_ids) + 1)}
    assert sum(counts) == len(prefixes)


@pytest.mark.parametrize("budget", [None, 130])
def test_episodes_keep_their_state_between_turns_and_lose_it_safely(budget):
    model = make_model("qwen3_5_text")
    generator, counts = counting(model, max_cache_tokens=budget)
    texts, logprobs = converse(generator.sampler.engine)
    assert budget or sum(counts) < sum(map(len, texts.values()))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("llmrl.models.probe.find_mixers", lambda model: [])
        plain = generator_for(model)
    expected_texts, expected = converse(plain.sampler.engine)
    assert type(plain.sampler.engine).__name__ == "PlainEngine"
    assert texts == expected_texts and relative_error(logprobs, expected) < 1e-4


def test_slots_come_back_and_none_is_overwritten_while_it_is_needed():
    """As the scheduler's own test does for pages."""
    draw, states = random.Random(0), States()
    contents, texts = {START: ()}, dict.fromkeys(range(6), ())
    for _ in range(200):
        states.begin_pass()
        planned = []
        for episode in draw.sample(range(6), 4):
            keeps = not texts[episode] or draw.random() < 0.1
            planned.append((episode, states.advance(episode, len(texts[episode]), range(1), keeps=keeps)))
        # Batches run in an order of their own.
        for episode, (_, source, target) in draw.sample(planned, 4):
            assert contents[source] == texts[episode]
            contents[target] = texts[episode] = (*texts[episode], draw.random())
        taker, donor = draw.sample(range(6), 2)
        states.borrow(taker, donor, len(texts[donor]))
        texts[taker] = texts[donor]
    states.begin_pass()
    for episode in texts:
        states.borrow(episode, episode, 0)
    assert states.slots.capacity - states.slots.free == 1


def test_a_critic_with_a_trunk_of_its_own_trains_as_on_the_plain_path(monkeypatch, tmp_path):
    options = {"kind": "ppo", "critic": "separate", "beta": 0.1, "max_steps": 2, "max_completion_length": 5}
    trainer, packed = spied_run(tmp_path / "packed", model=make_model("lfm2"), **options)
    assert trainer.session.networks.critic.batch_shape == "tree"
    monkeypatch.setattr("llmrl.models.probe.find_mixers", lambda model: [])
    _, plain = spied_run(tmp_path / "plain", model=make_model("lfm2"), **options)
    assert packed.completions == plain.completions
    assert relative_error(packed.gradients[-1], plain.gradients[-1]) < 1e-3
