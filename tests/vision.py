"""Tiny random vision-language models with their real processors, and their own forward pass over an episode."""

import numpy as np
import torch
import transformers
from PIL import Image

from tests.families import FAMILIES, make_family
from tests.tiny import STOP_IDS, VOCABULARY, make_tokenizer

_TOKENS = {
    "image_token": "<image>",
    "boi_token": "<boi>",
    "eoi_token": "<eoi>",
    "video_token": "<|video|>",
    "audio_token": "<audio>",
    "boa_token": "<boa>",
    "eoa_token": "<eoa>",
    "fake_image_token": "<fake_token_around_image>",
    "end_of_utterance_token": "<end_of_utterance>",
    "global_image_token": "<global-img>",
    "image_break_token": "<break>",
    "image_end_token": "<done>",
}
PLACEHOLDER = VOCABULARY
_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role[0] }}:{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{{ part.text if part.type == 'text' else 'MARKER' }}{% endfor %}{% endif %}<|end|>"
    "{% endfor %}{% if add_generation_prompt %}a:{% endif %}"
)
_SQUARES = {"size": {"longest_edge": 56}, "max_image_size": {"longest_edge": 28}}
_SHUFFLED = {"vision_config": {"patch_size": 7}}
_SECTIONS = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1], "partial_rotary_factor": 1.0}


def _qwen(tokenizer, kind="Qwen3VL"):
    images = transformers.Qwen2VLImageProcessor(patch_size=14, size={"shortest_edge": 56**2, "longest_edge": 112**2})
    videos = transformers.Qwen3VLVideoProcessor() if kind == "Qwen3VL" else transformers.Qwen2VLVideoProcessor()
    return getattr(transformers, f"{kind}Processor")(images, tokenizer, videos)


# For each family: what its template writes for a picture, its processor, and its settings beside those of `FAMILIES`.
SEEING = {
    "idefics3": (
        "<image>",
        lambda t: transformers.Idefics3Processor(transformers.Idefics3ImageProcessor(**_SQUARES), t, 4),
        _SHUFFLED,
    ),
    "smolvlm": (
        "<image>",
        lambda t: transformers.SmolVLMProcessor(
            transformers.SmolVLMImageProcessor(**_SQUARES), t, transformers.SmolVLMVideoProcessor(), 4
        ),
        _SHUFFLED,
    ),
    "qwen3_vl": ("<boi><image><eoi>", _qwen, {"vision_config": {"depth": 2, "deepstack_visual_indexes": [0, 1]}}),
    "qwen3_5": ("<boi><image><eoi>", _qwen, {"text_config": {"rope_parameters": _SECTIONS}}),
    "qwen2_5_vl": ("<boi><image><eoi>", lambda t: _qwen(t, "Qwen2_5_VL"), {}),
    "gemma3": (
        "<boi>",
        lambda t: transformers.Gemma3Processor(
            transformers.Gemma3ImageProcessor(size={"height": 42, "width": 42}), t, image_seq_length=9
        ),
        {"mm_tokens_per_image": 9, "vision_config": {"image_size": 42}},
    ),
    "gemma4": (
        "<image>",
        lambda t: transformers.Gemma4Processor(
            transformers.Gemma4AudioFeatureExtractor(),
            transformers.Gemma4ImageProcessor(patch_size=4, max_soft_tokens=70, pooling_kernel_size=2),
            t,
            transformers.Gemma4VideoProcessor(),
        ),
        {
            "text_config": {"use_bidirectional_attention": "vision"},
            "vision_config": {"patch_size": 4, "pooling_kernel_size": 2, "position_embedding_size": 64},
        },
    ),
    "mistral3": (
        "<image>",
        lambda t: transformers.PixtralProcessor(
            transformers.PixtralImageProcessor(size={"longest_edge": 112}, patch_size=14),
            t,
            patch_size=14,
            spatial_merge_size=2,
            image_token="<image>",
            image_break_token="<break>",
            image_end_token="<done>",
        ),
        {"vision_config": {"image_size": 112}},
    ),
}


def make_processor(family):
    marker, build, _ = SEEING[family]
    tokenizer = make_tokenizer(template=_TEMPLATE.replace("MARKER", marker))
    tokenizer.add_tokens(list(_TOKENS.values()), special_tokens=True)
    return build(
        transformers.PreTrainedTokenizerFast(
            tokenizer_object=tokenizer.backend_tokenizer,
            chat_template=tokenizer.chat_template,
            extra_special_tokens=_TOKENS,
            **{name: getattr(tokenizer, name) for name in ("eos_token", "bos_token", "pad_token")},
        )
    )


def make_seer(family="smolvlm", **text_settings):
    own, settings = FAMILIES[family], SEEING[family][2] | {"image_token_id": PLACEHOLDER}
    parts = {name: own.get(name, {}) | settings.get(name, {}) for name in ("text_config", "vision_config")}
    size = VOCABULARY + len(_TOKENS)
    parts["text_config"] |= {"vocab_size": size, "vocab_size_per_layer_input": size, **text_settings}
    model = make_family(family, **settings | parts)
    # The model's own forward pass could not read on after a placeholder that has no picture.
    model.generation_config.eos_token_id = [*STOP_IDS, PLACEHOLDER]
    if family == "gemma3":  # It starts at 0, which would hide every picture.
        torch.nn.init.normal_(model.model.multi_modal_projector.mm_input_projection_weight, std=0.2)
    return model


def noise(seed, size=(60, 60)):
    return Image.fromarray(np.random.default_rng(seed).integers(256, size=(*size[::-1], 3), dtype=np.uint8))


def asking(*parts):
    """A user's message of texts and pictures."""
    content = [{"type": "text", "text": p} if isinstance(p, str) else {"type": "image", "image": p} for p in parts]
    return [{"role": "user", "content": content}]


def own_logprobs(model, processor, prompt, episode):
    """From the processor's own tokens and pixels, for messages that hold their pictures."""
    images = [part["image"] for turn in prompt for part in turn["content"] if part["type"] == "image"]
    text = processor.tokenizer.apply_chat_template(prompt, tokenize=False, add_generation_prompt=True)
    inputs = processor(text=[text], images=[images] if images else None, add_special_tokens=False, return_tensors="pt")
    assert tuple(inputs["input_ids"][0].tolist()) == episode.prompt_ids
    more = torch.tensor([episode.completion_ids[:-1]], dtype=torch.long)
    fills = {
        "input_ids": more,
        "attention_mask": more * 0 + 1,
        "token_type_ids": more * 0,
        "mm_token_type_ids": more * 0,
    }
    longer = {name: torch.cat([inputs[name], fill], 1) for name, fill in fills.items() if name in inputs}
    logits = model(**{**inputs.to(model.dtype), **longer}, use_cache=False).logits
    logprobs = logits[0, len(episode.prompt_ids) - 1 :].float().log_softmax(-1)
    return logprobs[list(episode.action_offsets), [episode.completion_ids[n] for n in episode.action_offsets]]
