"""Records a decode step once and replays it, since a GPU runs a step's small kernels faster than Python starts them."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from llmrl.engines.builtin.cache import Cache
from llmrl.engines.builtin.decoding import DecodeLayout
from llmrl.engines.builtin.grids import Grid, assign_cells
from llmrl.engines.builtin.scheduler import Seat
from llmrl.models.network import Network
from llmrl.models.trunk import hidden_states

Step = Callable[[], Tensor]
# Gives a function that repeats a step's operations on the same tensors, and none of its Python.
Recorder = Callable[[Step], Step]


def recorder_for(device: torch.device) -> Recorder | None:
    return _CudaRecorder(device) if device.type == "cuda" else None


class _CudaRecorder:
    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device)
        self._has_recorded = False

    def __call__(self, step: Step) -> Step:
        main = torch.cuda.current_stream(self._stream.device)
        self._stream.wait_stream(main)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.stream(self._stream):
            # Libraries set themselves up on first use, which cannot be recorded. A step may run twice without harm.
            step()
            if not self._has_recorded:
                _refuse_host_syncs(step)
            # NCCL's watchdog and the user's tools may call CUDA from other threads meanwhile.
            with torch.cuda.graph(graph, stream=self._stream, capture_error_mode="thread_local"):
                output = step()
        main.wait_stream(self._stream)
        self._has_recorded = True

        def replay() -> Tensor:
            graph.replay()
            return output

        return replay


def _refuse_host_syncs(step: Step) -> None:
    """Raises if `step` waits for the GPU. Finding that out while recording could leave CUDA unusable."""
    before = torch.cuda.get_sync_debug_mode()
    torch.cuda.set_sync_debug_mode("error")
    try:
        step()
    finally:
        torch.cuda.set_sync_debug_mode(before)


class ReplayedDecoder:
    """Decodes a row for every entry of the bank of own tokens, so that shapes stay as rows leave and join.

    A row with nothing to decode, because it has finished or waits for a tool, writes to its entry's last slot,
    which the caller keeps spare. Its result is dropped.
    """

    def __init__(self, network: Network, cache: Cache, record: Recorder) -> None:
        self._network, self._cache, self._record = network, cache, record
        self._resizes = self._width = 0  # as they were when the step was recorded
        self._inputs = torch.empty(0)
        self._replay: Step | None = None

    def decode(self, tokens: Sequence[tuple[Seat, int]]) -> Tensor:
        """Hidden states for one new token of each seat, which is then cached."""
        _, prefixes, own = self._cache
        entries = [prefixes.entries[seat.prefix] for seat, _ in tokens]
        width, resizes = int(np.bincount(entries).max()), sum(bank.resizes for bank in self._cache)
        if resizes != self._resizes or width > self._width:
            self._replay, self._resizes, self._width = None, resizes, width
        rows = np.array([own.entries[seat.key] for seat, _ in tokens])

        table = np.zeros((6, own.size), dtype=np.int64)
        (ids, slots, cells), bounds = table[:3], table[3:]
        slots[:] = own.capacity - 1
        claimed = [seat.claim_slot() for seat, _ in tokens]
        ids[rows], slots[rows] = [token for _, token in tokens], claimed
        bounds.T[rows] = [seat.bounds(slot) for (seat, _), slot in zip(tokens, claimed)]
        cells[rows] = assign_cells(entries, self._width)
        rows_by_cell = np.zeros(prefixes.size * self._width, dtype=np.int64)
        rows_by_cell[cells[rows]] = rows

        inputs = torch.from_numpy(np.concatenate([table.ravel(), rows_by_cell]))
        device = self._network.device
        # A copy to the device waits for the work ahead of it, so all come before the replay.
        wanted = torch.from_numpy(rows).to(device)
        if self._replay is None:
            self._inputs = inputs.to(device)
            self._replay = self._record(partial(_step, self._network, self._cache, self._inputs))
        else:
            self._inputs.copy_(inputs)
        return self._replay().index_select(0, wanted)


def _step(network: Network, cache: Cache, inputs: Tensor) -> Tensor:
    root, prefixes, own = cache
    table, rows_by_cell = inputs.tensor_split([6 * own.size])
    (ids, slots, cells), bounds = table.view(2, 3, -1)
    rows = Grid.in_order(own, own.size)
    grids = [rows, Grid(prefixes, cells, rows_by_cell), *([Grid.in_order(root, own.size)] if root.size else [])]
    layout = DecodeLayout(grids, bounds, (rows.cells, slots))
    return hidden_states(network.model, ids[None], layout)
