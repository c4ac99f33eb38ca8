import asyncio
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from llmrl.rewards import math_reward

# One multiplication of huge integers, which no Python signal handler can interrupt.
TOWER = r"\boxed{9^{9^{9^{9}}}}"
# Plain numbers are compared in this process, so only an answer like this one reaches the worker.
ROOT, GOLD = r"\boxed{\sqrt{8}}", r"2\sqrt{2}"


def wait_until(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_from_worker_threads_and_an_event_loop():
    def grade(n):
        return math_reward([r"\boxed{2}", rf"\boxed{{{n} + x}}", ROOT], ["2", f"x + {n}", n])

    async def in_a_loop():
        return [grade(1), await asyncio.to_thread(grade, 2)]

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(grade, range(20))) == [[1, 1, 0]] * 20
    assert asyncio.run(in_a_loop()) == [[1, 1, 0]] * 2


def test_a_tower_of_exponents_costs_only_its_own_row():
    logged = {}
    texts = [ROOT, TOWER, "sqrt(8)", "The answer is 9**9**9**9", TOWER]
    scores = math_reward(texts, [GOLD] * 5, log_metric=logged.__setitem__, timeout=0.5)
    assert scores == [1, 0, 1, 0, 0]
    assert logged["math_timeouts"] >= 2


def test_no_formula_is_worked_out_for_a_plain_number(monkeypatch):
    monkeypatch.setattr("llmrl.rewards.maths.grading._LATEX", None)
    assert math_reward([TOWER, r"\boxed{((((((((7))))))))}", "3 + 4", "y = 2^{99999!}"], [7] * 4) == [0] * 4


def test_the_callers_alarm_still_fires_and_leaves_no_stale_reply():
    class Interrupted(Exception):
        pass

    def interrupt(*_):
        raise Interrupted

    previous = signal.signal(signal.SIGALRM, interrupt)
    try:
        signal.setitimer(signal.ITIMER_REAL, 100)
        assert math_reward([ROOT], [GOLD]) == [1]
        assert signal.setitimer(signal.ITIMER_REAL, 0.2)[0] > 0
        with pytest.raises(Interrupted):
            math_reward([TOWER], [GOLD], timeout=30)
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)
    assert math_reward([ROOT], [GOLD]) == [1]


@pytest.mark.parametrize("ending", ["exit", "SIGKILL"])
def test_no_process_outlives_the_run(ending):
    code = f"""
from llmrl.rewards import math_reward
print(math_reward([{ROOT!r}], [{GOLD!r}]), flush=True)
if input() == "SIGKILL":
    math_reward([{TOWER!r}], [{GOLD!r}], timeout=60)
"""
    with subprocess.Popen([sys.executable, "-c", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as run:
        assert run.stdout.readline() == b"[1.0]\n"
        [worker] = psutil.Process(run.pid).children()
        idle = worker.cpu_times().user
        run.stdin.write(ending.encode())
        run.stdin.close()
        if ending == "SIGKILL":
            wait_until(lambda: worker.cpu_times().user > idle + 0.3)
            run.kill()
    wait_until(lambda: has_ended(worker))


def test_a_reply_is_never_run(tmp_path):
    code = f"open({str(tmp_path / 'ran')!r}, 'w')"
    forms = ["CODE", "$CODE$", r"\boxed{CODE}", r"\boxed{\text{CODE}}", r"\boxed{\{1, \text{CODE}\}}", "1+CODE"]
    texts = [form.replace("CODE", code) for form in forms]
    assert math_reward(texts, ["x + 2"] * len(texts)) == [0] * len(texts)
    assert not (tmp_path / "ran").exists()


def test_the_worker_stops_sympy_from_evaluating_text(tmp_path):
    code = f"""
import sympy
from llmrl.rewards.maths.worker import forbid_eval
forbid_eval()
print(sympy.sympify("12"))
sympy.sympify("open({str(tmp_path / "ran")!r}, 'w')")
"""
    run = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert run.stdout == "12\n"
    assert "only numerals" in run.stderr
    assert not (tmp_path / "ran").exists()
