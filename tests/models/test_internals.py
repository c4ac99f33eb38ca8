"""Each private API that llmrl uses still does what llmrl takes it to do."""

import re
from pathlib import Path

import pytest
import torch
from torch import nn
from transformers import AutoModelForCausalLM, LlamaForCausalLM

import llmrl
from llmrl.models import internals
from tests.tiny import make_model, relative_error


def test_no_other_file_reaches_into_a_library():
    private = re.compile(r"(?<!self)(?<!super\(\))\._(?!_|replace\b|asdict\b|fields\b|exit\b)\w+")
    files = [path for path in Path(llmrl.__file__).parent.rglob("*.py") if path != Path(internals.__file__)]
    assert [(path.name, use) for path in files for use in private.findall(path.read_text())] == []


@pytest.mark.skipif(not Path("/proc/cpuinfo").exists(), reason="reads Linux's list of processor features")
def test_processor_features():
    flags = Path("/proc/cpuinfo").read_text().split()
    assert internals.cpu_has_bf16() == ("avx512_bf16" in flags)
    assert internals.cpu_has_reordered_linear(torch.float32) == ("avx2" in flags)


@pytest.mark.skipif(not internals.cpu_has_reordered_linear(torch.float32), reason="needs oneDNN and AVX2")
def test_reordered_linear():
    layer, inputs = nn.Linear(24, 40).requires_grad_(False), torch.randn(5, 24)
    actual = internals.reordered_linear(inputs, internals.reordered(layer.weight), layer.bias)
    assert relative_error(actual, layer(inputs)) < 1e-6


def test_operators_are_observed_forward_and_backward():
    inputs, results = torch.tensor(3.0, requires_grad=True), []
    with internals.AfterEachOperator(lambda _, result: results.append(result)):
        inputs.square().backward()
    assert {9, 6} <= {result.item() for result in results}


def test_softmax_backward():
    scores, output_grad = torch.randn(3, 7, requires_grad=True), torch.randn(3, 7)
    (expected,) = torch.autograd.grad(scores.softmax(-1), scores, output_grad)
    assert relative_error(internals.softmax_backward(output_grad, scores.detach().softmax(-1)), expected) < 1e-6


def test_marked_lengths_share_a_kernel_and_the_limit_holds():
    graphs = []
    double = torch.compile(lambda x: 2 * x, backend=lambda g, _: graphs.append(g) or g, dynamic=False, fullgraph=True)
    with internals.recompile_limit(1):
        for length in (3, 4, 5):
            double(internals.of_any_length(torch.ones(length), 0))
        assert len(graphs) == 1
        with pytest.raises(torch._dynamo.exc.FailOnRecompileLimitHit):
            double(torch.ones(2, 2))


@pytest.mark.parametrize("register", [nn.Module.register_forward_hook, nn.Module.register_forward_pre_hook])
def test_hooks_are_seen(register):
    layer = nn.Linear(2, 2)
    with register(layer, print):
        assert internals.is_patched(layer)
    assert not internals.is_patched(layer)


def test_edits_are_counted():
    layer = nn.Linear(2, 2)
    before = internals.edit_counts(layer)
    layer(torch.ones(2)).sum().backward()
    assert internals.edit_counts(layer) == before
    layer.load_state_dict(layer.state_dict())
    assert internals.edit_counts(layer) != before


def test_what_a_model_says_of_itself():
    model = make_model()
    assert internals.layer_class_names(model) == {"LlamaDecoderLayer"}
    assert internals.attention_implementation(model) == "eager"
    experts = make_model("glm4_moe", n_routed_experts=4, num_experts_per_tok=2, moe_intermediate_size=8)
    assert internals.fp32_pattern(experts).search("model.layers.1.mlp.gate.weight")
    assert not internals.fp32_pattern(experts).search("model.layers.0.mlp.gate_proj.weight")
    assert internals.fp32_pattern(model) is None


def test_a_skeleton_takes_no_memory_and_leaves_the_config_alone():
    model = make_model()
    built = internals.skeleton(type(model), model.config)
    assert {(weight.device.type, weight.dtype) for weight in built.parameters()} == {("meta", torch.bfloat16)}
    assert model.config.dtype != torch.bfloat16


def test_fused_experts_get_their_original_names_back(tmp_path):
    model = make_model("qwen3_moe")
    names = internals.with_original_names(model, model.state_dict())
    assert "model.layers.0.mlp.experts.3.up_proj.weight" in names.keys() - model.state_dict().keys()


def test_a_class_with_arguments_of_its_own_has_an_empty_skeleton():
    class Own(LlamaForCausalLM):
        def __init__(self, config, extra):
            super().__init__(config)

    assert not internals.skeleton(Own, make_model().config).state_dict()


def test_names_in_a_checkpoint(tmp_path):
    make_model("gpt_neox").save_pretrained(tmp_path, save_original_format=False)
    model = AutoModelForCausalLM.from_pretrained(tmp_path)
    assert internals.original_names(model, ["lm_head.weight"]) == ["lm_head.weight"]
    internals.forget_loaded_names(model)
    assert internals.original_names(model, ["lm_head.weight"]) == ["embed_out.weight"]
    stored = ["embed_out.weight", "embed_in.weight", "mtp.weight"]
    assert internals.unread_names(model, model.state_dict(), stored) == {"mtp.weight"}


def test_a_tied_weight_is_stored_once():
    model = make_model("gpt2")
    assert model.state_dict().keys() - internals.untied_weights(model).keys() == {"lm_head.weight"}


def test_each_block_of_fp8_codes_has_its_scale():
    numbers = internals.dequantized_fp8(torch.ones(2, 4).to(torch.float8_e4m3fn), torch.tensor([[2.0, 3.0]]))
    assert numbers.tolist() == [[2, 2, 3, 3]] * 2
