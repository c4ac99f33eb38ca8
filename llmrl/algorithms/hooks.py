"""A user's `advantage_func` and `loss_func`: found, given the arguments that they declare, and checked."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from llmrl.algorithms.targets import per_action
from llmrl.calls import declared_arguments, exit_as_error, settled
from llmrl.config.options import suggestion
from llmrl.copies import own_copy
from llmrl.errors import HookError, UsageError
from llmrl.references import resolve
from llmrl.types import Episode, Task

ADVANTAGE_ARGUMENTS = ("rewards", "episodes", "token_rewards", "values", "prompt")
LOSS_ARGUMENTS = (
    "logprobs",
    "old_logprobs",
    "advantages",
    "reference_logprobs",
    "entropies",
    "sequences",
    "log_metric",
)


class Hook:
    role: ClassVar[str] = "function"  # the trainer's argument that gives it

    def __init__(self, given: Any) -> None:
        self.function: Callable[..., Any] = resolve(given) if isinstance(given, str) else given
        if not callable(self.function) or isinstance(self.function, type):
            raise UsageError(f"{self.role} must be a function or file.py:function, not {self.function!r:.60}.")
        self._named, self._takes_any = declared_arguments(self.function)

    @classmethod
    def of(cls, given: Any) -> Self | None:
        return given if given is None or isinstance(given, cls) else cls(given)

    @property
    def name(self) -> str:
        function = self.function
        while isinstance(function, partial):
            function = function.func
        return getattr(function, "__name__", type(function).__name__)

    def __str__(self) -> str:
        return f"The {self.role} {self.name}"

    def takes(self, name: str) -> bool:
        return (self._takes_any or name in self._named) and name not in getattr(self.function, "keywords", ())

    def requires(self, name: str) -> bool:
        return self._named.get(name, False)

    def other_arguments(self, provided: Collection[str]) -> dict[str, bool]:
        """Each with whether it is required."""
        return {name: required for name, required in self._named.items() if name not in provided}

    def call(self, available: Mapping[str, Any]) -> Any:
        return self.function(**{name: value for name, value in available.items() if self.takes(name)})

    @contextmanager
    def blamed(self, where: str = "") -> Iterator[None]:
        try:
            with exit_as_error():
                yield
        except HookError, torch.OutOfMemoryError:
            raise
        except Exception as error:
            raise HookError(f"{self} failed{where}: {type(error).__name__}: {error}") from error


class AdvantageHook(Hook):
    role = "advantage_func"

    def advantages(self, task: Task, episodes: Sequence[Episode], signals: Mapping[str, Any]) -> list[Tensor]:
        """[actions] for each of a group's episodes. The function may change whatever it is given."""
        available = {**task.columns, "prompt": task.prompt, "episodes": list(episodes), **signals}
        where = f" on row {task.row}"
        with self.blamed(where):
            result = settled(self.call({name: own_copy(each) for name, each in available.items() if self.takes(name)}))
        is_listed = isinstance(result, list | tuple) or getattr(result, "ndim", 0) > 0
        if not is_listed or len(result) != len(episodes):
            raise HookError(
                f"{self} must return a number or a tensor of [actions] for each of {len(episodes)} episodes, "
                f"but{where} it returned {result!r:.100}."
            )
        return [
            per_action(own, episode, f"{self}{where}: the advantage of episode {index}", HookError)
            for index, (own, episode) in enumerate(zip(result, episodes))
        ]


class LossHook(Hook):
    role = "loss_func"

    def __init__(self, given: Any) -> None:
        super().__init__(given)
        for name, required in self.other_arguments(LOSS_ARGUMENTS).items():
            if required:
                raise UsageError(
                    f"{self} needs {name!r}.{suggestion(name, LOSS_ARGUMENTS)} It can be given "
                    f"{', '.join(LOSS_ARGUMENTS)}; bind anything else with a default or functools.partial."
                )

    def terms(self, available: Mapping[str, Any]) -> Tensor:
        """[actions]. The function gets copies, so that it can neither edit our tensors nor set off FSDP's hooks."""
        own = {name: value.clone() if isinstance(value, Tensor) else value for name, value in available.items()}
        with self.blamed():
            terms = self.call(own)
            count = len(own["logprobs"])
            if not isinstance(terms, Tensor) or terms.shape != (count,):
                found = f"the shape {list(terms.shape)}" if isinstance(terms, Tensor) else f"{terms!r:.60}"
                raise HookError(
                    f"{self} must return a tensor with a term for each of {count} actions, but returned {found}. "
                    "Leave the sum or mean to llmrl."
                )
            slopes = _slopes(terms, own)
        if not slopes:
            raise HookError(
                f"{self} returned a loss with no gradient. Compute it from logprobs, without detach(), item() or NumPy."
            )
        # Where the model itself has overflowed, the optimizer's guard drops the update.
        if not torch.cat([terms, *slopes]).isfinite().all() and available["logprobs"].isfinite().all():
            what = "gradient" if terms.isfinite().all() else "term"
            raise HookError(f"{self} gave a {what} that is NaN or infinite.")
        return terms

    def is_flat_without_advantage(self, logprobs: Tensor, sequences: Tensor) -> bool:
        """Whether episodes with advantages of 0 can skip their passes, as they do under the built-in loss.

        The function is tried on them at ratios from 1 to far outside any trust region.
        """
        noise = torch.randn(len(logprobs), generator=torch.Generator().manual_seed(0)).to(logprobs.device)
        for shift in (0.0, 0.1 * noise, 3 * noise, -5.0, 5.0):
            moved = (logprobs + shift).requires_grad_()
            tried = {
                "logprobs": moved.clone(),
                "old_logprobs": logprobs.clone(),
                "advantages": torch.zeros_like(logprobs),
                "reference_logprobs": None,
                "entropies": moved.abs(),
                "sequences": sequences.clone(),
                "log_metric": lambda name, values: None,
            }
            try:
                terms = self.call(tried)
                slopes = _slopes(terms, tried)
            except Exception:  # The real pass will report it.
                return False
            if not slopes or terms.shape != logprobs.shape or torch.cat([terms, *slopes]).any():
                return False
        return True


def _slopes(terms: Tensor, arguments: Mapping[str, Any]) -> list[Tensor]:
    """The gradients of the terms' sum for the policy's outputs, as far as it depends on them."""
    outputs = [each for name in ("logprobs", "entropies") if (each := arguments[name]) is not None]
    if not terms.requires_grad:
        return []
    gradients = torch.autograd.grad(terms.sum(), outputs, retain_graph=True, allow_unused=True)
    return [gradient for gradient in gradients if gradient is not None]
