"""The endpoints of a stock vLLM server that training needs, in vLLM 0.32 to 0.36."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from llmrl.engines.protocol import Sampling
from llmrl.engines.vllm.client import Client, Refusal
from llmrl.errors import RunError, UsageError
from llmrl.types import Tokens

FAREWELL_SECONDS = 2.0  # for a call on the way out, to a server that may be gone
_MAX_STOP_STRINGS = 4
# vLLM takes any of these that a request leaves out from the checkpoint's generation config or its own flags.
_NEUTRAL = {
    "temperature": 1.0,
    "top_k": 0,
    "top_p": 1.0,
    "min_p": 0.0,
    "repetition_penalty": 1.0,
    "presence_penalty": 0.0,
    "frequency_penalty": 0.0,
    "watermarking": False,
    "ignore_eos": True,  # only the stop ids that we send end a reply
}


@dataclass(frozen=True)
class Settings:
    """How a server was started."""

    dtype: str  # as in "bfloat16"
    quantized: bool
    context: int
    logprobs_mode: str
    max_lora_rank: int | None  # None where it cannot load adapters
    max_loras: int  # in one batch


@dataclass(frozen=True)
class Snapshot:
    """The weights of one sync. No name is used twice, so asking for them by name cannot bring older ones."""

    folder: Path
    is_adapter: bool

    @property
    def name(self) -> str:
        return self.folder.name

    def is_of_the_same_run(self, label: str) -> bool:
        """The names of one engine's snapshots differ only in their last part."""
        return label.rpartition("-")[0] == self.name.rpartition("-")[0]


class Server:
    def __init__(self, client: Client) -> None:
        self._client, self.url = client, client.url
        self._is_unconfirmed = False  # whether full weights gave an answer that did not name them

    async def _ask[T](self, path: str, body: dict[str, Any] | None, read: Callable[[Any], T]) -> T:
        answer = await self._client.call(path, body)
        try:
            return read(answer)
        except (LookupError, TypeError, ValueError) as error:
            raise RunError(
                f"The server at {self.url} does not answer {path} as vLLM 0.32 to 0.36 do: {str(answer)[:200]!r}"
            ) from error

    async def settings(self) -> Settings:
        def read(info: Any) -> Settings:
            model, lora = info["vllm_config"]["model_config"], info["vllm_config"]["lora_config"]
            loads_adapters = lora and info["vllm_env"]["VLLM_ALLOW_RUNTIME_LORA_UPDATING"]
            return Settings(
                model["dtype"].removeprefix("torch."),
                model["quantization"] is not None,
                model["max_model_len"],
                model["logprobs_mode"],
                lora["max_lora_rank"] if loads_adapters else None,
                lora["max_loras"] if loads_adapters else 0,
            )

        return await self._ask_development("/server_info?config_format=json", read)

    async def label(self) -> str:
        """Names the full weights that the server holds. vLLM keeps this for us, and forgets it on a restart."""
        return await self._ask_development("/weight_info", lambda answer: answer["weight_version"])

    async def _ask_development[T](self, path: str, read: Callable[[Any], T]) -> T:
        try:
            return await self._ask(path, None, read)
        except Refusal as refusal:
            if refusal.status != 404:
                raise
            raise UsageError(
                f"The server at {self.url} has no {path}. Start vLLM 0.32 or later with VLLM_SERVER_DEV_MODE=1."
            ) from refusal

    async def _complete[T](self, snapshot: Snapshot, body: dict[str, Any], read: Callable[[Any], T]) -> T:
        """Fails unless the answer came from this run's weights, as far as the answer tells. See `confirm`."""

        def read_choice(answer: Any) -> tuple[T, list[str]]:
            choice = answer["choices"][0]
            return read(choice), [span["version"] for span in choice.get("weight_versions") or ()]

        weights = {"model": snapshot.name} if snapshot.is_adapter else {"model": None, "return_weight_versions": True}
        try:
            result, labels = await self._ask("/v1/completions", {**weights, **_NEUTRAL, **body}, read_choice)
        except Refusal as refusal:
            if refusal.status == 404:
                raise self._lost() from refusal
            raise
        if not snapshot.is_adapter:
            if not all(map(snapshot.is_of_the_same_run, labels)):
                raise self._lost()
            self._is_unconfirmed |= not labels
        return result

    async def confirm(self, snapshot: Snapshot) -> None:
        """One question covers all the answers so far that did not name their weights, as those of vLLM 0.32 do not."""
        if self._is_unconfirmed:
            self._is_unconfirmed = False
            await self.require(snapshot)

    async def require(self, snapshot: Snapshot) -> None:
        """Fails unless the server holds these full weights."""
        if await self.label() != snapshot.name:
            raise self._lost()

    def _lost(self) -> RunError:
        return RunError(
            f"The vLLM server at {self.url} no longer holds this run's weights: it was restarted, or another run "
            "is using it. Give each run its own servers, and resume."
        )

    async def generate(
        self, snapshot: Snapshot, ids: Tokens, max_tokens: int, seed: int, sampling: Sampling | None = None
    ) -> list[tuple[int, float]]:
        """At least one token, each with its log-probability. Without `sampling`, at temperature 1 and with no stops."""
        body = {"prompt": ids, "max_tokens": max_tokens, "seed": seed, "logprobs": 0, "return_token_ids": True}
        if sampling is not None:
            body |= {
                "temperature": sampling.temperature,
                "top_k": sampling.top_k,
                "top_p": sampling.top_p,
                "stop_token_ids": sorted(sampling.stop_ids),
                "stop": sampling.stop_strings[:_MAX_STOP_STRINGS],
                "skip_special_tokens": False,  # stop strings may hold them
                "spaces_between_special_tokens": False,
            }

        def read(choice: Any) -> list[tuple[int, float]]:
            return list(zip(choice["token_ids"], map(float, choice["logprobs"]["token_logprobs"]), strict=True))

        if not (tokens := await self._complete(snapshot, body, read)):
            raise RunError(f"The vLLM server at {self.url} dropped a request without a token. See its log.")
        return tokens

    async def score(self, snapshot: Snapshot, ids: Tokens) -> list[float]:
        """Log-probabilities of all tokens but the first, at temperature 1."""

        def read(choice: Any) -> list[float]:
            pairs = zip(ids[1:], choice["prompt_logprobs"][1:], strict=True)
            return [float(entries[str(token)]["logprob"]) for token, entries in pairs]

        return await self._complete(snapshot, {"prompt": ids, "max_tokens": 1, "prompt_logprobs": 0}, read)

    async def load(self, snapshot: Snapshot) -> None:
        """No cached prefix outlives its weights: a pause clears them, and an adapter's are kept under its name."""
        await (self._load_adapter if snapshot.is_adapter else self._load_in_full)(snapshot)

    async def _load_adapter(self, snapshot: Snapshot) -> None:
        try:
            await self._client.call(
                "/v1/load_lora_adapter", {"lora_name": snapshot.name, "lora_path": str(snapshot.folder)}
            )
        except Refusal as refusal:
            if refusal.status == 404:
                raise self._unshared(snapshot.folder, refusal) from refusal
            # A second try is refused if the first one worked and only its answer was lost.
            if snapshot.name not in await self.adapters():
                raise

    async def _load_in_full(self, snapshot: Snapshot) -> None:
        async with self._paused():
            # The label goes first, so that no adapter is ever put on weights that were half replaced.
            await self._client.call("/update_weight_version", {"new_version": snapshot.name})
            try:
                await self._reload(weights_path=str(snapshot.folder))
            except Refusal as refusal:
                raise RunError(
                    f"The vLLM server at {self.url} cannot load this model's weights. Restart it on the model that "
                    f"is being trained. ({refusal.reason})"
                ) from refusal

    @asynccontextmanager
    async def _paused(self) -> AsyncIterator[None]:
        """Requests keep their tokens, and are prefilled again. On a GPU, a reload borrows the cleared cache's room."""
        try:
            await self._client.call("/pause?mode=keep&clear_cache=true", {})
            yield
        except BaseException:
            with suppress(RunError, TimeoutError):
                await asyncio.wait_for(self._client.call("/resume", {}), FAREWELL_SECONDS)
            raise
        await self._client.call("/resume", {})

    async def check_reads(self, folder: Path) -> None:
        """`folder` holds a weights file with no tensors. A failed reload in checkpoint format would kill the server."""
        try:
            await self._reload(weights_path=str(folder), is_checkpoint_format=False)
        except Refusal as refusal:
            raise self._unshared(folder, refusal) from refusal

    async def _reload(self, **arguments: Any) -> None:
        await self._client.call("/collective_rpc", {"method": "reload_weights", "kwargs": arguments})

    def _unshared(self, folder: Path, refusal: Refusal) -> UsageError:
        return UsageError(
            f"The vLLM server at {self.url} cannot read {folder.parent}. Set vllm_weights_dir to a folder that it "
            f"sees under the same path. ({refusal.reason})"
        )

    async def adapters(self) -> list[str]:
        return await self._ask(
            "/v1/models", None, lambda answer: [card["id"] for card in answer["data"] if card["parent"]]
        )

    async def unload(self, adapter: str) -> None:
        try:
            await self._client.call("/v1/unload_lora_adapter", {"lora_name": adapter})
        except Refusal as refusal:
            if refusal.status != 404:
                raise
