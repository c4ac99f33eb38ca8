"""The endpoints of a stock vLLM server that training needs, as of vLLM 0.32."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from llmrl.engines.protocol import Sampling
from llmrl.engines.vllm.client import Client, Refusal, attempts
from llmrl.errors import RunError, UsageError
from llmrl.types import Tokens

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


@dataclass(frozen=True)
class Snapshot:
    """The weights of one sync. No name is used twice, so asking for them by name cannot bring older ones."""

    folder: Path
    is_adapter: bool

    @property
    def name(self) -> str:
        return self.folder.name


class Server:
    def __init__(self, client: Client) -> None:
        self._client, self.url = client, client.url

    async def _ask[T](self, path: str, body: dict[str, Any] | None, read: Callable[[Any], T]) -> T:
        answer = await self._client.call(path, body)
        try:
            return read(answer)
        except (LookupError, TypeError, ValueError) as error:
            raise RunError(
                f"The server at {self.url} does not answer {path} as vLLM 0.32 does: {str(answer)[:200]!r}"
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
        """Fails unless the answer came from `snapshot`."""
        lost = RunError(
            f"The vLLM server at {self.url} no longer holds this run's weights: it was restarted, or another run "
            "is using it. Give each run its own servers, and resume."
        )
        body = {"model": snapshot.name if snapshot.is_adapter else None, **_NEUTRAL, **body}
        try:
            result = await self._ask("/v1/completions", body, lambda answer: read(answer["choices"][0]))
        except Refusal as refusal:
            if refusal.status == 404:
                raise lost from refusal
            raise
        if not snapshot.is_adapter and await self.label() != snapshot.name:
            raise lost
        return result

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
        await (self._load_adapter if snapshot.is_adapter else self._load_in_full)(snapshot)
        async for _ in attempts():
            # This fails while requests hold blocks, as those that we have just hung up on may.
            if await self._ask("/reset_prefix_cache", {}, lambda answer: answer["success"]):
                return
        raise RunError(f"The vLLM server at {self.url} cannot reset its prefix cache. Stop its other clients.")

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
        await self._client.call("/update_weight_version", {"new_version": f"{snapshot.name}-loading"})
        try:
            await self._reload(weights_path=str(snapshot.folder))
        except Refusal as refusal:
            raise RunError(
                f"The vLLM server at {self.url} cannot load this model's weights. Restart it on the model that "
                f"is being trained. ({refusal.reason})"
            ) from refusal
        await self._client.call("/update_weight_version", {"new_version": snapshot.name})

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
