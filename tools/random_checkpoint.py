"""Writes a checkpoint of a real model's size and layout, with seeded random weights.

Speed and memory do not depend on what the weights say, so benchmarks need no download.
Qwen3-32B-AWQ takes 19 GB, and InternVL2-8B 16 GB.
"""

import argparse
import contextlib
import json
import tempfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
import tokenizers
from numpy.typing import DTypeLike, NDArray
from safetensors.numpy import save_file

Tensors = dict[str, NDArray[Any]]

GROUP = 128
CHAT_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


class Model(NamedTuple):
    config: dict[str, Any]
    shards: list[Callable[[], Tensors]]
    first_special: int  # the id of the first of `special`
    special: Sequence[str]
    tokenizer_settings: dict[str, str]


def dense(seed: Sequence[int], rows: int, columns: int, deviation: float, dtype: DTypeLike) -> NDArray[Any]:
    """Its rows are windows on one random sequence: far quicker than drawing them all."""
    values = (np.random.default_rng(seed).standard_normal(rows + columns) * deviation).astype(dtype)
    return np.lib.stride_tricks.sliding_window_view(values.view(np.uint16), columns)[:rows].copy().view(dtype)


def qwen3_32b_awq(layers: int = 64) -> Model:
    hidden, width, heads, kv_heads, head_dim, vocabulary, first_special = 5120, 25600, 64, 8, 128, 151936, 151643
    config = {
        "architectures": ["Qwen3ForCausalLM"],
        "model_type": "qwen3",
        "torch_dtype": "float16",
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "intermediate_size": width,
        "hidden_act": "silu",
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": head_dim,
        "attention_bias": False,
        "vocab_size": vocabulary,
        "tie_word_embeddings": False,
        "max_position_embeddings": 40960,
        "rope_theta": 1e6,
        "rms_norm_eps": 1e-6,
        "bos_token_id": first_special,
        "eos_token_id": first_special + 2,
        "quantization_config": {
            "quant_method": "awq",
            "version": "gemm",
            "bits": 4,
            "group_size": GROUP,
            "zero_point": True,
        },
    }
    projections = {  # outputs, inputs
        "self_attn.q_proj": (heads * head_dim, hidden),
        "self_attn.k_proj": (kv_heads * head_dim, hidden),
        "self_attn.v_proj": (kv_heads * head_dim, hidden),
        "self_attn.o_proj": (hidden, heads * head_dim),
        "mlp.gate_proj": (width, hidden),
        "mlp.up_proj": (width, hidden),
        "mlp.down_proj": (hidden, width),
    }
    norms = dict.fromkeys(("input_layernorm", "post_attention_layernorm"), hidden)
    norms |= dict.fromkeys(("self_attn.q_norm", "self_attn.k_norm"), head_dim)

    def layer(index: int) -> Tensors:
        random, stem = np.random.default_rng(index), f"model.layers.{index}"

        def words(rows: int, outputs: int) -> NDArray[np.int32]:
            return random.bit_generator.random_raw((rows, outputs // 16)).view(np.int32)

        tensors: Tensors = {f"{stem}.{name}.weight": np.ones(size, np.float16) for name, size in norms.items()}
        for name, (outputs, inputs) in projections.items():
            groups = inputs // GROUP
            # Uniform nibbles have a mean of 7.5 and a deviation of 4.6: these zeros and scales keep activations near 1.
            tensors[f"{stem}.{name}.qweight"] = words(inputs, outputs)
            tensors[f"{stem}.{name}.qzeros"] = (words(groups, outputs).view(np.uint8) % 2 * 0x11 + 0x77).view(np.int32)
            scales = random.uniform(0.8, 1.2, (groups, outputs)) / (4.6 * inputs**0.5)
            tensors[f"{stem}.{name}.scales"] = scales.astype(np.float16)
        return tensors

    def embedding() -> Tensors:
        table = dense([1000], vocabulary, hidden, 1, np.float16)
        return {"model.embed_tokens.weight": table, "model.norm.weight": np.ones(hidden, np.float16)}

    def head() -> Tensors:
        return {"lm_head.weight": dense([1001], vocabulary, hidden, 3 / hidden**0.5, np.float16)}

    special = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    settings = {"chat_template": CHAT_TEMPLATE, "bos_token": special[0], "eos_token": special[2]}
    shards = [embedding, head, *(partial(layer, index) for index in range(layers))]
    return Model(config, shards, first_special, special, settings)


class Bfloat16Tensors(dict[str, NDArray[Any]]):
    """Sized so that activations stay near 1."""

    def add(self, name: str, rows: int, *rest: int, deviation: float = 0.1) -> None:
        values = dense(list(name.encode()), rows, int(np.prod(rest)), deviation, ml_dtypes.bfloat16)
        self[name] = values.reshape(rows, *rest)

    def linear(self, module: str, rows: int, *columns: int, bias: bool = False, gain: float = 1) -> None:
        self.add(f"{module}.weight", rows, *columns, deviation=gain / float(np.prod(columns)) ** 0.5)
        if bias:
            self.add(f"{module}.bias", rows)

    def norm(self, module: str, size: int, bias: bool = False) -> None:
        self[f"{module}.weight"] = np.ones(size, ml_dtypes.bfloat16)
        if bias:
            self.add(f"{module}.bias", size)


def internvl2_8b(layers: int = 32) -> Model:
    """With fewer layers, the tower has as many fewer. Its tokenizer is a tokenizer.json, which any engine reads."""
    hidden, width, heads, kv_heads, vocabulary = 4096, 14336, 32, 8, 92553
    vit_hidden, vit_width, vit_layers, tile, patch = 1024, 4096, max(layers * 3 // 4, 1), 448, 14
    special = ["<s>", "</s>", "<|im_end|>", "<|im_start|>", "<img>", "</img>", "<IMG_CONTEXT>"]
    first_special = 92540  # which gives the last five their real ids
    config = {
        "architectures": ["InternVLChatModel"],
        "model_type": "internvl_chat",
        "torch_dtype": "bfloat16",
        "template": "internlm2-chat",
        "force_image_size": tile,
        "dynamic_image_size": True,
        "min_dynamic_patch": 1,
        "max_dynamic_patch": 12,
        "use_thumbnail": True,
        "downsample_ratio": 0.5,
        "ps_version": "v2",
        "select_layer": -1,
        "llm_config": {
            "architectures": ["InternLM2ForCausalLM"],
            "model_type": "internlm2",
            "torch_dtype": "bfloat16",
            "num_hidden_layers": layers,
            "hidden_size": hidden,
            "intermediate_size": width,
            "hidden_act": "silu",
            "num_attention_heads": heads,
            "num_key_value_heads": kv_heads,
            "bias": False,
            "vocab_size": vocabulary,
            "tie_word_embeddings": False,
            "max_position_embeddings": 32768,
            "rope_theta": 1e6,
            "rope_scaling": {"type": "dynamic", "factor": 2.0},
            "rms_norm_eps": 1e-5,
            "bos_token_id": first_special,
            "eos_token_id": first_special + 1,
        },
        "vision_config": {
            "architectures": ["InternVisionModel"],
            "model_type": "intern_vit_6b",
            "torch_dtype": "bfloat16",
            "num_hidden_layers": vit_layers,
            "hidden_size": vit_hidden,
            "intermediate_size": vit_width,
            "hidden_act": "gelu",
            "num_attention_heads": 16,
            "num_channels": 3,
            "image_size": tile,
            "patch_size": patch,
            "norm_type": "layer_norm",
            "layer_norm_eps": 1e-6,
            "qk_normalization": False,
            "qkv_bias": True,
            "initializer_factor": 1.0,
        },
    }

    def layer(index: int) -> Tensors:
        tensors, stem = Bfloat16Tensors(), f"language_model.model.layers.{index}"
        tensors.norm(f"{stem}.attention_norm", hidden)
        tensors.linear(f"{stem}.attention.wqkv", hidden + 2 * hidden * kv_heads // heads, hidden)
        tensors.linear(f"{stem}.attention.wo", hidden, hidden)
        tensors.norm(f"{stem}.ffn_norm", hidden)
        for name, shape in (("w1", (width, hidden)), ("w3", (width, hidden)), ("w2", (hidden, width))):
            tensors.linear(f"{stem}.feed_forward.{name}", *shape)
        return tensors

    def embedding() -> Tensors:
        tensors = Bfloat16Tensors()
        tensors.add("language_model.model.tok_embeddings.weight", vocabulary, hidden, deviation=1)
        return tensors

    def head() -> Tensors:
        tensors = Bfloat16Tensors()
        tensors.norm("language_model.model.norm", hidden)
        tensors.linear("language_model.output", vocabulary, hidden, gain=3)
        return tensors

    def tower() -> Tensors:
        tensors = Bfloat16Tensors()
        tensors.linear("vision_model.embeddings.patch_embedding", vit_hidden, 3, patch, patch, bias=True)
        tensors.add("vision_model.embeddings.class_embedding", 1, 1, vit_hidden)
        tensors.add("vision_model.embeddings.position_embedding", 1, 1 + (tile // patch) ** 2, vit_hidden)
        for stem in (f"vision_model.encoder.layers.{index}" for index in range(vit_layers)):
            for number in (1, 2):
                tensors.norm(f"{stem}.norm{number}", vit_hidden, bias=True)
                tensors.add(f"{stem}.ls{number}", vit_hidden, deviation=0.3)
            tensors.linear(f"{stem}.attn.qkv", 3 * vit_hidden, vit_hidden, bias=True)
            tensors.linear(f"{stem}.attn.proj", vit_hidden, vit_hidden, bias=True)
            tensors.linear(f"{stem}.mlp.fc1", vit_width, vit_hidden, bias=True)
            tensors.linear(f"{stem}.mlp.fc2", vit_hidden, vit_width, bias=True)
        tensors.norm("mlp1.0", 4 * vit_hidden, bias=True)
        tensors.linear("mlp1.1", hidden, 4 * vit_hidden, bias=True)
        tensors.linear("mlp1.3", hidden, hidden, bias=True)
        return tensors

    settings = {"chat_template": "{{ bos_token }}" + CHAT_TEMPLATE, "bos_token": special[0], "eos_token": special[1]}
    shards = [embedding, head, tower, *(partial(layer, index) for index in range(layers))]
    return Model(config, shards, first_special, special, settings)


MODELS = {"Qwen3-32B-AWQ": qwen3_32b_awq, "InternVL2-8B": internvl2_8b}


def write_tokenizer(folder: Path, model: Model) -> None:
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    vocabulary = {alphabet[i] if i < len(alphabet) else f"Ġ{i}": i for i in range(model.first_special)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges=[]))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(list(model.special))
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", **model.tokenizer_settings}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def write_checkpoint(folder: Path, layers: int | None = None, name: str = "Qwen3-32B-AWQ") -> None:
    model = MODELS[name](layers) if layers else MODELS[name]()

    def write_shard(index: int) -> dict[str, str]:
        tensors, file = model.shards[index](), f"model-{index + 1:05}-of-{len(model.shards):05}.safetensors"
        save_file(tensors, folder / file, {"format": "pt"})
        return dict.fromkeys(tensors, file)

    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(model.config, indent=2))
    write_tokenizer(folder, model)
    with ThreadPoolExecutor(8) as pool:
        shards = pool.map(write_shard, range(len(model.shards)))
        owners = {tensor: file for shard in shards for tensor, file in shard.items()}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": owners}))


@contextlib.contextmanager
def given_or_random(model: str | None, name: str) -> Iterator[str]:
    """`model`, or else a temporary folder with random weights of the named model's size."""
    with tempfile.TemporaryDirectory() as folder:
        if not model:
            model = f"{folder}/model"
            write_checkpoint(Path(model), name=name)
        yield model


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", dest="name", choices=MODELS, default="Qwen3-32B-AWQ")
    parser.add_argument("--layers", type=int, help="by default as many as the real model has")
    write_checkpoint(**vars(parser.parse_args()))
