"""Calls the user's functions, which may hang or exit. Timeouts need POSIX signals and the main thread."""

import asyncio
import inspect
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Coroutine, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache, partial
from typing import Any
lazy from annotationlib import Format

lazy import torch

from llmrl.errors import RunError, Terminated


class Exited(RunError):
    """A user's code tried to end the process."""


class _Expired(BaseException):
    """Not an Exception, so that `except Exception` in the interrupted code lets it through."""


@dataclass(frozen=True)
class Pending:
    """A call that is under way."""

    future: Future
    deadline: float

    @property
    def is_over(self) -> bool:
        return self.future.done() or self.deadline <= time.monotonic()

    def wait(self) -> None:
        wait([self.future], max(self.deadline - time.monotonic(), 0))


def is_async(function: Any) -> bool:
    while isinstance(function, partial):
        function = function.func
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)


def signature_of(function: Callable[..., Any]) -> inspect.Signature:
    try:
        return inspect.signature(function)
    except NameError:  # A type hint names something that is imported only under TYPE_CHECKING.
        return inspect.signature(function, annotation_format=Format.STRING)


def declared_arguments(function: Callable[..., Any]) -> tuple[dict[str, bool], bool]:
    """Each named parameter with whether it is required, and whether any other keyword is accepted."""
    parameters = signature_of(function).parameters.values()
    named = {
        parameter.name: parameter.default is parameter.empty
        for parameter in parameters
        if parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
    }
    return named, any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)


@contextmanager
def exit_as_error(who: str = "it") -> Iterator[None]:
    """Makes `sys.exit()` a failure like any other. A signal still stops the run."""
    process = os.getpid()
    try:
        yield
    except Terminated:
        raise
    except SystemExit as request:
        if os.getpid() != process:  # A child that the code forked must not go on with our run.
            os._exit(request.code if isinstance(request.code, int) else request.code is not None)
        raise Exited(f"{who} raised SystemExit({request.code!r}), as sys.exit() does") from request


@contextmanager
def time_limit(seconds: float) -> Iterator[None]:
    """Raises TimeoutError in the block. SIGALRM and its timer are left to the code inside, such as math-verify."""
    if threading.current_thread() is not threading.main_thread() or not hasattr(signal, "pthread_kill"):
        yield
        return
    done, caller = threading.Event(), threading.get_ident()

    def interrupt(number: int, frame: Any) -> None:
        if not done.is_set():
            raise _Expired

    def watch() -> None:
        pause = seconds
        while not done.wait(pause):
            signal.pthread_kill(caller, signal.SIGVTALRM)
            pause = 0.5  # in case a bare `except` swallowed it

    previous = signal.signal(signal.SIGVTALRM, interrupt)
    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        yield
    except _Expired:
        raise TimeoutError(f"no result after {seconds:g} s") from None
    finally:
        done.set()
        watcher.join()
        signal.signal(signal.SIGVTALRM, previous)


@cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """One loop for the life of the process, because users' clients bind to the loop that first runs them."""
    loop = asyncio.new_event_loop()

    def serve() -> None:
        while True:
            # asyncio lets these out of the loop, from any task. Whoever awaits that task gets them as well.
            with suppress(SystemExit, KeyboardInterrupt):
                loop.run_forever()

    threading.Thread(target=serve, name="llmrl-async", daemon=True).start()
    return loop


def in_background(coroutine: Coroutine[Any, Any, Any]) -> Future:
    return asyncio.run_coroutine_threadsafe(coroutine, _event_loop())


def on_this_gpu(function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Callable[[], Any]:
    """The call, for another thread to make. Every thread starts on GPU 0, whichever is this rank's."""
    gpu = torch.cuda.current_device() if "torch" in sys.modules and torch.cuda.is_initialized() else None

    def call() -> Any:
        if gpu is not None:
            torch.cuda.set_device(gpu)
        return function(*arguments, **keywords)

    return call


def start_async(function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Future:
    call = on_this_gpu(function, *arguments, **keywords)

    async def awaited() -> Any:
        with exit_as_error():
            return await call()

    return in_background(awaited())


def settled(result: Any) -> Any:
    """Awaits the result of a plain function, such as a decorator's wrapper, that turns out to be awaitable."""
    if not inspect.isawaitable(result):
        return result
    future = start_async(lambda: result)
    try:
        return future.result()
    finally:
        future.cancel()
