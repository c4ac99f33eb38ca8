"""Generation through vLLM servers. Rank 0 keeps their weights current, and every rank samples from them."""

import secrets
import shutil
import weakref
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

import httpx2
import torch
from safetensors import SafetensorError
from torch import Tensor

from llmrl.distributed.ranks import Ranks
from llmrl.engines.protocol import Sampling
from llmrl.engines.vllm.agreement import Agreement, tolerance
from llmrl.engines.vllm.client import base_url
from llmrl.engines.vllm.fleet import Fleet
from llmrl.engines.vllm.rollout import VllmRollout
from llmrl.engines.vllm.server import FAREWELL_SECONDS, Server, Settings, Snapshot
from llmrl.engines.vllm.weights import adapter_rank, gather_weights, write_adapter, write_empty, write_full
from llmrl.errors import RunError, UsageError
from llmrl.models.network import Network
from llmrl.seeds import derive_seed
from llmrl.types import Episode, Tokens

_OURS = "llmrl-"
_PROBE_TEXTS, _PROBE_TOKENS = 3, 32


@dataclass(frozen=True)
class VllmSettings:
    vllm_server_base_url: str | list[str]
    vllm_server_timeout: float
    vllm_weights_dir: str | None
    output_dir: str
    temperature: float
    max_staleness: int


async def _check_settings(server: Server, own: VllmSettings, adapter_rank: int | None) -> Settings:
    settings, temperature, missing = await server.settings(), own.temperature, []
    # vLLM's default reports log-probabilities before the temperature.
    if settings.logprobs_mode != "processed_logprobs" and (settings.logprobs_mode, temperature) != ("raw_logprobs", 1):
        missing.append("--logprobs-mode processed_logprobs")
    if adapter_rank and settings.max_lora_rank is None:
        missing += ["--enable-lora", "VLLM_ALLOW_RUNTIME_LORA_UPDATING=1"]
    if adapter_rank and adapter_rank > (settings.max_lora_rank or adapter_rank):
        missing.append(f"a --max-lora-rank of at least {adapter_rank}")
    # With fewer, a new adapter's requests would wait until the old one's have all ended.
    if adapter_rank and own.max_staleness >= max(settings.max_loras, 1):
        missing.append(f"a --max-loras of at least {own.max_staleness + 1}")
    if missing:
        raise UsageError(f"Restart the vLLM server at {server.url} with {' and '.join(missing)}.")
    if adapter_rank and (await server.label()).startswith(_OURS):
        raise UsageError(
            f"The vLLM server at {server.url} holds an earlier run's weights, not this adapter's base. Restart it."
        )
    return settings


def _withdraw(urls: Sequence[str], adapter: Snapshot) -> None:
    for url in urls:
        # The garbage collector may call this on the event loop's own thread, so it cannot wait for that loop.
        with suppress(httpx2.HTTPError):
            body = {"lora_name": adapter.name}
            httpx2.post(f"{url}/v1/unload_lora_adapter", json=body, timeout=FAREWELL_SECONDS, trust_env=False)
    shutil.rmtree(adapter.folder, ignore_errors=True)


class VllmEngine:
    """Every rank must build it, and call `load_weights`, at the same point."""

    is_local = False

    def __init__(
        self,
        settings: VllmSettings,
        ranks: Ranks,
        model: Any,
        policy: Network,
        score: Callable[[Sequence[Episode]], list[Tensor]],
    ) -> None:
        """`score` gives the trainer's own log-probabilities."""
        given, self._score = settings.vllm_server_base_url, score
        self._urls = list(dict.fromkeys(map(base_url, [given] if isinstance(given, str) else given)))
        self._timeout, self._ranks, self._model, self._policy = settings.vllm_server_timeout, ranks, model, policy
        output_dir = Path(settings.output_dir).expanduser().absolute()
        self._root = Path(settings.vllm_weights_dir or output_dir / "vllm_weights").expanduser().absolute()
        # A resumed run knows what a killed one left behind, and other runs' files are not touched.
        self._prefix = f"{_OURS}{derive_seed(str(output_dir)):016x}-"
        self._names = map(f"{self._prefix}{secrets.token_hex(6)}-{{}}".format, count())

        lora_rank = adapter_rank(model)
        self._is_adapter = lora_rank is not None
        served = self._on_servers(lambda server: _check_settings(server, settings, lora_rank))
        self.context = min(each.context for each in served.values())
        dtypes = {getattr(torch, each.dtype) for each in served.values()}
        self.reports_tempered = all(each.logprobs_mode == "processed_logprobs" for each in served.values())
        self._dtype = dtypes.pop() if len(dtypes) == 1 else policy.dtype
        quantized = getattr(policy.model, "is_quantized", False)
        self._agreement = Agreement({url: tolerance(each, policy.dtype, quantized) for url, each in served.items()})
        self._probe: list[Tokens] = []
        self._snapshot: Snapshot | None = None
        self._max_staleness = settings.max_staleness
        self._withdrawals: deque[Callable[[], Any]] = deque()  # on rank 0, one for each adapter on the servers

    def _connect(self) -> Fleet:
        return Fleet(self._urls, self._timeout)

    def _on_servers[T](self, work: Callable[[Server], Awaitable[T]]) -> dict[str, T]:
        def on_each() -> dict[str, T]:
            with closing(self._connect()) as fleet:
                return fleet.each(work)

        return self._ranks.on_main(on_each)

    def start(self, sampling: Sampling) -> VllmRollout:
        return VllmRollout(self._connect(), self._newest, sampling, self.context, self._ranks.rank)

    def _newest(self) -> Snapshot:
        if self._snapshot is None:
            raise RunError("The vLLM servers do not hold the policy yet. Call load_weights first.")
        return self._snapshot

    def free_memory(self) -> None:
        """The servers' memory is their own."""

    def load_weights(self) -> None:
        """A rollout may be under way. It goes on with the old adapter, or waits while full weights are replaced."""
        snapshot = self._ranks.on_main(self._clear_for_next)
        try:
            self._publish(snapshot)
        finally:
            # vLLM reads an adapter again whenever others have pushed it out of memory, so that has to stay.
            if self._ranks.is_main and not snapshot.is_adapter:
                shutil.rmtree(snapshot.folder, ignore_errors=True)
        # Beside replies under way, scores would not repeat, and asking for them crashes a CPU server that has LoRA on.
        if self._snapshot is None or not self._max_staleness:
            self._compare_scores(snapshot)
        self._snapshot = snapshot

    def _compare_scores(self, snapshot: Snapshot) -> None:
        self._probe = self._probe or self._sample_probe(snapshot)

        async def score(server: Server) -> list[list[float]]:
            # One text at a time, since a batch that formed differently would round differently.
            scores = [await server.score(snapshot, text) for text in self._probe]
            await server.confirm(snapshot)
            return scores

        served = self._on_servers(score)
        self._agreement.check({url: torch.tensor(scores) for url, scores in served.items()}, self._score_probe)

    def _clear_for_next(self) -> Snapshot:
        # Requests under way may still use the adapters of the last `max_staleness` steps.
        while len(self._withdrawals) > self._max_staleness:
            self._withdrawals.popleft()()
        snapshot = Snapshot(self._root / next(self._names), self._is_adapter)
        for folder in self._root.glob(f"{self._prefix}*"):
            if self._is_leftover(folder.name, snapshot):
                shutil.rmtree(folder, ignore_errors=True)
        if snapshot.is_adapter:
            self._withdrawals.append(weakref.finalize(self, _withdraw, self._urls, snapshot))
        return snapshot

    def _is_leftover(self, name: str, snapshot: Snapshot) -> bool:
        return name.startswith(self._prefix) and not snapshot.is_of_the_same_run(name)

    def _publish(self, snapshot: Snapshot) -> None:
        if not snapshot.is_adapter and not self._probe:
            self._write(lambda: write_empty(snapshot.folder))
            self._on_servers(lambda server: server.check_reads(snapshot.folder))
        weights = gather_weights(self._policy, self._dtype, adapter=snapshot.is_adapter, keep=self._ranks.is_main)
        write = write_adapter if snapshot.is_adapter else write_full
        self._write(lambda: write(snapshot.folder, self._model, weights))
        weights.clear()

        async def load(server: Server) -> None:
            # A new label would hide that replies under way have come from a restarted server.
            if self._max_staleness and self._snapshot and not snapshot.is_adapter:
                await server.require(self._snapshot)
            for name in await server.adapters():
                if self._is_leftover(name, snapshot):
                    await server.unload(name)
            await server.load(snapshot)

        self._on_servers(load)

    def _write(self, write: Callable[[], None]) -> None:
        def explained() -> None:
            try:
                write()
            except (OSError, SafetensorError) as error:
                raise RunError(
                    f"Cannot write weights for vLLM in {self._root} ({error}). Free some space, or set "
                    "vllm_weights_dir to another folder."
                ) from error

        self._ranks.on_main(explained)

    def _sample_probe(self, snapshot: Snapshot) -> list[Tokens]:
        """The model's own words, where rounding is as it will be in training. On unlikely text it is larger."""
        vocabulary = self._policy.config.vocab_size
        length = min(_PROBE_TOKENS, self.context - 2, (self._policy.traits.context or self.context) - 1)

        async def text(seed: int, server: Server) -> Tokens:
            start = (derive_seed(seed) % min(vocabulary, 1000),)
            return (*start, *(token for token, _ in await server.generate(snapshot, start, length, seed)))

        def sample() -> list[Tokens]:
            with closing(self._connect()) as fleet:
                calls = [fleet.start(partial(text, seed), fleet.servers[0]) for seed in range(_PROBE_TEXTS)]
                return [call.result() for call in calls]

        texts = self._ranks.on_main(sample)
        if max(map(max, texts)) >= vocabulary:
            raise RunError(
                f"The vLLM server at {self._urls[0]} has a larger vocabulary than the trainer's model. Restart it on "
                "the model that is being trained."
            )
        return [text[: min(map(len, texts))] for text in texts]

    def _score_probe(self) -> Tensor:
        episodes = [Episode(text[:1], text[1:], tuple(range(len(text) - 1)), (), [], "length") for text in self._probe]
        return torch.stack(self._score(episodes))
