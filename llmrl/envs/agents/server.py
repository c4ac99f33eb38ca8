"""Serves chat completions on loopback. A request's key says which episode it belongs to."""

import asyncio
import resource
import secrets
import threading
from concurrent.futures import Future
from contextlib import suppress
from itertools import count
from typing import NamedTuple

from aiohttp import web

from llmrl.envs.agents import wire
from llmrl.envs.agents.wire import Answer, Ask, Refusal

_MAX_BODY_BYTES = 16 * 2**20
_BACKLOG = 4096  # All of a step's agents connect at once.


class Call(NamedTuple):
    ask: Ask
    answer: Future[Answer]  # cancelled if the client has gone


class Mailbox:
    """One episode's calls in order, and None once its agent has returned. Any thread may post."""

    def __init__(self) -> None:
        self.key = secrets.token_urlsafe(24)
        self.next: Future[tuple[Call | None, Future]] = Future()
        self._last, self._lock = self.next, threading.Lock()
        self._answers: list[Future] = []
        self._is_closed = False

    def post(self, call: Call | None) -> None:
        with self._lock:
            self._answers += [call.answer] if call else []
            filled, self._last = self._last, Future()
            filled.set_result((call, self._last))
        if self._is_closed:
            self.close()

    def take(self) -> Call | None:
        """Once `next` is done."""
        call, self.next = self.next.result()
        return call

    def close(self) -> None:
        self._is_closed = True
        for answer in self._answers:
            answer.cancel()


class Server:
    """It has a thread and an event loop of its own, so that an agent may call it with a blocking client."""

    def __init__(self) -> None:
        # Each open episode holds both ends of a connection, and the usual soft limit is 1,024 files.
        with suppress(ValueError, OSError):
            _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
            resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
        self.mailboxes: dict[str, Mailbox] = {}
        self._numbers, self._stop = count(1), Future[None]()
        port = Future[int]()
        self._thread = threading.Thread(target=asyncio.run, args=(self._serve(port),), name="llmrl-server", daemon=True)
        self._thread.start()
        self.base_url = f"http://127.0.0.1:{port.result()}/v1"

    def close(self) -> None:
        self._stop.set_result(None)
        self._thread.join()

    async def _serve(self, port: Future[int]) -> None:
        application = web.Application(client_max_size=_MAX_BODY_BYTES)
        # No middleware, since aiohttp caches those, and would keep the servers of the last 1,024 steps alive.
        application.router.add_route("*", "/{path:.*}", self._handle)
        runner = web.AppRunner(application, handler_cancellation=True, access_log=None, shutdown_timeout=0.1)
        await runner.setup()
        try:
            await web.TCPSite(runner, "127.0.0.1", 0, backlog=_BACKLOG).start()
            port.set_result(runner.addresses[0][1])
            await asyncio.wrap_future(self._stop)
        except OSError as error:
            port.set_exception(error)
        finally:
            await runner.cleanup()

    def _mailbox(self, request: web.Request) -> Mailbox:
        if mailbox := self.mailboxes.get(request.headers.get("Authorization", "").removeprefix("Bearer ")):
            return mailbox
        raise Refusal("Use the api_key that this episode's agent was given.", "invalid_api_key", 401)

    async def _handle(self, request: web.Request) -> web.Response:
        routes = {("POST", "/v1/chat/completions"): self._complete, ("GET", "/v1/models"): self._models}
        try:
            self._mailbox(request)
            if (handler := routes.get((request.method, request.path))) is None:
                raise Refusal(f"llmrl serves POST /v1/chat/completions, not {request.path}.", "not_found", 404)
            return await handler(request)
        except Refusal as refusal:
            return web.json_response(refusal.body, status=refusal.status)

    async def _models(self, request: web.Request) -> web.Response:
        model = {"id": wire.MODEL, "object": "model", "created": 0, "owned_by": "llmrl"}
        return web.json_response({"object": "list", "data": [model]})

    async def _complete(self, request: web.Request) -> web.Response:
        try:
            body = await request.json()
        except ValueError as error:
            raise Refusal(f"The body is not JSON: {error}") from error
        call = Call(wire.read_ask(body), Future())
        self._mailbox(request).post(call)
        answer, number = await asyncio.wrap_future(call.answer), next(self._numbers)
        if not body.get("stream"):
            return web.json_response(wire.completion(answer, number))
        with_usage = bool((body.get("stream_options") or {}).get("include_usage"))
        stream = "".join(wire.events(answer, number, with_usage=with_usage))
        return web.Response(text=stream, content_type="text/event-stream")
