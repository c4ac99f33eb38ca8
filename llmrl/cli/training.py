"""What `llmrl grpo` and `llmrl ppo` share."""

import sys

lazy import transformers

import llmrl
from llmrl.cli.arguments import parse
from llmrl.config import TrainingConfig
from llmrl.runs.folder import RunFolder


def quiet_loading() -> None:
    """transformers' bars would fill a log file with carriage returns."""
    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()


def train(command: str, config_class: type[TrainingConfig], argv: list[str]) -> None:
    extra = {"resume_from_checkpoint": (bool | str, "Go on from this checkpoint or, with no value, from the last.")}
    given, config = parse(command, f"Train a language model with {command.upper()}.", config_class, extra, argv)
    resume = given.pop("resume_from_checkpoint")
    RunFolder(config.output_dir).starting_point(resume, config.overwrite_output_dir)
    quiet_loading()
    getattr(llmrl, f"{command.upper()}Trainer")(args=config, **given).train(resume)
