"""What `llmrl grpo` and `llmrl ppo` share."""

import sys

lazy import transformers

import llmrl
from llmrl.cli.arguments import Extra, parse
from llmrl.config import TrainingConfig
lazy from llmrl.runs.folder import RunFolder

RESUMING: Extra = {
    "resume_from_checkpoint": (bool | str, "Go on from this checkpoint or, with no value, from the last."),
    "allow_changes": (list[str] | str, "Options and inputs that may differ from the checkpoint's."),
}


def quiet_loading() -> None:
    """transformers' bars would fill a log file with carriage returns."""
    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()


def train(command: str, config_class: type[TrainingConfig], argv: list[str]) -> None:
    given, config = parse(command, f"Train a language model with {command.upper()}.", config_class, RESUMING, argv)
    resume, allowed = given.pop("resume_from_checkpoint"), given.pop("allow_changes") or ()
    RunFolder(config.output_dir).check_free(resume, config.overwrite_output_dir)
    quiet_loading()
    getattr(llmrl, f"{command.upper()}Trainer")(args=config, **given).train(resume, allow_changes=allowed)
