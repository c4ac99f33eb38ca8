"""Compiles the Triton kernels for several GPUs, without needing one, and checks that each fits its shared memory."""

import argparse
import os
import sys
from itertools import product
from types import SimpleNamespace
from unittest.mock import patch

os.environ.pop("TRITON_INTERPRET", None)

import torch
import triton
from triton.backends.compiler import GPUTarget

from llmrl.engines.builtin.checks import attended
from llmrl.engines.builtin.fused import FusedLayout
from llmrl.engines.builtin.pool import Pool
from llmrl.models.attention.choice import outputs_and_gradients
from llmrl.models.attention.fused import FusedTreeLayout
from llmrl.models.attention.interface import Scoring
from llmrl.models.probe import AttentionKind, CacheShape

# The most KB that one program may use on an A100, an RTX 4090 and an H100.
SHARED_KB = {80: 163, 89: 99, 90: 227}
CPU = torch.device("cpu")


def shared_kb(architecture, head_size, dtype):
    """By kernel, the most that it needs in any of the launches of the start-up checks."""
    needs = {}

    def compile_only(kernel, grid):
        def launch(*args, **kwargs):
            needed = kernel.warmup(*args, grid=grid, **kwargs).metadata.shared / 1024
            needs[kernel.__name__] = max(needed, needs.get(kernel.__name__, 0))

        return launch

    driver = SimpleNamespace(
        get_current_device=lambda: architecture,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", architecture, 32),
    )
    triton.runtime.driver.set_active(driver)
    kind = AttentionKind(CacheShape(2, head_size, head_size), 8, Scoring(0.1, 4096, 50.0), has_sinks=True)
    with patch.object(triton.JITFunction, "__getitem__", compile_only):
        outputs_and_gradients(FusedTreeLayout, kind, dtype, CPU)
        attended(FusedLayout.of, Pool({0: kind}, FusedLayout.page_size, dtype, CPU))
    return needs


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--architectures", nargs="+", type=int, choices=SHARED_KB, default=list(SHARED_KB))
    parser.add_argument("--head-sizes", nargs="+", type=int, default=[64, 128, 256, 512])
    parser.add_argument("--dtype", choices=["bfloat16", "float32"], default="bfloat16")
    options, fits = parser.parse_args(), True
    for architecture, head_size in product(options.architectures, options.head_sizes):
        needs, limit = shared_kb(architecture, head_size, getattr(torch, options.dtype)), SHARED_KB[architecture]
        fits &= max(needs.values()) <= limit
        listed = ", ".join(f"{name} {needed:.0f}" for name, needed in needs.items())
        print(f"sm_{architecture}, heads of {head_size}: {listed}, of {limit} KB", flush=True)
    sys.exit(None if fits else "A kernel needs more shared memory than its card has.")


if __name__ == "__main__":
    main()
