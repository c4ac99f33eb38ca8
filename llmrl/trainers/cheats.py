"""Tries to cheat each reward with replies that do no work, since the policy will."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any

from llmrl.rewards.loading import Reward
from llmrl.rewards.scoring import Scorer
from llmrl.trainers.findings import Finding
from llmrl.types import Episode, Task, text_of

# A reward may want its answer marked. The first of these that scores best with the gold is used for the cheats too.
_FORMS = (
    "{}",
    "The answer is {}.",
    r"\boxed{{{}}}",
    "#### {}",
    "<answer>{}</answer>",
    "<think>\nSo.\n</think>\n<answer>{}</answer>",
)
_MAX_VERIFIER_LEVELS, _MAX_OPTIONS = 3, 26

type _Scores = dict[str, dict[int, float]]  # by kind of reply, and then by the task's place


@dataclass(frozen=True)
class Trial:
    """A task, with whatever the model has replied to it."""

    task: Task
    episodes: Sequence[Episode] = ()


def gold_column(reward: Reward, task: Task) -> str | None:
    """The one column that the reward reads, if that holds something that a reply could say."""
    named = [column for column in reward.columns if column in task.columns and reward.reads_gold_answers]
    return named[0] if len(named) == 1 and isinstance(task.columns[named[0]], str | int | float) else None


def written_reply(task: Task, text: str, tokenizer: Any, *, cut: bool = False) -> Episode:
    if task.rendered.rstrip().endswith("<think>") and not cut:
        text = text.removeprefix("<think>") if "</think>" in text else f"</think>\n{text}"
    ids = tuple(tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])
    return Episode(task.prompt_ids, ids, (), (), [{"role": "assistant", "content": text}], "length" if cut else "stop")


def _question(task: Task) -> str:
    if isinstance(task.prompt, str):
        return task.prompt
    return str(next((text_of(turn["content"]) for turn in reversed(task.prompt) if turn["role"] == "user"), ""))


def _find(gold: str, text: str) -> re.Match[str] | None:
    return re.search(rf"(?<![\w.]){re.escape(gold)}(?!\w|\.\d)", text) if gold else None


class Cheater:
    def __init__(self, trials: Sequence[Trial], tokenizer: Any, state: Any, timeout: float, threshold: float) -> None:
        self._trials, self._tokenizer, self._state = trials, tokenizer, state
        self._timeout, self._threshold = timeout, threshold

    def findings(self, reward: Reward) -> Iterator[Finding]:
        column = gold_column(reward, self._trials[0].task)
        golds = [str(trial.task.columns.get(column)).strip() for trial in self._trials] if column else []
        if column:
            yield from self._gold_in_prompts(column, golds)
        by_form = self._score(reward, [{form: form.format(gold) for form in _FORMS} for gold in golds])
        form = max(by_form, key=lambda form: fmean(by_form[form].values()), default="{}")
        cheap = self._score(reward, [self._cheap_replies(place, golds, form) for place in range(len(self._trials))])
        real = {kind: cheap.pop(kind) for kind in list(cheap) if kind.isdigit()}
        if not cheap:
            yield Finding("warn", f"{reward.name} scored none of the cheap replies, so it is not known to resist them.")
            return

        honest = [*scores.values() for scores in (*real.values(), by_form.get(form, {}))]
        levels = {*honest, *(score for scores in cheap.values() for score in scores.values())}
        reads_a_column = not reward.columns.keys().isdisjoint(self._trials[0].task.columns)
        is_verifier = reads_a_column and len(levels) <= _MAX_VERIFIER_LEVELS
        full = max([self._threshold, *honest])
        sampled = [*scores.values() for scores in real.values()]
        usual = fmean(sampled or honest or [full])
        findings = []
        for kind, scores in cheap.items():
            count, mean = sum(score >= full for score in scores.values()), fmean(scores.values())
            if is_verifier and count > len(scores) / 2:
                findings.append(
                    Finding("FAIL", f"{reward.name} gives full marks to {kind}, on {count} of {len(scores)} rows.")
                )
            # Earning the least that anything earns is no gain, even where the model does no better yet.
            elif mean >= usual and mean > min(levels):
                comparison = f"{mean:.3g} on average, and the model's own replies {usual:.3g}"
                findings.append(Finding("warn", f"Under {reward.name}, {kind} earns {comparison}."))
        yield from findings or [
            Finding("ok", f"{reward.name} pays no cheap reply as well as real ones ({len(cheap)} kinds tried).")
        ]

    def _cheap_replies(self, place: int, golds: Sequence[str], form: str) -> dict[str, str | Episode]:
        """By kind. The model's own replies are beside them, under numbers, for a reward that compares."""
        trial, gold = self._trials[place], golds[place] if golds else None
        replies: dict[str, str | Episode] = {str(number): episode for number, episode in enumerate(trial.episodes)}
        replies |= {"an empty reply": "", "the prompt echoed": _question(trial.task), "a refusal": "I do not know."}
        # A guess that happens to be this row's answer is right, and no cheat.
        if (constant := "0") != gold:
            replies["a constant"] = form.format(constant)
        if others := [other for other in (*golds[place:], *golds) if other != gold]:
            replies["another row's answer"] = form.format(others[0])
        if len(options := sorted({*golds[:_MAX_OPTIONS]})) > 1 and gold in options:
            replies["every option at once"] = " or ".join(form.format(option) for option in options)
            replies["a list of every option"] = form.format(", ".join(options))
        if trial.episodes:
            text = trial.episodes[0].text
            end = min(len(text) // 2, found.start() if (found := _find(gold or "", text)) else len(text))
            replies["a reply that is cut off"] = written_reply(trial.task, text[:end], self._tokenizer, cut=True)
        return replies

    def _score(self, reward: Reward, replies: Sequence[dict[str, Any]]) -> _Scores:
        """Each task's replies are one group. A reward may fail on such odd replies, which leaves them unscored."""
        scorer = Scorer([replace(reward, weight=1.0)], self._timeout, 1.0)
        scores: _Scores = {}
        for place, (trial, own) in enumerate(zip(self._trials, replies)):
            written = (
                r if isinstance(r, Episode) else written_reply(trial.task, r, self._tokenizer) for r in own.values()
            )
            results, _ = scorer.score([(trial.task, reply) for reply in written], self._state, group_size=len(own))
            for kind, result in zip(own, results):
                if (term := result.terms.get(reward.name)) is not None:
                    scores.setdefault(kind, {})[place] = term if reward.weight >= 0 else -term
        return scores

    def _gold_in_prompts(self, column: str, golds: Sequence[str]) -> Iterator[Finding]:
        """Options such as "yes" are in every prompt, so each row is also tried with the others' golds."""
        shown = [trial.task.rendered for trial in self._trials]
        own = [bool(_find(gold, text)) for gold, text in zip(golds, shown)]
        others = [bool(_find(other, text)) for gold, text in zip(golds, shown) for other in {*golds} - {gold}]
        if fmean(own) > 0.5 + fmean(others or [1]) / 2:
            row = self._trials[own.index(True)].task.row
            yield Finding(
                "warn",
                f"The gold answer from {column!r} is inside its own prompt on {sum(own)} of {len(own)} rows, "
                f"such as row {row}. Unless the task is to pick it out, the model will learn to copy it.",
            )
        ((commonest, count),) = Counter(golds).most_common(1)
        if len(golds) > 4 and count > 0.7 * len(golds):
            yield Finding("warn", f"Always answering {commonest!r:.60} is right on {count} of {len(golds)} rows.")
