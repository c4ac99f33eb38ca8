"""What the generator asks of an engine: token ids in, token ids and log-probabilities out."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Protocol

from llmrl.pictures import Shown
from llmrl.types import Finish, Tokens


@dataclass(frozen=True)
class Sampling:
    temperature: float  # 0 is greedy
    top_k: int
    top_p: float
    stop_ids: frozenset[int]
    stop_strings: tuple[str, ...]
    decode: Callable[[Sequence[int]], str]

    def finish(self, ids: Sequence[int], max_tokens: int) -> Finish | None:
        """Why a reply ends with these tokens, if it does. A stop exactly at the limit is a stop."""
        if ids[-1] in self.stop_ids:
            return "stop"
        if self.stop_strings:
            # A token holds at least one byte, so a string that was just completed lies within these.
            tail = self.decode(ids[-1 - max(len(stop.encode()) for stop in self.stop_strings) :])
            if any(stop in tail for stop in self.stop_strings):
                return "stop"
        return "length" if len(ids) >= max_tokens else None

    @cached_property
    def may_stop(self) -> Callable[[int], bool]:
        """False for a token that can stop no reply. Most cannot, which saves decoding each reply at each step."""

        def may_stop(token: int) -> bool:
            # A second copy shows the space that a tokenizer drops from the start of a text.
            text = self.decode([token, token])
            is_partial = not text or "\N{REPLACEMENT CHARACTER}" in text
            return token in self.stop_ids or is_partial or any(stop[-1:] in text for stop in self.stop_strings)

        return cache(may_stop) if self.stop_strings else self.stop_ids.__contains__


@dataclass(frozen=True)
class Request:
    key: int  # names the episode; a later request with this key continues it
    ids: Tokens  # everything so far
    max_tokens: int
    seed: int
    max_length: int  # what the episode may grow to over all its turns
    pictures: tuple[Shown, ...] = ()  # in `ids`, their placeholders are `pictures.keyed`
    # The reply's start and its log-probabilities, from another rollout.
    begun: tuple[Tokens, tuple[float, ...]] = ((), ())
    restarts: bool = False  # `ids` do not continue the last request with this key and its reply


@dataclass(frozen=True)
class Reply:
    key: int
    ids: Tokens
    logprobs: tuple[float, ...]
    finish: Finish


class Rollout(Protocol):
    """One rollout's requests. Its cache goes when it does."""

    @property
    def busy(self) -> bool:
        """Whether `step` has work to do."""

    def submit(self, request: Request) -> None: ...

    def step(self) -> list[Reply]:
        """Does a little work, and returns the replies that it finished."""

    def release(self, key: int) -> None:
        """The episode will not be continued."""

    def close(self) -> None: ...


class LocalRollout(Rollout, Protocol):
    def unfinished(self) -> list[Request]:
        """The open requests, each with what has been drawn for it, for a later rollout to finish."""


class ServedRollout(Rollout, Protocol):
    """It outlasts a change of weights."""

    def confirm(self) -> None:
        """Raises unless all replies so far came from the policy."""


class Engine(Protocol):
    is_local: bool  # whether it reads the policy's weights from this process
    reports_tempered: bool  # whether its log-probabilities are after the temperature

    def start(self, sampling: Sampling) -> Rollout: ...

    def load_weights(self) -> None:
        """The policy has changed."""

    def free_memory(self) -> None:
        """Drops whatever it keeps between rollouts, so that the update can use that memory."""
