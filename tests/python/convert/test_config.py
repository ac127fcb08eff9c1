"""What is decided from the small files alone."""

import json
import shutil

import pytest
from support.checkpoints import ABSENT, edit_json, write_checkpoint

from turbo.convert.model import open_model
from turbo.errors import ModelError


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = write_checkpoint(tmp_path_factory.mktemp("model")).folder
    (folder / "model.safetensors").unlink()
    return folder


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "model")


def open_with(folder, **changes):
    edit_json(folder / "config.json", **changes)
    return open_model(folder)


@pytest.mark.parametrize(
    ("in_config", "in_generation", "expected"),
    [(256, 258, [256, 258]), ([257, 256], [258, 256], [256, 257, 258]), (None, [258.0], [258]), (-1, ABSENT, [])],
)
def test_end_tokens_of_both_files_count(folder, in_config, in_generation, expected):
    edit_json(folder / "generation_config.json", eos_token_id=in_generation)
    assert open_with(folder, eos_token_id=in_config).end_token_ids == expected


def test_generation_config_is_optional(folder):
    (folder / "generation_config.json").unlink()
    model = open_model(folder)
    assert (model.end_token_ids, model.generation_defaults) == ([256], {})


@pytest.mark.parametrize(
    ("family", "changes", "windows"),
    [
        ("llama", {"sliding_window": 9}, [0, 0]),
        ("mistral", {"sliding_window": 9}, [9, 9]),
        ("mistral", {"sliding_window": None}, [0, 0]),
        ("mistral", {}, [4096, 4096]),
        ("qwen2", {"sliding_window": 9, "use_sliding_window": False, "max_window_layers": 0}, [0, 0]),
        ("qwen2", {"sliding_window": 9, "use_sliding_window": True, "max_window_layers": 1}, [0, 9]),
        ("qwen3", {"use_sliding_window": True, "layer_types": ["sliding_attention", "full_attention"]}, [4096, 0]),
    ],
)
def test_each_family_reads_its_windows_as_transformers_does(folder, family, changes, windows):
    spec = open_with(folder, architectures=ABSENT, model_type=family, **changes).estimated_spec()
    assert [layer.mixer.window for layer in spec.layers] == windows


def test_a_missing_head_size_takes_the_familys_default(folder):
    assert open_with(folder, head_dim=ABSENT).estimated_spec().layers[0].mixer.head_dim == 32
    assert open_with(folder, architectures=ABSENT, model_type="qwen3").estimated_spec().layers[0].mixer.head_dim == 128


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"architectures": ["GPT2LMHeadModel"], "model_type": "gpt2"}, "GPT2LMHeadModel .* not supported .*Qwen3For"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification .* not supported"),
        ({"model_type": "gemma"}, "model_type gemma.* not supported"),
        ({"architectures": ABSENT, "model_type": ABSENT}, "architectures is missing"),
        ({"hidden_act": "gelu"}, 'hidden_act is "gelu", which is not supported'),
        ({"hidden_size": ABSENT}, "config.json: hidden_size is missing"),
        ({"hidden_size": "128"}, 'hidden_size must be a whole number .* "128"'),
        ({"head_dim": 512}, "head_dim is 512, but must be a multiple of 8 up to 256"),
        ({"head_dim": ABSENT, "hidden_size": 16}, "hidden_size / num_attention_heads is 4, but"),
        ({"hidden_size": 100}, "hidden_size is 100, but must be a multiple of 8"),
        ({"num_attention_heads": 0}, "num_attention_heads must be a whole number"),
        ({"num_key_value_heads": 3}, "num_key_value_heads is 3, which does not divide"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers must be"),
        ({"rms_norm_eps": float("nan")}, "rms_norm_eps must be a positive number"),
        ({"tie_word_embeddings": "false"}, "tie_word_embeddings must be true or false"),
        ({"layer_types": ["linear_attention"] * 2}, "layer_types holds linear_attention"),
        ({"layer_types": ["full_attention"]}, "layer_types lists 1 layers"),
        ({"eos_token_id": "</s>"}, "eos_token_id must be a token id or a list"),
        ({"quantization": {"group_size": 64, "bits": 4}}, "MLX"),
    ],
)
def test_a_model_that_would_run_wrongly_is_refused(folder, changes, message):
    with pytest.raises(ModelError, match=message):
        open_with(folder, **changes)


def compressed(weights=None, **members):
    group = {"weights": {"num_bits": 4, "group_size": 128} | (weights or {})} | members
    return {"quant_method": "compressed-tensors", "format": "pack-quantized", "config_groups": {"group_0": group}}


@pytest.mark.parametrize(
    ("scheme", "name"),
    [
        ({"quant_method": "mxfp4"}, '"mxfp4"'),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "e5m2"),
        ({"quant_method": "fp8", "expert_dtype": "fp4"}, "fp4"),
        ({"quant_method": "fp8", "weight_block_size": [16, 16]}, r"weight_block_size is \[16, 16\]"),
        ({"quant_method": "awq", "bits": 8}, "bits is 8"),
        ({"quant_method": "bitsandbytes"}, "bitsandbytes"),
        ({"load_in_4bit": True}, "bitsandbytes"),
        ({"quant_algo": "FP8", "producer": {"name": "modelopt"}}, "ModelOpt"),
        ({"quant_method": "awq", "version": "gemv"}, "gemv"),
        ({"quant_method": "awq", "group_size": 16}, "group_size is 16"),
        ({"quant_method": "gptq", "bits": 3}, "bits is 3"),
        ({"quant_method": "gptq", "checkpoint_format": "marlin"}, "marlin"),
        ({"quant_method": "gptq", "dynamic": {"+:.*down": {"bits": 2}}}, "down.bits is 2"),
        (compressed() | {"format": "nvfp4-pack-quantized"}, "nvfp4-pack-quantized"),
        (compressed({"type": "float"}) | {"format": "float-quantized"}, "num_bits is 4"),
        (compressed({"type": "float", "num_bits": 8, "symmetric": False}, format="float-quantized"), "symmetric"),
        (compressed() | {"transform_config": {"config_groups": {}}}, "transform_config"),
        (compressed({"type": "float"}), '"float"'),
        (compressed(input_activations={"num_bits": 8}), "input_activations"),
    ],
)
def test_other_schemes_are_refused_by_name(folder, scheme, name):
    with pytest.raises(ModelError, match=f"{name}.* not supported"):
        open_with(folder, quantization_config=scheme)


def test_no_value_in_the_config_raises_anything_but_a_model_error(folder):
    config = json.loads((folder / "config.json").read_text())
    config["rope_scaling"] = {"rope_type": "yarn", "factor": 4, "beta_fast": 32, "original_max_position_embeddings": 64}
    config["quantization_config"] = compressed() | {"ignore": ["lm_head"]}
    refused = 0
    for place in (config, config["rope_scaling"], config["quantization_config"]):
        for key, good in list(place.items()):
            for place[key] in (None, -1, 0, 1, 1.5, 1e300, 10**400, True, "", "re:(", [], [None], {}, {"a": 1}):
                (folder / "config.json").write_text(json.dumps(config))
                try:
                    open_model(folder).estimated_spec().to_core(259, None)
                except ModelError:
                    refused += 1
            place[key] = good
    assert refused > 200


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ("{}/absent", "cannot read the folder .*absent: No such file"),
        ("{}/model/config.json", "is a file, but a model is a folder: name its folder"),
        ("{}", "has no config.json; it holds model"),
        ("", "must be a hub id or a folder"),
    ],
)
def test_a_path_that_is_no_model_is_explained(folder, model, message):
    with pytest.raises(ModelError, match=message):
        open_model(model.format(folder.parent))
