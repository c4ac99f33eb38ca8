"""Finds out in about one step whether a run can learn."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from datetime import timedelta
from statistics import median
from typing import Any

import torch

from llmrl import rewards as built_in
from llmrl.calls import declared_arguments
from llmrl.errors import UsageError
from llmrl.models.hardware import peak_memory
from llmrl.reporting.diagnosis import has_signal
from llmrl.rewards.scoring import Scorer
from llmrl.runs.state import Position
from llmrl.trainers.cheats import Cheater, Trial, gold_column, written_reply
from llmrl.trainers.findings import Finding
from llmrl.trainers.loop import Experience
from llmrl.trainers.trainer import Trainer
from llmrl.types import Episode

_GOLD_ROWS, _CHEATED_ROWS = 64, 16
_MAX_SAMPLER_GAP = 0.2
_MIN_TEACHER_KL = 1e-4


def preflight(trainer: Trainer, *, all_rows: bool = False) -> Iterator[Finding]:
    """This takes a real step, so the trainer's weights change."""
    yield from _prompts(trainer, all_rows)
    yield from _gold_answers(trainer)

    trainer.session.restart()
    position = Position(beta=trainer.args.beta)
    experience = trainer.loop.explore(position)
    yield Finding("ok", f"The first prompt, as the model reads it:\n{experience.groups[0].opening.rendered}")
    yield Finding("ok", f"A reply: {experience.groups[0].episodes[0].text[:300]!r}")
    yield from _pictures(experience)
    if trainer.loop.algorithm.setup.has_rewards:
        yield from _signal(trainer, experience)
    yield from _endings(experience)
    if trainer.ranks.is_main:  # The others lack the replies' text.
        yield from _cheats(trainer, experience)
    yield from _agreement(trainer, [episode for episode in experience.groups[0].episodes if episode.num_actions][:4])

    _, metrics = trainer.loop.learn(position, experience)
    if metrics.get("updates_not_finite"):
        yield Finding("FAIL", "The gradient is not finite. Check the scale of the rewards, or set precision to fp32.")
    elif trainer.loop.algorithm.setup.may_learn_from_ties:
        yield from _other_signal(trainer, metrics)
    seconds = sum(experience.stopwatch.seconds.values())
    whole = timedelta(seconds=round(seconds * trainer.state.max_steps))
    caveat = "" if metrics["updates"] else " No update ran, so a real step takes more of both."
    yield Finding(
        "ok",
        f"A step took {seconds:.1f} s, so {trainer.state.max_steps} would take about {whole}. "
        f"Peak memory was {peak_memory(trainer.ranks.device) / 1e9:.1f} GB.{caveat}",
    )


def _prompts(trainer: Trainer, all_rows: bool) -> Iterator[Finding]:
    if all_rows and trainer.schedule.epoch_size is None:
        raise UsageError("all_rows cannot be used on a stream, which may never end.")
    survey = trainer.schedule.survey(every_row=True) if all_rows else trainer.survey
    yield Finding(
        "warn" if survey.skipped else "ok",
        f"The prompts of {survey.rows} rows have {min(survey.lengths)} to {max(survey.lengths)} tokens (median "
        f"{median(survey.lengths):.0f}). With {trainer.args.max_completion_length} more, {survey.skipped or 'none'} "
        f"pass the context of {trainer.schedule.reader.context}.",
    )


def _pictures(experience: Experience) -> Iterator[Finding]:
    tasks = [group.task for group in experience.groups]
    if tokens := [len(shown.places) for task in tasks for shown in task.pictures]:
        yield Finding(
            "ok",
            f"{sum(bool(task.pictures) for task in tasks)} of the step's {len(tasks)} prompts have pictures, which "
            f"take {min(tokens)} to {max(tokens)} tokens each. The vision tower is frozen.",
        )


def _gold_answers(trainer: Trainer) -> Iterator[Finding]:
    """Offers each row's gold answer as the reply, to every reward that reads one."""
    drawn, _ = trainer.schedule.draw(0, min(_GOLD_ROWS, trainer.survey.rows))
    for reward in trainer.rewards:
        tasks = list({(task.dataset, task.row): task for task in drawn if reward.judges(task.dataset)}.values())
        if not tasks or (column := gold_column(reward, tasks[0])) is None:
            continue
        rows = [(task, written_reply(task, str(task.columns[column]), trainer.processing_class)) for task in tasks]
        scores, _ = Scorer([replace(reward, weight=1.0)], trainer.args.reward_timeout, 1.0).score(rows, trainer.state)
        refused = [task for task, score in zip(tasks, scores) if (score.reward or 0) < trainer.args.pass_threshold]
        text = f"{reward.name} accepts {len(tasks) - len(refused)} of {len(tasks)} gold answers from {column!r}."
        if refused:
            text += f" It refuses row {refused[0].row}'s, {refused[0].columns[column]!r:.100}."
        # A user's own reward may rightly ask for more than the bare answer.
        hopeless = len(refused) == len(tasks) and reward.name.rpartition("/")[2] in built_in.__all__
        yield Finding("FAIL" if hopeless else "warn" if refused else "ok", text)


def _cheats(trainer: Trainer, experience: Experience) -> Iterator[Finding]:
    groups = experience.groups[:_CHEATED_ROWS]
    trials = [Trial(group.opening, [episode for episode in group.episodes if not episode.error]) for group in groups]
    if not any(group.episodes[0].interaction for group in groups):
        more, _ = trainer.schedule.draw(experience.cursor, _CHEATED_ROWS - len(trials))
        trials = list({(trial.task.dataset, trial.task.row): trial for trial in [*map(Trial, more), *trials]}.values())
    args = trainer.args
    for reward in trainer.rewards:
        own = [trial for trial in trials if reward.judges(trial.task.dataset)]
        # One that needs the environments judges what was done there, not what the reply says.
        if own and reward.weight and not declared_arguments(reward.function)[0].get("environments"):
            cheater = Cheater(own, trainer.processing_class, trainer.state, args.reward_timeout, args.pass_threshold)
            yield from cheater.findings(reward)


def _other_signal(trainer: Trainer, metrics: Mapping[str, Any]) -> Iterator[Finding]:
    """With a teacher or a hook, only the gradient can tell whether there is anything to learn from."""
    is_flat = not metrics["grad_norm"] and not trainer.loop.algorithm.warms_up(1)
    if (divergence := metrics.get("teacher_kl")) is not None:
        is_copy = abs(divergence) < _MIN_TEACHER_KL
        text = f"The KL to the teacher is about {divergence:.3g} nats a token"
        yield Finding("warn", f"{text}, so it has nothing to teach.") if is_copy else Finding("ok", f"{text}.")
        is_flat |= is_copy and not ("reward" in metrics and has_signal(metrics, trainer.args.compares_groups))
    if is_flat:
        yield Finding("FAIL", "The step had no gradient to speak of: there is no signal.")


def _signal(trainer: Trainer, experience: Experience) -> Iterator[Finding]:
    metrics = experience.metrics
    summary = f"The mean reward is {metrics['reward']:.3f}" if metrics["reward"] is not None else "Nothing was scored"
    if trainer.args.compares_groups:
        summary += f", and {1 - metrics['frac_reward_zero_std']:.0%} of groups have rewards that differ"
    if not has_signal(metrics, trainer.args.compares_groups):
        advice = "Check that the reward finds the answer in the reply, or try easier prompts or more of them a step."
        if trainer.loop.algorithm.setup.may_learn_from_ties:
            yield Finding("warn", f"{summary}, so the rewards tell no reply from another. {advice}")
        else:
            yield Finding("FAIL", f"{summary}: there is no signal. {advice}")
    elif not experience.targets:
        yield Finding("FAIL", f"{summary}, but mask_truncated_completions leaves nothing to train on.")
    else:
        yield Finding("ok", f"{summary}.")


def _endings(experience: Experience) -> Iterator[Finding]:
    metrics = experience.metrics
    truncated = metrics["completions/clipped_ratio"]
    yield Finding("warn" if truncated > 0.5 else "ok", f"{truncated:.0%} of replies are truncated.")
    if "episodes/mean_turns" in metrics:
        errors = [error for group in experience.groups for episode in group.episodes if (error := episode.error)]
        failures = metrics.get("tools/failure_frequency")
        yield Finding(
            "warn" if errors or (failures or 0) > 0.5 else "ok",
            f"Episodes take {metrics['episodes/mean_turns']:.1f} turns and {metrics['tools/call_frequency']:.1f} tool "
            + ("calls." if failures is None else f"calls, of which {failures:.0%} fail.")
            + f" {len(errors)} ended in an error"
            + (f", such as {errors[0].rstrip('.')}." if errors else "."),
        )


def _agreement(trainer: Trainer, episodes: Sequence[Episode]) -> Iterator[Finding]:
    if not episodes:
        return
    trained = torch.cat(trainer.session.logprobs(episodes))
    gap = float((trained - torch.tensor([value for episode in episodes for value in episode.logprobs])).abs().mean())
    text = f"The sampler's and the trainer's log-probabilities differ by {gap:.2g} on average."
    yield Finding("ok", text) if gap < _MAX_SAMPLER_GAP else Finding("FAIL", f"{text} Rounding does not explain that.")
