"""A CPU's stand-in for a CUDA graph, with the same limits."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

_READS_DATA = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_ALWAYS_READS_DATA = {"item", "is_nonzero"}


class Tape(TorchDispatchMode):
    """Replays the recorded operators on the recorded tensors. No Python of the step runs again."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if _READS_DATA & set(operator.tags) or operator._opname in _ALWAYS_READS_DATA:
            raise RuntimeError(f"{operator} would wait for the device")
        if operator._opname == "lift_fresh":
            raise RuntimeError("a tensor would be copied from the host")
        result = operator(*args, **(kwargs or {}))
        self.calls.append((operator, (args, kwargs or {}), result))
        return result

    def replay(self, output):
        fresh = {}
        for operator, arguments, recorded in self.calls:
            args, kwargs = tree_map_only(torch.Tensor, lambda tensor: fresh.get(id(tensor), tensor), arguments)
            fresh.update(zip(map(id, tree_leaves(recorded)), tree_leaves(operator(*args, **kwargs))))
        return fresh[id(output)]


class TapeRecorder:
    def __init__(self):
        self.recordings = self.replays = 0

    def __call__(self, step):
        step()
        with Tape() as tape:
            output = step()
        self.recordings += 1

        def replay():
            self.replays += 1
            return tape.replay(output)

        return replay
