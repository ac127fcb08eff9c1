"""Writes a 4-bit AWQ checkpoint of Qwen3-32B's size and layout, with seeded random weights.

Speed and memory do not depend on what the weights say, so benchmarks need no download. It takes 19 GB.
"""

import argparse
import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
from numpy.typing import NDArray
from safetensors.numpy import save_file

Tensors = dict[str, NDArray[Any]]

HIDDEN, WIDTH, HEADS, KV_HEADS, HEAD_DIM, VOCABULARY, GROUP = 5120, 25600, 64, 8, 128, 151936, 128
FIRST_SPECIAL, SPECIAL = 151643, ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
PROJECTIONS = {  # outputs, inputs
    "self_attn.q_proj": (HEADS * HEAD_DIM, HIDDEN),
    "self_attn.k_proj": (KV_HEADS * HEAD_DIM, HIDDEN),
    "self_attn.v_proj": (KV_HEADS * HEAD_DIM, HIDDEN),
    "self_attn.o_proj": (HIDDEN, HEADS * HEAD_DIM),
    "mlp.gate_proj": (WIDTH, HIDDEN),
    "mlp.up_proj": (WIDTH, HIDDEN),
    "mlp.down_proj": (HIDDEN, WIDTH),
}
NORMS = {
    "input_layernorm": HIDDEN,
    "post_attention_layernorm": HIDDEN,
    "self_attn.q_norm": HEAD_DIM,
    "self_attn.k_norm": HEAD_DIM,
}
CHAT_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def config(layers: int) -> dict[str, Any]:
    return {
        "architectures": ["Qwen3ForCausalLM"],
        "model_type": "qwen3",
        "torch_dtype": "float16",
        "num_hidden_layers": layers,
        "hidden_size": HIDDEN,
        "intermediate_size": WIDTH,
        "hidden_act": "silu",
        "num_attention_heads": HEADS,
        "num_key_value_heads": KV_HEADS,
        "head_dim": HEAD_DIM,
        "attention_bias": False,
        "vocab_size": VOCABULARY,
        "tie_word_embeddings": False,
        "max_position_embeddings": 40960,
        "rope_theta": 1e6,
        "rms_norm_eps": 1e-6,
        "bos_token_id": FIRST_SPECIAL,
        "eos_token_id": FIRST_SPECIAL + 2,
        "quantization_config": {
            "quant_method": "awq",
            "version": "gemm",
            "bits": 4,
            "group_size": GROUP,
            "zero_point": True,
        },
    }


def layer(index: int) -> Tensors:
    random, stem = np.random.default_rng(index), f"model.layers.{index}"

    def words(rows: int, outputs: int) -> NDArray[np.int32]:
        return random.bit_generator.random_raw((rows, outputs // 16)).view(np.int32)

    tensors: Tensors = {f"{stem}.{name}.weight": np.ones(size, np.float16) for name, size in NORMS.items()}
    for name, (outputs, inputs) in PROJECTIONS.items():
        groups = inputs // GROUP
        # Uniform nibbles have a mean of 7.5 and a deviation of 4.6: these zeros and scales keep activations near 1.
        tensors[f"{stem}.{name}.qweight"] = words(inputs, outputs)
        tensors[f"{stem}.{name}.qzeros"] = (words(groups, outputs).view(np.uint8) % 2 * 0x11 + 0x77).view(np.int32)
        scales = random.uniform(0.8, 1.2, (groups, outputs)) / (4.6 * inputs**0.5)
        tensors[f"{stem}.{name}.scales"] = scales.astype(np.float16)
    return tensors


def table(seed: int, deviation: float) -> NDArray[np.float16]:
    """[VOCABULARY, HIDDEN], whose rows are windows on one random sequence: far quicker than drawing them all."""
    values = (np.random.default_rng(seed).standard_normal(VOCABULARY + HIDDEN) * deviation).astype(np.float16)
    return np.lib.stride_tricks.sliding_window_view(values, HIDDEN)[:VOCABULARY].copy()


def write_tokenizer(folder: Path) -> None:
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    vocabulary = {alphabet[i] if i < len(alphabet) else f"Ġ{i}": i for i in range(FIRST_SPECIAL)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges=[]))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL)
    tokenizer.save(str(folder / "tokenizer.json"))
    tokens = {"bos_token": SPECIAL[0], "eos_token": SPECIAL[2]}
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": CHAT_TEMPLATE, **tokens}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def write_checkpoint(folder: Path, layers: int = 64) -> None:
    def write_shard(index: int) -> dict[str, str]:
        if index == 0:
            tensors = {"model.embed_tokens.weight": table(1000, 1), "model.norm.weight": np.ones(HIDDEN, np.float16)}
        else:
            tensors = {"lm_head.weight": table(1001, 3 / HIDDEN**0.5)} if index == 1 else layer(index - 2)
        name = f"model-{index + 1:05}-of-{layers + 2:05}.safetensors"
        save_file(tensors, folder / name, {"format": "pt"})
        return dict.fromkeys(tensors, name)

    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(config(layers), indent=2))
    write_tokenizer(folder)
    with ThreadPoolExecutor(8) as pool:
        owners = {tensor: file for shard in pool.map(write_shard, range(layers + 2)) for tensor, file in shard.items()}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": owners}))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--layers", type=int, default=64)
    write_checkpoint(**vars(parser.parse_args()))
