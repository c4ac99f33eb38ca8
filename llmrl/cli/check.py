"""llmrl check"""

from typing import Any

import llmrl
from llmrl.cli.arguments import config_class_for, parse
from llmrl.cli.training import RESUMING, quiet_loading
from llmrl.config import PPOConfig
lazy from llmrl.reporting.display import Display
lazy from llmrl.trainers.check import preflight

DESCRIPTION = (
    "Try one step of a run, write nothing, and exit with 1 if the run cannot learn. "
    "The run is taken for PPO if one of PPO's own options, such as critic, is set."
)
OPTIONS: dict[str, Any] = {
    "all_rows": (bool, "Check the length of every row, not only of the first 10,000."),
    **{name: (kind, "Ignored, so that a run's own file can be checked.") for name, (kind, _) in RESUMING.items()},
}


def main(argv: list[str]) -> int:
    given, config = parse("check", DESCRIPTION, config_class_for(argv), OPTIONS, argv)
    all_rows, *_ = map(given.pop, OPTIONS)
    quiet_loading()

    trainer = (llmrl.PPOTrainer if isinstance(config, PPOConfig) else llmrl.GRPOTrainer)(args=config, **given)
    display, failed = Display(enabled=trainer.ranks.is_main), False
    for finding in preflight(trainer, all_rows=bool(all_rows)):
        display.say(f"{finding.level:5} {finding.text}", style={"warn": "yellow", "FAIL": "red"}.get(finding.level))
        failed |= finding.level == "FAIL"
    display.say("This run cannot learn its task as it is." if failed else "This run can learn.")
    return int(failed)
