"""Tries replayed decoding against the portable path, before the first rollout relies on it."""

from collections.abc import Callable
from contextlib import closing

import torch
from torch import Tensor

from llmrl.engines.builtin.graphs import Recorder
from llmrl.engines.protocol import Request, Rollout, Sampling
from llmrl.models.fallback import passes_check
from llmrl.models.network import Network
from llmrl.models.probe import agree, probe_tokens

_GREEDY = Sampling(0.0, 0, 1.0, frozenset(), (), str)


def replay_works(network: Network, record: Recorder, start: Callable[[Sampling, Recorder | None], Rollout]) -> bool:
    def agrees() -> bool:
        if any(type(module).__name__.endswith("Experts") for module in network.model.modules()):
            raise NotImplementedError("which experts run changes from token to token")
        actual, expected = (_probe(network, start(_GREEDY, each)) for each in (record, None))
        return all(agree(*pair, network.dtype) for pair in zip(actual, expected, strict=True))

    return passes_check("CUDA graphs for decoding", agrees)


def _probe(network: Network, rollout: Rollout) -> list[Tensor]:
    """Each step's hidden states along fixed texts. Two rows share a prompt, and each in turn sits a step out."""
    tokens = probe_tokens(network.model, 24).tolist()
    texts = [tokens[:9], tokens[:4] + tokens[9:14], tokens[14:]]
    states: list[Tensor] = []
    forward = network.model.get_output_embeddings().register_forward_pre_hook
    # The head is also called inside every forward pass, with a batch dimension.
    with closing(rollout), forward(lambda _, inputs: states.extend(inputs) if inputs[0].dim() == 2 else None):
        for step in range(6):
            for key, text in enumerate(texts):
                if step != key + 1:
                    rollout.submit(Request(key, tuple(text[: len(text) - 5 + step]), 1, 0, len(text) + 1))
            rollout.step()
    return list(torch.cat(states))
