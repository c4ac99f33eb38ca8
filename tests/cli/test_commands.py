import json
import subprocess
import sys
import types
from pathlib import Path

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from transformers import AutoModelForCausalLM

from llmrl import PPOTrainer, UsageError
from llmrl.cli import main
from llmrl.cli.arguments import config_class_for, parse
from llmrl.config import GRPOConfig, PPOConfig
from llmrl.references import is_reference, resolve
from llmrl.runs import settings_file
from tests.tiny import read_log, relative_error, spied_run

RECIPES = Path(__file__).parents[2] / "recipes"
REWARDS = """
def varied(completion_ids, answer):
    assert set(answer) <= {"007", "1,000"}
    return [sum(ids) % 7 for ids in completion_ids]

def flat(texts):
    return [0] * len(texts)
"""


@pytest.fixture
def options(tmp_path, monkeypatch, model_folder):
    monkeypatch.chdir(tmp_path)
    Path("rewards.py").write_text(REWARDS)
    Path("rows.csv").write_text("\ufeffQuestion; Answer\r\nA?;007\r\n\r\nB?;1,000\r\nC?;007\r\n", newline="")
    Path("run.yaml").write_text(
        f"\ufeffmodel: {model_folder}\ntrain_dataset: rows.csv\nreward_funcs: rewards.py:varied\n"
        "prompt_column: question\nmax_steps: 9\nmax_completion_length: 6\nprompts_per_step: 2\n"
        "learning_rate: 1e-2\noutput_dir: run\nprecision: fp32\n"
    )
    return ["--config", "run.yaml", "--max_steps", "2"]


@pytest.mark.parametrize(
    ("command", "more"), [("grpo", ["--preset", "dapo"]), ("ppo", ["--use_peft", "--lam", "adaptive"])]
)
def test_train_then_repeat_resume_evaluate_and_report(options, model_folder, capsys, command, more):
    assert main([command, *options, *more, "--eval_size", "1"]) == 0
    assert ("Preset dapo: " in capsys.readouterr().out) == (command == "grpo")
    assert main([command, *options, *more]) == 2
    assert main([command, "--config", "run/config.yaml", "--output_dir", "again"]) == 0
    assert [step["loss"] for step in read_log("again")] == [step["loss"] for step in read_log("run")]
    assert main([command, "--config", "run/config.yaml", "--max_steps", "3", "--resume_from_checkpoint"]) == 0

    scoring = ["--model", "run/final", "--baseline", model_folder, "--output", "scores.json"]
    assert main(["eval", "--config", "run/config.yaml", *scoring]) == 0
    scores = json.loads(Path("scores.json").read_text())
    scores["samples"] = scores.pop("prompts")
    logged = read_log("run", "evaluations")[-1]
    assert [number for _, number, _ in logged.pop("held_out")] == [sample["row"] for sample in scores["samples"]]
    assert len(scores["samples"]) == 1 and {"step": 3, **scores} == logged
    assert main(["report", "run", "again", "-o", "page.html"]) == 0
    assert read_log("run", "completions")[-1]["prompt"] in Path("page.html").read_text()


def test_eval_takes_a_runs_folder_from_anywhere_and_keeps_every_reply(options, monkeypatch, capsys):
    main(["grpo", *options, "--eval_size", "2"])
    logged = read_log("run", "evaluations")[-1]
    monkeypatch.chdir("run")
    Path("rewards.py").write_text("raise AssertionError")
    assert main(["eval", "."]) == main(["eval", ".", "--eval_size", "1"]) == 0
    results = json.loads(Path("eval-1.json").read_text())
    replies = [reply for prompt in results["prompts"] for reply in prompt["completions"]]
    assert {prompt["prompt"] for prompt in results["prompts"]} < {"A?", "B?", "C?"}
    assert sum(reply["reward"] for reply in replies) / 2 == results["eval_reward"] == logged["eval_reward"]
    assert [reply["turns"][0]["role"] for reply in replies] == ["assistant"] * 2
    assert json.loads(Path("eval-2.json").read_text())["eval_prompts"] == 1
    assert main(["eval", "final"]) == 2
    assert "not a run's folder" in capsys.readouterr().err


def test_eval_never_takes_trained_rows_for_held_out_ones(options, capsys):
    def scored(*flags):
        assert main(["eval", "run", "--output", "scores.json", *flags]) == 0
        return [prompt["prompt"] for prompt in json.loads(Path("scores.json").read_text())["prompts"]]

    Path("rows.csv").write_text("question,answer\n" + "".join(f"{number}?,007\n" for number in range(40)))
    main(["grpo", *options, "--eval_size", "6"])
    held_out = scored()
    assert (scored("--eval_size", "3"), scored("--eval_size", "20")) == (held_out[:3], held_out)
    Path("rows.csv").write_text("question,answer,note\n" + "".join(f"{number}?,007,new\n" for number in range(55)))
    assert scored() == held_out
    Path("rows.csv").write_text("question,answer\n" + "".join(f"{39 - number}?,007\n" for number in range(40)))
    assert main(["eval", "run"]) == 2
    assert "no longer has the run's held-out rows" in capsys.readouterr().err
    main(["grpo", *options, "--overwrite_output_dir"])
    assert main(["eval", "run", "--eval_size", "3"]) == 2
    assert "held out no rows" in capsys.readouterr().err


def test_eval_prints_and_writes_only_on_the_first_rank(options, monkeypatch, capsys):
    monkeypatch.setattr(
        "llmrl.cli.eval.Ranks", types.SimpleNamespace(join=lambda: types.SimpleNamespace(is_main=False))
    )
    assert main(["eval", *options, "--eval_size", "1", "--output", "scores.json"]) == 0
    assert not capsys.readouterr().out and not Path("scores.json").exists()


def test_export_merges_an_adapter(options):
    main(["grpo", *options, "--use_peft"])
    assert main(["export", "run", "merged"]) == 0
    ids = torch.tensor([[5, 60, 7, 80]])
    adapted = AutoPeftModelForCausalLM.from_pretrained("run/final")
    merged = AutoModelForCausalLM.from_pretrained("merged")(ids).logits
    assert relative_error(merged, adapted(ids).logits) < 1e-4
    with adapted.disable_adapter():
        assert relative_error(merged, adapted(ids).logits) > 1e-2
    assert not Path("merged/adapter_config.json").exists()
    assert main(["export", "run", "merged"]) == 2


def test_export_writes_nothing_when_the_merge_is_wrong(options, monkeypatch):
    main(["grpo", *options, "--use_peft"])
    monkeypatch.setattr("peft.tuners.lora.layer.Linear.merge", lambda *args, **kwargs: None)
    assert main(["export", "run", "merged"]) == 1
    assert not Path("merged").exists()


@pytest.mark.parametrize(
    ("more", "code", "words"),
    [
        (["--all_rows"], 0, "100% of groups have rewards that differ"),
        (["--critic", "separate"], 0, "log-probabilities differ by"),
        (["--reward_funcs", "rewards.py:flat"], 1, "no signal"),
        (["--reward_funcs", "[rewards.py:varied, exact_match_reward]"], 0, "exact_match_reward accepts 3 of 3"),
        (["--reward_funcs", "[rewards.py:varied, multiple_choice_reward]"], 1, "accepts 0 of 3"),
    ],
)
def test_check(options, capsys, more, code, words):
    assert main(["check", *options, *more]) == code
    assert words in capsys.readouterr().out
    assert not Path("run").exists()


@pytest.mark.parametrize(
    ("more", "words"),
    [
        (["--max_step", "1"], "Did you mean max_steps"),
        (["--model_init_kwargs.revision", "main"], "Unknown option model_init_kwargs.revision"),
        (["--beta", "lots"], "beta must be float"),
        (["--beta=-1"], "at least 0"),
        (["--per_device_train_batch_size", "1"], "prompts_per_step"),
        (["--config", "nowhere.yaml"], "Cannot read nowhere.yaml"),
        (["--train_dataset", "nowhere.jsonl"], "no such file"),
        (["--train_dataset", "\x1b[2J.jsonl"], r"\x1b[2J.jsonl: no such file"),
        (["--report_to", "mlflow"], "tensorboard"),
    ],
)
def test_mistakes_get_one_line(options, capsys, more, words):
    assert main(["grpo", *options, *more]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert words in line


@pytest.mark.parametrize("command", ["grpo", "ppo", "eval", "check"])
def test_an_unknown_option_points_to_its_own_commands_help(command, capsys):
    assert main([command, "--nonsense", "1"]) == 2
    assert f"`llmrl {command} --help`" in capsys.readouterr().err


def test_a_trainer_says_where_an_unknown_argument_belongs():
    with pytest.raises(UsageError, match=r"(?s)llmrl ppo --help.*beta .* set it in PPOConfig"):
        PPOTrainer("unread", nonsense=1, beta=0.1)


def test_every_mistake_is_listed_at_once(options, capsys):
    Path("run.yaml").write_text("top_k: 5\nseed: many\n")
    assert main(["grpo", *options, "--max_step", "1", "--beta", "lots", "--epsilon", "7"]) == 2
    assert capsys.readouterr().err.count("\n- ") == 5


@pytest.mark.parametrize("text", ["seed: 1\nbeta: 0\nseed: 2\n", "chat_template_kwargs: {seed: 1,\n\n  seed: 2}\n"])
def test_an_option_that_is_set_twice_is_refused(tmp_path, text):
    (tmp_path / "run.yaml").write_text(text)
    with pytest.raises(UsageError, match="seed is set twice, on lines 1 and 3"):
        parse("grpo", "", GRPOConfig, {}, ["--config", str(tmp_path / "run.yaml")])


def test_a_stop_string_in_brackets_never_loses_them():
    with pytest.raises(UsageError, match="a list or a text") as refusal:
        parse("grpo", "", GRPOConfig, {}, ["--stop_strings", "[/INST]"])
    advised = str(refusal.value).split("'")[1]
    assert parse("grpo", "", GRPOConfig, {}, ["--stop_strings", advised])[1].stop_strings == ["[/INST]"]


def test_a_pasted_no_break_space_parts_option_and_value(tmp_path):
    (tmp_path / "run.yaml").write_text("seed:\u00a07\nsystem_prompt: |-\n  Say:\u00a0yes\n", encoding="utf-8")
    _, config = parse("grpo", "", GRPOConfig, {}, ["--config", str(tmp_path / "run.yaml")])
    assert (config.seed, config.system_prompt) == (7, "Say:\u00a0yes")


@pytest.mark.parametrize("text", ["Answer: briefly", "[think] first", "007", "{question}", "yes", "# Task"])
def test_text_options_stay_text(text):
    _, config = parse("grpo", "", GRPOConfig, {}, ["--system_prompt", text])
    assert config.system_prompt == text


def test_values_inside_an_option_keep_their_types(tmp_path):
    texts = {"revision": "1234567", "commit": "12e3456", "persona": "Role: tutor", "tools": "no"}
    mixture = {"a": {"system_prompt": "Role: tutor"}}
    flags = ["--chat_template_kwargs", json.dumps(texts), "--train_dataset", json.dumps(mixture)]
    settings_file.write(tmp_path, {"chat_template_kwargs": texts, "train_dataset": mixture})
    for argv in (flags, ["--config", str(tmp_path / "config.yaml")]):
        given, config = parse("grpo", "", GRPOConfig, {}, argv)
        assert (config.chat_template_kwargs, given["train_dataset"]) == (texts, mixture)

    (tmp_path / "run.yaml").write_text("run_name: 1e-5\nreward_funcs: {name: near, args: {tolerance: 1e-3}}\n")
    given, config = parse("grpo", "", GRPOConfig, {}, ["--config", str(tmp_path / "run.yaml")])
    assert (config.run_name, given["reward_funcs"]["args"]) == ("1e-5", {"tolerance": 0.001})


def test_help_and_typos_load_no_heavy_library():
    script = (
        "import contextlib, sys\nfrom llmrl.cli import main\n"
        "for command in 'grpo ppo eval check report export classic'.split():\n"
        "    for flag in ('--help', '--nonsense'):\n"
        "        with contextlib.suppress(SystemExit): main([command, flag])\n"
        "sys.exit(bool({'torch', 'transformers', 'datasets'} & set(sys.modules)))"
    )
    finished = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr
    assert "--cliprange_value" in finished.stdout


@pytest.mark.long
def test_accelerate_launch(options):
    launcher = [sys.executable, "-m", "accelerate.commands.launch", "--config_file", RECIPES / "accelerate/single.yaml"]
    subprocess.run([*launcher, "-m", "llmrl", "grpo", *options], check=True)
    assert len(read_log("run")) == 2


@pytest.mark.parametrize("recipe", sorted(RECIPES.glob("*.yaml")), ids=lambda path: path.stem)
def test_every_recipe_parses(recipe, monkeypatch):
    monkeypatch.chdir(RECIPES.parent)
    argv = ["--config", str(recipe)]
    given, config = parse("check", "", config_class_for(argv), {}, argv)
    assert isinstance(config, PPOConfig) == recipe.stem.endswith("_ppo")
    named = [name for value in given.values() for name in (value if isinstance(value, list) else [value])]
    assert all(callable(resolve(name)) for name in named if is_reference(name))


def test_lists_may_be_typed_as_several_values():
    flags = ["--reward_funcs", "a", "b.py:c", "--reward_weights", "1", "-0.5", "--stop_strings", "</answer>"]
    given, config = parse("grpo", "", GRPOConfig, {}, [*flags, "--lora_target_modules", "q_proj", "v_proj"])
    assert (given["reward_funcs"], config.reward_weights) == (["a", "b.py:c"], [1, -0.5])
    assert (config.stop_strings, config.lora_target_modules) == (["</answer>"], ["q_proj", "v_proj"])


def test_a_preset_flag_wins_over_a_runs_resolved_config(options):
    main(["grpo", *options, "--preset", "grpo"])
    _, config = parse("grpo", "", GRPOConfig, {}, ["--config", "run/config.yaml", "--preset", "dr_grpo"])
    assert (config.normalizer, config.beta) == ("constant", 0)


def test_a_config_never_points_at_a_script_that_would_train_again(tmp_path, monkeypatch, capsys):
    script = types.ModuleType("__main__")
    script.__file__ = tmp_path / "train.py"
    script.__file__.write_text("def judge(texts):\n    return [len(text) for text in texts]\n")
    exec(script.__file__.read_text(), vars(script))
    monkeypatch.setitem(sys.modules, "__main__", script)
    spied_run(tmp_path / "run", rewards=script.judge)
    assert main(["eval", "--config", str(tmp_path / "run/config.yaml")]) == 2
    assert "reward_funcs was passed in Python" in capsys.readouterr().err
