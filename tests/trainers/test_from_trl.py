"""TRL's own config, and scripts that were written for TRL."""

import dataclasses
import json
import re
import sys
from pathlib import Path

import pytest
import trl
from datasets import Dataset
from transformers import AutoModelForCausalLM, TrainerCallback

from llmrl import GRPOConfig, GRPOTrainer, UsageError
from llmrl.config.from_trl import TABLE, Translation
from llmrl.references import resolve
from tests.chat.scripts import template_tokenizer
from tests.tiny import ROWS, STOP_IDS, Spy, low_ids, make_model, read_log, relative_error, save, weights_of

ROOT = Path(__file__).parents[2]
SCRIPTS = ROOT / "tests/trl_scripts"


def trl_config(folder="unused", **options):
    return trl.GRPOConfig(str(folder), **{"use_cpu": True, "bf16": False} | options)


def test_the_table_knows_every_field():
    assert {field.name for field in dataclasses.fields(trl.GRPOConfig)} == TABLE.keys()


def test_the_docs_give_every_default_that_differs():
    theirs, page = Translation(trl.GRPOConfig(use_cpu=True)).config, (ROOT / "docs/from-trl.md").read_text()
    table = page.partition("## Defaults that differ")[2].partition("\n## ")[0]
    differing = [field.name for field in dataclasses.fields(GRPOConfig) if theirs.chose(field.name)]
    assert len(differing) > 10 and [name for name in differing if f"`{name}`" not in table] == []


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ({}, {"prompts_per_step": 1, "max_steps": 300, "learning_rate": 1e-6, "beta": 0, "save_steps": 500}),
        (
            {"gradient_accumulation_steps": 3, "num_train_epochs": 1.5, "save_strategy": "epoch"},
            {"prompts_per_step": 3, "num_minibatches": 1, "max_steps": 50, "save_steps": 33},
        ),
        (
            {"generation_batch_size": 64, "gradient_accumulation_steps": 2, "max_steps": 40, "save_steps": 0.5},
            {"prompts_per_step": 8, "num_minibatches": 4, "max_steps": 10, "save_steps": 5},
        ),
        (
            {"num_iterations": 4, "max_steps": 10, "eval_strategy": "steps", "eval_steps": 8, "save_strategy": "no"},
            {"max_steps": 3, "eval_steps": 2, "save_steps": 0, "num_generations_eval": 8},
        ),
        ({"lr_scheduler_type": "constant", "warmup_steps": 9}, {"warmup_steps": 0}),
        ({"use_vllm": True}, {"vllm_server_base_url": None, "sampler_correction_cap": 3}),
        ({"max_tool_calling_iterations": 2, "logging_steps": 7, "optim": "paged_adamw_8bit"}, {"max_turns": 3}),
    ],
)
def test_batches_and_steps_follow_trls_arithmetic(theirs, ours):
    config = Translation(trl_config(**theirs), rows=100).config
    assert {name: getattr(config, name) for name in ours} == ours


def test_all_that_cannot_be_honoured_is_in_one_error():
    refused = {"top_p": 0.9, "loss_type": "vespo", "sync_ref_model": True, "optim": "sgd", "temperature": 0}
    refused |= {"steps_per_generation": 3, "lr_scheduler_type": "polynomial"}
    with pytest.raises(UsageError) as caught:
        Translation(trl_config(**refused, gradient_accumulation_steps=2, logging_steps=3))
    assert sorted(re.findall(r"\n- (\w+)", str(caught.value))) == sorted(refused)


def test_a_later_trls_field_is_refused_only_when_set(monkeypatch):
    monkeypatch.delitem(TABLE, "top_k")
    assert Translation(trl_config()).config.num_generations == 8
    with pytest.raises(UsageError, match="top_k=5: this release"):
        Translation(trl_config(top_k=5))


def test_an_added_attribute_is_an_option_but_a_subclasss_field_is_not():
    @dataclasses.dataclass
    class Mine(trl.GRPOConfig):
        system_prompt: str = "The script applies this itself."

    theirs = Mine(use_cpu=True)
    theirs.max_tokens_per_batch = 99
    config = Translation(theirs).config
    assert (config.max_tokens_per_batch, config.system_prompt) == (99, None)


def test_added_batch_sizes_keep_the_runs_length_and_a_preset_is_refused():
    theirs = trl_config(num_train_epochs=2, save_steps=8)
    theirs.prompts_per_step, theirs.num_minibatches = 10, 4
    config = Translation(theirs, rows=100).config
    assert (config.max_steps, config.save_steps, config.schedule_by_update) == (20, 2, True)
    theirs.preset, theirs.prompts_per_step = "gspo", 0
    with pytest.raises(UsageError, match=r"(?s)preset='gspo'.*prompts_per_step must be at least 1"):
        Translation(theirs, rows=100)


TWO_STEPS = {
    "defaults": {},
    "adam and accumulation": {
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 4,
        "adam_beta1": 0.5,
        "adam_beta2": 0.6,
        "weight_decay": 0.3,
        "max_grad_norm": 0.1,
        "beta": 0.2,
        "loss_type": "grpo",
        "scale_rewards": "batch",
        "lr_scheduler_type": "cosine",
    },
    "one rollout": {"num_iterations": 2, "loss_type": "luspo", "delta": 1.3, "temperature": 0.8},
    "sapo": {"num_iterations": 2, "loss_type": "sapo"},
}


@pytest.mark.parametrize("case", TWO_STEPS)
def test_two_optimizer_steps_give_trls_weights(tmp_path, model_folder, case):
    # With a smaller epsilon, Adam makes a full step out of the rounding in a gradient of 0.
    options = {"max_steps": 2, "num_generations": 4, "max_completion_length": 12, "learning_rate": 1e-3}
    options |= {"adam_epsilon": 1e-5, "shuffle_dataset": False, "save_strategy": "no"} | TWO_STEPS[case]
    rewards, rows = lambda completion_ids, **_: low_ids(completion_ids), Dataset.from_list(ROWS)
    # TRL averages SAPO as it does GRPO.
    hook, own = (resolve("recipes/sapo.py:sapo"), {"loss_type": "grpo"}) if case == "sapo" else (None, {})
    ours = GRPOTrainer(model_folder, rewards, trl_config(tmp_path / "ours", **options | own), rows, loss_func=hook)
    spy, start = Spy(ours), weights_of(ours.model)
    ours.train()

    rollouts = iter([[list(e.completion_ids) for group in groups for e in group.episodes] for groups in spy.groups])
    theirs = trl.GRPOTrainer(model_folder, rewards, trl_config(tmp_path / "theirs", **options), rows)
    theirs._generate_single_turn = lambda *args, **kwargs: (next(rollouts), None, None)
    theirs.train()
    assert len(spy.gradients) == theirs.state.global_step == 2
    assert relative_error(weights_of(ours.model) - start, weights_of(theirs.model) - start) < 2e-4


def test_the_run_says_what_it_resolved_to_and_callbacks_see_trls_options(tmp_path, model_folder, capsys):
    seen = []

    class Reads(TrainerCallback):
        def on_train_begin(self, args, state, control, **_):
            seen.append((args.logging_steps, args.prompts_per_step))

    config = trl_config(tmp_path, max_steps=1, max_completion_length=2, logging_steps=7)
    GRPOTrainer(model_folder, low_ids, config, ROWS, callbacks=[Reads], reward_processing_classes=None).train()
    assert seen == [(7, 1)] and "prompts_per_step=1" in "".join(capsys.readouterr())


def run_script(name, model, monkeypatch):
    rows = [{"question": f"What is {n} + 2?", "answer": f"Add them. #### {n + 2}"} for n in range(3)]
    Path("rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    flags = ["--config", str(SCRIPTS / "parsed.yaml"), "--model_name_or_path", model, "--dataset_name", "rows.jsonl"]
    monkeypatch.setattr(sys, "argv", [name, *(flags if name == "parsed" else [model, "rows.jsonl"])])
    script = (SCRIPTS / f"{name}.py").read_text()
    script = script.replace("\ntrainer = ", "\nfrom llmrl import GRPOTrainer\ntrainer = ")
    exec(compile(script, name, "exec"), names := {"__name__": "script"})
    return names["trainer"]


def tool_model(folder):
    tokenizer = template_tokenizer("qwen3")
    tokenizer.pad_token = tokenizer.eos_token = "<|im_end|>"
    return save(
        make_model(vocab_size=len(tokenizer), max_position_embeddings=2000, stop_ids=STOP_IDS), folder, tokenizer
    )


@pytest.mark.parametrize(("name", "updates"), [("gsm8k", 3), ("parsed", 4), ("tools", 1)])
def test_trl_scripts_run_with_one_import_changed(tmp_path, monkeypatch, model_folder, name, updates):
    monkeypatch.chdir(tmp_path)
    model = tool_model(tmp_path / "model") if name == "tools" else model_folder
    assert isinstance(run_script(name, model, monkeypatch), GRPOTrainer)
    assert sum(step["updates"] for step in read_log(f"outputs/{name}")) == updates
    saved, start = (AutoModelForCausalLM.from_pretrained(folder) for folder in (f"outputs/{name}", model))
    assert not saved(saved.dummy_inputs["input_ids"]).logits.equal(start(saved.dummy_inputs["input_ids"]).logits)
