"""The values that pass from stage to stage: Task -> Episode -> Group -> Target -> Batch."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from llmrl.advantages import is_tied
from llmrl.pictures import Shown, keyed

Message = dict[str, Any]
Prompt = str | list[Message]
Tokens = tuple[int, ...]
Cursor = int | dict[str, Any]  # how far a schedule has been drawn; a dict for a mixture
Finish = Literal["stop", "length", "max_turns", "error"]


def has_picture_parts(prompt: Prompt) -> bool:
    """`as_prompt` has joined the parts of every other message."""
    return not isinstance(prompt, str) and any(isinstance(turn.get("content"), list) for turn in prompt)


def text_of(content: Any) -> Any:
    """A message's content without its pictures."""
    return "".join(part.get("text", "") for part in content) if isinstance(content, list) else content


@dataclass(frozen=True)
class Task:
    row: int  # counted from 1, for messages
    prompt: Prompt
    rendered: str  # the prompt as the model reads it
    prompt_ids: Tokens
    columns: Mapping[str, Any] = field(default_factory=dict)
    tools: Sequence[Mapping[str, Any]] = ()  # schemas of those that the prompt offers
    pictures: tuple[Shown, ...] = ()
    dataset: str | None = None  # its name in a mixture


@dataclass(frozen=True)
class Interaction:
    """What an episode with tools or an environment has beside its tokens."""

    opening: Task  # with what the environment's reset added to the prompt
    reward: float | None  # the environment's own, over all turns
    tool_calls: int
    tool_failures: int
    error: str | None  # why the episode failed, if it did


@dataclass(frozen=True)
class Episode:
    """A prompt and what followed. Actions are the tokens that the policy sampled; the rest were given to it."""

    prompt_ids: Tokens
    completion_ids: Tokens
    action_offsets: Tokens  # where in completion_ids each action is
    logprobs: tuple[float, ...]  # [actions], as the sampler saw them; empty for given text
    messages: list[Message]  # the completion, turn by turn
    finish: Finish
    action_rewards: tuple[float, ...] | None = None  # [actions], earned along the way
    interaction: Interaction | None = None
    temperature: float = 1.0  # at which its actions were drawn, and are scored
    version: int | None = field(default=None, compare=False)  # of the weights that drew it, where those may change
    pictures: tuple[Shown, ...] = ()  # of the prompt
    # Where an agent has held several conversations. The fields above then run through all of them, end to end.
    branches: tuple[Episode, ...] = ()

    @classmethod
    def joined(cls, branches: Sequence[Episode]) -> Episode:
        if len(branches) == 1:
            return branches[0]
        starts = accumulate((len(branch.completion_ids) for branch in branches), initial=0)
        return cls(
            branches[0].prompt_ids,
            tuple([*branch.completion_ids for branch in branches]),
            tuple(start + offset for branch, start in zip(branches, starts) for offset in branch.action_offsets),
            tuple([*branch.logprobs for branch in branches]),
            [*branch.messages for branch in branches],
            branches[-1].finish,
            branches=tuple(branches),
        )

    @property
    def sequences(self) -> list[Episode]:
        """What the model has read, each in one piece."""
        return [replace(each, temperature=self.temperature, version=self.version) for each in self.branches] or [self]

    @property
    def prompt_key(self) -> Tokens:
        """The same only for prompts with the same tokens and pictures."""
        return keyed(self.prompt_ids, self.pictures)

    @property
    def text(self) -> str:
        """The model's last reply."""
        return next((turn["content"] for turn in reversed(self.messages) if turn["role"] == "assistant"), "")

    @property
    def truncated(self) -> bool:
        """Whether a limit on its length or turns ended it."""
        return self.finish in ("length", "max_turns")

    @property
    def error(self) -> str | None:
        """Why its environment or agent failed, if it did."""
        return self.interaction.error if self.interaction else None

    def opening(self, task: Task) -> Task:
        """The task as this episode saw it."""
        return self.interaction.opening if self.interaction else task

    @property
    def num_actions(self) -> int:
        """How many tokens the policy sampled."""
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

    @property
    def opening(self) -> Task:
        return self.episodes[0].opening(self.task)

    @property
    def is_tied(self) -> bool:
        rewards = [torch.nan if score.reward is None else score.reward for score in self.scores]
        return bool(is_tied(torch.tensor(rewards, dtype=torch.float64)))


@dataclass(frozen=True)
class Target:
    """What one episode is trained towards. Every tensor is [actions]."""

    episode: Episode
    advantages: Tensor | float  # a number goes to every action
    old_logprobs: Tensor | None = None  # under the weights that drew the episode
    reference_logprobs: Tensor | None = None
    old_values: Tensor | None = None
    returns: Tensor | None = None
    teacher_logprobs: Tensor | None = None  # their gap to the policy's is added to the advantages


@dataclass(frozen=True)
class Tree:
    """Tokens of a prefix tree in depth-first order: token q attends to token k where k <= q < ends[k]."""

    positions: Tensor  # [tokens], depth in the tree
    ends: Tensor  # [tokens], one past each token's last descendant


@dataclass(frozen=True)
class Batch:
    """One forward pass, on the CPU: a tree in a single row or, without one, a row for each episode."""

    input_ids: Tensor  # [rows, tokens], in which pictures have their keys
    tree: Tree | None
    source: Tensor  # [actions], the flat position whose hidden state predicts each action
    actions: Tensor  # [actions], episode after episode
    pictures: Sequence[tuple[tuple[Shown, ...], np.ndarray]] = ()  # of each episode with any, and its tokens' places
