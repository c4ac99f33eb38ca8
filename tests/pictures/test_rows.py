"""The ways to give pictures, and what is refused."""

import base64
import io
import itertools
import json
import re
import weakref
from unittest.mock import Mock

import datasets
import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
import transformers
from peft import LoraConfig, get_peft_model
from PIL import Image

from llmrl import GRPOConfig, PPOConfig, RolloutGenerator, Session, UsageError
from llmrl.cli import main
from llmrl.copies import own_copy
from llmrl.data import pictures, schedule
from llmrl.engines.builtin import rollout
from llmrl.engines.protocol import Request
from llmrl.engines.vllm.rollout import VllmRollout
from llmrl.runs.export import export
from llmrl.trainers.check import preflight
from llmrl.trainers.inputs import Inputs
from tests.tiny import (
    flat_weights,
    low_ids,
    make_classifier,
    make_model,
    make_tokenizer,
    make_trainer,
    read_log,
    save,
    spied_run,
)
from tests.vision import asking, make_processor, make_seer, noise

A, B = noise(0), noise(1, (50, 30))
QUESTION = [{"role": "user", "content": "What?"}]
MARKED = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "What?"}]}]


def encoded(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


@pytest.fixture(scope="module")
def seer(tmp_path_factory):
    return save(make_seer(), tmp_path_factory.mktemp("seer"), make_processor("smolvlm"))


@pytest.fixture(scope="module")
def read(seer):
    inputs = Inputs(seer, GRPOConfig(max_completion_length=8), low_ids)
    return lambda rows: inputs.eval_tasks(rows)


def seen(tasks):
    return [(task.prompt_ids, task.pictures) for task in tasks]


def test_every_way_to_give_a_picture_gives_the_same_prompt(read, tmp_path):
    A.save(path := tmp_path / "a.png")
    A.save(bare := tmp_path / "a", "PNG")
    address = f"data:image/png;base64,{base64.b64encode(encoded(A)).decode()}"
    parts = [{"type": "image", "path": str(path)}, {"type": "image_url", "image_url": {"url": address}}]
    rows = [
        *(
            {"prompt": QUESTION, "image": each}
            for each in (A, path, str(path), str(bare), encoded(A), Image.open(path))
        ),
        *({"prompt": QUESTION, "image": each} for each in (path.as_uri(), address.replace("/png", "", 1))),
        {"prompt": "What?", "images": [A], "image": float("nan")},
        {"prompt": "What?", "images": json.dumps([str(path)]), "image": None},
        {"prompt": MARKED, "image": {"bytes": None, "path": str(path)}},
        {"prompt": "<bos>u:<image>What?<|end|>a:", "image": A},
        {"prompt": asking(A, "What?")},
        {"conversations": [{"from": "human", "value": "<image>What?"}, {"from": "gpt", "value": "No"}], "image": A},
        *({"prompt": [{"role": "user", "content": [part, MARKED[0]["content"][1]]}]} for part in parts),
    ]
    (expected,) = seen(read(rows[:1]))
    assert seen(read(rows)) == [expected] * len(rows) and len(expected[1]) == 1

    table = datasets.Dataset.from_list([{"prompt": MARKED, "image": A}])
    table.to_parquet(tmp_path / "rows.parquet")
    (tmp_path / "rows.csv").write_text("prompt,Image\nWhat?,a.png\n")
    listed = datasets.Dataset.from_list([{"prompt": MARKED, "images": [A]}])
    for source in (table, listed, str(tmp_path / "rows.parquet"), tmp_path / "rows.csv"):
        assert seen(read(source)) == [expected]
    assert isinstance(table[0]["image"], Image.Image)
    assert seen(read([{"prompt": QUESTION, "images": []}, {"prompt": QUESTION, "image": ""}])) == seen(
        read([{"prompt": QUESTION}] * 2)
    )


def test_a_picture_is_read_as_a_viewer_shows_it():
    sideways = Image.Exif()
    sideways[0x0112] = 6
    deep = Image.fromarray(np.full((2, 2), 0x4000, np.uint16))
    for file, expected in [
        (encoded(B.rotate(90, expand=True), exif=sideways), B),
        (encoded(Image.new("RGBA", (2, 2))), Image.new("RGB", (2, 2), "white")),
        (encoded(deep), Image.new("RGB", (2, 2), (64, 64, 64))),
    ]:
        assert pictures.read_picture(file, ()).image().tobytes() == expected.tobytes()


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"image": "nowhere/a.png"}, "There is no picture 'nowhere/a.png' in /"),
        ({"image": "photos/17"}, "There is no picture 'photos/17'"),
        ({"image": b"<html>"}, "is damaged, or is none of PNG"),
        ({"image": encoded(A, "JPEG")[:-900]}, "cannot be read: image file is truncated"),
        ({"image": encoded(Image.new("1", (9000, 9000)))}, "has 9,000 x 9,000 pixels"),
        ({"image": Image.new("I", (2, 2), 4000)}, "has 32-bit pixels from 4000 to 4000"),
        ({"image": encoded(Image.new("F", (2, 2), 0.25), "TIFF")}, "has 32-bit pixels from 0.25 to 0.25"),
        ({"image": np.zeros((4, 4))}, "must be a PIL image"),
        ({"images": [A] * 30}, "do not fit the model's context"),
        ({"prompt": MARKED}, "places for 1 pictures, and `image` or `images` holds 0"),
        ({"prompt": MARKED, "images": [A, B]}, "places for 1 pictures, and `image` or `images` holds 2"),
        ({"prompt": asking(A, "<image>?")}, "the prompt has <image> 2 times"),
        ({"prompt": "<image>What?", "image": None}, "a place for a picture, and `image` or `images` is empty"),
        ({"image": A, "images": [B]}, "Both 'image' and 'images'"),
        ({"photo": A}, "The column 'photo' holds images, and only `image` or `images` is shown"),
        ({"prompt": [{"role": "user", "content": [{"type": "video"}]}]}, "can hold text and images"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_picture_is_an_error_that_names_its_row(read, row, message):
    with pytest.raises(UsageError, match=f"eval_dataset, row 2: .*{re.escape(message)}"):
        read([{"prompt": QUESTION, "image": A}, {"prompt": QUESTION} | row])


def test_a_damaged_picture_in_an_image_feature_names_its_row(read):
    features = datasets.Features(prompt=datasets.Value("string"), images=datasets.List(datasets.Image()))
    with pytest.raises(UsageError, match="eval_dataset, row 1: A picture is damaged"):
        read(datasets.Dataset.from_list([{"prompt": "What?", "images": [b"junk"]}], features))


def test_paths_as_other_systems_write_them(read, tmp_path):
    (tmp_path / "photos").mkdir()
    A.save(tmp_path / "photos/caf\u00e9.png")
    B.save(tmp_path / "photos/the\u0301.png")
    (tmp_path / "rows.csv").write_text("prompt,images\nWhat?,photos\\cafe\u0301.png\nWhat?,photos/th\u00e9.png\n")
    assert seen(read(tmp_path / "rows.csv")) == seen(read([{"prompt": "What?", "image": each} for each in (A, B)]))


def test_a_path_starts_from_the_folder_of_its_own_file(read, tmp_path):
    for name, image in {"a": A, "b": B}.items():
        (tmp_path / name).mkdir()
        image.save(tmp_path / name / "1.png")
        (tmp_path / name / "rows.csv").write_text("prompt,image\nWhat?,1.png\n")
    tasks = read(str(tmp_path / "*/rows.csv"))
    assert seen(tasks) == seen(read([{"prompt": "What?", "image": each} for each in (A, B)]))
    assert [task.columns for task in tasks] == [{"image": "1.png"}] * 2


def test_a_parquet_file_keeps_its_image_features(read, tmp_path, listener):
    rows = datasets.Dataset.from_list([{"prompt": "What?", "Image": A, "mask": B, "steps": [B]}])
    rows.to_parquet(tmp_path / "rows.parquet")
    columns = own_copy(read(tmp_path / "rows.parquet")[0].columns)
    assert [each.size for each in (columns["image"], columns["mask"], *columns["steps"])] == [A.size, B.size, B.size]

    rows = datasets.Dataset.from_list([{"prompt": "What?", "image": f"{listener.url}/a.png"}])
    pq.write_table(rows.cast_column("image", datasets.Image()).data.table, tmp_path / "rows.parquet")
    with pytest.raises(UsageError, match="row 1: llmrl fetches no picture"):
        read(tmp_path / "rows.parquet")
    assert not listener.requests


def test_a_stream_of_pictures_is_checked_a_few_rows_at_a_time(seer, monkeypatch):
    monkeypatch.setattr(schedule, "_CHECKED_PICTURES", 100)
    alive, counts = weakref.WeakValueDictionary(), []

    class Stream:
        def __iter__(self):
            for number in itertools.count():
                alive[number] = image = noise(number)
                counts.append(len(alive))
                yield {"prompt": "What?", "image": image}

    assert Inputs(seer, GRPOConfig(), low_ids).schedule(Stream(), hold_out=False).survey().rows == 112
    assert max(counts) < 60


def test_what_cannot_see_is_refused_by_name(seer, model_folder, tmp_path, listener):
    rows = [{"prompt": asking(A, "What?")}]
    text_only = save(make_model(vocab_size=300), tmp_path / "text", make_processor("smolvlm").tokenizer)
    for model, config, more, message in [
        (model_folder, GRPOConfig(), {}, "There is a picture, and .* reads text alone"),
        (seer, GRPOConfig(vllm_server_base_url=listener.url), {}, "sends no pictures to vLLM"),
        (seer, GRPOConfig(), {"teacher_model": text_only}, "teacher_model reads text alone"),
        (seer, PPOConfig(critic="separate", critic_model=text_only), {}, "critic_model cannot read pictures"),
    ]:
        with pytest.raises(UsageError, match=f"train_dataset, row 1: .*{message}"):
            Inputs(model, config, low_ids, **more).schedule(rows, hold_out=False).survey()
    with pytest.raises(UsageError, match="sends no pictures to vLLM"):
        VllmRollout.submit(Mock(), Request(0, (1,), 1, 0, 2, pictures=(Mock(),)))
    with pytest.raises(UsageError, match="image_processor_kwargs has 'do_split', and SmolVLMImageProcessor takes only"):
        Inputs(seer, GRPOConfig(image_processor_kwargs={"do_split": False}), low_ids)
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": 64}
    plain = make_seer(
        rope_parameters=rope | dict.fromkeys(("short_factor", "long_factor"), [1.0] * 4) | {"factor": 8.0}
    )
    with pytest.raises(UsageError, match="Pictures need the packed path"):
        RolloutGenerator(plain, make_processor("smolvlm")).generate(rows)


def test_only_the_processor_may_have_a_template_that_shows_pictures():
    processor = make_processor("smolvlm")
    processor.chat_template, processor.tokenizer.chat_template = (
        processor.tokenizer.chat_template,
        make_tokenizer().chat_template,
    )
    inputs = Inputs(make_seer(), GRPOConfig(), low_ids, processor)
    assert inputs.eval_tasks([{"prompt": "What?", "image": A}])[0].rendered == "<bos>u:<image>What?<|end|>a:"


def test_rewards_get_pil_images_and_a_classifier_gets_the_text(seer, tmp_path):
    got = []

    def looking(image, prompts, completion_ids):
        got.extend(zip(image, prompts))
        return low_ids(completion_ids)

    rows = datasets.Dataset.from_list([{"prompt": QUESTION, "image": B}])
    rewards = [looking, save(make_classifier(), tmp_path / "judge")]
    make_trainer(tmp_path / "run", model=seer, rows=rows, rewards=rewards, tokenizer=seer, prompts_per_step=1).train()
    assert [(image.tobytes(), prompt) for image, prompt in got] == [(B.tobytes(), MARKED)] * 4


def test_a_run_is_checked_resumed_reported_evaluated_and_exported(seer, tmp_path, capsys):
    for seed in range(6):
        noise(seed).save(tmp_path / f"{seed}.png")
    data = tmp_path / "rows.jsonl"
    data.write_text("".join(json.dumps({"prompt": "What?", "image": f"{seed}.png"}) + "\n" for seed in range(6)))
    options = {"model": seer, "tokenizer": seer, "rows": str(data), "eval_size": 2, "max_steps": 2, "save_steps": 1}
    options |= {"use_peft": True, "image_processor_kwargs": {"do_image_splitting": False}}
    run, trainer = tmp_path / "run", make_trainer(tmp_path / "run", **options)
    trainer.train()
    assert "pipeline_tag: image-text-to-text" in (run / "final/README.md").read_text()
    # The rows have one text, and are other prompts all the same.
    assert trainer.survey.evaluated == 0 and max(trainer.survey.lengths) < 20

    resumed = make_trainer(tmp_path / "resumed", **options)
    resumed.train(resume_from_checkpoint=run / "checkpoint-1")
    assert torch.equal(flat_weights(resumed), flat_weights(trainer))
    assert any("2 of the step's 2 prompts have pictures, which take 4 to 4" in each.text for each in preflight(resumed))

    main(["report", str(run), "--output", str(tmp_path / "report.html")])
    shown = re.findall(r'src="data:image/jpeg;base64,([^"]+)"', (tmp_path / "report.html").read_text())
    assert [Image.open(io.BytesIO(base64.b64decode(each))).size for each in shown] == [A.size] * 4

    main(["eval", str(run), "--reward_funcs", "tests/tiny.py:low_ids", "--output", str(tmp_path / "eval.json")])
    assert (
        json.loads((tmp_path / "eval.json").read_text())["eval_reward"]
        == read_log(run, "evaluations")[-1]["eval_reward"]
    )
    assert "'What?' -> " in capsys.readouterr().out

    export(run, tmp_path / "exported")
    assert transformers.AutoProcessor.from_pretrained(tmp_path / "exported").image_processor.do_image_splitting is False

    noise(9).save(tmp_path / "0.png")
    with pytest.raises(UsageError, match="train_dataset is not the same"):
        make_trainer(tmp_path / "changed", **options).train(resume_from_checkpoint=run / "checkpoint-1")


def test_a_users_unseeded_adapter_on_the_tower_resumes(tmp_path):
    def trainer(seed):
        model = make_seer()
        torch.manual_seed(seed)
        model = get_peft_model(model, LoraConfig(target_modules=["q_proj"]))
        options = {"tokenizer": make_processor("smolvlm"), "rows": [{"prompt": "What?", "image": A}], "save_steps": 1}
        return make_trainer(tmp_path, model=model, max_steps=seed, **options)

    trainer(1).train()
    assert trainer(2).train(True).global_step == 2


def test_features_follow_an_edit_of_the_tower(seer):
    session = Session(seer, GRPOConfig(precision="fp32"))
    episodes = [session.episode({"prompt": "What?", "image": A}, "This.")]
    (before,) = session.logprobs(episodes)
    with torch.no_grad():
        next(session.model.model.connector.parameters()).mul_(3)
    session.adopt_model()
    assert not torch.allclose(session.logprobs(episodes)[0], before, atol=1e-3)


def test_a_tower_that_runs_out_of_memory_beside_the_cache_is_survived(seer, tmp_path, monkeypatch, caplog):
    class Chatty:
        def reset(self):
            pass

        def on_reply(self, text):
            return "More."

    def short_once(*arguments):
        if next(calls) == 4:  # the first second turn
            raise torch.OutOfMemoryError
        return look_at(*arguments)

    options = {"model": seer, "tokenizer": seer, "rows": [{"prompt": "What?", "image": A}], "prompts_per_step": 1}
    options |= {"environment_factory": Chatty, "max_turns": 2, "max_turn_length": 3, "max_completion_length": 200}
    _, expected = spied_run(tmp_path / "roomy", **options)
    calls, look_at = itertools.count(), rollout.look_at
    monkeypatch.setattr(rollout, "look_at", short_once)
    assert spied_run(tmp_path / "short", **options)[1].completions == expected.completions
    assert "ran out of memory" in caplog.text
