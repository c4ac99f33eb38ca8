"""Failures that the user can fix. The command line prints these without a traceback."""

from llmrl.redaction import scrubbed


class _Message(Exception):
    """It may quote the user's settings, or a server's answer to them."""

    def __init__(self, message: str = "") -> None:
        super().__init__(scrubbed(message))


class UsageError(_Message, ValueError):
    """A setting, file, model or dataset that llmrl cannot use. The message names the cause and the fix."""


class RunError(_Message, RuntimeError):
    """Something went wrong while a run was under way: a reward, an engine or the optimisation itself."""


class RewardError(RunError):
    """A reward failed, or returned what cannot be used."""


class HookError(RunError):
    """An advantage_func or loss_func failed, or returned what cannot be used."""


class Terminated(SystemExit):
    """A signal has stopped the run. Unlike a `sys.exit()` in a user's code, this is no failure of that code."""
