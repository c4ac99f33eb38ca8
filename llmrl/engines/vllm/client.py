"""JSON over HTTP to one address, with bounded waits and retries."""

import asyncio
from collections.abc import AsyncIterator, Mapping
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

import httpx2

from llmrl.errors import RunError, UsageError

RETRY_PAUSES = (0.5, 1.0, 2.0, 4.0)
_CONNECT_SECONDS = 10.0
_PASSING_STATUSES = (429, 502, 503, 504)


class Refusal(RunError):
    """The server answered, with an error."""

    def __init__(self, url: str, path: str, status: int, reason: str) -> None:
        super().__init__(f"The vLLM server at {url} answered {path} with status {status}: {reason}")
        self.status, self.reason = status, reason


def base_url(given: str) -> str:
    """Without the /v1 that OpenAI clients want, since the endpoints for weights lie outside it."""
    if "@" in given:
        raise UsageError("vllm_server_base_url must not hold a user name or password.")
    with suppress(ValueError):
        parts = urlsplit(given)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and " " not in given:
            return f"{parts.scheme}://{parts.netloc}{parts.path.rstrip('/').removesuffix('/v1')}"
    raise UsageError(f"vllm_server_base_url must look like http://127.0.0.1:8000, not {given!r}.")


def _parsed(response: httpx2.Response) -> Any:
    """Some endpoints answer in plain text."""
    try:
        return response.json()
    except ValueError:
        return response.text


def _reason(answer: Any) -> str:
    with suppress(KeyError, TypeError):
        answer = answer["error"]["message"]
    return " ".join(str(answer).split())[:400]


async def _attempts() -> AsyncIterator[None]:
    """Yields once for each try, with growing pauses between."""
    for pause in (0, *RETRY_PAUSES):
        await asyncio.sleep(pause)
        yield


class Client:
    """Reads no proxy settings and follows no redirects. Cancelling a call hangs up, which makes vLLM drop it."""

    def __init__(self, url: str, timeout: float) -> None:
        self.url, self._timeout = url, timeout
        self._http = httpx2.AsyncClient(
            timeout=httpx2.Timeout(timeout, connect=min(timeout, _CONNECT_SECONDS)),
            limits=httpx2.Limits(max_connections=None, max_keepalive_connections=None),
            trust_env=False,
        )

    async def call(self, path: str, body: Mapping[str, Any] | None = None) -> Any:
        """POSTs `body`, or GETs without one. A late answer is not asked for again: the server may still be at work."""
        async for _ in _attempts():
            try:
                response = await self._http.request("GET" if body is None else "POST", self.url + path, json=body)
            except httpx2.ReadTimeout, httpx2.WriteTimeout:
                raise RunError(
                    f"The vLLM server at {self.url} did not answer {path} within {self._timeout:g} s. "
                    "If it is only slow, raise vllm_server_timeout."
                ) from None
            except httpx2.TransportError as error:
                failure = str(error) or type(error).__name__
                continue
            status, answer = response.status_code, _parsed(response)
            if status == 200:
                return answer
            if status not in _PASSING_STATUSES:
                reason = "a redirect, which is not followed" if response.is_redirect else _reason(answer)
                raise Refusal(self.url, path, status, reason)
            failure = f"status {status}: {_reason(answer)}"
        raise RunError(
            f"Cannot reach the vLLM server at {self.url} ({failure}). Start it, or correct vllm_server_base_url."
        )

    async def close(self) -> None:
        await self._http.aclose()
