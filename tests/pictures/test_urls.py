"""No kind of dataset makes llmrl fetch a picture, which a listener on the loopback address would see."""

import io

import datasets
import pyarrow.parquet as pq
import pytest
from PIL import Image
from torch.utils.data import ChainDataset, ConcatDataset, Subset

from llmrl import GRPOConfig, UsageError
from llmrl.copies import own_copy
from llmrl.trainers.inputs import Inputs
from tests.tiny import low_ids
from tests.vision import make_processor, make_seer, noise

PICTURE = noise(0)
PICTURE.save(_file := io.BytesIO(), "PNG")
STORED = {"bytes": _file.getvalue(), "path": None}
TEXT, IMAGE = datasets.Value("string"), datasets.Image()
PART = {"type": TEXT, "text": TEXT, "image": IMAGE}


def in_message(cell):
    parts = [{"type": "image", "text": None, "image": cell}, {"type": "text", "text": "What?", "image": None}]
    return {"prompt": [{"role": "user", "content": parts}]}


NESTINGS = {
    "column": (lambda cell: {"prompt": "What?", "image": cell}, {"prompt": TEXT, "image": IMAGE}),
    "list": (lambda cell: {"prompt": "What?", "images": [cell]}, {"prompt": TEXT, "images": datasets.LargeList(IMAGE)}),
    "message": (in_message, {"prompt": datasets.List({"role": TEXT, "content": datasets.List(PART)})}),
}


def table(nesting, cell):
    make_row, features = NESTINGS[nesting]
    return datasets.Dataset.from_list([make_row(cell)], datasets.Features(features))


def generated(rows):
    stored = rows.data.to_pylist()
    return datasets.IterableDataset.from_generator(lambda: iter(stored), rows.features)


stream = datasets.Dataset.to_iterable_dataset
KINDS = {
    "table": lambda rows: rows,
    "transformed": lambda rows: rows.with_transform(lambda batch: batch),
    "subset": lambda rows: ConcatDataset([Subset(rows, [0])]),
    "stream": stream,
    "generated": generated,
    "mapped": lambda rows: stream(rows).map(lambda row: {"more": 1}),
    "filtered": lambda rows: generated(rows).filter(bool).shuffle(0, buffer_size=2).take(1),
    "interleaved": lambda rows: datasets.interleave_datasets([stream(rows), stream(rows)]),
    "concatenated": lambda rows: datasets.concatenate_datasets([generated(rows), stream(rows)]),
    "threaded": lambda rows: stream(rows).decode(num_threads=2),
    "returned": lambda rows: lambda: stream(rows),
}


@pytest.fixture
def remote(listener, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", False)
    return {"bytes": None, "path": f"{listener.url}/a.png"}


@pytest.fixture(scope="module")
def inputs():
    return Inputs(make_seer(), GRPOConfig(max_completion_length=8, eval_size=1), low_ids, make_processor("smolvlm"))


@pytest.mark.parametrize("nesting", NESTINGS)
@pytest.mark.parametrize("kind", KINDS)
def test_a_stored_picture_is_read_and_a_url_is_refused(inputs, listener, remote, kind, nesting):
    (expected,) = inputs.eval_tasks([{"prompt": "What?", "image": PICTURE}])
    (task,) = inputs.eval_tasks(KINDS[kind](table(nesting, STORED)))
    assert (task.prompt_ids, task.pictures) == (expected.prompt_ids, expected.pictures)
    row = "row 1: " if kind in ("table", "stream", "generated") else ""
    with pytest.raises(UsageError, match=f"{row}llmrl fetches no picture"):
        inputs.schedule(KINDS[kind](table(nesting, remote)), hold_out=False).draw(0, 1)
    assert not listener.requests


def test_neither_held_out_rows_nor_prompts_for_a_session_fetch(inputs, listener, remote, tmp_path):
    rows = table("message", remote)
    pq.write_table(rows.data.table, tmp_path / "test.parquet")
    for source in (str(tmp_path), ChainDataset([stream(rows)])):
        with pytest.raises(UsageError, match="fetches no picture"):
            inputs.eval_tasks(source)
    reader = inputs.schedule(rows, hold_out=False).reader
    for prompts in (rows, rows["prompt"], stream(rows)["prompt"]):
        with pytest.raises(UsageError, match="fetches no picture"):
            reader.read_prompts(prompts)
    assert not listener.requests


def test_a_url_as_text_is_refused(inputs, listener):
    url = f"{listener.url}/a"
    parts = [{"type": "image", "url": url}, {"type": "image_url", "image_url": {"url": url}}]
    columns = [{"image": url}, {"images": [url.replace("http", "ftp")]}]
    for row in [*columns, *({"prompt": [{"role": "user", "content": [part]}]} for part in parts)]:
        with pytest.raises(UsageError, match="row 1: llmrl fetches no picture"):
            inputs.eval_tasks([{"prompt": "What?"} | row])
    assert not listener.requests


def test_the_users_own_stream_is_left_as_it_was(inputs, listener, remote):
    rows = stream(table("column", remote)).map(lambda row: row)
    with pytest.raises(UsageError, match="fetches no picture"):
        inputs.eval_tasks(rows)
    assert not listener.requests
    with pytest.raises(FileNotFoundError):
        next(iter(rows))
    assert listener.requests


def test_users_code_gets_pil_images(inputs):
    rows = table("column", STORED)
    turned = stream(rows).map(lambda row: {"image": row["image"].rotate(180)})
    grey = rows.cast_column("image", datasets.Image(mode="L"))
    for source, expected in [(turned, PICTURE.rotate(180)), (grey, PICTURE.convert("L").convert("RGB"))]:
        assert inputs.eval_tasks(source)[0].pictures[0].picture.image().tobytes() == expected.tobytes()
    (task,) = inputs.eval_tasks(rows.rename_column("image", "target"))
    assert isinstance(own_copy(task.columns)["target"], Image.Image)
