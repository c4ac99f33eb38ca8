"""Moves episodes along: their requests go to an engine, and each goes on when its reply or its call's result comes."""

import time
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, wait
from contextlib import contextmanager
from itertools import count
from typing import Any, cast

from llmrl.calls import Pending
from llmrl.engines.protocol import Engine, LocalRollout, Request, Rollout, Sampling, ServedRollout

# Calls this quick are waited for, so that their episodes rejoin the batch together and runs repeat exactly.
_QUICK_CALL_SECONDS = 0.02
# After a call that was not, none is waited for this long. Otherwise slow tools would stall the engine at every step.
_IMPATIENT_SECONDS = 0.5
_LONGEST_WAIT_SECONDS = 3600.0

type Procedure = Generator[Request | Pending, Any]  # is sent the reply to each request, and None after each call


class Driver:
    """One thread at a time may use it. Episodes outlast a change of weights, and keep the tokens that they have."""

    def __init__(self, engine: Engine, sampling: Sampling) -> None:
        self._engine, self._sampling = engine, sampling
        self._rollout: Rollout | None = None
        self._keys = count()
        self._procedures: dict[int, Procedure] = {}
        self._ready: dict[int, Any] = {}
        self._calls: dict[int, Pending] = {}
        self._requests: dict[int, Request] = {}  # that have no reply yet
        self._submitted: set[int] = set()  # the episodes that this rollout knows
        self._impatient_until = 0.0

    def add(self, procedure_for: Callable[[int], Procedure]) -> None:
        """`procedure_for` gets the key that the episode's requests must carry."""
        key = next(self._keys)
        self._procedures[key], self._ready[key] = procedure_for(key), None

    @property
    def is_finished(self) -> bool:
        return not self._procedures

    @property
    def engine_is_busy(self) -> bool:
        return self._rollout is not None and self._rollout.busy

    @property
    def local_requests(self) -> int:
        """Those that stand still outside `engaged`."""
        return len(self._requests) if self._engine.is_local else 0

    @contextmanager
    def engaged(self) -> Iterator[None]:
        """An engine in this process works only inside the block, and then gives up its cache. A server goes on."""
        if self._rollout is None:
            self._rollout = self._engine.start(self._sampling)
            for _, request in sorted(self._requests.items()):
                self._submit(request)
        yield
        if not self._engine.is_local:
            cast(ServedRollout, self._rollout).confirm()
            return
        if self._requests:
            self._requests = {request.key: request for request in cast(LocalRollout, self._rollout).unfinished()}
        self.close()

    def close(self) -> None:
        rollout, self._rollout, self._submitted = self._rollout, None, set()
        if rollout is not None:
            rollout.close()

    def advance(self, others: Sequence[Pending] = ()) -> None:
        """Does a little work. With none to do, it waits for an episode's call or for one of `others`."""
        if not self._ready:
            if self._rollout is not None and self._rollout.busy:
                self._ready = {reply.key: reply for reply in self._rollout.step()}
            elif calls := [*self._calls.values(), *others]:
                patience = min(min(call.deadline for call in calls) - time.monotonic(), _LONGEST_WAIT_SECONDS)
                wait([call.future for call in calls], max(patience, 0), FIRST_COMPLETED)
            self._ready |= {key: None for key, call in self._calls.items() if call.is_over}
        self.resume_ready()

    def resume_ready(self) -> None:
        """Takes each new or answered episode to its next request or slow call."""
        while ready := self._ready:
            for key in sorted(ready):
                self._resume(key, ready[key])
            fresh = {key: self._calls[key].future for key in ready if key in self._calls}
            may_wait = fresh and time.monotonic() >= self._impatient_until
            if may_wait and wait(fresh.values(), _QUICK_CALL_SECONDS).not_done:
                self._impatient_until = time.monotonic() + _IMPATIENT_SECONDS
            self._ready = {key: None for key, future in fresh.items() if future.done()}

    def _resume(self, key: int, value: Any) -> None:
        self._calls.pop(key, None)
        self._requests.pop(key, None)
        try:
            awaited = self._procedures[key].send(value)
        except StopIteration:
            del self._procedures[key]
            return self._release(key)
        if isinstance(awaited, Pending):
            self._calls[key] = awaited
            return
        if awaited.restarts:
            self._release(key)
        self._submit(awaited)

    def _release(self, key: int) -> None:
        if self._rollout is not None and key in self._submitted:
            self._submitted.remove(key)
            self._rollout.release(key)

    def _submit(self, request: Request) -> None:
        self._requests[request.key] = request
        if self._rollout is not None:
            self._submitted.add(request.key)
            self._rollout.submit(request)
