"""The values that pass from stage to stage: Task -> Episode -> Group -> Target -> Batch."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from torch import Tensor

Message = dict[str, Any]
Prompt = str | list[Message]
Tokens = tuple[int, ...]
Finish = Literal["stop", "length"]


@dataclass(frozen=True)
class Task:
    row: int  # counted from 1, for messages
    prompt: Prompt
    rendered: str  # the prompt as the model reads it
    prompt_ids: Tokens
    columns: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Episode:
    """A prompt and what followed. Actions are the tokens that the policy sampled; the rest were given to it."""

    prompt_ids: Tokens
    completion_ids: Tokens
    action_offsets: Tokens  # where in completion_ids each action is
    logprobs: tuple[float, ...]  # [actions], as the sampler saw them
    messages: list[Message]  # the completion, turn by turn
    finish: Finish
    action_rewards: tuple[float, ...] | None = None  # [actions], earned along the way

    @property
    def text(self) -> str:
        """The model's last reply."""
        return next((turn["content"] for turn in reversed(self.messages) if turn["role"] == "assistant"), "")

    @property
    def truncated(self) -> bool:
        return self.finish == "length"

    @property
    def num_actions(self) -> int:
        return len(self.action_offsets)


@dataclass(frozen=True)
class Score:
    reward: float | None  # the weighted sum; None where unscored
    terms: Mapping[str, float | None]  # by reward function, unweighted
    extras: Mapping[str, Any]  # what rewards passed to log_extra


@dataclass(frozen=True)
class Group:
    task: Task
    episodes: tuple[Episode, ...]
    scores: tuple[Score, ...]


@dataclass(frozen=True)
class Target:
    """What one episode is trained towards. Every tensor is [actions], on the CPU."""

    episode: Episode
    advantages: Tensor
    old_logprobs: Tensor | None = None  # None where a step's only update can use its own, detached
    reference_logprobs: Tensor | None = None
    old_values: Tensor | None = None
    returns: Tensor | None = None


@dataclass(frozen=True)
class Tree:
    """Tokens of a prefix tree in depth-first order: token q attends to token k where k <= q < ends[k]."""

    positions: Tensor  # [tokens], depth in the tree
    ends: Tensor  # [tokens], one past each token's last descendant


@dataclass(frozen=True)
class Batch:
    """One forward pass, on the CPU: a tree in a single row or, without one, a row for each episode."""

    input_ids: Tensor  # [rows, tokens]
    tree: Tree | None
    source: Tensor  # [actions], the flat position whose hidden state predicts each action
    actions: Tensor  # [actions], episode after episode
