"""Prompts in, episodes out."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from llmrl.chat import ChatFormat
from llmrl.config.training import Precision
from llmrl.data.tasks import TaskReader
from llmrl.engines.builtin.engine import BuiltinEngine
from llmrl.engines.plain import PlainEngine
from llmrl.engines.protocol import Engine
from llmrl.errors import UsageError
from llmrl.models.hardware import compute_dtype, default_device, reuse_freed_memory
from llmrl.models.loading import ModelSource, without_wrapper
from llmrl.models.network import Network, rebuild
from llmrl.rollout.sampler import Sampler
from llmrl.seeds import derive_seed
from llmrl.types import Episode, Prompt


def local_engine(policy: Network, max_cache_tokens: int | None, device: torch.device) -> Engine:
    """An engine with modules of its own around the policy's weights, which are on `device` whenever it runs."""
    view = Network(rebuild(policy.model, lambda name, weight: weight), policy.traits)
    engine = (PlainEngine if policy.traits.plain_reason else BuiltinEngine)(view, device, max_cache_tokens)
    view.move_buffers(device)
    return engine


class RolloutGenerator:
    """Samples from a hub name, a folder or a loaded model, ignoring its generation config's sampling settings."""

    def __init__(
        self,
        model: Any,
        processing_class: Any = None,
        *,
        precision: Precision = "auto",
        max_cache_tokens: int | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        model_init_kwargs: Mapping[str, Any] | None = None,
        max_length: int | None = None,
    ) -> None:
        """`max_length`, the longest sequence to come, lets a model with longrope take the packed path."""
        source = ModelSource(model, model_init_kwargs)
        self._chat = ChatFormat(source.tokenizer(processing_class), chat_template_kwargs)
        device = default_device()
        dtype = compute_dtype(precision, device)
        reuse_freed_memory(device)
        self.model = source.load(dtype, device)
        self._network = Network.of(without_wrapper(self.model), dtype, max_length)
        self.sampler = Sampler(
            local_engine(self._network, max_cache_tokens, device),
            self._chat,
            self._chat.stop_ids(self.model),
            self._network.traits.context,
        )

    def sync_weights(self) -> None:
        """Call this after changing the model's weights."""
        for own, current in zip(self._network.model.parameters(), self.model.parameters(), strict=True):
            own.data.copy_(current.data)
        self.sampler.engine.sync_weights()

    def generate(
        self,
        prompts: Sequence[Prompt],
        *,
        num_generations: int = 1,
        max_completion_length: int = 256,
        temperature: float = 1.0,
        top_k: int = 0,
        top_p: float = 1.0,
        stop_strings: Sequence[str] | None = None,
        seed: int = 0,
    ) -> list[list[Episode]]:
        """`num_generations` episodes for each prompt, which is text or a list of messages. Temperature 0 is greedy."""
        if isinstance(prompts, str) or isinstance(stop_strings, str):
            raise UsageError("prompts and stop_strings are lists. Put a single one in brackets.")
        if min(num_generations, max_completion_length) < 1 or min(temperature, top_k) < 0 or not 0 < top_p <= 1:
            raise UsageError(
                "num_generations and max_completion_length must be at least 1, temperature and top_k at least 0, "
                "and top_p in (0, 1]."
            )
        reader = TaskReader("prompts", self._chat, self._network.traits.context, max_completion_length)
        tasks = reader.read([(row, {"prompt": prompt}) for row, prompt in enumerate(prompts, 1)])
        return self.sampler.sample(
            tasks,
            [derive_seed(seed, task.row) for task in tasks],
            num_generations=num_generations,
            max_completion_length=max_completion_length,
            temperature=temperature,
            top_k=top_k,
            top_p=top_p,
            stop_strings=stop_strings,
        )
