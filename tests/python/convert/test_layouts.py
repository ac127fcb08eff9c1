"""Whatever the layout, the engine's tensors stand for exactly the values that the checkpoint's do."""

import json

import numpy as np
import pytest
from support.checkpoints import ABSENT, ARCHITECTURES, Quantization, edit_json, edit_tensors, write_checkpoint
from support.engine_format import assert_same_tensors, load, meant_weights

from turbo.convert.model import open_model
from turbo.errors import ModelError

LAYOUTS = ["awq", "gptq", "gptq_v2", "compressed-tensors"]
DOWN = "model.layers.1.mlp.down_proj"


def assert_loads_exactly(checkpoint):
    spec, arrays = load(checkpoint.folder)
    assert_same_tensors(meant_weights(spec, arrays), checkpoint.weights)
    return spec


@pytest.mark.parametrize("family", ARCHITECTURES)
@pytest.mark.parametrize(("dtype", "shards"), [("float32", 1), ("float16", 3), ("bfloat16", 2)])
def test_dense_tensors_keep_their_values_and_type(tmp_path, family, dtype, shards):
    spec = assert_loads_exactly(write_checkpoint(tmp_path, family, dtype=dtype, shards=shards))
    assert {slot.projection.dtype for slot in spec.slots()} == {dtype}
    assert open_model(tmp_path).estimated_spec() == spec


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("group", [32, 64, 128, 256, -1])
@pytest.mark.parametrize("symmetric", [False, True])
def test_four_bit_layouts_unpack_exactly(tmp_path, layout, group, symmetric):
    quantization = Quantization(layout, group, symmetric)
    spec = assert_loads_exactly(
        write_checkpoint(tmp_path, "qwen2", dtype="float16", quantization=quantization, shards=2)
    )
    down = spec.layers[0].feed_forward.down
    assert (down.bits, down.group, down.zeros) == (4, group if 0 < group < 128 else 128, not symmetric)
    assert down.column_order == ""
    assert open_model(tmp_path).estimated_spec() == spec
    assert open_model(tmp_path).format == layout.removesuffix("_v2")


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_short_last_group_becomes_smaller_groups(tmp_path, layout):
    quantization = Quantization(layout, 128, act_order=layout != "awq")
    spec = assert_loads_exactly(write_checkpoint(tmp_path, quantization=quantization, hidden_size=192))
    assert spec.layers[0].mixer.q.group == 64


@pytest.mark.parametrize("layout", ["awq", "gptq"])
def test_matrices_large_enough_for_several_threads_unpack_exactly(tmp_path, layout):
    quantization = Quantization(layout, 128, act_order=layout == "gptq")
    sizes = {"hidden_size": 1056, "intermediate_size": 2080, "num_hidden_layers": 1}
    assert_loads_exactly(write_checkpoint(tmp_path, dtype="float16", quantization=quantization, **sizes))


@pytest.mark.parametrize("layout", LAYOUTS[1:])
def test_projections_of_one_input_share_their_act_order(tmp_path, layout):
    spec = assert_loads_exactly(write_checkpoint(tmp_path, quantization=Quantization(layout, act_order=True)))
    mixer, feed_forward = spec.layers[1].mixer, spec.layers[1].feed_forward
    assert mixer.q.column_order == mixer.k.column_order == mixer.v.column_order != ""
    assert feed_forward.gate.column_order == feed_forward.up.column_order != mixer.q.column_order


def test_projections_of_one_input_may_differ_in_their_act_order(tmp_path):
    write_checkpoint(tmp_path, quantization=Quantization("gptq", act_order=True))
    name = "model.layers.0.self_attn.k_proj.g_idx"
    edit_tensors(tmp_path / "model.safetensors", lambda tensors: tensors.update({name: tensors[name][::-1]}))
    mixer = load(tmp_path)[0].layers[0].mixer
    assert mixer.q.column_order == mixer.v.column_order != mixer.k.column_order


@pytest.mark.parametrize("layout", LAYOUTS)
def test_internlm2s_fused_matrix_is_split_when_quantised(tmp_path, layout):
    quantization = Quantization(layout, act_order=layout != "awq")
    assert_loads_exactly(write_checkpoint(tmp_path, "internlm2", quantization=quantization, bias=True))


@pytest.mark.parametrize("layout", ["awq", "compressed-tensors"])
def test_each_matrix_is_quantised_or_not_as_it_is_stored(tmp_path, layout):
    quantization = Quantization(layout, dense=("lm_head", "q_proj", "model.layers.0."))
    checkpoint = write_checkpoint(tmp_path, quantization=quantization)
    spec = assert_loads_exactly(checkpoint)
    assert [(layer.mixer.q.bits, layer.mixer.o.bits) for layer in spec.layers] == [(0, 0), (0, 4)]
    assert open_model(tmp_path).estimated_spec() == spec

    silent = checkpoint.config["quantization_config"] | {"modules_to_not_convert": None, "ignore": []}
    edit_json(tmp_path / "config.json", quantization_config=silent)
    assert assert_loads_exactly(checkpoint) == spec


def test_a_quantised_head_is_read(tmp_path):
    assert assert_loads_exactly(write_checkpoint(tmp_path, quantization=Quantization("gptq", dense=()))).head.bits == 4


def test_compressed_tensors_pads_the_zeros_of_an_odd_number_of_rows(tmp_path):
    quantization = Quantization("compressed-tensors", dense=())
    assert_loads_exactly(write_checkpoint(tmp_path, quantization=quantization, vocab_size=261))


def test_headers_overrule_the_config(tmp_path):
    checkpoint = write_checkpoint(tmp_path, dtype="bfloat16", quantization=Quantization("gptq", 64), shards=2)
    wrong = checkpoint.config["quantization_config"] | {"group_size": 128, "sym": True}
    edit_json(tmp_path / "config.json", torch_dtype="float16", quantization_config=wrong)
    q = assert_loads_exactly(checkpoint).layers[0].mixer.q
    assert (q.dtype, q.group, q.zeros) == ("bfloat16", 64, True)


@pytest.mark.parametrize(
    ("layout", "file", "settings"),
    [
        ("gptq", "quantize_config.json", {"bits": 4, "group_size": 32, "desc_act": False}),
        ("awq", "quant_config.json", {"w_bit": 4, "q_group_size": 32, "version": "GEMM"}),
    ],
)
def test_older_tools_keep_their_settings_and_weights_under_other_names(tmp_path, layout, file, settings):
    checkpoint = write_checkpoint(tmp_path, quantization=Quantization(layout))
    edit_json(tmp_path / "config.json", quantization_config=ABSENT)
    (tmp_path / file).write_text(json.dumps(settings))
    (tmp_path / "model.safetensors").rename(tmp_path / "model-4bit-32g.safetensors")
    assert_loads_exactly(checkpoint)


def test_tensors_that_change_nothing_are_passed_over(tmp_path):
    checkpoint = write_checkpoint(tmp_path, quantization=Quantization("gptq"))
    extra = {f"{DOWN}.bias": np.zeros(128, "float16"), "model.layers.0.self_attn.rotary_emb.inv_freq": np.ones(32)}
    edit_tensors(tmp_path / "model.safetensors", lambda tensors: tensors.update(extra))
    assert_loads_exactly(checkpoint)


@pytest.mark.parametrize("names", [["model.embed_tokens"], ["lm_head"], ["model.embed_tokens", "lm_head"]])
def test_a_tied_matrix_is_found_under_either_name_and_kept_once(tmp_path, names):
    checkpoint = write_checkpoint(tmp_path, tie_word_embeddings=True)

    def rename(tensors):
        tensors.update(dict.fromkeys([f"{name}.weight" for name in names], tensors.pop("model.embed_tokens.weight")))

    edit_tensors(tmp_path / "model.safetensors", rename)
    assert assert_loads_exactly(checkpoint).head is None


def test_a_stored_head_that_differs_is_used_though_the_config_says_tied(tmp_path):
    checkpoint = write_checkpoint(tmp_path)
    edit_json(tmp_path / "config.json", tie_word_embeddings=True)
    assert assert_loads_exactly(checkpoint).head is not None


def replacing(name, change):
    return lambda tensors: tensors.update({name: change(tensors.get(name))})


def poisoned(value):
    def poison(array):
        array.flat[-1] = value
        return array

    return poison


@pytest.mark.parametrize(
    ("layout", "edit", "message"),
    [
        (None, lambda tensors: tensors.pop("lm_head.weight"), "lm_head.weight: this tensor is missing"),
        (None, replacing(f"{DOWN}.weight", np.transpose), r"expected \[128, 256\] float16, found \[256, 128\]"),
        (None, replacing(f"{DOWN}.weight", np.int8), "down_proj.weight: expected .* found .* int8"),
        (None, replacing(f"{DOWN}.weight", np.float64), "down_proj.weight: expected .* found .* F64"),
        (None, replacing(f"{DOWN}.weight", poisoned(np.nan)), "down_proj.weight: it holds a NaN"),
        (None, replacing("model.norm.weight", poisoned(np.inf)), "model.norm.weight: it holds a NaN or an infinity"),
        (None, replacing(f"{DOWN}.bias", lambda _: np.ones(128, "float16")), "down_proj.bias: .* without this bias"),
        (None, replacing(f"{DOWN}.lora_A.weight", lambda _: np.ones(8)), "lora_A.weight: .* no place for this"),
        (
            "awq",
            replacing(f"{DOWN}.qweight", lambda q: q[:, :8]),
            r"qweight: expected \[256, 16\] int32, found \[256, 8",
        ),
        ("awq", replacing(f"{DOWN}.scales", poisoned(np.inf)), "down_proj.scales: it holds a NaN"),
        ("awq", replacing(f"{DOWN}.scales", lambda scales: scales[:3]), r"scales: expected \[8, 128\]"),
        ("awq", replacing(f"{DOWN}.scales", lambda scales: scales[:4]), r"qzeros: expected \[4, 16\]"),
        ("awq", lambda tensors: tensors.pop(f"{DOWN}.qzeros"), "qzeros: this tensor is missing"),
        ("gptq", replacing(f"{DOWN}.g_idx", poisoned(0)), "g_idx: it does not put 32 columns in each group"),
        ("compressed-tensors", lambda tensors: tensors.pop(f"{DOWN}.weight_zero_point"), "zero_point: .* missing"),
    ],
)
def test_a_bad_tensor_is_refused_by_name(tmp_path, layout, edit, message):
    write_checkpoint(tmp_path, dtype="float16", quantization=layout and Quantization(layout))
    edit_tensors(tmp_path / "model.safetensors", edit)
    with pytest.raises(ModelError, match=message):
        load(tmp_path)


def test_layers_beyond_the_configs_count_are_refused(tmp_path):
    write_checkpoint(tmp_path)
    edit_json(tmp_path / "config.json", num_hidden_layers=1)
    with pytest.raises(ModelError, match=r"model\.layers\.1\..* no place for this tensor, nor for 8 more"):
        load(tmp_path)


def test_packed_tensors_without_a_scheme_are_refused(tmp_path):
    write_checkpoint(tmp_path, quantization=Quantization("awq"))
    edit_json(tmp_path / "config.json", quantization_config=ABSENT)
    with pytest.raises(ModelError, match="has no quantization_config"):
        load(tmp_path)
