"""How a run describes itself: in config.yaml, and on the terminal as it starts."""

from pathlib import Path
from typing import Any

from llmrl.config import TrainingConfig
from llmrl.config.mixture import is_mixture
from llmrl.data.files import is_file_list
from llmrl.data.schedule import Survey
from llmrl.references import describe
from llmrl.reporting.display import shortened
from llmrl.session import Session


def recorded(given: Any) -> Any:
    """An argument as config.yaml holds it."""
    if isinstance(given, list | tuple):
        return [recorded(each) for each in given]
    if isinstance(given, dict):
        return {name: recorded(each) for name, each in given.items()}
    return given if isinstance(given, str | Path | int | float | None) else describe(given)


def recorded_rows(rows: Any) -> Any:
    if is_mixture(rows):
        return {
            name: {key: (recorded_rows if key.endswith("_dataset") else recorded)(each) for key, each in part.items()}
            for name, part in rows.items()
        }
    if isinstance(rows, dict):
        return {name: recorded_rows(each) for name, each in rows.items()}
    return "<rows, passed in Python>" if isinstance(rows, list | tuple) and not is_file_list(rows) else recorded(rows)


def summary(
    args: TrainingConfig, session: Session, survey: Survey, steps: int, *, has_reward_model: bool, has_agent: bool
) -> str:
    policy, count = session.networks.policy, sum(master.numel() for master in session.weights.masters.values())
    lines = [
        f"Training {count:,} weights at {args.learning_rate:g} for {steps} steps of "
        f"{args.prompts_per_step} x {args.num_generations} completions, "
        f"in {str(policy.dtype).removeprefix('torch.')} on {session.ranks.size} x {policy.device.type}."
    ]
    if preset := getattr(args, "preset", None):
        names = dict.fromkeys(name for settings in args.presets.values() for name in settings)
        lines.append(f"Preset {preset}: " + ", ".join(f"{name}={getattr(args, name)}" for name in names))
    if session.networks.teacher:
        lines.append(f"Distilling from a teacher, with teacher_coef={args.teacher_coef:g}.")
    if args.beta and has_reward_model:
        lines.append(f"A KL term of beta={args.beta:g} holds the policy near its start.")
    if survey.evaluated:
        lines.append(f"Leaving out {survey.evaluated} of the first {survey.rows} rows, whose prompts are held out.")
    if survey.skipped:
        lines.append(f"Skipping {survey.skipped} of the first {survey.rows} rows, which do not fit the context.")
    if not has_agent:  # It writes its own.
        lines.append(f"The first prompt, as the model reads it: {shortened(survey.first_prompt, 1000)!r}")
    return "\n".join(lines)
