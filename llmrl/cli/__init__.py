"""The `llmrl` command. Each subcommand is a module with `main(argv)`, imported only when it is chosen."""

import argparse
import importlib
import sys

from llmrl.errors import RunError, UsageError
from llmrl.progress import expendable_output
from llmrl.reporting.display import printable

_COMMANDS = {
    "grpo": "train with GRPO or one of its relatives",
    "ppo": "train with PPO and a critic",
    "eval": "score a model on held-out prompts",
    "check": "find out in one step whether a run can learn",
    "report": "write an HTML page about one or more runs",
    "export": "merge an adapter into its base model",
    "classic": "run a tabular or control algorithm",
}


def main(argv: list[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    parser = argparse.ArgumentParser(prog="llmrl", description="RL fine-tuning for causal language models.")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in _COMMANDS.items():
        commands.add_parser(name, help=summary)
    command = parser.parse_args(argv[:1]).command
    with expendable_output():
        return _run(command, argv[1:])


def _run(command: str, argv: list[str]) -> int:
    try:
        return importlib.import_module(f"llmrl.cli.{command}").main(argv) or 0
    except (UsageError, RunError) as error:
        sys.last_exc = error  # As for any uncaught error, so that a rank does not wait for the others as it exits.
        # The message may quote a dataset or a model.
        print(f"llmrl {command}: error: {printable(str(error))}", file=sys.stderr)
        return 2 if isinstance(error, UsageError) else 1
    except KeyboardInterrupt:
        return 130
