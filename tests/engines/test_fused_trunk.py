import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers.models.llama import modeling_llama

from llmrl.engines.builtin import portable
from llmrl.models.fast.fused_trunk import _FusedTrunk
from tests.engines.test_engines import ROOTED_PROMPTS, generator_for, sample, sampler_error
from tests.tiny import make_model

needs_onednn = pytest.mark.skipif(
    torch.cuda.is_available() or not torch.cpu._is_avx2_supported(), reason="only x86 processors fuse layers"
)


def jittered(model):
    """Norms start as ones and biases as zeros, which would hide their absence."""
    for weight in model.parameters():
        if weight.dim() == 1:
            weight.data += 0.3 * torch.randn_like(weight)
    return model


def fused_and_error(model):
    generator = generator_for(model)
    error = sampler_error(model, sample(generator, ROOTED_PROMPTS))
    return isinstance(generator.sampler.engine._runner.trunk, _FusedTrunk), error


@needs_onednn
@pytest.mark.parametrize("adapter", [False, True])
@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 16}),
        ("llama", {"num_key_value_heads": 4, "rope_parameters": {"rope_type": "yarn", "factor": 4.0}}),
        ("mistral", {}),
        ("qwen2", {}),
        ("qwen3", {}),
    ],
)
def test_fused_layers_equal_the_models_own(family, options, adapter):
    model = jittered(make_model(family, **options))
    if adapter:
        model = get_peft_model(model, LoraConfig(target_modules="all-linear", init_lora_weights=False)).eval()
    fused, error = fused_and_error(model)
    assert fused and error < 1e-4


@needs_onednn
def test_a_model_too_large_to_copy_is_still_fused(monkeypatch):
    monkeypatch.setattr("llmrl.models.fast.linear.working_memory", lambda device: 0)
    model = get_peft_model(jittered(make_model("qwen2")), LoraConfig(r=3, init_lora_weights=False)).eval()
    fused, error = fused_and_error(model)
    assert fused and error < 1e-4


def test_a_users_hook_or_activation_is_not_fused_away():
    hooked = make_model()
    hooked.model.layers[1].mlp.register_forward_hook(lambda module, inputs, output: output * 1.0005)
    for model in (hooked, make_model(hidden_act="gelu")):
        fused, error = fused_and_error(model)
        assert not fused and error < 1e-4


@needs_onednn
def test_a_changed_transformers_is_noticed(monkeypatch, caplog):
    monkeypatch.setattr(modeling_llama, "rotate_half", lambda states: states.flip(-1))
    fused, error = fused_and_error(make_model())
    assert not fused and error < 1e-4
    assert "Not using fused layers" in caplog.text


@pytest.mark.parametrize("cost", [0, 2**12, 2**40], ids=["matrix products", "both", "weighted sums"])
@pytest.mark.parametrize("family", ["qwen3", "gemma2"])
def test_both_ways_to_read_the_cache_are_right(monkeypatch, family, cost):
    monkeypatch.setattr(portable, "_BAND_COST", cost)
    monkeypatch.setattr(portable, "_REPACKING_READS", 3 if cost else 0)
    monkeypatch.setattr(portable.PortableLayout, "page_size", lambda dtype: 16)
    model = make_model(family)
    assert sampler_error(model, sample(generator_for(model), ROOTED_PROMPTS)) < 1e-4
