"""A run's tools and environments, checked once and then cast afresh for each episode."""

import inspect
import logging
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

from llmrl.calls import Pending, declared_arguments, exit_as_error, settled, time_limit
from llmrl.copies import own_copy
from llmrl.envs.feedback import Feedback
from llmrl.envs.tools import arguments_for, schema_of
from llmrl.envs.worker import Worker
from llmrl.errors import Terminated, UsageError
from llmrl.redaction import scrubbed
from llmrl.references import resolve
from llmrl.seeds import OwnGlobals
from llmrl.types import Message

logger = logging.getLogger("llmrl")

# A procedure that yields each call that it is waiting for, and goes on once that is done or overdue.
type Waiting[T] = Generator[Pending, Any, T]

HOOKS = ("reset", "on_reply", "get_reward", "close")


class GlobalsSeeded(BaseException):
    """Calls that overlapped may have drawn each other's numbers. Not an Exception, which would end one episode."""


def _is_method(member: Any) -> bool:
    return inspect.isfunction(member) or hasattr(member, "cache_info")  # functools' caches are no functions


def _tool_methods(environment: Any) -> dict[str, Callable[..., Any]]:
    # Listed on the class, so that no property is evaluated.
    names = (name for name, _ in inspect.getmembers(type(environment), _is_method))
    return {name: getattr(environment, name) for name in names if not name.startswith("_") and name not in HOOKS}


def resolved(given: Any) -> Any:
    target = resolve(given) if isinstance(given, str) else given
    if not callable(target):
        raise UsageError(f"A tool, environment_factory or agent must be a function or a class, not {target!r}.")
    return target


def _is_pair(tool: Any) -> bool:
    return isinstance(tool, list | tuple) and len(tool) == 2 and isinstance(tool[0], Mapping)


def _described(tool: Any) -> tuple[dict[str, Any], Callable[..., Any]]:
    """A function describes itself, unless it comes in a pair with a JSON schema, in OpenAI's form or MCP's."""
    if not _is_pair(tool):
        return schema_of(function := resolved(tool)), function
    given = tool[0].get("function", tool[0])
    if not (isinstance(given, Mapping) and isinstance(given.get("name"), str)):
        raise UsageError(f"A tool's schema needs a name, with a description and parameters, not {tool[0]!r:.100}.")
    parameters = given.get("parameters") or given.get("inputSchema") or {"type": "object", "properties": {}}
    schema = {"name": given["name"], "description": given.get("description") or "", "parameters": parameters}
    return {"type": "function", "function": schema}, resolved(tool[1])


class World:
    """`environment_factory` may be a dict, from which each row's `environment` column chooses."""

    agent: Any = None
    needs_prompt = True

    def __init__(self, tools: Any, environment_factory: Any, *, timeout: float, max_output: int) -> None:
        listed = tools if isinstance(tools, list | tuple) and not _is_pair(tools) else [tools] if tools else []
        described = [*map(_described, listed)]
        self._tool_schemas = [schema for schema, _ in described]
        self.tools = {schema["function"]["name"]: tool for schema, tool in described}
        if len(self.tools) < len(listed):
            raise UsageError("Two tools have the same name.")
        self.timeout, self.max_output = timeout, max_output
        named = environment_factory if isinstance(environment_factory, Mapping) else {None: environment_factory}
        self.factories = {name: factory and resolved(factory) for name, factory in named.items()}
        self.gives_rewards = self.takes_turns = False
        self.in_use: set[int] = set()  # the ids of open environments
        self._schemas = {name: self._inspect(factory) for name, factory in self.factories.items()}

    def _inspect(self, factory: Callable[[], Any] | None) -> list[dict[str, Any]]:
        if factory is None:
            return self._tool_schemas
        with exit_as_error("environment_factory"):
            environment = factory()
        try:
            if not callable(getattr(environment, "reset", None)):
                raise UsageError(f"The environment {type(environment).__name__} needs a reset method.")
            if hasattr(type(environment), "get_wrapper_attr"):
                raise UsageError(
                    f"{type(environment).__name__} is a Gymnasium environment. Hold it in a class of your own, whose "
                    "reset returns text and whose on_reply calls step and returns Feedback(text, reward, done)."
                )
            methods = _tool_methods(environment)
            if shared := methods.keys() & self.tools.keys():
                raise UsageError(f"{min(shared)} is both a tool and a method of the environment.")
            self.gives_rewards |= bool(methods) or any(
                hasattr(environment, hook) for hook in ("on_reply", "get_reward")
            )
            return [*self._tool_schemas, *map(schema_of, methods.values())]
        finally:
            try:
                with time_limit(self.timeout), exit_as_error():
                    settled(getattr(environment, "close", bool)())
            except Exception as error:  # It was never reset, which its close may take for granted.
                logger.debug("Closing an unused environment failed: %r", error)

    @property
    def has_tools(self) -> bool:
        return any(self._schemas.values())

    @property
    def makes_tasks(self) -> bool:
        """Whether one prompt, or none, can give many tasks."""
        return self.agent is not None or any(self.factories.values())

    @property
    def columns(self) -> dict[str, bool]:
        """Those that are known to be read, each with whether it is required."""
        return {}

    @property
    def guests(self) -> dict[str, Any]:
        """The user's code, by name."""
        named = {kind or "the environment": factory for kind, factory in self.factories.items()}
        return {name: guest for name, guest in (self.tools | named | {"the agent": self.agent}).items() if guest}

    @property
    def outline(self) -> list[Any]:
        """Each environment's name and tools."""
        return [(getattr(self.factories[kind], "__name__", None), schemas) for kind, schemas in self._schemas.items()]

    def kind(self, row: Mapping[str, Any]) -> Any:
        kind = None if None in self.factories else row.get("environment")
        if kind not in self.factories:
            raise UsageError(
                f"The environment column must be one of {', '.join(map(str, self.factories))}, not {kind!r}."
            )
        return kind

    def schemas(self, row: Mapping[str, Any]) -> list[dict[str, Any]]:
        return self._schemas[self.kind(row)]

    @staticmethod
    def take_turns(worlds: Iterable[World]) -> None:
        """From now on calls run one at a time, since one has seeded a global generator."""
        for world in worlds:
            world.takes_turns = True
        logger.warning(
            "An environment or tool seeds a global random generator, so calls now run one at a time, each "
            "episode with its own state of it. With a generator such as random.Random(seed) they would overlap."
        )

    @contextmanager
    def scenes(self, count: int, was_seeded: Callable[[], bool] = bool) -> Iterator[list[Scene]]:
        """One for each of `count` episodes. All are closed on the way out, whatever happened.

        Unless calls take turns, one that ends while `was_seeded()` holds raises `GlobalsSeeded`.
        """
        scenes = [Scene(self, None if self.takes_turns else was_seeded) for _ in range(count)]
        is_hurried = False
        try:
            yield scenes
        except KeyboardInterrupt, Terminated:
            is_hurried = True
            raise
        finally:
            # A call that is under way may still seed a generator, or make an environment that has to be closed.
            for scene in scenes:
                scene.end_call(is_hurried=is_hurried)
            closing = [(scene, pending) for scene in scenes if (pending := scene.start_closing())]
            for scene, pending in closing:
                pending.wait()
                try:
                    scene.worker.result(pending)
                except Exception as error:
                    logger.warning("An environment's close failed: %r", error)
            for scene in scenes:
                scene.worker.stop()
                self.in_use.discard(id(scene.environment))


class Scene:
    """One episode's side of the world. Its calls overlap with others' if `was_seeded` is there to watch over them."""

    def __init__(self, world: World, was_seeded: Callable[[], bool] | None) -> None:
        self._world, self._was_seeded = world, was_seeded
        self._globals = OwnGlobals(0)
        self._pending: Pending | None = None
        self._tools = world.tools
        self.worker = Worker(world.timeout)
        self.environment: Any = None
        self.has_agent = world.agent is not None
        self.tool_calls = self.tool_failures = 0

    def _call(self, function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Waiting[Any]:
        if self._was_seeded is None:
            with self._globals.in_use():
                pending = self.worker.start(function, *arguments, **keywords)
                pending.wait()
                return self.worker.result(pending)
        self._pending = pending = self.worker.start(function, *arguments, **keywords)
        yield pending
        if self._was_seeded():
            raise GlobalsSeeded
        self._pending = None
        return self.worker.result(pending)

    def end_call(self, *, is_hurried: bool) -> None:
        """Sees out a call whose result nobody wants or, in a hurry, cancels it if it is async."""
        if self._pending is None:
            return
        if is_hurried:
            self._pending.future.cancel()
        else:
            self._pending.wait()
            with suppress(Exception):
                self.worker.result(self._pending)

    def open(self, row: Mapping[str, Any], seed: int) -> Waiting[str | None]:
        """Makes and resets the environment, and returns what it adds to the prompt."""
        kind, self._globals = self._world.kind(row), OwnGlobals(seed)
        if (factory := self._world.factories[kind]) is None:
            return None
        yield from self._call(lambda: setattr(self, "environment", factory()))
        if id(self.environment) in self._world.in_use:
            raise UsageError(
                "environment_factory gave two episodes the same object, whose state they would share. "
                "It must make a new one each time, as a class does."
            )
        self._world.in_use.add(id(self.environment))
        self._tools = self._tools | _tool_methods(self.environment)
        named, takes_any = declared_arguments(self.environment.reset)
        offered = {"seed": seed % 2**31, **row} if "seed" in named else dict(row)
        if kind is not None:
            del offered["environment"]
        arguments = {name: own_copy(value) for name, value in offered.items() if takes_any or name in named}
        observation = yield from self._call(self.environment.reset, **arguments)
        if not isinstance(observation, str | None):
            raise TypeError(f"reset must return text or None, not {type(observation).__name__}")
        return observation

    def answer(self, reply: Message) -> Waiting[tuple[list[Message], list[Feedback]]]:
        """The messages that follow the model's turn, and the feedback that was given on it."""
        messages, results = [], []
        for call in reply.get("tool_calls") or ():
            results.append((yield from self._use_tool(call["function"])))
            name, text = call["function"]["name"], self._text(results[-1])
            messages.append({"role": "tool", "name": name, "tool_call_id": call["id"], "content": text})
            if isinstance(results[-1], Feedback) and results[-1].done:
                break  # Or one turn could submit every answer, and be paid for each.
        if not results and hasattr(self.environment, "on_reply"):
            result = yield from self._call(self.environment.on_reply, reply["content"])
            if not isinstance(said := result.content if isinstance(result, Feedback) else result, str | None):
                raise TypeError(f"on_reply must return text, None or Feedback(text, reward, done), not {said!r:.60}")
            if result is not None:
                results.append(result)
                messages.append({"role": "user", "content": self._text(result)})
        return messages, [result for result in results if isinstance(result, Feedback)]

    def _use_tool(self, call: Mapping[str, Any]) -> Waiting[Any]:
        self.tool_calls += 1
        try:
            if call["name"] not in self._tools:
                raise LookupError(f"there is no tool {call['name']!r}, only {', '.join(self._tools)}")
            tool = self._tools[call["name"]]
            return (yield from self._call(tool, **arguments_for(tool, call["arguments"])))
        except Exception as error:
            self.tool_failures += 1
            return scrubbed(f"{type(error).__name__}: {error}")  # An HTTP client's error may quote a key.

    def _text(self, result: Any) -> str:
        if isinstance(result, Feedback):
            result = "" if result.content is None else result.content
        text, limit = str(result), self._world.max_output
        if len(text) > limit:
            text = f"{text[:limit]}\n[cut: {len(text) - limit} more characters]"
        # A lone surrogate, as from a file name, would make the tokenizer raise.
        return text.encode(errors="replace").decode()

    def final_reward(self) -> Waiting[float | None]:
        if not hasattr(self.environment, "get_reward"):
            return None
        reward = yield from self._call(self.environment.get_reward)
        return None if reward is None else Feedback(reward=float(reward)).reward

    def start_closing(self) -> Pending | None:
        return self.worker.start(self.environment.close) if hasattr(self.environment, "close") else None
