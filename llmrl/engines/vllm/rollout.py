"""One rollout on vLLM servers: a call for each request, all under way at once."""

import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import cycle, islice
from queue import Empty, SimpleQueue

from llmrl.engines.protocol import Reply, Request, Rollout, Sampling
from llmrl.engines.vllm.fleet import Fleet
from llmrl.engines.vllm.server import Server, Snapshot
from llmrl.errors import UsageError
from llmrl.seeds import derive_seed
from llmrl.types import Tokens

NO_PICTURES = "llmrl sends no pictures to vLLM. Leave vllm_server_base_url unset, to use the built-in engine."
_STEP_SECONDS = 0.02


@dataclass
class _Turn:
    request: Request
    server: Server
    ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)


class VllmRollout(Rollout):
    def __init__(
        self, fleet: Fleet, newest: Callable[[], Snapshot], sampling: Sampling, context: int, first_server: int
    ) -> None:
        """Prompts go to the servers in turn, from `first_server` on. `context` is the shortest of theirs."""
        self._fleet, self._newest, self._sampling, self._context = fleet, newest, sampling, context
        self._in_turn = islice(cycle(fleet.servers), first_server, None)
        self._by_prompt: dict[Tokens, Server] = {}
        self._by_episode: dict[int, tuple[Tokens, Server]] = {}  # its prompt too
        self._answers: SimpleQueue[tuple[_Turn, Future[list[tuple[int, float]]]]] = SimpleQueue()
        self._open_turns = 0

    @property
    def busy(self) -> bool:
        return self._open_turns > 0

    def submit(self, request: Request) -> None:
        if request.pictures:
            raise UsageError(NO_PICTURES)
        if request.max_length > self._context:
            raise UsageError(
                f"A prompt and its completion may take {request.max_length} tokens, but vLLM allows {self._context}. "
                "Raise its --max-model-len, or lower max_completion_length."
            )
        # A prompt's episodes stay on the server that has its keys and values cached.
        if request.key not in self._by_episode:
            if request.ids not in self._by_prompt:
                self._by_prompt[request.ids] = next(self._in_turn)
            self._by_episode[request.key] = request.ids, self._by_prompt[request.ids]
        self._open_turns += 1
        self._send(_Turn(request, self._by_episode[request.key][1]), request.seed)

    def _send(self, turn: _Turn, seed: int) -> None:
        ids, room = (*turn.request.ids, *turn.ids), turn.request.max_tokens - len(turn.ids)
        call = self._fleet.start(
            lambda server: server.generate(self._newest(), ids, room, seed, self._sampling), turn.server
        )
        call.add_done_callback(lambda done: self._answers.put((turn, done)))

    def step(self) -> list[Reply]:
        replies: list[Reply] = []
        deadline = time.monotonic() + _STEP_SECONDS
        with suppress(Empty):
            while self.busy and (seconds_left := deadline - time.monotonic()) > 0:
                turn, call = self._answers.get(block=not replies, timeout=seconds_left)
                if reply := self._extend(turn, call.result()):
                    self._open_turns -= 1
                    replies.append(reply)
        return replies

    def _extend(self, turn: _Turn, tokens: list[tuple[int, float]]) -> Reply | None:
        """We decide where a reply ends. vLLM may run past a stop string, or stop short at a limit of its own."""
        for token, logprob in tokens:
            turn.ids.append(token)
            turn.logprobs.append(logprob)
            if finish := self._sampling.finish(turn.ids, turn.request.max_tokens):
                return Reply(turn.request.key, tuple(turn.ids), tuple(turn.logprobs), finish)
        self._send(turn, derive_seed(turn.request.seed, len(turn.ids)))
        return None

    def release(self, key: int) -> None:
        self._by_prompt.pop(self._by_episode.pop(key)[0], None)

    def confirm(self) -> None:
        self._fleet.each(lambda server: server.confirm(self._newest()))

    def close(self) -> None:
        self._fleet.close()
