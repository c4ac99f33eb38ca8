"""Takes a tiny random model of each family through training, resuming, exporting and reopening.

Prints the tables in docs/models.md, and exits with 1 if a cell neither passes nor is refused with a reason.
"""

import argparse
import io
import itertools
import logging
import os
import sys
import tempfile
import traceback
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from typing import Any, NamedTuple

os.environ.setdefault("ACCELERATE_USE_CPU", "true")
sys.path.insert(0, str(Path(__file__).parents[1]))

import torch
import transformers
from peft import PeftModel

from llmrl import UsageError
from llmrl.runs.export import export
from tests import vision
from tests.families import FAMILIES, auto_class, make_family
from tests.tiny import Spy, flat_weights, make_trainer, own_logprobs, save

# In nats. In bf16, rounding can tip a near tie between two experts and move a token far, so the median counts there.
TOLERANCE = {"fp32": 1e-4, "bf16": 0.06}
SUMMARY = {"fp32": torch.max, "bf16": torch.median}
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}
OPTIONS = {"max_completion_length": 3, "num_generations": 2, "beta": 0.1, "max_steps": 2, "save_steps": 1}
# Longer than the tiny models' windows, and of two lengths so that the plain path pads. A prompt's tie between
# experts moves all of its replies, so a median needs several prompts.
ROWS = [{"prompt": text} for text in ("Say something:", "Say yes:", "Name a colour!", "And now?", "Count to three")]

PICTURE_ROWS = [{"prompt": vision.asking(vision.noise(seed), "Say what:")} for seed in range(2)]


class Cell(NamedTuple):
    kind: str
    weights: str
    precision: str


CELLS = [Cell(*each) for each in itertools.product(("grpo", "ppo"), ("full", "LoRA"), ("fp32", "bf16"))]


class Passed(NamedTuple):
    path: str
    gap: float  # the larger of the sampler's and the trainer's from the model's own log-probabilities


class Mismatch(Exception):
    pass


def require(holds: Any, failure: str) -> None:
    if not holds:
        raise Mismatch(failure)


@torch.no_grad()
def scored(model: Any, processor: Any, groups: list[Any]) -> torch.Tensor:
    if processor is None:
        return torch.cat([own_logprobs(model, episode) for group in groups for episode in group])
    pairs = [(row["prompt"], episode) for row, group in zip(PICTURE_ROWS, groups) for episode in group]
    return torch.cat([vision.own_logprobs(model, processor, *pair) for pair in pairs])


def run_cell(family: str, cell: Cell, base: str, folder: Path, pictures: bool) -> Passed:
    """`base` is the folder of the starting model."""
    options = OPTIONS | {"use_peft": cell.weights == "LoRA", "precision": cell.precision}
    rows = PICTURE_ROWS if pictures else ROWS
    options |= {"model": base, "rows": rows, "tokenizer": base if pictures else None}
    if cell.kind == "ppo":
        options["critic"] = "separate" if cell.precision == "fp32" else "shared"
    opened = auto_class(family).from_pretrained

    trainer = make_trainer(folder / "run", cell.kind, **options)
    session, start, spy = trainer.session, flat_weights(trainer), Spy(trainer)
    trainer.train()
    require(spy.gradients and not torch.equal(flat_weights(trainer), start), "training moved nothing")

    # Plain transformers and peft open what was saved, and that model is the judge of the sampler and the trainer.
    def reopened(dtype: torch.dtype) -> Any:
        if cell.weights == "LoRA":
            return PeftModel.from_pretrained(opened(base, dtype=dtype), folder / "run/final").eval()
        return opened(folder / "run/final", dtype=dtype)

    def processor(name: str) -> Any:
        return transformers.AutoProcessor.from_pretrained(folder / name) if pictures else None

    groups = session.sample(rows, max_completion_length=6)
    episodes = [episode for group in groups for episode in group]
    own = scored(reopened(DTYPES[cell.precision]), processor("run/final"), groups)
    drawn = torch.tensor([logprob for episode in episodes for logprob in episode.logprobs])
    found = {"sampler": drawn, "trainer": torch.cat(session.logprobs(episodes))}
    gaps = {part: float(SUMMARY[cell.precision]((logprobs - own).abs())) for part, logprobs in found.items()}
    for part, size in gaps.items():
        require(size <= TOLERANCE[cell.precision], f"the {part} is {size:.2g} nats from the saved model")

    resumed = make_trainer(folder / "resumed", cell.kind, **options | {"save_steps": 0})
    resumed.train(resume_from_checkpoint=folder / "run/checkpoint-1")
    require(torch.equal(flat_weights(resumed), flat_weights(trainer)), "the resumed run differs from the unbroken one")

    export(folder / "run", folder / "exported")
    exported, report = opened(folder / "exported", dtype=torch.float32, output_loading_info=True)
    require(not report["missing_keys"], f"the export lacks {sorted(report['missing_keys'])[:1]}")
    exact = own if cell.precision == "fp32" else scored(reopened(torch.float32), processor("run/final"), groups)
    size = float((scored(exported, processor("exported"), groups) - exact).abs().max())
    require(size <= TOLERANCE["fp32"], f"the export is {size:.2g} nats from the saved model")
    return Passed("plain" if session.networks.policy.traits.plain_reason else "packed", max(gaps.values()))


def run_family(family: str, cells: list[Cell], pictures: bool = False) -> dict[Cell, Passed | Exception]:
    results: dict[Cell, Passed | Exception] = {}
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
        model, processor = (
            (vision.make_seer(family), vision.make_processor(family)) if pictures else (make_family(family), None)
        )
        base = save(model, Path(folder, "base"), processor)
        for cell in cells:
            try:
                results[cell] = run_cell(family, cell, base, Path(folder, "-".join(cell)), pictures)
            except Exception as error:
                results[cell] = error
    return results


def table_row(family: str, results: dict[Cell, Passed | Exception]) -> str:
    passed = {cell: result for cell, result in results.items() if isinstance(result, Passed)}

    def verdict(weights: str) -> str:
        errors = [result for cell, result in results.items() if cell.weights == weights and cell not in passed]
        if not errors:
            return "passes" if any(cell.weights == weights for cell in passed) else "not run"
        worst = min(errors, key=lambda error: isinstance(error, UsageError))
        return f"{'refused' if isinstance(worst, UsageError) else 'FAILS'}: {str(worst).partition('\n')[0]:.200}"

    def worst_gap(precision: str) -> str:
        gaps = [result.gap for cell, result in passed.items() if cell.precision == precision]
        return f"{max(gaps):.0e}".replace("e-0", "e-") if gaps else ""

    paths = " or ".join(sorted({result.path for result in passed.values()}))
    return (
        f"| `{family}` | {paths} | {verdict('full')} | {verdict('LoRA')} | {worst_gap('fp32')} | {worst_gap('bf16')} |"
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*", choices=FAMILIES, metavar="FAMILY", help="model types; all if unset")
    parser.add_argument("--only", nargs="+", default=[], choices=sorted({word for cell in CELLS for word in cell}))
    parser.add_argument("--pictures", action="store_true", help="with pictures in the prompts")
    arguments = parser.parse_args()
    if arguments.pictures and (blind := set(arguments.families) - vision.SEEING.keys()):
        parser.error(f"{min(blind)} has no tiny processor in tests/vision.py")
    transformers.logging.set_verbosity_error()
    logging.getLogger("llmrl").setLevel(logging.ERROR)
    cells, failed = [cell for cell in CELLS if set(arguments.only) <= set(cell)], False
    print("| Model type | Path | Full | LoRA | Gap in fp32 | Gap in bf16 |\n|---|---|---|---|---|---|")
    for family in arguments.families or (sorted(vision.SEEING) if arguments.pictures else FAMILIES):
        results = run_family(family, cells, arguments.pictures)
        print(table_row(family, results), flush=True)
        for cell, result in results.items():
            if not isinstance(result, Passed | UsageError):
                failed = True
                details = traceback.format_exception(result, limit=0 if isinstance(result, Mismatch) else -3)
                print(family, *cell, "".join(details), file=sys.stderr)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
