"""The least time that a step's matrix products could take on this machine."""

import time

import torch
from torch.utils._python_dispatch import TorchDispatchMode

# Which argument of each product is its left factor.
_LEFT_FACTOR = {"mm": 0, "bmm": 0, "matmul": 0, "linear": 0, "_linear_pointwise": 0, "addmm": 1, "addmm_": 1}


class ProductCounter(TorchDispatchMode):
    """Counts the arithmetic of the matrix products in its block. It misses torch's fused attention."""

    flops = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        if (left := _LEFT_FACTOR.get(operator._opname)) is not None:
            self.flops += 2 * args[left].shape[-1] * result.numel()
        elif "embedding_bag" in operator._opname:  # how decoding multiplies by the cache
            self.flops += 2 * args[1].numel() * args[0].shape[-1]
        return result


def peak_flops(dtype):
    """The best of many large products of random numbers, with the weights already in the kernel's order."""
    inputs = torch.randn(2048, 1536, dtype=dtype)
    weight = torch.ops.mkldnn._reorder_linear_weight(torch.randn(1536, 1536, dtype=dtype), len(inputs))

    def seconds():
        started = time.perf_counter()
        torch.ops.mkldnn._linear_pointwise(inputs, weight, None, "none", [], "")
        return time.perf_counter() - started

    return 2 * inputs.numel() * 1536 / min(seconds() for _ in range(30))
