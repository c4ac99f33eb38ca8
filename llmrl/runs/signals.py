"""Ctrl-C and SIGTERM stop a run at a moment when its weights belong to a finished step."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


class Interrupts:
    """A signal ends a rollout at once but waits for an update or a save. A second Ctrl-C waits for nothing.

    Ranks have to stop together, so with several a signal is only noted, for the loop to `deliver`.
    """

    def __init__(self, noted_only: bool) -> None:
        self.pending: int | None = None
        self._noted_only = noted_only
        self._held = False

    def _receive(self, number: int, frame: Any) -> None:
        insistent = number == self.pending == signal.SIGINT
        self.pending = number
        if insistent or not (self._held or self._noted_only):
            self.deliver(number)

    @staticmethod
    def deliver(number: int) -> None:
        raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)

    @contextmanager
    def caught(self) -> Iterator[None]:
        numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
        previous = {number: signal.signal(number, self._receive) for number in numbers}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)

    @contextmanager
    def held(self) -> Iterator[None]:
        self._held = True
        try:
            yield
        finally:
            self._held = False
