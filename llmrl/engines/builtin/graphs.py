"""Records decode steps once and replays them, since a GPU runs their small kernels faster than Python starts them."""

import gc
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import numpy as np
import torch
from torch import Tensor

from llmrl.engines.builtin.fused import Columns, FusedLayout, columns_of
from llmrl.engines.builtin.pages import Plan
from llmrl.engines.builtin.pictures import position_shifts
from llmrl.engines.builtin.pool import Pool
from llmrl.engines.drawing import Drawn, draw
from llmrl.engines.protocol import Sampling
from llmrl.models.fast.fused_trunk import Trunk
from llmrl.models.hardware import download, upload
from llmrl.models.network import Network

Step = Callable[[], None]
# Gives a function that repeats a step's operations on the same tensors, and none of its Python.
Recorder = Callable[[Step], Step]

_SIZES = (8, 16, 32, 64, 96, 128, 192, 256, 384, 512, 768, 1024)
PLAIN_SAMPLING = Sampling(1.0, 0, 1.0, frozenset(), (), str)


def recorder_for(device: torch.device) -> Recorder | None:
    return _CudaRecorder(device) if device.type == "cuda" else None


class _CudaRecorder:
    """Its graphs share their memory, since only one runs at a time."""

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device)
        self._latest: torch.cuda.CUDAGraph | None = None

    def __call__(self, step: Step) -> Step:
        main, graph = torch.cuda.current_stream(self._stream.device), torch.cuda.CUDAGraph()
        self._stream.wait_stream(main)
        try:
            with torch.cuda.stream(self._stream):
                # Libraries compile and set themselves up on first use, which cannot be recorded.
                step()
                _refuse_host_syncs(step)
                pool = self._latest.pool() if self._latest else None
                with _without_garbage_collection():
                    # NCCL's watchdog and the user's tools may call CUDA from other threads meanwhile.
                    graph.capture_begin(pool, capture_error_mode="thread_local")
                    try:
                        step()
                    finally:
                        graph.capture_end()
        finally:
            main.wait_stream(self._stream)
        self._latest = graph
        return graph.replay


@contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """It could destroy the graphs of an earlier engine, which CUDA does not allow while it records."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _refuse_host_syncs(step: Step) -> None:
    """Raises if `step` waits for the GPU. Finding that out while recording could leave CUDA unusable."""
    before = torch.cuda.get_sync_debug_mode()
    torch.cuda.set_sync_debug_mode("error")
    try:
        step()
    finally:
        torch.cuda.set_sync_debug_mode(before)


class Graphs:
    """A decode step, from token ids to drawn tokens, recorded for a few numbers of rows and padded to the next.

    A step can read its ids from the tokens that the last one drew, so the host launches it without waiting for them.
    """

    def __init__(self, network: Network, trunk: Trunk, pool: Pool, record: Recorder, max_rows: int) -> None:
        self._network, self._trunk, self._pool, self._record = network, trunk, pool, record
        self._sizes = _SIZES[: bisect_left(_SIZES, max_rows) + 1]
        most = self._sizes[-1]
        # A row for each of the kernels' columns; then ids; then the bits of uniform numbers and of temperatures.
        rows, zeros = np.arange(most), np.zeros(most, np.int64)
        idle = Columns(zeros, rows, zeros - 1, rows, zeros + 1, zeros, zeros)
        self._padding = np.stack([*idle, zeros, zeros, np.ones(most).view(np.int64)])
        self._inputs = torch.zeros(self._padding.size, dtype=torch.long, device=pool.device)
        self._drawn = torch.zeros(most, 2, dtype=torch.float64, device=pool.device)
        self._hidden: Tensor | None = None
        self._replays: dict[int, tuple[Step, Step]] = {}  # by size: the layers, and then the head and the draw
        self._weights: list[int] = []

    def prepare(self) -> None:
        """Records every size, unless that is done. A graph holds the weights' addresses, which sharding moves."""
        model = self._network.model
        if (weights := [tensor.data_ptr() for tensor in (*model.parameters(), *model.buffers())]) == self._weights:
            return
        self._replays, self._weights = {}, []
        # While it records, the allocator cannot give back what it has cached.
        torch.cuda.empty_cache()
        # The largest goes first, so that the others fit in its memory.
        for size in reversed(self._sizes):
            self._send(self._padding[:, :size].copy())
            layers = self._record(partial(self._layers, size))
            self._replays[size] = layers, self._record(partial(self._draw, size, PLAIN_SAMPLING))
        self._weights = weights

    def launch(self, plan: Plan, uniforms: Sequence[float], sampling: Sampling) -> Callable[[], Drawn]:
        """Returns a function that waits for the step's tokens."""
        count = len(plan.ids)
        size = self._sizes[bisect_left(self._sizes, count)]
        inputs = self._padding[:, :size].copy()
        columns, _pages = columns_of(self._pool, plan, 1)
        if plan.pictures:
            columns = columns._replace(positions=columns.positions + position_shifts(plan))
        inputs[:-2, :count] = *columns, np.fromiter(plan.ids, np.int64, count)
        numbers = inputs[-2:].view(np.float64)
        numbers[0, :count], numbers[1] = uniforms, sampling.temperature or 1.0
        self._send(inputs)
        layers, plain_draw = self._replays[size]
        layers()
        # Only evaluation draws in other ways, and a recorded sort would keep gigabytes for good.
        is_plain = sampling.temperature > 0 and not sampling.top_k and sampling.top_p == 1
        plain_draw() if is_plain else self._draw(size, sampling)
        drawn = download(self._drawn[:count])

        def result() -> Drawn:
            tokens, logprobs = drawn().numpy().T
            return tokens.astype(np.int64).tolist(), logprobs.tolist()

        return result

    def _send(self, inputs: np.ndarray) -> None:
        upload(torch.from_numpy(inputs.ravel()), self._pool.device, into=self._inputs[: inputs.size])

    def _received(self, size: int) -> Tensor:
        return self._inputs[: len(self._padding) * size].view(-1, size)

    def _layers(self, size: int) -> None:
        *columns, ids = self._received(size)[:-2]
        ids = ids.where(ids >= 0, self._drawn[:, 0].index_select(0, (~ids).clamp_(min=0)).long())
        hidden = self._trunk(ids[None], FusedLayout(self._pool, Columns(*columns), 1))
        if self._hidden is None:
            self._hidden = hidden.new_empty(self._sizes[-1], hidden.shape[1])
        self._hidden[:size] = hidden

    def _draw(self, size: int, sampling: Sampling) -> None:
        assert self._hidden is not None
        uniforms, temperatures = (bits.view(torch.float64).float() for bits in self._received(size)[-2:])
        logits = self._network.logits(self._hidden[:size])
        self._drawn[:size, 0], self._drawn[:size, 1] = draw(logits, uniforms, sampling, temperatures[:, None])
