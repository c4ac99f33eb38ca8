"""Each FSDP2 rank's peak memory while it loads, saves and resumes. For CPU ranks on Linux:

    accelerate launch --config_file recipes/accelerate/fsdp2.yaml --num_processes 4 \
        scripts/benchmarks/sharded_memory.py FOLDER

The first launch loads the model, takes a step and saves. A second one, with the same folder, resumes.
It fails if a rank passes 1.5 times its share plus the largest layer.
"""

import argparse
import ctypes
import importlib
import re
from contextlib import contextmanager
from pathlib import Path

from llmrl import GRPOConfig, GRPOTrainer, Target
from llmrl.distributed.ranks import Ranks
from llmrl.runs.state import Position, State

# What a run would import only later, so that it counts among the imports.
_LATE_IMPORTS = (
    "llmrl.distributed.sliced_loading",
    "torch._dynamo",
    "transformers.models.auto.tokenization_auto",
    "transformers.models.llama.modeling_llama",
)


def resident(field):
    """The kernel's count, which includes mapped files."""
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


@contextmanager
def peak(peaks, phase):
    # glibc keeps what a step has freed, which would count against the next phase.
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    yield
    peaks[phase] = resident("VmHWM")


def share(session):
    """Bytes of this rank's slices: of all networks' weights, and of Adam's moments once those exist."""
    networks = filter(None, vars(session.networks).values())
    moments = [each for state in session.optimizer.adamw.state.values() for each in state.values() if each.dim()]
    slices = [each.to_local() for each in moments + [*network.parameters() for network in networks]]
    return sum({each.data_ptr(): each.nbytes for each in slices}.values())


def largest_layer(session):
    policy = session.networks.policy
    layers = [policy.model.get_input_embeddings(), *policy.layers]
    return max(sum(weight.nbytes for weight in layer.parameters()) for layer in layers)


def main(options, ranks):
    for name in _LATE_IMPORTS:
        importlib.import_module(name)
    imports, peaks, shares = resident("VmRSS"), {}, {}
    checkpoint = options.folder / "checkpoint-1"
    resumes = ranks.on_main(checkpoint.exists)
    config = GRPOConfig(output_dir=options.folder, max_steps=1, use_peft=options.use_peft)
    with peak(peaks, phase := "resuming" if resumes else "loading"):
        session = GRPOTrainer(options.model, lambda completions: [0.0], config, [{"prompt": "Hello"}] * 8).session
        if resumes:
            session.restart()
            session.store.load_checkpoint(checkpoint)
    shares[phase], layer = share(session), largest_layer(session)
    if not resumes:
        session.forward_backward([Target(session.episode("Hello", " there"), 1.0)])
        session.optim_step()
        with peak(peaks, "saving"):
            session.store.save_checkpoint(checkpoint, State("GRPOConfig", Position(0.0, 1), {}, {}, None, None))
            session.save_model(options.folder / "final")
        shares["saving"] = share(session)

    passed = True
    for phase in peaks:
        used, held = zip(*ranks.gather(lambda phase=phase: (peaks[phase] - imports, shares[phase])))
        bounds = [1.5 * own + layer for own in held]
        passed &= all(map(float.__ge__, bounds, used))
        if ranks.is_main:
            print(f"{phase}, in MB: share {max(held) / 1e6:.0f}, largest layer {layer / 1e6:.0f}, ", end="")
            print(f"bound {min(bounds) / 1e6:.0f}, peaks above the imports {[round(each / 1e6) for each in used]}")
    return passed


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--use_peft", action="store_true")
    arguments, joined = parser.parse_args(), Ranks.join()
    if not joined.shards or joined.device.type != "cpu":
        parser.error("Launch it with recipes/accelerate/fsdp2.yaml and, beside a GPU, ACCELERATE_USE_CPU=true.")
    raise SystemExit(not main(arguments, joined))
