"""Times llmrl beside TRL's fastest settings on one GPU. It needs no network: the weights are random."""

import argparse
import logging
import os
import random
import subprocess
import sys
import tempfile
import time
from logging.handlers import BufferingHandler
from statistics import fmean

from compare import run
from meter import Meter, report
from run_trl import shared_settings
from workloads import LEARNING_RATE, WORKLOADS, Workload, end_at_random_lengths, varied_reward

_FIELDS = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
SHAPES = {
    "0.5B": dict(zip(_FIELDS, (150_000, 896, 4864, 24, 14))),
    "1.5B": dict(zip(_FIELDS, (150_000, 1536, 8960, 28, 12))),
    "toy": dict(zip(_FIELDS, (300, 64, 128, 2, 4))),
}
KEY_HEADS, PROMPT_TOKENS = 2, 96
SECONDS = 450  # for the whole command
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
        num_key_value_heads=KEY_HEADS,
        tie_word_embeddings=True,
        pad_token_id=0,
        bos_token_id=None,
        eos_token_id=1,
    )
    torch.manual_seed(0)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    torch.cuda.empty_cache()
    words = ["<pad>", "<eos>", *(f"t{index}" for index in range(config.vocab_size - 2))]
    core = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, "<pad>"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(tokenizer_object=core, pad_token="<pad>", eos_token="<eos>").save_pretrained(
        folder
    )


def make_prompts(shape, count):
    draw, words = random.Random(0), SHAPES[shape]["vocab_size"] - 2
    return [{"prompt": " ".join(f"t{draw.randrange(words)}" for _ in range(PROMPT_TOKENS))} for _ in range(count)]


def least_work(shape, workload):
    """The bytes that a step's decoding must read, and the arithmetic of its update. A prompt counts once."""
    words, width, inner, layers, heads = SHAPES[shape].values()
    key_width = KEY_HEADS * width // heads
    weights = layers * width * (2 * width + 2 * key_width + 3 * inner) + words * width
    replies, length = workload.prompts * workload.generations, workload.max_tokens
    cached = workload.prompts * PROMPT_TOKENS + replies * length / 2  # on average
    read = 2 * length * (weights + cached * layers * 2 * key_width)
    tokens = workload.prompts * PROMPT_TOKENS + replies * length
    return read, 6 * tokens * (weights + layers * 2 * width * (PROMPT_TOKENS + length / 2))


def ceilings():
    """Bytes a second in a large copy, both read and written, and operations a second in a large bf16 product."""
    import torch
    from triton.testing import do_bench

    source, factor = torch.randn(2**29, device="cuda"), torch.randn(8192, 8192, device="cuda").bfloat16()
    copying, multiplying = (
        do_bench(work, return_mode="median") / 1000 for work in (source.clone, lambda: factor @ factor)
    )
    return 2 * source.nbytes / copying, 2 * 8192**3 / multiplying


def report_side(measure, *arguments):
    meter, log = Meter(), BufferingHandler(capacity=sys.maxsize)
    import torch

    logging.getLogger("llmrl").addHandler(log)
    phases = measure(meter, *arguments)
    fallbacks = [message for record in log.buffer if "portable path takes over" in (message := record.getMessage())]
    if fallbacks:
        sys.exit("\n".join(fallbacks))
    memory = {"peak_gb": torch.cuda.max_memory_allocated() / 1e9} if torch.cuda.is_available() else {}
    report(meter.result() | memory | phases)


def long_tail(meter, shape, model, steps):
    """llmrl's rollouts alone."""
    from llmrl import RolloutGenerator

    workload = WORKLOADS["long-tail"]
    generator = RolloutGenerator(model, max_cache_tokens=workload.cache_tokens)
    end_at_random_lengths(workload.median_tokens)
    prompts = [row["prompt"] for row in make_prompts(shape, workload.prompts)]
    limit = 16 if shape == "toy" else workload.max_tokens - PROMPT_TOKENS
    meter.mark()
    for seed in range(int(steps)):
        groups = generator.generate(
            prompts, num_generations=workload.generations, max_completion_length=limit, seed=seed
        )
        meter.tokens += sum(episode.num_actions for group in groups for episode in group)
        meter.mark()
    return {}


def grpo(meter, shape, model, steps, generation=None, micro_batch=None):
    """llmrl at its defaults or, given its way to generate and its micro-batch size, TRL."""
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
    begun, rewarded, ended = [], [], []

    def reward(completion_ids, **kwargs):
        rewarded.append(time.perf_counter())
        meter.tokens += sum(map(len, completion_ids))
        return varied_reward(completion_ids)

    class Clock(TrainerCallback):
        def on_step_begin(self, *args, **kwargs):
            begun.append(time.perf_counter())

        def on_step_end(self, *args, **kwargs):
            if on_gpu:
                torch.cuda.synchronize()
            ended.append(time.perf_counter())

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
        library.GRPOTrainer(model, reward, config, rows, callbacks=[Clock(), meter.callback()]).train()
    spans = {"rollout_seconds": zip(begun, rewarded), "update_seconds": zip(rewarded, ended)}
    return {name: fmean([end - start for start, end in pairs][1:]) for name, pairs in spans.items()}


def fastest_trl(arguments, micro_batches, generations, deadline):
    """The best micro-batch size, and then the best way to generate. Settings that fail or run late are named."""
    results = {}

    def attempt(generation, size):
        try:
            results[generation, size] = run(*arguments, generation, size, timeout=deadline - time.monotonic())
        except SystemExit as failure:
            print(f"TRL fails with {generation} at {size}:", *str(failure).strip().splitlines()[-1:], flush=True)
        except subprocess.TimeoutExpired:
            print(f"No time was left for TRL with {generation} at {size}. Try it with --generations.", flush=True)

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
    parser.add_argument("workload", nargs="?", choices=SIDES, default="grpo")
    parser.add_argument("--shape", choices=SHAPES, default="0.5B", help="toy also runs on a CPU")
    parser.add_argument("--steps", type=int, default=2, help="timed steps, after one to warm up")
    parser.add_argument("--micro-batches", nargs="+", type=int, default=[16, 32], help="sizes to try for TRL")
    parser.add_argument("--generations", nargs="+", choices=TRL_GENERATION, help="TRL's ways to generate")
    parser.add_argument("--no-peer", action="store_true", help="time only llmrl")
    options, deadline = parser.parse_args(), time.monotonic() + SECONDS
    os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1")
    import torch

    shape, on_gpu = options.shape, torch.cuda.is_available()
    if not on_gpu and shape != "toy":
        parser.error("there is no CUDA device, so only `--shape toy` can run")
    print(
        f"{shape} on", torch.cuda.get_device_name() if on_gpu else "a CPU", "with torch", torch.__version__, flush=True
    )

    with tempfile.TemporaryDirectory() as model:
        write_model(shape, model)
        arguments = "gpu.py", "side", options.workload, shape, model, options.steps + 1
        ours = run(*arguments)
        if options.workload == "long-tail":
            return
        if on_gpu:
            (read, operations), (bandwidth, peak) = least_work(shape, workload_for(shape)), ceilings()
            torch.cuda.empty_cache()
            print(f"Decoding: {read / ours['rollout_seconds'] / bandwidth:.0%} of {bandwidth / 1e12:.2f} TB/s")
            print(f"Update: {operations / ours['update_seconds'] / peak:.0%} of {peak / 1e12:.0f} TFLOP/s", flush=True)
        if options.no_peer:
            return
        # On a CPU, continuous batching takes many GB of memory even for the toy.
        generations = options.generations or list(TRL_GENERATION)[: None if on_gpu else -1]
        (generation, size), peer = fastest_trl(arguments, options.micro_batches, generations, deadline)
    print(f"{peer['ms_per_token'] / ours['ms_per_token']:.1f}x TRL with {generation} and micro-batches of {size}")


SIDES = {"grpo": grpo, "long-tail": long_tail}

if __name__ == "__main__":
    report_side(SIDES[sys.argv[2]], *sys.argv[3:]) if sys.argv[1:2] == ["side"] else main()
