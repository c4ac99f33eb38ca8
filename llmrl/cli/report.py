"""`llmrl report`: one HTML page about one or more runs."""

import argparse
from pathlib import Path

lazy from llmrl.reporting.html import write_report


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="llmrl report", description="Write one self-contained HTML page about runs.")
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUN", help="A run's output_dir; several are overlaid.")
    parser.add_argument("-o", "--output", type=Path, help="The page to write; report.html in the first run if unset.")
    return parser


def main(argv: list[str]) -> None:
    args = make_parser().parse_args(argv)
    output = args.output or args.runs[0] / "report.html"
    write_report(args.runs, output)
    print(output)
