"""A run's agent, and its start and end in each episode."""

import logging
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

from llmrl.calls import Pending, declared_arguments
from llmrl.copies import own_copy
from llmrl.envs.agents.server import Call, Mailbox, Server
from llmrl.envs.agents.wire import MODEL
from llmrl.envs.feedback import Feedback
from llmrl.envs.world import Scene, Waiting, World, resolved
from llmrl.errors import UsageError

logger = logging.getLogger("llmrl")

_PROVIDED = ("base_url", "api_key", "model", "seed", "prompt")


class AgentWorld(World):
    """The server runs while any episode is open."""

    def __init__(self, agent: Any, *, timeout: float) -> None:
        super().__init__(None, None, timeout=timeout, max_output=0)
        self.agent, self.gives_rewards = resolved(agent), True
        self.named, self.takes_any = declared_arguments(self.agent)
        if not (self.takes_any or {"base_url", "api_key"} <= self.named.keys()):
            raise UsageError("An agent takes base_url and api_key, with which it calls the model.")
        self.needs_prompt = self.named.get("prompt", False)
        self._server: Server | None = None
        self._users, self._has_noticed = 0, False

    @property
    def columns(self) -> dict[str, bool]:
        """Those that the agent names, each with whether it is required."""
        return {name: required for name, required in self.named.items() if name not in _PROVIDED}

    @contextmanager
    def scenes(self, count: int, was_seeded: Callable[[], bool] = bool) -> Iterator[list[Scene]]:
        self._server = server = self._server or Server()
        self._users += 1
        scenes = [AgentScene(self, server) for _ in range(count)]
        try:
            yield [*scenes]
        finally:
            for scene in scenes:
                scene.stop()
            self._users -= 1
            if not self._users:
                self._server = None
                server.close()

    def notice(self, overridden: list[str]) -> None:
        if overridden and not self._has_noticed:
            self._has_noticed = True
            message = "The agent sets %s. The run's own sampling is used instead, or the gradient would be biased."
            logger.warning(message, ", ".join(overridden))


class AgentScene(Scene):
    def __init__(self, world: AgentWorld, server: Server) -> None:
        super().__init__(world, None)
        self._agents, self._server, self._mailbox = world, server, Mailbox()
        self._running: Pending | None = None

    def start(self, row: Mapping[str, Any], seed: int) -> None:
        world, mailbox = self._agents, self._mailbox
        self._server.mailboxes[mailbox.key] = mailbox
        offered = ({"seed": seed % 2**31} if "seed" in world.named else {}) | dict(row)
        offered |= {"base_url": self._server.base_url, "api_key": mailbox.key, "model": MODEL}
        taken = {name: own_copy(value) for name, value in offered.items() if world.takes_any or name in world.named}
        self._running = self.worker.start(world.agent, **taken)
        self._running.future.add_done_callback(lambda _: mailbox.post(None))

    def next_call(self) -> Waiting[Call | None]:
        """None once the agent has returned."""
        timeout = self._agents.timeout
        if not self._mailbox.next.done():
            yield Pending(self._mailbox.next, time.monotonic() + timeout)
        if not self._mailbox.next.done():
            raise TimeoutError(f"the agent neither called the model nor returned for {timeout:g} s (tool_timeout)")
        if call := self._mailbox.take():
            self._agents.notice(call.ask.overridden)
        return call

    def reward(self) -> float | None:
        """What the agent returned. If it raised, so does this."""
        assert self._running is not None
        if (result := self._running.future.result()) is None:
            return None
        if isinstance(result, str) or not hasattr(result, "__float__"):
            raise TypeError(f"an agent returns its reward or None, not {result!r:.60}")
        return Feedback(reward=float(result)).reward

    def stop(self) -> None:
        self._server.mailboxes.pop(self._mailbox.key, None)
        self._mailbox.close()
        if self._running is not None:
            with suppress(Exception):
                self.worker.result(self._running)  # This cancels one that has not ended.
        self._running = None
        self.worker.stop()
