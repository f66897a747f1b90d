"""Tiny random models of any type that transformers has, and inputs for them."""

import re

import torch
import transformers
from transformers.models.auto import modeling_auto as auto

_SIZES = {
    1: "n_group topk_group first_k_dense_replace",
    2: """num_attention_heads n_head n_heads num_heads num_key_value_heads encoder_attention_heads
        decoder_attention_heads attention_heads linear_num_key_heads linear_num_value_heads
        num_experts_per_tok moe_k moe_topk num_global_key_value_heads""",
    4: """num_experts num_local_experts n_routed_experts moe_num_experts num_hidden_layers n_layer
        n_layers num_layers encoder_layers decoder_layers num_decoder_layers depth""",
    16: "qk_rope_head_dim qk_nope_head_dim rotary_dim",
    32: """head_dim d_kv v_head_dim qk_head_dim linear_key_head_dim linear_value_head_dim
        attention_head_dim global_head_dim kv_channels hidden_size_per_layer_input""",
    64: """hidden_size d_model n_embd dim embed_dim emb_dim embedding_size word_embed_proj_dim
        out_hidden_size projection_dim moe_intermediate_size shared_expert_intermediate_size
        expert_ffn_hidden_size kv_lora_rank q_lora_rank""",
    128: """intermediate_size ffn_dim d_ff n_inner hidden_dim encoder_ffn_dim decoder_ffn_dim
        ffn_hidden_size shared_intermediate_size intermediate_size_mlp dense_intermediate_size""",
    512: "vocab_size vocab_size_per_layer_input",
    0: "num_kv_shared_layers",
}
_SIZE_OF = {key: size for size, keys in _SIZES.items() for key in keys.split()}
_NEEDED = (
    "num_key_value_heads",
    "num_experts_per_tok",
    "n_routed_experts",
    "num_experts",
    "head_dim",
)
_DERIVED = re.compile(
    r"id2label|label2id|(mlp_)?layer_types|(no_rope|moe|attention)_layers|per_layer_config"
)
_ROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 6, 6]}
_SPECIAL = {
    **{
        f"{kind}_text": {"rope_parameters": _ROPE, "partial_rotary_factor": 1.0}
        for kind in ("qwen2_vl", "qwen2_5_vl", "glm4v", "glm4v_moe")
    },
    "esm": {"vocab_size": 512, "pad_token_id": 1, "mask_token_id": 2},
    "dots1": {"n_shared_experts": 1},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "granitemoehybrid": {
        "layer_types": ["mamba", "attention"] * 2,
        "mamba_n_heads": 4,
        "mamba_d_head": 32,
    },
}
_CLASSES = (
    auto.MODEL_MAPPING_NAMES
    | auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    | {"whisper": "WhisperForConditionalGeneration"}
    | auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    | auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES
    | auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES
)


def _shrunk(config):
    result = {}
    for key, value in config.items():
        if isinstance(value, dict):
            value = _shrunk(value)
        elif key in _SIZE_OF and (isinstance(value, int) or (value is None and key in _NEEDED)):
            value = _SIZE_OF[key]
        elif (
            str(key).endswith(("token_id", "token_index"))
            and isinstance(value, int)
            and value > 511
        ):
            value = 500 + value % 11
        elif key == "mrope_section":
            value = _ROPE[key]
        if not _DERIVED.fullmatch(str(key)):
            result[key] = value
    if "qk_rope_head_dim" in result and "head_dim" in result:
        result["head_dim"] = result["qk_rope_head_dim"]
    return result | _SPECIAL.get(result.get("model_type"), {})


def model(kind, **options):
    torch.manual_seed(0)
    cls = getattr(transformers, _CLASSES[kind])
    return cls(cls.config_class.from_dict(_shrunk(cls.config_class().to_dict()) | options))


def outputs(model):
    torch.manual_seed(1)
    tokens, name = torch.randint(5, 400, (1, 16)), model.main_input_name
    shapes = {"input_values": (1, 4000), "input_features": (1, 80, 3000)}
    inputs = {name: torch.randn(shapes[name]).bfloat16() if name in shapes else tokens}
    with torch.no_grad():
        if model.config.model_type == "clip":
            inputs["pixel_values"] = torch.randn(1, 3, 224, 224).bfloat16()
        if model.config.is_encoder_decoder:
            model.get_encoder()(**inputs)  # as generate() does first
            inputs["decoder_input_ids"] = tokens
        return model(**inputs)[0]
