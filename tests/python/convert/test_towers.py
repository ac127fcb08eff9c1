"""What is read of a vision tower and of a multi-token-prediction head, and what is refused."""

import json
import re
import shutil

import numpy as np
import pytest
from support.checkpoints import ABSENT, Quantization, edit_json, edit_tensors, write_json
from support.engine_format import assert_same_tensors, load
from support.experts import write_hybrid_experts
from support.hybrids import write_hybrid
from support.real_configs import CONFIGS
from support.vision_models import WRITERS, write_internvl, write_qwen_vl, write_smolvlm

import turbo
from turbo.convert.cli import main
from turbo.convert.images import ImageSettings
from turbo.convert.model import open_model


def part(arrays, prefix):
    return {name.removeprefix(prefix): array for name, array in arrays.items() if name.startswith(prefix)}


def edit_tower(checkpoint, edit):
    """Calls `edit` with all the tensors, and the name of each of the tower's."""
    edit_tensors(
        checkpoint.folder / "model.safetensors", lambda tensors: [edit(tensors, name) for name in checkpoint.tower]
    )


@pytest.fixture(params=WRITERS)
def checkpoint(request, tmp_path):
    return WRITERS[request.param](tmp_path / "model")


def test_a_converted_folder_has_the_same_tower_in_a_file_that_text_does_not_need(checkpoint, tmp_path):
    spec, arrays = load(checkpoint.folder, vision=True)
    assert main([str(checkpoint.folder), str(tmp_path / "out")]) == 0
    converted, found = load(tmp_path / "out", vision=True)
    assert converted == spec == open_model(checkpoint.folder, vision=True).estimated_spec()
    assert_same_tensors(found, arrays)

    shutil.rmtree(tmp_path / "out" / "vision")
    assert_same_tensors(load(tmp_path / "out")[1], load(checkpoint.folder)[1])
    with pytest.raises(turbo.ModelError, match=r"vision/weights\.safetensors is missing"):
        load(tmp_path / "out", vision=True)


def test_a_tower_that_is_not_asked_for_is_not_read(checkpoint, tmp_path):
    edit_tower(checkpoint, lambda tensors, name: tensors.update({name: np.full(3, np.nan, np.float16)}))
    assert load(checkpoint.folder)[0].vision is open_model(checkpoint.folder).images is None
    assert main([str(checkpoint.folder), str(tmp_path / "out"), "--language-model-only"]) == 0
    assert load(tmp_path / "out", vision=True)[0].vision is None


def test_a_checkpoint_without_its_tower_is_a_text_model(checkpoint, caplog):
    edit_tower(checkpoint, dict.pop)
    assert load(checkpoint.folder, vision=True)[0].vision is None
    assert "takes no images" in caplog.text


@pytest.mark.parametrize("fault", ["is missing", "expected", "has no place"])
def test_a_faulty_tensor_of_a_tower_is_named_with_the_remedy(checkpoint, fault, caplog):
    name = max(checkpoint.tower)
    edits = {
        "is missing": lambda tensors: tensors.pop(name),
        "expected": lambda tensors: tensors.update({name: tensors[name][1:]}),
        "has no place": lambda tensors: tensors.update({f"{name}2": tensors[name]}),
    }
    edit_tensors(checkpoint.folder / "model.safetensors", edits[fault])
    if "visual" in name:  # Qwen3.5 is of use without it
        assert load(checkpoint.folder, vision=True)[0].vision is None
        assert re.search(f"takes no images: {name}.*{fault}", caplog.text)
        return
    with pytest.raises(turbo.ModelError, match=f"^{name}.*{fault}.*language_model_only"):
        load(checkpoint.folder, vision=True)


def test_quantizing_leaves_the_tower_dense(checkpoint, capsys):
    dense, arrays = load(checkpoint.folder, vision=True)
    spec, found = load(checkpoint.folder, vision=True, quantize="int4")
    assert spec.vision == dense.vision and spec.layers[0].feed_forward.up.bits == 4
    assert_same_tensors(part(found, "vision."), part(arrays, "vision."))
    assert main([str(checkpoint.folder), str(checkpoint.folder / "out"), "--quantize", "awq"]) == 1
    assert "use --quantize int4" in capsys.readouterr().err


@pytest.mark.parametrize("root", ["", "model.language_model."])
def test_qwens_tower_is_found_under_each_of_its_names(tmp_path, root):
    usual, other = write_qwen_vl(tmp_path / "usual"), write_qwen_vl(tmp_path / "other", root=root)
    assert_same_tensors(load(other.folder, vision=True)[1], load(usual.folder, vision=True)[1])


@pytest.mark.parametrize(
    ("write", "overrides", "message"),
    [
        (write_internvl, {"llm_config": {"architectures": ["Phi3ForCausalLM"]}}, "Phi3ForCausalLM .* in llm_config"),
        (write_internvl, {"force_image_size": 112}, "force_image_size is 112"),
        (write_internvl, {"downsample_ratio": 0.3}, "downsample_ratio is 0.3"),
        (write_internvl, {"select_layer": -3}, "select_layer must be"),
        (write_internvl, {"min_dynamic_patch": 7}, "min_dynamic_patch must be"),
        (write_internvl, {"vision_config": {"hidden_act": "relu"}}, r'vision_config\.hidden_act is "relu"'),
        (write_internvl, {"vision_config": {"num_attention_heads": 3}}, "num_attention_heads is 3"),
        (write_smolvlm, {"scale_factor": 3}, "image_size is 64, but must be a multiple"),
        (write_smolvlm, {"vision_config": {"image_size": 128}}, r"max_image_size\.longest_edge is 64"),
    ],
)
def test_what_would_change_the_answers_is_refused(tmp_path, write, overrides, message):
    with pytest.raises(turbo.ModelError, match=message):
        open_model(write(tmp_path).folder, overrides=overrides, vision=True)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"vision_config": {"deepstack_visual_indexes": [1]}}, "deepstack_visual_indexes"),
        ({"vision_config": {"in_channels": 1}}, "in_channels is 1"),
        ({"rope_parameters": {"mrope_section": [4, 4]}}, "mrope_section is"),
    ],
)
def test_a_tower_of_qwens_that_is_not_supported_is_left_out(tmp_path, caplog, overrides, message):
    assert open_model(write_qwen_vl(tmp_path).folder, overrides=overrides, vision=True).images is None
    assert re.search(f"takes no images: .*{message}", caplog.text)


def test_the_processors_settings_are_read_wherever_they_lie(tmp_path):
    folder = write_qwen_vl(tmp_path).folder
    edit_json(folder / "preprocessor_config.json", size=ABSENT, min_pixels=2048, max_pixels=9000, resample=2)
    assert open_model(folder, vision=True).images == ImageSettings("qwen", 32, 0, 2048, 9000, False, 2)
    write_json(folder / "processor_config.json", {"image_processor": {"image_std": 0.25, "rescale_factor": 2 / 255}})
    tower = open_model(folder, vision=True).estimated_spec().vision
    assert tower.mean + tower.deviation == pytest.approx((0.25,) * 3 + (0.125,) * 3)


def test_the_real_configs_alone_give_the_published_sizes(tmp_path):
    write_json(tmp_path / "config.json", CONFIGS["Qwen3.6-27B-AWQ"])
    assert open_model(tmp_path, vision=True).images == ImageSettings("qwen", 32, 0, 65536, 16777216, False, 3)

    write_json(tmp_path / "config.json", CONFIGS["InternVL2-8B"])
    model = open_model(tmp_path, vision=True)
    assert model.images == ImageSettings("internvl", 28, 448, 1, 12, True, 3)
    spec = model.estimated_spec()
    count = sum(slot.rows * (slot.columns + slot.projection.bias) for slot in spec.slots())
    count += sum(np.prod(shape) for _, shape in spec.tables())
    # The patch embedding gains four columns of zeros. Its bias and the class token's position are folded away.
    assert count == 8_075_365_376 + (4 - 2) * 1024


def write_with_copied_head(folder, write=write_hybrid, **options):
    """Its head's layer is a copy of the last, and its norms are those of the first."""
    layers = write(folder, mtp_num_hidden_layers=1, **options).config["num_hidden_layers"]

    def add_head(tensors):
        first = part(tensors, "model.language_model.layers.0.")
        tensors |= {
            f"mtp.layers.0.{name}": value
            for name, value in part(tensors, f"model.language_model.layers.{layers - 1}.").items()
        }
        tensors["mtp.pre_fc_norm_embedding.weight"] = first["input_layernorm.weight"]
        tensors["mtp.pre_fc_norm_hidden.weight"] = first["post_attention_layernorm.weight"]
        tensors["mtp.norm.weight"] = tensors["model.language_model.norm.weight"]
        tensors["mtp.fc.weight"] = np.eye(128, 256, dtype=np.float16)

    edit_tensors(folder / "model.safetensors", add_head)
    return folder


@pytest.mark.parametrize(
    ("options", "quantize"),
    [
        ({"tie_word_embeddings": True}, "int8"),
        ({"quantization": Quantization("awq", dense=("lm_head", "in_proj_a", "in_proj_b"))}, None),
        ({"write": write_hybrid_experts}, "int4"),
        ({"write": write_hybrid_experts, "stacked": True}, None),
    ],
    ids=["tied", "awq", "experts", "stacked experts"],
)
def test_the_head_is_read_as_any_layer_is_and_converting_keeps_it(tmp_path, options, quantize):
    folder = write_with_copied_head(tmp_path / "model", **options)
    spec, arrays = load(folder, mtp=True, quantize=quantize)
    assert spec.mtp.layer == spec.layers[-1] and spec.mtp.head.bits == 4
    assert_same_tensors(part(arrays, "mtp.layer."), part(arrays, f"layers.{len(spec.layers) - 1}."))
    norms = {"embedding_norm": "layers.0.mixer_norm", "hidden_norm": "layers.0.feed_forward_norm", "norm": "norm"}
    assert all(np.array_equal(arrays[f"mtp.{own}.weight"], arrays[f"{other}.weight"]) for own, other in norms.items())

    assert main([str(folder), str(tmp_path / "out"), *(["--quantize", quantize] if quantize else [])]) == 0
    assert json.loads((tmp_path / "out" / "turbo.json").read_text())["format_version"] == 1
    assert_same_tensors(load(tmp_path / "out", mtp=True)[1], arrays)
    assert not any(part(load(each)[1], "mtp.") for each in (folder, tmp_path / "out"))


def test_a_faulty_head_is_left_out_with_a_warning(tmp_path, caplog):
    edit_tensors(write_with_copied_head(tmp_path) / "model.safetensors", lambda tensors: tensors.pop("mtp.norm.weight"))
    assert load(tmp_path, mtp=True)[0].mtp is None
    assert "mtp.norm.weight: this tensor is missing" in caplog.text
