"""What a program in the sandbox cannot do. The files and the listener are the tests' own."""

import os
import socket
import subprocess
import sys
import time
import uuid

import psutil
import pytest

from llmrl.errors import RunError, UsageError
from llmrl.rewards import code_reward
from llmrl.rewards.coding import sandbox
from llmrl.rewards.coding.sandbox import MAX_OUTPUT, MAX_PROCESSES, SCRATCH_SIZE, Sandbox
from llmrl.rewards.loading import load_rewards

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="bubblewrap needs Linux")
run = Sandbox()


def outcome(statement, runner=run):
    """The name of the error that it raises."""
    return runner(
        f"try:\n  {statement}\n  print('done')\nexcept Exception as e: print(type(e).__name__)", "", 30
    ).strip()


def test_a_program_reads_prints_and_has_a_scratch_folder_of_its_own():
    program = "import os; print(os.listdir(), input()); open('left', 'w').write('over'); exit()"
    assert [run(program, "é", 30), run(program, "b", 30)] == ["[] é\n", "[] b\n"]
    assert run("print(1); raise SystemExit(3)", "", 30) is None


def test_it_has_none_of_the_users_files_or_environment(tmp_path, monkeypatch):
    (secret := tmp_path / "secret.txt").write_text("hidden")
    monkeypatch.setenv("OWN_SECRET", "hidden")
    assert outcome(f"open({str(secret)!r}).read()") == "FileNotFoundError"
    assert outcome("import os; os.environ['OWN_SECRET']") == "KeyError"
    assert outcome("import pytest") == "ModuleNotFoundError"


def test_packages_can_be_imported_and_not_changed(tmp_path):
    (folder := tmp_path / "packages").mkdir()
    folder.chmod(0o777)
    (folder / "extra.py").write_text("value = 7")
    (tmp_path / "beside.txt").touch()
    with_packages = Sandbox(packages=(folder,))
    assert with_packages("import extra; print(extra.value)", "", 30) == "7\n"
    assert outcome(f"open({str(folder / 'new.py')!r}, 'w')", with_packages) == "OSError"
    assert outcome(f"open({str(tmp_path / 'beside.txt')!r})", with_packages) == "FileNotFoundError"


def test_it_cannot_reach_a_listener_on_loopback():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        socket.create_connection(address := listener.getsockname()).close()
        assert outcome(f"import socket; socket.create_connection({address}, 5)") == "ConnectionRefusedError"


def test_memory_output_and_scratch_space_are_limited():
    assert [outcome("bytes(200 * 2**20)", Sandbox(limit)) for limit in (128, 512)] == ["MemoryError", "done"]
    assert run(f"print('x' * {MAX_OUTPUT + 1})", "", 30) is None
    assert outcome(f"open('big', 'wb').write(bytes({2 * MAX_OUTPUT}))") == "OSError"
    assert outcome(f"for n in range({SCRATCH_SIZE // 2**20 + 1}): open(str(n), 'wb').write(bytes(2**20))") == "OSError"


def test_processes_are_limited_for_root_too():
    forks = "import os, signal; [os.fork() or signal.pause() for _ in range({})]"
    assert [outcome(forks.format(count)) for count in (4, MAX_PROCESSES)] == ["done", "BlockingIOError"]


def marked_processes(mark):
    return [
        each for each in psutil.process_iter(["name", "status"]) if [*each.info.values()].count(mark) and is_live(each)
    ]


def is_live(process):
    return process.info["status"] != psutil.STATUS_ZOMBIE


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def lingering(mark):
    """It names itself, asks not to die with its parent, and leaves its process group."""
    return (
        f"import ctypes, os, time; c = ctypes.CDLL(None); c.prctl(15, b'{mark}', 0, 0, 0); c.prctl(1, 0, 0, 0, 0)\n"
        "os.fork() or os.setsid(); time.sleep(40)"
    )


def test_nothing_outlives_a_timeout():
    with pytest.raises(TimeoutError):
        run(lingering(mark := uuid.uuid4().hex[:12]), "", 0.5)
    wait_until(lambda: not marked_processes(mark))


def test_nothing_outlives_a_trainer_that_is_killed():
    program = lingering(mark := uuid.uuid4().hex[:12])
    script = f"from llmrl.rewards.coding.sandbox import Sandbox; Sandbox()({program!r}, '', 40)"
    with subprocess.Popen([sys.executable, "-c", script]) as trainer:
        try:
            wait_until(lambda: len(marked_processes(mark)) == 2)
        finally:
            trainer.kill()
    wait_until(lambda: not marked_processes(mark))


@pytest.fixture
def tools(tmp_path, monkeypatch):
    """A folder that comes first on PATH."""
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    caches = (sandbox._command, sandbox.working_sandbox)
    for cache in caches:
        cache.cache_clear()
    yield tmp_path
    for cache in caches:
        cache.cache_clear()


def test_without_bubblewrap_nothing_runs_and_a_run_is_refused_at_its_start(tools, monkeypatch):
    monkeypatch.setenv("PATH", str(tools))
    with pytest.raises(UsageError, match="apt-get install bubblewrap"):
        code_reward([f"open({str(tools / 'ran')!r}, 'w')"], [[["", ""]]])
    with pytest.raises(UsageError, match="apt-get install bubblewrap"):
        load_rewards("code_reward", None)
    assert not (tools / "ran").exists()


def test_a_sandbox_that_cannot_start_is_an_error_and_no_wrong_answer(tools):
    (tools / "bwrap").write_text("#!/bin/sh\necho 'bwrap: No permissions to create new namespace' >&2; exit 1")
    (tools / "bwrap").chmod(0o755)
    with pytest.raises(RunError, match="No permissions"):
        run("print(1)", "", 30)
    with pytest.raises(UsageError, match=r"No permissions.*user namespaces"):
        code_reward(["x = 1"], ["assert x"])
