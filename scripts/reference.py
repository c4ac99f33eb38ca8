"""Writes docs/reference.md from the source. A test fails if the page is out of date."""

import inspect
import re
from annotationlib import Format
from dataclasses import fields
from functools import cached_property
from pathlib import Path

import yaml

import llmrl
from llmrl import classic, rewards
from llmrl.cli.arguments import INPUTS
from llmrl.cli.training import RESUMING
from llmrl.config import GRPOConfig, PPOConfig, TrainingConfig
from llmrl.config.options import declared_types, rules_of, type_name

PAGE = Path(__file__).parents[1] / "docs/reference.md"
INTRODUCTION = """# Reference

Every option and public name. `python scripts/reference.py` writes this page from the source.

An option has the same name in Python, in YAML and as a flag. One that is marked * may change when a run resumes."""


def table(titles, rows):
    lines = [titles, ["---"] * len(titles), *rows]
    return "\n".join("| " + " | ".join(cell.replace("|", r"\|") for cell in line) + " |" for line in lines)


def option_row(config_class, field):
    rules = rules_of(field)
    bounds = "".join(f", {word} {bound}" for word, bound in rules.bounds.items())
    kind, default = type_name(declared_types(config_class)[field.name]), yaml.safe_dump([field.default])[2:-1]
    return f"`{field.name}`{'*' * rules.free_on_resume}", f"`{kind}`{bounds}", f"`{default}`", str(rules)


def option_tables():
    """The shared options come under the comments that group them in the source."""
    titles = "Option", "Type", "Default", ""
    shared = {field.name: field for field in fields(TrainingConfig)}
    for title, body in re.findall(r"\n\n    # ([\w ,]+)\n(.*?)(?=\n\n)", inspect.getsource(TrainingConfig), re.DOTALL):
        names = re.findall(r"(?m)^    (\w+):", body)
        yield f"### {title}\n\n" + table(titles, [option_row(TrainingConfig, shared.pop(name)) for name in names])
    assert not shared, f"{', '.join(shared)} are under no heading"
    defaults = {field.name: field.default for field in fields(TrainingConfig)}
    for own in (GRPOConfig, PPOConfig):
        differing = [field for field in fields(own) if defaults.get(field.name, ...) != field.default]
        yield f"### `{own.__name__}`'s own\n\n" + table(titles, [option_row(own, field) for field in differing])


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
    if inspect.isclass(thing) and issubclass(thing, BaseException):
        return f"`{name}`"
    parts = []
    for each in inspect.signature(thing, annotation_format=Format.STRING).parameters.values():
        if each.kind is each.KEYWORD_ONLY and not any(part.startswith("*") for part in parts):
            parts.append("*")
        shown = repr(each.default) if isinstance(each.default, int | float | str | tuple | None) else "..."
        stars = {each.VAR_POSITIONAL: "*", each.VAR_KEYWORD: "**"}.get(each.kind, "")
        parts.append(stars + each.name + ("" if each.default is each.empty else f"={shown}"))
    return f"`{name}({', '.join(part for part in parts if part != 'self')})`"


def members(owner):
    """Those that have a docstring."""
    for name, thing in inspect.getmembers_static(owner) if inspect.isclass(owner) else ():
        thing = getattr(thing, "__func__", thing)
        is_own = inspect.isfunction(thing) or isinstance(thing, property | cached_property)
        if is_own and thing.__doc__ and not name.startswith(("_", "identity_")):
            yield name, thing


def name_table(module):
    rows, listed = [], set()
    for name in module.__all__:
        owner = getattr(module, name)
        if name.endswith("Config"):
            settings = ", ".join(f"`{field.name}`" for field in fields(owner))
            rows.append((f"`{name}`", settings if module is classic else "See [Options](#options)."))
            continue
        rows.append((call(name, owner), first_paragraph(owner)))
        for member, thing in members(owner):
            # The second trainer has the first one's.
            if thing not in listed:
                listed.add(thing)
                title = f"{name}.{member}"
                shown = call(title, getattr(owner, member)) if inspect.isfunction(thing) else f"`{title}`"
                rows.append((shown, first_paragraph(thing)))
    return f"## `{module.__name__}`\n\n" + table(("Name", ""), rows)


def page():
    inputs = table(("Input", ""), [(f"`{name}`", text) for name, (_, text) in (INPUTS | RESUMING).items()])
    parts = INTRODUCTION, f"## Inputs\n\n{inputs}", "## Options", *option_tables()
    return "\n\n".join([*parts, *map(name_table, (llmrl, rewards, classic))]) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
