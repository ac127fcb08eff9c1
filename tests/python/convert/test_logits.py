"""The engine's logits against transformers', for every family, RoPE variant, type and layout."""

import numpy as np
import pytest
from support.checkpoints import ARCHITECTURES, TOKENS, Checkpoint, Quantization, write_checkpoint
from support.engine_format import load, meant_weights
from support.rounding import unrounded_logits

import turbo
from turbo.convert.cli import main

IDS = np.random.default_rng(0).integers(TOKENS, size=70).tolist()

# The root mean square of the error, relative to the logits'. Each rounding of activations to fp16 adds an independent
# error of 2^-10 / sqrt(12). Two layers and a head round about 16 times on a card, and the bound is twice the sum. The
# CPU's portable kernels round only the KV cache.
FLOAT16 = 2 * 16**0.5 * 2**-10 / 12**0.5
# A card also rounds quantised weights to fp16: each of the 16 matrices' scales, and then their products.
FLOAT16_QUANTISED = FLOAT16 * ((16 + 2 * 16) / 16) ** 0.5


def logits(model, device="cpu", **fields):
    fields = {"session_len": 128, "max_batch_size": 1, "cache_tokens": 256} | fields
    with turbo.Engine(model, device=device, **fields) as engine:
        return engine.logits(IDS)


def assert_agrees(checkpoint, device="cpu", on_a_card=FLOAT16, **fields):
    expected = checkpoint.logits(IDS)
    found = unrounded_logits(lambda: logits(checkpoint.folder, device, **fields), expected, checkpoint, device, fields)
    assert found.shape == expected.shape
    errors = np.linalg.norm(found - expected, axis=1) / np.linalg.norm(expected, axis=1)
    assert errors.max() < (FLOAT16 if device == "cpu" else on_a_card)


@pytest.mark.parametrize("family", ARCHITECTURES)
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_each_family_in_each_type(tmp_path, family, dtype):
    assert_agrees(write_checkpoint(tmp_path, family, dtype=dtype))


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}),
        ("mistral", {"sliding_window": 17, "head_dim": 128, "num_key_value_heads": 1}),
        ("qwen2", {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1}),
        ("qwen3", {"attention_bias": True, "num_attention_heads": 6, "hidden_size": 168, "intermediate_size": 200}),
        ("internlm2", {"bias": True, "vocab_size": 261}),
    ],
)
def test_each_familys_options(tmp_path, device, family, config):
    assert_agrees(write_checkpoint(tmp_path, family, dtype="float16", **config), device)


@pytest.mark.parametrize(
    ("width", "quantization"), [(172, None), (37, Quantization("compressed-tensors", dense=("lm_head", "down_proj")))]
)
def test_a_feed_forward_of_any_width(tmp_path, device, width, quantization):
    config = {"intermediate_size": width, "mlp_bias": True, "dtype": "bfloat16", "quantization": quantization}
    checkpoint = write_checkpoint(tmp_path / "model", **config)
    assert_agrees(checkpoint, device, FLOAT16_QUANTISED if quantization else FLOAT16)
    assert main([str(checkpoint.folder), str(tmp_path / "out")]) == 0
    assert np.array_equal(logits(tmp_path / "out"), logits(checkpoint.folder))


@pytest.mark.parametrize(
    "scaling",
    [
        {"type": "linear", "factor": 4.0},
        {"type": "dynamic", "factor": 4.0},
        {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32},
        {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0},
    ],
    ids=["linear", "dynamic", "yarn", "llama3"],
)
def test_each_rope_variant(tmp_path, scaling):
    assert_agrees(write_checkpoint(tmp_path, rope_scaling=scaling, max_position_embeddings=128))


def test_hf_overrides_change_the_config_field_by_field(tmp_path):
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}
    stored = write_checkpoint(tmp_path / "stored", rope_scaling=yarn | {"factor": 2.0})
    meant = write_checkpoint(tmp_path / "meant", rope_scaling=yarn)
    overrides = {"rope_scaling": {"factor": 4.0}}
    assert np.array_equal(logits(stored.folder, hf_overrides=overrides), logits(meant.folder))
    assert not np.array_equal(logits(stored.folder), logits(meant.folder))

    assert main([str(stored.folder), str(tmp_path / "out")]) == 0
    with pytest.raises(turbo.ModelError, match="hf_overrides cannot change"):
        logits(tmp_path / "out", hf_overrides=overrides)


def test_dynamic_rope_takes_its_base_from_the_session_and_by_default_keeps_the_trained_one(tmp_path):
    scaling = {"type": "dynamic", "factor": 4.0}
    assert_agrees(write_checkpoint(tmp_path / "a", rope_scaling=scaling, max_position_embeddings=32), session_len=70)
    assert_agrees(write_checkpoint(tmp_path / "b", rope_scaling=scaling, max_position_embeddings=80), session_len=None)


@pytest.mark.parametrize(
    ("family", "dtype", "quantization"),
    [
        ("qwen2", "bfloat16", Quantization("awq", 64, dense=("lm_head", "q_proj", "layers.0.mlp"))),
        ("internlm2", "float16", Quantization("awq", 128)),
        ("llama", "float16", Quantization("gptq", 32, act_order=True, dense=())),
        ("mistral", "float16", Quantization("gptq_v2", -1, symmetric=True)),
        ("qwen3", "float32", Quantization("compressed-tensors", 64, act_order=True)),
    ],
)
def test_each_quantised_layout(tmp_path, device, family, dtype, quantization):
    assert_agrees(write_checkpoint(tmp_path, family, dtype=dtype, quantization=quantization), device, FLOAT16_QUANTISED)


@pytest.mark.parametrize("mode", ["int8", "int4"])
def test_quantising_while_loading(tmp_path, device, mode):
    dense = write_checkpoint(tmp_path, "qwen2", dtype="bfloat16", tie_word_embeddings=mode == "int4")
    rounded = Checkpoint(tmp_path, dense.config, meant_weights(*load(tmp_path, quantize=mode)))
    assert_agrees(rounded, device, FLOAT16_QUANTISED, quantize=mode)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(("matrix", "factor"), [("down_proj", 1e5), ("down_proj", 1e7), ("up_proj", 1e5)])
def test_activations_beyond_the_range_of_float16(tmp_path, device, dtype, matrix, factor):
    checkpoint = write_checkpoint(tmp_path, dtype=dtype, scale={f"model.layers.0.mlp.{matrix}.weight": factor})
    torch, oracle, outputs = pytest.importorskip("torch"), checkpoint.oracle(), []
    oracle.model.layers[0].mlp.register_forward_hook(lambda _, __, output: outputs.append(output.abs().max()))
    oracle(torch.tensor([IDS]))
    assert outputs[0] > 65504
    assert_agrees(checkpoint, device)


def test_a_converted_folder_gives_the_same_logits(tmp_path):
    source = write_checkpoint(tmp_path / "model", "qwen3", quantization=Quantization("gptq", act_order=True)).folder
    assert main([str(source), str(tmp_path / "out")]) == 0
    assert np.array_equal(logits(tmp_path / "out"), logits(source))


def test_changing_the_files_after_loading_harms_nothing(tmp_path):
    write_checkpoint(tmp_path, dtype="bfloat16")
    with turbo.Engine(tmp_path, device="cpu", session_len=128) as engine:
        before = engine.logits(IDS)
        for path in tmp_path.iterdir():
            path.write_bytes(b"")
        assert np.array_equal(engine.logits(IDS), before)
        assert engine.infer(["Hello"], max_new_tokens=2, ignore_eos=True)[0].generate_token_len == 2
