"""Everything about a run that can be opened and checked before any weights load."""

from dataclasses import replace
from typing import Any

from llmrl.chat import ChatFormat
from llmrl.config import TrainingConfig
from llmrl.data.schedule import Schedule, read_tasks
from llmrl.data.sources import open_dataset
from llmrl.data.tasks import TaskReader, template_fields
from llmrl.errors import UsageError
from llmrl.models.loading import ModelSource
from llmrl.models.traits import context_length
from llmrl.rewards.loading import load_rewards
from llmrl.rewards.scoring import Scorer
from llmrl.types import Task


class Inputs:
    def __init__(self, model: Any, reward_funcs: Any, config: TrainingConfig, processing_class: Any = None) -> None:
        if model is None:
            raise UsageError("No model was given. Set model to a hub name or a folder.")
        self._config = config
        self.source = ModelSource(model, config.model_init_kwargs)
        self.chat = ChatFormat(self.source.tokenizer(processing_class), config.chat_template_kwargs)
        self.rewards = load_rewards(reward_funcs, config.reward_weights)
        if not self.rewards:
            raise UsageError("No reward was given. Set reward_funcs to a function, a built-in or a reward model.")
        self.scorer = Scorer(self.rewards, config.reward_timeout, config.max_reward_failure_rate)

    @property
    def eval_length(self) -> int:
        return self._config.eval_max_completion_length or self._config.max_completion_length

    def _open(self, source: Any, name: str, split: str, streaming: bool) -> tuple[Any, TaskReader]:
        config = self._config
        columns = [
            (name, required, reward.name) for reward in self.rewards for name, required in reward.columns.items()
        ]
        wanted = {
            config.prompt_column,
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
            context_length(self.source.config),
            config.max_completion_length,
            prompt_column=config.prompt_column,
            prompt_template=config.prompt_template,
            system_prompt=config.system_prompt,
            as_chat=config.as_chat,
            skip_long_prompts=config.skip_long_prompts,
            needed_columns=[(name, f"The reward {user}") for name, required, user in columns if required],
        )

    def schedule(self, train_dataset: Any, *, hold_out: bool) -> Schedule:
        if train_dataset is None:
            raise UsageError("No train_dataset was given. Set it to a file, a hub name or a list of rows.")
        config = self._config
        rows, reader = self._open(train_dataset, "train_dataset", config.dataset_train_split, config.dataset_streaming)
        holdout = (config.eval_size or 0) if hold_out else 0
        if holdout:
            reader = replace(reader, max_completion_length=max(config.max_completion_length, self.eval_length))
        return Schedule(rows, reader, seed=config.seed, shuffle=config.shuffle_dataset, holdout=holdout)

    def eval_tasks(self, eval_dataset: Any) -> list[Task]:
        rows, reader = self._open(eval_dataset, "eval_dataset", self._config.dataset_test_split, False)
        return read_tasks(rows, replace(reader, max_completion_length=self.eval_length), self._config.eval_size)
