"""Runs one episode's calls away from the engine, so that a slow or stuck one holds up no other episode."""

import ctypes
import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from llmrl.calls import Pending, exit_as_error, is_async, on_this_gpu, settled, start_async


def _serve(jobs: queue.SimpleQueue) -> None:
    for future, job in iter(jobs.get, None):
        try:
            with exit_as_error():
                future.set_result(settled(job()))
        except BaseException as error:  # Whatever it is, it ends this call and not the run.
            future.set_exception(error if isinstance(error, Exception) else RuntimeError(repr(error)))


class Worker:
    """Sync calls share one thread, because objects such as SQLite connections belong to the thread that made them."""

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._thread: threading.Thread | None = None
        self._jobs: queue.SimpleQueue = queue.SimpleQueue()

    def start(self, function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Pending:
        if is_async(function):
            future = start_async(function, *arguments, **keywords)
        else:
            if self._thread is None:
                self._jobs = queue.SimpleQueue()
                self._thread = threading.Thread(target=_serve, args=(self._jobs,), name="llmrl-episode", daemon=True)
                self._thread.start()
            future = Future()
            future.set_running_or_notify_cancel()
            self._jobs.put((future, on_this_gpu(function, *arguments, **keywords)))
        return Pending(future, time.monotonic() + self._timeout)

    def result(self, pending: Pending) -> Any:
        """Of a call that is done or past its deadline."""
        if pending.future.done():
            return pending.future.result()
        if not pending.future.cancel() and self._thread is not None:
            # Python code that spins would otherwise compete with the engine for the rest of the run.
            ctypes.pythonapi.PyThreadState_SetAsyncExc(
                ctypes.c_ulong(self._thread.ident or 0), ctypes.py_object(SystemExit)
            )
            self.stop()
        raise TimeoutError(f"no result after {self._timeout:g} s")

    def stop(self) -> None:
        self._jobs.put(None)
        self._thread = None
