"""A run owns its folder, and replaces only what it wrote."""

import errno
import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
import yaml
from transformers import TrainerCallback

from llmrl import RunError, UsageError
from llmrl.cli import main
from llmrl.runs.files import remove, whole_or_nothing
from llmrl.runs.folder import RunFolder
from tests.runs.test_resume import FIXTURE, fixture_trainer
from tests.tiny import HELD_OUT, flat_weights, low_ids, make_model, make_trainer, read_log, save, spied_run

BEST = {"eval_dataset": HELD_OUT[:2], "keep_best": True}


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and path.suffix != ".lock")
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def failing_after(steps):
    def reward(completion_ids, trainer_state):
        # Evaluation scores two replies, and a step eight.
        if trainer_state.global_step >= steps and len(completion_ids) != 2:
            raise ValueError("no")
        return low_ids(completion_ids)

    return reward


def test_an_old_run_goes_only_once_the_new_one_has_a_step(tmp_path):
    spied_run(tmp_path, save_steps=1, **BEST)
    before = contents(tmp_path)
    with pytest.raises(RunError):
        spied_run(tmp_path, rewards=failing_after(0), overwrite_output_dir=True, seed=1, **BEST)
    assert contents(tmp_path) == before
    with pytest.raises(RunError):
        spied_run(tmp_path, rewards=failing_after(1), overwrite_output_dir=True, seed=1, max_steps=2, **BEST)
    assert {path.name for path in tmp_path.glob("[!.]*/")} == {"best"}
    assert yaml.safe_load((tmp_path / "config.yaml").read_text())["seed"] == 1
    assert len(read_log(tmp_path)) == len(read_log(tmp_path, "evaluations")) == 1


def test_resuming_without_a_checkpoint_keeps_what_was_there(tmp_path):
    with pytest.raises(RunError):
        spied_run(tmp_path, rewards=failing_after(2), max_steps=3, eval_steps=1, **BEST)
    before = contents(tmp_path)
    make_trainer(tmp_path, **BEST).train(resume_from_checkpoint=True)
    assert contents(tmp_path / "earlier.1") == before and "best/model.safetensors" in before
    assert len(read_log(tmp_path)) == 1


@pytest.mark.parametrize("copied_from_a_run", [False, True])
def test_the_users_own_config_stays(tmp_path, copied_from_a_run):
    text = "max_steps: 3  # mine\n"
    if copied_from_a_run:
        spied_run(tmp_path / "first")
        text = (tmp_path / "first/config.yaml").read_text().replace("seed: 42", "seed: 7")
    (run := tmp_path / "run").mkdir()
    (run / "config.yaml").write_text(text)
    spied_run(run, save_steps=1)
    make_trainer(run, max_steps=2, save_steps=1).train(True)
    spied_run(run, overwrite_output_dir=True, seed=5)
    assert (run / "config.yaml").read_text() == text
    assert yaml.safe_load((run / "llmrl_config.yaml").read_text())["seed"] == 5
    assert main(["report", str(run)]) == 0


@pytest.mark.parametrize("name", ["checkpoint-500", "final", "best"])
def test_another_tools_models_are_never_replaced(tmp_path, name):
    save(make_model(), tmp_path / name)
    with pytest.raises(UsageError, match=f"{name} that llmrl did not write"):
        spied_run(tmp_path, overwrite_output_dir=True, save_steps=1)
    assert (tmp_path / name / "model.safetensors").exists()


def test_files_that_the_user_adds_to_our_folders_outlive_them(tmp_path):
    options = {"save_steps": 1, "save_total_limit": 1, **BEST}
    spied_run(tmp_path, **options)
    added = [tmp_path / name / "notes/mine.txt" for name in ("final", "best", "checkpoint-1")]
    for path in added:
        path.parent.mkdir()
        path.write_text("mine")
    make_trainer(tmp_path, max_steps=2, **options).train(True)
    assert not (tmp_path / "checkpoint-1/model.safetensors").exists()
    spied_run(tmp_path, overwrite_output_dir=True, **options)
    added[2] = tmp_path / "checkpoint-1-kept/notes/mine.txt"
    assert [path.read_text() for path in added] == ["mine"] * 3


def test_files_that_the_user_added_to_format_1_stay_too(tmp_path):
    shutil.copytree(FIXTURE / "run", tmp_path, dirs_exist_ok=True)
    (tmp_path / "checkpoint-2/NOTES.md").write_text("mine")
    fixture_trainer(tmp_path, max_steps=3, save_total_limit=1).train(True)
    assert contents(tmp_path / "checkpoint-2-kept") == {"NOTES.md": b"mine"}
    assert not (tmp_path / "checkpoint-2").exists()


def test_the_users_models_among_the_checkpoints_neither_block_a_resume_nor_are_pruned(tmp_path):
    trainer, _ = spied_run(tmp_path, max_steps=3, save_steps=3)
    trainer.save_model(tmp_path / "checkpoint-1")
    for name in ("checkpoint-2", "checkpoint-9-merged"):
        save(make_model(), tmp_path / name)
    make_trainer(tmp_path, max_steps=4, save_steps=1, save_total_limit=1).train(True)
    assert {path.parent.name[11:] for path in tmp_path.glob("checkpoint-*/model.*")} == {"1", "2", "4", "9-merged"}


def test_a_branch_keeps_a_best_model_of_its_own(tmp_path):
    def best_at_first(completion_ids, trainer_state):
        return [reward - trainer_state.global_step for reward in low_ids(completion_ids)]

    spied_run(tmp_path / "a", rewards=best_at_first, save_steps=1, **BEST)
    make_trainer(tmp_path / "b", rewards=best_at_first, max_steps=2, **BEST).train(tmp_path / "a/checkpoint-1")
    assert (tmp_path / "b/best/model.safetensors").exists()


def test_a_manifest_cannot_name_files_outside_its_folder(tmp_path):
    trainer = make_trainer(tmp_path / "run")
    (tmp_path / "out").mkdir()
    (tmp_path / "mine.txt").write_text("mine")
    (tmp_path / "out/llmrl_manifest.json").write_text('{"step": 1, "files": {"../mine.txt": ""}}')
    trainer.save_model(tmp_path / "out")
    assert (tmp_path / "mine.txt").exists()


def test_save_model_replaces_only_its_own_files(tmp_path):
    source = save(make_model(), tmp_path / "source")
    other = Path(save(make_model(seed=1), tmp_path / "other"))
    before = contents(tmp_path)
    trainer, _ = spied_run(tmp_path / "run", "ppo", model=source, save_steps=1)
    for path, message in (
        (source, "started from"),
        (other, "did not write"),
        (tmp_path / "run/checkpoint-1", "checkpoint"),
    ):
        with pytest.raises(UsageError, match=message):
            trainer.save_model(path)
    assert before.items() <= contents(tmp_path).items()

    (out := tmp_path / "out").mkdir()
    (out / "README.md").write_text("mine")
    trainer.processing_class.save_pretrained(out)
    trainer.save_model(out)
    make_trainer(tmp_path / "second", model=source, use_peft=True).save_model(out)
    assert {path.name for path in out.glob("*.safetensors")} == {"adapter_model.safetensors"}
    assert (out / "README.md").read_text() == "mine" and not (out / "config.json").exists()
    with pytest.raises(UsageError, match="not this run's"):
        make_trainer(tmp_path / "run").save_model()


@pytest.mark.parametrize("format_1", [False, True])
def test_consent_to_delete_is_never_saved(tmp_path, model_folder, capsys, format_1):
    (tmp_path / "rows.txt").write_text("a\nb\n")
    given = ["--model", model_folder, "--train_dataset", str(tmp_path / "rows.txt"), "--reward_funcs", "length_reward"]
    small = ["--max_steps", "1", "--max_completion_length", "2", "--output_dir", str(tmp_path / "run")]
    assert main(["grpo", *given, *small, "--overwrite_output_dir"]) == 0
    config = tmp_path / "run/config.yaml"
    assert "overwrite_output_dir: false" in config.read_text()
    if format_1:
        config.write_text(config.read_text().replace("overwrite_output_dir: false", "overwrite_output_dir: true"))
    assert main(["grpo", "--config", str(config), "--seed", "1"]) == 2
    assert "already holds a run" in capsys.readouterr().err


def test_a_second_live_run_is_refused(tmp_path):
    class StartsAnother(TrainerCallback):
        def on_step_end(self, *_, **__):
            for resume, overwrite in ((True, False), (None, True)):
                with pytest.raises(UsageError, match="Another run is using"):
                    make_trainer(tmp_path, overwrite_output_dir=overwrite).train(resume)

    spied_run(tmp_path, max_steps=2, save_steps=1, callbacks=[StartsAnother()])
    assert [step["step"] for step in read_log(tmp_path)] == [1, 2]


@pytest.mark.long
def test_a_dead_runs_lock_never_blocks_even_while_its_workers_live(tmp_path):
    script = (
        "import os, signal, sys\nfrom llmrl.runs.folder import RunFolder\n"
        "with RunFolder(sys.argv[1]).locked():\n"
        "    if os.fork():\n        os.kill(os.getpid(), signal.SIGKILL)\n"
        "    print(flush=True), sys.stdin.read(), os._exit(0)"
    )
    with subprocess.Popen(
        [sys.executable, "-c", script, tmp_path], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as run:
        assert run.wait() == -signal.SIGKILL and run.stdout.readline()
        with RunFolder(tmp_path).locked():
            pass


def zero_half(path):
    content = path.read_bytes()
    path.write_bytes(content[: len(content) // 2].ljust(len(content), b"\0"))


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("model.safetensors", zero_half),
        ("optimizer.safetensors", zero_half),
        ("critic.safetensors", lambda path: os.truncate(path, 100)),
        ("llmrl_state.json", lambda path: path.write_text(path.read_text().replace('"cursor": 6', '"cursor": 0'))),
        ("llmrl_state.json", Path.unlink),
        ("llmrl_manifest.json", zero_half),
        ("llmrl_witness.json", zero_half),
        ("config.json", zero_half),
    ],
)
def test_damage_is_named_and_the_previous_checkpoint_serves(tmp_path, capsys, name, damage):
    unbroken, _ = spied_run(tmp_path, "ppo", max_steps=3, save_steps=1)
    damage(tmp_path / "checkpoint-3" / name)
    with pytest.raises(UsageError, match=f"not a whole checkpoint: {name}"):
        make_trainer(tmp_path, "ppo", max_steps=3).train(tmp_path / "checkpoint-3")
    resumed = make_trainer(tmp_path, "ppo", max_steps=3, save_steps=1)
    resumed.train(resume_from_checkpoint=True)
    assert f"checkpoint-3 is damaged: {name}" in capsys.readouterr().out
    assert torch.equal(flat_weights(resumed), flat_weights(unbroken))
    assert [step["step"] for step in read_log(tmp_path)] == [1, 2, 3]
    assert (tmp_path / "damaged-checkpoint-3.1").is_dir()


def test_blank_and_damaged_log_lines_do_not_stop_a_resume(tmp_path, capsys):
    spied_run(tmp_path, max_steps=2, save_steps=1)
    first, second = (tmp_path / "metrics.jsonl").read_bytes().splitlines()
    (tmp_path / "metrics.jsonl").write_bytes(b"\n" + first + b"\r\n\r\n\0\0\xff\n[]\n" + second)
    make_trainer(tmp_path, max_steps=3).train(True)
    assert [step["step"] for step in read_log(tmp_path)] == [1, 2, 3]
    assert "2 damaged lines" in capsys.readouterr().out


def test_a_kill_between_the_two_renames_of_a_swap_loses_no_model(tmp_path):
    spied_run(tmp_path, save_steps=1, **BEST)
    before = contents(tmp_path / "best")
    shutil.move(tmp_path / "best", tmp_path / ".best.old")
    make_trainer(tmp_path, **BEST).train(True)
    assert contents(tmp_path / "best") == before


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_worker_obeys_terminate(tmp_path):
    codes, fork = [], multiprocessing.get_context("fork")

    def spin(started):
        started.set()
        time.sleep(20)

    def reward(completion_ids):
        worker = fork.Process(target=spin, args=(started := fork.Event(),))
        worker.start()
        started.wait()
        worker.terminate()
        worker.join()
        codes.append(worker.exitcode)
        return low_ids(completion_ids)

    spied_run(tmp_path, rewards=reward)
    assert codes == [-signal.SIGTERM]


def test_a_closed_pipe_does_not_end_training(tmp_path, monkeypatch):
    def chatty(completion_ids):
        print("scoring", flush=True)
        return low_ids(completion_ids)

    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w") as pipe:
        monkeypatch.setattr(sys, "stdout", pipe)
        assert make_trainer(tmp_path, rewards=chatty, max_steps=2).train().global_step == 2


def test_a_folder_that_lacks_another_ranks_file_replaces_nothing(tmp_path):
    with whole_or_nothing(tmp_path / "final", 1) as folder:
        (folder / "config.json").write_text("{}")
    with pytest.raises(RunError, match="another rank wrote"), whole_or_nothing(tmp_path / "final", 2, {"part": "sum"}):
        pass
    assert (tmp_path / "final/config.json").exists()


def test_a_folder_that_lingers_as_on_nfs_stops_no_save_and_is_cleared_later(tmp_path, monkeypatch):
    stagings = set()

    def write(name, step):
        with whole_or_nothing(tmp_path / name, step) as folder:
            (folder / "model.safetensors").write_text(str(step))
            stagings.add(folder)

    def unlink_while_open(path, *, dir_fd=None):
        """NFS renames a file that some program still reads."""
        if str(path).endswith(".nfs1"):
            raise OSError(errno.EBUSY, "Device or resource busy")
        os.rename(path, Path(path).with_name(".nfs1"), src_dir_fd=dir_fd, dst_dir_fd=dir_fd)

    with monkeypatch.context() as patch:
        patch.setattr(os, "unlink", unlink_while_open)
        for step, name in enumerate(["best", "best", "best", "checkpoint-1"]):
            write(name, step)
        remove(tmp_path / "checkpoint-1")
        RunFolder(tmp_path).begin(overwrite=False)
    assert len(stagings) == 4 and (tmp_path / "best/model.safetensors").read_text() == "2"
    RunFolder(tmp_path).begin(overwrite=False)
    assert set(contents(tmp_path)) == {"best/model.safetensors", "best/llmrl_manifest.json"}


def test_a_linked_folder_is_replaced_and_its_target_left_alone(tmp_path):
    (tmp_path / "elsewhere").mkdir()
    (tmp_path / "elsewhere/config.json").write_text("{}")
    (tmp_path / "final").symlink_to(tmp_path / "elsewhere")
    with whole_or_nothing(tmp_path / "final", 1):
        pass
    assert set(contents(tmp_path)) == {"elsewhere/config.json", "final/llmrl_manifest.json"}
