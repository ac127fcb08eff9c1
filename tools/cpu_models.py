"""The CPU benchmark's models, as Hugging Face folders and as GGUF files."""

import json
from pathlib import Path

import numpy as np
from random_checkpoint import Bfloat16Tensors, Model, write_tokenizer
from safetensors.numpy import load_file, save_file

QWEN3_0_6B = {
    "architectures": ["Qwen3ForCausalLM"],
    "model_type": "qwen3",
    "torch_dtype": "bfloat16",
    "num_hidden_layers": 28,
    "hidden_size": 1024,
    "intermediate_size": 3072,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "vocab_size": 151936,
    "tie_word_embeddings": True,
    "max_position_embeddings": 40960,
    "rope_theta": 1e6,
    "rms_norm_eps": 1e-6,
}


def write_random_qwen3(folder: Path) -> None:
    config, tensors = QWEN3_0_6B, Bfloat16Tensors()
    hidden, width, dim = config["hidden_size"], config["intermediate_size"], config["head_dim"]
    queries, keys = config["num_attention_heads"] * dim, config["num_key_value_heads"] * dim
    layer = {
        "input_layernorm": (hidden,),
        "self_attn.q_proj": (queries, hidden),
        "self_attn.k_proj": (keys, hidden),
        "self_attn.v_proj": (keys, hidden),
        "self_attn.q_norm": (dim,),
        "self_attn.k_norm": (dim,),
        "self_attn.o_proj": (hidden, queries),
        "post_attention_layernorm": (hidden,),
        "mlp.gate_proj": (width, hidden),
        "mlp.up_proj": (width, hidden),
        "mlp.down_proj": (hidden, width),
    }
    shapes = {"embed_tokens": (config["vocab_size"], hidden), "norm": (hidden,)}
    shapes |= {f"layers.{i}.{name}": shape for i in range(config["num_hidden_layers"]) for name, shape in layer.items()}
    for name, shape in shapes.items():
        (tensors.norm if len(shape) == 1 else tensors.linear)(f"model.{name}", *shape)

    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    write_tokenizer(folder, Model(config, [], 151643, ["<|endoftext|>"], {"eos_token": "<|endoftext|>"}))
    save_file(tensors, folder / "model.safetensors")


def write_gguf(folder: Path, target: Path) -> None:
    """For a Llama or Qwen3 in one bf16 file, with plain RoPE. It has no tokenizer, since the benchmark passes ids."""
    import gguf

    config = json.loads((folder / "config.json").read_bytes())
    family, layers = config["model_type"], config["num_hidden_layers"]
    dim = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    writer = gguf.GGUFWriter(target, family)
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_BF16)
    writer.add_tokenizer_model("none")
    sizes = {
        "vocab_size": config["vocab_size"],
        "context_length": config["max_position_embeddings"],
        "block_count": layers,
        "embedding_length": config["hidden_size"],
        "feed_forward_length": config["intermediate_size"],
        "attention.head_count": config["num_attention_heads"],
        "attention.head_count_kv": config["num_key_value_heads"],
    } | dict.fromkeys(("attention.key_length", "attention.value_length", "rope.dimension_count"), dim)
    for key, size in sizes.items():
        writer.add_uint32(f"{family}.{key}", size)
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[family.upper()], layers)
    for name, weight in load_file(folder / "model.safetensors").items():
        if family == "llama" and name.split(".")[-2] in ("q_proj", "k_proj"):  # whose RoPE turns neighbours there
            rows = np.arange(len(weight))
            weight = weight[rows // dim * dim + rows % 2 * (dim // 2) + rows % dim // 2]
        theirs = names.get_name(name, try_suffixes=[".weight"])
        if weight.ndim == 1:
            writer.add_tensor(theirs, weight.astype(np.float32))
        else:
            writer.add_tensor(theirs, weight.view(np.uint8), raw_dtype=gguf.GGMLQuantizationType.BF16)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
