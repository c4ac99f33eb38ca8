"""Calls the rewards on a step's episodes, and checks what comes back."""

import copy
import math
import time
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

from llmrl.calls import in_background, is_async, settled, time_limit
from llmrl.errors import RewardError
from llmrl.rewards.loading import Reward
from llmrl.types import Episode, Score, Task

Row = tuple[Task, Episode]
ENVIRONMENT_TERM = "environment"


def _arguments(rows: Sequence[Row]) -> dict[str, Any]:
    """Fresh lists for each call, so that a reward that edits them misleads no other."""
    columns = dict.fromkeys(name for task, _ in rows for name in task.columns)
    return {
        **{name: [task.columns.get(name) for task, _ in rows] for name in columns},
        "prompts": [copy.deepcopy(task.prompt) for task, _ in rows],
        "rendered_prompts": [task.rendered for task, _ in rows],
        "completions": [
            episode.text if isinstance(task.prompt, str) else copy.deepcopy(episode.messages) for task, episode in rows
        ],
        "completion_ids": [list(episode.completion_ids) for _, episode in rows],
        "texts": [episode.text for _, episode in rows],
        "truncated": [episode.truncated for _, episode in rows],
    }


def _place(row: Row) -> str:
    task, episode = row
    return f"row {task.row} (prompt ending {task.rendered[-200:]!r}, reply {episode.text[:200]!r})"


def _numbers(reward: Reward, result: Any, rows: Sequence[Row]) -> list[float | None]:
    values = result.tolist() if hasattr(result, "tolist") else result
    if not isinstance(values, list | tuple) or len(values) != len(rows):
        raise RewardError(
            f"The reward {reward.name} must return one number for each of {len(rows)} completions, "
            f"but returned {result!r:.100}."
        )
    values = [value.item() if getattr(value, "shape", None) in ((), (1,)) else value for value in values]
    for value, row in zip(values, rows):
        if value is not None and not (isinstance(value, int | float) and math.isfinite(value)):
            raise RewardError(
                f"The reward {reward.name} returned {value!r:.100} for {_place(row)}. "
                "Return a finite number, or None to leave a completion unscored."
            )
    return [None if value is None else float(value) for value in values]


@dataclass(frozen=True)
class _Call:
    """One call of one reward. An async one is already running."""

    reward: Reward
    arguments: dict[str, Any]
    timeout: float
    future: Future | None
    started: float

    def result(self) -> Any:
        if self.future is None:
            with time_limit(self.timeout):
                return settled(self.reward.function(**self.arguments))
        try:
            return self.future.result(max(self.started + self.timeout - time.monotonic(), 0))
        except TimeoutError as error:
            raise (error if self.future.done() else TimeoutError(f"no result after {self.timeout:g} s")) from None
        finally:
            self.future.cancel()


class _Grading:
    """Starts calls on some of a step's rows, and keeps what they log."""

    def __init__(self, rows: Sequence[Row], trainer_state: Any, environments: Sequence[Any], timeout: float) -> None:
        self.rows, self._state, self._environments, self._timeout = rows, trainer_state, environments, timeout
        self.metrics: dict[str, list[float]] = defaultdict(list)
        self.extras: list[dict[str, Any]] = [{} for _ in rows]
        self.failed: set[int] = set()

    def start(self, reward: Reward, indices: Sequence[int]) -> _Call:
        def log_metric(name: str, value: float) -> None:
            self.metrics[name].append(float(value))

        def log_extra(column: str, values: Sequence[Any]) -> None:
            for index, value in zip(indices, values, strict=True):
                self.extras[index].setdefault(column, value)

        offered = _arguments([self.rows[index] for index in indices])
        offered |= {"trainer_state": self._state, "log_metric": log_metric, "log_extra": log_extra}
        if any(environment is not None for environment in self._environments):
            offered["environments"] = [self._environments[index] for index in indices]
        arguments = reward.select(offered)

        async def run() -> Any:
            return await reward.function(**arguments)

        future = in_background(run()) if is_async(reward.function) else None
        return _Call(reward, arguments, self._timeout, future, time.monotonic())


class Scorer:
    def __init__(self, rewards: Sequence[Reward], timeout: float, max_failure_rate: float) -> None:
        self.rewards, self._timeout, self._max_failure_rate = rewards, timeout, max_failure_rate

    def score(
        self, rows: Sequence[Row], trainer_state: Any, environments: Sequence[Any] = ()
    ) -> tuple[list[Score], dict[str, list[float]]]:
        """A score for each row, and the metrics that the rewards logged. Episodes that failed stay unscored."""
        grading = _Grading(rows, trainer_state, environments, self._timeout)
        sound = [index for index, (_, episode) in enumerate(rows) if episode.error is None]
        terms: list[dict[str, float | None]] = [{} for _ in rows]
        for call in [grading.start(reward, sound) for reward in self.rewards] if sound else ():
            try:
                result = call.result()
            except Exception as error:
                result = self._row_by_row(grading, call.reward, sound, error)
            for index, value in zip(sound, _numbers(call.reward, result, [rows[index] for index in sound])):
                terms[index][call.reward.name] = value
        for index in sound:
            if (interaction := rows[index][1].interaction) and interaction.reward is not None:
                terms[index][ENVIRONMENT_TERM] = interaction.reward

        if self._max_failure_rate:
            grading.metrics["rewards/failed"] += [float(index in grading.failed) for index in range(len(rows))]
        weights = {ENVIRONMENT_TERM: 1.0} | {reward.name: reward.weight for reward in self.rewards}
        scores = []
        for index, own in enumerate(terms):
            weighted = [weights[name] * term for name, term in own.items() if term is not None]
            total = sum(weighted) if weighted and index not in grading.failed else None
            scores.append(Score(total, own, grading.extras[index]))
        return scores, dict(grading.metrics)

    def _row_by_row(
        self, grading: _Grading, reward: Reward, indices: list[int], error: Exception
    ) -> list[float | None]:
        allowed = math.floor(self._max_failure_rate * len(indices) + 1e-9)
        values: list[float | None] = []
        # With no failure allowed, a retry only serves to name the row, which is not worth more timeouts.
        for index in indices if allowed or not isinstance(error, TimeoutError) else ():
            try:
                result = grading.start(reward, [index]).result()
            except Exception as row_error:
                grading.failed.add(index)
                if len(grading.failed) > allowed:
                    raise self._failure(reward, f" on {_place(grading.rows[index])}", row_error) from row_error
                result = [None]
            values += _numbers(reward, result, [grading.rows[index]])
        if not self._max_failure_rate or not values:
            raise self._failure(reward, "", error) from error
        return values

    def _failure(self, reward: Reward, where: str, error: Exception) -> RewardError:
        if isinstance(error, TimeoutError):
            advice = "Raise reward_timeout if it needs longer."
        elif self._max_failure_rate:
            advice = f"Failures passed max_reward_failure_rate={self._max_failure_rate}."
        else:
            advice = "Fix it, or set max_reward_failure_rate to leave such completions unscored."
        return RewardError(f"The reward {reward.name} failed{where}: {type(error).__name__}: {error}. {advice}")
