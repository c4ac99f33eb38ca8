"""Evaluates a model without building anything that only training needs."""

from collections.abc import Collection, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor
from transformers import TrainerState

from llmrl.algorithms.teacher import load_teacher
from llmrl.config import TrainingConfig
from llmrl.config.mixture import is_mixture
from llmrl.data.mixture import Mixture
from llmrl.data.schedule import HeldOutRow, Schedule
from llmrl.distributed.ranks import Ranks
from llmrl.distributed.replicated import ReplicatedWeights
from llmrl.errors import UsageError
from llmrl.evaluation.results import Evaluation, EvaluationSettings
from llmrl.learner.passes import Passes
from llmrl.models.hardware import compute_dtype
from llmrl.models.loading import ModelSource, without_wrapper
from llmrl.models.network import Network, Networks
from llmrl.reporting.metrics import Decode
from llmrl.rollout.collector import Collector
from llmrl.rollout.generator import RolloutGenerator
from llmrl.trainers.inputs import Inputs
from llmrl.types import Episode


def evaluate_model(
    model: Any,
    config: TrainingConfig,
    train_dataset: Any = None,
    eval_dataset: Any = None,
    *,
    run_size: int | None = None,
    run_rows: Collection[HeldOutRow] | None = None,
    **arguments: Any,
) -> tuple[Evaluation, Decode]:
    """On `eval_dataset` or, without one, on the rows that a run with this config holds out.

    `run_size` is that run's own `eval_size`, where this config's may differ. `run_rows` are the rows that it held out,
    where it recorded them.
    """
    ranks = Ranks.join()
    inputs = Inputs(model, config, train_dataset=train_dataset, **arguments)
    holds_out = eval_dataset is None and (config.eval_size or is_mixture(train_dataset))
    schedule = (
        inputs.schedule(train_dataset, hold_out=True, run_size=run_size, run_rows=run_rows or ()) if holds_out else None
    )
    if schedule and run_rows is not None:
        _require_same_rows(schedule, {*run_rows})
    if not (tasks := inputs.eval_tasks(eval_dataset, schedule)):
        raise UsageError("There is nothing to evaluate on. Give eval_dataset, or train_dataset and eval_size.")
    max_length = max(len(task.prompt_ids) for task in tasks) + config.eval_length
    generator = RolloutGenerator(
        inputs.source,
        inputs.chat.tokenizer,
        precision=config.precision,
        max_cache_tokens=config.max_cache_tokens,
        chat_template_kwargs=config.chat_template_kwargs,
        max_length=max_length,
    )
    collector = Collector(lambda: nullcontext(generator.sampler), inputs.scorer, inputs.worlds, ranks, TrainerState())
    settings = EvaluationSettings.of(config, has_rewards=inputs.setup.has_rewards)
    evaluation = Evaluation.run(collector, tasks, settings)
    if inputs.teacher and settings.is_sampled:
        generator.sampler.engine.free_memory()
        evaluation = _with_teacher_kl(evaluation, generator.model, inputs.teacher, config, ranks, max_length)
    return evaluation, inputs.chat.verbatim


def _require_same_rows(schedule: Schedule | Mixture, run_rows: set[HeldOutRow]) -> None:
    for each in schedule.schedules.values() if isinstance(schedule, Mixture) else [schedule]:
        if not run_rows.issuperset(each.held_out_rows):
            raise UsageError(
                f"{each.name} no longer has the run's held-out rows in their places, and the run may have trained on "
                "any others. Give the data as it was, or an eval_dataset."
            )


def _with_teacher_kl(
    evaluation: Evaluation, model: Any, source: ModelSource, config: TrainingConfig, ranks: Ranks, max_length: int
) -> Evaluation:
    """The policy scores its replies again, since under top-k or top-p the sampler's figures are not its own."""
    dtype = compute_dtype(config.precision, ranks.device)
    policy = Network.of(without_wrapper(model.requires_grad_(False)), dtype, max_length)
    teacher = load_teacher(source, model, dtype, ranks.device, max_length)
    networks = Networks(policy, None, None, teacher)
    networks.prepare(ranks.device)
    weights = ReplicatedWeights(replace(ranks, size=1), model, networks)  # There are no gradients for ranks to sum.
    passes = Passes(networks, weights, ranks, config.max_tokens_per_batch)

    def logprobs(network: Network, episodes: Sequence[Episode]) -> list[Tensor]:
        return [each.logprobs for each in passes.measure(network, episodes) if each.logprobs is not None]

    return evaluation.with_teacher_kl(partial(logprobs, policy), partial(logprobs, teacher))
