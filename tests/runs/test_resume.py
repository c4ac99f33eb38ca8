import json
import os
import random
import shutil
import signal
from pathlib import Path

import pytest
import torch
from peft import LoraConfig
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, TrainerCallback

from llmrl import RunError, UsageError
from llmrl.reporting.trackers import Trackers
from llmrl.runs import parts
from llmrl.runs.export import export
from llmrl.runs.state import FORMAT_VERSION
from tests.tiny import (
    HELD_OUT,
    ROWS,
    Spy,
    flat_weights,
    low_ids,
    make_model,
    make_tokenizer,
    make_trainer,
    read_log,
    relative_error,
    spied_run,
)

FIXTURE = Path(__file__).parents[1] / "fixtures/format-1"
# Three steps an epoch, and every kind of state that a run has.
RUN = {
    "max_steps": 7,
    "save_steps": 100,
    "beta": 0.1,
    "adaptive_kl_target": 0.01,
    "num_minibatches": 2,
    "lr_scheduler_type": "cosine",
    "eval_dataset": HELD_OUT[:2],
    "eval_steps": 2,
}


def noisy(completion_ids):
    return [reward + random.random() + torch.rand(()) for reward in low_ids(completion_ids)]


class StopAt(TrainerCallback):
    def __init__(self, step):
        self.step = step

    def on_step_end(self, args, state, control, **kwargs):
        control.should_training_stop = state.global_step == self.step


@pytest.fixture
def on_hangup():
    """Sets what SIGHUP does, which is otherwise up to whatever started the tests."""
    before = signal.getsignal(signal.SIGHUP)
    yield lambda action: signal.signal(signal.SIGHUP, action)
    signal.signal(signal.SIGHUP, before)


def without_times(folder):
    return [{name: value for name, value in step.items() if "time" not in name} for step in read_log(folder)]


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("grpo", {}),
        ("grpo", {"use_peft": True, "precision": "bf16"}),
        ("grpo", {"family": "qwen3_moe", "rows": lambda: (yield from ROWS)}),
        ("ppo", {"family": "gpt2", "precision": "bf16"}),
        ("ppo", {"critic": "separate", "use_peft": True}),
        ("ppo", {"critic": "separate", "critic_warmup_steps": 4, "precision": "bf16"}),
    ],
)
@pytest.mark.filterwarnings("ignore:Could not find a config file")
def test_resumed_equals_unbroken_bit_for_bit(tmp_path, kind, options):
    settings = RUN | options | {"rewards": noisy}
    family = settings.pop("family", "llama")
    unbroken, spy = spied_run(tmp_path / "unbroken", kind, model=make_model(family), **settings)
    completions = []
    for stop in (3, 4, 7):
        trainer = make_trainer(
            tmp_path / "resumed", kind, model=make_model(family), callbacks=[StopAt(stop)], **settings
        )
        part = Spy(trainer)
        trainer.train(resume_from_checkpoint=True)
        completions += part.completions
    assert completions == spy.completions
    assert torch.equal(flat_weights(trainer), flat_weights(unbroken))
    assert without_times(tmp_path / "resumed") == without_times(tmp_path / "unbroken")
    assert read_log(tmp_path / "resumed", "evaluations")[-1] == read_log(tmp_path / "unbroken", "evaluations")[-1]


def test_evaluating_does_not_change_the_run(tmp_path):
    evaluated, _ = spied_run(
        tmp_path / "a", rewards=noisy, max_steps=3, eval_dataset=HELD_OUT, eval_steps=1, eval_temperature=1.0
    )
    alone, _ = spied_run(tmp_path / "b", rewards=noisy, max_steps=3)
    assert torch.equal(flat_weights(evaluated), flat_weights(alone))


@pytest.mark.parametrize(
    ("failure", "error"),
    [
        (lambda: os.kill(os.getpid(), signal.SIGTERM), SystemExit),
        (lambda: os.kill(os.getpid(), signal.SIGHUP), SystemExit),
        (lambda: os.kill(os.getpid(), signal.SIGINT), KeyboardInterrupt),
        (lambda: 1 / 0, RunError),
    ],
)
def test_an_interrupted_step_leaves_a_checkpoint_of_the_one_before(tmp_path, failure, error, on_hangup):
    on_hangup(signal.SIG_DFL)

    def reward(completion_ids, trainer_state):
        if broken and trainer_state.global_step == 2:
            failure()
        return low_ids(completion_ids)

    broken, options = True, {"rewards": reward, "max_steps": 4, "save_steps": 100}
    with pytest.raises(error):
        spied_run(tmp_path / "run", **options)
    assert [path.name for path in (tmp_path / "run").glob("checkpoint-*")] == ["checkpoint-2"]
    broken = False
    resumed = make_trainer(tmp_path / "run", **options)
    resumed.train(resume_from_checkpoint=True)
    assert torch.equal(flat_weights(resumed), flat_weights(spied_run(tmp_path / "unbroken", **options)[0]))


def test_under_nohup_a_hangup_stops_nothing(tmp_path, on_hangup):
    def reward(completion_ids):
        os.kill(os.getpid(), signal.SIGHUP)
        return low_ids(completion_ids)

    on_hangup(signal.SIG_IGN)
    assert make_trainer(tmp_path, rewards=reward, max_steps=2).train().global_step == 2


def test_a_signal_between_minibatches_waits_for_the_step(tmp_path):
    trainer = make_trainer(tmp_path, max_steps=4, save_steps=100, num_minibatches=2)
    trainer.session.optimizer.adamw.register_step_post_hook(lambda *_: os.kill(os.getpid(), signal.SIGTERM))
    with pytest.raises(SystemExit):
        trainer.train()
    assert [step["updates"] for step in read_log(tmp_path)] == [2]
    assert (tmp_path / "checkpoint-1").is_dir()
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


def test_a_signal_that_waited_for_a_save_of_the_best_model_starts_no_rollout(tmp_path, monkeypatch):
    sizes = []

    def reward(completion_ids):
        sizes.append(len(completion_ids))
        return low_ids(completion_ids)

    trainer = make_trainer(tmp_path, rewards=reward, eval_dataset=HELD_OUT[:2], keep_best=True)
    monkeypatch.setattr(trainer.session.store, "replace_model", lambda *_: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(SystemExit):
        trainer.train()
    assert sizes == [2]


def test_a_tracker_that_fails_costs_no_step(tmp_path, monkeypatch):
    monkeypatch.setattr(Trackers, "log", lambda self, metrics, step: 1 / (step - 2))
    with pytest.raises(ZeroDivisionError):
        spied_run(tmp_path, max_steps=3, save_steps=100)
    assert (tmp_path / "checkpoint-2").is_dir() and len(read_log(tmp_path)) == 2


def test_a_full_disk_keeps_the_last_whole_checkpoint(tmp_path, monkeypatch):
    save_file = parts.save_file

    def fill_up(tensors, path, metadata):
        if "checkpoint-4" in str(path):
            raise OSError(28, "No space left on device")
        save_file(tensors, path, metadata)

    options = {"max_steps": 5, "save_steps": 2, "save_total_limit": 1}
    with monkeypatch.context() as patch, pytest.raises(RunError, match="No space"):
        patch.setattr(parts, "save_file", fill_up)
        spied_run(tmp_path, **options)
    assert [path.name for path in tmp_path.glob("*checkpoint*")] == ["checkpoint-2"]
    with (tmp_path / "metrics.jsonl").open("a") as log:
        log.write('{"step": 5, "rew')
    make_trainer(tmp_path, **options).train(resume_from_checkpoint=True)
    assert [step["step"] for step in read_log(tmp_path)] == [1, 2, 3, 4, 5]
    assert [path.name for path in tmp_path.glob("*checkpoint*")] == ["checkpoint-5"]


def test_a_used_folder_is_refused_unless_overwritten(tmp_path):
    spied_run(tmp_path, max_steps=2, save_steps=1)
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(UsageError, match="already holds a run"):
        spied_run(tmp_path)
    with pytest.raises(UsageError, match="goes on past checkpoint-1"):
        make_trainer(tmp_path).train(tmp_path / "checkpoint-1")
    with pytest.raises(UsageError, match="would delete the model"):
        spied_run(tmp_path, model=str(tmp_path / "final"), overwrite_output_dir=True)
    assert len(read_log(tmp_path)) == 2
    spied_run(tmp_path, overwrite_output_dir=True)
    assert len(read_log(tmp_path)) == 1 and (tmp_path / "notes.txt").exists() and not list(tmp_path.glob("checkpoint*"))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"learning_rate": 0.5}, "learning_rate was 0.001 and is now 0.5"),
        ({"rows": ROWS[::-1]}, "train_dataset is not the same"),
        ({"rewards": noisy}, "list of rewards is not the same"),
        ({"model": make_model(seed=9)}, "starting model's trained weights are not the same"),
        ({"kind": "ppo"}, "GRPOConfig"),
        ({"tokenizer": make_tokenizer(template="other")}, "tokenizer is not the same"),
        ({"peft_config": LoraConfig()}, "adapter's config is not the same"),
    ],
)
def test_an_unsound_resume_names_the_difference(tmp_path, change, message):
    spied_run(tmp_path, save_steps=1, beta=0.1)
    with pytest.raises(UsageError, match=message):
        make_trainer(tmp_path, **{"save_steps": 1, "beta": 0.1, "max_steps": 2, **change}).train(True)
    assert len(read_log(tmp_path)) == 1


def test_more_steps_and_other_logging_may_follow(tmp_path):
    spied_run(tmp_path, save_steps=1)
    assert make_trainer(tmp_path, max_steps=3, save_steps=2, max_tokens_per_batch=50).train(True).global_step == 3
    assert [step["step"] for step in read_log(tmp_path)] == [1, 2, 3]


def test_a_checkpoint_is_a_model_and_holds_no_pickle(tmp_path):
    trainer, _ = spied_run(tmp_path, "ppo", save_steps=1, model=make_model("qwen3_moe"))
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path / "checkpoint-1").state_dict()
    assert all(torch.equal(loaded[name], weight) for name, weight in trainer.model.state_dict().items())
    assert {path.suffix for path in (tmp_path / "checkpoint-1").iterdir()} <= {".json", ".safetensors", ".jinja"}


@pytest.mark.parametrize("damage", ["model.safetensors", "optimizer.safetensors", "llmrl_state.json"])
def test_a_damaged_checkpoint_is_refused(tmp_path, damage):
    spied_run(tmp_path, save_steps=1)
    (tmp_path / "checkpoint-1" / damage).unlink()
    with pytest.raises(UsageError, match="not a whole checkpoint"):
        make_trainer(tmp_path, max_steps=2).train(True)


def fixture_trainer(folder, **options):
    settings = {"critic": "separate", "beta": 0.1, "adaptive_kl_target": 1.0, "save_steps": 100}
    return make_trainer(folder, "ppo", model=str(FIXTURE / "start"), **settings | options)


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_every_format_resumes_and_exports(tmp_path, version):
    """Each fixture is `fixture_trainer(max_steps=2)` as that format wrote it, with the next step's weights."""
    stored = FIXTURE.with_name(f"format-{version}")
    shutil.copytree(stored / "run", tmp_path / "run")
    assert export(tmp_path / "run", tmp_path / "exported").step == 2
    with pytest.raises(UsageError, match="train_dataset is not the same"):
        fixture_trainer(tmp_path / "run", max_steps=3, rows=ROWS[1:]).train(True)
    trainer = fixture_trainer(tmp_path / "run", max_steps=3)
    trainer.train(resume_from_checkpoint=True)
    assert relative_error(flat_weights(trainer), load_file(stored / "after_step_3.safetensors")["weights"]) < 1e-4
    assert fixture_trainer(tmp_path / "run", max_steps=4).train(True).global_step == 4


def test_a_later_format_is_refused(tmp_path):
    shutil.copytree(FIXTURE / "run", tmp_path, dirs_exist_ok=True)
    state = tmp_path / "checkpoint-2/llmrl_state.json"
    state.write_text(json.dumps(json.loads(state.read_text()) | {"format_version": FORMAT_VERSION + 1}))
    with pytest.raises(UsageError, match="later release"):
        fixture_trainer(tmp_path).train(True)


def test_a_failure_in_the_update_before_any_optimizer_step_loses_nothing(tmp_path):
    trainer = make_trainer(tmp_path, max_steps=4, save_steps=100)
    trainer.model.lm_head.weight.register_hook(lambda gradient: gradient * (2 / (2 - trainer.state.global_step)))
    with pytest.raises(ZeroDivisionError):
        trainer.train()
    assert (tmp_path / "checkpoint-2").is_dir()


def test_a_failure_after_part_of_a_steps_updates_saves_no_mixture(tmp_path):
    trainer = make_trainer(tmp_path, max_steps=4, save_steps=100, num_minibatches=2)
    trainer.session.optimizer.adamw.register_step_post_hook(lambda *_: 1 / (2 - trainer.state.global_step))
    with pytest.raises(ZeroDivisionError):
        trainer.train()
    assert not list(tmp_path.glob("checkpoint*"))
