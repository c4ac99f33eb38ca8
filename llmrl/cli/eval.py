"""llmrl eval"""

import json
from pathlib import Path
from typing import Any

from llmrl.cli.arguments import config_class_for, parse
from llmrl.cli.training import quiet_loading
lazy from llmrl.reporting.display import Display
lazy from llmrl.trainers.standalone import evaluate_model

_DESCRIPTION = (
    "Score a model on held-out prompts. Takes a run's options, and uses those for data, rewards and evaluation: "
    "llmrl eval --config RUN/config.yaml --model RUN/final --baseline MODEL"
)
_EXTRA: dict[str, Any] = {
    "baseline": (str, "Another model to score on the same prompts, for a paired comparison."),
    "output": (str, "Also write the metrics to this JSON file."),
}


def main(argv: list[str]) -> None:
    given, config = parse("eval", _DESCRIPTION, config_class_for(argv), _EXTRA, argv)
    output, baseline = given.pop("output"), given.pop("baseline")
    quiet_loading()

    display, before = Display(), None
    if baseline:
        evaluation = evaluate_model(config=config, **(given | {"model": baseline}))
        display.say("\n".join(evaluation.describe(baseline)))
        before = evaluation.prompt_rewards
    evaluation = evaluate_model(config=config, **given)
    display.say("\n".join(evaluation.describe(given["model"], before)))
    if output:
        Path(output).parent.mkdir(parents=True, exist_ok=True)
        Path(output).write_text(json.dumps(evaluation.metrics(before), indent=1) + "\n")
