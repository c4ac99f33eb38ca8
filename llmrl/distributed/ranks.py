"""The processes of a run, as `accelerate launch` or torchrun started them."""

import atexit
import operator
import os
import signal
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from llmrl.errors import HookError, RewardError, RunError, Terminated, UsageError
from llmrl.models.hardware import default_device

_UNSUPPORTED = {
    "ACCELERATE_USE_DEEPSPEED": "DeepSpeed",
    "ACCELERATE_USE_MEGATRON_LM": "Megatron-LM",
    "FSDP_OFFLOAD_PARAMS": "fsdp_offload_params",
}
# Ranks wait for the slowest rollout, which can take far longer than NCCL's default allows.
TIMEOUT = timedelta(hours=4)
_SECONDS_TO_LEAVE = 30
_OTHER_PARALLELISM = {"TP": "tensor", "CP": "context", "SP": "sequence"}
_OTHER_LAUNCHERS = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS")


def _is_set(name: str) -> bool:
    return os.environ.get(name, "").lower() in ("true", "1")


def _parallelism(kind: str) -> int:
    """A size from accelerate's `parallelism_config`."""
    is_given = _is_set("ACCELERATE_USE_PARALLELISM_CONFIG")
    return int(os.environ.get(f"PARALLELISM_CONFIG_{kind}_SIZE", 1)) if is_given else 1


def _replicas(size: int) -> int:
    """Either size gives the other, so that one config serves any number of nodes."""
    replicas, slices = _parallelism("DP_REPLICATE"), _parallelism("DP_SHARD")
    if replicas == 1 < slices:
        replicas = size // slices
    if replicas < 1 or size % replicas or slices not in (1, size // replicas):
        raise UsageError(
            f"{size} ranks do not make whole copies of the model with parallelism_config_dp_shard_size={slices} and "
            f"parallelism_config_dp_replicate_size={_parallelism('DP_REPLICATE')}. Set the first to a divisor of "
            f"{size}, and leave out the second."
        )
    return replicas


def _check_launcher() -> None:
    refused = [setting for variable, setting in _UNSUPPORTED.items() if _is_set(variable)]
    refused += [f"{name} parallelism" for kind, name in _OTHER_PARALLELISM.items() if _parallelism(kind) > 1]
    if _is_set("ACCELERATE_USE_FSDP") and os.environ.get("FSDP_VERSION", "2") != "2":
        refused.append("fsdp_version 1")
    if (precision := os.environ.get("ACCELERATE_MIXED_PRECISION")) in ("fp16", "fp8"):
        refused.append(f"mixed_precision {precision}")
    if refused:
        raise UsageError(f"llmrl does not support {refused[0]}. Launch with one of the configs in recipes/accelerate.")
    if "WORLD_SIZE" not in os.environ and any(int(os.environ.get(name, 1)) > 1 for name in _OTHER_LAUNCHERS):
        raise UsageError(
            "mpirun or srun started several copies of this program, which would each train alone. "
            "Start one `accelerate launch` on each machine instead."
        )


def _leave() -> None:
    """After a failure the others may be inside a collective, and NCCL would wait for them until its timeout."""
    if hasattr(sys, "last_exc"):
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(_SECONDS_TO_LEAVE)
    if dist.is_initialized() and not (hasattr(sys, "last_exc") and dist.get_backend() == "nccl"):
        dist.destroy_process_group()


@dataclass(frozen=True)
class Ranks:
    rank: int
    size: int
    device: torch.device
    shards: bool  # FSDP2 rather than a copy of the weights on each rank
    replicas: int = 1  # under FSDP2, copies of the model, each sharded over neighbouring ranks

    @classmethod
    def join(cls) -> Ranks:
        _check_launcher()
        device = default_device()
        if int(os.environ.get("WORLD_SIZE", 1)) == 1 and not dist.is_initialized():
            return cls(0, 1, device, False)
        replicas = _replicas(dist.get_world_size() if dist.is_initialized() else int(os.environ["WORLD_SIZE"]))
        # With this, transformers leaves part of a model unloaded on most ranks, for accelerate to fill.
        os.environ.pop("FSDP_CPU_RAM_EFFICIENT_LOADING", None)
        if not dist.is_initialized():
            dist.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=TIMEOUT)
            atexit.register(_leave)
        return cls(dist.get_rank(), dist.get_world_size(), device, _is_set("ACCELERATE_USE_FSDP"), replicas)

    @property
    def slices(self) -> int:
        """How many ranks share one copy of the model."""
        return self.size // self.replicas if self.shards else 1

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    @property
    def is_first_on_its_node(self) -> bool:
        return int(os.environ.get("LOCAL_RANK", self.rank)) == 0

    def all_have(self, error: BaseException) -> bool:
        """Whether the others have met this error too, and so will join in whatever follows it."""
        return self.size == 1 or isinstance(error, UsageError | RunError | KeyboardInterrupt | Terminated)

    def share[T](self, items: Sequence[T]) -> Sequence[T]:
        """This rank's part."""
        return items[self.rank :: self.size]

    def merge[T](self, shares: Sequence[Sequence[T]]) -> list[T]:
        """The inverse of `share`, given every rank's."""
        return [shares[index % self.size][index // self.size] for index in range(sum(map(len, shares)))]

    def gather[T](self, work: Callable[[], T]) -> list[T]:
        """Every rank's result of `work`. If it fails on any rank, it fails on all, with the first error."""
        if self.size == 1:
            return [work()]
        result, failure = None, None
        try:
            result = work()
        except Exception as error:
            failure = error
        message = failure and (str(failure) if isinstance(failure, UsageError | RunError) else repr(failure))
        outcomes: list[Any] = [None] * self.size
        kind = next((kind for kind in (UsageError, RewardError, HookError) if isinstance(failure, kind)), RunError)
        dist.all_gather_object(outcomes, (result, message, kind))
        for rank, (_, message, kind) in enumerate(outcomes):
            if message is not None:
                raise kind(f"On rank {rank}: {message}") from failure
        return [result for result, _, _ in outcomes]

    def send_to_main[T](self, value: T) -> list[T]:
        """Every rank's value on rank 0, and nothing on the others."""
        values: list[Any] = [None] * self.size if self.is_main else []
        dist.gather_object(value, values or None)
        return values

    def together[T](self, work: Callable[[], T]) -> T:
        """This rank's result of `work`, which fails on all if it fails on any."""
        results: list[T] = []
        self.gather(lambda: results.append(work()))
        return results[0]

    def on_main[T](self, work: Callable[[], T]) -> T:
        """Runs `work` on rank 0 while the others wait, and gives its result to all."""
        results: list[Any] = self.gather(lambda: work() if self.is_main else None)
        return results[0]

    def require_equal[T](self, what: str, value: T, equal: Callable[[T, T], bool] = operator.eq) -> None:
        """`value` stands for the arguments of a call whose work the ranks share out."""
        first, *others = self.gather(lambda: value)
        if not all(equal(first, other) for other in others):
            raise UsageError(
                f"The ranks gave different {what}. Give all of them on every rank, since llmrl shares the work out "
                "itself. session.ranks.on_main(function) gives every rank the result from rank 0."
            )
