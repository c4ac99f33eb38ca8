"""How several datasets are written: a name for each, with its own inputs and options under it."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from llmrl.config.options import suggestion
from llmrl.config.training import TrainingConfig
from llmrl.errors import UsageError

PART_INPUTS = ("train_dataset", "eval_dataset", "reward_funcs", "tools", "environment_factory", "agent")
_OPTIONS = (
    *("dataset_config", "dataset_train_split", "dataset_test_split", "dataset_streaming", "eval_size"),
    *("prompt_column", "prompt_template", "system_prompt", "as_chat", "skip_long_prompts"),
    *("reward_weights", "tool_timeout", "max_tool_output"),
)
PART_SETTINGS = ("weight", *PART_INPUTS, *_OPTIONS)


@dataclass(frozen=True)
class Part:
    weight: float
    inputs: dict[str, Any]  # those that it gives itself
    options: dict[str, Any]
    config: TrainingConfig  # the run's, with those options

    @property
    def prompt_options(self) -> dict[str, Any]:
        """Those of its own that decide which prompts it gives."""
        fixed = self.config.fixed_options().keys() - {"reward_weights"}
        return {name: value for name, value in self.options.items() if name in fixed}


def is_mixture(train_dataset: Any) -> bool:
    """A `DatasetDict` is none: its values are rows."""
    is_named = isinstance(train_dataset, Mapping) and bool(train_dataset)
    return is_named and all(isinstance(part, Mapping) for part in train_dataset.values())


@contextmanager
def naming(dataset: str | None) -> Iterator[None]:
    try:
        yield
    except UsageError as error:
        if dataset is None:
            raise
        raise UsageError(f"The dataset {dataset}: {error}") from error


def read_mixture(given: Mapping[Any, Mapping[str, Any]], config: TrainingConfig) -> dict[str, Part]:
    parts = {}
    for name, settings in given.items():
        with naming(name):
            parts[str(name)] = _read_part(settings, config)
    if not any(part.weight for part in parts.values()):
        raise UsageError("Every dataset has weight 0, which leaves nothing to train on.")
    return parts


def _read_part(settings: Mapping[str, Any], config: TrainingConfig) -> Part:
    for name in settings:
        if name not in PART_SETTINGS:
            advice = suggestion(str(name), PART_SETTINGS) or f" It takes {', '.join(PART_SETTINGS)}."
            raise UsageError(f"{name} cannot be set for one dataset.{advice}")
    weight = settings.get("weight", 1)
    if not (isinstance(weight, int | float) and 0 <= weight < math.inf):
        raise UsageError(f"weight must be a number, at least 0, not {weight!r}.")
    options = {name: settings[name] for name in _OPTIONS if name in settings}
    # The top level's weights belong to the top level's rewards.
    unweighted: dict[str, Any] = {"reward_weights": None} if "reward_funcs" in settings else {}
    inputs = {name: settings[name] for name in PART_INPUTS if name in settings}
    return Part(weight, inputs, options, replace(config, **unweighted | options))
