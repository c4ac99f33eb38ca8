"""The packed path against the model's own forward pass."""

import copy
import random

import pytest
import torch
from peft import LoraConfig, get_peft_model

from llmrl import Target, UsageError
from llmrl.models import heads
from llmrl.models.attention import llama4
from llmrl.models.attention.interface import Scoring
from llmrl.models.loading import without_wrapper
from llmrl.models.network import Network
from llmrl.models.probe import Traits
from llmrl.packing import Packer
from tests.families import make_family
from tests.tiny import (
    HYBRID,
    PACKED,
    PLAIN,
    flat_gradient,
    make_episode,
    make_model,
    make_session,
    own_distributions,
    own_logprobs,
    relative_error,
)


def episodes():
    """A shared system prompt, groups, a repeated reply and a prompt of one token, over several attention tiles."""
    draw = random.Random(0)

    def tokens(count):
        return [draw.randrange(4, 260) for _ in range(count)]

    system = tokens(14)
    prompts = [system + tokens(2), system + tokens(9), tokens(1)]
    made = [make_episode(prompt, tokens(length)) for prompt in prompts for length in (1, 2, 7, 30)]
    return [*made, made[2], make_episode(prompts[0], tokens(110), offsets=[0, 1, 60, 61, 108])]


def errors(model, network, temperature=0.7):
    """Relative errors of log-probabilities, entropies, and the gradient of a random mix of both."""
    batch = episodes()
    distributions = torch.cat([own_distributions(model, episode, temperature) for episode in batch])
    packer = Packer(network.batch_shape, 10_000)
    parts = [[episode] for episode in batch] if network.batch_shape == "single" else [batch]
    batches = [packer.pack(part) for part in parts]
    actions = torch.cat([each.actions for each in batches])
    expected = distributions[range(len(actions)), actions], -(distributions.exp() * distributions).sum(-1)
    outputs = [network(each, temperature=temperature, with_entropy=True) for each in batches]
    actual = torch.cat([each.logprobs for each in outputs]), torch.cat([each.entropies for each in outputs])
    mix = torch.randn(2, len(actions), generator=torch.Generator().manual_seed(0)).to(model.device)
    gradients = []
    for results in (actual, expected):
        model.zero_grad()
        (torch.stack(results) * mix).sum().backward()
        gradients.append(flat_gradient(model.parameters()))
    return [relative_error(*pair) for pair in (*zip(actual, expected), gradients)]


@pytest.mark.parametrize("family", PACKED | HYBRID | PLAIN)
def test_matches_own_forward_pass(family):
    model = make_model(family)
    network = Network.of(model, torch.float32)
    assert network.batch_shape == ("rows" if family in PLAIN else "tree")
    assert max(errors(model, network)) < 1e-4


@pytest.mark.parametrize(
    ("family", "owner", "method", "removed"),
    [
        *((family, Scoring, "in_window", lambda *_: True) for family in ("mistral", "gemma2", "gemma3_text")),
        ("llama4_text", Scoring, "window_start", lambda self, positions: positions - self.window + 1),
        ("llama4_text", llama4._Adjusted, "sharpness", None),
        ("gemma2", Scoring, "cap", lambda _, scores: scores),
        ("gemma2", Traits, "finish_logits", lambda _, logits: logits),
        ("granite", Traits, "finish_logits", lambda _, logits: logits),
    ],
)
def test_comparison_notices_a_missing_feature(monkeypatch, family, owner, method, removed):
    model = make_model(family)
    network = Network.of(model, torch.float32)
    monkeypatch.setattr(owner, method, removed)
    assert errors(model, network)[0] > 1e-2


def test_probe_rejects_attention_that_differs(monkeypatch, caplog):
    monkeypatch.setattr(Scoring, "cap", lambda _, scores: scores)
    assert Network.of(make_model("gemma2"), torch.float32).batch_shape == "rows"
    assert "plain path" in caplog.text


@pytest.mark.parametrize(("max_length", "shape"), [(20, "tree"), (200, "single"), (None, "single")])
def test_longrope_is_packed_only_below_its_switch(max_length, shape):
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 4, "long_factor": [4.0] * 4}
    model = make_model("phi3", rope_parameters=rope, original_max_position_embeddings=26, sliding_window=None)
    network = Network.of(model, torch.float32, max_length)
    assert network.batch_shape == shape
    assert network.traits.context == (26 if shape == "tree" else 512)


def test_a_window_that_the_mask_lacks_is_not_applied():
    model = make_model("olmoe", sliding_window=20, num_experts=2, num_experts_per_tok=1)
    assert max(errors(model, Network.of(model, torch.float32))) < 1e-4


def test_a_model_that_slices_its_masks_is_packed():
    layers = {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2}
    assert Network.of(make_family("gemma4_text", num_kv_shared_layers=2, **layers), torch.float32).batch_shape == "tree"


def test_a_model_may_take_a_view_of_its_attention():
    model = make_model("jetmoe", kv_channels=8, num_local_experts=2)
    session = make_session(model=model)
    (group,) = session.sample(["Say it"], max_completion_length=3)
    assert session.networks.policy.batch_shape == "tree"
    assert relative_error(group[0].logprobs, own_logprobs(model, group[0])) < 1e-4


@pytest.mark.parametrize(
    ("family", "settings"),
    [("bert", {}), ("llama", {"is_causal": False}), ("gemma3_text", {"use_bidirectional_attention": True})],
)
def test_a_model_that_sees_later_tokens_is_refused(family, settings):
    with pytest.raises(UsageError, match="not causal"):
        Network.of(make_model(family, **settings), torch.float32)


@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")
def test_adapter_on_the_head_in_chunks(monkeypatch):
    monkeypatch.setattr(heads, "_CHUNK_LOGITS", 5000)
    monkeypatch.setattr(heads, "_CPU_SLICE_LOGITS", 1000)
    lora = LoraConfig(target_modules=["q_proj", "lm_head"], init_lora_weights=False, lora_dropout=0.5)
    model = get_peft_model(make_model(), lora).eval()
    assert max(errors(model, Network.of(without_wrapper(model), torch.float32))) < 1e-4


def test_unknown_logit_processing_is_refused():
    model = make_model()
    model.register_forward_hook(lambda module, inputs, output: type(output)(logits=output.logits.clamp(min=-1)))
    with pytest.raises(UsageError, match="changes its logits"):
        Network.of(model, torch.float32)


def test_checkpointing_recomputes_layers_and_changes_nothing():
    model = make_model("gpt2", attn_pdrop=0.5, resid_pdrop=0.5)
    network = Network.of(model.train(), torch.float32)
    network.checkpoint_layers()
    calls = []
    network.layers[0].attn.register_forward_pre_hook(lambda *_: calls.append(1))
    assert max(errors(model.eval(), network)) < 1e-4
    assert len(calls) == 2


def test_values_of_short_and_long_prompts_are_those_computed_alone():
    network = Network.of(make_model("gpt2"), torch.float32)
    network.add_value_head(torch.randn(32))
    batch = [make_episode([5, 6], [7, 8, 9]), make_episode(range(10, 19), [20, 21])]
    packer = Packer("tree", 100)
    alone = torch.cat([network(packer.pack([episode])).values for episode in batch])
    assert relative_error(network(packer.pack(batch)).values, alone) < 1e-5


def test_a_value_does_not_depend_on_its_own_token():
    network = Network.of(make_model(), torch.float32)
    network.add_value_head(torch.randn(32))
    first, second = (network(Packer("tree", 9).pack([make_episode([5], [6, last, 9])])).values for last in (7, 8))
    assert torch.equal(first[:2], second[:2])
    assert first[2] != second[2]


def test_bf16_is_close_and_leaves_the_users_model_alone():
    model = make_model(initializer_range=0.1)
    before = copy.deepcopy(model.config)
    network = Network.of(model, torch.bfloat16)
    batch = episodes()
    expected = torch.cat([own_logprobs(model, episode) for episode in batch])
    assert 0 < relative_error(network(Packer("tree", 10_000).pack(batch)).logprobs, expected) < 1e-2
    assert (model.dtype, model.config, model.config._attn_implementation) == (torch.float32, before, "eager")


def test_a_critic_predicts_no_tokens_even_where_its_trunk_keeps_the_head():
    session = make_session("ppo", model=make_model("llama4_text"), critic="separate")
    episode = session.episode("Say yes:", " yes")
    target = Target(episode, 1.0, returns=torch.ones(episode.num_actions))
    session.forward_backward([target])
    assert session.weights.masters["critic.model.lm_head.weight"].grad is None
    assert session.weights.masters["policy.model.lm_head.weight"].grad.any()


def test_a_token_that_rounding_sends_to_other_experts_does_not_cost_the_packed_path():
    assert Network.of(make_family("qwen3_moe"), torch.bfloat16).traits.plain_reason is None
