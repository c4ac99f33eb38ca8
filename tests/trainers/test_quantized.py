"""A 4-bit base under LoRA, on bitsandbytes' CPU backend."""

import json

import pytest
import torch
from peft import LoraConfig
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from llmrl import UsageError
from llmrl.cli import main
from llmrl.models.quantized import quantized_layers
from tests.tiny import ROWS, flat_weights, make_model, make_trainer, read_log, relative_error, save, spied_run

bitsandbytes = pytest.importorskip("bitsandbytes")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    # Wide enough for bitsandbytes to repack it on the CPUs where it does so, and with biases.
    model = make_model("qwen2", hidden_size=64, intermediate_size=128, initializer_range=0.1)
    return save(model, tmp_path_factory.mktemp("base"))


def load(folder, **settings):
    config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", **settings)
    return AutoModelForCausalLM.from_pretrained(folder, quantization_config=config, device_map="cpu")


def dequantized(folder):
    plain = AutoModelForCausalLM.from_pretrained(folder)
    for name, layer in load(folder).named_modules():
        if isinstance(layer, bitsandbytes.nn.Linear4bit):
            numbers = bitsandbytes.functional.dequantize_4bit(layer.weight.data, layer.weight.quant_state)
            plain.get_submodule(name).weight.data = numbers
    return plain


def test_the_trainer_takes_a_quantization_config_as_trls_does(folder, tmp_path):
    config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=torch.bfloat16)
    trainer = make_trainer(tmp_path, model=folder, use_peft=True, quantization_config=config)
    assert {layer.weight.quant_type for layer in quantized_layers(trainer.model)} == {"nf4"}


@pytest.mark.parametrize(("kind", "more"), [("grpo", {}), ("ppo", {"critic": "separate"})])
def test_trains_like_its_dequantized_weights(folder, tmp_path, kind, more):
    options = {"use_peft": True, "beta": 0.1, "max_steps": 2, **more}
    _, small = spied_run(tmp_path / "small", kind, model=load(folder), **options)
    _, plain = spied_run(tmp_path / "plain", kind, model=dequantized(folder), **options)
    assert small.completions == plain.completions
    assert len(small.gradients) >= 2
    assert max(map(relative_error, small.gradients, plain.gradients)) < 1e-3


@pytest.mark.parametrize("storage", ["uint8", "float32", "bfloat16"])
def test_every_network_shares_the_codes_and_scales(folder, tmp_path, storage):
    model = load(folder, bnb_4bit_quant_storage=storage, bnb_4bit_use_double_quant=True)
    layers = quantized_layers(model)
    before = [(layer.weight.data_ptr(), layer.weight.data.view(torch.uint8).clone()) for layer in layers]
    # A trained norm makes the trainer convert the model's other weights to fp32.
    lora = LoraConfig(target_modules="all-linear", modules_to_save=["norm"])
    options = {"peft_config": lora, "critic": "separate", "beta": 0.1, "precision": "bf16"}
    trainer, spy = spied_run(tmp_path, "ppo", model=model, **options)
    assert spy.gradients[0].any()
    assert len(layers) == 14
    for network in (*filter(None, vars(trainer.session.networks).values()), trainer.session.sampler.engine._network):
        for own, layer, (address, codes) in zip(quantized_layers(network), layers, before, strict=True):
            assert own.weight.data_ptr() == address
            assert own.quant_state is own.weight.quant_state is layer.quant_state
            assert torch.equal(own.weight.data.view(torch.uint8), codes)
            assert own.compute_dtype == torch.bfloat16


def test_from_yaml_with_a_resume(folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, ROWS)))
    (tmp_path / "run.yaml").write_text(
        f"model: {folder}\ntrain_dataset: rows.jsonl\nreward_funcs: tests.tiny:low_ids\noutput_dir: run\n"
        "max_completion_length: 8\nprompts_per_step: 2\nlearning_rate: 1e-2\nprecision: fp32\nuse_peft: true\n"
        "model_init_kwargs:\n  quantization_config: {load_in_4bit: true, bnb_4bit_quant_type: nf4}\n"
    )
    assert main(["grpo", "--config", "run.yaml", "--max_steps", "1"]) == 0
    assert main(["grpo", "--config", "run/config.yaml", "--max_steps", "2", "--resume_from_checkpoint"]) == 0
    assert main(["export", "run", "merged"]) == 0
    options = {"max_completion_length": 8, "num_generations": 8, "learning_rate": 1e-2, "use_peft": True}
    spied_run(tmp_path / "plain", model=dequantized(folder), max_steps=2, **options)
    assert relative_error(*([step["grad_norm"] for step in read_log(run)] for run in ("run", "plain"))) < 1e-3


def test_a_config_object_in_model_init_kwargs_is_recorded(folder, tmp_path):
    options = {"model_init_kwargs": {"quantization_config": BitsAndBytesConfig(load_in_4bit=True)}, "use_peft": True}
    spied_run(tmp_path / "run", model=folder, save_steps=1, **options)
    resumed = make_trainer(tmp_path / "run", model=folder, max_steps=2, **options)
    resumed.train(resume_from_checkpoint=True)
    unbroken, _ = spied_run(tmp_path / "unbroken", model=folder, max_steps=2, **options)
    assert relative_error(flat_weights(resumed), flat_weights(unbroken)) < 1e-5


def test_what_cannot_train_is_refused(folder, tmp_path):
    with pytest.raises(UsageError, match="use_peft"):
        make_trainer(tmp_path, model=load(folder))
    with pytest.raises(UsageError, match="8-bit"):
        make_trainer(tmp_path, model=folder, model_init_kwargs={"quantization_config": {"load_in_8bit": True}})
    repacked = load(folder)
    quantized_layers(repacked)[0].weight.quant_state.packing_format_for_cpu = True
    with pytest.raises(UsageError, match="repacked"):
        make_trainer(tmp_path, model=repacked, use_peft=True)


def test_it_cannot_be_sharded(folder, tmp_path, one_sharded_rank):
    in_4_bits = {"quantization_config": {"load_in_4bit": True}}
    for given in ({"model": load(folder)}, {"model": folder, "model_init_kwargs": in_4_bits}):
        with pytest.raises(UsageError, match="cannot be sharded"):
            make_trainer(tmp_path, use_peft=True, **given)
