"""What the device can do, and how much of it to use."""

import os
import platform
import resource
from collections.abc import Callable

import psutil
import torch
from torch import Tensor

from llmrl.config.training import Precision
from llmrl.models.internals import cpu_has_bf16

_earlier_peaks: dict[torch.device, int] = {}


def default_device() -> torch.device:
    """A GPU also becomes the current one, which NCCL and any code that names no GPU then use."""
    if os.environ.get("ACCELERATE_USE_CPU", "").lower() == "true":
        return torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", torch.cuda.current_device())))
        torch.cuda.set_device(device)
        return device
    return torch.device("mps" if torch.backends.mps.is_available() else "cpu")


def compute_dtype(precision: Precision, device: torch.device) -> torch.dtype:
    if precision != "auto":
        return torch.bfloat16 if precision == "bf16" else torch.float32
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = device.type == "cpu" and cpu_has_bf16()
    return torch.bfloat16 if native else torch.float32


def has_kernels(device: torch.device) -> bool:
    """Whether Triton's and torch.compile's kernels are worth trying."""
    return device.type == "cuda"


def ranks_on_host() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def available_memory(device: torch.device) -> int:
    """Free bytes on CUDA. Elsewhere it is this rank's share of all memory, so that runs repeat exactly."""
    if device.type != "cuda":
        return psutil.virtual_memory().total // ranks_on_host()
    free, _ = torch.cuda.mem_get_info(device)
    # What torch keeps for reuse counts too, unless it belongs to a recorded graph.
    index = torch.cuda.current_device() if device.index is None else device.index
    reusable = (
        each for each in torch.cuda.memory_snapshot() if each["device"] == index and not any(each["segment_pool_id"])
    )
    return free + sum(each["total_size"] - each["allocated_size"] for each in reusable)


def working_memory(device: torch.device) -> int:
    """Bytes for a KV cache. The rest of a GPU is for a prefill pass, and of a host for weights and other programs."""
    return int(available_memory(device) * (0.8 if device.type == "cuda" else 0.25))


def total_memory(device: torch.device) -> int:
    """Of a GPU."""
    return torch.cuda.get_device_properties(device).total_memory


def upload(tensor: Tensor, device: torch.device, into: Tensor | None = None) -> Tensor:
    """From the host, without waiting for the work that a GPU has ahead of it."""
    is_gpu = device.type == "cuda"
    tensor = tensor.pin_memory() if is_gpu else tensor
    return tensor.to(device, non_blocking=is_gpu) if into is None else into.copy_(tensor, non_blocking=is_gpu)


def download(tensor: Tensor) -> Callable[[], Tensor]:
    """Starts a copy to the host. The result waits for it, and for none of the work that was launched later."""
    copy = tensor.to("cpu", copy=True, non_blocking=tensor.is_cuda)
    done = torch.cuda.current_stream(tensor.device).record_event() if tensor.is_cuda else None

    def wait() -> Tensor:
        if done is not None:
            done.synchronize()
        return copy

    return wait


def peak_memory(device: torch.device) -> int:
    """The most bytes that this process has held on the device."""
    if device.type == "cuda":
        return max(torch.cuda.max_memory_allocated(device), _earlier_peaks.get(device, 0))
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if platform.system() == "Darwin" else 1024)


def reset_cuda_peak(device: torch.device) -> None:
    """The allocator forgets its peak, and `peak_memory` does not."""
    _earlier_peaks[device] = peak_memory(device)
    torch.cuda.reset_peak_memory_stats(device)
