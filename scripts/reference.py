"""Writes docs/reference.md from the source. A test fails if the page is out of date."""

import argparse
import inspect
import re
from annotationlib import Format
from dataclasses import fields
from pathlib import Path

import yaml

import llmrl
from llmrl import classic, rewards
from llmrl.classic.tabular.policy import TabularPolicy
from llmrl.cli import check, export, report
from llmrl.cli import classic as classic_command
from llmrl.cli import eval as eval_command
from llmrl.cli.arguments import INPUTS
from llmrl.cli.training import RESUMING
from llmrl.config import GRPOConfig, PPOConfig, TrainingConfig
from llmrl.config.mixture import PART_SETTINGS
from llmrl.config.options import declared_types, rules_of, type_name
from llmrl.trainers.trainer import Trainer

PAGE = Path(__file__).parents[1] / "docs/reference.md"
INTRODUCTION = """# Reference

Every option and public name. `python scripts/reference.py` writes this page from the source.

An option has the same name in Python, in YAML and as a flag. One that is marked * may change when a run resumes."""
# Other members serve llmrl's own modules. Each of these is described by its docstring.
MEMBERS = {
    "Episode": "text truncated num_actions error sequences",
    "GRPOTrainer": "train evaluate save_model push_to_hub hub_model_id add_callback accelerator end",
    "RolloutGenerator": "generate sync_weights",
    "Session": "sample episode logprobs teacher_logprobs measure forward_backward optim_step zero_grad save_model "
    "whole_model adopt_model",
    "MDP": "from_arrays from_env num_states transitions expected_rewards under",
    "Result": "value_of",
}
ATTRIBUTES = {
    "Episode": "prompt_ids completion_ids action_offsets logprobs messages finish temperature branches",
    "GRPOTrainer": "model processing_class args state",
    "RolloutGenerator": "model",
    "Session": "model processing_class args ranks",
}
INTERNAL_PARAMETERS = {"self", "unknown", "algorithm", "critic_only"}


def table(titles, rows):
    lines = [titles, ["---"] * len(titles), *rows]
    return "\n".join("| " + " | ".join(cell.replace("|", r"\|") for cell in line) + " |" for line in lines)


def names(items):
    return ", ".join(f"`{item}`" for item in items)


def as_yaml(value):
    return yaml.safe_dump([value], default_flow_style=True)[1:-2]


def allowed_values(config_class, field):
    bounds = "".join(f", {word} {bound}" for word, bound in rules_of(field).bounds.items())
    return f"`{type_name(declared_types(config_class)[field.name])}`{bounds}"


def option_row(config_class, field):
    rules = rules_of(field)
    name = f"`{field.name}`{'*' * rules.free_on_resume}"
    return name, allowed_values(config_class, field), f"`{as_yaml(field.default)}`", str(rules)


def input_tables():
    yield table(("Input", ""), [(f"`{name}`", text) for name, (_, text) in (INPUTS | RESUMING).items()])
    yield f"Each dataset of [a mixture](mixtures.md) takes {names(PART_SETTINGS)}."
    described = re.findall(r"(?m)^    (\w+): (.*)", inspect.cleandoc(Trainer.__doc__))
    yield table(("In Python only", ""), [(f"`{name}`", text) for name, text in described if name not in INPUTS])


def option_tables():
    """The shared options come under the comments that group them in the source."""
    titles = "Option", "Type", "Default", ""
    shared = {field.name: field for field in fields(TrainingConfig)}
    for title, body in re.findall(r"\n\n    # ([\w ,]+)\n(.*?)(?=\n\n)", inspect.getsource(TrainingConfig), re.DOTALL):
        own = re.findall(r"(?m)^    (\w+):", body)
        yield f"### {title}\n\n" + table(titles, [option_row(TrainingConfig, shared.pop(name)) for name in own])
    assert not shared, f"{', '.join(shared)} are under no heading"
    defaults = {field.name: field.default for field in fields(TrainingConfig)}
    for own in (GRPOConfig, PPOConfig):
        differing = [field for field in fields(own) if defaults.get(field.name, ...) != field.default]
        yield f"### `{own.__name__}`'s own\n\n" + table(titles, [option_row(own, field) for field in differing])


def flag_rows(parser, *, without=()):
    for action in parser._actions:
        if action.dest not in ("help", *without) and not action.dest.startswith("print_"):
            flag = names(action.option_strings or [action.metavar or action.dest.upper()])
            choices = f" One of {names(action.choices)}." if action.choices else ""
            has_default = action.default not in (None, argparse.SUPPRESS) and action.nargs != 0
            yield flag, f"`{as_yaml(action.default)}`" if has_default else "", action.help + choices


def command_tables():
    yield "`llmrl grpo`, `ppo`, `eval` and `check` take the inputs and options as flags, or in YAML with `--config`."
    titles = "Argument", "Default", ""
    for name, command in {"eval [RUN]": eval_command, "check": check}.items():
        rows = [(f"`--{flag}`", text) for flag, (_, text) in command.OPTIONS.items() if flag not in RESUMING]
        yield f"### `llmrl {name}`\n\n{command.DESCRIPTION}\n\n" + table(("Argument", ""), rows)
    for parser in (report.make_parser(), export.make_parser()):
        yield f"### `{parser.prog}`\n\n{parser.description}\n\n" + table(titles, flag_rows(parser))
    # A prediction method has every flag that the others have, and `--policy`.
    settings = [field.name for field in fields(classic.PlanningConfig)]
    rows = flag_rows(classic_command._training_parser("policy-evaluation"), without=settings)
    yield "### `llmrl classic ALGORITHM`\n\nIt also takes [that algorithm's options](#classic-options).\n\n" + table(
        titles, rows
    )
    yield "### `llmrl classic evaluate`\n\n" + table(titles, flag_rows(classic_command._evaluation_parser()))


def classic_tables():
    """Each config's defaults, and then each meaning that a name has in any of them."""
    users, meanings = {}, {}
    for name, algorithm in classic_command.ALGORITHMS.items():
        users.setdefault(algorithm.config, []).append(name)
    for config in users:
        for field in fields(config):
            meanings.setdefault((field.name, allowed_values(config, field), str(rules_of(field))), []).append(config)
    yield table(
        ("Algorithm", "Config", "Defaults"),
        [
            (
                names(own),
                f"`{config.__name__}`",
                names(f"{each.name}={as_yaml(each.default)}" for each in fields(config)),
            )
            for config, own in users.items()
        ],
    )
    rows = []
    for (name, values, text), configs in sorted(meanings.items()):
        is_ambiguous = sum(other == name for other, _, _ in meanings) > 1
        where = f" In {names(config.__name__ for config in configs)}." if is_ambiguous else ""
        rows.append((f"`{name}`", values, text + where))
    yield table(("Option", "Type", ""), rows)


def first_paragraph(thing):
    # An algorithm that has a file to itself is described at the top of it.
    module = inspect.getmodule(thing)
    has_file = module is not None and module.__name__.endswith(f".{getattr(thing, '__name__', '')}")
    text = inspect.cleandoc((module if has_file else thing).__doc__ or "")
    # A dataclass without a docstring is given its signature as one.
    is_made_up = text.startswith((f"{getattr(thing, '__name__', '')}(", "Args:"))
    return "" if is_made_up else " ".join(text.partition("\n\n")[0].split())


def call(name, thing):
    """Without types, and with only those defaults that are plain values."""
    is_made_by_llmrl = inspect.isclass(thing) and issubclass(thing, BaseException | llmrl.Episode)
    if is_made_by_llmrl:
        return f"`{name}`"
    parts = []
    for each in inspect.signature(thing, annotation_format=Format.STRING).parameters.values():
        if each.name in INTERNAL_PARAMETERS:
            continue
        if each.kind is each.KEYWORD_ONLY and not any(part.startswith("*") for part in parts):
            parts.append("*")
        shown = repr(each.default) if isinstance(each.default, int | float | str | tuple | None) else "..."
        stars = {each.VAR_POSITIONAL: "*", each.VAR_KEYWORD: "**"}.get(each.kind, "")
        parts.append(stars + each.name + ("" if each.default is each.empty else f"={shown}"))
    return f"`{name}({', '.join(parts)})`"


def member_row(name, thing):
    assert thing.__doc__, f"{name} has no docstring"
    return call(name, thing) if callable(thing) else f"`{name}`", " ".join(thing.__doc__.split())


def name_table(module):
    rows = []
    for name in module.__all__:
        owner = getattr(module, name)
        if name.endswith("Config"):
            link = "[Classic options](#classic-options)" if module is classic else "[Options](#options)"
            rows.append((f"`{name}`", f"See {link}."))
            continue
        attributes = f" Attributes: {names(ATTRIBUTES[name].split())}." if name in ATTRIBUTES else ""
        shared = " It has the members of `GRPOTrainer`." if owner is llmrl.PPOTrainer else ""
        rows.append((call(name, owner), first_paragraph(owner) + attributes + shared))
        rows += [member_row(f"{name}.{member}", getattr(owner, member)) for member in MEMBERS.get(name, "").split()]
    if module is classic:
        rows.append(member_row("policy.act", TabularPolicy.act))
    return f"## `{module.__name__}`\n\n" + table(("Name", ""), rows)


def page():
    parts = [INTRODUCTION, "## Inputs", *input_tables(), "## Options", *option_tables()]
    parts += ["## Classic options", *classic_tables(), "## Commands", *command_tables()]
    return "\n\n".join([*parts, *map(name_table, (llmrl, rewards, classic))]) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
