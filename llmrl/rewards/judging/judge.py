"""The reward that asks another model."""

import asyncio
import inspect
import json
import keyword
import logging
import random
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import batched, groupby
from typing import Any

import httpx2

from llmrl.data.templates import filled, template_fields
from llmrl.errors import RewardError, UsageError
from llmrl.redaction import scrubbed
from llmrl.rewards.judging import wording
from llmrl.rewards.judging.client import DEFAULT_KEY_VARIABLE, Client, NoAnswer, authorization, completions_url
from llmrl.rewards.options import require_count, require_flag, require_positive, require_text
from llmrl.rewards.replies import after_reasoning
from llmrl.rewards.verdicts import LogExtra, LogMetric

logger = logging.getLogger(__name__)

MAX_SIDE_BY_SIDE = 32
_KEPT_CHARACTERS = 1000  # of each answer, for completions.jsonl


@dataclass(frozen=True)
class _Question:
    rubric: str
    conversation: Any
    replies: list[Any]  # as the judge sees them


def _shown(conclusion: str, completion: Any, rendered_prompt: str) -> Any:
    """The last reply or, after several turns, all of them. Reasoning is left out, so that no judge shapes it."""
    if not isinstance(completion, list) or (len(completion) < 2 and not any("tool_calls" in m for m in completion)):
        return conclusion.strip()
    turns = [{key: turn[key] for key in ("role", "content", "tool_calls") if turn.get(key)} for turn in completion]
    for turn in turns:
        if turn["role"] == "assistant" and "content" in turn:
            (turn["content"],) = after_reasoning([turn["content"]], [rendered_prompt])
    return turns


def _columns_of(rubric: str) -> list[str]:
    """Other braces, such as JSON's, are plain text."""
    names = [name for name in dict.fromkeys(template_fields(rubric)) if re.fullmatch(r"(?!\d)\w[\w -]*", name)]
    for name in names:
        if not name.isidentifier() or keyword.iskeyword(name):
            raise UsageError(
                f"Judge: the rubric's {{{name}}} is no Python name. Use one, and point it at the column with `columns`."
            )
    return names


class Judge:
    """Scores replies from 0 to 1, by asking `model` at an OpenAI-compatible `base_url`.

    Args:
        rubric: What earns a high score. `{name}` stands for the row's column of that name.
        side_by_side: Whether a prompt's replies go in one request, shuffled, or each in its own.
        max_score: The top of the scale that the judge is asked for.
        api_key_env: The environment variable that holds the key.
        max_concurrency: Requests under way at once, in each process.
        timeout: Seconds for one request.
        max_retries: Further tries of a request that timed out, was rate-limited or met a server's error.
        request_args: More fields for each request, such as `temperature`.
    """

    reads_gold_answers = False

    def __init__(
        self,
        base_url: str,
        model: str,
        rubric: str,
        *,
        side_by_side: bool = False,
        max_score: float = 10,
        api_key_env: str = DEFAULT_KEY_VARIABLE,
        max_concurrency: int = 16,
        timeout: float = 60.0,
        max_retries: int = 4,
        request_args: Mapping[str, Any] | None = None,
    ) -> None:
        require_text("Judge", model=model, rubric=rubric)
        require_flag("Judge", side_by_side=side_by_side)
        require_positive("Judge", max_score=max_score, timeout=timeout)
        require_count("Judge", max_concurrency=max_concurrency)
        require_count("Judge", least=0, max_retries=max_retries)
        if not isinstance(request_args, Mapping | None) or {"model", "messages", "stream"} & {*(request_args or ())}:
            raise UsageError("Judge: request_args must be a mapping, without model, messages or stream.")
        authorization(api_key_env)
        self._client = Client(completions_url(base_url), api_key_env, max_concurrency, timeout, max_retries)
        self._request = {"model": model, **(request_args or {})}
        self._rubric, self._side_by_side, self._max_score = rubric, side_by_side, max_score
        self._warned: set[str] = set()
        self._columns = _columns_of(rubric)
        self.__signature__ = self._signature()

    def _signature(self) -> inspect.Signature:
        """With the rubric's columns, so that a run passes them, and checks at its start that the rows have them."""
        *own, _ = inspect.signature(self.__call__).parameters.values()
        if taken := {*self._columns} & {"prompt", *(parameter.name for parameter in own)}:
            raise UsageError(f"Judge: take {{{min(taken)}}} out of the rubric. The judge gets prompt and reply anyway.")
        columns = [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY) for name in self._columns]
        return inspect.Signature([*own, *columns])

    def identity_for_resume(self) -> dict[str, Any]:
        """What decides the scores. A server may move, or be asked more slowly."""
        return self._request | {"rubric": self._rubric, "side_by_side": self._side_by_side, "scale": self._max_score}

    async def __call__(
        self,
        texts: Sequence[str],
        prompts: Sequence[Any],
        completions: Sequence[Any] | None = None,
        rendered_prompts: Sequence[str] | None = None,
        log_metric: LogMetric | None = None,
        log_extra: LogExtra | None = None,
        **columns: Sequence[Any],
    ) -> list[float | None]:
        rendered = [""] * len(texts) if rendered_prompts is None else rendered_prompts
        replies = list(map(_shown, after_reasoning(texts, rendered), completions or texts, rendered, strict=True))
        rubrics = [self._rubric_for({name: columns[name][row] for name in columns}) for row in range(len(texts))]
        asked = list(self._questions(list(zip(rubrics, prompts, strict=True)), replies))
        answers = await self._ask_all([question for _, question in asked])

        scores: list[float | None] = [None] * len(texts)
        notes = [""] * len(texts)
        counts = {"judge_unanswered": 0, "judge_unreadable": 0}
        for (rows, question), answer in zip(asked, answers):
            verdict = (
                None
                if isinstance(answer, NoAnswer)
                else wording.read_verdict(answer, question.replies, self._max_score)
            )
            note = scrubbed(str(answer)[-2 * _KEPT_CHARACTERS :])[-_KEPT_CHARACTERS:]
            for place, row in enumerate(rows):
                scores[row], notes[row] = verdict[place] if verdict else None, note
            if verdict is None:
                kind = "judge_unanswered" if isinstance(answer, NoAnswer) else "judge_unreadable"
                counts[kind] += len(rows)
                self._warn_once(kind, note)
        if log_metric:
            for name, count in counts.items():
                log_metric(name, count)
        if log_extra:
            log_extra("judge", notes)
        return scores

    def _rubric_for(self, row: Mapping[str, Any]) -> str:
        try:
            return filled(self._rubric, row)
        except UsageError as error:
            raise UsageError(f"Judge: {str(error).replace('prompt_template', 'the rubric')}") from None

    def _questions(self, tasks: list[tuple[str, Any]], replies: list[Any]) -> Iterator[tuple[list[int], _Question]]:
        """Each with the rows of its replies."""
        for (rubric, conversation), group in groupby(range(len(tasks)), tasks.__getitem__):
            for rows in map(list, batched(group, MAX_SIDE_BY_SIDE if self._side_by_side else 1)):
                # Judges favour some places. The order comes from the text, so a resumed run asks the same.
                random.Random(json.dumps([conversation, [replies[row] for row in rows]], default=str)).shuffle(rows)
                yield rows, _Question(rubric, conversation, [replies[row] for row in rows])

    async def _ask_all(self, questions: list[_Question]) -> list[str | NoAnswer]:
        try:
            async with self._client.connections() as http, asyncio.TaskGroup() as group:
                tasks = [group.create_task(self._ask(http, question)) for question in questions]
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        answers = [task.result() for task in tasks]
        if answers and all(isinstance(answer, NoAnswer) for answer in answers):
            raise RewardError(f"The judge at {self._client.url} answered no request: {answers[-1]}")
        return answers

    async def _ask(self, http: httpx2.AsyncClient, question: _Question) -> str | NoAnswer:
        messages = wording.messages(question.rubric, question.conversation, question.replies, self._max_score)
        try:
            return await self._client.complete(http, self._request | {"messages": messages})
        except NoAnswer as failure:
            return failure

    def _warn_once(self, kind: str, note: str) -> None:
        if kind not in self._warned:
            self._warned.add(kind)
            logger.warning("Judge leaves a reply unscored, and counts it in %s. It got: %r", kind, note[-300:])
