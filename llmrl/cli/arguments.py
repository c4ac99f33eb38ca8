"""A run's options from a YAML file and flags, without importing torch."""

import argparse
import glob
import json
import re
from collections.abc import Callable
from dataclasses import fields
from pathlib import Path
from typing import Any

import yaml
from jsonargparse import ArgumentError, ArgumentParser

from llmrl.config import GRPOConfig, PPOConfig, TrainingConfig
from llmrl.config.options import bad_values, declared_types, refuse, type_name, unknown_names
from llmrl.errors import UsageError
from llmrl.redaction import HIDDEN
from llmrl.runs.settings_file import Loader, is_resolved

RewardSpec = str | dict[str, Any]
Extra = dict[str, tuple[Any, str]]

INPUTS: Extra = {
    "model": (str, "A hub name or a folder, with or without an adapter."),
    "reward_funcs": (
        list[RewardSpec] | dict[str, Any] | str | None,
        "A built-in, file.py:function, module:function or a reward model; {name: ..., args: {...}}; or several.",
    ),
    "train_dataset": (
        list[str] | dict[str, dict[str, Any]] | str | None,
        "Data files or a glob, a dataset folder, a hub name, or file.py:function that makes the rows. Or several "
        "datasets, each with its settings under its name.",
    ),
    "eval_dataset": (list[str] | dict[str, Any] | str | None, "Held-out prompts, in the same forms."),
    "tools": (
        list[str | list[Any]] | str | None,
        "Functions that the model may call, each as file.py:function or as [a JSON schema, file.py:function].",
    ),
    "environment_factory": (dict[str, str] | str | None, "Makes each episode's environment: file.py:Class."),
    "agent": (str | None, "A program that runs each episode through an OpenAI client: file.py:function."),
    "advantage_func": (str | None, "Your own advantages for each group, as file.py:function."),
    "loss_func": (str | None, "Your own loss term for each token, as file.py:function."),
    "teacher_model": (
        str | None,
        "A frozen model to distil from, with the same vocabulary. Rewards are then optional.",
    ),
}
# An evaluation has no use for these.
TRAINING_ONLY = ("advantage_func", "loss_func")
_NO_PATHS = {"args", "columns", "parameters", *(field.name for field in fields(TrainingConfig))}


# Unquoted text, and then a # that does not look like a comment's: those follow a full stop or two spaces.
_CUT_PROMPT = re.compile(
    rb"""(?m)^(?:\xef\xbb\xbf)? *(system_prompt|prompt_template):(?! +(?:["'|>]|null\b))"""
    rb"""(?:[^#\n]* #(?:[^\s]|[^\n]*\{\w+\})|[^#\n]*[^\s.!?:}] #)"""
)


def _read_yaml(path: str) -> dict[str, Any]:
    try:
        # A line pasted from a web page may have a no-break space after its colon.
        content = re.sub(rb"(?m)^(\w+:)\xc2\xa0", rb"\1 ", Path(path).read_bytes())
        settings, with_exponents = yaml.safe_load(content) or {}, yaml.load(content, Loader)
    except (OSError, yaml.YAMLError) as error:
        raise UsageError(f"Cannot read {path}: {error}") from error
    if not isinstance(settings, dict):
        raise UsageError(f"{path} must hold lines of the form `option: value`.")
    if cut := _CUT_PROMPT.search(content):
        raise UsageError(
            f"{path}: YAML takes the # in {cut[1].decode()} for the start of a comment. Put the text in single quotes, "
            "or the comment on a line of its own."
        )
    # An option's own type says whether 1e-5 is a number. What lies inside one has no type.
    return {
        str(name): with_exponents[name] if isinstance(value, dict | list) else value for name, value in settings.items()
    }


def _split_config(argv: list[str]) -> tuple[dict[str, Any], list[str]]:
    finder = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    finder.add_argument("--config")
    found, flags = finder.parse_known_args(argv)
    return _read_yaml(found.config) if found.config else {}, flags


def _rooted(value: Any, folder: Path) -> Any:
    """With each path, glob and file.py:name that is found in `folder` made absolute."""
    if isinstance(value, list):
        return [_rooted(item, folder) for item in value]
    if isinstance(value, dict):
        return {name: item if name in _NO_PATHS else _rooted(item, folder) for name, item in value.items()}
    if not isinstance(value, str) or not value:
        return value
    return str(folder / value) if glob.glob(re.sub(r"(?<=\.py):[\w.]+$", "", value), root_dir=folder) else value


def _text_or_null(value: Any) -> Any:
    """Takes a flag's text as it is. Read as YAML, a prompt that starts with # would be a comment."""
    return None if value == "null" else value


# Where a dict's values have the type Any, the parser reads each text among them as YAML once more.
_PARSED_AS: dict[Any, Any] = {
    str | None: _text_or_null,
    dict[str, Any] | None: dict | None,
    INPUTS["train_dataset"][0]: list[str] | dict[str, dict] | str | None,
}


def _flag_names(flags: list[str]) -> list[str]:
    return [match[1] for flag in flags if (match := re.match(r"--(\w[^=\s]*)", flag)) and match[1] != "help"]


def _grouped(flags: list[str], options: Extra) -> list[list[str]]:
    """Each flag with its value. Lets `--option a b` stand for `--option '[a, b]'`."""
    groups: list[list[str]] = []
    for flag in flags:
        if flag.startswith("--") or not groups:
            groups.append([])
        groups[-1].append(flag)
    joined = []
    for flag, *values in groups:
        if flag == "--stop_strings" and len(values) == 1 and re.fullmatch(r"\[/?\w+\]", text := values[0]):
            raise UsageError(f"--stop_strings {text} may be a list or a text. Write '[\"{text}\"]' or {text[1:-1]}.")
        kinds = type_name(options.get(flag[2:], (str,))[0]).split(" | ")
        bare = (
            len(values) == 1 and "str" not in kinds and values[0] != "null" and not re.fullmatch(r"\[.*\]", values[0])
        )
        if any(kind.startswith("list") for kind in kinds) and (len(values) > 1 or bare):
            values = [f"[{', '.join(values)}]" if "list[float]" in kinds else json.dumps(values)]
        joined.append([flag, *values])
    return joined


def _for_evaluation(settings: dict[str, Any], flagged: list[str]) -> dict[str, Any]:
    """Without the inputs that it has no use for, and which may be gone. Greedy replies with rewards need no teacher."""
    given = {*flagged, *(name for name, value in settings.items() if value)}
    idle_teacher = ["teacher_model"] if "reward_funcs" in given and "eval_temperature" not in given else []
    return {
        name: value for name, value in settings.items() if name not in ("peft_config", *TRAINING_ONLY, *idle_teacher)
    }


def config_class_for(argv: list[str]) -> type[TrainingConfig]:
    """PPO's where the options include one that only PPO has, such as `critic`, and otherwise GRPO's."""
    settings, flags = _split_config(argv)
    only_ppo = {field.name for field in fields(PPOConfig)} - {field.name for field in fields(GRPOConfig)}
    return PPOConfig if only_ppo & {*settings, *_flag_names(flags)} else GRPOConfig


def held_out_by_run(argv: list[str]) -> int | None:
    """The `eval_size` of the run that wrote the file, whatever the flags say. None if no run did."""
    settings, _ = _split_config(argv)
    return (settings.get("eval_size") or 0) if is_resolved(settings) else None


def parse(
    command: str,
    description: str,
    config_class: type[TrainingConfig],
    extra: Extra,
    argv: list[str],
    paths_from: Path | None = None,
) -> tuple[dict[str, Any], Any]:
    """The inputs and `extra` options by name, and the config. Flags win over the file, and both over a preset.

    The file's inputs are looked for in `paths_from` first.
    """
    own = INPUTS | extra
    kinds = declared_types(config_class)
    options = own | {
        field.name: (kinds[field.name], f"{field.metadata['help']} (default: {yaml.safe_dump([field.default])[2:-1]})")
        for field in fields(config_class)
    }
    settings, flags = _split_config(argv)
    if paths_from is not None:
        settings |= {name: _rooted(settings[name], paths_from) for name in INPUTS if name in settings}
    flagged = _flag_names(flags)
    if command == "eval":
        settings = _for_evaluation(settings, flagged)
    for name, value in settings.items():
        if ", passed in Python>" in str(value) and name not in flagged:
            advice = "Give it as a flag" if name in options else "Describe it with use_peft and the lora_ options"
            raise UsageError(f"The run's {name} was passed in Python, so its config cannot name it. {advice}.")
        if HIDDEN in str(value) and name not in flagged:
            raise UsageError(f"The run's {name} held a key or password, which is never saved. Give it as a flag.")
    settings.pop("peft_config", None)
    if is_resolved(settings):
        settings.pop("overwrite_output_dir", None)  # Format 1 saved that consent.
    problems = unknown_names([*settings, *flagged], options, f"llmrl {command}")
    settings = {name: value for name, value in settings.items() if name in options}
    groups = [group for group in _grouped(flags, options) if {*_flag_names(group[:1])} <= options.keys()]

    parser = ArgumentParser(
        prog=f"llmrl {command}",
        usage="%(prog)s [--config FILE] [--OPTION VALUE ...]",
        description=description,
        formatter_class=argparse.HelpFormatter,
        exit_on_error=False,
    )
    parser.add_argument("--config", metavar="FILE", default=argparse.SUPPRESS, help="A YAML file of these options.")
    for name, (kind, help) in options.items():
        bare: dict[str, Any] = {"nargs": "?", "const": True} if kind is bool or name == "resume_from_checkpoint" else {}
        metavar = "VALUE" if name in own else re.sub(r" |\[.*\]", "", type_name(kind))
        kind = _PARSED_AS.get(kind, kind)
        parser.add_argument(f"--{name}", type=kind, default=argparse.SUPPRESS, help=help, metavar=metavar, **bare)

    def read(method: Callable[..., Any], parts: list[Any]) -> dict[str, Any]:
        """One option at a time, since jsonargparse stops at the first fault."""
        found: dict[str, Any] = {}
        for part in parts:
            try:
                found |= method(part, defaults=False).as_dict()
            except ArgumentError as error:
                problems.append(_shorten(str(error), options))
        return found

    typed = read(parser.parse_args, groups)
    filed = read(parser.parse_object, [{name: value} for name, value in settings.items()])
    # A preset among the flags is a flag for each of its settings.
    presets = config_class.presets
    replaced = (
        {*presets.get(typed["preset"], ()), *presets.get(filed.get("preset", ""), ())} if "preset" in typed else ()
    )
    values = {name: value for name, value in filed.items() if name not in replaced} | typed
    refuse([*problems, *bad_values(config_class, values)])
    given = {name: values.pop(name, None) for name in own}
    return given, config_class(**values)


def _shorten(message: str, options: Extra) -> str:
    """jsonargparse explains a wrong type once for each member of a union."""
    name, value = re.search(r'key "(\w+)"', message), re.search(r"(?:Given|Got) value: (.*)", message)
    if not (name and value):
        return message
    return f"{name[1]} must be {type_name(options[name[1]][0])}, not {value[1]}."
