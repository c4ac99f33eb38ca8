"""The most memory that a piece of work adds to what was held before it."""

import gc
import weakref
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from llmrl.models.hardware import reset_cuda_peak
from llmrl.models.internals import AfterEachOperator


def peak_bytes(work: Callable[[], object], device: torch.device) -> int:
    """On CUDA this reads the allocator, which also sees inside compiled kernels."""
    if device.type == "cuda":
        # Garbage that was freed meanwhile would hide as much of the work.
        gc.collect()
        reset_cuda_peak(device)
        before = torch.cuda.memory_allocated(device)
        work()
        return torch.cuda.max_memory_allocated(device) - before
    # Other allocators keep no statistics, and the process's own size differs from run to run.
    ledger = _Ledger()
    with AfterEachOperator(ledger.record):
        work()
    return ledger.peak


def _storages(value: Any) -> Iterator[UntypedStorage]:
    if isinstance(value, list | tuple):
        for item in value:
            yield from _storages(item)
    elif isinstance(value, Tensor) and value.layout == torch.strided:
        yield value.untyped_storage()


class _Ledger:
    """Counts each storage from the operator that makes it until it is freed."""

    def __init__(self) -> None:
        self.peak = self._held = 0
        self._live: dict[int, weakref.ref[UntypedStorage]] = {}

    def record(self, arguments: list[Any], result: Any) -> None:
        for storage in _storages(result):
            key, size = id(storage), storage.nbytes()
            # A view of a weight is no new memory.
            if key not in self._live and all(storage is not given for given in _storages(arguments)):
                self._live[key] = weakref.ref(storage, partial(self._release, key, size))
                self._held += size
                self.peak = max(self.peak, self._held)

    def _release(self, key: int, size: int, _: object) -> None:
        del self._live[key]
        self._held -= size
