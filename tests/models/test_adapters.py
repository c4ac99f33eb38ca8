"""Whatever adapter is saved opens, on the untouched base, as the model that was trained."""

import json

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM

from llmrl import RolloutGenerator, UsageError
from llmrl.engines.vllm.weights import adapter_rank, gather_weights, write_adapter
from llmrl.models.saving import load_weights, save_pretrained
from llmrl.runs.export import export
from tests.families import auto_class, make_family
from tests.tiny import flat_weights, make_model, make_session, make_tokenizer, make_trainer, relative_error, save

IDS = torch.tensor([[5, 60, 7, 80]])
SHORT = {"max_completion_length": 3, "learning_rate": 1e-2}


def require_all_open(folder, trainer, family="llama", ids=IDS):
    export(folder / "run", folder / "merged")
    expected = trainer.model.eval()(input_ids=ids).logits
    for opened in (
        auto_class(family).from_pretrained(folder / "merged"),
        RolloutGenerator(folder / "run/final", precision="fp32").model,
        make_session(model=folder / "run/final").model,
    ):
        assert relative_error(opened.eval()(input_ids=ids).logits, expected) < 1e-4


@pytest.mark.parametrize(
    ("family", "tied", "settings"),
    [
        ("llama", False, {"modules_to_save": ["embed_tokens", "lm_head"]}),
        ("llama", True, {"modules_to_save": ["embed_tokens", "lm_head"]}),
        ("llama", False, {"target_modules": ["lm_head"]}),
        ("llama", True, {"trainable_token_indices": [263, 264]}),
        ("llama", True, {"target_modules": ["lm_head"]}),
        ("llama", True, {"target_modules": ["embed_tokens"]}),
        ("llama", True, {"modules_to_save": ["lm_head"]}),
        ("gemma4_text", True, {}),
        ("smolvlm", False, {}),
    ],
)
def test_after_adding_tokens(tmp_path, family, tied, settings):
    model = auto_class(family).from_pretrained(save(make_family(family, tie_word_embeddings=tied), tmp_path / "base"))
    tokenizer = make_tokenizer()
    tokenizer.add_tokens(["<plan>", "</plan>"])
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    lora = LoraConfig(**{"target_modules": ["q_proj"], **settings})
    trainer = make_trainer(tmp_path / "run", model=model, tokenizer=tokenizer, peft_config=lora, **SHORT)
    trainer.train()
    require_all_open(tmp_path, trainer, family, torch.tensor([[5, 264, 7, 263]]))


def residual(start, **settings):
    return LoraConfig(r=4, target_modules=["q_proj", "down_proj"], init_lora_weights=start, **settings)


@pytest.mark.parametrize(
    ("start", "settings"),
    [
        ("pissa_niter_1", {"rank_pattern": {"q_proj": 2}, "alpha_pattern": {"q_proj": 3}}),
        ("olora", {"use_rslora": True}),
        ("pissa", {"use_dora": True}),
    ],
)
def test_a_start_that_changes_the_base(tmp_path, model_folder, start, settings):
    def trainer_in(name):
        lora = residual(start, **settings)
        return make_trainer(tmp_path / name, model=model_folder, peft_config=lora, max_steps=2, save_steps=1, **SHORT)

    trainer, resumed = trainer_in("run"), trainer_in("resumed")
    trainer.train()
    require_all_open(tmp_path, trainer)
    assert json.loads((tmp_path / "run/final/adapter_config.json").read_text())["init_lora_weights"] is True
    resumed.train(resume_from_checkpoint=tmp_path / "run/checkpoint-1")
    assert torch.equal(flat_weights(resumed), flat_weights(trainer))


def moved(model):
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data += 0.05 * torch.randn_like(weight)
    return model


def with_own_adapter(folder, start):
    return get_peft_model(AutoModelForCausalLM.from_pretrained(folder), residual(start))


@pytest.mark.parametrize("given", ["new", "trained", "folder"])
def test_such_an_adapter_that_the_user_made(tmp_path, model_folder, given):
    model = with_own_adapter(model_folder, "pissa_niter_1" if given == "new" else "pissa")
    expected = (model if given == "new" else moved(model))(IDS).logits
    session = make_session(model=save(model, tmp_path / "given") if given == "folder" else model)
    assert relative_error(session.model(IDS).logits, expected) < 1e-4
    save_pretrained(moved(session.model), tmp_path / "saved")
    opened = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(model_folder), tmp_path / "saved")
    assert relative_error(opened(IDS).logits, session.model(IDS).logits) < 1e-4


def test_a_start_that_is_lost_is_refused(tmp_path, model_folder):
    model = moved(with_own_adapter(model_folder, "pissa_niter_1"))
    for given in (save(model, tmp_path), model):
        with pytest.raises(UsageError, match="pissa_niter_1"):
            make_session(model=given)


def test_a_checkpoint_at_the_trained_rank_loads(tmp_path, model_folder):
    session = make_session(model=with_own_adapter(model_folder, "olora"))
    stored = moved(with_own_adapter(model_folder, "olora"))
    load_weights(session.model, tmp_path / save(stored, tmp_path))
    assert all(map(torch.equal, session.model.parameters(), stored.parameters()))


def test_vllm_gets_the_plain_form(tmp_path, model_folder):
    session = make_session(model=with_own_adapter(model_folder, "pissa_niter_1"))
    moved(session.model)
    write_adapter(
        tmp_path, session.model, gather_weights(session.networks.policy, torch.float32, adapter=True, keep=True)
    )
    opened = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(model_folder), tmp_path)
    assert relative_error(opened(IDS).logits, session.model(IDS).logits) < 1e-4
    assert adapter_rank(session.model) == opened.active_peft_config.r == 8


@pytest.mark.parametrize("stored", [["q_proj"], ["q_proj", "k_proj", "v_proj"]])
def test_another_adapters_weights_never_load_in_part(tmp_path, stored):
    save_pretrained(get_peft_model(make_model(), LoraConfig(target_modules=stored)), tmp_path)
    with pytest.raises(KeyError, match=r"[kv]_proj"):
        load_weights(get_peft_model(make_model(), LoraConfig(target_modules=["q_proj", "k_proj"])), tmp_path)


@pytest.mark.parametrize("family", ["qwen3_moe", "glm4_moe", "smolvlm"])
def test_a_run_that_began_on_all_linear_resumes_whole_under_the_default(tmp_path, family):
    options = {"model": save(make_family(family), tmp_path / "base"), "use_peft": True, "save_steps": 1, **SHORT}
    unbroken = make_trainer(tmp_path / "unbroken", lora_target_modules="all-linear", max_steps=2, **options)
    unbroken.train()
    assert any(".experts." in name or "vision" in name for name in unbroken.session.weights.masters)
    make_trainer(tmp_path / "run", lora_target_modules="all-linear", **options).train()
    resumed = make_trainer(tmp_path / "run", max_steps=2, **options)
    resumed.train(resume_from_checkpoint=True)
    assert torch.equal(flat_weights(resumed), flat_weights(unbroken))
    require_all_open(tmp_path, resumed, family)


def test_a_branch_from_such_a_run_needs_the_option_only_where_the_adapter_differs(tmp_path):
    def branch(family):
        options = {"use_peft": True, "save_steps": 1, **SHORT}
        make_trainer(tmp_path / family, model=make_model(family), lora_target_modules="all-linear", **options).train()
        trainer = make_trainer(tmp_path / f"{family}-branch", model=make_model(family), max_steps=2, **options)
        return trainer.train(resume_from_checkpoint=tmp_path / family / "checkpoint-1")

    assert branch("llama").global_step == 2
    with pytest.raises(UsageError, match="lora_target_modules was 'all-linear'"):
        branch("qwen3_moe")
