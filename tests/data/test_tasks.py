import random

import datasets
import pytest
import torch
from PIL import Image

from llmrl import UsageError
from llmrl.chat import ChatFormat
from llmrl.data import schedule as schedule_module
from llmrl.data.schedule import Schedule
from llmrl.data.tasks import TaskReader
from llmrl.models.loading import ModelSource
from tests.tiny import ROWS, make_tokenizer, make_trainer, read_log, spied_run

LONG = {"prompt": "x" * 600}


def reader(**options):
    return TaskReader("rows", ChatFormat(make_tokenizer()), 512, 12, **options)


def prompts(tasks):
    return [task.prompt for task in tasks]


def test_template_and_system_prompt():
    template = r"{question} Use \boxed{} or {{n}}."
    (task,) = reader(prompt_template=template, system_prompt="Be brief.").read(
        [(1, {"question": "{a}?", "answer": "007"})]
    )
    assert task.rendered == r"<bos>s:Be brief.<|end|>u:{a}? Use \boxed{} or {n}.<|end|>a:"
    assert task.columns == {"question": "{a}?", "answer": "007"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rows": []}, "no rows"),
        ({"rows": None}, "No train_dataset"),
        ({"rows": [{"question": "a"}]}, "no column 'prompt', only 'question'.*prompt_column"),
        ({"rows": [*ROWS, {"prompt": None}]}, "row 7: A prompt must be text"),
        ({"rows": ["just text"]}, "must be a dict"),
        ({"rows": [{"prompt": "What is this?", "image": {"bytes": b""}}]}, "text alone"),
        ({"rows": iter(ROWS)}, "only once"),
        ({"rows": {"train": ROWS}}, "one split"),
        ({"rows": lambda: (yield from ROWS), "max_steps": None}, "set max_steps"),
        ({"rows": [ROWS[0]] * 899 + [LONG]}, "row 900: A prompt of 600 tokens.*context of 512"),
        ({"rewards": "math_reward"}, "no column 'answer'.*math_reward"),
        ({"rewards": None}, "No reward"),
        ({"reward_weights": [1, 2]}, "2 entries for 1"),
        ({"prompt_template": "{nope}"}, "no column 'nope'"),
        ({"eval_size": 6}, "leaves none"),
        ({"keep_best": True}, "held-out"),
        ({"model": "/no/such/folder"}, "Cannot load the model"),
    ],
)
def test_mistakes_show_before_weights_load(tmp_path, monkeypatch, model_folder, options, message):
    monkeypatch.setattr(ModelSource, "load", lambda *_: pytest.fail("weights were loaded"))
    with pytest.raises(UsageError, match=message):
        make_trainer(tmp_path, **{"model": model_folder, **options})


def test_long_rows_can_be_skipped_and_are_counted(tmp_path):
    _, spy = spied_run(tmp_path, rows=[ROWS[0], LONG, ROWS[1]], skip_long_prompts=True, shuffle_dataset=False)
    assert [group.task.row for group in spy.groups[0]] == [1, 3]
    assert read_log(tmp_path)[0]["rows_skipped"] == 1


def test_a_long_row_past_the_checked_ones_leaves_a_checkpoint(tmp_path, monkeypatch):
    monkeypatch.setattr(schedule_module, "CHECKED_ROWS", 4)
    options = {"rows": lambda: (yield from [*ROWS[:5], LONG, ROWS[5]]), "max_steps": 3, "save_steps": 50}
    with pytest.raises(UsageError, match="row 6"):
        spied_run(tmp_path, **options)
    assert (tmp_path / "checkpoint-2").is_dir()
    assert make_trainer(tmp_path, skip_long_prompts=True, **options).train(True).global_step == 3


@pytest.mark.parametrize(
    "wrap", [list, datasets.Dataset.from_list, lambda rows: datasets.Dataset.from_list(rows).to_iterable_dataset()]
)
def test_each_epoch_has_each_row_once_and_the_cursor_is_the_whole_state(wrap):
    def schedule():
        return Schedule(wrap(ROWS), reader(), seed=1, shuffle=True)

    tasks, cursor = schedule().draw(0, 18)
    assert cursor == 18
    assert all(sorted(task.row for task in tasks[start : start + 6]) == [1, 2, 3, 4, 5, 6] for start in (0, 6, 12))
    assert (tasks[:6] == tasks[6:12]) == (schedule().epoch_size is None)
    assert schedule().draw(5, 9)[0] == tasks[5:14]


@pytest.mark.parametrize("wrap", [list, lambda rows: datasets.Dataset.from_list(rows).to_iterable_dataset()])
def test_held_out_rows_are_never_trained_on_even_when_repeated(wrap):
    schedule = Schedule(
        wrap([{"id": number, **row} for number, row in enumerate(ROWS * 3)]), reader(), seed=1, shuffle=True, holdout=2
    )
    trained, held_out = set(prompts(schedule.draw(0, 50)[0])), set(prompts(schedule.held_out))
    assert len(schedule.held_out) == 2
    assert trained == {row["prompt"] for row in ROWS} - held_out


def test_an_unseeded_generator_can_be_resumed(tmp_path, monkeypatch):
    def rows():
        while True:
            yield {"prompt": str(random.SystemRandom().random())}

    monkeypatch.setattr(schedule_module, "CHECKED_ROWS", 30)
    spied_run(tmp_path, rows=rows, save_steps=1)
    assert make_trainer(tmp_path, rows=rows, max_steps=2).train(True).global_step == 2


def test_epochs_decide_the_number_of_steps(tmp_path):
    assert make_trainer(tmp_path, max_steps=None, num_train_epochs=1.5, prompts_per_step=4).state.max_steps == 3


def test_resampling_stays_within_the_epochs(tmp_path):
    trainer, _ = spied_run(tmp_path, rewards=lambda texts: [0] * len(texts), max_steps=None, max_resamples=2)
    assert (trainer.state.global_step, trainer.state.epoch) == (1, 1)


def test_a_torch_stream_that_has_a_length_is_still_a_stream():
    class Rows(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter(ROWS[:2])

        def __len__(self):
            return 2

    drawn, _ = Schedule(Rows() + Rows(), reader(), seed=0, shuffle=True).draw(0, 6)
    assert prompts(drawn) == [row["prompt"] for row in ROWS[:2]] * 3


def test_a_pictures_address_is_no_part_of_its_rows_digest():
    copies = [Image.new("RGB", (2, 2)) for _ in range(20)]
    assert len({schedule_module.digest({"image": each}) for each in copies}) == 1


def test_a_shuffled_stream_is_shuffled_anew_each_epoch():
    stream = datasets.Dataset.from_list(ROWS).to_iterable_dataset().shuffle(seed=0)
    drawn = prompts(Schedule(stream, reader(), seed=0, shuffle=True).draw(0, 12)[0])
    assert drawn[:6] != drawn[6:] and sorted(drawn[:6]) == sorted(drawn[6:])
    assert [row["prompt"] for row in stream] == drawn[:6]
