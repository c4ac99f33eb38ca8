"""Held-out results, with honest intervals. Prompts, not completions, are the independent units."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any

import torch

from llmrl.config import TrainingConfig
from llmrl.evaluation.statistics import Estimate, change_interval, mean_interval, pass_at_k
from llmrl.reporting.display import call_text
from llmrl.reporting.metrics import (
    Decode,
    agent_datasets,
    group_record,
    interaction_metrics,
    places_by_dataset,
    reward_terms,
    scored,
)
from llmrl.rollout.collector import Collector
from llmrl.rollout.sampler import RolloutSettings
from llmrl.rollout.stopwatch import Stopwatch
from llmrl.seeds import derive_seed
from llmrl.types import Episode, Group, Message, Score, Task, text_of

OUTCOMES = ("correct", "wrong", "truncated", "unparsed", "unscored")
_PROMPTS_AT_ONCE = 512
_BY_DATASET = ("eval_reward_", "eval_prompts", "eval_correct", "eval_truncated")

type Logprobs = Callable[[Sequence[Episode]], Sequence[torch.Tensor]]


@dataclass(frozen=True)
class EvaluationSettings:
    rollout: RolloutSettings
    seed: int
    pass_threshold: float

    @classmethod
    def of(cls, config: TrainingConfig, *, has_rewards: bool) -> EvaluationSettings:
        # Without rewards only the KL to the teacher is measured, and greedy replies are no sample of the policy.
        temperature = config.eval_temperature if has_rewards else config.eval_temperature or config.temperature
        rollout = config.select(
            RolloutSettings,
            num_generations=config.num_generations_eval,
            max_completion_length=config.eval_length,
            temperature=temperature,
            top_k=config.eval_top_k,
            top_p=config.eval_top_p,
        )
        return config.select(cls, rollout=rollout)

    @property
    def is_sampled(self) -> bool:
        return self.rollout.temperature > 0


def _estimate[T](name: str, interval: Callable[[list[T]], Estimate], values: list[T]) -> dict[str, float | None]:
    return dict(zip((name, f"{name}_low", f"{name}_high"), interval(values))) if values else {name: None}


def _said(turn: Message) -> str:
    return " ".join(filter(None, [str(turn["content"]), *map(call_text, turn.get("tool_calls", ()))]))


@dataclass(frozen=True)
class Evaluation:
    groups: Sequence[Group]
    logged: dict[str, float]
    pass_threshold: float
    with_agents: Collection[str | None] = ()  # the datasets whose episodes an agent runs
    is_part: bool = False  # of a mixture's

    @classmethod
    def run(cls, collector: Collector, tasks: Sequence[Task], settings: EvaluationSettings) -> Evaluation:
        """The seeds are the same at every step, so that before and after differ by the model alone."""
        groups: list[Group] = []
        logs: defaultdict[str, list[tuple[float, int]]] = defaultdict(list)  # each batch's mean and size
        size = _PROMPTS_AT_ONCE * collector.ranks.size
        for start in range(0, len(tasks), size):
            seed = derive_seed(settings.seed, "evaluation", start)
            more, logged = collector.collect(tasks[start : start + size], seed, settings.rollout, Stopwatch())
            groups += more
            for name, mean in logged.items():
                logs[name].append((mean, len(more)))
        means = {name: fmean(*zip(*batches)) for name, batches in logs.items()}
        return cls(groups, means, settings.pass_threshold, agent_datasets(collector.worlds))

    def with_teacher_kl(self, policy: Logprobs, teacher: Logprobs) -> Evaluation:
        episodes = [episode for group in self.groups for episode in group.episodes if episode.num_actions]
        if not episodes:
            return self
        gaps = torch.cat([*policy(episodes)]) - torch.cat([*teacher(episodes)])
        return replace(self, logged=self.logged | {"teacher_kl": float(gaps.mean())})

    @property
    def prompt_rewards(self) -> list[float | None]:
        rewards = (scored(score.reward for score in group.scores) for group in self.groups)
        return [fmean(values) if values else None for values in rewards]

    def outcome(self, episode: Episode, score: Score) -> str:
        verdict = next(iter(scored(score.terms.values())), None)
        if score.reward is None or verdict is None:
            return "unscored"
        if verdict >= self.pass_threshold:
            return "correct"
        return "truncated" if episode.truncated else "unparsed" if score.extras.get("unparsed") else "wrong"

    def metrics(self, baseline: Sequence[float | None] | None = None) -> dict[str, Any]:
        """`baseline` is another evaluation's `prompt_rewards`, on the same prompts."""
        outcomes = [Counter(map(self.outcome, group.episodes, group.scores)) for group in self.groups]
        size = len(self.groups[0].episodes)
        metrics: dict[str, Any] = _estimate("reward", mean_interval, scored(self.prompt_rewards))
        for k in sorted({size, *(2**power for power in range(size.bit_length()))}):
            counts = [(size - each["unscored"], each["correct"]) for each in outcomes]
            chances = [pass_at_k(n, correct, k) for n, correct in counts if n >= k]
            metrics |= _estimate(f"pass@{k}", mean_interval, chances)
        if baseline is not None:
            pairs = zip(baseline, self.prompt_rewards, strict=True)
            both = [(before, after) for before, after in pairs if before is not None and after is not None]
            metrics |= _estimate("reward_change", change_interval, both)
        episodes = [episode for group in self.groups for episode in group.episodes]
        metrics |= {outcome: sum(each[outcome] for each in outcomes) / len(episodes) for outcome in OUTCOMES}
        metrics |= reward_terms(self.groups) | interaction_metrics(self.groups, self.with_agents)
        metrics |= {"prompts": len(self.groups), "completions/mean_length": fmean(e.num_actions for e in episodes)}
        for dataset, (part, before) in self._by_dataset(baseline).items():
            own = part.metrics(before).items()
            metrics |= {
                f"datasets/{dataset}/{name[5:]}": value for name, value in own if f"{name}_".startswith(_BY_DATASET)
            }
        return {f"eval_{name}": value for name, value in (self.logged | metrics).items()}

    def _by_dataset(self, baseline: Sequence[float | None] | None) -> dict[str, tuple[Evaluation, Any]]:
        """Each one's part, with its part of the baseline."""
        return {
            name: (
                replace(self, groups=[self.groups[n] for n in places], logged={}, is_part=True),
                baseline and [baseline[n] for n in places],
            )
            for name, places in places_by_dataset(() if self.is_part else self.groups).items()
        }

    def _examples(self, count: int) -> list[Group]:
        """Up to `count`, evenly spaced, but at least one from each dataset of a mixture."""
        datasets = [*places_by_dataset(self.groups).values()] or [[*range(len(self.groups))]]
        each = max(count // len(datasets), 1)
        return [self.groups[place] for places in datasets for place in places[:: math.ceil(len(places) / each)]]

    def samples(self, decode: Decode) -> list[dict[str, Any]]:
        """One reply to each of a few prompts."""
        firsts = (Group(group.task, group.episodes[:1], group.scores[:1]) for group in self._examples(4))
        return [group_record(group, (), decode) for group in firsts]

    def describe(self, title: str, baseline: Sequence[float | None] | None = None) -> Iterator[str]:
        metrics = self.metrics(baseline)

        def estimate(name: str, form: str) -> str:
            mean, low, high = (metrics.get(f"eval_{name}{suffix}") for suffix in ("", "_low", "_high"))
            interval = f" (95%: {low:{form}} to {high:{form}})" if low is not None else ""
            return "none" if mean is None else f"{mean:{form}}{interval}"

        # Distillation may have no rewards.
        is_scored = "teacher_kl" not in self.logged or metrics["eval_reward"] is not None
        results = [f"reward {estimate('reward', '.3f')}"] if is_scored else []
        if "teacher_kl" in self.logged:
            results.append(f"KL to the teacher {self.logged['teacher_kl']:.3g} nats a token")
        yield f"{title}, on {len(self.groups)} held-out prompts: {', '.join(results)}"
        if baseline is not None and is_scored:
            yield f"  change on the same prompts: {estimate('reward_change', '+.3f')}"
        for name, places in places_by_dataset(self.groups if is_scored else ()).items():
            change = f", change {estimate(f'datasets/{name}/reward_change', '+.3f')}" if baseline is not None else ""
            yield f"  {name}, {len(places)} prompts: reward {estimate(f'datasets/{name}/reward', '.3f')}{change}"
        # Right and wrong mean little for a reward that comes in fine shades.
        verdicts = {next(iter(score.terms.values()), None) for group in self.groups for score in group.scores}
        graded = is_scored and all(verdict is None or verdict.is_integer() for verdict in verdicts)
        if is_scored:
            shown = OUTCOMES if graded else ("truncated", "unscored")
            yield "  " + ", ".join(f"{name} {metrics[f'eval_{name}']:.1%}" for name in shown)
        if (size := len(self.groups[0].episodes)) > 1 and graded:
            yield f"  pass@1 {estimate('pass@1', '.1%')}, pass@{size} {estimate(f'pass@{size}', '.1%')}"
        for group in self._examples(3) if places_by_dataset(self.groups) else self.groups[:3]:
            prompt, episode, score = group.opening.prompt, group.episodes[0], group.scores[0]
            question = prompt if isinstance(prompt, str) else str(text_of(prompt[-1].get("content")))
            replies = " -> ".join(repr(_said(turn)[:200]) for turn in episode.sequences[-1].messages[:7])
            label = self.outcome(episode, score) if graded or score.reward is None else f"{score.reward:.3g}"
            yield f"  {question[-100:]!r} -> {replies}" + (f" [{label}]" if is_scored else "")
