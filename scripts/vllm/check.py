"""Trains the quickstart task through a real vLLM server on loopback, and fails if anything is amiss.

    python scripts/vllm/check.py [lora] [lora-ahead] [faults] [full] [full-ahead]

Run it from the repository's root. It starts the server with serve.sh, and stops it at the end.
"""

import argparse
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from statistics import fmean, median
from typing import Any
from unittest.mock import patch

import torch
import yaml
from transformers import AutoModelForCausalLM

from llmrl import GRPOConfig, GRPOTrainer
from llmrl.engines.vllm import weights as vllm_export
from llmrl.engines.vllm.server import Server
from llmrl.errors import RunError, UsageError
from llmrl.models.hardware import compute_dtype, default_device
from llmrl.runs.state import Position

SERVE = str(Path(__file__).with_name("serve.sh"))
RECIPE = yaml.safe_load(Path("recipes/addition_grpo.yaml").read_text())
GAP = "sampling/sampling_logp_difference/mean"
SMALL = {"eval_size": None, "prompts_per_step": 2, "max_completion_length": 12}


@contextmanager
def real_server(log: Path) -> Iterator[str]:
    subprocess.run([SERVE, "--install"], check=True)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with log.open("w") as output:
        environment = {**os.environ, "PORT": str(port)}
        server = subprocess.Popen(
            [SERVE, RECIPE["model"]], env=environment, stdout=output, stderr=output, start_new_session=True
        )
    try:
        deadline = time.monotonic() + 600
        while "startup complete" not in log.read_text():
            if server.poll() is not None or time.monotonic() > deadline:
                sys.exit(f"vLLM did not start. See {log}.")
            time.sleep(1)
        yield f"http://127.0.0.1:{port}"
    finally:
        with suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)
        server.wait()


def trainer_for(url: str, folder: Path, **changes: Any) -> GRPOTrainer:
    settings = RECIPE | {"vllm_server_base_url": url, "output_dir": str(folder), "save_steps": 0} | changes
    # These runs are too short for the recipe's decay.
    settings["lr_scheduler_type"] = "constant"
    inputs = {name: settings.pop(name) for name in ("model", "train_dataset", "reward_funcs")}
    return GRPOTrainer(args=GRPOConfig(**settings), **inputs)


def read_log(folder: Path, name: str) -> list[dict[str, Any]]:
    return [json.loads(line) for line in (folder / f"{name}.jsonl").read_text().splitlines()]


def train(url: str, folder: Path, **changes: Any) -> None:
    trainer_for(url, folder, **changes).train()
    steps = read_log(folder, "metrics")
    names = ("step_time", "time/sync", "time/rollout", "time/update")
    times = ", ".join(f"{name} {median(step[name] for step in steps):.2f} s" for name in names)
    gaps = [step[GAP] for step in steps if GAP in step]
    print(f"Medians: {times}. Sampler gap: mean {fmean(gaps):.3f}, largest {max(gaps):.3f}.")
    assert len(steps) == changes["max_steps"] and max(gaps) < 0.1


@contextmanager
def refused(words: str) -> Iterator[None]:
    try:
        yield
    except (RunError, UsageError) as error:
        if words not in str(error):
            raise
        print(f"Refused, as it should be: {error}")
    else:
        sys.exit(f"There was no error about {words!r}.")


def varied(completion_ids: list[list[int]]) -> list[int]:
    """A reward under which groups do not tie, so that every step updates."""
    return [sum(ids) % 7 for ids in completion_ids]


def lora(url: str, folder: Path) -> None:
    train(url, folder, use_peft=True, max_steps=8, eval_size=100)
    assert read_log(folder, "evaluations")[-1]["eval_reward_change_low"] > 0.1


def faults(url: str, folder: Path) -> None:
    """Each of these leaves the server's own weights as they were."""
    other = AutoModelForCausalLM.from_pretrained(RECIPE["model"])
    torch.manual_seed(0)
    for weight in other.parameters():
        weight.data *= 1 + 0.05 * torch.randn_like(weight)
    with refused("does not run the trainer's model"):
        trainer_for(url, folder / "other", model=other, use_peft=True, **SMALL).train()

    with patch.object(vllm_export, "_write"), refused("Set vllm_weights_dir"):
        trainer_for(url, folder / "unshared", **SMALL).train()

    # In bf16, rounding makes the smallest update show in the trainer's scores. In fp32 it takes one of the usual size.
    rate = 1e-7 if compute_dtype("auto", default_device()) == torch.bfloat16 else 1e-5
    with patch.object(Server, "_reload"), refused("stale weights"):
        trainer_for(url, folder / "stale", reward_funcs=varied, learning_rate=rate, max_steps=2, **SMALL).train()


def full(url: str, folder: Path) -> None:
    train(url, folder / "plain", max_steps=3, eval_size=None)

    stops = ["=", " is"]
    changes = SMALL | {"reward_funcs": varied, "temperature": 0.7, "stop_strings": stops, "max_steps": 1}
    trainer = trainer_for(url, folder / "stops", **changes)
    groups = trainer.loop.explore(Position(beta=0.0)).groups
    episodes = [episode for group in groups for episode in group.episodes]
    trainer.train()
    decode = trainer.processing_class.decode
    stopped = [episode for episode in episodes if any(stop in episode.text for stop in stops)]
    assert stopped and all(episode.finish == "stop" for episode in stopped)
    assert not any(stop in decode(episode.completion_ids[:-1]) for episode in stopped for stop in stops)
    print(f"{len(stopped)} of {len(episodes)} replies ended at a stop string.")
    (step,) = read_log(folder / "stops", "metrics")
    print(f"Sampler gap at temperature 0.7: {step[GAP]:.3f}.")
    assert step[GAP] < 0.1


def ahead(url: str, folder: Path, *, use_peft: bool) -> None:
    """Replies are under way while the weights change. Updates are small, so that the sampler's gap still tells."""
    changes = SMALL | {"reward_funcs": varied, "max_completion_length": 48, "learning_rate": 1e-7, "max_steps": 5}
    train(url, folder, use_peft=use_peft, max_staleness=2, **changes)
    assert [step["staleness"] for step in read_log(folder, "metrics")] == [0, 1, 2, 2, 2]


def main() -> None:
    # In this order, since full weights replace the base that an adapter needs.
    checks: dict[str, Callable[[str, Path], None]] = {
        "lora": lora,
        "lora-ahead": partial(ahead, use_peft=True),
        "faults": faults,
        "full": full,
    }
    checks["full-ahead"] = partial(ahead, use_peft=False)
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checks", nargs="*", default=list(checks), help="all if none is named")
    chosen = parser.parse_args().checks
    if unknown := set(chosen) - set(checks):
        parser.error(f"there is no check called {min(unknown)}")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("Stopped."))
    folder = Path(tempfile.mkdtemp(prefix="llmrl-vllm-"))
    print(f"The runs and the server's log go to {folder}.")
    with real_server(folder / "server.log") as url:
        for name, check in checks.items():
            if name in chosen:
                check(url, folder / name)
                print(f"Passed: {name}")


if __name__ == "__main__":
    main()
