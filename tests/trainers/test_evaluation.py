from itertools import combinations
from statistics import fmean

import pytest
import torch
from safetensors.torch import load_file
from scipy import stats
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from transformers import EarlyStoppingCallback, TrainerCallback

from llmrl.distributed.ranks import Ranks
from llmrl.evaluation.results import Evaluation
from llmrl.evaluation.statistics import change_interval, mean_interval, pass_at_k
from llmrl.runs.files import read_manifest
from llmrl.types import Episode, Group, Score, Task
from tests.tiny import HELD_OUT, ROWS, low_ids, make_trainer, read_log, spied_run


@pytest.mark.parametrize("correct", [0, 2, 6])
@pytest.mark.parametrize("k", [1, 3, 6])
def test_pass_at_k_is_the_mean_over_all_subsets(correct, k):
    subsets = combinations([True] * correct + [False] * (6 - correct), k)
    assert pass_at_k(6, correct, k) == pytest.approx(fmean(map(any, subsets)))


def test_intervals():
    z_squared = 1.959963985**2
    assert mean_interval([0] * 20)[1:] == pytest.approx((0, z_squared / (20 + z_squared)), abs=1e-9)
    values = [0.1, 0.5, 0.2, 0.9]
    assert mean_interval(values)[1:] == pytest.approx(tuple(stats.ttest_1samp(values, 0).confidence_interval()))


def test_equal_values_claim_no_certainty():
    assert mean_interval([0.5, 0.5]) == (0.5, None, None)
    assert change_interval([(0.1, 0.3), (0.5, 0.7)]) == (pytest.approx(0.2), None, None)
    mean, low, high = change_interval([(0, 1), (0, 1)])
    assert low < 0 and mean == high == 1


@pytest.mark.parametrize(("gains", "losses"), [(0.02, 0), (0.1, 0.05), (0.3, 0.3), (0.75, 0.01), (0.97, 0)])
def test_the_interval_of_a_change_in_right_answers_holds_the_truth(gains, losses):
    """Over every outcome of 20 prompts."""
    outcomes = [(up, down, 20 - up - down) for up in range(21) for down in range(21 - up)]
    chances, held = stats.multinomial.pmf(outcomes, 20, [gains, losses, 1 - gains - losses]), 0
    for (up, down, same), chance in zip(outcomes, chances):
        mean, low, high = change_interval([(0, 1)] * up + [(1, 0)] * down + [(0, 0)] * same)
        assert low <= mean <= high
        held += chance * (low <= gains - losses <= high)
    assert held > 0.93


def test_outcomes_are_counted_apart_and_changes_are_paired():
    def group(reward, finish="stop", **extras):
        episode = Episode((1,), (2,), (0,), (0.0,), [], finish)
        return Group(Task(1, "p", "p", (1,)), (episode,), (Score(reward, {"verifier": reward}, extras),))

    groups = [group(1.0), group(0.0), group(0.0, "length", unparsed=True), group(0.0, unparsed=True), group(None)]
    metrics = Evaluation(groups, {}, 1.0).metrics(baseline=[0, 0, 1, -1, 1])
    assert [metrics[f"eval_{name}"] for name in ("correct", "wrong", "truncated", "unparsed", "unscored")] == [0.2] * 5
    assert metrics["eval_reward"] == metrics["eval_pass@1"] == metrics["eval_reward_change"] == 0.25
    paired = stats.ttest_rel([1, 0, 0, 0], [0, 0, 1, -1]).confidence_interval()
    assert (metrics["eval_reward_change_low"], metrics["eval_reward_change_high"]) == pytest.approx(tuple(paired))


def test_what_rewards_log_is_a_mean_over_prompts_however_they_are_batched(tmp_path, monkeypatch):
    def reward(prompts, log_metric):
        for prompt in prompts:
            log_metric("is_last", prompt == HELD_OUT[-1]["prompt"])
        return [0.0] * len(prompts)

    monkeypatch.setattr("llmrl.evaluation.results._PROMPTS_AT_ONCE", 5)
    assert make_trainer(tmp_path, rewards=reward).evaluate(HELD_OUT)["eval_is_last"] == pytest.approx(1 / 6)


def test_before_and_after_with_settings_of_their_own(tmp_path):
    options = {"eval_temperature": 0.8, "eval_top_k": 5, "num_generations_eval": 4, "eval_max_completion_length": 2}
    trainer = make_trainer(tmp_path, eval_dataset=HELD_OUT, max_steps=2, learning_rate=1e-2, **options)
    before = trainer.evaluate()
    trainer.train()
    after = trainer.evaluate()
    logged = read_log(tmp_path, "evaluations")
    assert [(len(each.pop("samples")), each.pop("held_out")) for each in logged] == [(3, [])] * 2
    assert logged == [{"step": 0, **before}, {"step": 2, **after}]
    assert after["eval_reward_change"] == pytest.approx(after["eval_reward"] - before["eval_reward"]) != 0
    assert after["eval_completions/mean_length"] <= 2 and after["eval_pass@4"] >= after["eval_pass@1"]
    assert not any(name.startswith("eval") for step in read_log(tmp_path) for name in step)


def test_the_best_model_is_kept(tmp_path):
    def best_at_step_2(completion_ids, trainer_state):
        return [reward + 9 * (trainer_state.global_step == 2) for reward in low_ids(completion_ids)]

    options = {"eval_steps": 1, "keep_best": True, "save_steps": 2, "max_steps": 3}
    spied_run(tmp_path, rewards=best_at_step_2, eval_dataset=HELD_OUT, **options)
    best, second, last = (
        load_file(tmp_path / name / "model.safetensors")["lm_head.weight"] for name in ("best", "checkpoint-2", "final")
    )
    assert torch.equal(best, second) and not torch.equal(best, last)


@pytest.mark.parametrize(("keep_best", "best_step"), [(True, 2), (False, 3)])
def test_a_finished_run_that_goes_on_has_its_best_model(tmp_path, keep_best, best_step):
    def best_at_step_2(completion_ids, trainer_state):
        return [reward + 10 * [0, 0, 2, 1][trainer_state.global_step] for reward in low_ids(completion_ids)]

    options = {"rewards": best_at_step_2, "eval_dataset": HELD_OUT[:2], "save_steps": 2}
    make_trainer(tmp_path, max_steps=2, keep_best=keep_best, **options).train()
    make_trainer(tmp_path, max_steps=3, keep_best=True, **options).train(True)
    assert [each["step"] for each in read_log(tmp_path, "evaluations")] == [0, 2, 3]
    assert read_manifest(tmp_path / "best")["step"] == best_step


def test_callbacks_see_every_hook_and_can_steer(tmp_path):
    events = []

    class Steer(TrainerCallback):
        def __getattribute__(self, event):
            def hook(args, state, control, **kwargs):
                events.append(f"{event.removeprefix('on_')} {state.global_step}")
                if event == "on_log":
                    control.should_save = control.should_training_stop = kwargs["logs"]["step"] == 1

            return hook if event.startswith("on_") else super().__getattribute__(event)

    spied_run(tmp_path, callbacks=[Steer()], max_steps=5, eval_dataset=HELD_OUT[:1])
    expected = (
        "init_end 0, train_begin 0, evaluate 0, epoch_begin 0, step_begin 0, pre_optimizer_step 0, optimizer_step 0, "
        "step_end 1, log 1, evaluate 1, save 1, epoch_end 1, train_end 1"
    )
    assert ", ".join(events) == expected


def test_tensorboard_gets_the_metrics(tmp_path):
    spied_run(tmp_path, max_steps=2, report_to="tensorboard")
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("reward")
    assert [event.step for event in events] == [1, 2]
    assert [event.value for event in events] == pytest.approx([step["reward"] for step in read_log(tmp_path)])


def test_early_stopping(tmp_path):
    def peaks_at_step_2(texts, trainer_state):
        return [-abs(trainer_state.global_step - 2)] * len(texts)

    options = {"callbacks": [EarlyStoppingCallback(2)], "eval_steps": 1, "eval_size": 2, "max_steps": 9}
    trainer, _ = spied_run(tmp_path, rewards=peaks_at_step_2, **options)
    assert trainer.state.global_step == 4
    assert trainer.evaluate(ROWS)["eval_prompts"] == len(ROWS)


def test_callbacks_see_the_schedule_the_epochs_and_a_direct_evaluation(tmp_path, caplog):
    seen = {"rates": [], "epochs": [], "evaluations": []}

    class Watch(TrainerCallback):
        def on_step_end(self, args, state, control, lr_scheduler, **_):
            seen["rates"].append((lr_scheduler.last_epoch, lr_scheduler.get_last_lr()[0]))

        def on_epoch_end(self, args, state, control, **_):
            seen["epochs"].append(state.global_step)

        def on_evaluate(self, args, state, control, metrics, **_):
            seen["evaluations"].append(metrics)

        def on_prediction_step(self, *_, **__):
            raise AssertionError

    options = {"max_steps": 4, "lr_scheduler_type": "linear", "num_iterations": 2, "learning_rate": 4e-3}
    trainer, _ = spied_run(tmp_path, callbacks=[Watch], **options)
    assert seen["rates"] == [(step, pytest.approx(1e-3 * (4 - step))) for step in (1, 2, 3, 4)]
    assert seen["epochs"] == [3, 4]
    assert [trainer.evaluate(HELD_OUT)] == seen["evaluations"]
    assert "Watch.on_prediction_step is not supported" in caplog.text


@pytest.mark.parametrize(("rank", "local_rank"), [(8, 0), (9, 1)])
def test_each_node_has_its_local_process_zero(tmp_path, monkeypatch, rank, local_rank):
    monkeypatch.setattr(Ranks, "join", lambda: Ranks(rank, 1, torch.device("cpu"), False))
    monkeypatch.setenv("LOCAL_RANK", str(local_rank))
    state = make_trainer(tmp_path).state
    assert (state.is_world_process_zero, state.is_local_process_zero) == (False, local_rank == 0)
