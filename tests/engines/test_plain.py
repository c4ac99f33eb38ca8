import pytest
import torch

from llmrl.errors import UsageError
from llmrl.packing import Packer
from tests.engines.test_engines import PROMPTS, generator_for, sample, sampler_error
from tests.tiny import EOS, flat_gradient, make_model, make_session, relative_error


@pytest.mark.parametrize(("family", "pads"), [("bloom", True), ("rwkv", False)])
def test_padding_is_tried_on_the_real_weights_of_a_sharded_policy(one_sharded_rank, family, pads):
    session = make_session(model=make_model(family))
    episodes = [*group for group in session.sample(PROMPTS[:2], num_generations=1, max_completion_length=2)]
    with session.sampling() as sampler:
        assert sampler.engine.pads == pads
    assert sampler_error(make_model(family), episodes) < 1e-4


def test_rwkv_keeps_its_weights_and_its_rows_apart():
    model, untouched = (make_model("rwkv", rescale_every=1) for _ in range(2))
    episodes = sample(generator_for(model), ["x"], max_completion_length=2)
    assert all(map(torch.equal, model.parameters(), untouched.parameters()))
    assert sampler_error(untouched, episodes) < 1e-3
    with pytest.raises(UsageError, match="Load it again"):
        generator_for(untouched)


def test_the_cache_ignores_a_window_that_the_model_ignores():
    model = make_model("llama", sliding_window=12)
    assert sampler_error(model, sample(generator_for(model), PROMPTS[:2], max_completion_length=3)) < 1e-4


@pytest.mark.parametrize(("family", "uses_cache"), [("bloom", True), ("roberta", False), ("git", True)])
def test_a_cache_and_padding_are_used_only_where_they_give_the_models_own_logits(family, uses_cache):
    tower = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    model = make_model(family, **{"roberta": {"is_decoder": True}, "git": {"vision_config": tower}}.get(family, {}))
    generator = generator_for(model)
    assert sampler_error(model, sample(generator, PROMPTS[:2], max_completion_length=4)) < 1e-4
    assert generator.sampler.engine.uses_cache == uses_cache


def test_mpt_has_a_context():
    with pytest.raises(UsageError, match="context of 16"):
        make_session(model=make_model("mpt", max_seq_len=16, max_position_embeddings=None)).sample(PROMPTS[1:2])


@pytest.mark.parametrize(("family", "is_sharded"), [("phi3", False), ("llama", False), ("llama", True)])
def test_longrope_scores_each_token_by_the_text_before_it(request, family, is_sharded):
    if is_sharded:
        request.getfixturevalue("one_sharded_rank")
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [4.0] * 4, "factor": 4.0}
    settings = {"rope_parameters": rope, "original_max_position_embeddings": 6, "sliding_window": None}
    model, own = (make_model(family, stop_ids=[EOS], **settings) for _ in range(2))
    session = make_session(model=model)
    # Replies that end before the switch, cross it, and start at or after it.
    groups = session.sample(["x" * length for length in (1, 4, 6, 7)], num_generations=1, max_completion_length=4)
    episodes = [*group for group in groups]
    expected = torch.stack(
        [
            own(torch.tensor([episode.prompt_ids + episode.completion_ids[:place]]))
            .logits[0, -1]
            .log_softmax(-1)[token]
            for episode in episodes
            for place, token in enumerate(episode.completion_ids)
        ]
    )
    assert relative_error([*episode.logprobs for episode in episodes], expected) < 1e-4
    assert relative_error(torch.cat(session.logprobs(episodes)), expected) < 1e-4

    for episode in episodes:
        session.networks.policy(Packer("single", 100).pack([episode])).logprobs.sum().backward()
    expected.sum().backward()
    actual = torch.cat([session.weights.whole(each.grad).flatten() for each in session.weights.masters.values()])
    assert relative_error(actual, flat_gradient(own.parameters())) < 1e-4
