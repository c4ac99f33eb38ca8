"""Makes `from_pretrained` read only this rank's slice of each weight."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import xxhash
from safetensors import safe_open
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.nn.modules.module import register_module_buffer_registration_hook as on_new_buffer
from torch.nn.modules.module import register_module_parameter_registration_hook as on_new_weight

from llmrl.distributed.ranks import Ranks
from llmrl.distributed.sharded import refuse_quantized
from llmrl.distributed.slices import Slices, cut, slices_of
from llmrl.distributed.start import require_same
from llmrl.models.deferred import Deferred, readable, whole
from llmrl.models.internals import checkpoints_opened_by


@dataclass(frozen=True)
class _Stored:
    """A tensor of a safetensors file. The file is mapped only while it is read, or its pages would add up."""

    file: str
    name: str
    shape: torch.Size
    dtype: torch.dtype

    def mapped(self) -> Tensor:
        with safe_open(self.file, "pt") as opened:
            return opened.get_tensor(self.name)

    def read(self, dtype: torch.dtype) -> Tensor:
        return self.mapped().to(dtype, copy=True)

    def every(self, step: int) -> Tensor:
        return self.mapped().flatten()[::step].clone()

    def holding(self, whole: Tensor, *, in_place: bool) -> _Converted:
        return _Converted(whole)


class _Converted(_Stored):
    """One that transformers has changed in place while loading it."""

    def __init__(self, tensor: Tensor) -> None:
        super().__init__("", "", tensor.shape, tensor.dtype)
        self._tensor = tensor

    def mapped(self) -> Tensor:
        return self._tensor


def _unread_tensors(files: Sequence[str]) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    for file in files:
        with safe_open(file, "pt") as opened:
            for name in opened.keys():  # noqa: SIM118 - it is not iterable
                mapped = opened.get_tensor(name)
                tensors[name] = Deferred.of(_Stored(file, name, mapped.shape, mapped.dtype))
    return tensors


@contextmanager
def _open(ranks: Ranks, mesh: DeviceMesh, model: Any, files: Sequence[str]) -> Iterator[dict[str, Tensor] | None]:
    """While transformers fills a model that it has built on the meta device, each weight is sliced as it arrives.

    Most arrive unread. One that transformers converts, such as a layer's experts, is whole for that moment.
    """
    refuse_quantized(model)
    digest = xxhash.xxh3_64()

    def sliced(module: nn.Module, name: str, weight: nn.Parameter) -> nn.Parameter | None:
        if weight.is_meta or slices_of(weight) is not None:
            return None
        source = weight.contents.source if isinstance(weight, Deferred) else None
        numbers = source.mapped() if isinstance(source, _Stored) else weight.detach()
        digest.update(f"{numbers.shape} {numbers.flatten()[:16].tolist()}".encode())
        if not weight.dim():
            return nn.Parameter(whole(weight), weight.requires_grad)
        new = nn.Parameter(Deferred.of(Slices(cut(numbers, mesh, weight.dtype))), weight.requires_grad)
        # transformers marks the weights that it must not initialise.
        vars(new).update(vars(weight) | vars(new))
        return new

    def read(module: nn.Module, name: str, buffer: Tensor) -> Tensor | None:
        if not isinstance(buffer, Deferred):
            return None
        new = whole(buffer)
        vars(new).update({key: mark for key, mark in vars(buffer).items() if key != "contents"})
        return new

    with on_new_weight(sliced), on_new_buffer(read):  # type: ignore[arg-type]
        yield _unread_tensors(files) if files and all(file.endswith(".safetensors") for file in files) else None
    advice = "Every machine must have the same files for it."
    require_same(ranks, {f"copy of {type(model).__name__}": digest.intdigest()}, advice)


@contextmanager
def loading_in_slices(ranks: Ranks, mesh: DeviceMesh) -> Iterator[None]:
    """Every rank must load the same models inside the block, and do the same with them."""
    with readable(), checkpoints_opened_by(partial(_open, ranks, mesh)):
        yield
