"""The weights that transformers loads in fp32 stay so, wherever llmrl lowers the precision."""

from pathlib import Path

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file

from llmrl.engines.vllm.weights import gather_weights
from llmrl.models.network import Network
from llmrl.models.precision import cast_weights
from llmrl.runs.export import export
from tests.families import auto_class, make_family
from tests.tiny import save


def in_fp32(named):
    return {name for name, weight in named if weight.dtype == torch.float32}


# By a dotted pattern; by one that is part of other names too; and because the model's code says so.
@pytest.mark.parametrize("family", ["glm4_moe", "nemotron_h", "deepseek_v4", "olmo_hybrid"])
def test_the_same_weights_as_in_transformers(tmp_path, family):
    model = make_family(family)
    model.save_pretrained(tmp_path)
    own = auto_class(family).from_pretrained(tmp_path, dtype=torch.bfloat16)
    expected = in_fp32(own.named_parameters())
    assert expected
    network = Network.of(model, torch.bfloat16)
    assert in_fp32(network.model.named_parameters()) == expected
    for policy in (network, Network.of(model, torch.float32)):
        sent = gather_weights(policy, torch.bfloat16, adapter=False, keep=True)
        assert in_fp32(sent.items()) == in_fp32(own.state_dict().items())
        assert all(torch.equal(sent[name], model.get_parameter(name)) for name in expected)
    assert in_fp32(cast_weights(model, torch.bfloat16).state_dict().items()) == in_fp32(own.state_dict().items())


def test_under_an_adapter_too():
    model = get_peft_model(make_family("hunyuan_v1_moe"), LoraConfig(target_modules=["wg"])).get_base_model()
    assert "model.layers.0.mlp.gate.wg.base_layer.weight" in in_fp32(
        Network.of(model, torch.bfloat16).model.named_parameters()
    )


def test_in_a_bf16_export_too(tmp_path):
    export(Path(save(make_family("glm4_moe"), tmp_path / "base")), tmp_path / "merged", "bfloat16")
    router = "model.layers.1.mlp.gate"
    kept = in_fp32(load_file(tmp_path / "merged/model.safetensors").items())
    assert kept == {f"{router}.weight", f"{router}.e_score_correction_bias"}
