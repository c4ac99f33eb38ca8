"""The one way to a model that is being trained: sample, score, forward and backward, step, save."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from llmrl.algorithms import algorithm_for
from llmrl.algorithms.algorithm import Algorithm, Measured
from llmrl.algorithms.hooks import LossHook
from llmrl.algorithms.objective import LossSettings, Objective, ignores_zero_advantages, summarise
from llmrl.algorithms.targets import by_sequence, checked_episodes, checked_targets
from llmrl.algorithms.teacher import load_teacher, teacher_source
from llmrl.chat import ChatFormat
from llmrl.config import GRPOConfig, TrainingConfig
from llmrl.data.tasks import MAX_CHARACTERS, TaskReader
from llmrl.distributed.ranks import Ranks
from llmrl.distributed.replicated import ReplicatedWeights
from llmrl.distributed.start import require_same, start_from_rank_0
from llmrl.distributed.weights import Weights
from llmrl.engines.local import local_engine
from llmrl.errors import HookError, UsageError
from llmrl.learner.gradients import Gradients
from llmrl.learner.optimizer import Optimizer, OptimizerSettings
from llmrl.learner.passes import Passes
from llmrl.learner.value_scale import standardise_value_head
from llmrl.learner.wiring import Wiring
from llmrl.models.cpu import tune_cpu
from llmrl.models.hardware import compute_dtype
from llmrl.models.internals import edit_counts
from llmrl.models.loading import ModelSource, without_wrapper
from llmrl.models.network import Network, Networks, Outputs
from llmrl.models.trainable import AdapterSettings, adapter_to_add, default_learning_rate, load_trainable
from llmrl.models.vision.sight import NOT_WHEN_SHARDED
from llmrl.models.witness import fingerprint
from llmrl.pictures import keyed
from llmrl.rollout.sampler import RolloutSettings, Sampler
from llmrl.runs.checkpoint import Store
from llmrl.seeds import derive_seed
from llmrl.types import Episode, Prompt, Target, Task
lazy from llmrl.distributed.sharded import ShardedWeights, engine_weights, make_mesh
lazy from llmrl.distributed.sliced_loading import loading_in_slices
lazy from llmrl.engines.vllm.engine import VllmEngine, VllmSettings


class Session:
    """A policy with its sampler and optimizer, for a loop of your own. Both trainers are written on it.

    On several ranks, every rank makes the same calls with the same arguments, and gets the same results. The
    session shares the work out.

    Args:
        model: A hub name, a folder or a loaded model, with or without an adapter. A loaded one is trained in place.
        args: A trainer's config. Its options for the model, prompts, sampling, loss and optimizer are read.
        processing_class: The tokenizer; the model's own if unset.
        peft_config: An adapter to add, in place of the one that `use_peft` describes.
        loss_func: Replaces the clipped surrogate in every `forward_backward`.
        teacher_model: A model whose log-probabilities `measure` gives too.
        algorithm: A trainer's own, in place of the one that `args` describes.
        max_length: The longest sequence to come, which lets a model with longrope take the packed path.
    """

    def __init__(
        self,
        model: Any,
        args: TrainingConfig | None = None,
        processing_class: Any = None,
        peft_config: Any = None,
        *,
        loss_func: Any = None,
        teacher_model: Any = None,
        algorithm: Algorithm | None = None,
        max_length: int | None = None,
    ) -> None:
        args = GRPOConfig() if args is None else args
        if not isinstance(args, TrainingConfig):
            raise UsageError(f"Session takes llmrl.GRPOConfig or llmrl.PPOConfig, not {type(args)}.")
        optimizer_settings = args.select(OptimizerSettings)
        self.args, self.ranks, self.algorithm = args, Ranks.join(), algorithm or algorithm_for(args)
        self._loss_func = LossHook.of(loss_func)
        algorithm, device = self.algorithm, self.ranks.device
        require_same(self.ranks, args.fixed_options(), "Give every rank the same config, the seed included.")

        source = model if isinstance(model, ModelSource) else ModelSource(model, args.loading_kwargs)
        self.processing_class = source.tokenizer(processing_class)
        processor = source.processor(processing_class, args.image_processor_kwargs)
        self._chat = ChatFormat(self.processing_class, args.chat_template_kwargs, processor)
        if teacher_model is not None:
            teacher_model = teacher_source(teacher_model, source, self.processing_class, args.trust_kwargs)
            teacher_model.processor(processing_class, args.image_processor_kwargs)
        adapter = adapter_to_add(source, peft_config, args.select(AdapterSettings))
        dtype = compute_dtype(args.precision, device)
        mesh = make_mesh(self.ranks) if self.ranks.shards else None

        def first_device(source: ModelSource) -> torch.device:
            """A loaded model that is to be sharded may not fit on one device."""
            return torch.device("cpu") if self.ranks.shards and source.is_loaded else device

        with nullcontext() if mesh is None else loading_in_slices(self.ranks, mesh["shard"]):
            self.model = load_trainable(source, adapter, args.seed, dtype, first_device(source))
            start_from_rank_0(self.model, self.ranks)
            policy = Network.of(without_wrapper(self.model), dtype, max_length)
            # The engine copies the policy's modules before they are checkpointed or sharded.
            gathered = engine_weights(policy) if self.ranks.shards else {}
            engine = (
                None if args.vllm_server_base_url else local_engine(policy, args.max_cache_tokens, device, gathered)
            )
            keeps_reference = args.beta or (self._loss_func and self._loss_func.requires("reference_logprobs"))
            reference, teacher = policy.fork("reference") if keeps_reference else None, None
            if teacher_model:
                teacher = load_teacher(teacher_model, self.model, dtype, first_device(teacher_model), max_length)
                start_from_rank_0(teacher, self.ranks)
            critic = algorithm.add_critic(policy, self.processing_class, max_length)
        self.learning_rate = default_learning_rate(self.model) if args.learning_rate is None else args.learning_rate
        self.teacher_fingerprint = fingerprint(teacher.parameters()) if teacher else None
        self.networks = Networks(policy, reference, critic, teacher)
        self.networks.prepare(device, checkpointing=args.gradient_checkpointing)

        self.weights: Weights = (
            ReplicatedWeights(self.ranks, self.model, self.networks)
            if mesh is None
            else ShardedWeights(self.ranks, mesh, self.model, self.networks, gathered)
        )
        # Not before, or the heap would keep the holes that loading leaves.
        tune_cpu(device)
        self.optimizer = Optimizer(self.weights, algorithm.learning_rates(self.learning_rate), optimizer_settings)
        self._passes = Passes(self.networks, self.weights, self.ranks, args.max_tokens_per_batch)
        self._gradients = Gradients(self.networks, self.weights, self._passes)
        self.zero_grad()  # A loaded model may come with gradients.
        origins = source.folders + (teacher_model.folders if teacher_model else [])
        self.store = Store(
            self.model, self.processing_class, origins, self.networks, self.weights, self.optimizer, self.ranks
        )

        engine = engine or VllmEngine(args.select(VllmSettings), self.ranks, self.model, policy, self._score)
        self.context = min(filter(None, (each.traits.context for each in (policy, teacher) if each)), default=None)
        # A server may take shorter texts than the model can.
        reach = min(filter(None, (self.context, getattr(engine, "context", None))), default=None)
        self.sampler = Sampler(engine, self._chat, self.model, reach)
        self._engine_version: int | None = None
        self._edits, self._wiring = edit_counts(self.model), Wiring(self.model, is_sharded=self.ranks.shards)
        self._rollouts = self._steps = 0

    # Sampling

    def sample(
        self,
        prompts: Sequence[Prompt | Mapping[str, Any]],
        *,
        num_generations: int | None = None,
        max_completion_length: int | None = None,
        temperature: float | None = None,
        seed: int | None = None,
    ) -> list[list[Episode]]:
        """A list of episodes for each prompt, from the current weights. A prompt is text, messages or a dataset's row.

        Unset options are the config's. Temperature 0 is greedy. Without `seed`, each call draws afresh.
        """
        given = {
            "num_generations": num_generations,
            "max_completion_length": max_completion_length,
            "temperature": temperature,
        }
        settings = self.args.select(RolloutSettings, **{k: v for k, v in given.items() if v is not None})
        if settings.temperature not in (0, 1) and not self.sampler.engine.reports_tempered:
            raise UsageError("To sample at this temperature, restart vLLM with --logprobs-mode processed_logprobs.")
        tasks = self._tasks(prompts, settings.max_completion_length)
        self.ranks.require_equal("prompts", hash(tuple(keyed(task.prompt_ids, task.pictures) for task in tasks)))
        if seed is None:
            seed, self._rollouts = rollout_seed(self.args.seed, self._rollouts), self._rollouts + 1
        own_tasks, seeds = self.ranks.share(tasks), [derive_seed(seed, n) for n in self.ranks.share(range(len(tasks)))]
        with self.sampling() as sampler:
            groups = self.ranks.merge(self.ranks.gather(lambda: sampler.sample(own_tasks, seeds, settings)))
        return [[replace(episode, version=self.weights.version) for episode in group] for group in groups]

    @contextmanager
    def sampling(self) -> Iterator[Sampler]:
        """This rank's sampler, with the current weights.

        They reach the engine here and not after the update, so that an engine's failure cannot cost a finished step.
        """
        self._notice_edits()
        engine = self.sampler.engine
        if self._engine_version != self.weights.version:
            engine.load_weights()
            self._engine_version = self.weights.version
        with self.weights.in_engine() if engine.is_local else nullcontext():
            try:
                yield self.sampler
            finally:
                engine.free_memory()

    def episode(self, prompt: Prompt | Mapping[str, Any], reply: str) -> Episode:
        """An episode in which the model gives `reply` and then stops. Advantage 1 trains on it as given."""
        if not isinstance(reply, str) or len(reply) > MAX_CHARACTERS:
            raise UsageError(f"A reply is text of up to {MAX_CHARACTERS:,} characters, not {reply!r:.60}.")
        (task,) = self._tasks([prompt], 0)
        ids, context = self._chat.encode_reply(task, reply, self.sampler.stop_ids), self.context
        if context is not None and len(task.prompt_ids) + len(ids) > context:
            raise UsageError(
                f"A prompt of {len(task.prompt_ids)} tokens and a reply of {len(ids)} do not fit the model's "
                f"context of {context}."
            )
        if task.pictures and self.ranks.shards:
            raise UsageError(NOT_WHEN_SHARDED)
        messages = [{"role": "assistant", "content": reply}]
        return Episode(task.prompt_ids, ids, tuple(range(len(ids))), (), messages, "stop", pictures=task.pictures)

    def _tasks(self, prompts: Sequence[Prompt | Mapping[str, Any]], room: int) -> list[Task]:
        own = {"name": "prompts", "chat": self._chat, "context": self.context, "max_completion_length": room}
        return self.args.select(TaskReader, **own, skip_long_prompts=False).read_prompts(prompts)

    # Scoring

    def logprobs(self, episodes: Sequence[Episode], *, reference: bool = False) -> list[Tensor]:
        """Each episode's [actions], at the temperature that it was drawn with, under the policy or the reference."""
        if reference and self.networks.reference is None:
            raise UsageError("No reference is kept while beta is 0.")
        self._notice_edits()
        return self._score(checked_episodes(episodes), self.networks.reference if reference else None)

    def teacher_logprobs(self, episodes: Sequence[Episode]) -> list[Tensor]:
        """Each episode's [actions], at the temperature that it was drawn with, under the teacher."""
        if self.networks.teacher is None:
            raise UsageError("This session has no teacher_model.")
        return self._score(checked_episodes(episodes), self.networks.teacher)

    def _score(self, episodes: Sequence[Episode], network: Network | None = None) -> list[Tensor]:
        outputs = self._passes.measure(network or self.networks.policy, episodes)
        return [each.logprobs for each in outputs if each.logprobs is not None]

    def measure(self, episodes: Sequence[Episode], *, with_policy: bool = True) -> list[Measured]:
        """What the policy, and any reference, critic and teacher, make of each episode."""
        self._notice_edits()
        networks, episodes = self.networks, checked_episodes(episodes)
        if networks.valued is not None:
            sequences = [*episode.sequences for episode in episodes]
            standardise_value_head(networks.valued, sequences, self._passes, self.weights)
        policy, reference, critic = (
            self._passes.measure(network, episodes) if network else [Outputs()] * len(episodes)
            for network in (networks.policy if with_policy else None, networks.reference, networks.critic)
        )
        values = [each.values for each in (critic if networks.critic else policy)]
        teacher = self.teacher_logprobs(episodes) if networks.teacher else [None] * len(episodes)
        return [
            Measured(episode, own.logprobs, start.logprobs, value, taught)
            for episode, own, start, value, taught in zip(episodes, policy, reference, values, teacher)
        ]

    # Learning

    def forward_backward(
        self, targets: Sequence[Target], *, loss_func: Any = None, beta: float | None = None, critic_only: bool = False
    ) -> dict[str, float]:
        """Adds the gradient of the config's loss, normalised over these targets, and returns its metrics.

        `loss_func` and `beta` stand in for the session's.
        """
        # `critic_only` is for the trainers' warm-up, in which the policy gets no gradient.
        targets = checked_targets(targets, has_critic=self.networks.valued is not None)
        if beta and self.networks.reference is None:
            raise UsageError("No reference is kept while the config's beta is 0. Give it a starting value.")
        hook = LossHook.of(loss_func) or self._loss_func
        if hook and hook.requires("reference_logprobs") and self.networks.reference is None:
            raise UsageError(f"{hook} needs a reference. Give it to Session(loss_func=...), which then keeps one.")
        self._require_same_targets(targets)
        if not targets:
            return summarise({}, 0, 0)
        self._notice_edits()
        self.optimizer.make_state()
        beta = self.args.beta if beta is None else beta
        targets, settings = [*by_sequence(each) for each in self._completed(targets)], self.args.select(LossSettings)
        skips = hook is None or self.ranks.on_main(lambda: ignores_zero_advantages(hook, targets, self.ranks.device))
        objective = Objective(
            targets, settings, beta, loss_func=hook, skips_zero_advantages=skips, critic_only=critic_only
        )
        if objective.trains_critic and self.networks.valued is not None:
            standardise_value_head(self.networks.valued, objective.episodes, self._passes, self.weights)
        sums = self._gradients.add(objective)
        if hook:
            self._undo_if_failed(objective)
        return summarise(sums, sum(episode.num_actions for episode in objective.episodes), len(objective.episodes))

    def _undo_if_failed(self, objective: Objective) -> None:
        """Leaves the gradients as they were before this loss."""
        try:
            self.ranks.together(objective.raise_any_failure)
        except HookError:
            *earlier, _ = self._gradients.losses
            self._gradients.clear()
            for loss in earlier:
                self._gradients.add(loss)
            raise

    def _require_same_targets(self, targets: Sequence[Target]) -> None:
        if self.ranks.size > 1:
            episodes = hash(tuple((target.episode.prompt_key, target.episode.completion_ids) for target in targets))
            sizes = [float(torch.as_tensor(target.advantages).abs().sum()) for target in targets]
            self.ranks.require_equal("episodes", (episodes, [size > 0 for size in sizes]))
            self.ranks.require_equal("advantages", sum(sizes), lambda a, b: math.isclose(a, b, rel_tol=1e-5))

    def _completed(self, targets: list[Target]) -> list[Target]:
        """With whatever the loss needs and the caller has left out."""
        for index, target in enumerate(targets):
            # The trust region is around the weights that drew the episode.
            if target.old_logprobs is None and target.episode.version not in (None, self.weights.version):
                targets[index] = replace(target, old_logprobs=torch.tensor(target.episode.logprobs))
        if self.networks.reference is None:
            return [replace(target, reference_logprobs=None) for target in targets]
        lacking = [index for index, target in enumerate(targets) if target.reference_logprobs is None]
        if lacking and self.args.beta and self.args.kl_in == "reward":
            raise UsageError(
                "kl_in=reward puts the KL term in the advantages, which are yours. Subtract it, and pass "
                "logprobs(episodes, reference=True) as each target's reference_logprobs; or set kl_in=loss."
            )
        for index, logprobs in zip(
            lacking, self._score([targets[n].episode for n in lacking], self.networks.reference)
        ):
            targets[index] = replace(targets[index], reference_logprobs=logprobs)
        return targets

    def optim_step(self, *, ends_step: bool = True) -> dict[str, float]:
        """Applies and clears the gradients. If every advantage was 0, or a gradient is not finite, nothing moves.

        Each call is a step of the learning-rate schedule, unless `ends_step` says that more updates belong to this one.
        """
        if not self._gradients.losses:
            raise UsageError("There are no gradients to apply. Call forward_backward with at least one target first.")
        self._notice_edits()
        self._gradients.repair()
        try:
            metrics = self.optimizer.update()
        finally:
            self.zero_grad()
            self._edits = edit_counts(self.model)
        if ends_step:
            self.set_finished_steps(self._steps + 1)
        elif self.args.schedule_by_update:
            self.optimizer.advance()
        return metrics

    def set_finished_steps(self, count: int) -> None:
        """Moves to that place on the learning-rate schedule."""
        self._steps = count
        self.optimizer.seek(count)

    @property
    def next_learning_rate(self) -> float:
        return self.optimizer.learning_rate

    def zero_grad(self) -> None:
        """Drops the gradients without applying them."""
        self._gradients.clear()

    # The model

    def save_model(self, output_dir: str | Path) -> None:
        """Writes the model (or adapter), its tokenizer and any critic, for plain transformers or peft to open."""
        self._notice_edits()
        self.store.save_model(Path(output_dir).expanduser(), self._steps)

    @contextmanager
    def whole_model(self) -> Iterator[Any]:
        """`self.model` with the current weights, even under FSDP2. Training goes on from what it then holds."""
        with self.weights.in_model():
            yield self.model
            self.adopt_model()
        self._edits = edit_counts(self.model)

    def restore_model(self) -> None:
        """Under FSDP2, makes a model that came loaded whole again, until the next step."""
        is_unedited = self._edits == edit_counts(self.model)
        self.weights.restore_model()
        self._edits = edit_counts(self.model) if is_unedited else []

    def adopt_model(self) -> None:
        """Goes on from whatever `self.model` holds. Needed only after edits through `.data` or a fused optimizer."""
        start_from_rank_0(self.model, self.ranks)
        self.weights.adopt()
        if sight := self.networks.policy.sight:
            sight.forget()
        self._edits = edit_counts(self.model)

    def restart(self) -> None:
        """Forgets the gradients, Adam's moments and the place in the schedule."""
        self.adopt_model()
        self.zero_grad()
        self.optimizer.reset()
        self._steps = 0

    def _notice_edits(self) -> None:
        """The user may have written to `self.model`, of which the networks and the engine can hold copies."""

        def is_edited() -> bool:
            self._wiring.require_same(self.model)
            return self._edits != edit_counts(self.model)

        if any(self.ranks.gather(is_edited)):
            self.adopt_model()


def rollout_seed(seed: int, step: int, attempt: int = 0) -> int:
    return derive_seed(seed, "rollout", step, attempt)
