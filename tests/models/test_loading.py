from unittest import mock

import pytest
import torch
import transformers
from accelerate import Accelerator
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from llmrl import UsageError
from llmrl.models.loading import ModelSource
from llmrl.models.network import Network
from llmrl.models.saving import save_pretrained
from llmrl.models.witness import WITNESS_FILE, check_witness, witness_of
from llmrl.types import Batch, Tree
from tests.tiny import make_config, make_model, make_trainer, relative_error, save, spied_run

IDS, CPU = torch.tensor([[5, 60, 7, 80]]), torch.device("cpu")


def lora():
    return LoraConfig(target_modules=["down_proj"], init_lora_weights=False)


@pytest.mark.parametrize("made_with", [transformers.AutoModelForImageTextToText, transformers.AutoModelForCausalLM])
def test_a_multimodal_checkpoint_keeps_its_class_and_its_adapters(tmp_path, made_with):
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
    config = transformers.Qwen3_5Config(text_config=make_config("qwen3_5_text").to_dict(), vision_config=vision)
    base = save(transformers.Qwen3_5ForConditionalGeneration(config), tmp_path / "base")
    assert type(ModelSource(base).load(torch.float32, CPU)) is transformers.Qwen3_5ForConditionalGeneration
    adapted = get_peft_model(made_with.from_pretrained(base), lora()).eval()
    loaded = ModelSource(save(adapted, tmp_path / "adapter")).load(torch.float32, CPU)
    assert relative_error(loaded(IDS).logits, adapted(IDS).logits) < 1e-5


def test_an_adapter_that_does_not_fit_is_refused(tmp_path, model_folder):
    save(get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(model_folder), lora()), tmp_path)
    file = tmp_path / "adapter_model.safetensors"
    save_file({name.replace("layers", "blocks"): weight for name, weight in load_file(file).items()}, file)
    with pytest.raises(UsageError, match="does not fit"):
        ModelSource(tmp_path).load(torch.float32, CPU)


def test_a_model_that_an_earlier_trainer_adapted_is_refused(tmp_path):
    model = make_model()
    make_trainer(tmp_path, model=model, use_peft=True)
    with pytest.raises(UsageError, match="no PeftModel around it"):
        make_trainer(tmp_path, model=model, use_peft=True)


def test_a_named_adapter_is_saved_where_peft_looks(tmp_path):
    trainer, _ = spied_run(tmp_path, model=get_peft_model(make_model(), lora(), adapter_name="rl"), save_steps=1)
    loaded = PeftModel.from_pretrained(make_model(), tmp_path / "final")
    assert relative_error(loaded(IDS).logits, trainer.model(IDS).logits) < 1e-5


def test_an_adapter_and_a_whole_model_never_share_a_folder(tmp_path):
    make_trainer(tmp_path, use_peft=True).save_model(tmp_path / "model")
    make_trainer(tmp_path).save_model(tmp_path / "model")
    assert [file.name for file in (tmp_path / "model").glob("*.safetensors")] == ["model.safetensors"]
    assert not (tmp_path / "model/adapter_config.json").exists()


def test_overwriting_spares_the_base_of_a_loaded_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    spied_run("run")
    model = transformers.AutoModelForCausalLM.from_pretrained("run/final")
    with pytest.raises(UsageError, match="would delete the model"):
        spied_run("run", model=model, use_peft=True, overwrite_output_dir=True)


def test_a_model_with_flash_attention_is_saved_from_its_fp32_weights(tmp_path, monkeypatch, model_folder):
    def flash(module, query, *others, **named):
        assert query.dtype != torch.float32, "FlashAttention takes only half precision"
        return ALL_ATTENTION_FUNCTIONS["sdpa"](module, query, *others, **named)

    monkeypatch.setitem(transformers.AttentionInterface._global_mapping, "flash_attention_2", flash)
    monkeypatch.setattr(transformers.modeling_utils, "lazy_import_flash_attention", lambda *_: None)
    monkeypatch.setattr(transformers.PreTrainedModel, "_flash_attn_can_dispatch", lambda *_, **__: True)
    model = transformers.AutoModelForCausalLM.from_pretrained(model_folder, dtype=torch.bfloat16)
    model.config._attn_implementation = "flash_attention_2"
    spied_run(tmp_path, model=model, precision="bf16")
    saved = ModelSource(tmp_path / "final").load(torch.float32, CPU)
    assert relative_error(saved(IDS).logits, model(IDS).logits) < 1e-5


def compiled_layers(model):
    model.model.layers = torch.nn.ModuleList(map(torch.compile, model.model.layers))
    return model


def compiled_forwards(model):
    for layer in model.model.layers:
        layer.mlp.forward = torch.compile(layer.mlp.forward)
    return model


def prepared_for_bf16(model):
    accelerator = Accelerator()
    accelerator.native_amp = True
    with mock.patch("accelerate.accelerator.get_mixed_precision_context_manager", lambda *_: torch.autocast("cpu")):
        return accelerator.prepare_model(model)


@pytest.mark.parametrize("wrap", [torch.compile, compiled_layers, compiled_forwards, prepared_for_bf16])
@torch.compiler.set_stance("force_eager")
def test_a_wrapped_model_is_copied_and_saved_as_the_bare_one(tmp_path, model_folder, wrap):
    model = transformers.AutoModelForCausalLM.from_pretrained(model_folder)
    expected = model(IDS).logits
    model = ModelSource(wrap(model)).load(torch.float32, CPU)
    reference = Network.of(model, torch.float32).fork("reference").model
    save_pretrained(model, tmp_path)
    with torch.no_grad():
        model.model.layers[0].mlp.down_proj.weight.zero_()
    reference.set_attn_implementation("eager")
    for other in (reference, ModelSource(tmp_path).load(torch.float32, CPU)):
        assert relative_error(other(IDS).logits, expected) < 1e-5


def test_a_forward_pass_that_a_copy_would_share_is_refused():
    model = make_model()
    own = model.model.layers[1].mlp.forward
    model.model.layers[1].mlp.forward = lambda inputs: own(inputs)
    with pytest.raises(UsageError, match=r"model\.layers\.1\.mlp"):
        ModelSource(model)


def test_the_callers_autocast_does_not_reach_the_witness(tmp_path):
    with torch.autocast("cpu"):
        spied_run(tmp_path, precision="bf16")
    ModelSource(tmp_path / "final").load(torch.float32, CPU)


def test_autocast_to_another_precision_is_refused(tmp_path):
    trainer = make_trainer(tmp_path)
    batch = Batch(IDS, Tree(torch.arange(4), torch.full((4,), 4)), torch.arange(3), IDS[0, 1:])
    with torch.autocast("cpu"), pytest.raises(UsageError, match="autocast"):
        trainer.session.networks.policy(batch)


def test_a_witness_allows_for_tf32(tmp_path, monkeypatch):
    model = make_model()
    with monkeypatch.context() as patch, model.lm_head.register_forward_hook(lambda *call: call[-1] * 1.01):
        patch.setattr(torch.backends.cuda, "matmul", mock.Mock(fp32_precision="tf32"))
        (tmp_path / WITNESS_FILE).write_text(witness_of(model, finer_than_bf16=False))
    assert check_witness(model, tmp_path) > 5e-3
