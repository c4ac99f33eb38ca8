"""What is saved is what was trained."""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from llmrl import RolloutGenerator, RunError, UsageError
from llmrl.cli import main
from llmrl.engines.vllm.weights import write_empty
from llmrl.runs import checkpoint
from llmrl.runs.export import export
from tests.runs.test_folder import failing_after, zero_half
from tests.tiny import make_model, make_trainer, save, spied_run, weights_of


def test_export_takes_the_newest_weights_and_names_their_step(tmp_path, capsys):
    run, options = tmp_path / "run", {"rewards": failing_after(3), "save_steps": 100}
    spied_run(run, max_steps=2, **options)
    assert export(run, tmp_path / "early").source == run / "final"
    trainer = make_trainer(run, max_steps=9, **options)
    with pytest.raises(RunError):
        trainer.train(True)
    assert main(["export", str(run), str(tmp_path / "late")]) == 0
    assert "checkpoint-3, at step 3" in capsys.readouterr().out
    assert torch.equal(weights_of(AutoModelForCausalLM.from_pretrained(tmp_path / "late")), weights_of(trainer.model))

    zero_half(run / "checkpoint-3/model.safetensors")
    zero_half(run / "final/model.safetensors")
    fallback = export(run, tmp_path / "fallback")
    assert (fallback.source.name, {path.name for path in fallback.damaged}) == (
        "checkpoint-2",
        {"checkpoint-3", "final"},
    )
    for damaged in ("final", "checkpoint-3"):
        with pytest.raises(UsageError, match="not as it was written"):
            export(run / damaged, tmp_path / "never")


def test_a_kernel_that_refuses_fp32_costs_no_save(tmp_path, caplog):
    def only_half(module, inputs):
        assert inputs[0].dtype != torch.float32, "use bfloat16"

    model = make_model()
    model.model.norm.register_forward_pre_hook(only_half)
    trainer, _ = spied_run(tmp_path / "run", model=model, precision="bf16", save_steps=1)
    assert "use bfloat16" in caplog.text and not export(tmp_path / "run", tmp_path / "out").is_witnessed
    assert torch.equal(weights_of(AutoModelForCausalLM.from_pretrained(tmp_path / "out")), weights_of(trainer.model))
    resumed = make_trainer(tmp_path / "run", precision="bf16", save_steps=1, max_steps=2)
    resumed.train(True)
    assert resumed.state.global_step == 2


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("change", ["another model", "a close relative", "its config"])
def test_an_adapter_on_a_replaced_base_is_refused(tmp_path, precision, change):
    base = Path(save(make_model(), tmp_path / "base"))
    spied_run(tmp_path / "run", model=str(base), use_peft=True, precision=precision)
    assert export(tmp_path / "run", tmp_path / "sound").is_witnessed
    if change == "its config":
        save(make_model(hidden_act="sigmoid", rope_parameters={"rope_type": "default", "rope_theta": 2.0}), base)
    else:
        weights = load_file(base / "model.safetensors")
        noise = 0.3 if change == "another model" else 1e-3
        save_file({name: w + noise * torch.randn_like(w) for name, w in weights.items()}, base / "model.safetensors")
    final = str(tmp_path / "run/final")
    for reopen in (
        lambda: export(tmp_path / "run", tmp_path / "merged"),
        lambda: RolloutGenerator(final),
        lambda: make_trainer(tmp_path / "next", model=final),
    ):
        with pytest.raises(UsageError, match=r"not the model that was saved|trained on other weights"):
            reopen()
    assert not (tmp_path / "merged").exists()


def test_a_resume_that_loads_other_weights_is_refused(tmp_path, monkeypatch):
    spied_run(tmp_path, save_steps=1)
    monkeypatch.setattr(checkpoint, "load_weights", lambda model, folder: None)
    with pytest.raises(UsageError, match="not the model that was saved"):
        make_trainer(tmp_path, max_steps=2).train(True)


@pytest.mark.parametrize("family", ["gpt2", "gemma2", "qwen3_moe"])
def test_a_sound_model_reopens_in_any_precision_and_with_the_users_edits(tmp_path, family):
    trainer, _ = spied_run(tmp_path / "run", model=make_model(family).train())
    assert all(module.training for module in trainer.model.modules())
    final = shutil.move(tmp_path / "run/final", tmp_path / "moved")
    (final / "generation_config.json").write_text(json.dumps({"eos_token_id": 1}))
    for precision in ("fp32", "bf16"):
        assert RolloutGenerator(final, precision=precision).generate(["a"], max_completion_length=1)
    assert export(final, tmp_path / "exported").step == 1


def test_every_saved_file_follows_the_umask(tmp_path, model_folder):
    before = os.umask(0o027)
    try:
        trainer, _ = spied_run(tmp_path / "run", "ppo", model=model_folder, use_peft=True, save_steps=1)
        trainer.save_model(tmp_path / "saved")
        export(tmp_path / "run", tmp_path / "merged")
        write_empty(tmp_path / "for_vllm")
    finally:
        os.umask(before)
    files = list(tmp_path.rglob("*.safetensors"))
    assert {file.stem for file in files} == {"adapter_model", "critic", "optimizer", "model"}
    assert {file.stat().st_mode & 0o777 for file in files} == {0o640}
