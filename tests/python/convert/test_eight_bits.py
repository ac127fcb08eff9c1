"""FP8 and 8-bit integer checkpoints keep their 8 bits, and stand for exactly what they did."""

import json
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file
from support.checkpoints import TOKENS, Quantization, edit_json, write_checkpoint
from support.engine_format import assert_same_tensors, load, meant_weights
from support.experts import clear_cut, quantized, write_experts
from support.hybrids import write_hybrid
from support.ranks import ranks_on
from support.rounding import unrounded

import turbo
from turbo.convert.cli import main
from turbo.convert.model import open_model

IDS = np.random.default_rng(0).integers(TOKENS, size=70).tolist()
DOWN = "model.layers.1.mlp.down_proj"
# As in test_logits.py: twice the sum of 16 roundings to fp16, and on a card of two more for each of 16 matrices.
BOUNDS = {device: 2 * count**0.5 * 2**-10 / 12**0.5 for device, count in (("cpu", 16), ("cuda", 48))}

BLOCKS = Quantization("fp8", 128, block_rows=128)
SCHEMES = {
    "fp8 blocks": BLOCKS,
    "fp8 tensors": Quantization("fp8", -1, block_rows=-1),
    "fbgemm channels": Quantization("fbgemm_fp8", -1),
    "float channels": Quantization("float-quantized", -1, symmetric=True, dense=()),
    "float tensors": Quantization("float-quantized", -1, symmetric=True, block_rows=-1),
    "float blocks": Quantization("float-quantized", 64, symmetric=True, block_rows=96),
    "w8a8 channels": Quantization("int-quantized", -1, symmetric=True),
    "w8a8 tensors with zeros": Quantization("int-quantized", -1, block_rows=-1),
    "w8a8 groups with zeros": Quantization("int-quantized", 32),
    "w8a16 channels": Quantization("compressed-tensors", -1, symmetric=True, bits=8),
    "w8a16 act-order": Quantization("compressed-tensors", 64, act_order=True, bits=8),
    "gptq symmetric": Quantization("gptq", 128, symmetric=True, bits=8),
    "gptq act-order": Quantization("gptq", 32, act_order=True, bits=8),
    "gptq_v2": Quantization("gptq_v2", 64, bits=8),
}


def logits(model, **fields):
    with turbo.Engine(
        model, **{"device": "cpu"} | fields, session_len=128, max_batch_size=1, cache_tokens=256
    ) as engine:
        return np.concatenate([engine.logits(IDS[:5]), engine.logits(IDS)])  # a few tokens take another kernel


def assert_agrees(checkpoint, **fields):
    expected = checkpoint.logits(IDS)
    expected = np.concatenate([expected[:5], expected])
    errors = np.linalg.norm(logits(checkpoint.folder, **fields) - expected, axis=1) / np.linalg.norm(expected, axis=1)
    assert errors.max() < BOUNDS[fields["device"]]


def edit_tensors(path, edit):
    """safetensors writes NumPy's FP8, but reads only torch's."""
    torch, safetensors = pytest.importorskip("torch"), pytest.importorskip("safetensors.torch")
    tensors = {
        name: value.view(torch.uint8).numpy().view(str(value.dtype).removeprefix("torch.")).copy()
        for name, value in safetensors.load_file(path).items()
    }
    edit(tensors)
    save_file(tensors, path)


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize(("family", "hidden"), [("qwen2", 256), ("internlm2", 192)])
def test_each_layout_unpacks_exactly(tmp_path, scheme, family, hidden):
    quantization = SCHEMES[scheme]
    checkpoint = write_checkpoint(tmp_path, family, dtype="bfloat16", quantization=quantization, hidden_size=hidden)
    spec, arrays = load(tmp_path)
    assert_same_tensors(meant_weights(spec, arrays), checkpoint.weights)
    down = spec.layers[0].feed_forward.down
    assert (down.bits, down.fp8) == (8, scheme.startswith(("fp8", "fbgemm", "float")))
    assert quantization.act_order or open_model(tmp_path).estimated_spec() == spec


@pytest.mark.parametrize("scheme", ["fp8 blocks", "float channels", "w8a8 channels", "gptq act-order"])
def test_logits_agree_with_transformers_on_the_dequantised_weights(tmp_path, device, scheme):
    assert_agrees(write_checkpoint(tmp_path, "qwen3", quantization=SCHEMES[scheme], hidden_size=192), device=device)


@pytest.mark.ranks
@pytest.mark.parametrize("scheme", ["fp8 blocks", "gptq act-order"])
def test_ranks_whose_heads_end_inside_a_group_agree_too(tmp_path, device, scheme):
    checkpoint = write_checkpoint(
        tmp_path, "qwen3", quantization=SCHEMES[scheme], num_attention_heads=6, dtype="bfloat16"
    )
    with unrounded(four_bits=False):
        assert_agrees(checkpoint, **ranks_on(device, 2))


def test_a_hybrid_in_fp8_agrees_too(tmp_path, device):
    quantization = replace(BLOCKS, dense=("lm_head", "in_proj_a", "in_proj_b"))
    checkpoint = write_hybrid(tmp_path, quantization=quantization, num_hidden_layers=2, full_attention_interval=2)
    assert_agrees(checkpoint, device=device)


def test_experts_in_fp8_agree_too(tmp_path, device):
    checkpoint = write_experts(tmp_path, quantization=quantized("fp8", 128, block_rows=128))
    ids, expected = clear_cut(checkpoint.oracle(), 40)
    with turbo.Engine(tmp_path, device=device, session_len=64, max_batch_size=1, cache_tokens=128) as engine:
        for length in (3, 40):
            errors = np.linalg.norm(engine.logits(ids[:length]) - expected[:length], axis=1)
            assert (errors < BOUNDS[device] * np.linalg.norm(expected[:length], axis=1)).all()


def test_a_converted_folder_holds_fp8_under_a_kind_of_its_own(tmp_path):
    source, out = write_checkpoint(tmp_path / "model", quantization=BLOCKS).folder, tmp_path / "out"
    assert main([str(source), str(out)]) == 0
    manifest = json.loads((out / "turbo.json").read_text())
    assert manifest["model"]["layers"][0]["mixer"]["q"] == {"kind": "fp8", "dtype": "float32", "group": 128}
    assert np.array_equal(logits(out, model_format="fp8"), logits(source, model_format="fp8"))

    edit_tensors(out / "weights.safetensors", lambda tensors: tensors["layers.1.attention.o.weight"].put(7, 0x7F))
    with pytest.raises(turbo.ModelError, match=r"attention\.o\.weight: it holds a NaN"):
        logits(out)


@pytest.mark.parametrize("code", [0x7F, 0xFF])
def test_both_codes_for_nan_are_refused(tmp_path, code):
    write_checkpoint(tmp_path, quantization=BLOCKS)
    edit_tensors(tmp_path / "model.safetensors", lambda tensors: tensors[f"{DOWN}.weight"].view(np.uint8).put(99, code))
    with pytest.raises(turbo.ModelError, match=r"down_proj\.weight: it holds a NaN"):
        load(tmp_path)


@pytest.mark.parametrize(
    ("shape", "message"), [((3, 2), r"expected \[1, 2\] float32, found \[3, 2\]"), ((5,), r"expected \[128\]")]
)
def test_scales_that_cover_no_whole_matrix_are_refused(tmp_path, shape, message):
    write_checkpoint(tmp_path, quantization=BLOCKS)
    scales = {f"{DOWN}.weight_scale_inv": np.ones(shape, np.float32)}
    edit_tensors(tmp_path / "model.safetensors", lambda tensors: tensors.update(scales))
    with pytest.raises(turbo.ModelError, match=f"weight_scale_inv: {message}"):
        load(tmp_path)


def test_scales_may_be_stored_as_exponents(tmp_path):
    write_checkpoint(tmp_path, quantization=BLOCKS)
    scales = {f"{DOWN}.weight_scale_inv": np.array([[120, 131]], np.uint8).view(ml_dtypes.float8_e8m0fnu)}
    edit_tensors(tmp_path / "model.safetensors", lambda tensors: tensors.update(scales))
    assert load(tmp_path)[1]["layers.1.feed_forward.down.scales"].tolist() == [[2**-7, 2**4]] * 128


def test_a_router_that_stays_dense_is_not_taken_for_a_gate_projection(tmp_path):
    config = write_checkpoint(tmp_path, quantization=BLOCKS).config["quantization_config"]
    names = ["model.layers.0.mlp.gate", "model.layers.1.mlp"]
    edit_json(tmp_path / "config.json", quantization_config=config | {"modules_to_not_convert": names})
    assert [layer.feed_forward.gate.bits for layer in open_model(tmp_path).estimated_spec().layers] == [8, 0]
