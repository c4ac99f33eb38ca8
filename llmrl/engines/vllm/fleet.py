"""Calls several vLLM servers at once, from code that is not async."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import Future
from contextlib import nullcontext

from llmrl.calls import in_background
from llmrl.engines.vllm.client import Client
from llmrl.engines.vllm.server import Server

# Each call holds a socket, and a process can often open only 1,024 files.
_MAX_CALLS = 512


class Fleet:
    def __init__(self, urls: Sequence[str], timeout: float) -> None:
        self._clients = [Client(url, timeout) for url in urls]
        self.servers = [Server(client) for client in self._clients]
        self._room = asyncio.Semaphore(_MAX_CALLS)
        self._under_way: set[asyncio.Task] = set()

    def start[T](self, work: Callable[[Server], Awaitable[T]], server: Server, *, queues: bool = True) -> Future[T]:
        async def in_turn() -> T:
            task = asyncio.current_task()
            assert task is not None
            self._under_way.add(task)
            task.add_done_callback(self._under_way.discard)
            async with self._room if queues else nullcontext():
                return await work(server)

        return in_background(in_turn())

    def each[T](self, work: Callable[[Server], Awaitable[T]]) -> dict[str, T]:
        """Runs `work` on all servers at once, ahead of any calls that are queued. The results are by address."""
        calls = {server.url: self.start(work, server, queues=False) for server in self.servers}
        return {url: call.result() for url, call in calls.items()}

    def close(self) -> None:
        """Hangs up on the calls under way."""

        async def hang_up() -> None:
            for task in self._under_way:
                task.cancel()
            await asyncio.gather(*self._under_way, return_exceptions=True)
            await asyncio.gather(*(client.close() for client in self._clients))

        in_background(hang_up()).result()
