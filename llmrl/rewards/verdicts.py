"""What a verifier makes of one reply, and how that becomes scores and metrics."""

from collections.abc import Callable
from enum import Enum, auto
from typing import Any

type LogMetric = Callable[[str, float], None]
type LogExtra = Callable[[str, list[Any]], None]


class Verdict(Enum):
    RIGHT = auto()
    WRONG = auto()
    UNPARSED = auto()
    TIMED_OUT = auto()
    UNREADABLE_GOLD = auto()

    @classmethod
    def of(cls, is_right: bool) -> Verdict:
        return cls.RIGHT if is_right else cls.WRONG


def scores(
    name: str, verdicts: list[Verdict], log_metric: LogMetric | None, log_extra: LogExtra | None
) -> list[float | None]:
    if log_metric:
        log_metric(f"{name}_unreadable_gold", verdicts.count(Verdict.UNREADABLE_GOLD))
    if log_extra:
        log_extra("unparsed", [verdict is Verdict.UNPARSED for verdict in verdicts])
    return [None if verdict is Verdict.UNREADABLE_GOLD else float(verdict is Verdict.RIGHT) for verdict in verdicts]
