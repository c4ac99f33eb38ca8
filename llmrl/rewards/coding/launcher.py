"""The sandbox's first process: sets the limits, and runs the program as its child. It runs without llmrl.

The sandbox ends when this process does, and it ends when the trainer does. The program cannot undo either.
"""

import builtins
import ctypes
import os
import resource
import sys

_PR_SET_DUMPABLE = 4
_MAX_OPEN_FILES = 64


def _launch() -> None:
    path, memory, processes, file_size, *packages = sys.argv[1:]
    if ctypes.CDLL(None).prctl(_PR_SET_DUMPABLE, 0, 0, 0, 0):  # Nothing may trace it, or take its open files.
        sys.exit("prctl failed")
    if child := os.fork():
        while (ended := os.wait())[0] != child:
            pass
        os._exit(ended[1] != 0)
    for kind, limit in [
        (resource.RLIMIT_AS, int(memory)),
        (resource.RLIMIT_NPROC, int(processes)),
        (resource.RLIMIT_FSIZE, int(file_size)),
        (resource.RLIMIT_NOFILE, _MAX_OPEN_FILES),
        (resource.RLIMIT_CORE, 0),
    ]:
        resource.setrlimit(kind, (limit, limit))
    vars(builtins).update(exit=sys.exit, quit=sys.exit)  # Programs expect these of `site`, which is slow to import.
    sys.argv[:] = [path]
    sys.path += packages
    main = sys.modules["__main__"] = type(sys)("__main__")
    main.__file__ = path
    # This tells a sandbox that could not start from a program that failed. What follows on stderr is not kept.
    os.write(2, b"started")
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    with open(path, "rb") as file:
        code = compile(file.read(), path, "exec")
    exec(code, vars(main))


if __name__ == "__main__":
    _launch()
