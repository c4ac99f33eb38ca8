"""One dataset's prompt settings, rewards and environment, and the tasks that its rows give."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from llmrl.algorithms.hooks import ADVANTAGE_ARGUMENTS, AdvantageHook
from llmrl.config import TrainingConfig
from llmrl.data.layouts import CONVERSATION_COLUMNS
from llmrl.data.pictures import PICTURE_COLUMNS
from llmrl.data.schedule import HeldOutRow, Schedule, is_stream, read_tasks
from llmrl.data.sources import folders_of, open_dataset
from llmrl.data.tasks import TaskReader
from llmrl.data.templates import template_fields
from llmrl.envs.world import World
from llmrl.errors import UsageError
from llmrl.rewards.loading import Reward
from llmrl.seeds import derive_seed, seeded_globals
from llmrl.types import Task


@dataclass(frozen=True)
class TaskSet:
    name: str | None  # in a mixture
    config: TrainingConfig
    rewards: Sequence[Reward]
    world: World | None
    advantage_func: AdvantageHook | None
    reader: TaskReader  # with what depends on the model alone

    @property
    def _makes_tasks(self) -> bool:
        return self.world is not None and self.world.makes_tasks

    def _columns(self, role: str) -> list[tuple[str, bool, str]]:
        """Those that the user's code reads, each with whether it is required, and advice for when it is missing."""
        pointing = "To point it at another column, use `columns` beside its `name`."
        readers = [(reward.columns, f"The reward {reward.name} reads it. {pointing}") for reward in self.rewards]
        if self.world:
            readers.append((self.world.columns, "The agent reads it."))
        if (hook := self.advantage_func) and role == "train_dataset":
            advice = f"{hook} reads it, since it is none of {', '.join(ADVANTAGE_ARGUMENTS)}."
            readers.append((hook.other_arguments(ADVANTAGE_ARGUMENTS), advice))
        return [(*column, advice) for columns, advice in readers for column in columns.items()]

    def _open(self, source: Any, role: str, split: str, streaming: bool) -> tuple[Any, TaskReader]:
        config, world, columns = self.config, self.world, self._columns(role)
        wanted = {
            config.prompt_column,
            *CONVERSATION_COLUMNS,
            *(PICTURE_COLUMNS if self.reader.chat.reads_pictures else ()),
            *template_fields(config.prompt_template or ""),
            *(name for name, _, _ in columns),
        }
        rows = open_dataset(
            source,
            role,
            subset=config.dataset_config,
            split=split,
            streaming=streaming,
            text_column=config.prompt_column,
            wanted=wanted,
        )
        label, has_agent = source if isinstance(source, str) else role, world is not None and world.agent is not None
        return rows, replace(
            self.reader,
            name=f"{self.name}'s {label}" if self.name else label,
            dataset=self.name,
            prompt_column=config.prompt_column,
            prompt_template=config.prompt_template,
            system_prompt=config.system_prompt,
            as_chat=config.as_chat or world is not None,
            needs_prompt=world is None or world.needs_prompt,
            skip_long_prompts=config.skip_long_prompts,
            needed_columns=[(name, advice) for name, required, advice in columns if required],
            tools_for=world.schemas if world else lambda row: (),
            folders=folders_of(source),
            picture_refusal="An agent's messages hold only text." if has_agent else self.reader.picture_refusal,
        )

    def schedule(
        self, train_dataset: Any, *, hold_out: bool, run_size: int | None, run_rows: Collection[HeldOutRow]
    ) -> Schedule:
        """`run_size` is how many rows an earlier run held out. Another number would pick rows that it trained on."""
        if train_dataset is None and self._makes_tasks:
            train_dataset, hold_out = self._blank_rows, False
        if train_dataset is None:
            raise UsageError("No train_dataset was given. Set it to a file, a hub name or a list of rows.")
        config = self.config
        rows, reader = self._open(train_dataset, "train_dataset", config.dataset_train_split, config.dataset_streaming)
        holdout = (config.eval_size or 0) if hold_out else 0
        if holdout and run_size is not None:
            if not run_size:
                raise UsageError(f"The run held out no rows of {reader.name}. Give eval_dataset.")
            holdout = run_size
        if holdout:
            reader = replace(reader, max_completion_length=max(config.max_completion_length, config.eval_length))
        # A generator that draws from the global streams then holds out the same rows at each start.
        with seeded_globals(derive_seed("holdout")):
            return Schedule(
                rows,
                reader,
                seed=config.seed,
                shuffle=config.shuffle_dataset,
                holdout=holdout,
                run_rows=run_rows,
                prompts_are_tasks=not self._makes_tasks,
            )

    def _blank_rows(self) -> Iterator[dict[str, Any]]:
        """For an environment or agent that writes the whole prompt."""
        for _ in range(self.config.eval_size or 1):
            yield {self.config.prompt_column: [{"role": "user", "content": ""}]}

    def eval_tasks(self, eval_dataset: Any, schedule: Schedule | None, *, whole: bool) -> list[Task]:
        config = self.config
        if eval_dataset is None:
            if schedule is None or schedule.held_out or not (self._makes_tasks and config.eval_size):
                return schedule.held_out[: config.eval_size] if schedule else []
            eval_dataset = self._blank_rows
        rows, reader = self._open(eval_dataset, "eval_dataset", config.dataset_test_split, False)
        limit = None if whole and not is_stream(rows) else config.eval_size
        with seeded_globals(derive_seed("holdout")):
            return read_tasks(rows, replace(reader, max_completion_length=config.eval_length), limit)
