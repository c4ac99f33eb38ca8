"""Data as people have it gives the same tasks as clean data."""

import bz2
import csv
import gzip
import json
import lzma
from compression import zstd

import datasets
import pandas as pd
import pytest

from llmrl import GRPOConfig, UsageError
from llmrl.cli.arguments import parse
from llmrl.data.layouts import parsed_cell
from llmrl.data.templates import filled
from llmrl.rewards.loading import load_rewards
from llmrl.rewards.scoring import Scorer
from llmrl.trainers.cheats import written_reply
from llmrl.trainers.inputs import Inputs
from llmrl.types import Task
from tests.tiny import make_tokenizer, spied_run

PAIRS = [("What is 2, doubled?", "4"), ('Say "hi"\nnow', "007")]
CLEAN = [{"prompt": [{"role": "user", "content": question}], "answer": answer} for question, answer in PAIRS]
TEXT = [{"prompt": question, "answer": answer} for question, answer in PAIRS]


@pytest.fixture
def read(model_folder):
    def tasks(source, reward="exact_match_reward", **options):
        inputs = Inputs(model_folder, GRPOConfig(max_completion_length=4, **options), reward)
        return [(task.prompt, task.rendered, task.columns.get("answer")) for task in inputs.eval_tasks(source)]

    return tasks


def turns(question, answer):
    return [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]


def parts(text):
    return [{"type": "text", "text": text[:3]}, {"type": "text", "text": text[3:], "image": None}]


LAYOUTS = {
    "fine-tuning": lambda q, a: {"messages": turns(q, a)},
    "typed parts": lambda q, a: {"messages": turns(parts(q), parts(a))},
    "ShareGPT": lambda q, a: {"conversations": [{"from": "human", "value": q}, {"from": "gpt", "value": a}]},
    "typed roles": lambda q, a: {"messages": [{"role": "User ", "content": q}, {"role": "ASSISTANT", "content": a}]},
    "two last turns": lambda q, a: {"messages": [*turns(q, a), turns(q, a)[1]]},
    "verl": lambda q, a: {"prompt": turns(q, a)[:1], "reward_model": {"style": "rule", "ground_truth": a}},
    "with its own answer": lambda q, a: {"messages": turns(q, "Working..."), "answer": a},
}


def as_json_cells(rows, path):
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows({k: v if isinstance(v, str) else json.dumps(v) for k, v in row.items()} for row in rows)


def through_parquet_to_csv(rows, path):
    pd.DataFrame(rows).to_parquet(path.with_suffix(".parquet"))
    pd.read_parquet(path.with_suffix(".parquet")).to_csv(path)


WRITERS = {
    "a.jsonl": lambda rows, path: pd.DataFrame(rows).to_json(path, orient="records", lines=True),
    "a.parquet": lambda rows, path: pd.DataFrame(rows).to_parquet(path),
    "json.csv": as_json_cells,
    "repr.csv": lambda rows, path: pd.DataFrame(rows).to_csv(path),
    "numpy.csv": through_parquet_to_csv,
}


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_other_layouts_give_our_own_tasks(read, tmp_path, layout, name):
    WRITERS[name]([LAYOUTS[layout](*pair) for pair in PAIRS], tmp_path / name)
    if (layout, name) == ("typed parts", "numpy.csv"):
        with pytest.raises(UsageError, match="row 1: The prompt starts like a list of messages"):
            read(tmp_path / name)
    else:
        assert read(tmp_path / name) == read(CLEAN)


def test_a_list_of_texts_that_numpy_has_printed_keeps_its_items(tmp_path):
    choices = ["Paris", "it's", "a \"b\" 'c' } {", "", "long " * 20, "back\\"]
    through_parquet_to_csv([{"choices": choices}], tmp_path / "a.csv")
    assert parsed_cell(pd.read_csv(tmp_path / "a.csv")["choices"][0]) == parsed_cell(repr(choices)) == choices


def test_a_row_gets_its_own_gold_among_rows_that_have_an_answer_column(read):
    assert read([{"messages": turns(*pair), "answer": None} for pair in PAIRS]) == read(CLEAN)


def test_rows_with_a_prompt_beside_rows_with_a_conversation(read, tmp_path):
    (tmp_path / "a.jsonl").write_text(json.dumps(CLEAN[0]))
    (tmp_path / "b.jsonl").write_text(json.dumps({"messages": turns(*PAIRS[1])}))
    assert read(str(tmp_path / "*.jsonl")) == read(CLEAN)


@pytest.mark.parametrize("kind", ["torch", "numpy", "pandas"])
def test_a_datasets_format_changes_no_value(read, tmp_path, kind):
    rows = [row | {"answer": answer} for row, answer in zip(CLEAN, [16777217.1, None])]
    dataset = datasets.Dataset.from_list(rows).with_format(kind)
    dataset.save_to_disk(tmp_path / "saved")
    for source in (dataset, dataset.to_iterable_dataset().with_format(kind), tmp_path / "saved"):
        assert repr(read(source, eval_size=2)) == repr(read(rows))


def test_a_pandas_frame(read, tmp_path):
    rows = [{"prompt": turns(parts(q), "")[:1], "answer": a} for q, a in zip(["Why so?", "How so?"], [2.5, None])]
    pd.DataFrame(rows, index=[7, 3]).to_parquet(tmp_path / "a.parquet")
    assert read(pd.read_parquet(tmp_path / "a.parquet")) == read(rows)


def test_sharegpts_system_column(read):
    assert read([LAYOUTS["ShareGPT"](*PAIRS[0]) | {"system": "Be brief."}]) == read(
        CLEAN[:1], system_prompt="Be brief."
    )


def test_sharegpts_closing_function_call_is_gold_and_stays_out_of_the_prompt(read):
    call = '{"name": "clock", "arguments": {}}'
    row = {"conversations": [{"from": "human", "value": "Time?"}, {"from": "function_call", "value": call}]}
    assert read([row]) == read([{"messages": turns("Time?", call)}])


@pytest.mark.parametrize("content", [None, float("nan")])
def test_a_question_without_content_is_an_error(read, content):
    with pytest.raises(UsageError, match="row 1: A user message has no content"):
        read([{"messages": turns(content, "4")}])


def test_a_chat_is_no_field_of_a_template(read):
    with pytest.raises(UsageError, match="'messages' holds a chat"):
        read([LAYOUTS["fine-tuning"](*PAIRS[0])], prompt_template="Solve: {messages}")


def test_a_last_reply_is_gold_unless_the_column_holds_prompts(read):
    assert read([{"chosen": turns(*pair)} for pair in PAIRS], prompt_column="chosen") == read(CLEAN)
    ((_, rendered, _),) = read([{"prompt": turns("Hi", "Well,"), "answer": "x"}])
    assert rendered.endswith("a:Well,")


@pytest.mark.parametrize("text", ["[1, 2] is a list", '[{"name": "Ann"}]', '{"role": "user"}'])
def test_text_that_only_looks_like_json_stays_text(read, text):
    assert read([{"prompt": text, "answer": ""}])[0][0] == text


@pytest.mark.parametrize(("suffix", "module"), [("gz", gzip), ("zst", zstd), ("bz2", bz2), ("xz", lzma)])
def test_compressed_files(read, tmp_path, suffix, module):
    packed = module.compress("".join(json.dumps(row) + "\n" for row in TEXT).encode())
    (path := tmp_path / f"a.jsonl.{suffix}").write_bytes(packed)
    assert read(path) == read(TEXT)
    path.write_bytes(packed[:-9])
    with pytest.raises(UsageError, match="damaged or cut short"):
        read(path)


def test_globs_and_lists_of_files(read, tmp_path):
    (tmp_path / "part-10.jsonl").write_text(json.dumps(TEXT[1]))
    (tmp_path / "part-2.csv").write_text('Prompt,Answer\n"What is 2, doubled?",4\n')
    listed = [tmp_path / "part-2.csv", str(tmp_path / "part-1*.jsonl")]
    assert read(str(tmp_path / "part-*")) == read(listed) == read(TEXT)
    for source, message in (
        (str(tmp_path / "*.tsv"), "nor any that matches"),
        ([*listed, "b.csv"], "b.csv: no such file"),
    ):
        with pytest.raises(UsageError, match=message):
            read(source)
    given, _ = parse("grpo", "", GRPOConfig, {}, ["--train_dataset", "a.csv", "b.csv", "--eval_dataset", "*[12].csv"])
    assert (given["train_dataset"], given["eval_dataset"]) == (["a.csv", "b.csv"], "*[12].csv")


@pytest.mark.parametrize(
    "title", ["Quiz, week 3\n", "Quiz,\n,\n", 'The "hard" ones\nExported 2024-01-02; by Ann\n\n', "sep=,\n"]
)
def test_a_title_above_the_header(read, tmp_path, title):
    (tmp_path / "a.csv").write_text(title + pd.DataFrame(TEXT).to_csv(index=False))
    assert read(tmp_path / "a.csv") == read(TEXT)


def test_rows_are_never_taken_for_a_title(read, tmp_path):
    (tmp_path / "a.csv").write_text("word,meaning\ncue,hint\nprompt,quick\nslow,late\n")
    with pytest.raises(UsageError, match="no column 'prompt', only 'word'"):
        read(tmp_path / "a.csv", "length_reward")


ROW = {"Question Text": "Why?", "choices": ["a", "b"], "meta": '{"n": 2.5}', "Price (USD)": 3, "answer": "b"}


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("{Question Text} {choices[0]} or {choices[-1]}", "Why? a or b"),
        (r"{ answer } \frac{{{answer}}}{2}", r"b \frac{b}{2}"),
        ("{meta.n:.2f} {meta['n']} {meta[n]} {Price (USD)}", "2.50 2.5 2.5 3"),
        (r"\boxed{} \boxed{answer} \frac{a}{b} \n{answer}", r"\boxed{} \boxed{answer} \frac{a}{b} \nb"),
        ('{"answer": 1} {1, 2} {{your answer}} {{}}', '{"answer": 1} {1, 2} {your answer} {}'),
    ],
)
def test_template_fields(template, expected):
    assert filled(template, ROW) == expected


@pytest.mark.parametrize(
    "template",
    ["{Question Txt}", "{choices[2]}", "{meta.m}", "{answer[0]}", "{options[0]}", "{answer!r}", "{Price (EUR)}"],
)
def test_a_field_that_cannot_be_filled_is_an_error(template):
    with pytest.raises(UsageError, match=r"no column|Cannot fill"):
        filled(template, ROW)


@pytest.mark.parametrize("form", [".2f", "05", "06d", ",", ",d", "+", "%", ">6", "*^9"])
def test_a_number_is_formatted_alike_from_json_and_csv(form):
    assert [filled(f"{{n:{form}}}", {"n": n}) for n in (1200, "1200")] == [format(1200, form)] * 2


def test_text_keeps_its_own_formats_and_nan_is_no_value():
    assert filled("{n:>4} {n:.2} {a:b} {n: 1}", {"n": "007"}) == " 007 00 {a:b} {n: 1}"
    with pytest.raises(UsageError, match="has no value"):
        filled("{n}", {"n": float("nan")})


def parse_yaml(tmp_path, line):
    (tmp_path / "run.yaml").write_text(line + "\n")
    return parse("grpo", "", GRPOConfig, {}, ["--config", str(tmp_path / "run.yaml")])[1]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (r'system_prompt: "Use \boxed{}."', "control character"),
        (r'prompt_template: "{q} as \frac{a}{b}"', "control character"),
        (r'system_prompt: "Use \text{words}"', "control character"),
        ("system_prompt: Reply with #### and the number", "start of a comment"),
        ("system_prompt: Be brief. #### comes last", "start of a comment"),
        ("system_prompt: End with # and the number", "start of a comment"),
        ("prompt_template: Solve. # Task {question}", "start of a comment"),
    ],
)
def test_text_that_yaml_would_change_is_an_error(tmp_path, line, message):
    with pytest.raises(UsageError, match=message):
        parse_yaml(tmp_path, line)


@pytest.mark.parametrize(
    ("line", "text"),
    [
        (r"'Use \boxed{} or #### 1'", r"Use \boxed{} or #### 1"),
        ("Be brief  # a comment", "Be brief"),
        ("Write C#. # a comment", "Write C#."),
        (r'"One\n\ttwo"', "One\n\ttwo"),
    ],
)
def test_text_that_yaml_keeps(tmp_path, line, text):
    assert parse_yaml(tmp_path, f"system_prompt: {line}").system_prompt == text


def test_a_run_shows_its_first_prompt(tmp_path, capsys):
    spied_run(tmp_path, system_prompt="Be brief.")
    assert "'<bos>s:Be brief.<|end|>u:Say a:<|end|>a:'" in capsys.readouterr().out


@pytest.mark.parametrize(
    "extra",
    [
        {"image": "cats/1.png"},
        {"Images": ["a.JPG"]},
        {"image_1": "a.webp"},
        {"file_name": "a.png"},
        {"image_url": "https://x.example/7"},
    ],
)
def test_a_column_of_pictures_is_named_unless_it_is_used(read, extra):
    (name,) = extra
    with pytest.raises(UsageError, match=f"row 1: The column '{name}' holds images"):
        read([TEXT[0] | extra])
    assert read([TEXT[0] | extra], prompt_template=f"Name {{{name}}}")
    assert read([TEXT[0] | {name: "python:3.15"}]) == read(TEXT[:1])


def graded(texts, answer, **others):
    return [float(gold) for gold in answer]


def by_name(texts, column, **others):
    return [float(gold) for gold in others[column]]


def counting(texts, word):
    return [len(word)] * len(texts)


@pytest.mark.parametrize(
    ("reward", "expected"),
    [
        ({"name": graded, "args": {"answer": "solution"}}, 7),
        ({"name": graded, "columns": {"answer": "solution"}}, 7),
        ({"name": by_name, "args": {"column": "solution"}}, 7),
        ({"name": counting, "args": {"word": "four"}}, 4),
        ({"name": "regex_reward", "args": {"pattern": "solution"}}, 0),
    ],
)
def test_a_reward_can_be_pointed_at_any_column(tmp_path, reward, expected):
    trainer, _ = spied_run(tmp_path, rewards=reward, rows=[{"prompt": "a", "solution": "7", "answer": "1"}])
    assert trainer.state.log_history[0]["reward"] == expected


@pytest.mark.parametrize("place", ["args", "columns"])
def test_a_verifier_reads_the_column_that_it_is_pointed_at(read, place):
    (reward,) = load_rewards({"name": "math_reward", place: {"answer": "solution"}}, None)
    task = Task(1, "p", "p", (1,), {"solution": "85"})
    (score,), _ = Scorer([reward], 10, 0).score([(task, written_reply(task, "85", make_tokenizer()))], None)
    assert score.reward == 1
    with pytest.raises(UsageError, match="no column 'solution'"):
        read(TEXT, {"name": "math_reward", place: {"answer": "solution"}})
