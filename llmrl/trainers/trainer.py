"""Builds the parts of a run from the user's arguments."""

import inspect
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, ClassVar

import torch
from transformers import TrainerState
from transformers.trainer_utils import TrainOutput

from llmrl.algorithms.algorithm import Estimator
from llmrl.config import TrainingConfig
from llmrl.config.options import refuse_unknown
from llmrl.data.schedule import digest
from llmrl.distributed.ranks import Ranks
from llmrl.distributed.replicated import ReplicatedWeights
from llmrl.distributed.sharded import ShardedWeights
from llmrl.errors import UsageError
from llmrl.evaluation.results import Evaluation
from llmrl.learner.gradients import Learner
from llmrl.learner.passes import Passes
from llmrl.models.hardware import compute_dtype, reuse_freed_memory
from llmrl.models.loading import without_wrapper
from llmrl.models.network import Network, Networks
from llmrl.models.trainable import default_learning_rate, load_trainable, wants_adapter
from llmrl.references import describe
from llmrl.reporting.display import Display
from llmrl.reporting.trackers import Trackers
from llmrl.rollout.collector import Collector
from llmrl.rollout.generator import local_engine
from llmrl.rollout.sampler import Sampler
from llmrl.runs.checkpoint import Store, fingerprint
from llmrl.trainers.callbacks import Callbacks
from llmrl.trainers.inputs import Inputs
from llmrl.trainers.loop import Loop
from llmrl.trainers.step import Stepper

_ADAPTER_SETTINGS = ("peft_type", "r", "lora_alpha", "target_modules", "use_rslora", "use_dora", "modules_to_save")


def _recorded(given: Any) -> Any:
    """An argument as config.yaml holds it."""
    if isinstance(given, list | tuple):
        return [_recorded(each) for each in given]
    if isinstance(given, dict):
        return {name: _recorded(each) for name, each in given.items()}
    return given if isinstance(given, str | Path | int | float | None) else describe(given)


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
    estimator_class: ClassVar[type[Estimator]]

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
        self.ranks = ranks = Ranks.join()
        self._trackers = Trackers(args.report_to)
        self._inputs = inputs = Inputs(model, args, reward_funcs, processing_class, tools, environment_factory)
        self.processing_class = inputs.chat.tokenizer
        if args.learning_rate is None:
            adapter = wants_adapter(inputs.source, args, peft_config)
            args = replace(args, learning_rate=default_learning_rate(inputs.source, adapter))
        self.args = args
        self.schedule = inputs.schedule(train_dataset, hold_out=eval_dataset is None)
        self.survey = self.schedule.survey()
        self.eval_tasks = inputs.eval_tasks(eval_dataset, self.schedule)
        if not self.eval_tasks and (args.eval_steps or args.keep_best):
            raise UsageError("eval_steps and keep_best need held-out prompts. Give eval_dataset, or set eval_size.")
        self.state = TrainerState(
            max_steps=self.schedule.total_steps(args),
            is_world_process_zero=ranks.is_main,
            is_local_process_zero=ranks.is_main,
        )
        self._arguments = {
            "model": inputs.source.name,
            "reward_funcs": _recorded(reward_funcs),
            **({"peft_config": _recorded(peft_config)} if peft_config else {}),
            "tools": _recorded(tools),
            "environment_factory": _recorded(environment_factory),
            **{
                name: "<rows, passed in Python>" if isinstance(rows, list | tuple) else _recorded(rows)
                for name, rows in (("train_dataset", train_dataset), ("eval_dataset", eval_dataset))
            },
        }
        self._build(peft_config)
        self._callbacks = Callbacks(callbacks or [], self)
        self._baseline: list[float | None] | None = None

    def _build(self, peft_config: Any) -> None:
        args, ranks, inputs = self.args, self.ranks, self._inputs
        dtype = compute_dtype(args.precision, ranks.device)
        reuse_freed_memory(ranks.device)
        # A model that is to be sharded may not fit on one device.
        home = torch.device("cpu") if ranks.shards else ranks.device
        self.model = load_trainable(inputs.source, args, peft_config, dtype, home)
        # Under a KL term the starting weights are the reference. A new adapter's A is random, but has no effect yet.
        fixed = (
            w for n, w in self.model.named_parameters() if not w.requires_grad or (args.beta and "lora_A" not in n)
        )
        adapter = getattr(self.model, "active_peft_config", None)
        identity = {
            "the starting model": fingerprint(fixed),
            "train_dataset": self.survey.fingerprint,
            "eval_dataset": digest([(task.prompt, task.columns) for task in self.eval_tasks]),
            "the adapter's config": digest([getattr(adapter, name, None) for name in _ADAPTER_SETTINGS]),
            **inputs.identity(),
        }

        longest_prompt = max(*self.survey.lengths, *(len(task.prompt_ids) for task in self.eval_tasks), 0)
        max_length = longest_prompt + max(args.max_completion_length, inputs.eval_length)
        policy = Network.of(without_wrapper(self.model), dtype, max_length)
        self.schedule.reader = replace(self.schedule.reader, context=policy.traits.context)
        engine = None if args.vllm_server_base_url else local_engine(policy, args.max_cache_tokens, ranks.device)
        reference = policy.fork("reference") if args.beta else None
        self.networks = Networks(policy, reference, self._add_critic(policy, max_length))
        self.networks.choose_attention(ranks.device)
        if args.gradient_checkpointing or any(
            getattr(layer, "gradient_checkpointing", False) for layer in policy.layers
        ):
            for network in self.networks.trained.values():
                network.checkpoint_layers()

        self.weights = (ShardedWeights if ranks.shards else ReplicatedWeights)(ranks, self.model, self.networks)
        self.passes = passes = Passes(policy, args, ranks)
        self.learner = Learner(self.networks.trained, self.weights, passes, args, ranks)
        optimizer = self.learner.optimizer
        buffers = {
            name: buffer
            for name, buffer in torch.nn.ModuleDict(self.networks.trained).named_buffers()
            if ".value_head." in name
        }
        self._store = Store(self.model, self.processing_class, self.weights, optimizer, args, identity, ranks, buffers)
        if engine is None:
            from llmrl.engines.vllm.engine import ServedEngine

            engine = ServedEngine(args, ranks, self.model, policy)
        sampler = Sampler(engine, inputs.chat, inputs.chat.stop_ids(self.model), policy.traits.context)
        self.collector = Collector(sampler, inputs.scorer, inputs.world, args, ranks, self.state, self.weights)
        self.estimator = self.estimator_class(args, self.networks, passes)
        self.stepper = Stepper(self.schedule, self.collector, self.estimator, self.learner, args)

    def _add_critic(self, policy: Network, max_length: int) -> Network | None:
        """Gives the policy a value head, or returns a critic of its own."""
        return None

    def _adopt_model(self) -> None:
        """The user may have changed `self.model` since we last looked."""
        with self.weights.in_model(changed=True):
            pass

    def train(self, resume_from_checkpoint: bool | str | Path | None = None) -> TrainOutput:
        """With `True`, goes on from the last checkpoint in `output_dir`, or starts if there is none yet."""
        self._adopt_model()
        display = Display(enabled=self.ranks.is_main)
        loop = Loop(self.stepper, self._store, self.eval_tasks, self._callbacks, self._trackers, display)
        loop.open(resume_from_checkpoint, self._arguments | asdict(self.args), self._inputs.source.folders)
        display.say(self._summary())
        try:
            output = loop.run()
        finally:
            self._baseline = loop.position.baseline
        self.weights.restore_model()
        return output

    def _summary(self) -> str:
        args, policy, survey = self.args, self.networks.policy, self.survey
        count = sum(master.numel() for master in self.weights.masters.values())
        lines = [
            f"Training {count:,} weights at {args.learning_rate:g} for {self.state.max_steps} steps of "
            f"{args.prompts_per_step} x {args.num_generations} completions, "
            f"in {str(policy.dtype).removeprefix('torch.')} on {self.ranks.size} x {policy.device.type}."
        ]
        if preset := getattr(args, "preset", None):
            names = dict.fromkeys(name for settings in getattr(args, "presets", {}).values() for name in settings)
            lines.append(f"Preset {preset}: " + ", ".join(f"{name}={getattr(args, name)}" for name in names))
        if survey.skipped:
            lines.append(f"Skipping {survey.skipped} of the first {survey.rows} rows, which do not fit the context.")
        return "\n".join(lines)

    def evaluate(self, eval_dataset: Any = None) -> dict[str, Any]:
        """Metrics on `eval_dataset` or else the run's held-out prompts, with the change since training began."""
        tasks = self.eval_tasks if eval_dataset is None else self._inputs.eval_tasks(eval_dataset, whole=True)
        if not tasks:
            raise UsageError("There is nothing to evaluate on. Give eval_dataset, or set eval_size.")
        if not self._callbacks.running:
            self._adopt_model()
        return Evaluation.run(self.collector, tasks).metrics(self._baseline if eval_dataset is None else None)

    def save_model(self, output_dir: str | Path | None = None) -> None:
        """Writes the model (or adapter), its tokenizer and any critic; by default to `final/` in the run's folder."""
        path = Path(output_dir or Path(self.args.output_dir, "final")).expanduser()
        self._store.save_model(path, replace=output_dir is None)

    def add_callback(self, callback: Any) -> None:
        self._callbacks.add(callback)
