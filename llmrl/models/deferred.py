"""Weights that are whole only while an operator reads them. Their numbers lie in a file, or in slices on the ranks.

They stand where a weight on the meta device would, and take as little memory. But transformers, peft, the probe and
the witness can compute with them, so none of those needs a second way for a sharded model.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from llmrl.errors import UsageError
from llmrl.models.internals import map_tensors, tensor_without_memory

_IS_READABLE = ContextVar("is_readable", default=False)


class Source(Protocol):
    @property
    def shape(self) -> torch.Size: ...

    @property
    def dtype(self) -> torch.dtype: ...

    def read(self, dtype: torch.dtype) -> Tensor:
        """All of it, in memory of its own."""

    def every(self, step: int) -> Tensor:
        """`flatten()[::step]`, without reading the rest."""

    def holding(self, whole: Tensor, *, in_place: bool) -> Source:
        """A source like this one, with these numbers."""


@dataclass
class _Contents:
    """Shared by a tensor and its aliases. A copy reads its original's source until it is written to."""

    source: Source
    is_copy: bool = False


class Deferred(Tensor):
    """`detach`, `clone` and `to` give another. Every other operator gets the whole tensor, within `readable`."""

    contents: _Contents

    @staticmethod
    def __new__(cls: Any, contents: _Contents, dtype: torch.dtype, device: torch.device) -> Any:
        tensor = tensor_without_memory(cls, contents.source.shape, dtype, device)
        tensor.contents = contents
        return tensor

    @classmethod
    def of(cls, source: Source, dtype: torch.dtype | None = None, device: torch.device | None = None) -> Deferred:
        return cls(_Contents(source), dtype or source.dtype, device or torch.device("cpu"))

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"Deferred(shape={list(self.shape)}, dtype={self.dtype})"

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return nn.Parameter(whole(self), self.requires_grad) if isinstance(self, nn.Parameter) else whole(self)

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        """torch's own would take the new shape and dtype, and leave the old contents."""
        if isinstance(value, Deferred):
            source = value.contents.source
        else:
            source = self.contents.source.holding(value.detach(), in_place=False)
        new = Deferred.of(source, value.dtype, value.device).requires_grad_(self.requires_grad)
        vars(new).update(vars(self) | vars(new))
        torch.utils.swap_tensors(self, new)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        name, first, kwargs = func.__name__.partition(".")[0], args[0], kwargs or {}
        if name in ("detach", "alias"):
            return cls(first.contents, first.dtype, first.device)
        if name in ("clone", "_to_copy"):
            dtype, source = kwargs.get("dtype") or first.dtype, first.contents.source
            # After a cast that rounds, a second one could not start from the source.
            if first.dtype in (source.dtype, dtype) or first.dtype.itemsize > source.dtype.itemsize:
                return cls(_Contents(source, is_copy=True), dtype, kwargs.get("device") or first.device)
        writes = name.endswith("_") and isinstance(first, Deferred)
        if writes and name == "copy_":
            _require_readable()
            result = whole(args[1]).expand(first.shape)
        else:
            args, kwargs = map_tensors(whole, (args, kwargs))
            result = func(*args, **kwargs)
        if not writes:
            return result
        contents = first.contents
        in_place = not contents.is_copy and first.dtype == contents.source.dtype
        contents.source = contents.source.holding(result, in_place=in_place)
        contents.is_copy = False
        return first


def _require_readable() -> None:
    if not _IS_READABLE.get():
        raise UsageError(
            "Under FSDP2 this rank holds only a slice of the model's weights. Open the saved model, or gather it on "
            "every rank: `with trainer.session.whole_model() as model:`."
        )


def whole(tensor: Tensor) -> Tensor:
    if not isinstance(tensor, Deferred):
        return tensor
    _require_readable()
    return tensor.contents.source.read(tensor.dtype).to(tensor.device)


def every(tensor: Tensor, step: int) -> Tensor:
    if not isinstance(tensor, Deferred):
        return tensor.detach().flatten()[::step]
    return tensor.contents.source.every(step).to(tensor.dtype)


def is_deferred(model: nn.Module) -> bool:
    return any(isinstance(weight, Deferred) for weight in model.parameters())


def replace_weights(model: nn.Module, weight_for: Callable[[str, nn.Parameter], nn.Parameter]) -> None:
    """In place. Tied weights stay tied."""
    replacements = {id(weight): weight_for(name, weight) for name, weight in model.named_parameters()}
    places = [(module, *own) for module in model.modules() for own in module.named_parameters("", False, False)]
    for module, name, weight in places:
        setattr(module, name, replacements[id(weight)])


@contextmanager
def lent(model: nn.Module, tensors: Mapping[str, Tensor]) -> Iterator[None]:
    """Within the block, these are the model's weights of those names."""
    own = dict(model.named_parameters())
    replace_weights(model, lambda name, w: nn.Parameter(tensors[name], w.requires_grad) if name in tensors else w)
    try:
        yield
    finally:
        replace_weights(model, lambda name, _: own[name])


@contextmanager
def readable() -> Iterator[None]:
    """Reading slices is a collective, so every rank must do the same with them inside the block.

    A module's own weights are whole while it runs, since a fused kernel reads memory without calling an operator.
    """
    set_aside: dict[nn.Module, Mapping[str, Tensor]] = {}

    def before(module: nn.Module, _: Any) -> None:
        if own := {name: w for name, w in module.named_parameters(recurse=False) if isinstance(w, Deferred)}:
            set_aside[module] = own
        for name, weight in own.items():
            setattr(module, name, nn.Parameter(whole(weight), weight.requires_grad))

    def after(module: nn.Module, *_: Any) -> None:
        for name, weight in set_aside.pop(module, {}).items():
            setattr(module, name, weight)

    if _IS_READABLE.get():
        yield
        return
    token = _IS_READABLE.set(True)
    try:
        with register_module_forward_pre_hook(before), register_module_forward_hook(after, always_call=True):
            yield
    finally:
        _IS_READABLE.reset(token)
