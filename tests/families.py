"""A tiny random model of each family that scripts/conformance.py tries."""

import copy

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES

from tests.tiny import BOS, EOS, PACKED, PAD, STOP_IDS, VOCABULARY

# Each config takes those of these that it has. Windows and top-k limits are shorter than the texts.
_SMALL = {
    "vocab_size": VOCABULARY,
    "vocab_size_per_layer_input": VOCABULARY,
    "pad_token_id": PAD,
    "bos_token_id": BOS,
    "eos_token_id": EOS,
    "initializer_range": 0.2,
    "max_position_embeddings": 512,
    "attention_chunk_size": 12,
    "num_attention_heads": 4,
    **dict.fromkeys(("hidden_size", "out_hidden_size", "projector_hidden_size"), 32),
    **dict.fromkeys(("intermediate_size", "intermediate_size_mlp", "shared_intermediate_size"), 48),
    **dict.fromkeys(("num_hidden_layers", "num_key_value_heads", "num_heads"), 2),
    **dict.fromkeys(("head_dim", "hidden_size_per_layer_input"), 8),
    # Experts
    **dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"), 4),
    **dict.fromkeys(("num_experts_per_tok", "num_experts_per_token", "moe_k"), 2),
    **dict.fromkeys(("n_group", "topk_group", "first_k_dense_replace", "num_dense_layers"), 1),
    **dict.fromkeys(("moe_intermediate_size", "shared_expert_intermediate_size"), 16),
    "moe_shared_expert_intermediate_size": 16,
    # Latent and sparse attention
    **dict.fromkeys(("kv_lora_rank", "q_lora_rank", "o_lora_rank", "index_head_dim", "indexer_head_dim"), 16),
    **dict.fromkeys(("qk_rope_head_dim", "qk_nope_head_dim", "v_head_dim"), 8),
    **dict.fromkeys(("index_n_heads", "indexer_n_heads"), 32),
    **dict.fromkeys(("index_topk", "indexer_budget"), 8),
    # Recurrent layers
    **dict.fromkeys(("linear_key_head_dim", "linear_value_head_dim", "linear_head_dim"), 8),
    **dict.fromkeys(("linear_num_key_heads", "linear_num_value_heads", "linear_num_heads"), 2),
    **dict.fromkeys(("mamba_n_heads", "mamba_num_heads", "mamba_d_head", "mamba_head_dim", "mamba_dt_rank"), 8),
    **dict.fromkeys(("mamba_d_state", "ssm_state_size", "state_size", "mamba_chunk_size", "chunk_size"), 8),
    "mamba_d_ssm": 64,
    "n_groups": 1,
    # Towers
    "depth": 1,
    "image_size": 28,
    "patch_size": 14,
    **dict.fromkeys(("num_position_embeddings", "position_embedding_size"), 16),
}
_WINDOWED = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 5}
_HYBRID = {"layer_types": ["linear_attention", "full_attention"]}
_CONVOLUTIONAL = {"layer_types": ["conv", "full_attention"]}
_LATENT = {"num_key_value_heads": 4}
_GEMMA4 = {**_WINDOWED, "global_head_dim": 16, "final_logit_softcapping": 3.0}


def _sectioned(*sections, **more):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": list(sections), **more}}


TEXT = {
    **PACKED,
    "bloom": {},
    "cohere2": _WINDOWED,
    "deepseek_v3": _LATENT,
    "deepseek_v32": _LATENT,
    "deepseek_v4": {
        "layer_types": ["heavily_compressed_attention", "compressed_sparse_attention"],
        "compress_rates": {"heavily_compressed_attention": 8, "compressed_sparse_attention": 2},
        "mlp_layer_types": ["hash_moe", "moe"],
        "num_key_value_heads": 1,
        "head_dim": 16,
        "partial_rotary_factor": 0.5,
        "sliding_window": 5,
        "o_groups": 2,
        "hc_sinkhorn_iters": 2,
    },
    "ernie4_5_moe": {"moe_layer_end_index": 1},
    "falcon_h1": {"lm_head_multiplier": 0.5},
    "gemma3n_text": {
        "num_hidden_layers": 4,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "sliding_window": 5,
        "num_kv_shared_layers": 2,
        "laurel_rank": 4,
        "activation_sparsity_pattern": [0.0] * 4,
    },
    "gemma4_text": _GEMMA4,
    "glm4_moe": {},
    "glm_moe_dsa": _LATENT,
    "gpt_oss": _WINDOWED,
    "granitemoehybrid": _HYBRID,
    "hunyuan_v1_moe": {"moe_topk": 2},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kimi_linear": _HYBRID | _LATENT,
    "lfm2": _CONVOLUTIONAL,
    "lfm2_moe": _CONVOLUTIONAL,
    "llama4_text": {},
    "mamba2": {"num_heads": 8},
    "minimax_m2": {},
    "mixtral": {},
    "nemotron_h": {"layers_block_type": ["linear_attention", "moe", "full_attention", "mlp"]},
    "olmo3": _WINDOWED,
    "olmo_hybrid": _HYBRID,
    "qwen2_moe": {},
    "qwen3_5_text": _HYBRID,
    "qwen3_next": _HYBRID,
    "smollm3": {"no_rope_layer_interval": 2},
}
# Multimodal wrappers: the settings of each, and of its parts.
WRAPPERS = {
    "gemma3": {"text_config": TEXT["gemma3_text"], "mm_tokens_per_image": 1},
    "gemma4": {
        # Its last layers read the keys of earlier ones, and it has experts beside its MLPs.
        "text_config": _GEMMA4
        | {"num_hidden_layers": 4, "layer_types": _WINDOWED["layer_types"] * 2, "num_kv_shared_layers": 2}
        | {"enable_moe_block": True, "top_k_experts": 2},
        "vision_config": {"model_type": "gemma4_vision"},
        "audio_config": {"model_type": "gemma4_audio", "subsampling_conv_channels": [8, 4], "output_proj_dims": 16},
    },
    "glm4v_moe": {"text_config": _sectioned(1, 1, 0, partial_rotary_factor=0.5)},
    "granite4_vision": {
        "downsample_rate": "1/2",
        "deepstack_layer_map": [[-1, 0]],
        "spatial_target_layers": [1],
        "vision_config": {"hidden_size": 64},
    },
    "idefics3": {},
    "kimi_k25": {"text_config": _LATENT, "projection_hidden_size": 32},
    "lfm2_vl": {"text_config": _CONVOLUTIONAL},
    "llama4": {
        "vision_config": dict.fromkeys(("vision_output_dim", "projector_input_dim", "projector_output_dim"), 32)
    },
    "mistral3": {},
    "nemotron_h_omni": {
        "text_config": TEXT["nemotron_h"],
        "vision_hidden_size": 32,
        "vision_config": {"video_temporal_patch_size": 2},
    },
    "qwen2_5_vl": {"text_config": _sectioned(2, 1, 1), "vision_config": {"fullatt_block_indexes": [0]}},
    "qwen3_5": {"text_config": _HYBRID},
    "qwen3_5_moe": {"text_config": _HYBRID},
    "qwen3_vl": {"text_config": _sectioned(2, 1, 1), "vision_config": {"deepstack_visual_indexes": [0]}},
    "smolvlm": {},
}
FAMILIES = dict(sorted((TEXT | WRAPPERS).items()))


def _settings(default, own):
    """What makes a config like `default` small."""
    fields = type(default).__dataclass_fields__.keys() | default.attribute_map.keys()
    settings = {name: value for name, value in _SMALL.items() if name in fields} | own
    for name in default.sub_configs:
        part, given = getattr(default, name), own.get(name, {})
        if part is None and given:
            part = transformers.AutoConfig.for_model(given["model_type"])
        if part is not None:
            settings[name] = {"model_type": part.model_type, **_settings(part, given)}
    return settings


def family_config(family, **overrides):
    settings = _settings(transformers.AutoConfig.for_model(family), FAMILIES[family] | overrides)
    return transformers.AutoConfig.for_model(family, **copy.deepcopy(settings))


def auto_class(family):
    is_wrapper = family in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    return transformers.AutoModelForImageTextToText if is_wrapper else transformers.AutoModelForCausalLM


def make_family(family, **overrides):
    torch.manual_seed(0)
    model = auto_class(family).from_config(family_config(family, **overrides))
    model.generation_config.eos_token_id = STOP_IDS
    return model.eval()
