"""An agent's episode. A call that continues a conversation extends its tokens, and any other starts a branch."""

from bisect import bisect_left
from collections.abc import Generator, Sequence
from concurrent.futures import InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import count
from typing import Any

from llmrl.calls import Pending
from llmrl.chat import ChatFormat
from llmrl.engines.protocol import Reply, Request
from llmrl.envs.agents.server import Call
from llmrl.envs.agents.wire import Answer, Ask, Refusal
from llmrl.envs.agents.world import AgentScene
from llmrl.errors import UsageError
from llmrl.rollout.episodes import Limits
from llmrl.seeds import derive_seed
from llmrl.types import Episode, Finish, Interaction, Message, Task, Tokens

# Past a limit, this many calls get an empty reply, on which most loops end and return their reward. Then they fail.
_EMPTY_REPLIES = 3
_MAX_REFUSALS = 10  # An agent that retries for ever is stopped.


def _cause(failure: BaseException) -> str:
    """A task group, as in MCP's client, wraps whatever is raised inside it."""
    if isinstance(failure, BaseExceptionGroup):
        return _cause(failure.exceptions[0])
    return f"{type(failure).__name__}: {failure}"


def _gist(message: Message) -> tuple[Any, ...]:
    """Clients strip text, and some renumber calls."""
    return message["role"], message["content"].strip(), [call["function"] for call in message.get("tool_calls", ())]


@dataclass(frozen=True)
class _Branch:
    """A conversation whose tokens have only grown."""

    task: Task
    history: list[tuple[Any, ...]]  # the gist of each message
    ids: Tokens = ()  # after the prompt
    offsets: Tokens = ()
    logprobs: tuple[float, ...] = ()
    messages: list[Message] = field(default_factory=list)  # after the prompt

    def is_continued_by(self, ask: Ask) -> bool:
        known, added = ask.messages[: len(self.history)], ask.messages[len(self.history) :]
        are_answers = bool(added) and all(message["role"] in ("user", "tool") for message in added)
        return are_answers and ask.tools == self.task.tools and [*map(_gist, known)] == self.history

    def extended(self, ids: Tokens, messages: list[Message], logprobs: tuple[float, ...] = ()) -> _Branch:
        """Tokens without log-probabilities are given, not sampled."""
        offsets = (*self.offsets, *range(len(self.ids), len(self.ids) + len(logprobs)))
        history = [*self.history, *map(_gist, messages)]
        return _Branch(self.task, history, self.ids + ids, offsets, self.logprobs + logprobs, self.messages + messages)


class AgentPlay:
    """Like `Play`, but the agent says what comes next. Calls that it makes at once are served one after another."""

    def __init__(self, key: int, task: Task, chat: ChatFormat, stop_ids: frozenset[int], limits: Limits) -> None:
        self._key, self._task, self._chat, self._stop_ids, self._limits = key, task, chat, stop_ids, limits
        self._branches: list[_Branch] = []  # the one that spoke last is last
        self._in_engine: Tokens = ()
        self._turns = self._calls_past_limit = self._refusals = 0
        self._finish: Finish = "stop"
        self._call_numbers = count(1)

    def run(self, group_seed: int, sample: int, scene: AgentScene) -> Generator[Request | Pending, Any, Episode]:
        reward = error = None
        try:
            scene.start({"prompt": self._task.prompt, **self._task.columns}, group_seed)
            while call := (yield from scene.next_call()):
                if self._refusals == _MAX_REFUSALS:
                    raise RuntimeError(f"the agent goes on calling after {_MAX_REFUSALS} refusals")
                with suppress(InvalidStateError):  # The client has given up, so its reply is not recorded.
                    try:
                        yield from self._serve(call, derive_seed(derive_seed(group_seed, sample), self._turns + 1))
                    except (Refusal, UsageError) as refusal:
                        self._refusals += 1
                        call.answer.set_exception(refusal if isinstance(refusal, Refusal) else Refusal(str(refusal)))
            reward = scene.reward()
            if not self._branches:
                raise RuntimeError("the agent returned without a reply from the model")
        except Exception as failure:
            self._finish, error = "error", _cause(failure)
        scene.stop()
        return self._episode(reward, error)

    def _serve(self, call: Call, seed: int) -> Generator[Request, Reply]:
        ask, limits = call.ask, self._limits
        if self._calls_past_limit or self._turns >= limits.turns:
            return self._past_limit(call, self._finish if self._calls_past_limit else "max_turns")
        earlier = next((each for each in reversed(self._branches) if each.is_continued_by(ask)), None)
        branch = self._opened(ask) if earlier is None else self._continued(earlier, ask)
        prompt, so_far = branch.task.prompt_ids, branch.task.prompt_ids + branch.ids
        longest = min(len(prompt) + limits.tokens, limits.context or len(prompt) + limits.tokens)
        if len(so_far) >= longest:
            return self._past_limit(call, "length")

        room = min(filter(None, (longest - len(so_far), limits.turn_tokens, ask.max_tokens)))
        restarts = so_far[: len(self._in_engine)] != self._in_engine
        reply = yield Request(self._key, so_far, room, seed, longest, restarts=restarts)
        self._in_engine, self._turns = so_far + reply.ids, self._turns + 1
        message, used = self._message(branch.task, reply.ids, so_far, ask.stop)
        is_cut = reply.finish == "length" and not any(stop in self._chat.decode(reply.ids) for stop in ask.stop)
        call.answer.set_result(Answer(message, is_cut, len(so_far), used))
        self._finish = "length" if is_cut and len(so_far) + used >= longest else "stop"
        self._branches = [each for each in self._branches if each is not earlier]
        self._branches.append(branch.extended(reply.ids[:used], [message], reply.logprobs[:used]))

    def _past_limit(self, call: Call, finish: Finish) -> None:
        self._finish, self._calls_past_limit = finish, self._calls_past_limit + 1
        if self._calls_past_limit > _EMPTY_REPLIES:
            limit = "max_turns" if finish == "max_turns" else "max_completion_length or the model's context"
            raise Refusal(f"The episode has reached {limit}.", "context_length_exceeded")
        call.answer.set_result(Answer({"role": "assistant", "content": ""}, True, 0, 0))

    def _opened(self, ask: Ask) -> _Branch:
        prompt = [{**message, "content": self._chat.defused(message["content"])} for message in ask.messages]
        rendered = self._chat.render(prompt, tools=ask.tools)
        (ids,) = self._chat.encode([rendered])
        task = replace(self._task, prompt=prompt, rendered=rendered, prompt_ids=ids, tools=ask.tools)
        return _Branch(task, [*map(_gist, ask.messages)])

    def _continued(self, branch: _Branch, ask: Ask) -> _Branch:
        added = ask.messages[len(branch.history) :]
        return branch.extended(self._chat.between_turns(branch.task, added, self._stop_ids, branch.ids[-1]), added)

    def _message(self, task: Task, ids: Tokens, so_far: Tokens, stops: Sequence[str]) -> tuple[Message, int]:
        """Also how many of the tokens count. Those after the one that completes a stop string are dropped."""

        def has_stop(length: int) -> bool:
            return any(stop in self._chat.decode(ids[:length]) for stop in stops)

        ids = ids[: bisect_left(range(len(ids)), True, key=has_stop)] if stops else ids
        message = self._chat.read_reply(task, ids, so_far, stopped=ids[-1] in self._stop_ids)
        for stop in stops:
            message["content"] = message["content"].partition(stop)[0]
        for call in message.get("tool_calls", ()):
            call.setdefault("id", f"call{next(self._call_numbers):05}")
        return message, len(ids)

    def _episode(self, reward: float | None, error: str | None) -> Episode:
        parts = [
            Episode(each.task.prompt_ids, each.ids, each.offsets, each.logprobs, each.messages, self._finish)
            for each in self._branches or [_Branch(self._task, [])]
        ]
        whole = Episode.joined(parts)
        calls = sum(len(message.get("tool_calls", ())) for message in whole.messages)
        opening = self._branches[-1].task if self._branches else self._task
        return replace(whole, interaction=Interaction(opening, reward, calls, 0, error))
