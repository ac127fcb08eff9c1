"""Of some real models' config.json, the values that decide their size."""

_QWEN3 = {"rms_norm_eps": 1e-6, "rope_theta": 1e6, "torch_dtype": "bfloat16", "tie_word_embeddings": False}
_QWEN3 |= {"vocab_size": 151936, "max_position_embeddings": 40960, "head_dim": 128}
_QWEN3_32B = _QWEN3 | {
    "architectures": ["Qwen3ForCausalLM"],
    "model_type": "qwen3",
    "hidden_size": 5120,
    "intermediate_size": 25600,
    "num_hidden_layers": 64,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
}
_AWQ = {"quant_method": "awq", "bits": 4, "group_size": 128, "version": "gemm", "zero_point": True}
_QWEN3_5 = {
    "dtype": "bfloat16",
    "vocab_size": 248320,
    "max_position_embeddings": 262144,
    "rms_norm_eps": 1e-6,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25},
    "full_attention_interval": 4,
    "head_dim": 256,
    "linear_conv_kernel_dim": 4,
    "linear_num_key_heads": 16,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
}
_QWEN3_6_27B = {
    "architectures": ["Qwen3_5ForConditionalGeneration"],
    "model_type": "qwen3_5",
    "tie_word_embeddings": False,
    "text_config": _QWEN3_5
    | {
        "model_type": "qwen3_5_text",
        "hidden_size": 5120,
        "intermediate_size": 17408,
        "num_hidden_layers": 64,
        "num_attention_heads": 24,
        "num_key_value_heads": 4,
        "linear_num_value_heads": 48,
        "mtp_num_hidden_layers": 1,
    },
    "vision_config": {"depth": 27, "hidden_size": 1152, "intermediate_size": 4304, "num_heads": 16, "patch_size": 16},
}
_DENSE_IN_27B = ["visual", "linear_attn.in_proj_b", "linear_attn.in_proj_a", "model.layers.0.", "mtp"]
_DENSE_IN_27B += ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"]

_INTERNVL2_8B = {
    "architectures": ["InternVLChatModel"],
    "model_type": "internvl_chat",
    "dynamic_image_size": True,
    "max_dynamic_patch": 12,
    "use_thumbnail": True,
    "ps_version": "v2",
    "llm_config": {
        "model_type": "internlm2",
        "torch_dtype": "bfloat16",
        "bias": False,
        "vocab_size": 92553,
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "max_position_embeddings": 32768,
        "rope_scaling": {"type": "dynamic", "factor": 2.0},
        "rope_theta": 1e6,
    },
    "vision_config": {
        "hidden_size": 1024,
        "intermediate_size": 4096,
        "num_hidden_layers": 24,
        "num_attention_heads": 16,
        "image_size": 448,
        "norm_type": "layer_norm",
        "qk_normalization": False,
        "qkv_bias": True,
    },
}

CONFIGS = {
    "InternVL2-8B": _INTERNVL2_8B,
    "Qwen3-30B-A3B": _QWEN3
    | {
        "architectures": ["Qwen3MoeForCausalLM"],
        "model_type": "qwen3_moe",
        "hidden_size": 2048,
        "intermediate_size": 6144,
        "moe_intermediate_size": 768,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "num_hidden_layers": 48,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
    },
    "Qwen3.6-27B-AWQ": _QWEN3_6_27B | {"quantization_config": _AWQ | {"modules_to_not_convert": _DENSE_IN_27B}},
    "Qwen3-32B": _QWEN3_32B,
    "Qwen3-32B-AWQ": _QWEN3_32B | {"quantization_config": _AWQ},
}
