"""One episode from its prompt to its end. Its tokens only grow, and sampled ids are never tokenized again."""

from collections.abc import Generator
from dataclasses import dataclass, replace
from itertools import count
from typing import Any

from llmrl.calls import Pending
from llmrl.chat import ChatFormat
from llmrl.engines.protocol import Reply, Request
from llmrl.envs.world import Scene
from llmrl.errors import UsageError
from llmrl.pictures import keyed
from llmrl.seeds import derive_seed
from llmrl.types import Episode, Finish, Interaction, Message, Task


@dataclass(frozen=True)
class Limits:
    tokens: int  # after the prompt, the environment's included
    turn_tokens: int | None
    turns: int
    context: int | None


class Play:
    """`run` yields what it waits for: a request, which it resumes with the reply, or a call to the environment."""

    def __init__(self, key: int, task: Task, chat: ChatFormat, stop_ids: frozenset[int], limits: Limits) -> None:
        self._key, self._task, self._chat, self._stop_ids, self._limits = key, task, chat, stop_ids, limits
        self._ids: list[int] = []
        self._offsets: list[int] = []
        self._logprobs: list[float] = []
        self._rewards: dict[int, float] = {}  # by action
        self._messages: list[Message] = []
        self._call_numbers = count(1)

    def run(self, group_seed: int, sample: int, scene: Scene | None) -> Generator[Request | Pending, Any, Episode]:
        seed = derive_seed(group_seed, sample)
        if scene is None:
            return self._episode((yield from self._speak(seed)).finish)
        reward = error = None
        try:
            row = {"prompt": self._task.prompt, **self._task.columns}
            if observation := (yield from scene.open(row, group_seed)):
                self._observe(observation)
            finish = yield from self._converse(seed, scene)
            reward = yield from scene.final_reward()
        except UsageError:
            raise
        except Exception as failure:
            finish, error = "error", f"{type(failure).__name__}: {failure}"
        if self._rewards:
            reward = (reward or 0.0) + sum(self._rewards.values())
        interaction = Interaction(self._task, reward, scene.tool_calls, scene.tool_failures, error)
        action_rewards = tuple(self._rewards.get(action, 0.0) for action in range(len(self._offsets)))
        return replace(self._episode(finish), action_rewards=action_rewards, interaction=interaction)

    def _episode(self, finish: Finish) -> Episode:
        parts = tuple(self._ids), tuple(self._offsets), tuple(self._logprobs)
        return Episode(self._task.prompt_ids, *parts, self._messages, finish, pictures=self._task.pictures)

    def _observe(self, observation: str) -> None:
        """As in TRL, what `reset` returns is appended to the last message. A prefill stays the model's own."""
        task = self._task
        assert isinstance(task.prompt, list)
        prompt, text = [*task.prompt], self._chat.defused(observation)
        place = -2 if len(prompt) > 1 and prompt[-1]["role"] == "assistant" else -1
        last = prompt[place]
        addition = text if isinstance(last["content"], str) else [{"type": "text", "text": text}]
        prompt[place] = {**last, "content": last["content"] + addition}
        task = replace(task, prompt=prompt, rendered=self._chat.render(prompt, tools=task.tools))
        if task.pictures:
            task = self._chat.with_pictures(task, [shown.picture for shown in task.pictures])
        ids = task.prompt_ids if task.pictures else self._chat.encode([task.rendered])[0]
        if self._limits.context is not None and len(ids) + self._limits.tokens > self._limits.context:
            raise ValueError(
                f"with reset's text, a prompt of {len(ids)} tokens leaves no room for max_completion_length"
            )
        self._task = replace(task, prompt_ids=ids)

    def _speak(self, seed: int) -> Generator[Request, Reply, Reply]:
        task, limits = self._task, self._limits
        so_far = (*task.prompt_ids, *self._ids)
        room = min(limits.tokens - len(self._ids), limits.turn_tokens or limits.tokens)
        longest = len(task.prompt_ids) + limits.tokens
        reply = yield Request(self._key, keyed(so_far, task.pictures), room, seed, longest, pictures=task.pictures)
        self._offsets += range(len(self._ids), len(self._ids) + len(reply.ids))
        self._ids += reply.ids
        self._logprobs += reply.logprobs
        message = self._chat.read_reply(task, reply.ids, so_far, stopped=reply.ids[-1] in self._stop_ids)
        for call in message.get("tool_calls", ()):  # Templates match a result to its call by id.
            call.setdefault("id", f"call{next(self._call_numbers):05}")
        self._messages.append(message)
        return reply

    def _converse(self, seed: int, scene: Scene) -> Generator[Request | Pending, Any, Finish]:
        limits, turn = self._limits, 0
        while True:
            turn += 1
            reply = yield from self._speak(derive_seed(seed, turn))
            if reply.finish == "length" and len(self._ids) >= limits.tokens:
                return "length"
            answers, feedback = yield from scene.answer(self._messages[-1])
            if feedback:
                self._rewards[len(self._offsets) - 1] = sum(float(each.reward) for each in feedback)
            if not answers or any(each.done for each in feedback):
                return reply.finish
            if turn == limits.turns:
                return "max_turns"
            given = self._chat.between_turns(self._task, answers, self._stop_ids, reply.ids[-1])
            if len(self._ids) + len(given) >= limits.tokens:
                return "length"
            self._ids += given
            self._messages += answers
