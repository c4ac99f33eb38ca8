"""What must and must not change an update."""

import copy
import warnings

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from llmrl import PPOConfig, RunError, UsageError
from llmrl.algorithms import algorithm_for
from llmrl.models.network import Network
from tests.tiny import (
    ROWS,
    Spy,
    flat_weights,
    low_ids,
    make_classifier,
    make_model,
    make_tokenizer,
    make_trainer,
    read_log,
    relative_error,
    save,
    spied_run,
)

both = pytest.mark.parametrize("kind", ["grpo", "ppo"])
EVERY_TERM = {"beta": 0.1, "entropy_coef": 0.05, "num_iterations": 2, "num_minibatches": 2, "max_completion_length": 30}


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("grpo", {}),
        ("grpo", {"normalizer": "sequences", "importance_sampling_level": "sequence"}),
        ("ppo", {"normalizer": "constant"}),
        ("ppo", {"critic": "separate", "use_peft": True}),
    ],
)
@pytest.mark.parametrize(
    "change", [{"max_tokens_per_batch": 1}, {"max_tokens_per_batch": 40, "gradient_checkpointing": True}]
)
def test_memory_settings_change_no_sample_or_gradient(tmp_path, kind, options, change):
    settings = EVERY_TERM | options | {"learning_rate": 1e-4}
    (_, whole), (_, split) = (
        spied_run(tmp_path / name, kind, **settings, **more) for name, more in (("a", {}), ("b", change))
    )
    assert whole.completions == split.completions and len(whole.gradients) == 4
    assert max(map(relative_error, split.gradients, whole.gradients)) < 1e-5


@both
@pytest.mark.parametrize("family", ["gpt2", "bloom"])
@pytest.mark.parametrize("temperature", [0.5, 2.0])
def test_sampler_policy_and_reference_agree_at_first_despite_dropout(tmp_path, kind, family, temperature):
    lora = LoraConfig(
        target_modules="all-linear", lora_dropout=0.5, init_lora_weights=False, fan_in_fan_out=family == "gpt2"
    )
    model = get_peft_model(make_model(family), lora).train()
    options = {"beta": 0.1, "temperature": temperature, "num_iterations": 2, "learning_rate": 0.0}
    spied_run(tmp_path, kind, model=model, gradient_checkpointing=True, **options)
    (step,) = read_log(tmp_path)
    assert step["kl"] == step["clip_ratio/region_mean"] == 0
    assert step["approx_kl"] < 1e-9
    assert step["sampling/sampling_logp_difference/mean"] < 1e-4


@both
def test_the_sampler_follows_the_updates_and_the_reference_does_not(tmp_path, kind):
    spied_run(tmp_path, kind, max_steps=3, beta=0.01, learning_rate=1e-2)
    last = read_log(tmp_path)[-1]
    assert last["kl"] > 0.05
    assert last["sampling/sampling_logp_difference/mean"] < 1e-4


def test_the_loss_sees_sampled_ids_that_text_would_not_give_back(tmp_path):
    tokenizer = make_tokenizer()
    a, b, half = tokenizer.convert_tokens_to_ids(["a", "b", "Ã"])
    model = make_model(initializer_range=0.02)
    model.lm_head.bias = torch.nn.Parameter(
        torch.zeros(model.config.vocab_size).index_fill(0, torch.tensor([a, b, half]), 30)
    )
    _, spy = spied_run(tmp_path, model=model)
    assert all(set(ids) <= {a, b, half} for ids in spy.completions)
    assert any("ab" in target.episode.text for target in spy.targets[0])
    assert read_log(tmp_path)[0]["sampling/sampling_logp_difference/mean"] < 1e-5


def test_tied_groups_are_skipped_but_still_count_in_the_normaliser(tmp_path):
    def first_group_ties(completion_ids):
        return [0.1] * 4 + low_ids(completion_ids)[4:]

    runs = []
    for name, options in (("skipped", {}), ("computed", {"entropy_coef": 1e-30})):
        trainer = make_trainer(tmp_path / name, rewards=first_group_ties, max_grad_norm=0.0, **options)
        tokens, spy = [], Spy(trainer)
        trainer.session.networks.policy.register_forward_pre_hook(
            lambda _, inputs, seen=tokens: seen.append(len(inputs[0].actions))
        )
        trainer.train()
        runs.append((sum(tokens), spy.gradients[0]))
    assert runs[0][0] == sum(map(len, spy.completions[4:])) < runs[1][0]
    assert relative_error(runs[0][1], runs[1][1]) < 1e-5


def test_when_every_group_ties_the_optimizer_rests_and_the_user_is_told(tmp_path, capsys):
    _, spy = spied_run(tmp_path, rewards=lambda texts: [0.1] * len(texts), max_steps=4, weight_decay=0.1)
    assert not spy.gradients
    assert capsys.readouterr().out.count("every group has tied") == 1


@both
def test_all_truncated_and_masked(tmp_path, kind, capsys):
    options = {"mask_truncated_completions": True, "max_completion_length": 1, "beta": 0.1, "seed": 2}
    trainer = make_trainer(tmp_path, kind, model=make_model(stop_ids=[1]), **options)
    before = flat_weights(trainer)
    trainer.train()
    assert read_log(tmp_path)[0]["completions/clipped_ratio"] == 1
    assert torch.equal(flat_weights(trainer), before)
    assert None not in read_log(tmp_path)[0].values()
    assert "mask_truncated_completions" in capsys.readouterr().out


@both
def test_an_unscored_row_stays_out_of_baseline_and_loss(tmp_path, kind):
    _, spy = spied_run(tmp_path, kind, rewards=lambda texts: [1, 1, None, 1, 0, 2, None, 1])
    episodes = [episode for group in spy.groups[0] for episode in group.episodes]
    assert [target.episode for target in spy.targets[0]] == [episodes[n] for n in (0, 1, 3, 4, 5, 7)]
    assert read_log(tmp_path)[0]["rewards/unscored"] == 2
    if kind == "grpo":
        assert [float(target.advantages[0]) for target in spy.targets[0]] == pytest.approx(
            [0, 0, 0, -1, 1, 0], abs=1e-3
        )


@both
def test_equal_rows_are_separate_groups(tmp_path, kind):
    _, spy = spied_run(tmp_path, kind, rows=[ROWS[0]] * 2)
    assert len(spy.groups[0]) == 2 and spy.completions[:4] != spy.completions[4:]


@both
def test_non_finite_gradients_never_reach_the_optimizer(tmp_path, kind):
    trainer = make_trainer(tmp_path, kind, max_steps=9)
    before = flat_weights(trainer)
    trainer.model.lm_head.weight.register_hook(lambda gradient: gradient * torch.nan)
    with pytest.raises(RunError, match="not finite 3 times"):
        trainer.train()
    assert torch.equal(flat_weights(trainer), before)
    assert [step["updates_not_finite"] for step in read_log(tmp_path)] == [1, 1]


@both
def test_small_updates_to_a_bf16_model_accumulate_and_are_saved(tmp_path, kind):
    model = make_model().bfloat16()
    stored, starts = model.lm_head.weight.clone(), []
    trainer = make_trainer(tmp_path, kind, model=model, precision="bf16", learning_rate=1e-6, max_steps=3)
    trainer.session.optimizer.adamw.register_step_pre_hook(lambda *_: starts.append(model.lm_head.weight.clone()))
    trainer.train()
    before = starts[0]  # each weight's random place within its step of bf16
    assert torch.equal(before.bfloat16(), stored)
    saved = AutoModelForCausalLM.from_pretrained(tmp_path / "final").lm_head.weight
    assert (saved != before).float().mean() > 0.9
    assert 1e-6 < (saved - before).abs().max() < 4e-6


@pytest.mark.parametrize("options", [{}, {"critic": "separate", "use_peft": True, "max_tokens_per_batch": 20}])
def test_bf16_gradients_are_close_to_fp32(tmp_path, options):
    settings = {"max_completion_length": 2, "seed": 3, **options}
    exact, rounded = (
        spied_run(tmp_path / name, "ppo", model=make_model(initializer_range=0.05), precision=name, **settings)[1]
        for name in ("fp32", "bf16")
    )
    assert exact.completions == rounded.completions
    assert 0 < relative_error(rounded.gradients[0], exact.gradients[0]) < 0.05


def test_a_frozen_adapter_is_an_error_and_a_saved_one_trains_on(tmp_path, model_folder):
    spied_run(tmp_path / "first", model=model_folder, use_peft=True, learning_rate=1e-2)
    frozen = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(model_folder), tmp_path / "first/final")
    assert any(weight.any() for name, weight in frozen.named_parameters() if "lora_B" in name)
    with pytest.raises(UsageError, match=r"nothing to train.*is_trainable"):
        make_trainer(tmp_path / "second", model=frozen)
    spied_run(tmp_path / "second", model=str(tmp_path / "first/final"), beta=0.1, max_steps=2)
    assert [step["kl"] > 0 for step in read_log(tmp_path / "second")] == [False, True]


def test_lora_holds_the_base_once(tmp_path, model_folder):
    trainer = make_trainer(
        tmp_path, "ppo", model=model_folder, use_peft=True, critic="separate", beta=0.1, precision="bf16"
    )
    holders = [trainer.model, *(network.model for network in vars(trainer.session.networks).values() if network)]
    assert len({holder.get_input_embeddings().weight.data_ptr() for holder in holders}) == 1


@both
def test_the_users_model_is_trained_in_place_and_keeps_its_settings(tmp_path, kind):
    model = make_model()
    model.generation_config.top_k = 1
    before = copy.deepcopy(model)
    spied_run(tmp_path, kind, model=model, gradient_checkpointing=True)
    assert not torch.equal(model.lm_head.weight, before.lm_head.weight)
    with warnings.catch_warnings(action="ignore"):
        saved = AutoModelForCausalLM.from_pretrained(tmp_path / "final")
    assert saved.generation_config.top_k == 1
    ids = torch.tensor([[5, 6, 7]])
    assert torch.equal(model.generate(ids, max_new_tokens=8), saved.generate(ids, max_new_tokens=8))
    assert (tmp_path / "final/critic.safetensors").exists() == (kind == "ppo")


@pytest.mark.parametrize("critic", ["shared", "separate"])
def test_only_the_critic_learns_during_warm_up(tmp_path, critic):
    options = {"critic": critic, "critic_warmup_steps": 2, "weight_decay": 0.1, "save_total_limit": None}
    trainer = make_trainer(tmp_path, "ppo", max_steps=3, save_steps=1, **options)
    start = trainer.model.lm_head.weight.clone()
    trainer.train()
    heads = [load_file(tmp_path / f"checkpoint-{step}/model.safetensors")["lm_head.weight"] for step in (2, 3)]
    assert [torch.equal(head, start) for head in heads] == [True, False]
    assert read_log(tmp_path)[1]["value_mean"] != 0


def test_a_separate_critic_has_its_own_rate(tmp_path):
    trainer = make_trainer(
        tmp_path, "ppo", critic="separate", learning_rate=0.0, critic_learning_rate=1e-3, max_steps=2
    )
    before = copy.deepcopy(trainer.session.weights.masters)
    trainer.train()
    moved = {
        name.split(".")[0]
        for name, weight in trainer.session.weights.masters.items()
        if not torch.equal(weight, before[name])
    }
    assert moved == {"critic"}
    assert not torch.equal(
        trainer.session.weights.masters["critic.model.norm.weight"], before["critic.model.norm.weight"]
    )


def test_a_critic_started_from_a_reward_model_gives_its_scores(tmp_path):
    judge = make_classifier()
    _, spy = spied_run(tmp_path / "run", "ppo", critic="separate", critic_model=save(judge, tmp_path / "judge"))
    target = spy.targets[0][0]
    expected = judge(torch.tensor([target.episode.prompt_ids])).logits.item()
    assert target.old_values[0].item() == pytest.approx(expected, abs=1e-4)


def test_target_kl_ends_a_step_early(tmp_path):
    for name, target, updates in (("tight", 1e-6, 1), ("loose", 1e6, 4)):
        _, spy = spied_run(tmp_path / name, "ppo", num_iterations=4, target_kl=target)
        assert len(spy.gradients) == updates


def test_adaptive_beta_follows_the_kl(tmp_path):
    algorithm = algorithm_for(PPOConfig(beta=1.0, adaptive_kl_target=5.0))
    assert [algorithm.next_beta(1.0, kl) for kl in (0, 5, 5.5, 50)] == pytest.approx([0.98, 1, 1.01, 1.02])
    spied_run(tmp_path, "ppo", beta=0.1, adaptive_kl_target=100.0, max_steps=3)
    assert [step["beta"] for step in read_log(tmp_path)] == pytest.approx([0.1, 0.098, 0.09604])


def test_resampling_replaces_tied_groups_and_is_bounded(tmp_path):
    def only_one_prompt_differs(prompts, completion_ids):
        return [reward * (prompt == "Say yes:") for prompt, reward in zip(prompts, low_ids(completion_ids))]

    options = {"rewards": only_one_prompt_differs, "shuffle_dataset": False}
    for resamples, rollouts, kept in ((2, 3, 1), (9, 5, 2)):
        trainer, spy = spied_run(tmp_path / str(resamples), max_resamples=resamples, **options)
        assert [group.task.prompt for group in spy.groups[0]] == ["Say yes:"] * kept
        assert trainer.state.epoch == pytest.approx(rollouts * 2 / len(ROWS))


def test_learning_rate_schedule(tmp_path):
    spied_run(tmp_path, max_steps=6, warmup_steps=2, lr_scheduler_type="linear", learning_rate=4e-3)
    assert [step["learning_rate"] * 1e3 for step in read_log(tmp_path)] == pytest.approx([0, 2, 4, 3, 2, 1])


def test_running_out_of_memory_shrinks_the_budget_and_changes_nothing(tmp_path, monkeypatch):
    _, roomy = spied_run(tmp_path / "roomy", "ppo")
    forward, sizes = Network.forward, []

    def limited(network, batch, **options):
        sizes.append(batch.input_ids.numel())
        outputs = forward(network, batch, **options)
        if sizes[-1] > 35 and torch.is_grad_enabled():
            raise torch.OutOfMemoryError
        return outputs

    monkeypatch.setattr(Network, "forward", limited)
    _, tight = spied_run(tmp_path / "tight", "ppo")
    assert max(sizes) > 35
    assert relative_error(tight.gradients[0], roomy.gradients[0]) < 1e-5
