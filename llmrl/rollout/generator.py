"""Prompts in, episodes out."""

from collections.abc import Mapping, Sequence
from typing import Any

from llmrl.chat import ChatFormat
from llmrl.config.training import Precision
from llmrl.data.tasks import TaskReader
from llmrl.engines.local import local_engine
from llmrl.models.cpu import tune_cpu
from llmrl.models.hardware import compute_dtype, default_device
from llmrl.models.loading import ModelSource, without_wrapper
from llmrl.models.network import Network
from llmrl.rollout.sampler import RolloutSettings, Sampler
from llmrl.seeds import derive_seed
from llmrl.types import Episode, Prompt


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
        image_processor_kwargs: Mapping[str, Any] | None = None,
        max_length: int | None = None,
    ) -> None:
        """`max_length`, the longest sequence to come, lets a model with longrope take the packed path."""
        source = model if isinstance(model, ModelSource) else ModelSource(model, model_init_kwargs)
        tokenizer = source.tokenizer(processing_class)
        processor = source.processor(processing_class, image_processor_kwargs)
        self._chat = ChatFormat(tokenizer, chat_template_kwargs, processor)
        device = default_device()
        dtype = compute_dtype(precision, device)
        tune_cpu(device)
        self.model = source.load(dtype, device)
        self._network = Network.of(without_wrapper(self.model), dtype, max_length)
        engine = local_engine(self._network, max_cache_tokens, device)
        self.sampler = Sampler(engine, self._chat, self.model, self._network.traits.context)

    def sync_weights(self) -> None:
        """Call this after changing the model's weights."""
        for own, current in zip(self._network.model.parameters(), self.model.parameters(), strict=True):
            own.data.copy_(current.data)
        if self._network.sight:
            self._network.sight.forget()
        self.sampler.engine.load_weights()

    def generate(
        self,
        prompts: Sequence[Prompt | Mapping[str, Any]],
        *,
        num_generations: int = 1,
        max_completion_length: int = 256,
        temperature: float = 1.0,
        top_k: int = 0,
        top_p: float = 1.0,
        stop_strings: Sequence[str] | None = None,
        seed: int = 0,
    ) -> list[list[Episode]]:
        """`num_generations` episodes for each prompt, which is text, messages or a row. Temperature 0 is greedy."""
        settings = RolloutSettings(num_generations, max_completion_length, temperature, top_k, top_p, stop_strings)
        reader = TaskReader("prompts", self._chat, self._network.traits.context, max_completion_length)
        tasks = reader.read_prompts(prompts)
        return self.sampler.sample(tasks, [derive_seed(seed, task.row) for task in tasks], settings)
