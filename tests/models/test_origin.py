"""A saved folder serves wherever the starting model's did."""

import json
import shutil

import huggingface_hub
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from llmrl.cli import main
from llmrl.runs.export import export
from tests.families import make_family
from tests.tiny import make_model, make_session, make_tokenizer, make_trainer, save

PROCESSOR = {"preprocessor_config.json": {"patch_size": 14}, "processor_config.json": {"image_seq_len": 4}}
# The second has the form of a name that transformers converts on saving.
UNREAD = {"mtp.fc.weight": torch.ones(3, 3).bfloat16(), "mtp.layers.0.mlp.experts.gate_up_proj": torch.ones(2, 4, 3)}
SECRET = "hf_notARealKey"


def tensors_in(folder):
    return {name: tensor for file in folder.glob("model*.safetensors") for name, tensor in load_file(file).items()}


def make_base(folder, family="qwen3_5_moe"):
    """In shards, as hubs hold large models."""
    save(make_family(family), folder)
    (folder / "model.safetensors").rename(folder / "model-1.safetensors")
    save_file(UNREAD, folder / "model-2.safetensors", {"format": "pt"})
    files = {name: file.name for file in folder.glob("model*") for name in load_file(file)}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    for name, settings in PROCESSOR.items():
        (folder / name).write_text(json.dumps(settings | {"token": SECRET}))
    for name in (".env", "train.py", "consolidated.safetensors", "pytorch_model.bin"):
        (folder / name).write_text(SECRET)
    return folder


def require_carried(folder, base, *, whole=True):
    assert {name: json.loads((folder / name).read_text()) for name in PROCESSOR} == PROCESSOR
    assert not [file.name for file in folder.iterdir() if SECRET.encode() in file.read_bytes()]
    if whole:
        assert tensors_in(folder).keys() == tensors_in(base).keys()
        assert all(torch.equal(tensors_in(folder)[name], tensor) for name, tensor in UNREAD.items())


@pytest.mark.parametrize(("family", "use_peft"), [("qwen3_5_moe", False), ("qwen3_5_moe", True), ("gemma3", False)])
def test_final_and_exports(tmp_path, family, use_peft):
    base = make_base(tmp_path / "base", family)
    make_trainer(tmp_path / "run", model=base, use_peft=use_peft, save_steps=1, max_completion_length=2).train()
    require_carried(tmp_path / "run/final", base, whole=not use_peft)
    for source in ("final", "checkpoint-1"):
        export(tmp_path / "run" / source, tmp_path / source)
        require_carried(tmp_path / source, base)


@pytest.mark.parametrize("use_peft", [False, True])
def test_from_a_hub_name_at_a_revision(tmp_path, monkeypatch, use_peft):
    repository = tmp_path / "cache/models--owner--model"
    base = make_base(repository / "snapshots" / ("a" * 40))
    (repository / "refs").mkdir()
    (repository / "refs/tuned").write_text("a" * 40)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    session = make_session(model="owner/model", model_init_kwargs={"revision": "tuned"}, use_peft=use_peft)
    session.save_model(tmp_path / "saved")
    export(tmp_path / "saved", tmp_path / "merged")
    require_carried(tmp_path / "merged", base)


def test_from_a_loaded_model(tmp_path):
    base = make_base(tmp_path / "base")
    make_session(model=transformers.AutoModelForImageTextToText.from_pretrained(base)).save_model(tmp_path / "saved")
    require_carried(tmp_path / "saved", base)


def test_a_tied_head_and_names_without_a_prefix_leave_no_stale_weights(tmp_path):
    model = make_model("gpt2")
    save(model, tmp_path / "base")
    old = {name.removeprefix("transformer."): weight.clone() for name, weight in model.state_dict().items()}
    save_file(old | UNREAD | {"h.0.attn.bias": torch.ones(4, 4)}, tmp_path / "base/model.safetensors", {"format": "pt"})
    make_session(model=tmp_path / "base").save_model(tmp_path / "saved")
    assert tensors_in(tmp_path / "saved").keys() == dict(model.named_parameters()).keys() | UNREAD.keys()


def test_a_layer_that_the_user_replaced_is_not_carried(tmp_path, model_folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(model_folder)
    model.model.norm = torch.nn.Sequential(model.model.norm)
    make_session(model=model).save_model(tmp_path)
    assert tensors_in(tmp_path).keys() == model.state_dict().keys()


def test_a_given_processor_opens_from_the_saved_folder(tmp_path):
    images = transformers.CLIPImageProcessorPil(size={"shortest_edge": 28})
    processor = transformers.LlavaProcessor(images, make_tokenizer(), patch_size=7)
    make_session(model=make_base(tmp_path / "base", "mistral3"), tokenizer=processor).save_model(tmp_path / "saved")
    opened = transformers.AutoProcessor.from_pretrained(tmp_path / "saved")
    assert (opened.patch_size, opened.image_processor.size["shortest_edge"]) == (7, 28)


def test_layers_that_were_cut_off_stay_off(tmp_path, model_folder):
    make_session(model=model_folder, model_init_kwargs={"num_hidden_layers": 1}).save_model(tmp_path)
    assert {name.split(".")[2] for name in tensors_in(tmp_path) if ".layers." in name} == {"0"}


def test_the_trained_weights_are_saved_even_if_the_base_is_gone(tmp_path, caplog):
    session = make_session(model=make_base(tmp_path / "base"))
    expected = tensors_in(tmp_path / "base").keys() - UNREAD.keys()
    shutil.rmtree(tmp_path / "base")
    session.save_model(tmp_path / "saved")
    assert tensors_in(tmp_path / "saved").keys() == expected
    assert "without the starting model's mtp.fc.weight" in caplog.text


def test_remote_code_that_training_never_imports(tmp_path, model_folder):
    base = shutil.copytree(model_folder, tmp_path / "base")
    code = {"processing_own.py": "from .resizing import resize\n", "resizing.py": "resize = abs\n"}
    settings = {"auto_map": {"AutoProcessor": "processing_own.Processor", "AutoModel": "owner/other--modeling.Model"}}
    for name, text in (code | {"processor_config.json": json.dumps(settings), "train.py": SECRET}).items():
        (base / name).write_text(text)
    make_session(model=base).save_model(tmp_path / "saved")
    assert {file.name: file.read_text() for file in (tmp_path / "saved").glob("*.py")} == code


@pytest.mark.parametrize("use_peft", [False, True])
def test_a_model_of_remote_code_is_exported_with_its_code(tmp_path, model_folder, monkeypatch, use_peft):
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    base, name = shutil.copytree(model_folder, tmp_path / "base"), f"own_{use_peft}"
    (base / "modeling_own.py").write_text(
        "from transformers import LlamaConfig, LlamaForCausalLM\n"
        f"class OwnConfig(LlamaConfig):\n    model_type = {name!r}\n"
        "class OwnModel(LlamaForCausalLM):\n    config_class = OwnConfig\n"
    )
    classes = {"AutoConfig": "modeling_own.OwnConfig", "AutoModelForCausalLM": "modeling_own.OwnModel"}
    config = json.loads((base / "config.json").read_text()) | {"model_type": name, "auto_map": classes}
    (base / "config.json").write_text(json.dumps(config))
    options = {"use_peft": use_peft, "precision": "bf16"}
    options |= {"trust_remote_code": True} if use_peft else {"model_init_kwargs": {"trust_remote_code": True}}
    make_session(model=base, **options).save_model(tmp_path / "saved")
    assert main(["export", str(tmp_path / "saved"), str(tmp_path / "merged"), "--trust_remote_code"]) == 0
    assert (tmp_path / "merged/modeling_own.py").read_text() == (base / "modeling_own.py").read_text()
