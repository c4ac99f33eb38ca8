"""Failures that the user can fix. The command line prints these without a traceback."""


class UsageError(ValueError):
    """A setting, file, model or dataset that llmrl cannot use. The message names the cause and the fix."""


class RunError(RuntimeError):
    """Something went wrong while a run was under way: a reward, an engine or the optimisation itself."""


class RewardError(RunError):
    """A reward failed, or returned what cannot be used."""


class Terminated(SystemExit):
    """A signal has stopped the run. Unlike a `sys.exit()` in a user's code, this is no failure of that code."""
