"""Times a GRPO step of llmrl beside TRL's fastest settings on one GPU. It needs no network: the weights are random."""

import argparse
import logging
import os
import random
import sys
import tempfile
from logging.handlers import BufferingHandler

from compare import run
from meter import Meter, report
from run_trl import shared_settings
from workloads import LEARNING_RATE, Workload, varied_reward

_FIELDS = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
SHAPES = {
    "0.5B": dict(zip(_FIELDS, (150_000, 896, 4864, 24, 14))),
    "1.5B": dict(zip(_FIELDS, (150_000, 1536, 8960, 28, 12))),
    "toy": dict(zip(_FIELDS, (300, 64, 128, 2, 4))),
}
PROMPT_TOKENS = 96
TRL_GENERATION = {
    "generate": {},
    "static-cache": {"cache_implementation": "static"},
    "continuous-batching": {"use_transformers_continuous_batching": True},
}


def workload_for(shape):
    return Workload(prompts=2, max_tokens=16) if shape == "toy" else Workload(prompts=32, max_tokens=512)


def write_model(shape, folder):
    """A Llama with tied embeddings, and a tokenizer whose words are t0, t1, ... It almost never draws EOS."""
    import torch
    import transformers
    from tokenizers import Tokenizer, models, pre_tokenizers

    config = transformers.LlamaConfig(
        **SHAPES[shape],
        num_key_value_heads=2,
        tie_word_embeddings=True,
        pad_token_id=0,
        bos_token_id=None,
        eos_token_id=1,
    )
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    words = ["<pad>", "<eos>", *(f"t{index}" for index in range(config.vocab_size - 2))]
    core = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, "<pad>"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(tokenizer_object=core, pad_token="<pad>", eos_token="<eos>").save_pretrained(
        folder
    )


def make_prompts(shape, count):
    draw, words = random.Random(0), SHAPES[shape]["vocab_size"] - 2
    return [{"prompt": " ".join(f"t{draw.randrange(words)}" for _ in range(PROMPT_TOKENS))} for _ in range(count)]


def time_side(shape, model, steps, generation=None, micro_batch=None):
    """llmrl at its defaults or, given its way to generate and its micro-batch size, TRL."""
    meter = Meter()
    import torch
    from transformers import TrainerCallback

    workload, on_gpu = workload_for(shape), torch.cuda.is_available()
    rows = make_prompts(shape, workload.prompts * int(steps))
    settings = {
        "max_steps": int(steps),
        "shuffle_dataset": False,
        "num_generations": workload.generations,
        "max_completion_length": workload.max_tokens,
        "beta": workload.beta,
    }

    def reward(completion_ids, **kwargs):
        meter.tokens += sum(map(len, completion_ids))
        return varied_reward(completion_ids)

    class FinishStep(TrainerCallback):
        def on_step_end(self, *args, **kwargs):
            if on_gpu:
                torch.cuda.synchronize()

    log = BufferingHandler(capacity=sys.maxsize)
    logging.getLogger("llmrl").addHandler(log)
    with tempfile.TemporaryDirectory() as folder:
        if generation is None:
            import llmrl as library

            settings |= {"output_dir": folder, "prompts_per_step": workload.prompts, "learning_rate": LEARNING_RATE}
            settings |= {"save_steps": 0}
        else:
            import trl as library
            from datasets import Dataset

            rows = Dataset.from_list(rows)
            settings |= shared_settings(workload, int(micro_batch), folder) | TRL_GENERATION[generation]
            settings |= {"use_cpu": not on_gpu, "model_init_kwargs": {"dtype": "bfloat16"}}
        config = library.GRPOConfig(**settings)
        library.GRPOTrainer(model, reward, config, rows, callbacks=[FinishStep(), meter.callback()]).train()
    fallbacks = sum("portable path takes over" in record.getMessage() for record in log.buffer)
    memory = {"peak_gb": torch.cuda.max_memory_allocated() / 1e9} if on_gpu else {}
    report(meter.result() | memory | {"fallbacks": fallbacks})


def fastest_trl(shape, model, steps, micro_batches, generations):
    """Finds the best micro-batch size, and then the best way to generate. Settings that fail are passed over."""
    results = {}

    def attempt(generation, size):
        try:
            results[generation, size] = run("gpu.py", "side", shape, model, steps, generation, size)
        except SystemExit as failure:
            print(f"TRL fails with {generation} at {size}:", *str(failure).strip().splitlines()[-1:], flush=True)

    def best():
        if not results:
            sys.exit("TRL ran with none of the settings. Try smaller --micro-batches.")
        return min(results, key=lambda key: results[key]["ms_per_token"])

    for size in micro_batches:
        attempt(generations[0], size)
    for generation in generations[1:]:
        attempt(generation, best()[1])
    return best(), results[best()]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=["0.5B", "1.5B"], help="toy also runs on a CPU")
    parser.add_argument("--steps", type=int, default=3, help="timed steps, after one to warm up")
    parser.add_argument("--micro-batches", nargs="+", type=int, default=[4, 8, 16, 32], help="sizes to try for TRL")
    parser.add_argument("--generations", nargs="+", choices=TRL_GENERATION, help="TRL's ways to generate")
    options = parser.parse_args()
    os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1")
    import torch

    if not torch.cuda.is_available() and options.shapes != ["toy"]:
        parser.error("there is no CUDA device, so only `--shapes toy` can run")

    # On a CPU, continuous batching takes many GB of memory even for the toy.
    generations = options.generations or list(TRL_GENERATION)[: None if torch.cuda.is_available() else -1]
    steps, lines = options.steps + 1, []
    for shape in options.shapes:
        with tempfile.TemporaryDirectory() as model:
            write_model(shape, model)
            ours = run("gpu.py", "side", shape, model, steps)
            (generation, size), peer = fastest_trl(shape, model, steps, options.micro_batches, generations)
        if ours["fallbacks"]:
            print("llmrl fell back to the portable path. `pytest -m gpu` shows why.")
        cells = [f"{side['ms_per_token']:.3f} ms, {side['peak_gb']:.1f} GB" for side in (ours, peer)]
        ratio = peer["ms_per_token"] / ours["ms_per_token"]
        lines.append(f"| {shape} | {' | '.join(cells)} | {generation}, micro-batch {size} | {ratio:.1f}x |")
    print("\nOn", torch.cuda.get_device_name() if torch.cuda.is_available() else "a CPU")
    print("| Shape | llmrl, a token | TRL at its fastest | TRL's settings | Speed-up |", "|---" * 5 + "|", sep="\n")
    print(*lines, sep="\n")


if __name__ == "__main__":
    time_side(*sys.argv[2:]) if sys.argv[1:2] == ["side"] else main()
