"""The work that both sides of a benchmark do."""

import json
import math
import os
import random
import sys
import zlib
from dataclasses import dataclass, replace
from itertools import cycle, islice
from pathlib import Path

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
VISION_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
LEARNING_RATE = 1e-6
TURN_TOKENS = 32
TOOL_CALL = {"tool_calls": [{"type": "function", "function": {"name": "look_up", "arguments": {}}}]}


@dataclass(frozen=True)
class Workload:
    algorithm: str = "grpo"  # or "ppo", or "generate" for the rollout alone
    model: str = MODEL  # or a name in SHAPES
    fp32: bool = False
    prompts: int = 4
    generations: int = 8
    max_tokens: int = 192
    examples: int = 0  # worked ones, in the system prompt
    prompt_tokens: tuple[int, ...] = ()  # lengths, taken in turn, of plain-text prompts in place of the questions
    beta: float = 0.0
    lora: bool = False
    epochs: int = 1
    critic: str = "separate"
    turns: int = 1  # each is taken for a tool call, and has at most TURN_TOKENS
    median_tokens: int | None = None  # of replies that end at log-normal lengths
    cache_tokens: int | None = None
    pictures: bool = False  # a new one for each prompt, under a frozen tower and without splitting


# Random weights under MODEL's tokenizer. They hardly ever stop, so replies run to the limit.
_SMALL = {"hidden_size": 576, "intermediate_size": 1536, "num_attention_heads": 9, "num_key_value_heads": 3}
SHAPES = {
    "wide-vocabulary": {"model_type": "qwen2", "vocab_size": 151936, "num_hidden_layers": 8, **_SMALL},
    "eight-layers": {"model_type": "llama", "vocab_size": 49152, "num_hidden_layers": 8, **_SMALL},
    "qwen3.5": {
        "model_type": "qwen3_5_text",
        "vocab_size": 49152,
        "num_hidden_layers": 16,
        "layer_types": (["linear_attention"] * 3 + ["full_attention"]) * 4,
        **dict.fromkeys(("head_dim", "linear_key_head_dim", "linear_value_head_dim"), 64),
        **dict.fromkeys(("linear_num_key_heads", "linear_num_value_heads"), 9),
        **_SMALL,
    },
    "bloom": {"model_type": "bloom", "vocab_size": 49152, "n_layer": 8, "hidden_size": 576, "n_head": 9},
    "convolutional": {
        "model_type": "lfm2",
        "vocab_size": 49152,
        "num_hidden_layers": 9,
        "layer_types": ["conv", "conv", "full_attention"] * 3,
        **_SMALL,
    },
}

_SHORT, _FEW_SHOT = Workload(), Workload(max_tokens=96, examples=4)
_PPO = Workload(algorithm="ppo", prompts=16, generations=1, max_tokens=64, beta=0.05, epochs=2)
HEADLINE = {
    "short": _SHORT,
    "few-shot": _FEW_SHOT,
    "lora": Workload(beta=0.04, lora=True),
    "tools": Workload(turns=4, max_tokens=448),
    "ppo": _PPO,
    "ppo-shared": replace(_PPO, critic="shared"),
    "generate-short": replace(_SHORT, algorithm="generate"),
    "generate-few-shot": replace(_FEW_SHOT, algorithm="generate"),
}

_BASE = Workload(max_tokens=48)
WIDE = {
    "base": _BASE,
    "distilgpt2": replace(_BASE, model="distilbert/distilgpt2", prompt_tokens=(90,)),
    "360m": replace(_BASE, model="HuggingFaceTB/SmolLM2-360M-Instruct"),
    "wide-vocabulary": replace(_BASE, model="wide-vocabulary"),
    "convolutional": replace(_BASE, model="convolutional"),
    "plain-path": replace(_BASE, model="bloom"),
    "hybrid-short": replace(_SHORT, model="qwen3.5"),
    "hybrid-few-shot": replace(_FEW_SHOT, model="qwen3.5"),
    "vision": Workload(model=VISION_MODEL, max_tokens=16, pictures=True),
    "fp32": replace(_BASE, fp32=True),
    "groups-of-2": replace(_BASE, prompts=16, generations=2),
    "group-of-64": replace(_BASE, prompts=1, generations=64),
    "1-prompt": replace(_BASE, prompts=1),
    "256-prompts": replace(_BASE, prompts=256, generations=2, max_tokens=8, prompt_tokens=(10,)),
    "prompts-of-10": replace(_BASE, prompt_tokens=(10,)),
    "prompt-of-4000": replace(_BASE, prompts=1, prompt_tokens=(4000,)),
    "replies-of-8": replace(_BASE, max_tokens=8),
    "replies-of-2000": replace(_BASE, model="eight-layers", prompts=1, generations=4, max_tokens=2000),
    "uneven": replace(_BASE, prompts=8, generations=4, prompt_tokens=(10, 20, 40, 2000, 10, 80, 20, 300)),
    "long-tail": Workload(
        "generate", "eight-layers", prompts=16, max_tokens=2048, median_tokens=100, cache_tokens=40_000
    ),
}
WORKLOADS = HEADLINE | WIDE


def peer_dtype():
    """The arithmetic that llmrl chooses here. Emulating bf16 would slow a peer down many times over."""
    from llmrl.models.hardware import cpu_has_bf16

    return "bfloat16" if cpu_has_bf16() else "float32"


def model_name(workload, folder):
    """What to load, which for a shape is first made in `folder`."""
    if workload.model not in SHAPES:
        return workload.model
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, set_seed

    set_seed(0)
    tokenizer, path = AutoTokenizer.from_pretrained(MODEL), f"{folder}/model"
    specials = {f"{name}_token_id": getattr(tokenizer, f"{name}_token_id") for name in ("bos", "eos", "pad")}
    config = AutoConfig.for_model(
        **SHAPES[workload.model], **specials, tie_word_embeddings=True, max_position_embeddings=8192
    )
    AutoModelForCausalLM.from_config(config).save_pretrained(path)
    tokenizer.save_pretrained(path)
    return path


def picture_row(seed):
    from PIL import Image, ImageDraw

    draw, image = random.Random(seed), Image.new("RGB", (512, 512), "white")
    for _ in range(6):
        x, y, colour = draw.randrange(400), draw.randrange(400), draw.choice(["red", "green", "blue"])
        ImageDraw.Draw(image).ellipse((x, y, x + 100, y + 100), fill=colour)
    return {"prompt": [{"role": "user", "content": "Describe this picture."}], "image": image}


def unsplit_processor():
    from transformers import AutoProcessor

    return AutoProcessor.from_pretrained(VISION_MODEL, do_image_splitting=False, padding_side="left")


def rows(workload, steps):
    if workload.pictures:
        return [picture_row(seed) for seed in range(workload.prompts * steps)]
    problems = [json.loads(line) for line in Path(os.environ["GSM8K"]).read_text().splitlines()]
    count = workload.prompts * steps
    if workload.prompt_tokens:
        from transformers import AutoTokenizer

        tokenizer = AutoTokenizer.from_pretrained(MODEL if workload.model in SHAPES else workload.model)
        text = iter(tokenizer(" ".join(p["question"] for p in problems), verbose=False)["input_ids"])
        lengths = islice(cycle(workload.prompt_tokens), count)
        return [{"prompt": tokenizer.decode(list(islice(text, length)))} for length in lengths]
    shots = "\n\n".join(f"Question: {p['question']}\nAnswer: {p['answer']}" for p in problems[: workload.examples])
    system = [{"role": "system", "content": f"Solve the problem as in these examples.\n\n{shots}"}] if shots else []
    asked = problems[workload.examples :][:count]
    return [{"prompt": [*system, {"role": "user", "content": p["question"]}]} for p in asked]


def end_at_random_lengths(median):
    """Makes llmrl's replies end at seeded log-normal lengths, which its engine learns only as they do."""
    # By name, so that it also finds the class in an earlier revision.
    modules = [vars(module) for name, module in sys.modules.items() if name.startswith("llmrl")]
    sampling = next(each["Sampling"] for each in modules if "Sampling" in each)
    draw, lengths = random.Random(0), {}

    def finish(self, ids, max_tokens):
        if len(ids) == 1:
            lengths[id(ids)] = draw.lognormvariate(math.log(median), 1) if max_tokens > median else max_tokens
        return "stop" if len(ids) >= min(lengths[id(ids)], max_tokens) else None

    sampling.finish, sampling.may_stop = finish, lambda self, token: True


def varied_reward(completion_ids, **kwargs):
    """Differs within every group, so that neither side can skip any work."""
    return [zlib.crc32(repr((row, ids)).encode()) / 2**32 for row, ids in enumerate(completion_ids)]


def look_up() -> str:
    """Looks something up."""
    return " word" * 64


def tool_tokenizer():
    """With Qwen2.5's chat template, since TRL refuses SmolLM2's for tools."""
    import trl
    from transformers import AutoTokenizer

    template = Path(trl.__file__).parent / "chat_templates/qwen2_5.jinja"
    tokenizer = AutoTokenizer.from_pretrained(MODEL, padding_side="left")
    tokenizer.chat_template = template.read_text()
    return tokenizer


def reward_model(dtype):
    """The policy's trunk under a random head."""
    import torch
    from transformers import AutoModelForSequenceClassification

    torch.manual_seed(0)
    return AutoModelForSequenceClassification.from_pretrained(MODEL, num_labels=1, dtype=dtype)
