"""Runs a test program against a reply's code, which gets a process of its own. It runs in the sandbox, without llmrl.

It reads a job from stdin, and prints the job's token with the verdict. The reply's process is forked before the job is
read, so it never holds the tests or the token.
"""

import builtins
import ctypes
import json
import os
import signal
import sys
from contextlib import suppress

from llmrl.rewards.coding.bridge import Bridge, Broken

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, NoReturn

_PR_SET_DUMPABLE = 4


def _new_module(name: str) -> Any:
    module = sys.modules[name] = type(sys)(name)
    return module


def _silence(*descriptors: int) -> None:
    for descriptor in descriptors:
        os.dup2(os.open(os.devnull, os.O_RDWR), descriptor)


def _load(code: str) -> Any:
    """Not as __main__, so that an example under a main guard does not run."""
    module = _new_module("solution")
    exec(compile(code, "solution.py", "exec"), vars(module))
    return module


def _start_reply_process() -> tuple[int, Bridge]:
    (requests, to_reply), (answers, to_tests) = os.pipe(), os.pipe()
    is_tests = bool(child := os.fork())
    for unused in (requests, to_tests) if is_tests else (answers, to_reply):
        os.close(unused)
    if is_tests:
        return child, Bridge(os.fdopen(answers), os.fdopen(to_reply, "w"), trusts_other_side=False)
    try:
        _silence(0, 1, 2)
        bridge = Bridge(os.fdopen(requests), os.fdopen(to_tests, "w"), trusts_other_side=True)
        bridge.send(["return", bridge.encode(_load), [], ""])
        bridge.receive()
    finally:
        os._exit(0)


def _tests_namespace(job: dict[str, Any], bridge: Bridge) -> dict[str, Any]:
    """With those of the reply's names that the tests use and do not define."""
    loaded = bridge.receive()[1](job["code"])
    namespace = vars(_new_module("__main__"))
    for name in job["names"]:
        try:
            namespace[name] = getattr(loaded, name)
        except AttributeError:
            if hasattr(builtins, name):  # Python's own `sum` must not pass the tests for the reply.
                namespace[name] = None
    # A star import must not bring the reply's own `abs` or `sorted`.
    vars(_new_module("solution")).update(__all__=[], __getattr__=lambda name: getattr(loaded, name))
    return namespace


def _can_import(name: str) -> bool:
    try:
        __import__(name)
    except ImportError:
        return False
    return True


def _passes(source: str, namespace: dict[str, Any]) -> bool:
    try:
        exec(compile(source, "tests.py", "exec"), namespace)
    except SystemExit as request:
        return not request.code
    except Exception:
        return False
    return True


def _check() -> NoReturn:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_DUMPABLE, 0, 0, 0, 0)  # The reply's process may not trace this one.
    # Another runner may have put a folder first that the reply can write to.
    sys.path[:] = [path for path in sys.path if path not in ("", os.getcwd(), os.path.dirname(sys.argv[0]))]
    child, bridge = _start_reply_process()
    job, report = json.load(sys.stdin), os.dup(1)
    _silence(0, 1)
    missing = [name for name in job["imports"] if not _can_import(name)]
    passed = 0

    def finish(alarm: int = 0, frame: Any = None) -> NoReturn:
        os.kill(child, signal.SIGKILL)
        verdict = {"passed": passed, "timed_out": bool(alarm), "missing": missing}
        os.write(report, f"\n{job['token']}{json.dumps(verdict)}\n".encode())
        os._exit(0)

    if missing:
        finish()
    signal.signal(signal.SIGALRM, finish)
    signal.setitimer(signal.ITIMER_REAL, job["timeout"])
    with suppress(Exception, Broken):
        namespace = _tests_namespace(job, bridge)
        for source, is_test in job["steps"]:
            # A test's bare `except` may have hidden the end of the reply's process.
            is_fine = _passes(source, namespace) and not bridge.is_broken
            passed += is_fine and is_test
            if not is_fine and not (is_test and job["goes_on"]):
                break
    finish()


if __name__ == "__main__":
    _check()
