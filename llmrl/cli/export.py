"""llmrl export"""

import argparse
from pathlib import Path

from llmrl.cli.training import quiet_loading
lazy from llmrl.runs.export import export


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="llmrl export",
        description="Write a model that needs nothing but transformers, with any adapter merged in.",
    )
    parser.add_argument("source", type=Path, help="A run's folder, or a model or checkpoint in it.")
    parser.add_argument("destination", type=Path, help="A new folder.")
    parser.add_argument(
        "--dtype",
        choices=["float32", "bfloat16"],
        default="float32",
        help="Choose bfloat16 if you will serve in it.",
    )
    parser.add_argument("--trust_remote_code", action="store_true", help="Run the code that comes with the model.")
    return parser


def main(argv: list[str]) -> None:
    options = make_parser().parse_args(argv)
    quiet_loading()

    done = export(options.source, options.destination, options.dtype, trust_remote_code=options.trust_remote_code)
    for path, damage in done.damaged.items():
        print(f"Warning: {path} is damaged: {damage}.")
    print(f"Wrote {options.destination} from {done.source}" + ("." if done.step is None else f", at step {done.step}."))
    if done.is_witnessed:
        print("It gives the log-probabilities that the live model gave when it was saved.")
    print(f"Merged and reloaded, its log-probabilities differ by {done.change:.1g} on average.")
