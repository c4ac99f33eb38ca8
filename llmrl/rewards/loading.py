"""From the many ways to name a reward to one kind of object."""

import inspect
import re
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any
lazy from annotationlib import Format

import torch

from llmrl import rewards as built_in
from llmrl.calls import declared_arguments, exit_as_error
from llmrl.config.options import suggestion
from llmrl.errors import UsageError
from llmrl.references import is_reference, resolve
from llmrl.rewards.models import RewardModel

# What a reward can ask for beside the dataset's columns.
PROVIDED = (
    "prompts",
    "completions",
    "completion_ids",
    "texts",
    "truncated",
    "rendered_prompts",
    "trainer_state",
    "log_metric",
    "log_extra",
    "environments",
)
_LISTED = re.compile(r"(?:\w+\.)*(?:list|List|Sequence)\b")
_NAMES_A_COLUMN = re.compile(r"col|key|field|name")  # Such an argument wants the name itself.


@dataclass(frozen=True)
class Reward:
    name: str
    function: Callable[..., Any]
    weight: float
    # By argument, the column that it reads in place of its namesake, and whether that column has to exist.
    pointers: Mapping[str, tuple[str, bool]] = field(default_factory=dict)
    options: Mapping[str, Any] = field(default_factory=dict)  # as a config gave them
    datasets: Collection[str] | None = None  # those of a mixture that it is for; None for all

    def judges(self, dataset: str | None) -> bool:
        return self.datasets is None or dataset in self.datasets

    @property
    def columns(self) -> dict[str, bool]:
        """The dataset columns that it names, each with whether it is required."""
        named, _ = self._declared
        own = {name: required for name, required in named.items() if name not in (*PROVIDED, *self.pointers)}
        return own | dict(self.pointers.values())

    @property
    def reads_gold_answers(self) -> bool:
        """False where its columns, such as tests, are nothing that a reply should say."""
        return getattr(_unwrapped(self.function), "reads_gold_answers", True)

    @cached_property
    def _declared(self) -> tuple[dict[str, bool], bool]:
        return declared_arguments(self.function)

    def takes(self, name: str) -> bool:
        named, takes_any = self._declared
        bound = self.function.keywords if isinstance(self.function, partial) else {}
        return (takes_any or name in named) and name not in bound


def load_rewards(specs: Any, weights: Sequence[float] | None) -> list[Reward]:
    specs = list(specs) if isinstance(specs, list | tuple) else [] if specs is None else [specs]
    if weights is not None and len(weights) != len(specs):
        raise UsageError(f"reward_weights has {len(weights)} entries for {len(specs)} rewards.")
    functions = [_function(spec) for spec in specs]
    rewards = [
        Reward(_name(function), function, weight, _pointers(spec, function), _options(spec))
        for spec, function, weight in zip(specs, functions, weights or [1.0] * len(specs))
    ]
    uses = Counter(reward.name for reward in rewards)
    return [
        reward if uses[reward.name] == 1 else replace(reward, name=f"{reward.name}_{number}")
        for number, reward in enumerate(rewards, 1)
    ]


def _options(spec: Any) -> dict[str, Any]:
    return {**(spec.get("args") or {}), "columns": spec.get("columns")} if isinstance(spec, Mapping) else {}


def _pointers(spec: Any, function: Any) -> dict[str, tuple[str, bool]]:
    """Those under `columns`, and any of `args` that gives text where the function wants a column."""
    if not isinstance(spec, Mapping):
        return {}
    stated = dict(spec.get("columns") or {})
    _check_options(function, stated)
    pointers = {name: (str(column), True) for name, column in stated.items()}
    if isinstance(function, partial):
        for name, parameter in inspect.signature(function.func, annotation_format=Format.STRING).parameters.items():
            column, kind = function.keywords.get(name), parameter.annotation
            wants_list = kind is not parameter.empty and _LISTED.match(kind) is not None
            may_want_list = kind is parameter.empty and not _NAMES_A_COLUMN.search(name)
            if isinstance(column, str) and parameter.default is parameter.empty and (wants_list or may_want_list):
                pointers.setdefault(name, (column, wants_list))
    return pointers


def _unwrapped(function: Any) -> Any:
    while isinstance(function, partial):
        function = function.func
    return function


def _name(function: Any) -> str:
    function = _unwrapped(function)
    return getattr(function, "__name__", type(function).__name__)


def _function(spec: Any) -> Callable[..., Any]:
    options: dict[str, Any] = {}
    if isinstance(spec, Mapping):
        if "name" not in spec or set(spec) - {"name", "args", "columns"}:
            raise UsageError(f"A reward with arguments is written {{name: ..., args: {{...}}}}, not {spec}.")
        spec, options = spec["name"], dict(spec.get("args") or {})
    if is_reference(spec):
        spec = resolve(spec)
    elif isinstance(spec, str) and spec in built_in.__all__:
        spec = getattr(built_in, spec)
    elif isinstance(spec, str) and (spec.endswith(".py") or ("/" not in spec and not Path(spec).is_dir())):
        raise UsageError(
            f"Unknown reward {spec!r}.{suggestion(spec, built_in.__all__)} Give file.py:function, module:function, "
            f"a reward model's folder or hub name, or one of {', '.join(built_in.__all__)}."
        )
    if isinstance(spec, str | Path | torch.nn.Module):
        spec = partial(RewardModel, spec)
        _check_options(spec, options)
        return spec(**options)
    if not callable(spec):
        raise UsageError(f"A reward must be a function, a name or a reward model, not {spec!r}.")
    _check_options(spec, options)
    if check := getattr(_unwrapped(spec), "check_options", None):
        check(**getattr(spec, "keywords", {}) | options)
    if isinstance(spec, type):
        named, _ = declared_arguments(spec)
        if missing := [name for name, required in named.items() if required and name not in options]:
            raise UsageError(f"The reward {spec.__name__} needs {', '.join(missing)}: {{name: ..., args: {{...}}}}.")
        with exit_as_error(f"The reward {spec.__name__}"):
            return spec(**options)
    return partial(spec, **options) if options else spec


def _check_options(function: Callable[..., Any], options: Mapping[str, Any]) -> None:
    named, takes_any = declared_arguments(function)
    for name in options:
        if name not in named and not takes_any:
            raise UsageError(f"{_name(function)} takes no argument {name!r}.{suggestion(name, named)}")
