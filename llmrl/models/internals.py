"""The private parts of torch and transformers that llmrl relies on. tests/models/test_internals.py guards each."""

import copy
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only
lazy from transformers import conversion_mapping, core_model_loading, modeling_utils
lazy from transformers.integrations.finegrained_fp8 import Fp8Dequantize

_TYPICAL_ROWS = 32


def cpu_has_bf16() -> bool:
    return torch.cpu._is_avx512_bf16_supported()


def cpu_has_reordered_linear(dtype: torch.dtype) -> bool:
    has_kernels = torch.backends.mkldnn.is_available() and torch.cpu._is_avx2_supported()
    return has_kernels and (dtype != torch.bfloat16 or cpu_has_bf16())


def reordered(weight: Tensor) -> Tensor:
    """A copy in the order that oneDNN reads it, for `reordered_linear`."""
    return torch.ops.mkldnn._reorder_linear_weight(weight, _TYPICAL_ROWS)


def reordered_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(inputs, weight, bias, "none", [], "")


def softmax_backward(output_grad: Tensor, probabilities: Tensor) -> Tensor:
    """It overwrites `output_grad`."""
    return torch._softmax_backward_data(output_grad, probabilities, -1, probabilities.dtype, grad_input=output_grad)


def of_any_length(tensor: Tensor, *dims: int) -> Tensor:
    """Tells torch.compile to make one kernel for all sizes of these dimensions."""
    torch._dynamo.maybe_mark_dynamic(tensor, list(dims))
    return tensor


def recompile_limit(count: int) -> AbstractContextManager[Any]:
    return torch._dynamo.config.patch(recompile_limit=count)


def uncompiled(given: Any) -> Any:
    """The module or function that torch.compile was given. Any other is its own."""
    if isinstance(given, nn.Module):
        return given._modules.get("_orig_mod", given)
    return torch._dynamo.eval_frame.innermost_fn(given)


class AfterEachOperator(TorchDispatchMode):
    """Within the block, `observe` gets every operator's arguments and result, in backward passes too."""

    def __init__(self, observe: Callable[[list[Any], Any], None]) -> None:
        super().__init__()
        self._observe = observe

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        self._observe([*args, *(kwargs or {}).values()], result)
        return result


def is_patched(module: nn.Module) -> bool:
    """Whether someone has added a hook to it, or replaced its forward pass."""
    return bool(module._forward_hooks or module._forward_pre_hooks) or "forward" in vars(module)


def edit_counts(model: nn.Module) -> list[int]:
    """For each weight, a number that grows when it is written in place, other than through `.data`."""
    return [weight._version for weight in model.parameters() if not weight.is_inference()]


def tensor_without_memory(subclass: Any, shape: torch.Size, dtype: torch.dtype, device: torch.device) -> Any:
    """For a subclass of Tensor that answers every operator itself."""
    return Tensor._make_wrapper_subclass(subclass, shape, dtype=dtype, device=device)


def map_tensors(function: Callable[[Tensor], Tensor], nested: Any) -> Any:
    return tree_map_only(Tensor, function, nested)


@contextmanager
def checkpoints_opened_by(opener: Callable[[Any, list[str]], AbstractContextManager[Any]]) -> Iterator[None]:
    """`from_pretrained` fills its empty model inside `opener(model, files)`, from any tensors that this gives."""
    owner = modeling_utils.PreTrainedModel
    own = owner._load_pretrained_model

    def load(model: Any, tensors: Any, files: Any, *args: Any, **options: Any) -> Any:
        with opener(model, [*map(str, files or ())]) as given:
            return own(model, given or tensors, files, *args, **options)

    owner._load_pretrained_model = staticmethod(load)
    try:
        yield
    finally:
        owner._load_pretrained_model = staticmethod(own)


def fp32_pattern(model: Any) -> re.Pattern[str] | None:
    """Found in the names of the weights that transformers loads in fp32 when it is asked for bf16."""
    plan = model._get_dtype_plan(torch.bfloat16)
    return core_model_loading.build_glob_alternation(list(plan))[0] if plan else None


def skeleton(model_class: Any, config: Any) -> nn.Module:
    """A bf16 model on the meta device: names, shapes and dtypes, without memory. Empty if it cannot be built so."""
    try:
        with torch.device("meta"):
            return model_class._from_config(copy.deepcopy(config), dtype=torch.bfloat16, attn_implementation="eager")
    except TypeError, RuntimeError:
        # A user's own class may take more arguments, or compute with real numbers while it is built.
        return nn.Module()


def layer_class_names(model: Any) -> set[str]:
    return set(model._no_split_modules or ())


def attention_implementation(model: Any) -> str:
    return model.config._attn_implementation


def keep_kernels_in_any_mode(model: Any) -> None:
    """`train` and `eval` then leave its hub kernels as they are."""
    model._use_kernels = False


def with_original_names(model: Any, weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """The weights as the model's checkpoint had them, before transformers renamed or fused any."""
    return core_model_loading.revert_weight_conversion(model, weights)


def untied_weights(model: Any) -> dict[str, Tensor]:
    """The state dict without the second names of tied weights, as `save_pretrained` stores it."""
    return modeling_utils.remove_tied_weights_from_state_dict(model.state_dict(), model)


def _conversions(model: Any) -> list[Any]:
    used = getattr(model, "_weight_conversions", None)
    return conversion_mapping.get_model_conversion_mapping(model) if used is None else used


def original_names(model: Any, names: Iterable[str]) -> list[str]:
    """Like `with_original_names`, for weights that transformers has at most renamed."""
    renamings = [each for each in _conversions(model) if isinstance(each, core_model_loading.WeightRenaming)]
    back = [each.reverse_transform() for each in reversed(renamings)]
    return [core_model_loading.apply_renamings(name, back) for name in names]


def forget_loaded_names(model: Any) -> None:
    """The model's original names are then its family's, and no longer those of the files that it came from."""
    model._weight_conversions = None


def unread_names(model: Any, own: Iterable[str], stored: Iterable[str]) -> set[str]:
    """Those of a checkpoint's `stored` tensors that loading puts into none of the model's `own`."""
    conversions, known = _conversions(model), dict.fromkeys(own, True)
    renamings = [each for each in conversions if isinstance(each, core_model_loading.WeightRenaming)]
    converters = [each for each in conversions if isinstance(each, core_model_loading.WeightConverter)]

    def is_read(name: str) -> bool:
        renamed, _ = core_model_loading.rename_source_key(name, renamings, converters, model.base_model_prefix, known)
        return renamed in known or name in known

    return {name for name in stored if not is_read(name)}


def dequantized_fp8(codes: Tensor, scales: Tensor) -> Tensor:
    """In bf16. There is one scale for each block of the codes."""
    return Fp8Dequantize(None)._dequantize_one(codes, scales, torch.bfloat16)
