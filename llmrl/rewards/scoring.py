"""Calls the rewards on whole groups of episodes, and checks what comes back."""

import math
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import batched
from typing import Any

from llmrl.calls import Pending, exit_as_error, is_async, settled, start_async, time_limit
from llmrl.copies import own_copy
from llmrl.errors import RewardError
from llmrl.rewards.arguments import Row, row_arguments
from llmrl.rewards.loading import Reward
from llmrl.types import Score

ENVIRONMENT_TERM = "environment"
_ATTEMPTS = 3
_ATTEMPTS_AT_TIMEOUT = 2  # Each costs a whole reward_timeout.

type _Group = tuple[int, ...]  # places among a rank's rows


def _place(rows: Sequence[Row]) -> str:
    task = rows[0][0]
    replies = ", ".join(repr(episode.text[: 200 if len(rows) == 1 else 60]) for _, episode in rows[:8])
    row = f"row {task.row}" + (f" of {task.dataset}" if task.dataset else "")
    return f"{row} (prompt ending {task.rendered[-200:]!r}, answered with {replies})"


def _numbers(reward: Reward, result: Any, rows: Sequence[Row]) -> list[float | None]:
    values = result.tolist() if hasattr(result, "tolist") else result
    if not isinstance(values, list | tuple) or len(values) != len(rows):
        raise RewardError(
            f"The reward {reward.name} must return one number for each of {len(rows)} completions, "
            f"but returned {result!r:.100}."
        )
    values = [value.item() if getattr(value, "shape", None) in ((), (1,)) else value for value in values]
    values = [value if episode.error is None else None for value, (_, episode) in zip(values, rows)]
    for value, row in zip(values, rows):
        if value is not None and not (isinstance(value, int | float) and math.isfinite(value)):
            raise RewardError(
                f"The reward {reward.name} returned {value!r:.100} for {_place([row])}. "
                "Return a finite number, or None to leave a completion unscored."
            )
    return [None if value is None else float(value) for value in values]


class _Call:
    """One attempt, with its own data and its own logs. An async one is running as soon as it is made."""

    def __init__(
        self, reward: Reward, rows: Sequence[Row], environments: Sequence[Any], trainer_state: Any, timeout: float
    ) -> None:
        self.rows = rows
        self.metrics: list[tuple[str, float]] = []
        self.extras: list[dict[str, Any]] = [{} for _ in rows]
        others: dict[str, Any] = {"log_metric": self._log_metric, "log_extra": self._log_extra}
        if environments:
            others["environments"] = list(environments)
        if reward.takes("trainer_state"):
            others["trainer_state"] = own_copy(trainer_state)
        self._arguments = row_arguments(rows, reward.takes, reward.pointers)
        self._arguments |= {name: value for name, value in others.items() if reward.takes(name)}
        self._function, self._timeout, self._deadline = reward.function, timeout, time.monotonic() + timeout
        self._future = start_async(reward.function, **self._arguments) if is_async(reward.function) else None

    @property
    def pending(self) -> Pending:
        assert self._future is not None
        return Pending(self._future, self._deadline)

    def _log_metric(self, name: str, value: float) -> None:
        self.metrics.append((name, float(value)))

    def _log_extra(self, column: str, values: Sequence[Any]) -> None:
        for extras, value in zip(self.extras, values, strict=True):
            extras.setdefault(column, own_copy(value))

    def result(self) -> Any:
        if self._future is None:
            with time_limit(self._timeout), exit_as_error():
                return settled(self._function(**self._arguments))
        try:
            return self._future.result(max(self._deadline - time.monotonic(), 0))
        except TimeoutError as error:
            overdue = TimeoutError(f"no result after {self._timeout:g} s")
            raise (error if self._future.done() else overdue) from None
        finally:
            self.cancel()

    def cancel(self) -> None:
        if self._future is not None:
            self._future.cancel()


def _if_any(environments: Sequence[Any]) -> Sequence[Any]:
    return environments if any(each is not None for each in environments) else ()


@dataclass(frozen=True)
class HeadStart:
    """The first calls of the async rewards on one group, made before the rest of its step is ready."""

    by_reward: dict[str, _Call]

    @property
    def calls(self) -> list[Pending]:
        return [call.pending for call in self.by_reward.values()]

    def cancel(self) -> None:
        for call in self.by_reward.values():
            call.cancel()


@dataclass
class Grades:
    """What the rewards made of one rank's rows."""

    scores: list[Score] = field(default_factory=list)
    metrics: dict[str, list[float]] = field(default_factory=dict)
    retries: int = 0
    failures: set[int] = field(default_factory=set)  # the rows that count towards max_reward_failure_rate
    complaint: str = ""  # about the last of them


class _Grading:
    """The calls for one rank's rows. Failures may leave at most `allowed` of them unscored."""

    def __init__(
        self, scorer: Scorer, rows: Sequence[Row], trainer_state: Any, environments: Sequence[Any], allowed: int
    ) -> None:
        self._scorer, self._rows, self._state, self._allowed = scorer, rows, trainer_state, allowed
        self._environments = _if_any(environments)
        self._head_starts: dict[_Group, HeadStart] = {}
        self._terms: list[dict[str, float | None]] = [{} for _ in rows]
        self._extras: list[dict[str, Any]] = [{} for _ in rows]
        self._metrics: dict[str, list[float]] = defaultdict(list)
        self._unscored: set[int] = set()
        self._grades = Grades()

    def run(self, groups: Sequence[_Group], head_starts: Sequence[HeadStart]) -> Grades:
        self._head_starts = dict(zip(groups, head_starts))
        broken = [sum(self._rows[index][1].error is not None for index in group) for group in groups]
        self._grade([group for group, count in zip(groups, broken) if not count], excused=False)
        # A failed episode keeps its place, since rewards may count on a group's size. If a reward trips over it,
        # that is the environment's failure, and should cost the other groups no second call.
        self._grade([group for group, count in zip(groups, broken) if 0 < count < len(group)], excused=True)
        if self._scorer.max_failure_rate:
            self._metrics["rewards/failed"] += [float(index in self._unscored) for index in range(len(self._rows))]
        self._grades.scores = [self._score(index) for index in range(len(self._rows))]
        self._grades.metrics = dict(self._metrics)
        return self._grades

    def _score(self, index: int) -> Score:
        episode, terms = self._rows[index][1], self._terms[index]
        if episode.error is not None:
            return Score(None, {}, {})
        if episode.interaction and episode.interaction.reward is not None:
            terms[ENVIRONMENT_TERM] = episode.interaction.reward
        weights = {ENVIRONMENT_TERM: 1.0} | {reward.name: reward.weight for reward in self._scorer.rewards}
        weighted = [weights[name] * term for name, term in terms.items() if term is not None]
        return Score(sum(weighted) if weighted and index not in self._unscored else None, terms, self._extras[index])

    def _grade(self, groups: Sequence[_Group], *, excused: bool) -> None:
        judged = [
            (reward, own)
            for reward in self._scorer.rewards
            if (own := [group for group in groups if reward.judges(self._rows[group[0]][0].dataset)])
        ]
        calls = [self._first_calls(reward, own) for reward, own in judged]
        try:
            for (reward, own), first in zip(judged, calls):
                if error := self._finish_with_retries(reward, first, [*group for group in own]):
                    self._group_by_group(reward, own, error, excused=excused)
        finally:
            for call in [*first for first in calls]:
                call.cancel()

    def _first_calls(self, reward: Reward, groups: Sequence[_Group]) -> list[_Call]:
        """Head starts count as one attempt, so a failure is treated as it would be without them."""
        if self._head_starts and is_async(reward.function):
            return [self._head_starts[group].by_reward[reward.name] for group in groups]
        return [self._start(reward, [*group for group in groups])]

    def _start(self, reward: Reward, indices: Sequence[int]) -> _Call:
        environments = _if_any([self._environments[index] for index in indices]) if self._environments else ()
        return _Call(reward, [self._rows[index] for index in indices], environments, self._state, self._scorer.timeout)

    def _finish(self, reward: Reward, calls: Sequence[_Call], indices: Sequence[int]) -> Exception | None:
        """Keeps the scores and logs of these calls, which cover `indices` in order, or else gives the first error."""
        try:
            results = [call.result() for call in calls]
        except Exception as error:
            return error
        values = [*_numbers(reward, result, call.rows) for call, result in zip(calls, results)]
        for index, value, extras in zip(indices, values, [*call.extras for call in calls]):
            self._terms[index][reward.name] = value
            self._extras[index] = extras | self._extras[index]
        for name, logged in [*call.metrics for call in calls]:
            self._metrics[name].append(logged)
        return None

    def _retry(self, reward: Reward, indices: Sequence[int]) -> Exception | None:
        self._grades.retries += 1
        return self._finish(reward, [self._start(reward, indices)], indices)

    def _finish_with_retries(self, reward: Reward, calls: Sequence[_Call], indices: Sequence[int]) -> Exception | None:
        error, attempts = self._finish(reward, calls, indices), 1
        while error and attempts < (_ATTEMPTS_AT_TIMEOUT if isinstance(error, TimeoutError) else _ATTEMPTS):
            error, attempts = self._retry(reward, indices), attempts + 1
        return error

    def _group_by_group(self, reward: Reward, groups: Sequence[_Group], error: Exception, *, excused: bool) -> None:
        # With no group to spare, this could only name the row, which is not worth more timeouts.
        if isinstance(error, TimeoutError) and not excused and self._allowed < len(groups[0]):
            raise self._scorer.failure(_complaint(reward, "", error)) from error
        for group in groups:
            own_error = self._retry(reward, group) if len(groups) > 1 else error
            if own_error is None:
                continue
            self._unscored.update(group)
            if not excused:
                self._grades.failures.update(group)
                where = f" on {_place([self._rows[index] for index in group])}"
                self._grades.complaint = _complaint(reward, where, own_error)
                if len(self._grades.failures) > self._allowed:
                    raise self._scorer.failure(self._grades.complaint) from own_error


def _complaint(reward: Reward, where: str, error: Exception) -> str:
    advice = " Raise reward_timeout if it needs longer." if isinstance(error, TimeoutError) else ""
    return f"The reward {reward.name} failed{where}: {type(error).__name__}: {str(error).rstrip('.')}.{advice}"


class Scorer:
    def __init__(self, rewards: Sequence[Reward], timeout: float, max_failure_rate: float) -> None:
        self.rewards, self.timeout, self.max_failure_rate = rewards, timeout, max_failure_rate

    def score(
        self, rows: Sequence[Row], trainer_state: Any, environments: Sequence[Any] = (), *, group_size: int = 1
    ) -> tuple[list[Score], dict[str, list[float]]]:
        """A score for each row, and the metrics that the rewards logged. Episodes that failed stay unscored."""
        grades = self.grade_share(rows, trainer_state, environments, group_size=group_size, total=len(rows))
        return grades.scores, grades.metrics

    @property
    def reads_state(self) -> bool:
        return any(reward.takes("trainer_state") for reward in self.rewards)

    def head_start(self, rows: Sequence[Row], trainer_state: Any, environments: Sequence[Any]) -> HeadStart:
        """For one group, from any thread. Plain functions wait for `grade_share`: they may need the main thread."""
        is_scored = any(episode.error is None for _, episode in rows)
        own = (reward for reward in self.rewards if reward.judges(rows[0][0].dataset))
        rewards = [reward for reward in own if is_scored and is_async(reward.function)]
        return HeadStart({r.name: _Call(r, rows, _if_any(environments), trainer_state, self.timeout) for r in rewards})

    def grade_share(
        self,
        rows: Sequence[Row],
        trainer_state: Any,
        environments: Sequence[Any],
        *,
        group_size: int,
        total: int,
        head_starts: Sequence[HeadStart] = (),
    ) -> Grades:
        """One rank's share of `total` rows. Pass every rank's result to `require_few_failures`.

        `head_starts` has one for each group, or none.
        """
        groups = list(batched(range(len(rows)), group_size))
        return _Grading(self, rows, trainer_state, environments, self._allowed(total)).run(groups, head_starts)

    def require_few_failures(self, shares: Sequence[Grades]) -> None:
        if sum(len(share.failures) for share in shares) > self._allowed(sum(len(share.scores) for share in shares)):
            raise self.failure(next(share.complaint for share in shares if share.failures))

    def _allowed(self, total: int) -> int:
        return math.floor(self.max_failure_rate * total + 1e-9)

    def failure(self, complaint: str) -> RewardError:
        if self.max_failure_rate:
            advice = f"Failures passed max_reward_failure_rate={self.max_failure_rate}; each costs its whole group."
        else:
            advice = "Fix it, or set max_reward_failure_rate to leave such groups unscored."
        return RewardError(f"{complaint} {advice}")
