"""Everything about a run that can be opened and checked before any weights load."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from llmrl.algorithms.algorithm import Setup
from llmrl.algorithms.hooks import AdvantageHook, LossHook
from llmrl.algorithms.teacher import teacher_source
from llmrl.chat import ChatFormat
from llmrl.config import TrainingConfig
from llmrl.config.mixture import Part, is_mixture, naming, read_mixture
from llmrl.data.mixture import Mixture
from llmrl.data.schedule import HeldOutRow, Schedule
from llmrl.data.tasks import TaskReader
from llmrl.distributed.ranks import Ranks
from llmrl.envs.world import World
from llmrl.errors import UsageError
from llmrl.models.loading import ModelSource
from llmrl.models.probe import context_length
from llmrl.models.vision.processor import reads_pictures
from llmrl.models.vision.sight import NOT_FOR_CRITIC_MODEL, NOT_WHEN_SHARDED
from llmrl.rewards.loading import Reward, load_rewards
from llmrl.rewards.scoring import Scorer
from llmrl.trainers.task_set import TaskSet
from llmrl.types import Task
lazy from llmrl.engines.vllm.rollout import NO_PICTURES
lazy from llmrl.envs.agents.world import AgentWorld


class Inputs:
    """A run has one task set, named None, or one for each dataset of a mixture."""

    def __init__(
        self,
        model: Any,
        config: TrainingConfig,
        reward_funcs: Any,
        processing_class: Any = None,
        tools: Any = None,
        environment_factory: Any = None,
        *,
        agent: Any = None,
        train_dataset: Any = None,
        advantage_func: Any = None,
        loss_func: Any = None,
        teacher_model: Any = None,
    ) -> None:
        """`train_dataset` is needed here only if it is a mixture."""
        self._config = config
        self._parts = read_mixture(train_dataset, config) if is_mixture(train_dataset) else {}
        self.source = ModelSource(model, config.loading_kwargs)
        tokenizer = self.source.tokenizer(processing_class)
        processor = self.source.processor(processing_class, config.image_processor_kwargs)
        self.chat = ChatFormat(tokenizer, config.chat_template_kwargs, processor)
        self.teacher = None
        if teacher_model is not None:
            self.teacher = teacher_source(teacher_model, self.source, self.chat.tokenizer, config.trust_kwargs)
            self.teacher.processor(processing_class, config.image_processor_kwargs)

        parts: Mapping[Any, Part] = self._parts or {None: Part(1, {}, {}, config)}
        self.rewards = _load_rewards(reward_funcs, config, parts)
        self.scorer = Scorer(self.rewards, config.reward_timeout, config.max_reward_failure_rate)
        contexts = (context_length(source.config) for source in (self.source, self.teacher) if source)
        context, advantages = min(filter(None, contexts), default=None), AdvantageHook.of(advantage_func)
        reader = TaskReader("", self.chat, context, config.max_completion_length, picture_refusal=self._picture_refusal)
        guests = {"tools": tools, "environment_factory": environment_factory, "agent": agent}
        self._sets: dict[Any, TaskSet] = {}
        for name, part in parts.items():
            with naming(name):
                world = self._world(part.config, **{role: part.inputs.get(role, own) for role, own in guests.items()})
                rewards = [reward for reward in self.rewards if reward.judges(name)]
                self._sets[name] = TaskSet(name, part.config, rewards, world, advantages, reader)
        self.worlds = {name: each.world for name, each in self._sets.items() if each.world}
        self.setup = Setup(advantages, LossHook.of(loss_func), bool(self.teacher), self._has_rewards())

    def _world(self, config: TrainingConfig, tools: Any, environment_factory: Any, agent: Any) -> World | None:
        if agent is not None:
            if tools or environment_factory:
                raise UsageError("An agent runs its own loop and tools. Leave out tools and environment_factory.")
            return AgentWorld(agent, timeout=config.tool_timeout)
        if not (tools or environment_factory):
            return None
        world = World(tools, environment_factory, timeout=config.tool_timeout, max_output=config.max_tool_output)
        if world.has_tools:
            self.chat.require_tools()
        return world

    def _has_rewards(self) -> bool:
        """Only a teacher can do without, and then for every dataset or none."""
        sets = self._sets.values()
        lacking = [each.name for each in sets if not (each.rewards or (each.world and each.world.gives_rewards))]
        if lacking and (self.teacher is None or len(lacking) < len(sets)):
            with naming(lacking[0]):
                raise UsageError("No reward was given. Set reward_funcs to a function, a built-in or a reward model.")
        return not lacking

    @property
    def _picture_refusal(self) -> str | None:
        if not self.chat.reads_pictures:
            return None
        if self._config.vllm_server_base_url:
            return NO_PICTURES
        if getattr(self._config, "critic_model", None):
            return NOT_FOR_CRITIC_MODEL
        if self.teacher and not reads_pictures(self.teacher.config):
            return "There is a picture, and teacher_model reads text alone."
        return NOT_WHEN_SHARDED if self.teacher and Ranks.join().shards else None

    def schedule(
        self, train_dataset: Any, *, hold_out: bool, run_size: int | None = None, run_rows: Collection[HeldOutRow] = ()
    ) -> Schedule | Mixture:
        if not self._parts:
            return self._sets[None].schedule(train_dataset, hold_out=hold_out, run_size=run_size, run_rows=run_rows)
        schedules = {}
        for name, part in self._parts.items():
            rows, holds_out = part.inputs.get("train_dataset"), part.inputs.get("eval_dataset") is None
            if part.weight or holds_out:
                size = None if "eval_size" in part.options else run_size
                with naming(name):
                    schedules[name] = self._sets[name].schedule(
                        rows, hold_out=hold_out and holds_out, run_size=size, run_rows=run_rows
                    )
        return Mixture(schedules, self._parts)

    def eval_tasks(
        self, eval_dataset: Any, schedule: Schedule | Mixture | None = None, *, whole: bool = False
    ) -> list[Task]:
        """Those of `eval_dataset` or, without one, the rows that `schedule` holds out.

        With `whole`, `eval_size` limits only a stream.
        """
        if not (self._parts or isinstance(schedule, Mixture)):
            return self._sets[None].eval_tasks(eval_dataset, schedule, whole=whole)
        if eval_dataset is None:
            eval_dataset = {name: part.inputs.get("eval_dataset") for name, part in self._parts.items()}
        if not (isinstance(eval_dataset, Mapping) and eval_dataset.keys() <= self._parts.keys()):
            raise UsageError(f"With several datasets, give eval_dataset by name, of {', '.join(self._parts)}.")
        schedules, tasks = schedule.schedules if isinstance(schedule, Mixture) else {}, []
        for name, rows in eval_dataset.items():
            with naming(name):
                tasks += self._sets[name].eval_tasks(rows, schedules.get(name), whole=whole)
        return tasks


def _load_rewards(specs: Any, config: TrainingConfig, parts: Mapping[Any, Part]) -> list[Reward]:
    """The top level's are loaded once, for all the datasets that have none of their own."""
    sharing = [
        n for n, part in parts.items() if "reward_funcs" not in part.inputs and "reward_weights" not in part.options
    ]
    shared = load_rewards(specs, config.reward_weights) if sharing else []
    rewards = shared if len(sharing) == len(parts) else [replace(reward, datasets=sharing) for reward in shared]
    for name, part in parts.items():
        if name not in sharing:
            with naming(name):
                own = load_rewards(part.inputs.get("reward_funcs", specs), part.config.reward_weights)
            for reward in own:
                options = {**reward.options, "weight": reward.weight}  # so that a resume notices a change
                rewards.append(replace(reward, name=f"{name}/{reward.name}", options=options, datasets=[name]))
    return rewards
