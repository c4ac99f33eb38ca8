"""The reward for code that passes a row's tests."""

import logging
import os
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from pathlib import Path
from typing import Any

from llmrl.errors import UsageError
from llmrl.references import resolve
from llmrl.rewards.coding.extraction import Starter, program_in, starter_in
from llmrl.rewards.coding.grading import Grader, Outcome, Runner
from llmrl.rewards.coding.programs import Program, UnusableTests
from llmrl.rewards.coding.sandbox import working_sandbox
from llmrl.rewards.coding.suites import Suite, plain, read_suite
from llmrl.rewards.options import require_count, require_flag, require_positive
from llmrl.rewards.replies import after_reasoning
from llmrl.rewards.verdicts import LogExtra, LogMetric

logger = logging.getLogger(__name__)

_MEMORY_MB = 1024
_MAX_DEFAULT_CONCURRENCY = 32

type _Job = tuple[str | None, Suite]  # the reply's program, if it has one


def _runner(given: Runner | str | None, memory_mb: int, packages: str | Path | Sequence[str | Path]) -> Runner:
    if given is None:
        listed = [packages] if isinstance(packages, str | Path) else packages
        folders = tuple(Path(folder).expanduser().resolve() for folder in listed)
        if absent := [folder for folder in folders if not folder.is_dir()]:
            raise UsageError(f"code_reward: packages names {absent[0]}, which is no folder.")
        return working_sandbox(memory_mb, folders)
    if packages or memory_mb != _MEMORY_MB:
        raise UsageError("code_reward: memory_mb and packages are for its own sandbox, and a runner would ignore them.")
    if not callable(runner := resolve(given) if isinstance(given, str) else given):
        raise UsageError(f"code_reward: runner must be a function or file.py:function, not {given!r}.")
    return runner


def _own_cores() -> int:
    """More programs than cores would be timed out for waiting."""
    share = (os.process_cpu_count() or 1) // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    return min(max(share, 1), _MAX_DEFAULT_CONCURRENCY)


@cache
def _warn_once(reason: str) -> None:
    logger.warning("code_reward leaves a row unscored, because it cannot use its tests: %s.", reason)


def _read(cell: Any, entry_point: Any, prompt: Any) -> tuple[Suite, Starter] | None:
    starter = starter_in(prompt)
    try:
        suite = read_suite(cell, entry_point, starter)
    except UnusableTests as error:
        return _warn_once(str(error))
    is_used = isinstance(suite, Program) and not {starter.function, "Solution"}.isdisjoint(suite.names)
    return suite, starter if is_used else Starter()


def _jobs(replies: Iterable[str], rows: Iterable[tuple[Any, ...]]) -> Iterator[_Job | None]:
    """None where the tests cannot be used."""
    previous, task = None, None
    for reply, row in zip(replies, map(plain, rows)):
        # A group's replies come together, and their tests can be megabytes.
        if row != previous:
            previous, task = row, _read(*row)
        yield task and (program_in(reply, task[1], getattr(task[0], "names", ())), task[0])


def _outcome(run: Future[Outcome]) -> Outcome | None:
    try:
        return run.result()
    except UnusableTests as error:
        return _warn_once(str(error))


def code_reward(
    texts: Sequence[str],
    tests: Sequence[Any],
    entry_point: Sequence[str | None] | None = None,
    prompts: Sequence[Any] | None = None,
    rendered_prompts: Sequence[str] | None = None,
    log_metric: LogMetric | None = None,
    log_extra: LogExtra | None = None,
    *,
    partial_credit: bool = False,
    timeout: float = 5.0,
    memory_mb: int = _MEMORY_MB,
    packages: str | Path | Sequence[str | Path] = (),
    runner: Runner | str | None = None,
    max_concurrency: int | None = None,
) -> list[float | None]:
    """1 if the reply's Python passes all of its row's tests, else 0; with `partial_credit`, the share that it passes.

    Tests are assert statements, a test program, or pairs of input and output. A row whose tests cannot be used gets
    None. The code runs in a bubblewrap sandbox, or else by `runner(program, stdin, timeout)`, which returns what the
    program printed, or None if it failed.
    """
    workers = _own_cores() if max_concurrency is None else max_concurrency
    require_flag("code_reward", partial_credit=partial_credit)
    require_positive("code_reward", timeout=timeout)
    require_count("code_reward", memory_mb=memory_mb, max_concurrency=workers)
    grader = Grader(_runner(runner, memory_mb, packages), timeout, partial_credit)
    blanks = [None] * len(texts)
    rows = [tests, blanks if entry_point is None else entry_point, blanks if prompts is None else prompts]
    if any(isinstance(column, str) or len(column) != len(texts) for column in (texts, *rows)):
        raise UsageError("code_reward takes lists: texts, and for each text its tests, entry_point and prompt.")

    jobs: list[_Job | None] = []
    runs: dict[_Job, Future[Outcome]] = {}
    pool = ThreadPoolExecutor(workers, "llmrl-code")
    try:
        for job in _jobs(after_reasoning(texts, rendered_prompts), zip(*rows)):
            jobs.append(job)
            if job and job[0] and job not in runs:
                runs[job] = pool.submit(grader.grade, job[0], job[1])
        outcomes = [job and (_outcome(runs[job]) if job[0] else Outcome(0.0)) for job in jobs]
    finally:
        grader.cancelled.set()
        pool.shutdown(cancel_futures=True)

    if log_metric:
        log_metric("code_timeouts", sum(outcome.timed_out for outcome in outcomes if outcome))
        log_metric("code_unusable_tests", outcomes.count(None))
    if log_extra:
        log_extra("unparsed", [job is not None and job[0] is None for job in jobs])
    return [None if each is None else each.share if partial_credit else float(each.share == 1) for each in outcomes]


def _check_options(**arguments: Any) -> None:
    """Under a runner that does not work, every reply would get 0."""
    options = {name: value for name, value in arguments.items() if name in (code_reward.__kwdefaults__ or ())}
    if code_reward(["one = 1"], ["assert one == 1"], **options) != [1]:
        raise UsageError(
            "code_reward: right code failed under the runner. Check timeout and memory_mb. A runner of your own must "
            "run the program with Python 3.10 or later, give it stdin, and return what it printed."
        )


# For `load_rewards`, so that a missing sandbox is found before the weights load, and for `llmrl check`.
vars(code_reward).update(check_options=_check_options, reads_gold_answers=False)
