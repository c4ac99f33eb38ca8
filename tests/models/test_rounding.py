"""Updates that are smaller than a step of bf16 count in training, in an export and wherever llmrl loads a model."""

from functools import partial

import pytest
import torch
from transformers import AutoModelForCausalLM

from llmrl import RolloutGenerator
from llmrl.cli import main
from llmrl.models.loading import ModelSource
from llmrl.models.rounding import Slice, rounded_at_random, spread
from llmrl.models.witness import fingerprint
from llmrl.runs.export import export
from tests.tiny import flat_weights, make_model, make_session, make_trainer, save, weights_of

SLOW = {"learning_rate": 5e-6}


def stored_in_bf16():
    return make_model().bfloat16().float()


def opened(folder):
    return weights_of(AutoModelForCausalLM.from_pretrained(folder))


def share_kept(weights, exact):
    """Of the update that led to `exact`."""
    start = weights_of(stored_in_bf16())
    return float((weights.float() - start) @ (exact - start) / (exact - start).square().sum())


def all_of_it(weights, exact):
    return share_kept(weights, exact) == pytest.approx(1, abs=0.3)


def random_matrix(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)).bfloat16().float()


@pytest.mark.parametrize("shape", [(300, 200), (4, 50, 300), (3, 2**22 + 1), (500, 1, 4)])
def test_spreading_changes_no_rounded_value(shape):
    start = random_matrix(*shape)
    start.view(-1)[:5] = torch.tensor([0.0, -0.0, torch.inf, -torch.inf, 1.0])
    spread("weight", moved := start.clone())
    assert torch.equal(moved.bfloat16().float(), start) and (moved != start).float().mean() > 0.99


def test_lightly_trained_weights_are_spread_and_even_ones_are_left():
    start = random_matrix(300, 200)
    spread("weight", expected := start.clone())
    spread("weight", trained := start * 1.0005)
    assert torch.equal(trained, expected)
    even = torch.randn(300, 200, generator=torch.Generator().manual_seed(0))
    spread("weight", moved := even.clone())
    assert torch.equal(moved, even)


def test_a_slice_is_spread_as_its_part_of_the_whole():
    whole, part = random_matrix(9, 20), random_matrix(9, 20)[4:]
    spread("weight", whole)
    spread("weight", part, Slice(whole.shape, lambda rows: rows[4:]))
    assert torch.equal(part, whole[4:])


def test_rounding_at_random_is_right_on_average_and_keeps_the_fingerprint():
    start = random_matrix(500, 400)
    update = 2e-4 * start.abs() * random_matrix(400, 500).T
    assert not ((start + update).bfloat16() - start).any()
    rounded = rounded_at_random("weight", start + update)
    assert float(((rounded - start) * update).sum() / update.square().sum()) == pytest.approx(1, abs=0.1)
    assert fingerprint([rounded]) == fingerprint([start + update])


@pytest.mark.parametrize("is_sharded", [False, True])
def test_a_bf16_run_computes_with_its_first_update(tmp_path, request, is_sharded):
    if is_sharded:
        request.getfixturevalue("one_sharded_rank")
    trainer = make_trainer(tmp_path / "run", model=stored_in_bf16(), precision="bf16", **SLOW)
    optimizer, before = trainer.session.optimizer, []
    optimizer.adamw.register_step_pre_hook(lambda *_: before.append(flat_weights(trainer)))
    trainer.train()
    start, after = weights_of(stored_in_bf16()), flat_weights(trainer)
    assert torch.equal(before[0].bfloat16().float(), start)
    exact = start + (after - before[0])
    assert share_kept(exact.bfloat16(), exact) < 0.3 and all_of_it(after.bfloat16(), exact)


def test_weights_stay_as_they_came_until_their_first_update(tmp_path):
    trainer = make_trainer(
        tmp_path, "ppo", model=stored_in_bf16(), precision="bf16", max_steps=2, critic_warmup_steps=1
    )
    start, is_unchanged = weights_of(trainer.model), []
    adamw = trainer.session.optimizer.adamw
    adamw.register_step_pre_hook(lambda *_: is_unchanged.append(torch.equal(weights_of(trainer.model), start)))
    trainer.train()
    assert is_unchanged[0] and not is_unchanged[-1]


def test_a_rate_of_zero_moves_nothing(tmp_path):
    (trainer := make_trainer(tmp_path, model=stored_in_bf16(), precision="bf16", learning_rate=0.0)).train()
    assert torch.equal(weights_of(trainer.model), weights_of(stored_in_bf16()))


def test_a_bf16_run_resumes_exactly(tmp_path):
    trainer = partial(make_trainer, model=save(stored_in_bf16(), tmp_path / "base"), precision="bf16", save_steps=1)
    (unbroken := trainer(tmp_path / "unbroken", max_steps=2)).train()
    trainer(tmp_path / "run").train()
    (resumed := trainer(tmp_path / "run", max_steps=2)).train(resume_from_checkpoint=True)
    assert torch.equal(flat_weights(resumed), flat_weights(unbroken))


def test_any_loader_gets_the_weights_that_a_bf16_run_sampled_from(tmp_path):
    (trainer := make_trainer(tmp_path / "run", model=stored_in_bf16(), precision="bf16")).train()
    export(tmp_path / "run", tmp_path / "rounded", "bfloat16")
    sampled = weights_of(trainer.session.networks.policy.model)
    assert torch.equal(opened(tmp_path / "rounded"), sampled)
    assert torch.equal(opened(tmp_path / "run/final").bfloat16(), sampled)
    assert torch.equal(weights_of(RolloutGenerator(tmp_path / "run/final", precision="bf16").model), sampled)


@pytest.mark.parametrize(("precision", "use_peft"), [("fp32", False), ("fp32", True), ("bf16", True)])
def test_a_bf16_export_keeps_finer_updates(tmp_path, precision, use_peft):
    base = save(stored_in_bf16(), tmp_path / "base")
    make_trainer(tmp_path / "run", model=base, precision=precision, use_peft=use_peft, **SLOW).train()
    export(tmp_path / "run", tmp_path / "exact")
    exact = opened(tmp_path / "exact")
    assert share_kept(exact.bfloat16(), exact) < 0.3
    for source in ("run", "exact"):
        export(tmp_path / source, folder := tmp_path / f"{source}-bf16", "bfloat16")
        assert opened(folder).dtype == torch.bfloat16 and all_of_it(opened(folder), exact)
        assert not ModelSource(folder).is_finer_than_bf16


@pytest.fixture
def fp32_run(tmp_path):
    make_trainer(tmp_path / "run", model=save(stored_in_bf16(), tmp_path / "base"), save_steps=1, **SLOW).train()
    return tmp_path / "run"


def test_every_use_in_bf16_keeps_what_an_fp32_run_learned(fp32_run):
    final, in_bf16 = str(fp32_run / "final"), partial(make_session, precision="bf16")
    taught = make_trainer(fp32_run.parent / "taught", precision="bf16", teacher_model=final).session
    adapted = in_bf16(model=final, use_peft=True).networks.policy.model
    uses = [
        weights_of(RolloutGenerator(final, precision="bf16").model),
        weights_of(taught.networks.teacher),
        weights_of(in_bf16(model=final).networks.policy),
        weights_of(make_session(model=final, model_init_kwargs={"dtype": "bfloat16"}).networks.policy),
        torch.cat([weight.flatten() for weight in adapted.parameters() if not weight.requires_grad]),
    ]
    assert all_of_it(uses[0], opened(final))
    assert all(torch.equal(each.float(), uses[0].float()) for each in uses)
    assert torch.equal(weights_of(RolloutGenerator(final, precision="fp32").model), opened(final))


def test_so_does_the_eval_command(fp32_run, monkeypatch):
    prompts, reward, loaded, load = fp32_run / "prompts.txt", fp32_run / "reward.py", [], ModelSource.load
    prompts.write_text("a b\n")
    reward.write_text("def size(texts):\n    return list(map(len, texts))\n")
    monkeypatch.setattr(ModelSource, "load", lambda *given: loaded.append(load(*given)) or loaded[-1])
    options = f"--eval_dataset {prompts} --reward_funcs {reward}:size --precision bf16 --max_completion_length 2"
    main(["eval", "--model", str(fp32_run / "final"), *options.split()])
    (weights,) = map(weights_of, loaded)
    assert weights.dtype == torch.bfloat16 and all_of_it(weights, opened(fp32_run / "final"))


def test_in_slices_too(fp32_run, one_sharded_rank):
    session = make_session(model=str(fp32_run / "final"), precision="bf16")
    with session.whole_model() as model:
        assert all_of_it(weights_of(model).bfloat16(), opened(fp32_run / "final"))


def test_an_fp32_run_goes_on_in_bf16_with_what_it_learned(fp32_run):
    exact = opened(fp32_run / "final")
    trainer = make_trainer(fp32_run, model=str(fp32_run.parent / "base"), precision="bf16", **SLOW)
    trainer.train(resume_from_checkpoint=True)
    assert all_of_it(weights_of(trainer.session.networks.policy), exact)


@pytest.mark.parametrize("use_peft", [False, True])
def test_a_run_from_finer_weights_resumes_in_another_precision_and_exports(fp32_run, use_peft):
    second = fp32_run.parent / "second"
    trainer = partial(make_trainer, second, model=str(fp32_run / "final"), use_peft=use_peft, save_steps=1)
    trainer(precision="bf16").train()
    export(second, fp32_run.parent / "first-export")
    trainer(precision="fp32", max_steps=2).train(resume_from_checkpoint=True)
    assert export(second, fp32_run.parent / "second-export").step == 2
