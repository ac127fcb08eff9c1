import json
import math

import numpy as np
import pytest

from turbo import ChatTemplateConfig, EngineConfig, Error, GenerationConfig, RequestError
from turbo._sampling import recommended_sampling


@pytest.mark.parametrize(
    ("name", "values"),
    {
        "temperature": [math.nan, math.inf, -0.1, "0.5", True],
        "top_p": [0, 1.01, math.nan],
        "top_k": [-1, 2.5],
        "min_p": [-0.1, 2],
        "max_new_tokens": [0, -1, 1.0, "5"],
        "min_new_tokens": [-1, 513],
        "repetition_penalty": [0, None, 10**400],
        "presence_penalty": [math.nan],
        "frequency_penalty": [-math.inf],
        "random_seed": [2**64, 0.5, -(10**5000)],
        "logprobs": [-1, 10**6, True],
        "logit_bias": [{1: math.nan}, {1: math.inf}, {"a": 1}, {-1: 1}, [1]],
        "stop_words": [[""], [1], 7],
        "stop_token_ids": [[-1], 3, ["3"], [[3]]],
        "bad_words": [[None]],
        "bad_token_ids": [[0.5]],
        "ignore_eos": ["no", 2],
        "n": [2, np.ones(2)],
        "logits_processors": [[print]],
        "output_logits": ["all"],
        "response_format": [
            "json",
            {"type": "yaml"},
            {"type": "json_schema"},
            {"type": "regex_schema", "regex_schema": 1},
        ],
    }.items(),
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_generation_field_is_named(name, values):
    for value in values:
        with pytest.raises(RequestError, match=f"^{name}"):
            GenerationConfig(**{name: value})


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"device": "tpu"}, "device must be one of"),
        ({"session_len": 0}, "session_len"),
        ({"max_batch_size": 2**31}, "max_batch_size"),
        ({"cache_max_entry_count": 1}, r"\(0, 1\)"),
        ({"gpu_memory": "lots"}, "22GiB"),
        ({"gpu_memory": []}, "or a list of those"),
        ({"gpu_memory": "1GiB,,2GiB"}, "or a list of those"),
        ({"gpu_memory": [1, 2], "pp": 3}, "one for each of the pp=3 ranks"),
        ({"devices": [0, 1]}, "one card for each"),
        ({"devices": [0], "device": "cpu"}, "devices"),
        ({"dtype": "float64"}, "dtype"),
        ({"quantize": "int3"}, "quantize"),
        ({"quantize": "awq"}, "turbo convert --quantize awq"),
        ({"pp": 0}, "pp must be an integer from 1"),
        ({"tp": 32, "pp": 32}, "tp=32 x pp=32 makes 1024 ranks"),
        ({"tp": 2, "pp": 3, "devices": [0, 1]}, "one card for each of the tp=2 x pp=3 ranks"),
        ({"cp": 2}, "cp.*not support"),
        ({"quant_policy": 16}, "quant_policy.*not support LMDeploy's fp8 "),
        ({"quant_policy": "fp8_e5m2"}, "quant_policy.*not support LMDeploy's fp8_e5m2"),
        ({"quant_policy": 42}, "quant_policy.*not support LMDeploy's turbo_quant"),
        ({"quant_policy": 2}, "quant_policy must be 0, 8 or 4"),
        ({"quant_policy": "int2"}, "quant_policy must be 0, 8 or 4"),
        ({"quant_policy": [8]}, "quant_policy must be 0, 8 or 4"),
        ({"speculative": "eagle"}, "speculative.*'ngram', 'mtp'"),
        ({"speculative": "ngram", "speculative_num_draft_tokens": 8}, "speculative_num_draft_tokens.*1 to 7"),
        ({"speculative_num_draft_tokens": 2}, "needs speculative"),
        ({"rope_scaling_factor": 2.0}, "rope_scaling_factor.*not support"),
        ({"sesion_len": 8}, "did you mean 'session_len'"),
    ],
)
def test_a_bad_engine_field_is_named(fields, cause):
    with pytest.raises(Error, match=cause):
        EngineConfig(**fields)


def test_lmdeploys_defaults_may_be_spelled_out():
    engine = {"cp": 1, "ep": 1, "nnodes": 1, "node_rank": 0, "dist_init_addr": None, "cache_chunk_size": -1}
    assert EngineConfig(**engine, use_logn_attn=False, quant_policy="none") == EngineConfig()
    request = {"logits_processors": None, "output_logits": None, "repetition_ngram_size": 0}
    assert GenerationConfig(**request, response_format={"type": "text"}) == GenerationConfig()


def test_an_unknown_generation_field_gets_a_suggestion():
    with pytest.raises(RequestError, match="'max_tokens'; did you mean 'max_new_tokens'"):
        GenerationConfig(max_tokens=5)


@pytest.mark.parametrize(
    ("size", "count"), [("22GiB", 22 << 30), ("1.5 gb", 1_500_000_000), ("64MiB", 64 << 20), (9, 9)]
)
def test_memory_sizes_take_units(size, count):
    assert EngineConfig(gpu_memory=size).gpu_memory == count


def test_numpy_values_and_json_keys_become_plain_ones():
    config = GenerationConfig(top_k=np.int64(3), stop_token_ids=np.array([4]), logit_bias={"5": 1}, stop_words="end")
    assert json.dumps([config.top_k, config.stop_token_ids, config.stop_words]) == '[3, [4], ["end"]]'
    assert config.logit_bias == {5: 1.0}


def test_a_chat_template_is_read_from_a_file_or_a_string(tmp_path):
    config = ChatTemplateConfig("internvl-internlm2", meta_instruction="你是一个看图助手。", stop_words=["<|im_end|>"])
    file = tmp_path / "template.json"
    assert ChatTemplateConfig.from_json(config.to_json(file)) == config
    file.write_bytes(b"\xef\xbb\xbf" + file.read_bytes().replace(b"\n", b"\r\n"))
    assert ChatTemplateConfig.from_json(str(file)) == config
    file.write_text('{"remarks": ""}')
    with pytest.raises(Error, match=r"template\.json: .*'remarks'"):
        ChatTemplateConfig.from_json(file)


def test_a_models_sampling_is_read_as_other_tools_write_it_and_a_bad_value_is_named(caplog):
    assert recommended_sampling({"top_k": 20.0, "top_p": None, "temperature": 1}) == {"top_k": 20, "temperature": 1}
    assert recommended_sampling({"top_k": -1}) == {"top_k": 0}
    assert caplog.text == ""
    assert recommended_sampling({"temperature": "0.6", "min_p": 0.1}) == {"min_p": 0.1}
    assert "temperature is ignored" in caplog.text


@pytest.mark.parametrize(("given", "cause"), [("{", "JSON"), ("absent.json", "missing"), ('{"usr": ""}', "'user'")])
def test_a_bad_chat_template_is_explained(given, cause):
    with pytest.raises(Error, match=cause):
        ChatTemplateConfig.from_json(given)


def test_a_chat_template_that_cannot_be_written_is_an_error(tmp_path):
    with pytest.raises(Error, match=r"cannot write .*absent.*No such file"):
        ChatTemplateConfig().to_json(tmp_path / "absent" / "template.json")
