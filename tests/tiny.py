"""Tiny random models and tokenizers, and the plain computations that the fast paths must equal."""

import json
from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from llmrl import GRPOConfig, GRPOTrainer, PPOConfig, PPOTrainer, Session
from llmrl.types import Episode

PAD, EOS, BOS, END_OF_TURN = 0, 1, 2, 3
SPECIALS = ["<pad>", "<eos>", "<bos>", "<|end|>", "<think>", "</think>"]
VOCABULARY = len(SPECIALS) + 256 + 1
# With this many ways to stop, a random model's replies vary in length.
STOP_IDS = [EOS, *range(230, 262)]
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role[0] }}:{{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}a:{% endif %}"
)


def make_tokenizer(adds_bos=False, template=TEMPLATE, pad="<pad>"):
    """A token for each byte, and one merge: 'ab'."""
    tokens = [*SPECIALS, *sorted(pre_tokenizers.ByteLevel.alphabet()), "ab"]
    core = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, [("a", "b")]))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens(SPECIALS)
    if adds_bos:
        core.post_processor = processors.TemplateProcessing(single="<bos> $A", special_tokens=[("<bos>", BOS)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="<eos>", bos_token="<bos>", pad_token=pad, chat_template=template
    )


_ALTERNATING = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 5}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
PACKED = {
    "gpt2": {},
    "gpt_neox": {},
    "llama": {},
    "mistral": {"sliding_window": 5},
    "qwen2": {"use_sliding_window": True, **_ALTERNATING},
    "qwen3": {"head_dim": 8},
    "qwen3_moe": {"head_dim": 8, **_EXPERTS},
    "phi3": {"sliding_window": 5},
    "granite": {"logits_scaling": 4.0, "attention_multiplier": 0.2, "embedding_multiplier": 2.0},
    "olmo2": {},
    "gemma2": {
        "head_dim": 8,
        "query_pre_attn_scalar": 4,
        "attn_logit_softcapping": 2.0,
        "final_logit_softcapping": 3.0,
        **_ALTERNATING,
    },
    "gemma3_text": {"head_dim": 8, "query_pre_attn_scalar": 4, **_ALTERNATING},
    # A layer with chunks, and one whose queries sharpen every 11 positions. The probe is too short for either.
    "llama4_text": {
        "attention_chunk_size": 12,
        "no_rope_layer_interval": 2,
        "floor_scale": 11,
        "head_dim": 8,
        "num_local_experts": 2,
        "intermediate_size_mlp": 32,
    },
}
HYBRID = {
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "qwen3_5_text": {
        "layer_types": ["linear_attention", "full_attention"],
        "head_dim": 8,
        "linear_key_head_dim": 8,
        "linear_value_head_dim": 8,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
    },
}
PLAIN = {
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 1, "num_experts_per_tok": 1},
    # Its window is in the mask alone, and longer than the probe.
    "qwen2_moe": {"use_sliding_window": True, **_ALTERNATING, "sliding_window": 12, **_EXPERTS},
    "bloom": {},
}


def make_config(family="llama", **overrides):
    settings = {
        "vocab_size": VOCABULARY,
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 512,
        # At the usual 0.02, dropping a window or a soft cap hardly moves the result.
        "initializer_range": 0.3,
        "pad_token_id": PAD,
        "bos_token_id": BOS,
        "eos_token_id": EOS,
    }
    return transformers.AutoConfig.for_model(
        family, **(settings | (PACKED | HYBRID | PLAIN).get(family, {}) | overrides)
    )


def make_model(family="llama", seed=0, stop_ids=STOP_IDS, **overrides):
    torch.manual_seed(seed)
    model = transformers.AutoModelForCausalLM.from_config(make_config(family, **overrides), attn_implementation="eager")
    model.generation_config.eos_token_id = stop_ids
    return model.eval()


def make_classifier(family="llama", seed=1, **overrides):
    torch.manual_seed(seed)
    config = make_config(family, **{"num_labels": 1, **overrides})
    return transformers.AutoModelForSequenceClassification.from_config(config).eval()


def save(model, folder, tokenizer=None):
    model.save_pretrained(folder)
    (tokenizer or make_tokenizer()).save_pretrained(folder)
    return str(folder)


def make_episode(prompt, completion, offsets=None):
    offsets = tuple(range(len(completion)) if offsets is None else offsets)
    return Episode(tuple(prompt), tuple(completion), offsets, (0.0,) * len(offsets), [], "stop")


def own_distributions(model, episode, temperature=1.0):
    """[actions, vocabulary], from the model's own forward pass over the episode alone."""
    ids = torch.tensor([episode.prompt_ids + episode.completion_ids], device=model.device)
    rows = torch.tensor(episode.action_offsets) + len(episode.prompt_ids) - 1
    return (model(input_ids=ids, use_cache=False).logits[0, rows].float() / temperature).log_softmax(-1)


def own_logprobs(model, episode, temperature=1.0):
    actions = [episode.completion_ids[offset] for offset in episode.action_offsets]
    return own_distributions(model, episode, temperature)[range(len(actions)), actions]


def relative_error(actual, expected):
    actual, expected = (torch.as_tensor(values).detach().double().cpu() for values in (actual, expected))
    assert expected.norm() > 0
    return float((actual - expected).norm() / expected.norm())


def flat_gradient(weights):
    return torch.cat(
        [(torch.zeros_like(w) if w.grad is None else w.grad).flatten() for w in weights if w.requires_grad]
    )


def weights_of(model):
    return torch.cat([weight.detach().flatten() for weight in model.parameters()])


def flat_weights(trainer):
    return torch.cat(
        [
            trainer.session.weights.whole(master.detach()).flatten()
            for master in trainer.session.weights.masters.values()
        ]
    )


def low_ids(completion_ids):
    """A reward that varies from reply to reply, and that a tiny model can learn."""
    return [sum(token < 100 for token in ids) / len(ids) for ids in completion_ids]


ROWS = [{"prompt": f"Say {word}:"} for word in ("a", "something", "more than that", "yes", "no no", "it")]
HELD_OUT = [{"prompt": f"Spell {word}:"} for word in ("b", "anything", "less than this", "maybe", "so so", "us")]
TRAINERS = {"grpo": (GRPOTrainer, GRPOConfig), "ppo": (PPOTrainer, PPOConfig)}
_ARGUMENTS = ("eval_dataset", "peft_config", "callbacks", "tools", "environment_factory")
_ARGUMENTS += ("advantage_func", "loss_func", "teacher_model", "quantization_config", "agent")


_SMALL = {"num_generations": 4, "max_completion_length": 12, "learning_rate": 1e-3, "precision": "fp32"}


def make_trainer(folder, kind="grpo", *, model=None, rewards=low_ids, rows=ROWS, tokenizer=None, **options):
    trainer_class, config_class = TRAINERS[kind]
    arguments = {name: options.pop(name) for name in _ARGUMENTS if name in options}
    config = config_class(
        output_dir=folder, **(_SMALL | {"max_steps": 1, "prompts_per_step": 2, "save_steps": 0} | options)
    )
    model = make_model() if model is None else model
    return trainer_class(model, rewards, config, rows, processing_class=tokenizer or make_tokenizer(), **arguments)


def make_session(kind="grpo", *, model=None, tokenizer=None, **options):
    config = TRAINERS[kind][1](**(_SMALL | options))
    return Session(make_model() if model is None else model, config, tokenizer or make_tokenizer())


def read_log(folder, name="metrics"):
    return [json.loads(line) for line in Path(folder, f"{name}.jsonl").read_text().splitlines()]


class Spy:
    """Records what a trainer trains on, and the gradient of each optimizer step."""

    def __init__(self, trainer):
        self.groups, self.targets, self.gradients = [], [], []
        estimate = trainer.session.algorithm.targets

        def record_targets(groups, *others):
            targets, metrics = estimate(groups, *others)
            self.groups.append(groups)
            self.targets.append(targets)
            return targets, metrics

        def record_gradient(*_):
            masters = trainer.session.weights.masters.values()
            whole = (trainer.session.weights.whole(torch.zeros_like(w) if w.grad is None else w.grad) for w in masters)
            self.gradients.append(torch.cat([gradient.flatten() for gradient in whole]))

        trainer.session.algorithm.targets = record_targets
        trainer.session.optimizer.adamw.register_step_pre_hook(record_gradient)

    @property
    def completions(self):
        return [episode.completion_ids for groups in self.groups for group in groups for episode in group.episodes]


def spied_run(folder, kind="grpo", **options):
    trainer = make_trainer(folder, kind, **options)
    spy = Spy(trainer)
    trainer.train()
    return trainer, spy
