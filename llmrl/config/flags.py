"""Lets transformers' `HfArgumentParser` and TRL's `TrlParser` fill our configs.

They pass every field to the class, set or not, and convert only the simplest types. Through `Flag` they say which
options the user left out, so that presets work, and they leave the conversion to us.
"""

import argparse
from dataclasses import dataclass
from typing import Any, TypeAliasType


class Text(str):
    """A value as it was typed."""


@dataclass(frozen=True)
class Unset:
    default: Any

    def __str__(self) -> str:
        return str(self.default)


class Flag(argparse.Action):
    def __init__(self, option_strings: list[str], dest: str, **settings: Any) -> None:
        # A union that those parsers would refuse is declared as an alias, and may hold a list.
        nargs = "+" if isinstance(settings.get("type"), TypeAliasType) else settings.get("nargs")
        default: Any = Unset(settings.get("default"))
        super().__init__(option_strings, dest, nargs, default=default, type=Text, help=settings.get("help"))

    def __call__(self, parser: Any, namespace: argparse.Namespace, values: Any, option_string: Any = None) -> None:
        setattr(namespace, self.dest, values[0] if isinstance(values, list) and len(values) == 1 else values)
