"""FP8, MXFP4 and unknown quantizations are dequantized or refused, and never taken for numbers."""

import json
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer
from transformers.quantizers.quantizer_mxfp4 import Mxfp4HfQuantizer

from llmrl import RolloutGenerator, UsageError
from llmrl.models.loading import ModelSource
from llmrl.rewards.models import RewardModel
from tests.families import make_family
from tests.tiny import make_classifier, make_model, make_session, make_tokenizer, make_trainer, relative_error, save

IDS, CPU = torch.tensor([[5, 60, 7, 80]]), torch.device("cpu")
FP8 = {"quant_method": "fp8", "weight_block_size": [16, 16]}


@contextmanager
def card_that_keeps_codes():
    """On a CPU, these checks are what makes transformers dequantize."""
    with (
        mock.patch.object(FineGrainedFP8HfQuantizer, "validate_environment"),
        mock.patch.object(Mxfp4HfQuantizer, "validate_environment"),
    ):
        yield


def declare(folder, settings, part=None):
    config = json.loads((folder / "config.json").read_text())
    config.get(part, config)["quantization_config"] = settings
    (folder / "config.json").write_text(json.dumps(config))


def save_fp8(model, folder, settings=FP8, part=None, **more):
    """Returns the numbers that the codes stand for. `more` are further weights to store so."""
    save(model, folder)
    weights, numbers = load_file(folder / "model.safetensors") | more, {}
    for name in [name for name in weights if name.endswith("_proj.weight")]:
        scales = 2.0 ** -torch.randint(4, 8, (weights[name].shape[0] // 16, weights[name].shape[1] // 16))
        spread = scales.repeat_interleave(16, 0).repeat_interleave(16, 1)
        codes = (weights[name] / spread).to(torch.float8_e4m3fn)
        weights |= {name: codes, f"{name}_scale_inv": scales}
        numbers[name] = codes.float() * spread
    save_file({name: weight.clone() for name, weight in weights.items()}, folder / "quantized", {"format": "pt"})
    (folder / "quantized").replace(folder / "model.safetensors")
    declare(folder, settings, part)
    model.load_state_dict(numbers, strict=False)
    return numbers


@pytest.mark.parametrize("use_peft", [False, True])
def test_fp8_trains_as_its_numbers(tmp_path, use_peft):
    model = make_model()
    save_fp8(model, tmp_path)
    with card_that_keeps_codes():
        session = make_session(model=tmp_path, use_peft=use_peft)
    assert relative_error(session.model(IDS).logits, model(IDS).logits) < 1e-5


def test_an_fp8_reward_model_or_critic_is_its_numbers(tmp_path):
    model = make_classifier()
    save_fp8(model, tmp_path)
    with card_that_keeps_codes():
        loaded = ModelSource(tmp_path).load_classifier(torch.float32, CPU)
    assert relative_error(loaded(IDS).logits, model(IDS).logits) < 1e-5


@pytest.mark.parametrize(("family", "part"), [("llama", None), ("smolvlm", "text_config")])
def test_a_saved_copy_holds_no_codes_and_claims_none(tmp_path, family, part):
    numbers = save_fp8(make_family(family), tmp_path / "base", part=part, **{"mtp.up_proj.weight": torch.randn(16, 32)})
    make_session(model=tmp_path / "base").save_model(tmp_path / "saved")
    saved = load_file(tmp_path / "saved/model.safetensors")
    assert not [name for name in saved if "scale" in name]
    assert all(torch.equal(saved[name].float(), weight) for name, weight in numbers.items())
    assert "quant_method" not in (tmp_path / "saved/config.json").read_text()


def test_mxfp4_trains_and_saves_as_its_numbers(tmp_path):
    model, folder = make_family("gpt_oss", intermediate_size=32), tmp_path / "base"
    save(model, folder)
    weights = {name: weight.clone() for name, weight in load_file(folder / "model.safetensors").items()}
    values = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
    for name in [name for name in weights if name.endswith(("gate_up_proj", "down_proj"))]:
        codes = torch.randint(16, weights.pop(name).mT.shape, dtype=torch.uint8)
        weights[f"{name}_blocks"] = (codes[..., ::2] | codes[..., 1::2] << 4)[:, :, None].contiguous()
        weights[f"{name}_scales"] = torch.full((*codes.shape[:2], 1), 127 - 4, dtype=torch.uint8)
        model.get_parameter(name).data = values[codes.long()].mT.contiguous() / 16
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    declare(folder, {"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]})
    with card_that_keeps_codes():
        make_session(model=folder).save_model(tmp_path / "saved")
    saved = load_file(tmp_path / "saved/model.safetensors")
    assert saved.keys() == model.state_dict().keys()
    assert all(torch.equal(saved[name], weight) for name, weight in model.state_dict().items())


def test_a_loaded_model_that_holds_codes_is_refused(tmp_path):
    save_fp8(make_model(), tmp_path / "policy")
    save_fp8(make_classifier(), tmp_path / "judge")
    with card_that_keeps_codes():
        policy = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "policy")
        judge = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path / "judge")
    for use in (
        lambda: make_session(model=policy, use_peft=True),
        lambda: RolloutGenerator(policy),
        lambda: RewardModel(judge),
    ):
        with pytest.raises(UsageError, match="holds fp8 codes"):
            use()


@pytest.mark.parametrize("method", ["gptq", "modelopt"])
def test_other_methods_are_refused_by_name(tmp_path, method):
    save_fp8(make_classifier(), tmp_path / "base", {"quant_method": method})
    for use in (
        lambda: make_session(model=tmp_path / "base"),
        lambda: RewardModel(tmp_path / "base"),
        lambda: make_trainer(tmp_path, "ppo", critic="separate", critic_model=str(tmp_path / "base")),
    ):
        with pytest.raises(UsageError, match=f"quantized with {method}"):
            use()


@pytest.mark.parametrize(("settings", "cause"), [({"quant_method": "modelopt"}, "modelopt"), (None, "not declare")])
def test_codes_that_transformers_took_for_numbers_are_refused(tmp_path, settings, cause):
    save_fp8(make_model(), tmp_path, settings)
    with pytest.raises(UsageError, match=cause):
        make_session(model=transformers.AutoModelForCausalLM.from_pretrained(tmp_path))


def test_a_model_that_was_quantized_after_loading_is_refused():
    model = make_model()
    layer = model.model.layers[0].mlp.up_proj
    layer.weight = torch.nn.Parameter(layer.weight.to(torch.float8_e4m3fn), requires_grad=False)
    with pytest.raises(UsageError, match=r"up_proj\.weight is .*float8"):
        RolloutGenerator(model, make_tokenizer())
