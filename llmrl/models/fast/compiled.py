"""Element-wise work and reductions that a GPU runs as one compiled kernel, and any other device as written."""

from collections.abc import Callable
from functools import cache, wraps
from typing import Any, cast

import torch

from llmrl.models.fallback import passes_check
from llmrl.models.hardware import has_kernels
from llmrl.models.internals import of_any_length, recompile_limit

# torch would compile sizes 0 and 1 apart.
_MIN_ROWS = 2
# A function has a kernel for each width, dtype and need of gradients. Past torch's own 8, it would run uncompiled.
_MAX_KERNELS = 64


@cache
def compiles_on(device: torch.device) -> bool:
    def agrees() -> bool:
        numbers = torch.arange(4.0, device=device)
        return torch.equal(torch.compile(lambda each: each + 1)(numbers), numbers + 1)

    return has_kernels(device) and passes_check("torch.compile", agrees)


def compiled_on_gpu[F: Callable[..., Any]](batched: int) -> Callable[[F], F]:
    """For a function whose first `batched` arguments may have any number of rows."""

    def decorate(function: F) -> F:
        compiled = cache(lambda: torch.compile(function))

        @wraps(function)
        def call(*arguments: Any) -> Any:
            first = arguments[0]
            if not compiles_on(first.device) or len(first) < _MIN_ROWS:
                return function(*arguments)
            for tensor in arguments[:batched]:
                if isinstance(tensor, torch.Tensor):
                    of_any_length(tensor, 0)
            with recompile_limit(_MAX_KERNELS):
                return compiled()(*arguments)

        return cast(F, call)

    return decorate
