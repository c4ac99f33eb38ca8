"""Runs one program against one suite, through a runner."""

import json
import marshal
import math
import secrets
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

from llmrl.calls import settled
from llmrl.errors import UsageError
from llmrl.rewards.coding.programs import Program, UnusableTests
from llmrl.rewards.coding.suites import Exchanges, Suite

# Given a program, its stdin and a timeout: what it printed, or None if it failed. It may raise TimeoutError.
type Runner = Callable[[str, str, float], Any]

_CHECKER_GRACE = 5.0  # The checker keeps its own time, so that the tests which passed before a hang still count.
_TOLERANCE = 1e-6


@dataclass(frozen=True)
class Outcome:
    share: float
    timed_out: bool = False


@cache
def _checker_source() -> str:
    """One file, which another runner's older Python can run too."""
    bridge, checker = (Path(__file__).with_name(name).read_text() for name in ("bridge.py", "checker.py"))
    own = "".join(line for line in checker.splitlines(keepends=True) if not line.startswith("from llmrl."))
    source = f"from __future__ import annotations\n{bridge}{own}"
    # Compiling it in each sandbox would take a tenth of a short test's time.
    compiled = marshal.dumps(compile(source, "checker.py", "exec"))
    return f"import marshal, sys\nexec(marshal.loads({compiled!r}) if sys.version == {sys.version!r} else {source!r})"


def _same_word(printed: str, expected: str) -> bool:
    if printed != expected and "." in expected:
        with suppress(ValueError):
            return math.isclose(float(printed), float(expected), rel_tol=_TOLERANCE, abs_tol=_TOLERANCE)
    return printed == expected


def _same_output(printed: str, expected: str) -> bool:
    ours, theirs = ([line.split() for line in text.strip().splitlines()] for text in (printed, expected))
    return len(ours) == len(theirs) and all(
        len(own) == len(other) and all(map(_same_word, own, other)) for own, other in zip(ours, theirs)
    )


@dataclass(frozen=True)
class Grader:
    runner: Runner
    timeout: float
    goes_on: bool  # after a test has failed
    cancelled: threading.Event = field(default_factory=threading.Event)

    def grade(self, code: str, suite: Suite) -> Outcome:
        return self._check(code, suite) if isinstance(suite, Program) else self._exchange(code, suite)

    def _run(self, program: str, stdin: str, timeout: float) -> str | None:
        printed = settled(self.runner(program, stdin, timeout))
        if not isinstance(printed, str | None):
            raise UsageError(f"code_reward's runner must return what was printed, or None, not {printed!r:.80}.")
        return printed

    def _check(self, code: str, suite: Program) -> Outcome:
        token = secrets.token_hex()
        job = vars(suite) | {"code": code, "token": token, "timeout": self.timeout, "goes_on": self.goes_on}
        try:
            printed = self._run(_checker_source(), json.dumps(job), self.timeout + _CHECKER_GRACE) or ""
        except TimeoutError:
            return Outcome(0.0, timed_out=True)
        if token not in printed:
            return Outcome(0.0)
        verdict = json.loads(printed.partition(token)[2].partition("\n")[0])
        if verdict["missing"]:
            raise UnusableTests(
                f"they import {', '.join(verdict['missing'])}, which the sandbox lacks (see `packages`)"
            )
        return Outcome(verdict["passed"] / suite.size, verdict["timed_out"])

    def _exchange(self, code: str, suite: Exchanges) -> Outcome:
        """The expected output never enters the sandbox. One timeout ends it, or a hang would cost one for each pair."""
        passed = 0
        for given, expected in suite.pairs:
            try:
                printed = self._run(code, given if given.endswith("\n") else f"{given}\n", self.timeout)
            except TimeoutError:
                return Outcome(passed / len(suite.pairs), timed_out=True)
            is_right = printed is not None and _same_output(printed, expected)
            passed += is_right
            if self.cancelled.is_set() or not (is_right or self.goes_on):
                break
        return Outcome(passed / len(suite.pairs))
