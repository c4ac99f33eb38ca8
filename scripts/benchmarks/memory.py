"""The memory arithmetic of docs/memory.md, and a count of the tensors that small runs really hold.

Run it with python, or under `accelerate launch` with fsdp2.yaml.
"""

import gc
import tempfile
from itertools import product
from typing import NamedTuple

import torch
import transformers
from gpu import make_prompts, write_model
from torch.distributed.tensor import DTensor
from workloads import varied_reward

import llmrl
from llmrl.distributed.ranks import Ranks
from llmrl.models.deferred import Deferred

RANK = 16
RUNS = {
    "GRPO": (llmrl.GRPOTrainer, llmrl.GRPOConfig, {"beta": 0.0}),
    "PPO": (llmrl.PPOTrainer, llmrl.PPOConfig, {"beta": 0.05, "critic": "separate"}),
}
_FIELDS = (
    *("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers"),
    *("num_attention_heads", "num_key_value_heads", "tie_word_embeddings"),
)
MODELS = {
    "0.5B": (151_936, 896, 4864, 24, 14, 2, True),
    "7B": (152_064, 3584, 18944, 28, 28, 4, False),
    "70B": (128_256, 8192, 28672, 80, 64, 8, False),
}


class Counts(NamedTuple):
    model: int
    trunk: int
    adapter: int

    @classmethod
    def of(cls, config):
        with torch.device("meta"):
            model = transformers.AutoModelForCausalLM.from_config(config)
        linears = [layer for layer in model.base_model.modules() if isinstance(layer, torch.nn.Linear)]
        adapter = RANK * sum(layer.in_features + layer.out_features for layer in linears)
        return cls(model.num_parameters(), model.base_model.num_parameters(), adapter)


def expected_bytes(counts, lora, ppo, shards):
    """On each device at an optimizer step, and in a rollout without its cache. `shards` is 0 without FSDP2."""
    whole, trunk, adapter = counts
    trained = adapter * (1 + ppo) if lora else whole + ppo * trunk
    reference = ppo * (adapter if lora else whole)
    frozen = 2 * (reference + lora * whole)
    if not shards:
        return 18 * trained + frozen, 14 * trained + frozen
    return (16 * trained + frozen) / shards, (12 * trained + frozen) / shards + 2 * (whole + lora * adapter)


def held_bytes():
    """Of all live tensors, each storage once. The CPU engine's reordered weights, which no GPU holds, are left out."""
    gc.collect()
    tensors = [each for each in gc.get_objects() if issubclass(type(each), torch.Tensor) and type(each) is not Deferred]
    tensors += [each.grad for each in tensors if each.is_leaf and each.grad is not None]
    local = [each._local_tensor if isinstance(each, DTensor) else each for each in tensors]
    storages = [each.untyped_storage() for each in local if not (each.is_mkldnn or each.is_meta)]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def measured_bytes(model, run, lora, folder):
    """At the second step, when the optimizer's state exists."""
    before, updates, rollouts = held_bytes(), [], []

    def reward(completion_ids):
        rollouts.append(held_bytes() - before)
        return varied_reward(completion_ids)

    trainer_class, config_class, settings = RUNS[run]
    small = {"max_steps": 2, "prompts_per_step": 2, "num_generations": 2, "max_completion_length": 4, "save_steps": 0}
    once = {"num_iterations": 1, "num_minibatches": 1}
    config = config_class(output_dir=folder, precision="bf16", use_peft=lora, lora_r=RANK, **small, **once, **settings)
    trainer = trainer_class(model, reward, config, make_prompts("toy", 4))
    trainer.session.optimizer.adamw.register_step_post_hook(lambda *_: updates.append(held_bytes() - before))
    trainer.train()
    return updates[-1], rollouts[-1]


def main(ranks, scratch):
    model, cases = f"{scratch}/model", list(product((False, True), RUNS))
    ranks.on_main(lambda: write_model("toy", model))
    counts = Counts.of(transformers.AutoConfig.from_pretrained(model))
    lines = ["Bytes in a small run, as measured / expected: at the update, and in a rollout"]
    for lora, run in cases:
        measured = measured_bytes(model, run, lora, f"{scratch}/{run}-{lora}")
        expected = expected_bytes(counts, lora, run == "PPO", ranks.size * ranks.shards)
        cells = [f"{real:,} / {sums:,.0f} = {real / sums:.3f}" for real, sums in zip(measured, expected)]
        lines.append(f"| {'LoRA' if lora else 'Full'} {run} | {' | '.join(cells)} |")
    lines.append("GB at the update / in a rollout: on one device, and sharded over 8 and 64")
    for name, shape in MODELS.items():
        counts = Counts.of(transformers.LlamaConfig(**dict(zip(_FIELDS, shape))))
        for lora, run in cases:
            sizes = [expected_bytes(counts, lora, run == "PPO", shards) for shards in (0, 8, 64)]
            cells = [f"{update / 1e9:.1f} / {rollout / 1e9:.1f}" for update, rollout in sizes]
            lines.append(f"| {name} | {'LoRA' if lora else 'Full'} {run} | {' | '.join(cells)} |")
    ranks.on_main(lambda: print(*lines, sep="\n"))


if __name__ == "__main__":
    joined = Ranks.join()
    with tempfile.TemporaryDirectory() as own_folder:
        main(joined, joined.on_main(lambda: own_folder))
