"""Times two steps of each recipe through Python, `llmrl` and `accelerate launch`, without evaluation or checkpoints."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import fields
from pathlib import Path

import yaml

# The others need a GPU, a judge's server or a trained teacher.
RECIPES = (
    "addition_grpo",
    "addition_ppo",
    "addition_sapo",
    "doors_grpo",
    "doors_ppo",
    "doors_agent_grpo",
    "mixture_grpo",
    "one_liners_grpo",
    "sentiment_ppo",
    "shapes_grpo",
)
LAUNCH = "accelerate", "launch", "--config_file", "recipes/accelerate/single.yaml"
INTERFACES = {"python": (sys.executable, __file__, "side"), "llmrl": ("llmrl",), "accelerate": (*LAUNCH, "-m", "llmrl")}
BRIEF = {"max_steps": 2, "eval_size": None, "eval_dataset": None, "save_steps": 0}


def train_in_python(algorithm, file):
    import llmrl

    config_class, trainer_class = (getattr(llmrl, f"{algorithm.upper()}{part}") for part in ("Config", "Trainer"))
    inputs = yaml.safe_load(Path(file).read_text())
    options = {field.name: inputs.pop(field.name) for field in fields(config_class) if field.name in inputs}
    trainer_class(args=config_class(**options), **inputs).train()


def seconds(recipe, interface, changes):
    """Of the whole command, and of its last step."""
    algorithm = "ppo" if recipe.endswith("_ppo") else "grpo"
    with tempfile.TemporaryDirectory() as folder:
        settings = yaml.safe_load(Path(f"recipes/{recipe}.yaml").read_text()) | BRIEF | changes
        config = Path(folder, "config.yaml")
        config.write_text(yaml.safe_dump(settings | {"output_dir": f"{folder}/run"}, sort_keys=False))
        started = time.perf_counter()
        finished = subprocess.run([*INTERFACES[interface], algorithm, "--config", config], capture_output=True)
        if finished.returncode:
            sys.exit(finished.stderr.decode())
        last = Path(folder, "run/metrics.jsonl").read_text().splitlines()[-1]
        return time.perf_counter() - started, json.loads(last)["step_time"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipes", nargs="*", default=RECIPES)
    parser.add_argument("--interfaces", nargs="+", choices=INTERFACES, default=list(INTERFACES))
    parser.add_argument("--changes", type=yaml.safe_load, default={}, help="such as '{prompts_per_step: 1}'")
    options = parser.parse_args()
    os.chdir(Path(__file__).parents[2])
    print("Recipe", *options.interfaces, "(seconds: the command; its last step)", sep=" | ")
    for recipe in options.recipes:
        cells = ("{:.0f}; {:.1f}".format(*seconds(recipe, each, options.changes)) for each in options.interfaces)
        print(recipe, *cells, sep=" | ", flush=True)


if __name__ == "__main__":
    train_in_python(sys.argv[2], sys.argv[4]) if sys.argv[1:2] == ["side"] else main()
