"""Evaluates a model without building anything that only training needs."""

from contextlib import nullcontext
from typing import Any

from transformers import TrainerState

from llmrl.config import TrainingConfig
from llmrl.config.mixture import is_mixture
from llmrl.distributed.ranks import Ranks
from llmrl.errors import UsageError
from llmrl.evaluation.results import Evaluation, EvaluationSettings
from llmrl.rollout.collector import Collector
from llmrl.rollout.generator import RolloutGenerator
from llmrl.trainers.inputs import Inputs


def evaluate_model(
    model: Any, config: TrainingConfig, train_dataset: Any = None, eval_dataset: Any = None, **arguments: Any
) -> Evaluation:
    """On `eval_dataset` or, without one, on the rows that a run with this config holds out."""
    ranks = Ranks.join()
    inputs = Inputs(model, config, train_dataset=train_dataset, **arguments)
    holds_out = eval_dataset is None and (config.eval_size or is_mixture(train_dataset))
    schedule = inputs.schedule(train_dataset, hold_out=True) if holds_out else None
    if not (tasks := inputs.eval_tasks(eval_dataset, schedule)):
        raise UsageError("There is nothing to evaluate on. Give eval_dataset, or train_dataset and eval_size.")
    generator = RolloutGenerator(
        inputs.source,
        inputs.chat.tokenizer,
        precision=config.precision,
        max_cache_tokens=config.max_cache_tokens,
        chat_template_kwargs=config.chat_template_kwargs,
        max_length=max(len(task.prompt_ids) for task in tasks) + config.eval_length,
    )
    collector = Collector(lambda: nullcontext(generator.sampler), inputs.scorer, inputs.worlds, ranks, TrainerState())
    return Evaluation.run(collector, tasks, EvaluationSettings.of(config))
