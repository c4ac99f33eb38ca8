"""Several datasets in one run, and drawing by signal."""

from collections import Counter

import pytest
import torch
import yaml

from llmrl import Feedback, UsageError
from llmrl.cli import main
from tests.tiny import Spy, flat_weights, low_ids, make_model, make_trainer, read_log, save, spied_run

SUMS = [{"question": f"{n} + {n}", "answer": 2 * n} for n in range(12)]
WORDS = [{"prompt": f"Say {'ha' * n}."} for n in range(7)]


def near(completion_ids, answer):
    return [-abs(ids[0] - gold) / 100 for ids, gold in zip(completion_ids, answer)]


class Game:
    def reset(self, seed):
        return f"Round {seed % 100}."

    def on_reply(self, text):
        return Feedback(reward=len(text) % 3, done=True)

    def get_reward(self):
        return 0


def mixture(**more):
    return {
        "sums": {"train_dataset": SUMS, "weight": 2, "reward_funcs": near, "prompt_template": "What is {question}?"},
        "words": {"train_dataset": WORDS, "system_prompt": "Laugh."},
        **more,
    }


GAME = {"game": {"environment_factory": Game, "reward_funcs": []}}


@pytest.mark.parametrize("staleness", [0, 1])
def test_each_dataset_has_its_own_prompts_rewards_environment_and_figures(tmp_path, staleness):
    options = {"prompts_per_step": 8, "max_steps": 2, "eval_size": 2, "num_generations": 2, "max_staleness": staleness}
    trainer, spy = spied_run(tmp_path, rows=mixture(**GAME), **options)
    terms = {"sums": {"sums/near"}, "words": {"low_ids"}, "game": {"environment"}}
    shown = {"sums": "What is", "words": "Laugh.", "game": "Round"}
    for group in spy.groups[0]:
        name = group.task.dataset
        assert set(group.scores[0].terms) == terms[name]
        assert [each for each, text in shown.items() if text in group.opening.rendered] == [name]
    step, evaluation = read_log(tmp_path)[0], read_log(tmp_path, "evaluations")[-1]
    assert [step[f"datasets/{name}/prompts"] for name in terms] == [4, 2, 2]
    own = [score.reward for group in spy.groups[0] if group.task.dataset == "sums" for score in group.scores]
    assert step["datasets/sums/reward"] == pytest.approx(sum(own) / 8)
    rewards = [evaluation[f"eval_datasets/{name}/reward"] for name in terms]
    assert evaluation["eval_reward"] == pytest.approx(sum(rewards) / 3)
    assert "eval_datasets/words/reward_change" in evaluation
    assert trainer.evaluate({"words": WORDS})["eval_prompts"] == 7
    with pytest.raises(UsageError, match="sums, words, game"):
        trainer.evaluate(WORDS)


def test_shares_hold_however_many_rows_are_held_out_and_none_of_those_is_drawn(tmp_path):
    datasets = mixture(unseen={"eval_dataset": SUMS, "weight": 0, "prompt_template": "{question} ="})
    datasets["words"]["eval_size"] = 5
    trainer = make_trainer(tmp_path, rows=datasets)
    tasks, _ = trainer.schedule.draw(0, 300)
    counts = Counter(task.dataset for task in tasks)
    assert abs(counts["sums"] - 200) <= 2 and set(counts) == {"sums", "words"}
    held_out = trainer.loop.eval_tasks
    assert Counter(task.dataset for task in held_out) == {"words": 5, "unseen": 12}
    assert not {task.rendered for task in tasks} & {task.rendered for task in held_out}


def sometimes(completion_ids, answer):
    """Only one row in four can tell replies apart."""
    return [value * (gold % 8 == 0) for value, gold in zip(low_ids(completion_ids), answer)]


def by_signal(folder, *, mixed=False, **options):
    sums = {"train_dataset": SUMS, "reward_funcs": sometimes, "prompt_template": "{question}"}
    given = {"rows": SUMS, "rewards": sometimes, "prompt_template": "{question}"}
    given = {"rows": mixture(**GAME) | {"sums": sums | {"weight": 6}}} if mixed else given
    small = {"prompts_per_step": 4, "num_generations": 3, "max_completion_length": 8}
    return make_trainer(folder, draw_by_signal=True, **given, **small, **options)


def test_prompts_that_tie_are_drawn_less_often_and_tried_again(tmp_path):
    trainer = by_signal(tmp_path, max_steps=15)
    spy = Spy(trainer)
    trainer.train()
    counts = Counter(group.task.columns["answer"] for groups in spy.groups for group in groups)
    tied = [count for gold, count in counts.items() if gold % 8]
    assert len(tied) == 9 and 2 <= min(tied) <= max(tied) <= 3
    assert sum(tied) < 30


@pytest.mark.parametrize("mixed", [False, True])
def test_a_resumed_run_equals_an_unbroken_one(tmp_path, mixed):
    whole = by_signal(tmp_path / "whole", mixed=mixed, max_steps=8, save_steps=5)
    whole.train()
    resumed = by_signal(tmp_path / "resumed", mixed=mixed, max_steps=8, save_steps=5)
    resumed.train(tmp_path / "whole/checkpoint-5")
    assert torch.equal(flat_weights(whole), flat_weights(resumed))


def test_a_resume_notices_a_changed_weight_or_prompt(tmp_path):
    make_trainer(tmp_path, rows=mixture(), save_steps=1).train()
    for change in ({"weight": 3}, {"system_prompt": "Cry."}):
        changed = mixture(words=mixture()["words"] | change)
        with pytest.raises(UsageError, match="train_dataset is not the same"):
            make_trainer(tmp_path, rows=changed, save_steps=1).train(True)
    with pytest.raises(UsageError, match="sums/near's weight is not the same"):
        make_trainer(tmp_path, rows=mixture(sums=mixture()["sums"] | {"reward_weights": [2]})).train(True)
    make_trainer(tmp_path, rows=mixture(words=mixture()["words"] | {"skip_long_prompts": True})).train(True)


@pytest.mark.parametrize(
    ("part", "message"),
    [
        ({"train_dataset": WORDS, "wieght": 2}, "other.*wieght.*weight"),
        ({"train_dataset": WORDS, "learning_rate": 1}, "other.*learning_rate"),
        ({"train_dataset": WORDS, "weight": -1}, "other.*weight"),
        ({"train_dataset": WORDS, "reward_funcs": []}, "other.*No reward"),
        ({"train_dataset": WORDS, "reward_funcs": near}, "other.*no column 'answer'"),
        ({"weight": 1}, "other.*No train_dataset"),
    ],
)
def test_a_fault_names_its_dataset(tmp_path, part, message):
    with pytest.raises(UsageError, match=f"(?s){message}"):
        make_trainer(tmp_path, rows=mixture(other=part))


def test_drawing_by_signal_needs_rows_that_come_round_again(tmp_path):
    def stream():
        yield from WORDS

    with pytest.raises(UsageError, match="draw_by_signal"):
        make_trainer(tmp_path, rows=stream, draw_by_signal=True)


def test_check_train_eval_and_report_from_yaml(tmp_path, capsys):
    (tmp_path / "sums.csv").write_text("question,answer\n" + "".join(f"{n}+1,{n + 1}\n" for n in range(9)))
    (tmp_path / "words.txt").write_text("".join(f"{row['prompt']}\n" for row in WORDS))
    sums = {"train_dataset": str(tmp_path / "sums.csv"), "reward_funcs": "math_reward"}
    sums |= {"prompt_template": "Solve: {question}", "system_prompt": "# Rules"}
    settings = {
        "model": save(make_model(), tmp_path / "model"),
        "train_dataset": {"sums": sums, "words": {"train_dataset": str(tmp_path / "words.txt")}},
        "reward_funcs": "tests.tiny:low_ids",
        "output_dir": str(tmp_path / "run"),
    }
    small = {"max_steps": 1, "eval_size": 2, "max_completion_length": 8, "prompts_per_step": 2}
    (tmp_path / "run.yaml").write_text(yaml.safe_dump(settings | small))
    main(["check", "--config", str(tmp_path / "run.yaml")])
    assert "sums/math_reward accepts 7 of 7 gold answers" in capsys.readouterr().out
    assert not main(["grpo", "--config", str(tmp_path / "run.yaml")])
    capsys.readouterr()
    assert not main(["eval", str(tmp_path / "run")])
    assert "words, 2 prompts" in capsys.readouterr().out
    assert "# Rules" in (tmp_path / "run/eval-1.json").read_text()
    assert not main(["report", str(tmp_path / "run")])
