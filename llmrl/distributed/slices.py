"""A tensor in slices, as FSDP2 keeps it: each rank has a run of its rows."""

from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

from llmrl.models.deferred import Deferred


def _rows(length: int, mesh: DeviceMesh, place: int) -> slice:
    """The last ranks may have fewer than the others, or none."""
    most = -(-length // mesh.size())
    return slice(min(place * most, length), min((place + 1) * most, length))


def own_rows(whole: Tensor, mesh: DeviceMesh) -> Tensor:
    return whole.detach()[_rows(len(whole), mesh, mesh.get_local_rank())]


def cut(whole: Tensor, mesh: DeviceMesh, dtype: torch.dtype) -> DTensor:
    """A copy of this rank's rows, on its device. The others are never read."""
    local = own_rows(whole, mesh).to(mesh.device_type, dtype, copy=True, memory_format=torch.contiguous_format)
    stride = torch.empty(whole.shape, device="meta").stride()
    return DTensor.from_local(local, mesh, [Shard(0)], shape=whole.shape, stride=stride)


@torch.no_grad()
def _gather(sliced: DTensor, dtype: torch.dtype, place: int) -> Tensor:
    """Filled on the rank at `place` only. `full_tensor` would take up to three times the tensor's size on each."""
    mesh, local = sliced.device_mesh, sliced.to_local().to(dtype).flatten()
    others, is_here = range(mesh.size()), mesh.get_local_rank() == place
    runs = [_rows(len(sliced), mesh, other) for other in others]
    incoming = [(rows.stop - rows.start) * sliced.shape[1:].numel() * is_here for rows in runs]
    outgoing = [len(local) * (other == place) for other in others]
    gathered = local.new_empty(sum(incoming))
    dist.all_to_all_single(gathered, local, incoming, outgoing, group=mesh.get_group())
    return gathered.view(sliced.shape) if is_here else gathered


@dataclass(frozen=True)
class Slices:
    """The source of a deferred weight."""

    tensor: DTensor

    @property
    def shape(self) -> torch.Size:
        return self.tensor.shape

    @property
    def dtype(self) -> torch.dtype:
        return self.tensor.dtype

    def read(self, dtype: torch.dtype) -> Tensor:
        gathered, mesh = _gather(self.tensor, dtype, 0), self.tensor.device_mesh
        gathered = gathered.new_empty(self.shape) if mesh.get_local_rank() else gathered
        dist.broadcast(gathered, group=mesh.get_group(), group_src=0)
        return gathered

    @torch.no_grad()
    def every(self, step: int) -> Tensor:
        mesh = self.tensor.device_mesh
        start = _rows(len(self.tensor), mesh, mesh.get_local_rank()).start * self.shape[1:].numel()
        local = self.tensor.to_local().flatten()[-start % step :: step]
        # With zeros in the other ranks' places, a sum of the bytes joins the samples exactly.
        samples, first = local.new_zeros(-(-self.shape.numel() // step)), -(-start // step)
        samples[first : first + len(local)] = local
        dist.all_reduce(samples.view(torch.uint8), group=mesh.get_group())
        return samples

    @torch.no_grad()
    def holding(self, whole: Tensor, *, in_place: bool) -> Slices:
        if not in_place:
            return Slices(cut(whole, self.tensor.device_mesh, whole.dtype))
        self.tensor.to_local().copy_(own_rows(whole, self.tensor.device_mesh))
        return self


def slices_of(tensor: Tensor) -> DTensor | None:
    if isinstance(tensor, Deferred) and isinstance(tensor.contents.source, Slices):
        return tensor.contents.source.tensor
    return tensor if isinstance(tensor, DTensor) else None


def on_host_of(rank: int, tensor: Tensor, own_rank: int) -> Tensor | None:
    """The whole tensor in the host memory of `rank`, and None on the others. All ranks call this, sliced or not."""
    if (sliced := slices_of(tensor)) is not None:
        holders = dist.get_process_group_ranks(sliced.device_mesh.get_group())
        if rank in holders:
            tensor = _gather(sliced, tensor.dtype, holders.index(rank))
    return tensor.detach().cpu().contiguous() if rank == own_rank else None
