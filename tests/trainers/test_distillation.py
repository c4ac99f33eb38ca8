import itertools
import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from llmrl import UsageError
from llmrl.cli import main
from llmrl.references import resolve
from llmrl.trainers.check import preflight
from llmrl.types import Group, Score
from tests.tiny import (
    EOS,
    HELD_OUT,
    flat_gradient,
    make_episode,
    make_model,
    make_tokenizer,
    make_trainer,
    own_logprobs,
    read_log,
    relative_error,
    save,
    spied_run,
    weights_of,
)


def ties(texts):
    return [1.0] * len(texts)


def test_the_expected_gradient_is_that_of_the_reverse_kl_at_each_state(tmp_path):
    tokens, prompt, temperature = 6, (2, 4, 3), 0.8
    student, teacher = (make_model(seed=seed, vocab_size=tokens, stop_ids=[EOS]) for seed in (0, 1))

    def distribution(model, *reply):
        return (model(torch.tensor([prompt + reply])).logits[0, -1] / temperature).log_softmax(-1)

    def reverse_kl(*reply):
        own = distribution(student, *reply)
        return (own.exp() * (own - distribution(teacher, *reply).detach())).sum()

    visits, going_on = distribution(student).exp().detach(), [token for token in range(tokens) if token != EOS]
    divergence = reverse_kl() + sum(visits[token] * reverse_kl(token) for token in going_on)
    divergence.backward()
    expected = flat_gradient(student.parameters())

    summed = {"normalizer": "constant", "normalizer_length": 1}
    trainer = make_trainer(tmp_path, model=student, rewards=None, teacher_model=teacher, **summed)
    session, actual, logged = trainer.session, 0, 0
    for reply in [(EOS,), *itertools.product(going_on, range(tokens))]:
        episode = replace(make_episode(prompt, reply), logprobs=(), temperature=temperature)
        group = Group(None, (episode,), (Score(None, {}, {}),))
        targets, _ = session.algorithm.targets([group], 0.0, session.measure, session.ranks)
        session.zero_grad()
        metrics = session.forward_backward(targets)
        chance = float(own_logprobs(student, episode, temperature).detach().sum().exp())
        actual += chance * flat_gradient(student.parameters())
        logged += chance * metrics["teacher_kl"] * len(reply)
    assert relative_error(actual, expected) < 1e-4
    assert logged == pytest.approx(divergence.item(), rel=1e-4)


def test_the_teachers_term_adds_to_the_rewards_and_trains_tied_groups(tmp_path):
    # Of another size, and on the plain path.
    teacher = make_model("bloom", seed=1, hidden_size=16)
    before = weights_of(teacher)
    runs = {
        "rewards": {},
        "teacher": {"rewards": None, "teacher_model": teacher},
        "both": {"teacher_model": teacher, "teacher_coef": 0.25},
        "tied": {"rewards": ties, "teacher_model": teacher},
    }
    found = {name: spied_run(tmp_path / name, max_grad_norm=0.0, **own)[1].gradients[0] for name, own in runs.items()}
    assert relative_error(found["both"], found["rewards"] + 0.25 * found["teacher"]) < 1e-5
    assert torch.equal(found["tied"], found["teacher"])
    assert torch.equal(weights_of(teacher), before)
    assert all(weight.requires_grad and weight.grad is None for weight in teacher.parameters())


@pytest.mark.parametrize(("kind", "options"), [("grpo", {"num_generations": 1, "prompts_per_step": 8}), ("ppo", {})])
def test_a_run_without_rewards_goes_on_and_warns_of_nothing(tmp_path, capsys, kind, options):
    # Five steps with no score would stop a run that has rewards.
    settings = {"max_steps": 6, "eval_dataset": HELD_OUT, "max_completion_length": 2}
    spied_run(tmp_path, kind, rewards=None, teacher_model=make_model(seed=1), **settings, **options)
    assert [step["updates"] for step in read_log(tmp_path) if "reward" not in step] == [1] * 6
    assert all(each["eval_teacher_kl"] > 0.5 for each in read_log(tmp_path, "evaluations"))
    said = "".join(capsys.readouterr())
    assert "teacher KL" in said and "Warning" not in said


@pytest.mark.parametrize(("seed", "rewards", "fails"), [(1, None, False), (1, ties, False), (0, None, True)])
def test_check_asks_whether_the_teacher_differs(tmp_path, seed, rewards, fails):
    findings = list(preflight(make_trainer(tmp_path, rewards=rewards, teacher_model=make_model(seed=seed))))
    assert any("KL to the teacher" in finding.text for finding in findings)
    assert any(finding.level == "FAIL" for finding in findings) == fails


def test_unfit_teachers_and_options_are_refused(tmp_path):
    renamed, policy = make_tokenizer(), make_model()
    renamed.add_tokens(["new"])
    foreign = save(make_model(), tmp_path / "foreign")
    alone = {"teacher_model": foreign, "rewards": None, "num_generations": 1}
    for options, words in [
        ({"teacher_model": foreign, "tokenizer": renamed}, "has another vocabulary"),
        ({"teacher_model": make_model(vocab_size=300)}, "another vocabulary: it scores 300"),
        ({"teacher_model": policy, "model": policy}, "would move with it"),
        ({"teacher_model": make_model(max_position_embeddings=14)}, "context"),
        ({"teacher_model": foreign, "preset": "dapo"}, "pass over tied groups"),
        ({"teacher_model": foreign, "rewards": None, "keep_best": True}, "keep_best goes by"),
        (alone | {"overlong_buffer": 0.5}, "at least 2"),
        (alone | {"beta": 0.1, "kl_in": "reward"}, "at least 2"),
        ({"teacher_coef": 2.0}, "teacher_coef needs teacher_model"),
    ]:
        with pytest.raises(UsageError, match=words):
            make_trainer(tmp_path / "run", **options)


def test_from_the_command_line(tmp_path, monkeypatch, model_folder, capsys):
    monkeypatch.chdir(tmp_path)
    Path("rows.txt").write_text("One\nTwo\n")
    teacher, other = (save(make_model(seed=seed), tmp_path / f"teacher-{seed}") for seed in (1, 2))
    flags = ["--model", model_folder, "--train_dataset", "rows.txt", "--max_completion_length", "4", "--eval_size", "1"]
    assert main(["grpo", *flags, "--teacher_model", teacher, "--output_dir", "run", "--max_steps", "1"]) == 0
    again = ["grpo", "--config", "run/config.yaml", "--resume_from_checkpoint", "--max_steps", "2"]
    assert main([*again, "--teacher_model", other]) == 2
    assert "teacher_model is not the same" in capsys.readouterr().err
    assert main(again) == main(["eval", "run", "--baseline", model_folder]) == 0
    divergence = json.loads(Path("run/eval-1.json").read_text())["eval_teacher_kl"]
    assert divergence == pytest.approx(read_log("run", "evaluations")[-1]["eval_teacher_kl"], rel=1e-3)
    shutil.rmtree(teacher)
    assert main(["eval", "run", "--reward_funcs", "length_reward"]) == 0
    assert len(read_log("run")) == 2


def test_the_warm_start_recipe_hands_its_model_to_grpo(tmp_path, model_folder):
    recipe = resolve("recipes/sft_then_grpo.py:main")
    recipe(model_folder, tmp_path, examples=8, held_out=2, max_steps=1, prompts_per_step=1)
    assert f"model: {tmp_path / 'sft'}\n" in (tmp_path / "grpo/config.yaml").read_text()
    assert (tmp_path / "sft/model.safetensors").read_bytes() != Path(model_folder, "model.safetensors").read_bytes()
