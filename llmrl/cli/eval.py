"""llmrl eval"""

import json
from itertools import count
from pathlib import Path
from typing import Any

from llmrl.cli.arguments import TRAINING_ONLY, config_class_for, held_out_by_run, parse
from llmrl.cli.training import RESUMING, quiet_loading
from llmrl.errors import UsageError
from llmrl.runs import logs, settings_file
lazy from llmrl.distributed.ranks import Ranks
lazy from llmrl.reporting.display import Display
lazy from llmrl.reporting.metrics import group_record
lazy from llmrl.runs.export import newest_weights
lazy from llmrl.trainers.standalone import evaluate_model

DESCRIPTION = (
    "Score a model on held-out prompts. `llmrl eval RUN` scores a run's newest weights, with its options for data, "
    "rewards and evaluation. Flags win over those."
)
OPTIONS: dict[str, Any] = {
    "baseline": (str, "Another model to score on the same prompts, for a paired comparison."),
    "output": (
        str,
        "A JSON file for the metrics and each prompt, reply and score; with RUN, a new one in that folder.",
    ),
    **{name: (kind, "Ignored, so that a run's own file serves.") for name, (kind, _) in RESUMING.items()},
}


def main(argv: list[str]) -> None:
    run = Path(argv[0]).expanduser() if argv and not argv[0].startswith("-") else None
    if run is not None:
        if (file := settings_file.find(run)) is None:
            raise UsageError(f"{run} is not a run's folder: it holds no config.yaml. For a model, use --model.")
        argv = ["--config", str(file), *argv[1:]]
    origin = settings_file.working_directory(file) if run and file else None
    given, config = parse("eval", DESCRIPTION, config_class_for(argv), OPTIONS, argv, paths_from=origin)
    baseline, output, *_ = map(given.pop, OPTIONS)
    given = {name: value for name, value in given.items() if name not in TRAINING_ONLY}
    given["run_size"] = held_out_by_run(argv)
    given["run_rows"] = logs.held_out_rows(run) if run else None
    quiet_loading()
    is_main = Ranks.join().is_main
    display, before = Display(enabled=is_main), None
    if run is not None and not any(flag.partition("=")[0] == "--model" for flag in argv):
        weights, damaged = newest_weights(run)
        for path, damage in damaged.items():
            display.warn(f"{path} is damaged: {damage}.")
        given["model"] = str(weights)
    if run is not None and output is None:
        output = next(path for number in count(1) if not (path := run / f"eval-{number}.json").exists())

    if baseline:
        evaluation, _ = evaluate_model(config=config, **(given | {"model": baseline}))
        display.say("\n".join(evaluation.describe(baseline)))
        before = evaluation.prompt_rewards
    evaluation, decode = evaluate_model(config=config, **given)
    display.say("\n".join(evaluation.describe(given["model"], before)))
    if output and is_main:
        prompts = [group_record(group, (), decode) for group in evaluation.groups]
        results = {**evaluation.metrics(before), "prompts": prompts}
        Path(output).parent.mkdir(parents=True, exist_ok=True)
        Path(output).write_text(json.dumps(results, indent=1, default=str) + "\n")
        display.say(f"Each prompt, reply and score is in {output}.")
