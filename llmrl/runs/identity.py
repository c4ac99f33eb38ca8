"""One record of which run this is, made from its data and with no secret in it. A resume is held to that record."""

import json
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Any, NamedTuple

from llmrl.algorithms.algorithm import Setup
from llmrl.config import TrainingConfig
from llmrl.config.options import rules_of, suggestion
from llmrl.config.training import REWARD_MODEL_BETA
from llmrl.data.schedule import HeldOutRow, digest
from llmrl.envs.world import World
from llmrl.errors import UsageError
from llmrl.models.witness import fingerprint
from llmrl.redaction import redacted
from llmrl.rewards.loading import Reward
from llmrl.runs.state import Inputs, Position, State
from llmrl.runs.user_code import is_plain, outline
from llmrl.types import Task

_ADAPTER_SETTINGS = ("peft_type", "r", "lora_alpha", "target_modules", "use_rslora", "use_dora", "modules_to_save")
_TRAINED, _REWARD_NAMES = "the starting model's trained weights", "the list of rewards"
# These decide which tensors a checkpoint has, and what they mean.
_NEVER_CHANGED = ("peft_config", "use_peft", "lora_r", "lora_alpha", "lora_target_modules", "critic", "critic_model")
_SCORING = ("eval_", "reward_", "num_generations_eval", "tools")
_NEW_ROWS = " (the run may have trained on the rows that are held out now)"


Format1Inputs = dict[str, set[str | None] | None]  # the digests that may have been stored; None for any


class Change(NamedTuple):
    name: str  # of an option, or of an argument of the trainer
    description: str


def trained_fingerprint(model: Any) -> str:
    # A new adapter's A is random, but has no effect yet.
    return fingerprint(w for name, w in model.named_parameters() if w.requires_grad and "lora_A" not in name)


def model_identity(model: Any, *, has_random_start: bool) -> Inputs:
    """`has_random_start` says that an adapter may have been made anew, and that nothing depends on how."""
    frozen = fingerprint(weight for weight in model.parameters() if not weight.requires_grad)
    adapter = getattr(model, "active_peft_config", None)
    return {
        "model": {"the starting model": frozen, _TRAINED: None if has_random_start else trained_fingerprint(model)},
        "peft_config": {"the adapter's config": digest([getattr(adapter, name, None) for name in _ADAPTER_SETTINGS])},
    }


def data_identity(train_fingerprint: str, eval_tasks: Sequence[Task], tokenizer: Any) -> Inputs:
    return {
        "train_dataset": {"train_dataset": train_fingerprint},
        "eval_dataset": {"eval_dataset": digest([(t.prompt, t.columns, *t.pictures) for t in eval_tasks])},
        "processing_class": {"the tokenizer": digest([tokenizer.chat_template, len(tokenizer)])},
    }


def code_identity(rewards: Sequence[Reward], worlds: Mapping[Any, World]) -> Inputs:
    """`worlds` is by dataset, which is None where there is only one."""
    guests = {
        f"{dataset}/{name}" if dataset else name: guest
        for dataset, world in worlds.items()
        for name, guest in world.guests.items()
    }
    outlines = {dataset: world.outline for dataset, world in worlds.items()}
    return {
        "reward_funcs": {
            _REWARD_NAMES: digest([reward.name for reward in rewards]),
            **{**outline(reward.name, reward.function, reward.options) for reward in rewards},
        },
        "tools": {
            "tools or environment_factory": digest(outlines.get(None, outlines or None)),
            **{**outline(name, guest, {}) for name, guest in guests.items()},
        },
    }


def method_identity(setup: Setup, teacher_fingerprint: str | None) -> Inputs:
    hooks = {"advantage_func": setup.advantage_func, "loss_func": setup.loss_func}
    return {
        "teacher_model": {"teacher_model": teacher_fingerprint} if teacher_fingerprint else {},
        **{
            role: {role: digest(hook.name), **outline(hook.name, hook.function, {})} if hook else {}
            for role, hook in hooks.items()
        },
    }


def format_1_identity(model: Any, rewards: Sequence[Reward], eval_tasks: Sequence[Task]) -> Format1Inputs:
    """What format 1 would have recorded, where it did so in another way."""
    weights = list(model.named_parameters())
    # The trained weights counted only under a KL term, and a verl row had no `answer`.
    starts = ((w for name, w in weights if not w.requires_grad or (kl and "lora_A" not in name)) for kl in (0, 1))
    evaluated = (
        [(task.prompt, {name: value for name, value in task.columns.items() if name != absent}) for task in eval_tasks]
        for absent in (None, "answer")
    )
    named = [(reward.name, getattr(reward.function, "keywords", {})) for reward in rewards]
    has_secret = any(redacted(keywords) != keywords for _, keywords in named if is_plain(keywords))
    return {
        "model": set(map(fingerprint, starts)),
        "eval_dataset": set(map(digest, evaluated)),
        "reward_funcs": None if has_secret else {digest(named)},
    }


def _options(values: Mapping[str, Any]) -> dict[str, Any]:
    plain = json.loads(json.dumps(values, default=str))
    kept = redacted(plain, drop=True)
    return {name: kept.get(name) for name in plain}


@dataclass(frozen=True)
class Identity:
    config: TrainingConfig
    inputs: Inputs
    format_1_inputs: Format1Inputs
    has_reference: bool
    held_out: Sequence[HeldOutRow]
    holds_out_new_rows: bool  # any that the run in its folder did not

    def state(self, position: Position, run_id: str) -> State:
        options = _options(asdict(self.config) | {"overwrite_output_dir": False})
        return State(type(self.config).__name__, position, options, self.inputs, run_id, None)

    def resumed(
        self, path: Path, state: State, allowed: Collection[str], *, failed: Collection[str]
    ) -> tuple[Identity, Position, list[Change]]:
        """What goes on from `state`, and what has changed on purpose. Inputs that have `failed` may be repaired."""
        if state.trainer != type(self.config).__name__:
            raise UsageError(f"{path} was written under a {state.trainer}, not a {type(self.config).__name__}.")
        identity = self._with_original_start(state)
        changes = [*self._changed_options(state), *identity.changed_inputs(state)]
        repaired = {*failed} - {change.name for change in changes if change.description.startswith(_REWARD_NAMES)}
        refused = [change for change in changes if change.name not in (*allowed, *repaired)]
        if fixed := [change for change in changes if change.name in _NEVER_CHANGED]:
            raise UsageError(
                f"Cannot resume from {path}: {'; '.join(change.description for change in fixed)}. Undo that, or start "
                "a new run with this checkpoint as its model."
            )
        if refused:
            names = list(dict.fromkeys([*allowed, *(change.name for change in refused)]))
            raise UsageError(
                f"Cannot resume from {path}: {'; '.join(change.description for change in refused)}. Undo that or, if "
                f"you mean it, add `--allow_changes {' '.join(names)}` (in Python, train(..., allow_changes={names}))."
            )
        if self.config.max_steps is None and any(change.name == "prompts_per_step" for change in changes):
            raise UsageError(f"Cannot resume from {path} with another prompts_per_step unless you give max_steps too.")
        position = state.position
        if any(change.name == "beta" for change in changes):
            position = replace(position, beta=self.config.beta)
        if any(change.name.startswith(_SCORING) for change in changes):
            position = replace(position, baseline=None, best_reward=None)
        if self.config.keep_best and not state.config.get("keep_best"):
            position = replace(position, best_reward=None)  # That model was not kept.
        if any(change.name.startswith(("train_dataset", "reward_", "tools")) for change in changes):
            position = replace(position, ties={})
        return identity.with_unknowns_of(state), position, changes

    def check_names(self, allowed: Collection[str]) -> None:
        known = [*self.inputs, *(field.name for field in fields(self.config))]
        for name in allowed:
            if name not in known:
                raise UsageError(f"allow_changes names {name}, which is no option or input.{suggestion(name, known)}")

    def _with_original_start(self, state: State) -> Identity:
        """Without a reference, the checkpoint's own weights serve as well, as in a model that was trained in place."""
        own = self.inputs["model"]
        if self.has_reference or state.weights is None or own[_TRAINED] != state.weights:
            return self
        return replace(self, inputs=self.inputs | {"model": own | {_TRAINED: state.identity["model"][_TRAINED]}})

    def with_unknowns_of(self, state: State) -> Identity:
        """What was an empty container at the start is a reward's state, whatever it holds by now."""
        inputs = {
            name: now
            | {what: None for what, stored in state.identity.get(name, {}).items() if stored is None and what in now}
            for name, now in self.inputs.items()
        }
        return replace(self, inputs=inputs)

    def _changed_options(self, state: State) -> Iterator[Change]:
        options = fields(self.config)
        now, before = _options(asdict(self.config)), _options({f.name: f.default for f in options} | state.config)
        # On a dense model these two give the same adapter.
        is_same_adapter = state.identity["peft_config"] == self.inputs["peft_config"]
        if is_same_adapter and [before["lora_target_modules"], now["lora_target_modules"]] == ["all-linear", None]:
            before["lora_target_modules"] = None
        for name in (option.name for option in options if not rules_of(option).free_on_resume):
            if before[name] != now[name]:
                is_new_default = (name, before[name], now[name]) == ("beta", 0, REWARD_MODEL_BETA)
                hint = " (as by default with a reward model, unless you set beta=0)" if is_new_default else ""
                yield Change(name, f"{name} was {before[name]!r} and is now {now[name]!r}{hint}")

    def changed_inputs(self, state: State) -> Iterator[Change]:
        for name, now in self.inputs.items():
            before = state.identity.get(name, {})
            if state.format_version > 1 or not before:
                pairs = {what: (before.get(what, ""), now.get(what, "")) for what in now | before}
                differing = [what for what, pair in pairs.items() if None not in pair and pair[0] != pair[1]]
            else:
                ((what, stored),) = before.items()
                possible = self.format_1_inputs.get(name, {now.get(what)})
                differing = [] if possible is None or stored in possible else [what]
            # Where the functions are others, all else about them is too.
            for what in differing[:1] if {_REWARD_NAMES, name} & {*differing} else differing:
                risk = _NEW_ROWS if name == "eval_dataset" and self.holds_out_new_rows else ""
                yield Change(name, f"{what} {'are' if what == _TRAINED else 'is'} not the same{risk}")
