"""An accidental change is refused by name. A deliberate one is possible, and recorded."""

import json
import runpy
from functools import partial

import pytest

from llmrl import RewardModel, RunError, UsageError
from llmrl.cli import main
from llmrl.data.schedule import digest
from llmrl.runs.user_code import outline
from tests.tiny import HELD_OUT, ROWS, low_ids, make_classifier, make_model, make_trainer, read_log, save, spied_run


class Above:
    def __init__(self, limit, words=()):
        self._limit, self.words, self.calls = limit, words, 0

    def __call__(self, completion_ids):
        self.calls += 1
        return [sum(token > self._limit for token in ids) for ids in completion_ids]


def above(limit):
    def reward(completion_ids):
        return Above(limit)(completion_ids)

    return reward


def scaled(completion_ids, scale):
    return [scale * reward for reward in low_ids(completion_ids)]


def resume(folder, allow_changes=(), **options):
    trainer = make_trainer(folder, **{"max_steps": 2, "save_steps": 1} | options)
    trainer.train(True, allow_changes=allow_changes)
    return trainer


@pytest.mark.parametrize(
    ("make", "what"),
    [
        (Above, "Above's limit"),
        (lambda value: Above(1, words=["a", value]), "Above's words"),
        (lambda value: Above(value).__call__, "__call__'s limit"),
        (lambda value: {"name": Above, "args": {"limit": value}}, "Above's limit"),
        (above, "reward's limit"),
        (lambda value: partial(scaled, scale=value), "scaled's scale"),
    ],
)
def test_a_rewards_arguments_count_and_its_state_does_not(tmp_path, make, what):
    used = make(100)
    spied_run(tmp_path, rewards=used, save_steps=1)
    with pytest.raises(UsageError, match=f"{what} is not the same.*--allow_changes reward_funcs"):
        resume(tmp_path, rewards=make(101))
    assert resume(tmp_path, rewards=used).state.global_step == 2


def test_a_constructors_type_hint_may_name_what_only_a_type_checker_imports():
    class Scaled:
        def __init__(self, scale: Scale):  # noqa: F821
            self.scale = scale

    assert outline("scaled", Scaled(1), {}) != outline("scaled", Scaled(2), {})


def test_a_cache_that_starts_empty_is_state_and_a_set_has_no_order(tmp_path):
    def remembering(seen, banned):
        def reward(completion_ids):
            seen.append(len(banned))
            return low_ids(completion_ids)

        return reward

    reward = remembering([], frozenset({"a", 1, None}))
    for steps in (1, 2, 3):
        assert resume(tmp_path, rewards=reward, max_steps=steps).state.global_step == steps
    assert digest(frozenset([0, 8, "a"])) == digest(frozenset([8, 0, "a"]))


def test_format_1_knew_verl_rows_without_an_answer_and_rewards_by_their_keys(tmp_path):
    rows = [{**row, "reward_model": {"ground_truth": "1"}} for row in HELD_OUT[:2]]

    def keyed(completion_ids, api_key):
        return low_ids(completion_ids)

    spied_run(tmp_path, rewards=partial(keyed, api_key="old"), eval_dataset=rows, save_steps=1)
    file = tmp_path / "checkpoint-1/llmrl_state.json"
    state = json.loads(file.read_text())
    kept = {what: value for aspects in state["identity"].values() for what, value in list(aspects.items())[:1]}
    del state["run_id"], state["weights"], kept["the list of rewards"]
    kept["eval_dataset"] = digest([(row["prompt"], {"reward_model": row["reward_model"]}) for row in rows])
    kept["reward_funcs"] = digest([("keyed", {"api_key": "old"})])
    file.write_text(json.dumps(state | {"format_version": 1, "identity": kept}))
    file.with_name("llmrl_manifest.json").unlink()
    assert resume(tmp_path, rewards=partial(keyed, api_key="new"), eval_dataset=rows).state.global_step == 2


def test_a_reward_model_is_known_by_its_weights_and_label(tmp_path):
    first, second = (save(make_classifier(seed=n, num_labels=2), tmp_path / f"{n}/judge") for n in (1, 2))
    spied_run(tmp_path / "run", rewards=RewardModel(first, label=0), save_steps=1)
    for reward, what in ((RewardModel(second, label=0), "model"), (RewardModel(first, label=1), "label")):
        with pytest.raises(UsageError, match=f"judge's {what} is not the same"):
            resume(tmp_path / "run", rewards=reward)
    assert resume(tmp_path / "run", rewards={"name": first, "args": {"label": "LABEL_0"}}).state.global_step == 2


def test_the_starting_model_counts_without_a_reference_too(tmp_path):
    trained, _ = spied_run(tmp_path, save_steps=1, learning_rate=1e-2)
    with pytest.raises(UsageError, match="starting model"):
        resume(tmp_path, model=make_model(seed=9), learning_rate=1e-2)
    # The same object, as in a notebook, holds the checkpoint's weights. The original still serves afterwards.
    resume(tmp_path, model=trained.model, learning_rate=1e-2)
    assert resume(tmp_path, max_steps=3, learning_rate=1e-2).state.global_step == 3


def test_a_lower_rate_on_purpose_is_used_and_recorded(tmp_path):
    spied_run(tmp_path, save_steps=1, beta=0.1)
    changed = {"learning_rate": 1e-4, "beta": 0.2}
    with pytest.raises(UsageError, match=r"beta was 0\.1 and is now 0\.2.*--allow_changes learning_rate beta"):
        resume(tmp_path, ["learning_rate"], **changed)
    with pytest.raises(UsageError, match="Did you mean learning_rate"):
        resume(tmp_path, ["lerning_rate"], **changed)
    resume(tmp_path, list(changed), **changed)
    resume(tmp_path, max_steps=3, **changed)
    assert [(step["learning_rate"], step["beta"]) for step in read_log(tmp_path)] == [(1e-3, 0.1), *[(1e-4, 0.2)] * 2]
    assert [event["changes"] for event in read_log(tmp_path, "events")] == [
        ["beta was 0.1 and is now 0.2", "learning_rate was 0.001 and is now 0.0001"],
        [],
    ]


def test_what_decides_the_checkpoints_tensors_can_never_change(tmp_path):
    spied_run(tmp_path, save_steps=1, use_peft=True)
    with pytest.raises(UsageError, match=r"lora_alpha was 32.*start a new run"):
        resume(tmp_path, ["lora_alpha", "peft_config"], use_peft=True, lora_alpha=8)


def test_a_curriculum_goes_on_from_the_command_line(tmp_path, model_folder, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "tasks.py").write_text(
        "def rows():\n    while True:\n        yield {'prompt': 'Level ' + open('level').read()}\n"
    )
    command = ["grpo", "--model", model_folder, "--train_dataset", "tasks.py:rows", "--reward_funcs", "length_reward"]
    command += ["--max_completion_length", "2", "--output_dir", "run", "--resume_from_checkpoint", "--max_steps"]
    monkeypatch.setattr("llmrl.data.schedule.CHECKED_ROWS", 50)
    (tmp_path / "level").write_text("1")
    assert main([*command, "1"]) == 0
    (tmp_path / "level").write_text("2")
    assert main([*command, "2"]) == 2
    assert "--allow_changes train_dataset" in capsys.readouterr().err
    assert main([*command, "2", "--allow_changes", "train_dataset"]) == 0
    assert [group["prompt"] for group in read_log("run", "completions")] == ["Level 1", "Level 2"]
    assert read_log("run", "events")[-1]["changes"] == ["train_dataset is not the same"]


REWARD = """
LIMIT = 100
UNUSED = 1

def helper(ids):
    return sum(token < LIMIT for token in ids)

def judge(completion_ids, trainer_state):
    return [helper(ids) / (1 - trainer_state.global_step) for ids in completion_ids]
"""


def judge_from(folder, text):
    file = folder / f"reward_{len(list(folder.iterdir()))}.py"
    file.write_text(text)
    return runpy.run_path(file)["judge"]


@pytest.mark.parametrize(
    ("old", "new", "counts"),
    [
        ("100", "50", True),
        ("token <", "token >", True),
        ("UNUSED = 1", "UNUSED = 2", False),
        (":\n", ":  # so\n\n", False),
    ],
)
def test_an_edited_reward_is_noticed(tmp_path, old, new, counts):
    spied_run(tmp_path / "run", rewards=judge_from(tmp_path, REWARD), save_steps=1)
    again = partial(resume, tmp_path / "run", rewards=judge_from(tmp_path, REWARD.replace(old, new)), max_steps=1)
    if counts:
        with pytest.raises(UsageError, match="judge's code is not the same"):
            again()
    again("reward_funcs" if counts else ())
    assert bool(read_log(tmp_path / "run", "events")[-1]["changes"]) == counts


def test_a_reward_that_stopped_the_run_may_be_repaired(tmp_path):
    options = {"save_steps": 1, "max_steps": 2, "eval_dataset": HELD_OUT[:2]}
    with pytest.raises(RunError, match="ZeroDivisionError"):
        spied_run(tmp_path / "run", rewards=judge_from(tmp_path, REWARD), **options)
    resume(tmp_path / "run", rewards=judge_from(tmp_path, REWARD.replace("(1 - ", "(1 + ")), **options)
    failed, resumed = read_log(tmp_path / "run", "events")
    assert failed["event"] == "a reward failed" and resumed["changes"] == ["judge's code is not the same"]
    # Scores under the old reward are no baseline for the new one.
    assert "eval_reward_change" not in read_log(tmp_path / "run", "evaluations")[-1]
    with pytest.raises(UsageError, match="judge's code"):
        resume(tmp_path / "run", rewards=judge_from(tmp_path, REWARD), **options)


@pytest.mark.parametrize("kind", ["grpo", "ppo"])
def test_a_reward_model_brings_a_kl_term_unless_told_otherwise(tmp_path, kind):
    judge = save(make_classifier(), tmp_path / "judge")
    trainer, _ = spied_run(tmp_path / "run", kind, rewards=[low_ids, judge], max_steps=2)
    assert trainer.args.beta == 0.05 and read_log(tmp_path / "run")[-1]["kl"] > 0
    assert make_trainer(tmp_path / "functions", kind).args.beta == 0
    spied_run(tmp_path / "without", kind, rewards=judge, beta=0.0, save_steps=1)
    assert "kl" not in resume(tmp_path / "without", kind=kind, rewards=judge).state.log_history[-1]


def test_prompts_of_the_eval_dataset_are_not_trained_on(tmp_path, capsys):
    chat = [{"prompt": [{"content": row["prompt"], "role": "user", "name": None}]} for row in ROWS[:2]]
    _, spy = spied_run(tmp_path, eval_dataset=[*chat, *HELD_OUT], as_chat=True, max_steps=5)
    trained = {group.task.prompt[0]["content"] for groups in spy.groups for group in groups}
    assert trained == {row["prompt"] for row in ROWS[2:]}
    assert "Leaving out 2 of the first 6 rows" in capsys.readouterr().out
    assert sum(step.get("rows_skipped", 0) for step in read_log(tmp_path)) >= 4
    with pytest.raises(UsageError, match="Every row of train_dataset has a held-out prompt"):
        make_trainer(tmp_path / "same", eval_dataset=ROWS)


def test_neither_held_out_rows_nor_identity_depend_on_the_rendering(tmp_path):
    """As with a template that prints the date."""
    rows, day = [{"prompt": [{"role": "user", "content": f"Double {n}."}]} for n in range(6)] * 20, iter(range(10**6))
    tokenizer = make_trainer(tmp_path).processing_class
    render = tokenizer.apply_chat_template
    tokenizer.apply_chat_template = lambda *args, **kwargs: f"{next(day)}{render(*args, **kwargs)}"
    options = {"rows": rows, "eval_size": 3, "tokenizer": tokenizer, "prompts_per_step": 8, "save_steps": 1}
    trainer, spy = spied_run(tmp_path, **options)
    held_out = {json.dumps(task.prompt) for task in trainer.loop.eval_tasks}
    assert held_out.isdisjoint(json.dumps(group.task.prompt) for group in spy.groups[0])
    assert resume(tmp_path, **options).state.global_step == 2


def test_an_enormous_prompt_is_refused_before_the_tokenizer_sees_it(tmp_path):
    rows = [*ROWS, {"prompt": "word " * 4_000_000}]
    with pytest.raises(UsageError, match="row 7: The prompt has 20,000,000 characters"):
        make_trainer(tmp_path, rows=rows)
    assert make_trainer(tmp_path, rows=rows, skip_long_prompts=True).survey.skipped == 1


def test_a_resumed_run_keeps_its_held_out_rows(tmp_path):
    rows = [{"prompt": f"Say {number}."} for number in range(30)]
    first = make_trainer(tmp_path, rows=rows[:20], eval_size=4, max_steps=1, save_steps=1)
    first.train()
    held_out = {task.prompt for task in first.loop.eval_tasks}
    grown = resume(tmp_path, ["train_dataset", "eval_size"], rows=rows, eval_size=9)
    assert {task.prompt for task in grown.loop.eval_tasks} == held_out
    assert {task.prompt for task in grown.schedule.draw(0, 26)[0]} == {row["prompt"] for row in rows} - held_out
    with pytest.raises(UsageError, match="may have trained on the rows that are held out now"):
        resume(tmp_path, ["train_dataset"], rows=rows[::-1], eval_size=9)


def test_another_step_size_needs_a_number_of_steps(tmp_path):
    make_trainer(tmp_path, max_steps=1, save_steps=1).train()
    with pytest.raises(UsageError, match="give max_steps too"):
        resume(tmp_path, ["prompts_per_step"], prompts_per_step=5, max_steps=None)
