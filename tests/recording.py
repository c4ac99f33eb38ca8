"""A CPU's stand-in for a CUDA graph, with the same limits."""

import os
from functools import partial
from importlib.util import find_spec
from unittest.mock import patch

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only
lazy from triton.runtime.interpreter import InterpretedFunction

interpreted = pytest.mark.skipif(
    not (os.environ.get("TRITON_INTERPRET") and find_spec("triton")), reason="needs Triton's interpreter"
)

_READS_DATA = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_ALWAYS_READS_DATA = {"item", "is_nonzero"}


class Tape(TorchDispatchMode):
    """Replays the recorded operators and Triton kernels on the recorded tensors. No Python of the step runs again."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        reads_data = _READS_DATA & set(operator.tags) or operator._opname in _ALWAYS_READS_DATA
        if operator._opname in ("index", "index_put_"):
            reads_data = any(index is not None and index.dtype == torch.bool for index in args[1])
        if reads_data:
            raise RuntimeError(f"{operator} would wait for the device")
        if operator._opname == "lift_fresh":
            raise RuntimeError("a tensor would be copied from the host")
        result = operator(*args, **(kwargs or {}))
        self.calls.append((operator, (args, kwargs or {}), result))
        return result

    def launch(self, run, kernel, *args, **kwargs):
        with _disable_current_modes():
            run(kernel, *args, **kwargs)
        self.calls.append((partial(run, kernel), (args, kwargs), ()))

    def replay(self):
        fresh = {}
        for operator, arguments, recorded in self.calls:
            args, kwargs = tree_map_only(torch.Tensor, lambda tensor: fresh.get(id(tensor), tensor), arguments)
            fresh.update(zip(map(id, tree_leaves(recorded)), tree_leaves(operator(*args, **kwargs))))


class TapeRecorder:
    def __init__(self):
        self.recordings = self.replays = 0

    def __call__(self, step):
        if not self.recordings:
            step()
        run, tape = InterpretedFunction.run, Tape()
        with patch.object(InterpretedFunction, "run", lambda *args, **kwargs: tape.launch(run, *args, **kwargs)), tape:
            step()
        self.recordings += 1

        def replay():
            self.replays += 1
            tape.replay()

        return replay
