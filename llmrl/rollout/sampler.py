"""Turns tasks into groups of episodes, on one engine."""

from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from llmrl.chat import ChatFormat
from llmrl.config.training import MAX_GENERATIONS
from llmrl.engines.protocol import Engine, Sampling
from llmrl.envs.world import Scene
from llmrl.errors import UsageError
from llmrl.rollout.driver import Driver, Procedure
from llmrl.rollout.episodes import Limits, Play
from llmrl.types import Episode, Task
lazy from llmrl.rollout.agent import AgentPlay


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
        size, groups = settings.num_generations, [list[Episode]() for _ in tasks]
        with closing(self.driver(settings)) as driver, driver.engaged():
            for place, (task, seed, group) in enumerate(zip(tasks, seeds, groups)):
                own_scenes = scenes[place * size : (place + 1) * size] if scenes else ()
                self.add_group(driver, task, seed, settings, own_scenes, group.extend)
            while not driver.is_finished:
                driver.advance()
        return groups

    def driver(self, settings: RolloutSettings) -> Driver:
        stop_strings, decode = tuple(settings.stop_strings or ()), self._chat.tokenizer.decode
        sampling = Sampling(settings.temperature, settings.top_k, settings.top_p, self.stop_ids, stop_strings, decode)
        return Driver(self.engine, sampling)

    def add_group(
        self,
        driver: Driver,
        task: Task,
        seed: int,
        settings: RolloutSettings,
        scenes: Sequence[Scene],
        on_end: Callable[[list[Episode]], None],
    ) -> None:
        """Gives `driver` the task's episodes, which `on_end` gets once all have ended. `scenes` may be empty."""
        limits = Limits(settings.max_completion_length, settings.max_turn_length, settings.max_turns, self._context)
        ended: dict[int, Episode] = {}

        def procedure(sample: int, key: int) -> Procedure:
            scene: Any = scenes[sample] if scenes else None
            play = (AgentPlay if scene and scene.has_agent else Play)(key, task, self._chat, self.stop_ids, limits)
            episode = yield from play.run(seed, sample, scene)
            # Greedy tokens are scored at temperature 1.
            ended[sample] = replace(episode, temperature=settings.temperature or 1.0)
            if len(ended) == settings.num_generations:
                on_end([ended[each] for each in sorted(ended)])

        for sample in range(settings.num_generations):
            driver.add(partial(procedure, sample))
