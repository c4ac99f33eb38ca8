"""A script that compares LaTeX answers with math-verify, in a process that can be lost.

No signal handler can interrupt one huge power inside a C call, but the kernel can end the process.
It reads `[gold, answer, seconds]` lines and writes true, false, or null where the answer cannot be read.
"""

import contextlib
import fcntl
import json
import logging
import os
import re
import resource
import signal
import sys
from pathlib import Path
from typing import Any

_MEMORY_LIMIT = 2 << 30


def _confine(lifeline: int) -> None:
    fatal = {signal.SIGPROF, signal.SIGIO}
    for number in fatal:
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, fatal)
    # Nothing is written to this pipe, so its only SIGIO comes when the parent dies, whatever killed it.
    fcntl.fcntl(lifeline, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
    with contextlib.suppress(ValueError, OSError):  # The limit is already lower, or the system has none.
        resource.setrlimit(resource.RLIMIT_AS, (_MEMORY_LIMIT, _MEMORY_LIMIT))


def forbid_eval() -> None:
    """sympy passes any string that it is given to `eval`. It needs that only for a lone numeral or name."""
    from sympy.parsing import sympy_parser

    to_code = sympy_parser.stringify_expr

    def token_to_code(text: str, *args: Any) -> str:
        if not re.fullmatch(r"[-+]?[\d.]+(?:[eE][-+]?\d+)?|\w+", text):
            raise ValueError("only numerals and names may be evaluated")
        return to_code(text, *args)

    sympy_parser.stringify_expr = token_to_code


def main() -> None:
    _confine(int(sys.argv[1]))
    replies, sys.stdout = sys.stdout, sys.stderr
    logging.disable()
    sys.path.insert(0, str(Path(__file__).parents[3]))  # The copy of llmrl that started this script.
    from llmrl.rewards.maths.equality import equal, tighten_math_verify

    forbid_eval()
    tighten_math_verify()
    equal(r"\frac{x}{2} + 1", r"\sqrt{2} x")  # Lazy imports should not count against the first row's time.
    print(json.dumps("ready"), file=replies, flush=True)
    for request in sys.stdin:
        gold, answer, seconds = json.loads(request)
        signal.setitimer(signal.ITIMER_PROF, seconds)  # Processor time, so that a busy machine changes no score.
        verdict = equal(gold, answer)
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(json.dumps(verdict), file=replies, flush=True)


if __name__ == "__main__":
    main()
