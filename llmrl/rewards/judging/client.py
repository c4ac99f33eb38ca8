"""Chat completions from an OpenAI-compatible server that may be slow, busy or down."""

import asyncio
import json
import os
import random
import re
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from email.utils import parsedate_to_datetime
from typing import Any
from weakref import WeakKeyDictionary

import httpx2

from llmrl.errors import RewardError, UsageError
from llmrl.redaction import redacted, scrubbed

DEFAULT_KEY_VARIABLE = "JUDGE_API_KEY"
FIRST_PAUSE, MAX_PAUSE = 0.5, 120.0
MAX_ANSWER_BYTES = 2**22

_PASSING_STATUSES = (408, 409, 425, 429)
_ABOUT_ONE_REQUEST = (400, 413, 422)  # such as a reply that is too long for the judge
_CUT_OFF = {
    "length": "the token limit: raise max_tokens in request_args",
    "content_filter": "a content filter",
    "abort": "the server",
}
_LOOPBACK = re.compile(r"localhost|127(?:\.\d+){3}|::1")
_jitter = random.SystemRandom()  # The run's seeded generator must not depend on a server's failures.


class NoAnswer(Exception):
    """One request got none. Others may."""


class _Passing(NoAnswer):
    def __init__(self, message: str, *, is_rate_limit: bool = False) -> None:
        super().__init__(message)
        self.is_rate_limit = is_rate_limit


def completions_url(base_url: Any) -> httpx2.URL:
    with suppress(httpx2.InvalidURL, TypeError):
        url = httpx2.URL(base_url)
        if url.userinfo:
            raise UsageError(f"Judge: base_url must not hold a password. Put the key in {DEFAULT_KEY_VARIABLE}.")
        if url.scheme in ("http", "https") and url.host:
            path = url.path.rstrip("/").removesuffix("/chat/completions") or "/v1"
            return url.copy_with(path=f"{path}/chat/completions")
    raise UsageError(f"Judge: base_url must look like http://127.0.0.1:8000/v1, not {base_url!r}.")


def authorization(variable: str) -> dict[str, str]:
    """The header, if there is a key. No message quotes `variable`, in case it is the key itself."""
    key = os.environ.get(str(variable), "").strip()
    if not key and variable != DEFAULT_KEY_VARIABLE:
        raise UsageError("Judge: api_key_env must be the name of an environment variable that is set.")
    if not re.fullmatch(r"[!-~]*", key):
        raise UsageError("Judge: the key has a space or a character outside ASCII.")
    redacted({"api_key": key})  # From here on no message shows it, though a server may quote it.
    return {"Authorization": f"Bearer {key}"} if key else {}


def _retry_after(header: str) -> float:
    """Seconds from now. The header holds seconds or a date."""
    if re.fullmatch(r"\d+(?:\.\d+)?", header.strip()):
        return float(header)
    with suppress(ValueError, OverflowError):
        return parsedate_to_datetime(header).timestamp() - time.time()
    return 0.0


def _finished_text(body: bytes) -> str:
    """If the judge said nothing or was cut off, a note in brackets, which is no verdict."""
    try:
        choice = json.loads(body)["choices"][0]
        content = choice["message"].get("content")
        if isinstance(content, list):
            content = "".join(part.get("text", "") for part in content)
        if (finish := choice.get("finish_reason")) in _CUT_OFF:
            return f"[cut off by {_CUT_OFF[finish]}]"
        if isinstance(content, str) and content:
            return content
        return f"[refused: {refusal}]" if (refusal := choice["message"].get("refusal")) else "[no content]"
    except ValueError, LookupError, TypeError, AttributeError, RecursionError:
        raise _Passing(f"an answer that is no chat completion: {_excerpt(body)}") from None


def _excerpt(body: bytes) -> str:
    return " ".join(scrubbed(body[:20_000].decode(errors="replace")).split())[:300]


@dataclass
class Client:
    url: httpx2.URL
    key_variable: str
    max_concurrency: int
    timeout: float
    max_retries: int
    _slots: WeakKeyDictionary[Any, asyncio.Semaphore] = field(default_factory=WeakKeyDictionary)
    _not_before: float = 0.0
    _answered: int = 0

    def connections(self) -> httpx2.AsyncClient:
        """They follow no redirect, which would take the replies elsewhere."""
        return httpx2.AsyncClient(
            headers=authorization(self.key_variable) | {"Content-Type": "application/json"},
            timeout=None,
            limits=httpx2.Limits(max_connections=None, max_keepalive_connections=self.max_concurrency),
            trust_env=not _LOOPBACK.fullmatch(self.url.host),
        )

    async def complete(self, http: httpx2.AsyncClient, request: Mapping[str, Any]) -> str:
        """Raises NoAnswer, or RewardError where no request could succeed."""
        slots = self._slots.setdefault(asyncio.get_running_loop(), asyncio.Semaphore(self.max_concurrency))
        async with slots:
            failures, answered = 0, self._answered
            while True:
                try:
                    return await self._attempt(http, request)
                except _Passing as failure:
                    # While a rate limit lets others through, this request is only waiting for its turn.
                    is_queueing = failure.is_rate_limit and self._answered > answered
                    failures, answered = 1 if is_queueing else failures + 1, self._answered
                    if failures > self.max_retries:
                        raise
                await asyncio.sleep(min(FIRST_PAUSE * 2 ** (failures - 1), MAX_PAUSE) * _jitter.uniform(0.5, 1))

    async def _post(self, http: httpx2.AsyncClient, request: Mapping[str, Any]) -> tuple[httpx2.Response, bytes]:
        body = bytearray()
        try:
            # One limit for the whole exchange, since an answer that trickles in would pass one for each read.
            async with asyncio.timeout(self.timeout), http.stream("POST", self.url, content=json.dumps(request)) as got:
                async for part in got.aiter_bytes():
                    body += part
                    if len(body) > MAX_ANSWER_BYTES:
                        raise NoAnswer(f"an answer of more than {MAX_ANSWER_BYTES:,} bytes")
        except TimeoutError:
            raise _Passing(f"no answer within timeout={self.timeout:g} s") from None
        except httpx2.RequestError as error:
            raise _Passing(scrubbed(f"{type(error).__name__}: {error}")) from None
        return got, bytes(body)

    async def _attempt(self, http: httpx2.AsyncClient, request: Mapping[str, Any]) -> str:
        while (wait := self._not_before - time.monotonic()) > 0:
            await asyncio.sleep(wait)
        response, body = await self._post(http, request)
        if response.is_success:
            text = _finished_text(body)
            self._answered += 1
            return text
        status = response.status_code
        reason = f"status {status}: {_excerpt(body)}"
        if status in _ABOUT_ONE_REQUEST:
            raise NoAnswer(reason)
        if status not in _PASSING_STATUSES and not response.is_server_error:
            advice = f"the key in {self.key_variable}" if status in (401, 403) else "base_url and model"
            raise RewardError(f"The judge at {self.url} answered with {reason}. Check {advice}")
        if (wait := _retry_after(response.headers.get("Retry-After", ""))) > MAX_PAUSE:
            raise RewardError(f"The judge at {self.url} asks for a wait of {wait:.0f} s, with {reason}")
        self._not_before = max(self._not_before, time.monotonic() + wait)
        raise _Passing(reason, is_rate_limit=status == 429)
