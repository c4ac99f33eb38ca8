"""Checks of a built-in reward's options, which YAML may have given any type."""

import math
from typing import Any

from llmrl.errors import UsageError


def require_positive(reward: str, **options: Any) -> None:
    for name, value in options.items():
        if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < math.inf:
            raise UsageError(f"{reward}: {name} must be a positive number, not {value!r}.")


def require_count(reward: str, *, least: int = 1, **options: Any) -> None:
    for name, value in options.items():
        if isinstance(value, bool) or not isinstance(value, int) or value < least:
            raise UsageError(f"{reward}: {name} must be a whole number, {least} or more, not {value!r}.")


def require_flag(reward: str, **options: Any) -> None:
    for name, value in options.items():
        if not isinstance(value, bool):
            raise UsageError(f"{reward}: {name} must be true or false, not {value!r}.")


def require_text(reward: str, **options: Any) -> None:
    for name, value in options.items():
        if not isinstance(value, str) or not value.strip():
            raise UsageError(f"{reward}: {name} must be text, not {value!r}.")
