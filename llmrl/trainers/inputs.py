"""Everything about a run that can be opened and checked before any weights load."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from llmrl.algorithms.algorithm import Setup
from llmrl.algorithms.hooks import ADVANTAGE_ARGUMENTS, AdvantageHook, LossHook
from llmrl.algorithms.teacher import teacher_source
from llmrl.chat import ChatFormat
from llmrl.config import TrainingConfig
from llmrl.data.layouts import CONVERSATION_COLUMNS
from llmrl.data.pictures import PICTURE_COLUMNS
from llmrl.data.schedule import Schedule, is_stream, read_tasks
from llmrl.data.sources import folders_of, open_dataset
from llmrl.data.tasks import TaskReader
from llmrl.data.templates import template_fields
from llmrl.distributed.ranks import Ranks
from llmrl.envs.world import World
from llmrl.errors import UsageError
from llmrl.models.loading import ModelSource
from llmrl.models.probe import context_length
from llmrl.models.vision.processor import reads_pictures
from llmrl.models.vision.sight import NOT_FOR_CRITIC_MODEL, NOT_WHEN_SHARDED
from llmrl.rewards.loading import load_rewards
from llmrl.rewards.scoring import Scorer
from llmrl.seeds import derive_seed, seeded_globals
from llmrl.types import Task


class Inputs:
    def __init__(
        self,
        model: Any,
        config: TrainingConfig,
        reward_funcs: Any,
        processing_class: Any = None,
        tools: Any = None,
        environment_factory: Any = None,
        *,
        advantage_func: Any = None,
        loss_func: Any = None,
        teacher_model: Any = None,
    ) -> None:
        self._config = config
        self.source = ModelSource(model, config.loading_kwargs)
        tokenizer = self.source.tokenizer(processing_class)
        processor = self.source.processor(processing_class, config.image_processor_kwargs)
        self.chat = ChatFormat(tokenizer, config.chat_template_kwargs, processor)
        self.rewards = load_rewards(reward_funcs, config.reward_weights)
        self.world = None
        if tools or environment_factory:
            self.world = World(
                tools, environment_factory, timeout=config.tool_timeout, max_output=config.max_tool_output
            )
            if self.world.has_tools:
                self.chat.require_tools()
        self._has_environment = environment_factory is not None
        has_rewards = bool(self.rewards or (self.world and self.world.gives_rewards))
        self.teacher = None
        if teacher_model is not None:
            self.teacher = teacher_source(teacher_model, self.source, self.chat.tokenizer, config.trust_kwargs)
            self.teacher.processor(processing_class, config.image_processor_kwargs)
        elif not has_rewards:
            raise UsageError("No reward was given. Set reward_funcs to a function, a built-in or a reward model.")
        self.setup = Setup(AdvantageHook.of(advantage_func), LossHook.of(loss_func), bool(self.teacher), has_rewards)
        self.scorer = Scorer(self.rewards, config.reward_timeout, config.max_reward_failure_rate)

    @property
    def eval_length(self) -> int:
        return self._config.eval_max_completion_length or self._config.max_completion_length

    @property
    def _picture_refusal(self) -> str | None:
        if not self.chat.reads_pictures:
            return None
        if self._config.vllm_server_base_url:
            return "llmrl sends no pictures to vLLM. Leave vllm_server_base_url unset, to use the built-in engine."
        if getattr(self._config, "critic_model", None):
            return NOT_FOR_CRITIC_MODEL
        if self.teacher and not reads_pictures(self.teacher.config):
            return "There is a picture, and teacher_model reads text alone."
        return NOT_WHEN_SHARDED if self.teacher and Ranks.join().shards else None

    def _open(self, source: Any, name: str, split: str, streaming: bool) -> tuple[Any, TaskReader]:
        config = self._config
        pointing = "To point it at another column, use `columns` beside its `name`."
        columns = [
            (name, required, f"The reward {reward.name} reads it. {pointing}")
            for reward in self.rewards
            for name, required in reward.columns.items()
        ]
        if (hook := self.setup.advantage_func) and name == "train_dataset":
            advice = f"{hook} reads it, since it is none of {', '.join(ADVANTAGE_ARGUMENTS)}."
            columns += [(*column, advice) for column in hook.other_arguments(ADVANTAGE_ARGUMENTS).items()]
        contexts = (context_length(source.config) for source in (self.source, self.teacher) if source)
        wanted = {
            config.prompt_column,
            *CONVERSATION_COLUMNS,
            *(PICTURE_COLUMNS if self.chat.reads_pictures else ()),
            *template_fields(config.prompt_template or ""),
            *(name for name, _, _ in columns),
        }
        rows = open_dataset(
            source,
            name,
            subset=config.dataset_config,
            split=split,
            streaming=streaming,
            text_column=config.prompt_column,
            wanted=wanted,
        )
        return rows, TaskReader(
            source if isinstance(source, str) else name,
            self.chat,
            min(filter(None, contexts), default=None),
            config.max_completion_length,
            prompt_column=config.prompt_column,
            prompt_template=config.prompt_template,
            system_prompt=config.system_prompt,
            as_chat=config.as_chat or self.world is not None,
            skip_long_prompts=config.skip_long_prompts,
            needed_columns=[(name, advice) for name, required, advice in columns if required],
            tools_for=self.world.schemas if self.world else lambda row: (),
            folders=folders_of(source),
            picture_refusal=self._picture_refusal,
        )

    def schedule(self, train_dataset: Any, *, hold_out: bool) -> Schedule:
        if train_dataset is None and self._has_environment:
            train_dataset, hold_out = self._blank_rows, False
        if train_dataset is None:
            raise UsageError("No train_dataset was given. Set it to a file, a hub name or a list of rows.")
        config = self._config
        rows, reader = self._open(train_dataset, "train_dataset", config.dataset_train_split, config.dataset_streaming)
        holdout = (config.eval_size or 0) if hold_out else 0
        if holdout:
            reader = replace(reader, max_completion_length=max(config.max_completion_length, self.eval_length))
        # A generator that draws from the global streams then holds out the same rows at each start.
        with seeded_globals(derive_seed("holdout")):
            return Schedule(
                rows,
                reader,
                seed=config.seed,
                shuffle=config.shuffle_dataset,
                holdout=holdout,
                prompts_are_tasks=not self._has_environment,
            )

    def _blank_rows(self) -> Iterator[dict[str, Any]]:
        """For an environment whose reset writes the whole prompt."""
        for _ in range(self._config.eval_size or 1):
            yield {self._config.prompt_column: [{"role": "user", "content": ""}]}

    def eval_tasks(self, eval_dataset: Any, schedule: Schedule | None = None, *, whole: bool = False) -> list[Task]:
        """Those of `eval_dataset` or, without one, the rows that `schedule` holds out.

        With `whole`, `eval_size` limits only a stream.
        """
        if eval_dataset is None:
            if schedule is None or schedule.held_out or not (self._has_environment and self._config.eval_size):
                return schedule.held_out if schedule else []
            eval_dataset = self._blank_rows
        rows, reader = self._open(eval_dataset, "eval_dataset", self._config.dataset_test_split, False)
        limit = None if whole and not is_stream(rows) else self._config.eval_size
        with seeded_globals(derive_seed("holdout")):
            return read_tasks(rows, replace(reader, max_completion_length=self.eval_length), limit)
