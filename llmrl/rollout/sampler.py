"""Drives an engine and the episodes' environments until every episode has ended."""

import time
from collections.abc import Generator, Sequence
from concurrent.futures import FIRST_COMPLETED, wait
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

from llmrl.chat import ChatFormat
from llmrl.config.training import MAX_GENERATIONS
from llmrl.engines.protocol import Engine, Request, Rollout, Sampling
from llmrl.envs.worker import Pending
from llmrl.envs.world import Scene
from llmrl.errors import UsageError
from llmrl.rollout.episodes import Limits, Play
from llmrl.types import Episode, Task

# Calls this quick are waited for, so that their episodes rejoin the batch together and runs repeat exactly.
_QUICK_CALL_SECONDS = 0.02


@dataclass(frozen=True)
class RolloutSettings:
    num_generations: int
    max_completion_length: int
    temperature: float  # 0 is greedy
    top_k: int = 0
    top_p: float = 1.0
    stop_strings: Sequence[str] | None = None
    max_turns: int = 1
    max_turn_length: int | None = None

    def __post_init__(self) -> None:
        if isinstance(self.stop_strings, str):
            raise UsageError("stop_strings is a list. Put a single one in brackets.")
        if self.num_generations > MAX_GENERATIONS:
            raise UsageError(f"num_generations must be at most {MAX_GENERATIONS}, not {self.num_generations}.")
        counts_hold = min(self.num_generations, self.max_completion_length) >= 1
        if not (counts_hold and self.temperature >= 0 and self.top_k >= 0 and 0 < self.top_p <= 1):
            raise UsageError(
                "num_generations and max_completion_length must be at least 1, temperature and top_k at least 0, "
                "and top_p in (0, 1]."
            )


class _Driver:
    def __init__(self, rollout: Rollout, plays: Sequence[Generator[Request | Pending, Any, Episode]]) -> None:
        self._rollout, self._plays = rollout, plays
        self._episodes: dict[int, Episode] = {}
        self._calls: dict[int, Pending] = {}
        self._submitted: set[int] = set()

    def run(self) -> list[Episode]:
        ready: dict[int, Any] = dict.fromkeys(range(len(self._plays)))
        while len(self._episodes) < len(self._plays):
            self._resume_all(ready)
            if self._rollout.busy:
                ready = {reply.key: reply for reply in self._rollout.step()}
            elif self._calls:
                ready = {}
                patience = min(call.deadline for call in self._calls.values()) - time.monotonic()
                wait([call.future for call in self._calls.values()], max(patience, 0), FIRST_COMPLETED)
            now = time.monotonic()
            ready |= {key: None for key, call in self._calls.items() if call.future.done() or call.deadline <= now}
        return [self._episodes[key] for key in range(len(self._plays))]

    def _resume_all(self, ready: dict[int, Any]) -> None:
        while ready:
            for key in sorted(ready):
                self._resume(key, ready[key])
            fresh = {key: self._calls[key].future for key in ready if key in self._calls}
            done = wait(fresh.values(), _QUICK_CALL_SECONDS).done if fresh else set()
            ready = {key: None for key, future in fresh.items() if future in done}

    def _resume(self, key: int, value: Any) -> None:
        self._calls.pop(key, None)
        try:
            awaited = self._plays[key].send(value)
        except StopIteration as end:
            self._episodes[key] = end.value
            if key in self._submitted:
                self._rollout.release(key)
            return
        if isinstance(awaited, Pending):
            self._calls[key] = awaited
        else:
            self._submitted.add(key)
            self._rollout.submit(awaited)


class Sampler:
    def __init__(self, engine: Engine, chat: ChatFormat, model: Any, context: int | None) -> None:
        self.engine, self._chat, self.stop_ids, self._context = engine, chat, chat.stop_ids(model), context

    def sample(
        self,
        tasks: Sequence[Task],
        seeds: Sequence[int],
        settings: RolloutSettings,
        scenes: Sequence[Scene] | None = None,
    ) -> list[list[Episode]]:
        """A group of episodes for each task, drawn with that task's seed. `scenes` has one for each episode."""
        size, stop_strings, decode = settings.num_generations, settings.stop_strings or (), self._chat.tokenizer.decode
        sampling = Sampling(
            settings.temperature, settings.top_k, settings.top_p, self.stop_ids, tuple(stop_strings), decode
        )
        limits = Limits(settings.max_completion_length, settings.max_turn_length, settings.max_turns, self._context)
        plays = []
        for key in range(len(tasks) * size):
            group, sample = divmod(key, size)
            play = Play(key, tasks[group], self._chat, self.stop_ids, limits)
            plays.append(play.run(seeds[group], sample, scenes[key] if scenes else None))
        with closing(self.engine.start(sampling)) as rollout:
            # Greedy tokens are scored at temperature 1.
            episodes = [
                replace(each, temperature=settings.temperature or 1.0) for each in _Driver(rollout, plays).run()
            ]
        return [episodes[start : start + size] for start in range(0, len(episodes), size)]
