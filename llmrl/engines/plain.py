"""The engine for models that cannot be packed: transformers' own `generate`, with our sampler choosing the tokens."""

from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache, GenerationConfig

from llmrl.engines.drawing import Draft, extend
from llmrl.engines.in_process import InProcessEngine
from llmrl.engines.protocol import Reply, Request, Rollout, Sampling
from llmrl.models.fallback import passes_check
from llmrl.models.hardware import working_memory
from llmrl.models.network import Network
from llmrl.models.probe import agree, probe_tokens
from llmrl.models.trunk import hidden_states
from llmrl.models.vision.sight import plain_path_refusal


class PlainEngine(InProcessEngine):
    def __init__(self, view: Network, device: torch.device, max_cache_tokens: int | None) -> None:
        self._network, self.model = view, view.model
        self.model.generation_config = GenerationConfig()
        self.context, self.traits = view.traits.context, view.traits
        super().__init__(view, device)
        token_bytes = 2 * view.config.num_hidden_layers * view.config.hidden_size * view.dtype.itemsize
        self.max_tokens = max_cache_tokens or working_memory(device) // token_bytes
        # In a decode step, transformers' RWKV mixes up the states of a batch's rows.
        self.max_rows = 1 if view.config.model_type == "rwkv" else 256
        # Without `layer_types`, transformers' cache obeys any window in the config, even one that the model ignores.
        has_window = any(getattr(view.config, name, None) for name in ("sliding_window", "attention_chunk_size"))
        self._keeps_all_keys = has_window and getattr(view.config, "layer_types", None) is None

    def start(self, sampling: Sampling) -> PlainRollout:
        return PlainRollout(self, sampling)

    @torch.no_grad()
    def generate(self, prompts: list[tuple[int, ...]], max_new_tokens: int, **arguments: Any) -> Any:
        width = max(map(len, prompts))
        ids = torch.tensor([(0,) * (width - len(prompt)) + prompt for prompt in prompts], device=self.model.device)
        mask = torch.tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts], device=ids.device)
        if self._keeps_all_keys:
            arguments["cache"] = DynamicCache()
        return self.model.generate(
            input_ids=ids, attention_mask=mask, do_sample=False, max_new_tokens=max_new_tokens, **arguments
        )

    @torch.no_grad()
    def logits_after(self, texts: list[tuple[int, ...]]) -> Tensor:
        """From a whole pass, as the trainer makes it."""
        width = max(map(len, texts))
        ids = torch.tensor([text + (0,) * (width - len(text)) for text in texts], device=self.model.device)
        lasts = [row * width + len(text) - 1 for row, text in enumerate(texts)]
        return self._network.logits(hidden_states(self.model, ids)[lasts])

    def _generate_agrees(self, *lengths: int) -> bool:
        """With a whole pass, a few tokens after the first of a batch of prompts of these lengths.

        Such trials wait for a rollout: a sharded policy is not whole before.
        """

        def agrees(tokens: Tensor) -> bool:
            prompts = [tuple(prompt.tolist()) for prompt in tokens.split(lengths)]
            output = self.generate(prompts, 3, output_logits=True, return_dict_in_generate=True)
            (expected,) = self.logits_after([(*prompts[0], *output.sequences[0, -3:-1].tolist())])
            actual = output.logits[-1][0]
            return agree(actual - actual.mean(), expected - expected.mean(), self.traits.dtype)

        # Rounding may send a token to other experts, but not in every try.
        return any(map(agrees, probe_tokens(self.model, 3 * sum(lengths)).chunk(3)))

    @cached_property
    def uses_cache(self) -> bool:
        """`generate` numbers some models' positions otherwise than their own pass does."""
        return passes_check("transformers' generate", partial(self._generate_agrees, 3))

    @cached_property
    def pads(self) -> bool:
        """Left padding gets into the state of some recurrent layers, and past some models' masks."""
        return not self.traits.position_switch and (not self.uses_cache or self._generate_agrees(2, 12))


class PlainRollout(Rollout):
    def __init__(self, engine: PlainEngine, sampling: Sampling) -> None:
        self._engine, self._sampling = engine, sampling
        self._waiting: list[Request] = []

    @property
    def busy(self) -> bool:
        return bool(self._waiting)

    def submit(self, request: Request) -> None:
        if request.pictures:
            raise plain_path_refusal(self._engine.traits)
        self._waiting.append(request)

    def release(self, key: int) -> None:
        """Nothing is kept between turns."""

    def unfinished(self) -> list[Request]:
        """A reply is written in one step, so none has begun."""
        return list(self._waiting)

    def close(self) -> None:
        self._waiting.clear()

    def _next_batch(self) -> list[Request]:
        self._waiting.sort(key=lambda request: len(request.ids))
        longest = self._waiting[-1]
        rows = min(max(self._engine.max_tokens // (len(longest.ids) + longest.max_tokens), 1), self._engine.max_rows)
        batch = [self._waiting.pop()]
        while self._waiting and len(batch) < rows:
            request = self._waiting[-1]
            # A finished row goes on being fed, and must not run off the end of the position table.
            fits = len(longest.ids) + request.max_tokens <= (self._engine.context or float("inf"))
            if not fits or not (self._engine.pads or len(request.ids) == len(longest.ids)):
                break
            batch.append(self._waiting.pop())
        return batch

    def step(self) -> list[Reply]:
        batch = self._next_batch()
        try:
            return self._write(batch) if self._engine.uses_cache else self._write_in_whole_passes(batch)
        except torch.OutOfMemoryError:
            if len(batch) == 1:
                raise
        self._engine.max_tokens = len(batch) // 2 * (len(batch[0].ids) + batch[0].max_tokens)
        self._waiting += batch
        return []

    def _write_in_whole_passes(self, batch: list[Request]) -> list[Reply]:
        drafts, replies = list(map(Draft, batch)), []
        while drafts := [draft for draft in drafts if draft.finish is None]:
            logits = self._engine.logits_after([(*draft.request.ids, *draft.ids) for draft in drafts])
            replies += extend(drafts, logits, self._sampling)
        return replies

    def _write(self, batch: list[Request]) -> list[Reply]:
        unfinished = {row: Draft(request) for row, request in enumerate(batch)}
        replies: dict[int, Reply] = {}

        def choose(ids: Tensor, logits: Tensor) -> Tensor:
            finished = extend(list(unfinished.values()), logits[list(unfinished)], self._sampling)
            replies.update((reply.key, reply) for reply in finished)
            forced = torch.zeros_like(logits)
            forced[list(unfinished), [draft.ids[-1] for draft in unfinished.values()]] = 1
            for row in [row for row in unfinished if batch[row].key in replies]:
                del unfinished[row]
            return forced

        def done(ids: Tensor, logits: Tensor, **others: Any) -> Tensor:
            return torch.full((len(batch),), not unfinished, device=ids.device)

        generate = partial(self._engine.generate, logits_processor=[choose], stopping_criteria=[done])
        texts, longest = [request.ids for request in batch], max(request.max_tokens for request in batch)
        switch = self._engine.traits.position_switch
        # Past the switch, all cached keys are out of date. Such a model's rows are equally long.
        if switch and 0 < (early := switch + 1 - len(texts[0])) < longest:
            texts, longest = [*map(tuple, generate(texts, early).tolist())], longest - early
        if unfinished:
            generate(texts, longest)
        return list(replies.values())
