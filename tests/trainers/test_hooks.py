import itertools
import random
import re
from pathlib import Path

import numpy as np
import pytest
import torch

from llmrl import RunError, Target, UsageError
from llmrl.cli import main
from tests.own_grpo import HOOKS, clipped, clipped_by_sequence, standardised
from tests.tiny import (
    ROWS,
    flat_gradient,
    flat_weights,
    low_ids,
    make_session,
    make_trainer,
    read_log,
    relative_error,
    spied_run,
)

# A second epoch at this rate leaves the trust region.
TWO_EPOCHS = {"num_iterations": 2, "max_grad_norm": 0.0}


def ties(texts):
    return [1.0] * len(texts)


def one_tied_group(completion_ids):
    return [0.0] * 4 + low_ids(completion_ids)[4:]


def one_lone_score(completion_ids):
    return [None] * 3 + low_ids(completion_ids)[3:]


def likelihood(logprobs):
    return -logprobs


def gradient_gap(folder, built_in, own, kind="grpo", **shared):
    (_, expected), (_, actual) = (
        spied_run(folder / name, kind, **TWO_EPOCHS | shared | options)
        for name, options in (("a", built_in), ("b", own))
    )
    assert len(actual.gradients) == len(expected.gradients) == 2
    return max(map(relative_error, actual.gradients, expected.gradients))


@pytest.mark.parametrize(
    ("budget", "shared"),
    [
        (1, {}),
        (30, {"beta": 0.2, "entropy_coef": 0.01, "normalizer": "sequences"}),
        (None, {"rewards": one_lone_score}),
        (40, {"rewards": one_tied_group}),
    ],
)
def test_grpo_through_the_hooks_has_the_built_in_gradient(tmp_path, budget, shared):
    assert gradient_gap(tmp_path, {}, HOOKS | {"max_tokens_per_batch": budget}, **shared) < 1e-4
    (built_in,), (own,) = read_log(tmp_path / "a"), read_log(tmp_path / "b")
    assert built_in["clip_ratio/region_mean"] > 0
    # This mean is over the tokens that were computed, so the same groups were skipped.
    assert own["approx_kl"] == pytest.approx(built_in["approx_kl"], rel=1e-3)


def test_a_loss_sees_whole_episodes(tmp_path):
    own = {"loss_func": clipped_by_sequence, "max_tokens_per_batch": 1}
    assert gradient_gap(tmp_path, {"importance_sampling_level": "sequence"}, own) < 1e-4


def test_ppo_takes_both_hooks(tmp_path):
    def monte_carlo(token_rewards, values):
        return [rewards.flip(0).cumsum(0).flip(0) - own for rewards, own in zip(token_rewards, values)]

    own = {"advantage_func": monte_carlo, "loss_func": clipped}
    assert gradient_gap(tmp_path, {"lam": 1.0}, own, "ppo", beta=0.1) < 1e-4


def test_a_loss_may_bring_its_own_kl_and_entropy(tmp_path):
    def regularised(logprobs, old_logprobs, advantages, reference_logprobs, entropies, log_metric):
        log_metric("twos", 2)
        gap = reference_logprobs - logprobs
        kl = (logprobs - old_logprobs).exp() * (gap.expm1() - gap)
        return clipped(logprobs, old_logprobs, advantages) + 0.3 * kl - 0.05 * entropies

    assert gradient_gap(tmp_path, {"beta": 0.3, "entropy_coef": 0.05}, {"loss_func": regularised}) < 1e-4
    assert read_log(tmp_path / "b")[0]["twos"] == 2


def test_tied_groups_train_under_a_loss_that_needs_no_advantage(tmp_path, capsys):
    def far_from_the_start(logprobs, old_logprobs, advantages):
        return clipped(logprobs, old_logprobs, advantages) + ((logprobs - old_logprobs).abs() - 1).relu()

    _, spy = spied_run(tmp_path / "a", rewards=ties, loss_func=likelihood, max_steps=3)
    assert len(spy.gradients) == 3 and "has tied" not in "".join(capsys.readouterr())
    # Its gradient is 0 at a ratio of 1, but not everywhere.
    assert len(spied_run(tmp_path / "b", rewards=ties, loss_func=far_from_the_start)[1].gradients) == 1
    _, spy = spied_run(tmp_path / "c", rewards=ties, max_steps=3, **HOOKS)
    assert not spy.gradients and "has tied" in "".join(capsys.readouterr())


def test_an_advantage_func_gets_columns_and_may_answer_in_any_form(tmp_path):
    def by_level(episodes, level, prompt, rewards):
        assert prompt.startswith("Say") and len(rewards) == 4
        level.append(0)
        counts = [episode.num_actions for episode in episodes]
        return [len(level), np.float32(3), torch.arange(counts[2]), [5.0] * counts[3]]

    rows = [ROWS[0] | {"level": [7]}]
    _, spy = spied_run(tmp_path, rows=rows, advantage_func=by_level)
    for first, second, third, fourth in itertools.batched(spy.targets[0], 4):
        assert [{*each.advantages.tolist()} for each in (first, second, fourth)] == [{2}, {3}, {5}]
        assert third.advantages.tolist() == [*range(third.episode.num_actions)]


def test_a_random_advantage_func_repeats_after_a_resume(tmp_path):
    options = {"advantage_func": lambda episodes: [random.random() for _ in episodes], "num_generations": 1}
    unbroken, _ = spied_run(tmp_path / "a", max_steps=2, **options)
    spied_run(tmp_path / "b", save_steps=1, **options)
    resumed = make_trainer(tmp_path / "b", max_steps=2, **options)
    resumed.train(True)
    assert torch.equal(flat_weights(resumed), flat_weights(unbroken))


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"loss_func": lambda logprob: 0}, "needs 'logprob'. Did you mean logprobs?"),
        ({"loss_func": "sapo"}, "not of the form file.py:name"),
        ({"advantage_func": 3}, "advantage_func must be a function"),
        ({"advantage_func": lambda level: 0}, "no column 'level'"),
        ({"advantage_func": lambda values: 0}, "only PPO's critic"),
        ({"epsilon": 0.1, "scale_rewards": "none", **HOOKS}, "loss_func replaces it.\n- scale_rewards does nothing"),
        ({"num_generations": 1}, "at least 2"),
    ],
)
def test_mistakes_are_refused_before_training(tmp_path, options, words):
    with pytest.raises(UsageError, match=re.escape(words)):
        make_trainer(tmp_path, **options)


def failing_in_step_2(folder, role, fault, good_calls):
    calls = itertools.count()

    def mine(rewards=None, logprobs=None, old_logprobs=None, advantages=None):
        result = standardised(rewards) if logprobs is None else clipped(logprobs, old_logprobs, advantages)
        return fault(result) if trainer.state.global_step and next(calls) >= good_calls else result

    trainer = make_trainer(folder, max_steps=3, save_steps=100, **TWO_EPOCHS, **{role: mine})
    return trainer


@pytest.mark.parametrize(
    ("role", "fault", "words"),
    [
        ("advantage_func", lambda result: result[:2], "for each of 4 episodes"),
        ("advantage_func", lambda result: result[:, None].expand(4, 99), "has shape [99]"),
        ("advantage_func", lambda result: result * torch.nan, "is not finite"),
        ("advantage_func", lambda result: 1 / 0, "failed on row"),
        ("loss_func", lambda terms: terms.mean(), "returned the shape []"),
        ("loss_func", lambda terms: terms * torch.nan, "term that is NaN"),
        ("loss_func", lambda terms: (terms - terms).sqrt(), "gradient that is NaN"),
        ("loss_func", lambda terms: terms.detach(), "no gradient"),
        ("loss_func", lambda terms: terms.detach().requires_grad_(), "no gradient"),
    ],
)
def test_a_faulty_hook_is_named_and_the_last_step_is_saved(tmp_path, role, fault, words):
    with pytest.raises(RunError, match=f"The {role} mine.*{re.escape(words)}"):
        failing_in_step_2(tmp_path, role, fault, 0).train()
    assert [path.name for path in tmp_path.glob("checkpoint-*")] == ["checkpoint-1"]


def test_a_failure_between_updates_ends_the_step_and_a_repair_resumes(tmp_path):
    trainer = failing_in_step_2(tmp_path, "loss_func", lambda terms: terms * torch.nan, 1)
    with pytest.raises(RunError, match="Step 2 ended there, with 1 of its updates"):
        trainer.train()
    repaired = make_trainer(tmp_path, max_steps=3, save_steps=100, loss_func=clipped, **TWO_EPOCHS)
    repaired.train(True)
    assert [step["updates"] for step in read_log(tmp_path)] == [2, 1, 2]
    for changed in ({"loss_func": likelihood}, {}):
        with pytest.raises(UsageError, match="loss_func is not the same"):
            make_trainer(tmp_path, max_steps=4, **TWO_EPOCHS, **changed).train(True)


def test_a_sessions_failed_loss_leaves_the_gradients_as_they_were():
    session, calls = make_session(max_tokens_per_batch=1), itertools.count()
    targets = [Target(session.episode(row["prompt"], "yes"), 0) for row in ROWS]
    session.forward_backward(targets, loss_func=likelihood)
    expected = flat_gradient(session.model.parameters())
    with pytest.raises(RunError, match="loss_func <lambda> must return a tensor"):
        session.forward_backward(targets, loss_func=lambda logprobs: None if next(calls) else logprobs)
    assert relative_error(flat_gradient(session.model.parameters()), expected) < 1e-6
    with pytest.raises(UsageError, match="needs a reference"):
        session.forward_backward(targets, loss_func=lambda logprobs, reference_logprobs: logprobs)


def test_hooks_come_from_yaml_and_the_run_can_be_repeated(tmp_path, monkeypatch, model_folder):
    monkeypatch.chdir(tmp_path)
    Path("rows.txt").write_text("One\nTwo\n")
    Path("run.yaml").write_text(
        f"model: {model_folder}\ntrain_dataset: rows.txt\nreward_funcs: tests.tiny:low_ids\neval_size: 1\n"
        "advantage_func: tests.own_grpo:standardised\nloss_func: tests.trainers.test_hooks:likelihood\n"
        "max_steps: 1\nmax_completion_length: 4\nprompts_per_step: 1\noutput_dir: run\n"
    )
    assert main(["check", "--config", "run.yaml"]) == main(["grpo", "--config", "run.yaml"]) == 0
    assert main(["grpo", "--config", "run/config.yaml", "--output_dir", "again"]) == main(["eval", "run"]) == 0
    assert read_log("again")[0]["loss"] == read_log("run")[0]["loss"] > 1
