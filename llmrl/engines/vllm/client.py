"""JSON over HTTP to one address, with bounded waits. http.client reads no proxy settings and follows no redirects."""

import json
import socket
import threading
from collections.abc import Iterator, Mapping
from contextlib import closing, suppress
from http.client import HTTPConnection, HTTPException, HTTPSConnection
from typing import Any
from urllib.parse import urlsplit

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


def _parsed(content: bytes) -> Any:
    """Some endpoints answer in plain text."""
    try:
        return json.loads(content)
    except ValueError:
        return content.decode(errors="replace")


def _reason(answer: Any) -> str:
    with suppress(KeyError, TypeError):
        answer = answer["error"]["message"]
    return " ".join(str(answer).split())[:400]


class Client:
    """Any number of threads may call at once."""

    def __init__(self, url: str, timeout: float, *, retries: bool = True) -> None:
        self.url, self._timeout = url, timeout
        self._pauses = RETRY_PAUSES if retries else ()
        self._closed = threading.Event()
        self._sockets: set[socket.socket] = set()

    def attempts(self) -> Iterator[None]:
        """Yields once for each try, with growing pauses between."""
        for pause in (0, *self._pauses):
            if not self._closed.wait(pause):
                yield

    def call(self, path: str, body: Mapping[str, Any] | None = None) -> Any:
        """POSTs `body`, or GETs without one. A late answer is not asked for again: the server may still be at work."""
        failure = "the call was cancelled"
        for _ in self.attempts():
            try:
                status, answer = self._exchange(path, body)
            except (OSError, HTTPException) as error:
                failure = str(error) or type(error).__name__
                continue
            if status == 200:
                return answer
            if status not in _PASSING_STATUSES:
                reason = "a redirect, which is not followed" if 300 <= status < 400 else _reason(answer)
                raise Refusal(self.url, path, status, reason)
            failure = f"status {status}: {_reason(answer)}"
        raise RunError(
            f"Cannot reach the vLLM server at {self.url} ({failure}). Start it, or correct vllm_server_base_url."
        )

    def _exchange(self, path: str, body: Mapping[str, Any] | None) -> tuple[int, Any]:
        parts = urlsplit(self.url)
        kind = HTTPSConnection if parts.scheme == "https" else HTTPConnection
        with closing(kind(parts.netloc, timeout=min(self._timeout, _CONNECT_SECONDS))) as connection:
            connection.connect()
            self._sockets.add(line := connection.sock)
            try:
                if self._closed.is_set():
                    raise ConnectionAbortedError
                line.settimeout(self._timeout)
                method, content = ("GET", None) if body is None else ("POST", json.dumps(body).encode())
                connection.request(method, parts.path + path, content, {"Content-Type": "application/json"})
                with connection.getresponse() as response:
                    return response.status, _parsed(response.read())
            except TimeoutError:
                raise RunError(
                    f"The vLLM server at {self.url} did not answer {path} within {self._timeout:g} s. "
                    "If it is only slow, raise vllm_server_timeout."
                ) from None
            finally:
                self._sockets.discard(line)

    def close(self) -> None:
        """Hangs up on the calls under way, which makes vLLM drop them."""
        self._closed.set()
        for line in self._sockets.copy():
            with suppress(OSError):
                line.shutdown(socket.SHUT_RDWR)
