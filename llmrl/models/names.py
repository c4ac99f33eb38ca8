"""Weights' names, with and without the layers that peft wraps around them."""

import re

PEFT_PREFIX = "base_model.model."
_WRAPPERS = re.compile(r"\.(base_layer|original_module|token_adapter|modules_to_save\.[^.]+)(?=\.)")


def plain_name(name: str) -> str:
    """As in the model without an adapter: `q_proj.base_layer.weight` becomes `q_proj.weight`."""
    return _WRAPPERS.sub("", name.removeprefix(PEFT_PREFIX))
