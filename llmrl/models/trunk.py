"""Runs a model up to its output head."""

from typing import Any

from torch import Tensor, nn

from llmrl.models.attention.interface import Layout


def hidden_states(model: Any, input_ids: Tensor, layout: Layout | None = None) -> Tensor:
    """What the output head would read, [rows x tokens, width], without computing any logits."""
    arguments: dict[str, Any] = {"input_ids": input_ids, "use_cache": False}
    if layout is not None:
        arguments.update(position_ids=layout.positions[None], layout=layout)
    head = model.get_output_embeddings()
    if head is None:
        return model(**arguments).last_hidden_state.flatten(0, 1)

    captured = []

    def capture(module: nn.Module, inputs: tuple[Tensor, ...]) -> Tensor:
        captured.append(inputs[0])
        return inputs[0][:, :0].detach()

    with head.register_forward_pre_hook(capture):
        model(**arguments)
    return captured[0].flatten(0, 1)
