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

CONFIGS = {
    "Qwen3-32B": _QWEN3_32B,
    "Qwen3-32B-AWQ": _QWEN3_32B | {"quantization_config": _AWQ},
}
