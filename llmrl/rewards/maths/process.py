"""Keeps one `worker` running for this process, and replaces it when it is lost."""

import atexit
import json
import os
import subprocess
import sys
import threading
from pathlib import Path

from llmrl.errors import RunError


class _Worker:
    def __init__(self) -> None:
        watched, self._lifeline = os.pipe()
        self._process = subprocess.Popen(
            [sys.executable, "-P", str(Path(__file__).with_name("worker.py")), str(watched)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
            pass_fds=[watched],
            start_new_session=True,  # Ctrl-C is for the trainer, which may still finish its step.
        )
        os.close(watched)
        self._ready = False

    def is_alive(self) -> bool:
        return self._process.poll() is None

    def ask(self, request: list[str | float]) -> bytes:
        """The reply line, which is empty if the worker died on this request."""
        assert self._process.stdin and self._process.stdout
        while not self._ready:
            line = self._process.stdout.readline()
            if not line:
                raise RunError("math_reward could not start its math-verify process. Its error is printed above.")
            self._ready = line.strip() == b'"ready"'
        self._process.stdin.write(json.dumps(request).encode() + b"\n")
        return self._process.stdout.readline()

    def stop(self) -> None:
        with self._process:
            self._process.kill()
        os.close(self._lifeline)


class LatexComparer:
    """Safe to share between threads, and uses no signals in the calling process. The worker starts on first use."""

    _worker: _Worker | None

    def __init__(self) -> None:
        self._reset()
        os.register_at_fork(after_in_child=self._reset)  # A forked child must not talk to its parent's worker.
        atexit.register(self._stop)

    def equal(self, gold: str, answer: str, seconds: float) -> bool | None:
        """None if the answer cannot be read. Raises TimeoutError after `seconds` of processor time."""
        with self._lock:
            if self._worker is None or not self._worker.is_alive():
                self._stop()
                self._worker = _Worker()
            try:
                reply = self._worker.ask([gold, answer, seconds])
                if not reply:
                    raise TimeoutError
            except BaseException:  # After an interrupt, the late reply would be taken for the next row's.
                self._stop()
                raise
        return json.loads(reply)

    def _reset(self) -> None:
        self._lock = threading.Lock()
        self._worker = None

    def _stop(self) -> None:
        worker, self._worker = self._worker, None
        if worker is not None:
            worker.stop()
