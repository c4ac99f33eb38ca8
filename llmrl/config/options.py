"""How an option is declared and checked."""

import dataclasses
import difflib
import math
import operator
import os
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache
from types import UnionType
from typing import Any, Literal, TypeAliasType, Union, get_args, get_origin, get_type_hints

lazy import yaml

from llmrl.config.flags import Flag, Text, Unset
from llmrl.errors import UsageError

_BATCH_ADVICE = (
    "set prompts_per_step (over all devices) and num_generations for the batch, and max_tokens_per_batch for memory"
)
SAMPLING_ADVICE = (
    "training scores tokens under the full distribution, so sampling from a cut one would bias the gradient; "
    "lower temperature instead, or set eval_top_k and eval_top_p for evaluation"
)
TRL_ADVICE = {
    "per_device_train_batch_size": _BATCH_ADVICE,
    "gradient_accumulation_steps": _BATCH_ADVICE,
    "generation_batch_size": _BATCH_ADVICE,
    "steps_per_generation": "set num_minibatches",
    "top_k": SAMPLING_ADVICE,
    "top_p": SAMPLING_ADVICE,
    "min_p": SAMPLING_ADVICE,
    "loss_type": "set preset, or trust_region and normalizer",
    "bf16": "set precision",
    "fp16": "set precision to bf16 or fp32",
    "logging_steps": "every step is logged",
    "max_prompt_length": "prompts are never cut; skip_long_prompts leaves out those that do not fit",
    "model_name_or_path": "set model",
    "dataset_name": "set train_dataset",
    "num_ppo_epochs": "set num_iterations",
    "kl_coef": "set beta",
    "cliprange": "set epsilon",
    "use_vllm": "set vllm_server_base_url",
    "log_completions": "completions.jsonl always gets a group from each step",
    "eval_strategy": "set eval_steps",
    "save_strategy": "set save_steps, to 0 for no checkpoints",
    "remove_unused_columns": "rewards always get every column",
    "reward_processing_classes": "pass llmrl.RewardModel(model, tokenizer) as the reward",
    "tokenizer": "pass it as processing_class",
    "warmup_ratio": "set warmup_steps, which below 1 is a share of the run",
    "hub_token": "log in with `hf auth login` or set HF_TOKEN, so that no file holds the token",
    "optimizers": "the optimizer is AdamW, with adam_beta1, adam_beta2, adam_epsilon and lr_scheduler_type",
    "rollout_func": "use tools or environment_factory, or write the loop on llmrl.Session",
}
_BOUNDS = {"at least": operator.ge, "above": operator.gt, "at most": operator.le, "below": operator.lt}
_NEAR = 0.82  # A slip of one letter in six passes; another word after the same first word does not.


class Rules(str):
    """An option's help text, with its limits. HfArgumentParser would refuse them as metadata of their own."""

    bounds: Mapping[str, float] = {}
    free_on_resume = False


def rules_of(field: dataclasses.Field) -> Rules:
    """A field that a user's subclass declares has none."""
    text = field.metadata.get("help", "")
    return text if isinstance(text, Rules) else Rules(text)


@cache
def declared_types(config_class: type) -> dict[str, Any]:
    """By option. HfArgumentParser rewrites `Field.type`, to `int` from `int | None` for one."""
    hints = get_type_hints(config_class)
    return {field.name: hints[field.name] for field in dataclasses.fields(config_class)}


def option(
    default: Any,
    help: str,
    *,
    at_least: float | None = None,
    above: float | None = None,
    at_most: float | None = None,
    below: float | None = None,
    free_on_resume: bool = False,
) -> Any:
    """A documented field. `free_on_resume` marks one that a resumed run may change.

    The bounds of a list hold for each item. A number must be finite, unless `at_most` is `math.inf`.
    """
    rules, limits = Rules(help), (at_least, above, at_most, below)
    rules.bounds = {words: bound for words, bound in zip(_BOUNDS, limits) if bound is not None}
    rules.free_on_resume = free_on_resume
    # The parsers give booleans actions of their own.
    return dataclasses.field(
        default=default, metadata={"help": rules} | ({} if isinstance(default, bool) else {"action": Flag})
    )


def suggestion(name: str, known: Iterable[str]) -> str:
    """' Did you mean ...?', or nothing."""
    close = difflib.get_close_matches(name, list(known), n=1, cutoff=_NEAR)
    return f" Did you mean {close[0]}?" if close else ""


def refuse(problems: Sequence[str], title: str = "") -> None:
    """Raises one error for all of them, so that one edit can fix them all."""
    if len(problems) == 1 and not title:
        raise UsageError(problems[0])
    if problems:
        raise UsageError("\n- ".join([title or f"There are {len(problems)} problems with the options:", *problems]))


def unknown_names(
    names: Iterable[str], known: Collection[str], command: str, advice: Mapping[str, str] = TRL_ADVICE
) -> list[str]:
    """`advice` says what to do instead of passing another library's option. `command --help` lists the known ones."""
    return [
        f"{name} is not an option here: {advice[name]}."
        if name in advice
        else f"Unknown option {name}.{suggestion(name, known) or f' `{command} --help` lists them.'}"
        for name in dict.fromkeys(names)
        if name not in known
    ]


def _unaliased(kind: Any) -> Any:
    """`get_origin` and `get_args` do not see through `type X = ...`."""
    return _unaliased(kind.__value__) if isinstance(kind, TypeAliasType) else kind


def _has_type(value: Any, kind: Any) -> bool:
    kind = _unaliased(kind)
    origin, arguments = get_origin(kind), get_args(kind)
    if origin in (Union, UnionType):
        return any(_has_type(value, argument) for argument in arguments)
    if origin is Literal:
        return value in arguments
    if origin in (list, tuple):
        return isinstance(value, origin) and all(_has_type(item, arguments[0]) for item in value)
    if kind in (int, float):
        return isinstance(value, int | kind) and not isinstance(value, bool) and math.isfinite(value)
    return isinstance(value, origin or kind)


def type_name(kind: Any) -> str:
    kind = _unaliased(kind)
    origin, arguments = get_origin(kind), get_args(kind)
    if origin in (Union, UnionType, Literal):
        return " | ".join(type_name(argument) for argument in arguments)
    if origin in (list, tuple):
        return f"list[{type_name(arguments[0])}]"
    if kind is type(None):
        return "null"
    return kind.__name__ if isinstance(kind, type) else str(kind).replace("typing.", "")


def bad_values(config_class: Any, values: Mapping[str, Any]) -> Iterator[str]:
    """What is wrong with each of `values` that is an option of the class."""
    for field in dataclasses.fields(config_class):
        if field.name in values:
            yield from _faults(
                field.name, values[field.name], declared_types(config_class)[field.name], rules_of(field)
            )


def _faults(name: str, value: Any, kind: Any, rules: Rules) -> Iterator[str]:
    if isinstance(value, float) and value == rules.bounds.get("at most") == math.inf:
        return
    if not _has_type(value, kind):
        yield f"{name} must be {type_name(kind)}, not {value!r}."
        return
    many = isinstance(value, list | tuple)
    for words, bound in rules.bounds.items():
        for item in value if many else [value]:
            if isinstance(item, int | float) and not _BOUNDS[words](item, bound):
                yield f"{'Each of ' if many else ''}{name} must be {words} {bound}, not {item!r}."
                return


def _readings(text: Text) -> Iterator[Any]:
    if text in ("null", "None"):
        yield None
    yield str(text)
    for read in (int, float, yaml.safe_load):
        with suppress(ValueError, yaml.YAMLError):
            yield read(text)


def _typed(value: Any, kind: Any) -> Any:
    """Text from a parser, or a list of such, as the first reading that has the type `kind`."""
    if isinstance(value, Text):
        readings = [*_readings(value), *([each] for each in _readings(value))]
    elif isinstance(value, list) and value and all(isinstance(item, Text) for item in value):
        readings = [[*map(str, value)], [_typed(item, float) for item in value]]
    else:
        return value
    return next((each for each in readings if _has_type(each, kind)), readings[0])


def _plain(value: Any, kind: Any = None) -> Any:
    """Paths become strings, NumPy's values Python's, and a list or a tuple whichever of the two `kind` is."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, list | tuple):
        return (tuple if get_origin(_unaliased(kind)) is tuple else list)(map(_plain, value))
    return value


class Checked(type):
    """Checks a dataclass's arguments, and lays them over the class's `presets[preset]`.

    A subclass that only changes a default, as in `gamma: float = 0.97`, keeps that option's help and bounds.
    A class may set its own `advice` and `command`, for `unknown_names`.
    """

    advice: Mapping[str, str] = TRL_ADVICE
    command = "llmrl grpo"

    def __init__(cls, name: str, bases: tuple[type, ...], namespace: dict[str, Any]) -> None:
        super().__init__(name, bases, namespace)
        for base in filter(dataclasses.is_dataclass, reversed(bases)):
            for field in dataclasses.fields(base):
                if field.name in namespace and not isinstance(namespace[field.name], dataclasses.Field):
                    setattr(cls, field.name, dataclasses.field(default=namespace[field.name], metadata=field.metadata))

    def __call__(cls: Any, **given: Any) -> Any:
        if "copied_from" in given:
            given = _without_copied_defaults(given)
        kinds = declared_types(cls)
        given = {
            name: _plain(_typed(value, kinds[name]), kinds[name]) if name in kinds else value
            for name, value in given.items()
            if not isinstance(value, Unset)
        }
        refuse([*unknown_names(given, kinds, cls.command, cls.advice), *bad_values(cls, given)])
        preset = cls.presets[given["preset"]] if given.get("preset") else {}
        config = type.__call__(cls, **{**preset, **given})
        object.__setattr__(config, "given", frozenset(given))
        return config


def _without_copied_defaults(arguments: dict[str, Any]) -> dict[str, Any]:
    """`dataclasses.replace` passes its changes, and then every other field in order, starting with `copied_from`."""
    names = list(arguments)
    wanted = {*names[: names.index("copied_from")], *arguments["copied_from"].given}
    return {name: value for name, value in arguments.items() if name in wanted}
