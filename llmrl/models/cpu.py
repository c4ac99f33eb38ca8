"""Process-wide settings for a run on a CPU."""

import ctypes
import os
import platform
import re
from contextlib import suppress

import psutil
import torch

from llmrl.models.hardware import ranks_on_host

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


def tune_cpu(device: torch.device) -> None:
    if device.type != "cpu":
        return
    _reuse_freed_memory()
    if _launcher_chose_one_thread():
        cores = min(filter(None, (psutil.cpu_count(logical=False), os.process_cpu_count())), default=1)
        torch.set_num_threads(max(cores // ranks_on_host(), 1))


def _launcher_chose_one_thread() -> bool:
    """Unless told otherwise, `accelerate launch` gives each process one thread. That suits only a GPU's host."""
    with suppress(psutil.Error):
        if os.environ.get("OMP_NUM_THREADS") == "1" and (parent := psutil.Process().parent()):
            command = " ".join(parent.cmdline()).replace("-", "_")
            was_told = "num_cpu_threads" in command or "OMP_NUM_THREADS" in parent.environ()
            return not was_told and bool(re.search(r"accelerate( |_|\.commands\.)launch", command))
    return False


def _reuse_freed_memory() -> None:
    """Keeps a run's memory flat and its pages mapped."""
    # oneDNN keeps a kernel of about a megabyte for each of 1,024 shapes, and most of ours never recur.
    for cache in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(cache, "160")
    # glibc would hand each large tensor back to the kernel, only to fault its pages in again.
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)


def return_freed_memory() -> None:
    """For large tensors that are made one after another, each of which may land in another hole of the heap."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
