"""Writes tiny random checkpoints in the real layouts, and gives transformers' answers for them.

    checkpoint = write_checkpoint(tmp_path / "model", "qwen3", quantization=Quantization("awq"))
    turbo.Engine(checkpoint.folder).logits(ids)  # should equal checkpoint.logits(ids)

Writing needs no torch. The packing here shares no code with the converter.
"""

import json
from dataclasses import dataclass
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import tokenizers
from safetensors.numpy import load_file, save_file

ARCHITECTURES = {
    "llama": "LlamaForCausalLM",
    "mistral": "MistralForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
    "internlm2": "InternLM2ForCausalLM",
}

# The tokenizer has the 256 bytes, then these. The model's vocabulary is padded beyond them.
SPECIAL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
END_OF_TEXT, START_OF_TURN, END_OF_TURN = 256, 257, 258
TOKENS = 259
VOCABULARY = 272

CHAT_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)

ABSENT = object()  # as a config value: leave the key out


@dataclass(frozen=True)
class Quantization:
    # Packed: awq, gptq, gptq_v2 or compressed-tensors. A byte a weight: fp8, fbgemm_fp8, or compressed-tensors'
    # float-quantized and int-quantized.
    layout: str
    group: int = 32  # -1 for whole rows
    symmetric: bool = False
    act_order: bool = False
    dense: tuple = ("lm_head", "output")  # modules whose names hold any of these are left alone
    bits: int = 4  # of the packed layouts
    block_rows: int = 1  # of the others: the rows that share a scale, or -1 for all


_BYTE_LAYOUTS = ("fp8", "fbgemm_fp8", "float-quantized", "int-quantized")


@dataclass
class Checkpoint:
    folder: Path
    config: dict
    weights: dict  # the float32 values that the files stand for, under the names of transformers' Llama

    def oracle(self):
        """The same model in transformers, in float32. InternLM2 becomes the Llama that it is equal to."""
        torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
        config = json.loads(json.dumps(self.config))
        for key in ("architectures", "quantization_config", "torch_dtype"):
            config.pop(key, None)
        if config["model_type"] == "internlm2":
            config |= {"model_type": "llama", "attention_bias": config.pop("bias")}
        model = transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.for_model(**config), attn_implementation="eager"
        )
        weights = {"lm_head.weight": self.weights["model.embed_tokens.weight"]} | self.weights
        model.load_state_dict({name: torch.from_numpy(value) for name, value in weights.items()})
        return model.eval().requires_grad_(False)

    def logits(self, token_ids):
        """[tokens, vocabulary]"""
        torch = pytest.importorskip("torch")
        return self.oracle()(torch.tensor([list(token_ids)])).logits[0].numpy()


def write_checkpoint(
    folder, family="llama", *, dtype="float32", quantization=None, shards=1, pickled=False, scale=None, seed=0, **config
):
    """`config` overrides config.json's fields. `scale` multiplies the tensors that it names, as in `weights`."""
    folder = Path(folder)
    config = default_config(family, dtype) | config
    config = {key: value for key, value in config.items() if value is not ABSENT}
    rng = np.random.default_rng(seed)
    weights = random_weights(config, rng)
    weights = {name: (value * (scale or {}).get(name, 1)).astype(dtype) for name, value in weights.items()}

    stored = _to_internlm2(weights, config) if family == "internlm2" else weights
    meant = save_checkpoint(folder, config, stored, quantization, shards, pickled, seed)
    return Checkpoint(folder, config, _from_internlm2(meant, config) if family == "internlm2" else meant)


def save_checkpoint(folder, config, stored, quantization=None, shards=1, pickled=False, seed=0):
    """Returns the float32 values that the files stand for. The quantisation is added to `config`."""
    folder.mkdir(parents=True, exist_ok=True)
    tensors, meant = {}, {}
    for name, value in stored.items():
        module = name.removesuffix(".weight")
        matrix = value.ndim == 2 and "embed" not in name
        if quantization and matrix and not any(part in module for part in quantization.dense):
            packed, meant[name] = _quantize(value, quantization, seed)
            tensors |= {f"{module}.{part}": array.copy() for part, array in packed.items()}
        else:
            tensors[name], meant[name] = value, value.astype(np.float32)
    if quantization:
        config["quantization_config"] = _quantization_config(quantization)

    _write_tensors(folder, tensors, shards, pickled)
    write_json(folder / "config.json", config)
    write_json(folder / "generation_config.json", {"eos_token_id": [END_OF_TURN, END_OF_TEXT]})
    write_tokenizer(folder)
    return meant


def write_tokenizer(folder, marks=(), template=CHAT_TEMPLATE):
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({char: index for index, char in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens([*SPECIAL_TOKENS, *marks])
    tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|im_end|>", "chat_template": template}
    write_json(folder / "tokenizer_config.json", settings)


def write_json(path, value):
    path.write_text(json.dumps(value, indent=2) + "\n")


def edit_json(path, **changes):
    value = json.loads(path.read_text()) | changes
    write_json(path, {key: item for key, item in value.items() if item is not ABSENT})


def edit_tensors(path, edit):
    """Calls `edit` on a safetensors file's dict of arrays, and saves it."""
    tensors = {name: value.copy() for name, value in load_file(path).items()}
    edit(tensors)
    save_file({name: np.ascontiguousarray(value) for name, value in tensors.items()}, path, {"format": "pt"})


def default_config(family, dtype):
    config = {
        "architectures": [ARCHITECTURES[family]],
        "model_type": family,
        "torch_dtype": dtype,
        "vocab_size": VOCABULARY,
        "hidden_size": 128,
        "intermediate_size": 256,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 64,
        "hidden_act": "silu",
        "max_position_embeddings": 1024,
        "rms_norm_eps": 1e-5,
        "rope_theta": 50000.0,
        "tie_word_embeddings": False,
        "eos_token_id": END_OF_TEXT,
    }
    return config | {"mistral": {"sliding_window": None}, "internlm2": {"bias": False}}.get(family, {})


def _head_dim(config):
    return config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]


def random_weights(config, rng):
    """Sized so that every part of a layer moves the logits, which spread by about 2."""
    hidden, width, family = config["hidden_size"], config["intermediate_size"], config["model_type"]
    queries, keys = (config[key] * _head_dim(config) for key in ("num_attention_heads", "num_key_value_heads"))
    attention_bias = config.get("attention_bias") or config.get("bias")
    weights = {}

    def matrix(name, rows, columns, bias=False, gain=1):
        weights[f"{name}.weight"] = rng.standard_normal((rows, columns), np.float32) * (gain / columns**0.5)
        if bias:
            weights[f"{name}.bias"] = rng.standard_normal(rows, np.float32) * 0.3

    def norm(name, size):
        weights[f"{name}.weight"] = rng.uniform(0.6, 1.4, size).astype(np.float32)

    matrix("model.embed_tokens", config["vocab_size"], hidden, gain=2)
    for index in range(config["num_hidden_layers"]):
        layer = f"model.layers.{index}"
        norm(f"{layer}.input_layernorm", hidden)
        for name, rows in (("q", queries), ("k", keys), ("v", keys)):
            matrix(f"{layer}.self_attn.{name}_proj", rows, hidden, attention_bias or family == "qwen2")
        matrix(f"{layer}.self_attn.o_proj", hidden, queries, attention_bias)
        if family == "qwen3":
            norm(f"{layer}.self_attn.q_norm", _head_dim(config))
            norm(f"{layer}.self_attn.k_norm", _head_dim(config))
        norm(f"{layer}.post_attention_layernorm", hidden)
        for name, shape in (("gate", (width, hidden)), ("up", (width, hidden)), ("down", (hidden, width))):
            matrix(f"{layer}.mlp.{name}_proj", *shape, config.get("mlp_bias"))
    norm("model.norm", hidden)
    if not config["tie_word_embeddings"]:
        matrix("lm_head", config["vocab_size"], hidden, gain=2)
    return weights


_INTERNLM2_NAMES = {
    "embed_tokens": "tok_embeddings",
    "lm_head": "output",
    "input_layernorm": "attention_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.o_proj": "attention.wo",
    "mlp.gate_proj": "feed_forward.w1",
    "mlp.down_proj": "feed_forward.w2",
    "mlp.up_proj": "feed_forward.w3",
}


def _renamed(name, pairs):
    return next((name.replace(old, new) for old, new in pairs if old in name), name)


def _to_internlm2(weights, config):
    stored = {}
    for name, value in weights.items():
        if "q_proj" in name:
            q, k, v = (
                np.split(weights[name.replace("q_proj", f"{x}_proj")], config["num_key_value_heads"]) for x in "qkv"
            )
            fused = np.concatenate([part for group in zip(q, k, v, strict=True) for part in group])
            stored[name.replace("self_attn.q_proj", "attention.wqkv")] = fused
        elif "k_proj" not in name and "v_proj" not in name:
            stored[_renamed(name, _INTERNLM2_NAMES.items())] = value
    return stored


def _from_internlm2(stored, config):
    weights, size = {}, _head_dim(config)
    for name, value in stored.items():
        if "wqkv" in name:
            groups = np.split(value, config["num_key_value_heads"])
            for x, rows in (("q", slice(0, -2 * size)), ("k", slice(-2 * size, -size)), ("v", slice(-size, None))):
                weights[name.replace("attention.wqkv", f"self_attn.{x}_proj")] = np.concatenate(
                    [g[rows] for g in groups]
                )
        else:
            weights[_renamed(name, [(new, old) for old, new in _INTERNLM2_NAMES.items()])] = value
    return weights


def _quantize(weight, quantization, seed):
    """Returns the stored parts, and the float32 matrix that they stand for."""
    if quantization.layout in _BYTE_LAYOUTS:
        return _quantize_to_bytes(weight, quantization, seed)
    bits, top = quantization.bits, 2**quantization.bits - 1
    rows, columns = weight.shape
    group = columns if quantization.group == -1 else quantization.group
    group_of = np.arange(columns, dtype=np.int32) // group
    if quantization.act_order:  # matrices of one input get one order, as they do from GPTQ
        group_of = np.random.default_rng([seed, columns]).permutation(group_of)
    values = weight.astype(np.float32)
    largest = np.stack([np.abs(values[:, group_of == index]).max(1) for index in range(group_of.max() + 1)], 1)
    scales = (largest / (top // 2)).astype(weight.dtype)
    # The least and the greatest zero occur, so that GPTQ's wrap-around does.
    shifts = np.random.default_rng([seed, rows]).binomial(top, 0.5, scales.shape)
    shifts.flat[:16] = np.arange(0, top + 1, top // 15)[: shifts.size]
    zeros = np.full_like(shifts, (top + 1) // 2) if quantization.symmetric else shifts
    steps = scales.astype(np.float32)[:, group_of]
    integers = np.clip(np.rint(values / steps) + zeros[:, group_of], 0, top).astype(np.int64)
    meant = ((integers - zeros[:, group_of]) * steps).astype(np.float32)

    def pack(values):
        return _pack(values, range(32 // bits))

    if quantization.layout == "awq":
        order = [0, 2, 4, 6, 1, 3, 5, 7]
        return {"qweight": _pack(integers.T, order), "qzeros": _pack(zeros.T, order), "scales": scales.T}, meant
    if quantization.layout in ("gptq", "gptq_v2"):
        stored_zeros = (zeros - 1) % (top + 1) if quantization.layout == "gptq" else zeros
        parts = {"qweight": pack(integers).T, "qzeros": pack(stored_zeros.T), "scales": scales.T, "g_idx": group_of}
        return parts, meant
    parts = {"weight_packed": pack(integers), "weight_scale": scales, "weight_shape": np.array(weight.shape)}
    if not quantization.symmetric:
        parts["weight_zero_point"] = pack(zeros.T).T
    if quantization.act_order:
        parts["weight_g_idx"] = group_of
    return parts, meant


def _quantize_to_bytes(weight, quantization, seed):
    layout, values = quantization.layout, weight.astype(np.float32)
    spans = [
        size if span == -1 else span
        for span, size in zip((quantization.block_rows, quantization.group), weight.shape, strict=True)
    ]
    block_of = np.ix_(*(np.arange(size) // span for size, span in zip(weight.shape, spans, strict=True)))
    largest = np.abs(values)
    for axis, span in enumerate(spans):
        largest = np.maximum.reduceat(largest, range(0, weight.shape[axis], span), axis)
    rng = np.random.default_rng([seed, len(weight)])
    parts = {}
    if layout == "int-quantized":
        scales = (largest / 127).astype(weight.dtype)
        zeros = np.zeros(scales.shape) if quantization.symmetric else rng.integers(-20, 20, scales.shape)
        steps = scales.astype(np.float32)[block_of]
        stored = np.clip(np.rint(values / steps) + zeros[block_of], -128, 127).astype(np.int8)
        meant = (stored - zeros[block_of]) * steps
        if not quantization.symmetric:
            parts["weight_zero_point"] = zeros.astype(np.int8)
    else:
        # Blocks differ in how much of the range they use, so that some are mostly subnormal.
        scales = (largest / rng.choice([448, 20, 1 / 16], largest.shape)).astype(weight.dtype)
        steps = scales.astype(np.float32)[block_of]
        stored = np.clip(values / steps, -448, 448).astype(ml_dtypes.float8_e4m3fn)
        meant = stored.astype(np.float32) * steps
    blocks = layout == "fp8" and quantization.group != -1
    parts |= {"weight": stored, "weight_scale_inv" if blocks else "weight_scale": scales}
    if quantization.block_rows == -1:  # as the tools write a lone scale, with a static one for the activations
        parts = {
            name: part if name == "weight" else part.reshape(() if layout == "fp8" else 1)
            for name, part in parts.items()
        }
        parts["input_scale"] = np.full(1, 0.02, np.float32)
    return parts, meant.astype(np.float32)


def _pack(values, order):
    """As many of each row's values to a word as `order` has. Place i takes value order[i]."""
    each = len(order)
    values = np.pad(values, [(0, 0), (0, -values.shape[1] % each)])
    words = sum(values[:, source::each] << 32 // each * index for index, source in enumerate(order))
    return words.astype(np.uint32).view(np.int32)


def _quantization_config(quantization):
    layout, group, symmetric = quantization.layout, quantization.group, quantization.symmetric
    if layout == "awq":
        config = {"quant_method": "awq", "bits": 4, "group_size": group, "version": "gemm", "zero_point": not symmetric}
        return config | {"modules_to_not_convert": list(quantization.dense)}
    if layout in ("gptq", "gptq_v2"):
        config = {
            "quant_method": "gptq",
            "bits": quantization.bits,
            "group_size": group,
            "checkpoint_format": layout,
            "sym": symmetric,
        }
        return config | {"desc_act": quantization.act_order, "lm_head": "lm_head" not in quantization.dense}
    block = [quantization.block_rows, group]
    if layout in ("fp8", "fbgemm_fp8"):
        config = {"quant_method": layout, "modules_to_not_convert": list(quantization.dense)}
        return config | ({} if group == -1 else {"fmt": "e4m3", "weight_block_size": block})
    packed = layout == "compressed-tensors"
    weights = {
        "type": "float" if layout == "float-quantized" else "int",
        "num_bits": quantization.bits if packed else 8,
    }
    if group == -1:
        weights |= {"strategy": "tensor" if quantization.block_rows == -1 else "channel", "group_size": None}
    elif quantization.block_rows == 1:
        weights |= {"strategy": "group", "group_size": group}
    else:
        weights |= {"strategy": "block", "block_structure": block}
    members = {"weights": weights | {"symmetric": symmetric}, "input_activations": None if packed else weights}
    return {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized" if packed else layout,
        "config_groups": {"group_0": {"targets": ["Linear"]} | members},
        "ignore": [f"re:.*{part}" for part in quantization.dense],
    }


def _write_tensors(folder, tensors, shards, pickled):
    stem, suffix = ("pytorch_model", "bin") if pickled else ("model", "safetensors")
    weight_map = {}
    for index in range(shards):
        file = f"{stem}.{suffix}" if shards == 1 else f"{stem}-{index + 1:05}-of-{shards:05}.{suffix}"
        shard = dict(list(tensors.items())[index::shards])  # so a matrix's parts lie in different files
        weight_map |= dict.fromkeys(shard, file)
        if pickled:
            torch = pytest.importorskip("torch")
            state = {
                name: torch.from_numpy(value.view(np.uint8)).view(getattr(torch, value.dtype.name))
                for name, value in shard.items()
            }
            torch.save(state, folder / file)
        else:
            save_file(shard, folder / file, {"format": "pt"})
    if shards > 1:
        write_json(folder / f"{stem}.{suffix}.index.json", {"metadata": {"total_size": 1}, "weight_map": weight_map})
