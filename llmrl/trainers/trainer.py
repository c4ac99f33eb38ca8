"""Builds the parts of a run from the user's arguments."""

import inspect
import os
from collections.abc import Collection, Mapping
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any, ClassVar

from accelerate import PartialState
from transformers import TrainerState
from transformers.trainer_utils import TrainOutput

from llmrl.algorithms import algorithm_for
from llmrl.config import GRPOConfig, TrainingConfig
from llmrl.config.from_trl import Translation, trl_class
from llmrl.config.mixture import is_mixture
from llmrl.config.options import TRL_ADVICE, declared_types, refuse, unknown_names
from llmrl.config.training import REWARD_MODEL_BETA
from llmrl.data.schedule import HeldOutRow
from llmrl.distributed.ranks import Ranks
from llmrl.distributed.start import require_same
from llmrl.errors import UsageError
from llmrl.redaction import redacted
from llmrl.reporting.diagnosis import Diagnosis
from llmrl.reporting.metrics import agent_datasets
from llmrl.reporting.trackers import require_installed
from llmrl.rewards.models import RewardModel
from llmrl.rollout.collector import Collector
from llmrl.runs.folder import RunFolder
from llmrl.runs.hub import Repository
from llmrl.runs.identity import (
    Identity,
    code_identity,
    data_identity,
    format_1_identity,
    method_identity,
    model_identity,
)
from llmrl.runs.logs import held_out_rows
from llmrl.runs.model_card import model_card
from llmrl.runs.run import Run
from llmrl.session import Session
from llmrl.trainers.callbacks import Callbacks
from llmrl.trainers.description import recorded, recorded_rows, summary
from llmrl.trainers.inputs import Inputs
from llmrl.trainers.loop import Loop, steps_for

# TRL scripts often pass these with the values that switch them off.
_IDLE_IN_TRL = {"reward_processing_classes": None, "optimizers": (None, None), "rollout_func": None}


def _refuse_unknown(arguments: Mapping[str, Any], config_class: type[TrainingConfig]) -> None:
    names = [name for name, value in arguments.items() if name not in _IDLE_IN_TRL or value != _IDLE_IN_TRL[name]]
    misplaced = dict.fromkeys(declared_types(config_class), f"set it in {config_class.__name__}, and pass that as args")
    refuse(unknown_names(names, inspect.signature(Trainer).parameters, config_class.command, TRL_ADVICE | misplaced))


def _with_quantization(args: TrainingConfig, quantization_config: Any) -> TrainingConfig:
    if quantization_config is None:
        return args
    settings = quantization_config if isinstance(quantization_config, dict) else quantization_config.to_diff_dict()
    return replace(args, model_init_kwargs=(args.model_init_kwargs or {}) | {"quantization_config": settings})


def _with_defaults(args: TrainingConfig, *, has_reward_model: bool) -> TrainingConfig:
    """A run that is resumed keeps the defaults that it began with."""
    began = {} if args.overwrite_output_dir else RunFolder(args.output_dir).checkpointed_options()
    # A learned reward can pay well for gibberish, unless a KL term holds the policy to language.
    if has_reward_model and not args.beta and "beta" not in args.given and began.get("beta") != 0:
        args = replace(args, beta=REWARD_MODEL_BETA)
    if args.use_peft and args.lora_target_modules is None and began.get("lora_target_modules") == "all-linear":
        args = replace(args, lora_target_modules="all-linear")
    return args


def _held_out_so_far(args: TrainingConfig) -> list[HeldOutRow]:
    """By a run that may be resumed, and that has been training on all the other rows."""
    folder = RunFolder(args.output_dir)
    if args.overwrite_output_dir or not folder.checkpoints():
        return []
    return held_out_rows(folder.path) or []


class Trainer:
    """
    Args:
        model: A hub name, a folder or a loaded model, with or without an adapter. A loaded one is trained in place.
        reward_funcs: One reward or a list: functions, reward models, or their names.
        args: The settings. `GRPOTrainer` also takes a `trl.GRPOConfig`.
        train_dataset: A `Dataset`, an `IterableDataset`, a list of dicts, a generator function, a file or a hub name.
            Or several, as a dict of each one's settings by name.
        eval_dataset: The same, evaluated before and after training.
        processing_class: The tokenizer; the model's own if unset.
        peft_config: An adapter to add, in place of the one that `use_peft` describes.
        callbacks: transformers' `TrainerCallback`s.
        tools: Typed functions with docstrings, or pairs of a JSON schema and a function, which the model may call.
        environment_factory: Makes an environment for each episode.
        agent: A program that runs one episode against an OpenAI-compatible address, and may return its reward.
        advantage_func: Gives the advantages of a group's episodes, in place of the config's estimator.
        loss_func: Gives a loss term for each action, in place of the clipped surrogate.
        teacher_model: A frozen model to distil from. Rewards are then optional.
        quantization_config: A `BitsAndBytesConfig`, for a model that is given by name.
    """

    config_class: ClassVar[type[TrainingConfig]]

    def __init__(
        self,
        model: Any,
        reward_funcs: Any = None,
        args: Any = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        peft_config: Any = None,
        callbacks: list[Any] | None = None,
        tools: list[Any] | None = None,
        environment_factory: Any = None,
        *,
        agent: Any = None,
        advantage_func: Any = None,
        loss_func: Any = None,
        teacher_model: Any = None,
        quantization_config: Any = None,
        **unknown: Any,
    ) -> None:
        _refuse_unknown(unknown, self.config_class)
        given: Any = self.config_class() if args is None else args
        args = given
        self._is_from_trl = self.config_class is GRPOConfig and trl_class(args) is not None
        if self._is_from_trl:
            args = Translation(given).config
            if given.use_cpu:
                os.environ["ACCELERATE_USE_CPU"] = "true"
        if not isinstance(args, self.config_class):
            raise UsageError(f"{type(self).__name__} takes llmrl.{self.config_class.__name__}, not {type(args)}.")
        args = _with_quantization(args, quantization_config)
        # Whatever can be refused without the weights is, before they load.
        self.ranks = ranks = Ranks.join()
        # From here on, no message shows their secrets.
        redacted([args.model_init_kwargs, reward_funcs, recorded_rows(train_dataset)])
        require_installed(args.report_to)
        if eval_dataset is not None and is_mixture(train_dataset):
            raise UsageError("With several datasets, give eval_dataset under the name of each.")
        named = {"advantage_func": advantage_func, "loss_func": loss_func, "teacher_model": teacher_model}
        named |= {"agent": agent, "train_dataset": train_dataset}
        inputs = Inputs(model, args, reward_funcs, processing_class, tools, environment_factory, **named)
        self._inputs, setup = inputs, inputs.setup
        run_rows = _held_out_so_far(args)
        schedule = inputs.schedule(train_dataset, hold_out=eval_dataset is None, run_rows=run_rows)
        eval_tasks = inputs.eval_tasks(eval_dataset, schedule)
        schedule.leave_out(eval_tasks)
        self.survey = schedule.survey()
        translation = Translation(given, schedule.epoch_size) if self._is_from_trl else None
        if translation:
            args = _with_quantization(translation.config, quantization_config)
        has_reward_model = any(isinstance(reward.function, RewardModel) for reward in inputs.rewards)
        args = _with_defaults(args, has_reward_model=has_reward_model)
        algorithm = algorithm_for(args, setup)
        algorithm.check()
        if algorithm.draws_by_signal and not schedule.has_epochs:
            raise UsageError(f"draw_by_signal needs rows that come round again, and {schedule.name} is a stream.")
        if not eval_tasks and (args.eval_steps or args.keep_best):
            raise UsageError("eval_steps and keep_best need held-out prompts. Give eval_dataset, or set eval_size.")
        longest_prompt = max(*self.survey.lengths, *(len(task.prompt_ids) for task in eval_tasks), 0)
        total_steps = steps_for(schedule, args)

        self.session = session = Session(
            inputs.source,
            replace(args, max_steps=total_steps),
            inputs.chat.tokenizer,
            peft_config,
            loss_func=setup.loss_func,
            teacher_model=inputs.teacher,
            algorithm=algorithm,
            max_length=longest_prompt + max(args.max_completion_length, args.eval_length),
        )
        self.model, self.processing_class = session.model, session.processing_class
        self.args = args = replace(args, learning_rate=session.learning_rate)
        self.state = TrainerState(
            max_steps=total_steps, is_world_process_zero=ranks.is_main, is_local_process_zero=ranks.is_first_on_its_node
        )
        self._callbacks = Callbacks(
            callbacks or [], args, given, self.state, self.model, self.processing_class, session.optimizer, ranks
        )
        collector = Collector(session.sampling, inputs.scorer, inputs.worlds, ranks, self.state)
        schedule.limit_context(session.context)
        self.schedule, self.rewards = schedule, inputs.rewards
        self.loop = Loop(
            session,
            algorithm,
            ranks,
            self.schedule,
            collector,
            eval_tasks,
            self._callbacks,
            args,
            self.survey.repeats,
        )

        self._settings = {
            "model": inputs.source.name,
            "reward_funcs": recorded(reward_funcs),
            **({"peft_config": recorded(peft_config)} if peft_config else {}),
            "tools": recorded(tools),
            "environment_factory": recorded(environment_factory),
            "agent": recorded(agent),
            "train_dataset": recorded_rows(train_dataset),
            "eval_dataset": recorded_rows(eval_dataset),
            "advantage_func": recorded(advantage_func),
            "loss_func": recorded(loss_func),
            "teacher_model": inputs.teacher and (inputs.teacher.name or recorded(teacher_model)),
            **asdict(args),
        }
        method = self.config_class.__name__.removesuffix("Config")
        self._card = partial(model_card, self._settings, method, reads_pictures=inputs.chat.reads_pictures)
        self._repository = Repository(args, getattr(given, "hub_token", None))
        data = data_identity(self.survey.fingerprint, eval_tasks, self.processing_class)
        require_same(ranks, data, "Give every rank the same rows in the same order, and seed any shuffle or split.")
        is_saved_adapter = inputs.source.has_adapter and isinstance(model, str | Path)
        has_reference = session.networks.reference is not None
        has_random_start = hasattr(self.model, "peft_config") and not has_reference and not is_saved_adapter
        self._identity = Identity(
            args,
            model_identity(self.model, has_random_start=has_random_start)
            | data
            | code_identity(inputs.rewards, inputs.worlds)
            | method_identity(setup, session.teacher_fingerprint),
            format_1_identity(self.model, inputs.rewards, eval_tasks),
            has_reference,
            schedule.held_out_rows,
            not {*schedule.held_out_rows} <= {*run_rows},
        )
        has_agent = bool(agent_datasets(inputs.worlds))
        self._summary = summary(
            args, session, self.survey, total_steps, has_reward_model=has_reward_model, has_agent=has_agent
        )
        if translation:
            self._summary = f"{translation.describe()}\n{self._summary}"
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
        if self.args.push_to_hub:
            self._open_repository()
        diagnosis = Diagnosis(self.args.compares_groups, self._inputs.setup.may_learn_from_ties)
        decode = self._inputs.chat.verbatim
        run = Run(self._identity, session.store, self.ranks, self.state.max_steps, diagnosis, self._card, decode)
        try:
            with run.opened(resume_from_checkpoint, allowed, self._settings):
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
        if self.args.push_to_hub:
            run.display.say(f"It is also at {self._upload(f'Step {run.position.step}')}.")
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
        """Writes the model (or adapter), its tokenizer, its card and any critic.

        By default they go to `final/` in the run's folder or, under TRL's config, to that folder itself.
        """
        if output_dir is None and not self._is_from_trl:
            return self._save_final()
        path = Path(self.args.output_dir if output_dir is None else output_dir).expanduser()
        self.session.store.save_model(path, self.state.global_step, self._current_card())

    def _current_card(self) -> str:
        return self._card(self.state.global_step, self._run.evaluations if self._run else [])

    @property
    def _final(self) -> Path:
        return RunFolder(self.args.output_dir).path / "final"

    def _save_final(self) -> None:
        if not (self._run and self._run.owns_folder) and self.ranks.on_main(self._final.exists):
            raise UsageError(f"{self._final} is not this run's. Give save_model another folder.")
        self.session.store.replace_model(self._final, self.state.global_step, self._current_card())

    def push_to_hub(self, commit_message: str | None = None, *, dataset_name: str | None = None) -> str:
        """Saves the model to `final/` and uploads that. Returns the commit's address.

        `dataset_name` names the training data in the model card.
        """
        self._settings["train_dataset"] = dataset_name or self._settings["train_dataset"]
        self._open_repository()
        self._save_final()
        return self._upload(commit_message or f"Step {self.state.global_step}")

    @property
    def hub_model_id(self) -> str:
        """The repository that the model is pushed to."""
        return self._repository.name

    def _open_repository(self) -> None:
        self._repository.name = self.ranks.on_main(self._repository.create)

    def _upload(self, message: str) -> str:
        return self.ranks.on_main(lambda: self._repository.upload(self._final, message))

    @property
    def accelerator(self) -> PartialState:
        """For scripts that use `print`, `is_main_process` or `wait_for_everyone` of TRL's."""
        return PartialState(cpu=self.ranks.device.type == "cpu")

    def end(self) -> None:
        """Waits for every rank. TRL's scripts finish with this call; our trackers have closed with `train`."""
        self.ranks.gather(lambda: None)

    def add_callback(self, callback: Any) -> None:
        """Takes one of transformers' `TrainerCallback`s."""
        self._callbacks.add(callback)
