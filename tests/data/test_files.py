import csv
import json
import os
from datetime import date, datetime
from decimal import Decimal

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from llmrl.data.files import load_rows
from llmrl.data.storage import CHUNK_ROWS
from llmrl.errors import UsageError

ANSWERS = ["007", "1,000", "None", "NA", "2024-01-02", "7.0", "true", "", "٣", 'a "b"\nc']
ROWS = [{"prompt": f"問題 {n}; é", "answer": answer} for n, answer in enumerate(ANSWERS)]
TWO_ROWS = [{"prompt": "a", "answer": "007"}, {"prompt": "b", "answer": "NA"}]


@pytest.fixture(autouse=True)
def offline(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)


def save(path, rows, delimiter=","):
    path.parent.mkdir(exist_ok=True, parents=True)
    if path.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(rows), path)
    elif path.suffix == ".arrow":
        table = pa.Table.from_pylist(rows)
        with pa.ipc.new_stream(path, table.schema) as writer:
            writer.write_table(table)
    elif path.suffix == ".json":
        path.write_text(json.dumps(rows, indent=2))
    elif path.suffix == ".jsonl":
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    else:
        with path.open("w", newline="", encoding="utf-8") as file:
            writer = csv.DictWriter(file, rows[0], delimiter="\t" if path.suffix == ".tsv" else delimiter)
            writer.writeheader()
            writer.writerows(rows)
    return str(path)


def load_bytes(path, content, **options):
    path.write_bytes(content)
    return list(load_rows(str(path), wanted=["prompt", "answer"], **options))


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize("suffix", ["jsonl", "json", "csv", "tsv", "parquet"])
def test_values_arrive_as_written(tmp_path, suffix, streaming):
    rows = load_rows(save(tmp_path / f"a.{suffix}", ROWS), streaming=streaming)
    assert isinstance(rows, datasets.IterableDataset if streaming else datasets.Dataset)
    assert list(rows) == ROWS


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", b"\xef\xbb\xbfprompt,answer\r\na,007\r\n\r\nb,NA"),
        ("a.csv", b"\n  \nprompt;answer\na;007\n;\nb;NA\n"),
        ("a.csv", b";\nprompt;answer\na;007\nb;NA\n"),
        ("a.csv", b"prompt\tanswer\ra\t007\rb\tNA\r"),
        ("a.tsv", b"prompt;answer\na;007\nb;NA\n"),
        ("A.CSV", b' Prompt ," ANSWER"\na,007\nb,NA\n'),
        ("a.csv", b",prompt,answer,,\n0,a,007,,\n1,b,NA,,\n"),
        ("a.csv", b'prompt, answer\na, "007"\nb, NA\n'),
        ("a.jsonl", b'\xef\xbb\xbf{"Prompt ":"a","answer":"007"}\r\n \r\n{"answer":"NA","Prompt ":"b"}'),
        ("a.json", b'{"prompt":"a","answer":"007"}\n{"prompt":"b","answer":"NA"}\n'),
        ("a.json", b'\xef\xbb\xbf\r\n [{"prompt":"a","answer":"007"},\r\n{"prompt":"b","answer":"NA"}]'),
    ],
)
def test_files_as_people_save_them(tmp_path, name, content):
    assert load_bytes(tmp_path / name, content) == TWO_ROWS


def test_semicolons_leave_commas_in_cells(tmp_path):
    assert list(load_rows(save(tmp_path / "a.csv", ROWS, delimiter=";"))) == ROWS


def test_a_tsv_header_may_hold_commas(tmp_path):
    assert load_bytes(tmp_path / "a.tsv", b"prompt\tcost, in euros\na\t1,5\n")[0]["cost, in euros"] == "1,5"


def test_a_cell_may_be_longer_than_the_csv_modules_default_limit(tmp_path):
    rows = [{"prompt": "x" * 200_000}]
    assert list(load_rows(save(tmp_path / "a.csv", rows))) == rows


@pytest.mark.parametrize(
    ("name", "content"), [("a.txt", b'\xef\xbb\xbf007\r\n\r\n a,"b" \r\n'), ("a.json", b'["007", " a,\\"b\\" "]')]
)
def test_bare_text_goes_into_the_text_column(tmp_path, name, content):
    rows = load_bytes(tmp_path / name, content, text_column="question")
    assert rows == [{"question": "007"}, {"question": ' a,"b" '}]


def test_only_wanted_columns_change_case(tmp_path):
    source = save(tmp_path / "a.jsonl", [{"Final Answer": 1, " Level ": 2, "ID": 3, "id": 4}])
    assert load_rows(source, wanted=["final_answer"])[0] == {"final_answer": 1, "Level": 2, "ID": 3, "id": 4}


@pytest.mark.parametrize("streaming", [False, True])
def test_mixed_and_nested_values_keep_their_types_and_keys(tmp_path, streaming):
    chat = [{"role": "user", "content": "7"}, {"role": "assistant", "tool_calls": [{"arguments": {"x": 0.3}}]}]
    rows = [
        {"prompt": chat, "answer": 7, "info": {"a": 1}},
        {"prompt": "plain", "answer": "7", "info": {"b": None}},
        {"prompt": chat[:1], "answer": "1/2", "info": {}},
        {"prompt": "[1]", "answer": 0.3, "info": None},
        {"prompt": "null", "answer": 10**30, "info": {"a": "2024-01-02"}},
    ]
    source = save(tmp_path / "a.jsonl", [{"Prompt": row["prompt"], **dict(list(row.items())[1:])} for row in rows])
    loaded = load_rows(source, streaming=streaming, wanted=["prompt"])
    assert repr(list(loaded)) == repr(rows)
    assert sorted(map(repr, loaded.shuffle(seed=0))) == sorted(map(repr, rows))


def test_types_and_columns_may_change_late_in_a_file(tmp_path):
    early = {"answer": 7, "hint": None, "old": "x"}
    rows = load_rows(save(tmp_path / "a.jsonl", [early] * CHUNK_ROWS + [{"answer": "7", "hint": "h", "new": [1]}]))
    assert rows[0] == {**early, "new": None}
    assert rows[-1] == {"answer": "7", "hint": "h", "old": None, "new": [1]}


@pytest.mark.parametrize("streaming", [False, True])
def test_files_may_differ_in_types_that_json_lacks(tmp_path, streaming):
    values = [date(2024, 1, 2), datetime(2024, 1, 2, 3), Decimal("1.5"), Decimal("10.25"), {"bytes": b"x"}, b"y", None]
    for number, value in enumerate(values):
        save(tmp_path / f"{number}.parquet", [{"Answer": value}])
    save(tmp_path / "9.jsonl", [{"answer": "7"}, {"answer": [7]}])
    rows = load_rows(str(tmp_path / "*.*"), streaming=streaming, wanted=["answer"])
    assert repr([row["answer"] for row in rows]) == repr([*values, "7", [7]])


def test_any_json_column_comes_back_unchanged(tmp_path):
    scalars = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text()
    values = st.recursive(scalars, lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner), max_leaves=4)

    @settings(max_examples=40, deadline=None, database=None)
    @given(st.lists(values, min_size=1, max_size=4))
    def check(column):
        rows = [{"value": value} for value in column]
        assert repr(list(load_rows(save(tmp_path / "a.jsonl", rows)))) == repr(rows)

    check()


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", b'prompt,answer\n"a\nb",1\nc,1,000\n', "line 4: 3 cells, but the header on line 1 has 2"),
        ("a.csv", b"prompt,answer\na\n", "line 2: 1 cell"),
        ("a.csv", b'prompt,answer\na,1\n"b,2\nc,3\n', "line 3: unbalanced quotes"),
        ("a.csv", b"prompt,answer,\na,1,000\n", "line 2: '000' is in a column that the header does not name"),
        ("a.csv", b"prompt,answer\na,1\nprompt,answer\n", "line 3: the header appears again"),
        ("a.csv", b"prompt,prompt \na,b\n", "line 1: the column 'prompt' appears twice"),
        ("a.csv", b"prompt,Answer,ANSWER\na,1,2\n", "'Answer' and 'ANSWER' could both be 'answer'"),
        ("a.csv", b"prompt;answer,unit\na;1,2\n", "both ',' and ';'"),
        ("a.csv", "prompt\na\ncafé\n".encode("cp1252"), "line 3: not UTF-8"),
        ("a.csv", b"prompt,answer\n", "has no rows"),
        ("a.jsonl", b'{"prompt": "a"}\n\n{"prompt": "b', "line 3: invalid JSON"),
        ("a.jsonl", b'{"prompt": "a"}\n[1]\n', "line 2: expected an object"),
        ("a.jsonl", b'{"prompt": "a", "prompt": "b"}\n', "line 1: the key 'prompt' appears twice"),
        ("a.jsonl", b'{"prompt": "a"}\n{"prompt": ["\\ud83d"]}\n', "row 2: the escape .* half of a character"),
        ("a.json", b'[{"prompt": "a"},\n{"prompt": }]', "invalid JSON .*line 2"),
        ("a.json", b'[{"prompt": "a"}, 7]', "row 2: expected an object"),
        ("a.parquet", b"prompt\na\nbcdefg\n", "Parquet"),
        ("a.xlsx", b"PK", "unknown file type"),
        *[(f"a.{suffix}", b"", "has no rows") for suffix in ["jsonl", "json", "csv", "tsv", "txt"]],
    ],
)
def test_errors_name_file_row_and_cause(tmp_path, name, content, message):
    with pytest.raises(UsageError, match=f"{name}.*{message}"):
        load_bytes(tmp_path / name, content)


@pytest.mark.parametrize("source", ["missing.jsonl", "data/missing.csv", "./missing", "a/b/c"])
def test_a_missing_file_is_not_looked_for_on_the_hub(source):
    with pytest.raises(UsageError, match="no such file"):
        load_rows(source)


def test_an_unreachable_hub_name_says_so():
    with pytest.raises(UsageError, match="nobody/nothing: not a local path, and loading it from the hub failed"):
        load_rows("nobody/nothing")


@pytest.mark.parametrize("choice", [{"split": "test"}, {"subset": "main"}])
def test_a_file_has_no_splits_or_subsets(tmp_path, choice):
    with pytest.raises(UsageError, match=f"has no {next(iter(choice))}"):
        load_rows(save(tmp_path / "a.csv", ROWS), **choice)


def test_saved_folders(tmp_path):
    splits = {"train": datasets.Dataset.from_list(ROWS), "test": datasets.Dataset.from_list(TWO_ROWS)}
    splits["test"].save_to_disk(tmp_path / "one")
    datasets.DatasetDict(splits).save_to_disk(tmp_path / "both")
    assert list(load_rows(str(tmp_path / "one"))) == TWO_ROWS
    assert list(load_rows(str(tmp_path / "both"))) == ROWS
    assert list(load_rows(str(tmp_path / "both"), split="test", streaming=True)) == TWO_ROWS
    with pytest.raises(UsageError, match=r"no split 'dev'\. Its splits: train, test"):
        load_rows(str(tmp_path / "both"), split="dev")


# Arrow files take the route of a hub name: `datasets.load_dataset` reads them.
@pytest.mark.parametrize("suffix", ["csv", "parquet", "arrow"])
def test_a_repository_with_subsets_and_splits(tmp_path, suffix):
    configs = []
    for subset in ["main", "other"]:
        files = [{"split": split, "path": f"{subset}/{split}.{suffix}"} for split in ["train", "test"]]
        configs.append({"config_name": subset, "data_files": files})
        for file in files:
            save(tmp_path / "repo" / file["path"], [{"Prompt": f"{subset} {file['split']}", "answer": "007"}])
    (tmp_path / "repo/README.md").write_text(f"---\nconfigs: {json.dumps(configs)}\n---\n")
    source = str(tmp_path / "repo")
    for streaming in [False, True]:
        rows = load_rows(source, subset="other", split="test", streaming=streaming, wanted=["prompt"])
        assert list(rows) == [{"prompt": "other test", "answer": "007"}]
    with pytest.raises(UsageError, match=r"'nope' not found.*main"):
        load_rows(source, subset="nope")
    with pytest.raises(UsageError, match="no split 'dev'"):
        load_rows(source, subset="main", split="dev")


@pytest.mark.parametrize("names", [["a.jsonl", "b.jsonl", "c.csv"], ["train-1.parquet", "train-2.json"]])
def test_a_folder_with_rows_in_two_formats_is_refused(tmp_path, names):
    for name in names:
        save(tmp_path / "rows" / name, TWO_ROWS)
    with pytest.raises(UsageError, match=f"two formats, in {names[0]} and {names[-1]}"):
        load_rows(str(tmp_path / "rows"))


def test_notes_are_not_read_in_place_of_a_folders_rows(tmp_path):
    save(tmp_path / "rows/sums.csv", TWO_ROWS)
    for name in ("LICENSE.txt", "notes.txt"):
        (tmp_path / "rows" / name).write_text("Some words.")
    with pytest.raises(UsageError, match=r"two formats.*sums\.csv"):
        load_rows(str(tmp_path / "rows"))


def test_copies_notes_and_settings_beside_a_folders_rows_are_passed_over(tmp_path):
    for name in ("sums.parquet", "sums.csv"):
        save(tmp_path / "rows" / name, TWO_ROWS)
    (tmp_path / "rows/notes.txt").write_text("Some words.")
    (tmp_path / "rows/settings.json").write_text(json.dumps({"seed": 1}, indent=1))
    assert list(load_rows(str(tmp_path / "rows"))) == TWO_ROWS


def test_a_folder_that_names_no_splits_has_only_train(tmp_path):
    save(tmp_path / "rows.csv", ROWS[:1])
    with pytest.raises(UsageError, match=r"no split 'test'\. Its splits: train"):
        load_rows(str(tmp_path), split="test")


@pytest.mark.parametrize("in_folder", [False, True])
@pytest.mark.parametrize("suffix", ["jsonl", "csv", "parquet"])
def test_an_edit_is_seen_even_with_the_same_size_and_time(tmp_path, suffix, in_folder):
    path = tmp_path / f"repo/train.{suffix}"
    for answer in ["1", "2"]:
        save(path, [{"answer": answer}])
        os.utime(path, (0, 0))
        assert load_rows(str(path.parent if in_folder else path))[0] == {"answer": answer}
    assert not list(tmp_path.glob("cache/**/*.arrow"))


@pytest.mark.parametrize("suffix", ["jsonl", "csv", "parquet"])
def test_rows_are_not_held_in_memory(tmp_path, suffix):
    source = save(tmp_path / f"a.{suffix}", [{"Prompt": f"{n:0400}"} for n in range(5 * CHUNK_ROWS)])
    before = pa.total_allocated_bytes()
    rows = load_rows(source, wanted=["prompt"])
    assert pa.total_allocated_bytes() - before < rows.data.nbytes / 100
    assert rows[-1] == {"prompt": f"{5 * CHUNK_ROWS - 1:0400}"}
