"""Builds the parts of a run from the user's arguments."""

import inspect
from collections.abc import Collection
from dataclasses import asdict, replace
from pathlib import Path
from statistics import fmean
from typing import Any, ClassVar

from transformers import TrainerState
from transformers.trainer_utils import TrainOutput

from llmrl.config import TrainingConfig
from llmrl.config.options import refuse_unknown
from llmrl.config.training import REWARD_MODEL_BETA
from llmrl.distributed.ranks import Ranks
from llmrl.distributed.start import require_same
from llmrl.errors import UsageError
from llmrl.redaction import redacted
from llmrl.reporting.trackers import require_installed
from llmrl.rewards.models import RewardModel
from llmrl.rollout.collector import Collector
from llmrl.runs.folder import RunFolder
from llmrl.runs.identity import Identity, code_identity, data_identity, format_1_identity, model_identity
from llmrl.runs.run import Run
from llmrl.session import Session
from llmrl.trainers.callbacks import Callbacks
from llmrl.trainers.description import recorded, recorded_rows, summary
from llmrl.trainers.inputs import Inputs
from llmrl.trainers.loop import Loop


def _with_defaults(args: TrainingConfig, *, has_reward_model: bool) -> TrainingConfig:
    """A run that is resumed keeps the defaults that it began with."""
    began = {} if args.overwrite_output_dir else RunFolder(args.output_dir).checkpointed_options()
    # A learned reward can pay well for gibberish, unless a KL term holds the policy to language.
    if has_reward_model and not args.beta and "beta" not in args.given and began.get("beta") != 0:
        args = replace(args, beta=REWARD_MODEL_BETA)
    if args.use_peft and args.lora_target_modules is None and began.get("lora_target_modules") == "all-linear":
        args = replace(args, lora_target_modules="all-linear")
    return args


class Trainer:
    """
    Args:
        model: A hub name, a folder or a loaded model, with or without an adapter. A loaded one is trained in place.
        reward_funcs: One reward or a list: functions, reward models, or their names.
        args: The settings.
        train_dataset: A `Dataset`, an `IterableDataset`, a list of dicts, a generator function, a file or a hub name.
        eval_dataset: The same, evaluated before and after training.
        processing_class: The tokenizer; the model's own if unset.
        peft_config: An adapter to add, in place of the one that `use_peft` describes.
        callbacks: transformers' `TrainerCallback`s.
        tools: Typed functions with docstrings, which the model may call.
        environment_factory: Makes an environment for each episode.
    """

    config_class: ClassVar[type[TrainingConfig]]

    def __init__(
        self,
        model: Any,
        reward_funcs: Any = None,
        args: TrainingConfig | None = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        peft_config: Any = None,
        callbacks: list[Any] | None = None,
        tools: list[Any] | None = None,
        environment_factory: Any = None,
        **unknown: Any,
    ) -> None:
        refuse_unknown(unknown, inspect.signature(Trainer).parameters)
        args = self.config_class() if args is None else args
        if not isinstance(args, self.config_class):
            raise UsageError(f"{type(self).__name__} takes llmrl.{self.config_class.__name__}, not {type(args)}.")
        # Whatever can be refused without the weights is, before they load.
        self.ranks = ranks = Ranks.join()
        redacted([args.model_init_kwargs, reward_funcs])  # From here on, no message shows their secrets.
        require_installed(args.report_to)
        self._inputs = inputs = Inputs(model, args, reward_funcs, processing_class, tools, environment_factory)
        schedule = inputs.schedule(train_dataset, hold_out=eval_dataset is None)
        eval_tasks = inputs.eval_tasks(eval_dataset, schedule)
        schedule.leave_out(eval_tasks)
        self.survey = schedule.survey()
        has_reward_model = any(isinstance(reward.function, RewardModel) for reward in inputs.rewards)
        args = _with_defaults(args, has_reward_model=has_reward_model)
        if not eval_tasks and (args.eval_steps or args.keep_best):
            raise UsageError("eval_steps and keep_best need held-out prompts. Give eval_dataset, or set eval_size.")
        longest_prompt = max(*self.survey.lengths, *(len(task.prompt_ids) for task in eval_tasks), 0)
        total_steps = schedule.total_steps(args)

        self.session = session = Session(
            inputs.source,
            replace(args, max_steps=total_steps),
            inputs.chat.tokenizer,
            peft_config,
            max_length=longest_prompt + max(args.max_completion_length, inputs.eval_length),
        )
        self.model, self.processing_class = session.model, session.processing_class
        self.args = args = replace(args, learning_rate=session.learning_rate)
        self.state = TrainerState(
            max_steps=total_steps, is_world_process_zero=ranks.is_main, is_local_process_zero=ranks.is_first_on_its_node
        )
        self._callbacks = Callbacks(
            callbacks or [], args, self.state, self.model, self.processing_class, session.optimizer, ranks
        )
        collector = Collector(session.sampling, inputs.scorer, inputs.world, ranks, self.state)
        schedule.limit_context(session.context)
        self.schedule, self.rewards = schedule, inputs.rewards
        self.loop = Loop(
            session,
            session.algorithm,
            ranks,
            self.schedule,
            collector,
            eval_tasks,
            self._callbacks,
            args,
            self.survey.repeats,
        )

        self._arguments = {
            "model": inputs.source.name,
            "reward_funcs": recorded(reward_funcs),
            **({"peft_config": recorded(peft_config)} if peft_config else {}),
            "tools": recorded(tools),
            "environment_factory": recorded(environment_factory),
            "train_dataset": recorded_rows(train_dataset),
            "eval_dataset": recorded_rows(eval_dataset),
        }
        data = data_identity(self.survey.fingerprint, eval_tasks, self.processing_class)
        require_same(ranks, data, "Give every rank the same rows in the same order, and seed any shuffle or split.")
        is_saved_adapter = inputs.source.has_adapter and isinstance(model, str | Path)
        has_random_start = hasattr(self.model, "peft_config") and not args.beta and not is_saved_adapter
        self._identity = Identity(
            args,
            model_identity(self.model, has_random_start=has_random_start)
            | data
            | code_identity(inputs.rewards, reward_funcs, inputs.world),
            format_1_identity(self.model, inputs.rewards, eval_tasks),
        )
        self._summary = summary(args, session, self.survey, total_steps, has_reward_model=has_reward_model)
        self._run: Run | None = None
        self._is_training = False
        self._callbacks.call("on_init_end")

    def train(
        self, resume_from_checkpoint: bool | str | Path | None = None, *, allow_changes: str | Collection[str] = ()
    ) -> TrainOutput:
        """With `True`, goes on from the last checkpoint in `output_dir`, or starts if there is none yet.

        `allow_changes` names the options and arguments that may differ from the checkpoint's.
        """
        session, allowed = self.session, [allow_changes] if isinstance(allow_changes, str) else allow_changes
        session.restart()
        run = Run(self._identity, session.store, self.ranks, self.state.max_steps)
        try:
            with run.opened(resume_from_checkpoint, allowed, self._arguments | asdict(self.args)):
                self._run, self._is_training = run, True
                run.display.say(self._summary)
                self.loop.train(run)
        except BaseException as error:
            # Gathering a sharded model takes every rank.
            if self.ranks.all_have(error):
                session.restore_model()
            raise
        finally:
            self._is_training = False
        session.restore_model()
        history = self.state.log_history
        losses = [metrics["loss"] for metrics in history if "loss" in metrics]
        return TrainOutput(run.position.step, fmean(losses or [0.0]), {**metrics for metrics in history[-2:]})

    def evaluate(self, eval_dataset: Any = None) -> dict[str, Any]:
        """Metrics on `eval_dataset` or else the run's held-out prompts, with the change since training began."""
        tasks = self.loop.eval_tasks if eval_dataset is None else self._inputs.eval_tasks(eval_dataset, whole=True)
        if not tasks:
            raise UsageError("There is nothing to evaluate on. Give eval_dataset, or set eval_size.")
        if not self._is_training:
            self.session.adopt_model()
        baseline = self._run.position.baseline if self._run and eval_dataset is None else None
        metrics = self.loop.evaluate(tasks).metrics(baseline)
        self._callbacks.call("on_evaluate", metrics=metrics)
        return metrics

    def save_model(self, output_dir: str | Path | None = None) -> None:
        """Writes the model (or adapter), its tokenizer and any critic; by default to `final/` in the run's folder."""
        store, step = self.session.store, self.state.global_step
        if output_dir is not None:
            return store.save_model(Path(output_dir).expanduser(), step)
        folder = RunFolder(self.args.output_dir)
        if not (self._run and self._run.owns_folder) and self.ranks.on_main((folder.path / "final").exists):
            raise UsageError(f"{folder.path / 'final'} is not this run's. Give save_model another folder.")
        store.replace_model(folder.path / "final", step)

    def add_callback(self, callback: Any) -> None:
        self._callbacks.add(callback)
