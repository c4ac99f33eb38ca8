import json
import re

import pytest
import torch
from peft import LoraConfig, PeftModel
from safetensors.torch import load_file

from llmrl import Session
from llmrl.engines.vllm.weights import gather_weights, write_adapter
from tests.families import make_family
from tests.tiny import make_model, make_session, make_tokenizer

ATTENTION, MLP = {"q_proj", "k_proj", "v_proj", "o_proj"}, {"gate_proj", "up_proj", "down_proj"}


def within(parent, names):
    return {f"{parent}.{name}" for name in names}


EXPECTED = {
    "qwen3_moe": within("self_attn", ATTENTION),
    "qwen2_moe": within("self_attn", ATTENTION) | within("mlp.shared_expert", MLP),
    "hunyuan_v1_moe": within("self_attn", ATTENTION) | within("mlp.shared_mlp", MLP),
    "llama4": within("self_attn", ATTENTION) | within("feed_forward.shared_expert", MLP),
    "falcon_h1": within("self_attn", ATTENTION) | within("feed_forward", MLP) | {"mamba.in_proj"},
    "deepseek_v32": within("self_attn", {"q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "o_proj"})
    | within("mlp", MLP | within("shared_experts", MLP)),
    "deepseek_v4": within("self_attn", {"q_a_proj", "q_b_proj", "kv_proj", "o_b_proj"})
    | within("mlp.shared_experts", MLP),
    "smolvlm": within("self_attn", ATTENTION) | within("mlp", MLP),
}


def layers_in(file):
    return {re.sub(r".*layers\.\d+\.|\.lora_.*", "", name) for name in load_file(file)}


@pytest.mark.parametrize("family", EXPECTED)
def test_only_the_language_models_plain_layers_are_adapted(tmp_path, family):
    make_session(model=make_family(family), use_peft=True).save_model(tmp_path)
    assert layers_in(tmp_path / "adapter_model.safetensors") == EXPECTED[family]
    assert not [name for name in load_file(tmp_path / "adapter_model.safetensors") if "vision" in name]


@pytest.mark.parametrize("family", ["llama", "gpt2", "falcon"])
def test_a_dense_model_gets_pefts_all_linear(tmp_path, family):
    default = make_session(model=make_model(family), use_peft=True)
    config = LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")
    explicit = Session(make_model(family), default.args, make_tokenizer(), config)
    assert default.model.active_peft_config == explicit.model.active_peft_config
    assert all(map(torch.equal, default.model.parameters(), explicit.model.parameters()))


def test_a_long_list_of_targets_does_not_come_to_mean_the_experts(tmp_path):
    """From 20 names on, peft shortens them."""
    session = make_session(model=make_family("glm4_moe", num_hidden_layers=3), use_peft=True)
    session.save_model(tmp_path)
    opened = PeftModel.from_pretrained(make_family("glm4_moe", num_hidden_layers=3), tmp_path)
    assert opened.state_dict().keys() == session.model.state_dict().keys()
    assert not json.loads((tmp_path / "adapter_config.json").read_text())["target_parameters"]


def test_vllm_gets_the_names_that_it_knows(tmp_path):
    session = make_session(model=make_family("deepseek_v4"), use_peft=True)
    write_adapter(
        tmp_path, session.model, gather_weights(session.networks.policy, torch.float32, adapter=True, keep=True)
    )
    expected = within("attn", {"wq_a", "wq_b", "wkv", "wo_b"}) | within("ffn.shared_experts", {"w1", "w2", "w3"})
    assert layers_in(tmp_path / "adapter_model.safetensors") == expected
