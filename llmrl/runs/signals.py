"""Ctrl-C, SIGTERM and SIGHUP stop a run at a moment when its weights belong to a finished step."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from llmrl.errors import Terminated

_STOPPING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_replaced_handlers: dict[int, Any] = {}


def _restore_handlers() -> None:
    while _replaced_handlers:
        signal.signal(*_replaced_handlers.popitem())


# A worker that a user's code forks would inherit our handlers, and ignore terminate().
os.register_at_fork(after_in_child=_restore_handlers)


class Interrupts:
    """A signal ends a rollout at once but waits for an update or a save. A second Ctrl-C waits for nothing.

    Ranks have to stop together, so with several a signal is only noted, for the run to `deliver`.
    """

    def __init__(self, noted_only: bool) -> None:
        self.pending: int | None = None
        self._noted_only = noted_only
        self._held = False

    def _receive(self, number: int, frame: Any) -> None:
        is_repeat, insistent = self.pending is not None, number == self.pending == signal.SIGINT
        self.pending = number
        # A closing terminal sends SIGHUP twice, and the second must not cut into the way out.
        if insistent or not (self._held or self._noted_only or is_repeat):
            self.deliver(number)

    @staticmethod
    def deliver(number: int) -> None:
        raise KeyboardInterrupt if number == signal.SIGINT else Terminated(128 + number)

    @contextmanager
    def caught(self) -> Iterator[None]:
        if threading.current_thread() is not threading.main_thread() or _replaced_handlers:
            yield
            return
        # Under nohup, SIGHUP is ignored and stays so.
        heeded = [n for n in _STOPPING if n != signal.SIGHUP or signal.getsignal(n) != signal.SIG_IGN]
        _replaced_handlers.update({number: signal.signal(number, self._receive) for number in heeded})
        try:
            yield
        finally:
            _restore_handlers()

    @contextmanager
    def held(self) -> Iterator[None]:
        self._held = True
        try:
            yield
        finally:
            self._held = False
