"""Finds a model's parts, and runs it up to its output head."""

from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedModel

from llmrl.models.attention.interface import Layout
from llmrl.models.recurrent.mixers import Router


def language_model(model: Any) -> Any:
    """The part of a multimodal model that text goes through. Any other model is its own."""
    config = model.config.get_text_config()
    return next(
        (part for part in model.modules() if isinstance(part, PreTrainedModel) and part.config is config), model
    )


def output_head(model: Any) -> Any:
    """None for a bare trunk. Some multimodal wrappers do not pass on their language model's."""
    head = model.get_output_embeddings()
    return language_model(model).get_output_embeddings() if head is None and model.can_generate() else head


def has_experts(model: nn.Module) -> bool:
    return any(hasattr(module, "experts") for module in model.modules())


def hidden_states(
    model: Any, input_ids: Tensor, layout: Layout | None = None, recurrence: Router | None = None
) -> Tensor:
    """What the output head would read, [rows x tokens, width], without computing any logits."""
    arguments: dict[str, Any] = {"input_ids": input_ids, "use_cache": False}
    if layout is not None:
        arguments.update(position_ids=layout.positions[None], layout=layout)
    if recurrence is not None:
        arguments.update(recurrence=recurrence)
    head = output_head(model)
    if head is None:
        return model(**arguments).last_hidden_state.flatten(0, 1)

    captured = []

    def capture(module: nn.Module, inputs: tuple[Tensor, ...]) -> Tensor:
        captured.append(inputs[0])
        return inputs[0][:, :0].detach()

    with head.register_forward_pre_hook(capture):
        model(**arguments)
    return captured[0].flatten(0, 1)
