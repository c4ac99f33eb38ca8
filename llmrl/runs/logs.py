"""A run's logs: files of JSON lines, each with its step."""

import json
import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

LOGS = ("metrics.jsonl", "evaluations.jsonl", "completions.jsonl", "events.jsonl")


def append(file: Path, record: Mapping[str, Any]) -> None:
    finite = {key: None if isinstance(v, float) and not math.isfinite(v) else v for key, v in record.items()}
    with file.open("a", encoding="utf-8") as lines:
        lines.write(json.dumps(finite, default=str) + "\n")


def _record(line: bytes) -> dict[str, Any] | None:
    with suppress(ValueError, KeyError, TypeError):
        record = json.loads(line)
        return record if isinstance(record["step"], int) else None
    return None


def records(file: Path) -> Iterator[dict[str, Any]]:
    """Those that can be read."""
    if file.exists():
        with file.open("rb") as lines:
            yield from filter(None, map(_record, lines))


def held_out_rows(folder: Path) -> list[Any] | None:
    """The training rows that a run has held out, if it has recorded them."""
    rows = None
    for record in records(folder / "evaluations.jsonl"):
        rows = record.get("held_out")
    return rows and [tuple(row) for row in rows]


def cut(file: Path, last_step: float) -> list[int]:
    """Keeps the records up to this step. Returns the numbers of the damaged lines, which are dropped."""
    damaged, partial = [], file.with_name(f".{file.stem}.partial")
    with file.open("rb") as lines, partial.open("wb") as kept:
        for number, line in enumerate(lines, 1):
            record = _record(line)
            if record and record["step"] <= last_step:
                kept.write(line.rstrip() + b"\n")
            # A last line without its end is what any kill can leave.
            elif not record and line.strip() and line.endswith(b"\n"):
                damaged.append(number)
    partial.replace(file)
    return damaged
