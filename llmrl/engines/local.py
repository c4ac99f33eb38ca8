"""Chooses the engine that samples in this process."""

from collections.abc import Mapping

import torch
from torch import nn

from llmrl.engines.builtin.engine import BuiltinEngine
from llmrl.engines.plain import PlainEngine
from llmrl.engines.protocol import Engine
from llmrl.models.hub_kernels import choose_hub_kernels
from llmrl.models.network import Network, rebuild


def local_engine(
    policy: Network,
    max_cache_tokens: int | None,
    device: torch.device,
    weights: Mapping[str, nn.Parameter] | None = None,
) -> Engine:
    """An engine with modules of its own around `weights` or the policy's, which are on `device` whenever it runs."""
    view = Network(rebuild(policy.model, (weights or {}).get), policy.traits, policy.sight)
    choose_hub_kernels(view.model, for_training=False)
    engine = (PlainEngine if policy.traits.plain_reason else BuiltinEngine)(view, device, max_cache_tokens)
    view.move_buffers(device)
    return engine
