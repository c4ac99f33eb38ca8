"""Runs one Python program under bubblewrap."""

import os
import shutil
import signal
import stat
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import BinaryIO

from llmrl.errors import RunError, UsageError

MAX_PROCESSES = 16  # Threads count too.
MAX_OUTPUT = 16 * 2**20  # for what is printed, and for each file
SCRATCH_SIZE = 64 * 2**20

_NOBODY = 65534
_PROGRAM = "/program.py"
_PROBE_SECONDS = 30.0
_LIBRARIES = ("/usr/lib", "/usr/lib64", "/lib", "/lib64", "/etc/ld.so.cache", "/usr/share/zoneinfo")
_ENVIRONMENT = {
    "HOME": "/tmp",
    "PYTHONHASHSEED": "0",  # A reply that prints a set gets the same score every time.
    "PYTHONUTF8": "1",
    "MALLOC_ARENA_MAX": "1",  # Each thread's own arena would take 64 MB of the limit.
    "OMP_NUM_THREADS": "1",
}
_OTHERWISE = "Or give code_reward a runner, such as a remote sandbox."


def _tool(name: str, package: str) -> str:
    if sys.platform != "linux":
        raise UsageError(f"code_reward runs code only in a sandbox, and its own needs Linux. {_OTHERWISE}")
    if (path := shutil.which(name)) is None:
        raise UsageError(
            f"code_reward runs code only in a sandbox, and {name} was not found. Install it with "
            f"`sudo apt-get install {package}` (or dnf, or from conda-forge). {_OTHERWISE}"
        )
    return path


def _is_real_root() -> bool:
    """A rootless container's root is an ordinary user to the kernel."""
    return os.getuid() == 0 and Path("/proc/self/uid_map").read_text().split()[:2] == ["0", "0"]


def _binds(paths: list[Path]) -> list[str]:
    parents = sorted({parent for path in paths for parent in path.parents[:-1]})
    # bubblewrap would make the parents private to whoever runs it.
    folders = [word for parent in parents for word in ("--dir", str(parent))]
    return [*folders, *(word for path in paths for word in ("--ro-bind", str(path), str(path)))]


def _as_nobody(bwrap: str, shown: list[Path]) -> list[str]:
    """The kernel does not hold root to a limit on processes, so root hands over to another user."""
    setpriv = _tool("setpriv", "util-linux")
    switch = [setpriv, f"--reuid={_NOBODY}", f"--regid={_NOBODY}", "--clear-groups"]
    needed = [*shown, Path(bwrap), Path(setpriv)]
    if all(parent.stat().st_mode & stat.S_IXOTH for path in needed for parent in path.parents):
        return switch
    # That user cannot reach a Python under /root, except in a view that root has prepared.
    view = ["--unshare-pid", "--die-with-parent", "--proc", "/proc", "--dev", "/dev", "--dir", "/tmp", *_binds(needed)]
    return [bwrap, *view, "--cap-add", "CAP_SETUID", "--cap-add", "CAP_SETGID", *switch]


@contextmanager
def _unnamed_file(text: str = "") -> Iterator[BinaryIO]:
    with tempfile.TemporaryFile() as file:
        file.write(text.encode(errors="replace"))
        file.seek(0)
        yield file


def _read(file: BinaryIO) -> str:
    file.seek(0)
    return file.read(MAX_OUTPUT).decode(errors="replace")


@dataclass(frozen=True)
class Sandbox:
    """A runner with no network, and no files but Python's, the system's libraries, `packages` and an empty /tmp."""

    memory_mb: int = 1024
    packages: tuple[Path, ...] = ()

    def __call__(self, program: str, stdin: str, timeout: float) -> str | None:
        """What the program printed, or None if it failed. Raises TimeoutError after `timeout` seconds."""
        before, after = _command(self)
        with (
            _unnamed_file(program) as source,
            _unnamed_file(stdin) as given,
            _unnamed_file() as output,
            _unnamed_file() as errors,
        ):
            process = subprocess.Popen(
                [*before, "--file", str(source.fileno()), _PROGRAM, *after],
                stdin=given,
                stdout=output,
                stderr=errors,
                env=_ENVIRONMENT,
                pass_fds=[source.fileno()],
                start_new_session=True,  # Ctrl-C is for the trainer, which may still finish its step.
            )
            try:
                process.wait(timeout)
            except subprocess.TimeoutExpired:
                raise TimeoutError(f"The program did not end within {timeout:g} s.") from None
            finally:
                if process.returncode is None:
                    os.killpg(process.pid, signal.SIGKILL)
                    process.wait()
            if not (complaint := _read(errors)).endswith("started"):
                raise RunError(f"The sandbox did not start: {complaint.strip()[-400:]}")
            is_whole = os.fstat(output.fileno()).st_size < MAX_OUTPUT
            return _read(output) if process.returncode == 0 and is_whole else None


@cache
def _command(sandbox: Sandbox) -> tuple[list[str], list[str]]:
    """What comes before and after the program's file."""
    bwrap = _tool("bwrap", "bubblewrap")
    python = Path(getattr(sys, "_base_executable", sys.executable)).resolve()  # not the virtual environment's link
    stdlib = Path(sysconfig.get_path("stdlib")).resolve()
    libraries = [path for path in map(Path, _LIBRARIES) if path.exists()]
    shown = list(dict.fromkeys([*libraries, stdlib.parent, python, *sandbox.packages]))
    # When memory runs out, the kernel then picks the program and not the trainer.
    before = [_tool("choom", "util-linux"), "-n", "1000", "--", *(_as_nobody(bwrap, shown) if _is_real_root() else [])]
    before += [bwrap, "--unshare-all", "--unshare-user", "--disable-userns", "--hostname", "sandbox"]
    before += ["--die-with-parent", "--new-session", "--as-pid-1", "--dev", "/dev"]
    for scratch in ("/tmp", "/dev/shm"):
        before += ["--size", str(SCRATCH_SIZE), "--tmpfs", scratch]
    before += _binds(shown)
    if (installed := stdlib / "site-packages").is_dir() and installed not in sandbox.packages:
        before += ["--tmpfs", str(installed), "--remount-ro", str(installed)]
    launcher = Path(__file__).with_name("launcher.py").read_text()
    limits = (sandbox.memory_mb * 2**20, MAX_PROCESSES, MAX_OUTPUT)
    after = ["--remount-ro", "/dev", "--remount-ro", "/", "--chdir", "/tmp"]
    # Without /proc, the loader cannot find libraries by their place beside the executable.
    after += ["--setenv", "LD_LIBRARY_PATH", str(stdlib.parent), str(python), "-SPB", "-c", launcher]
    return before, [*after, _PROGRAM, *map(str, (*limits, *sandbox.packages))]


@cache
def working_sandbox(memory_mb: int, packages: tuple[Path, ...]) -> Sandbox:
    """One that has been seen to run a program."""
    sandbox = Sandbox(memory_mb, packages)
    try:
        printed = sandbox("import json; print(input())", "ready", _PROBE_SECONDS)
    except RunError as error:
        raise UsageError(
            f"code_reward runs code only in a sandbox. {error}. It needs bubblewrap 0.8 or later and user namespaces, "
            f"which Docker's defaults and Ubuntu's AppArmor rules may forbid. {_OTHERWISE}"
        ) from None
    if printed != "ready\n":
        raise UsageError(f"code_reward: Python does not run in the sandbox with memory_mb={memory_mb}.")
    return sandbox
