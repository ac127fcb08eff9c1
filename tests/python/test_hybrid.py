"""Qwen3.5's text model: its logits against transformers', how it is read, and that load never changes its answers."""

import json
import shutil

import numpy as np
import pytest
from support.checkpoints import END_OF_TEXT, TOKENS, Quantization, edit_tensors
from support.engine_format import load
from support.engines import answer, is_idle, random_prompt, replay
from support.hybrids import PARTLY_AWQ, QWEN3_5, write_hybrid
from support.ranks import ranks_on
from support.rounding import unrounded_logits

import turbo
from turbo.convert.cli import main
from turbo.convert.model import open_model

IDS = np.random.default_rng(0).integers(TOKENS, size=150).tolist()

# The root mean square of the error, relative to the logits'. Each rounding to fp16 adds an independent error of
# 2^-10 / sqrt(12), and the bound is twice the sum. On a card, a layer rounds activations 6 times, DeltaNet's chunks
# 8 times more, and 10 quantised matrices twice each. The CPU rounds only the keys, values and weights of attention.
BOUNDS = {"cuda": 2 * (4 * (6 + 8 + 20)) ** 0.5 * 2**-10 / 12**0.5, "cpu": 2 * 3**0.5 * 2**-10 / 12**0.5}

ODD_HEADS = {
    "linear_num_key_heads": 3,
    "linear_num_value_heads": 9,
    "linear_key_head_dim": 40,
    "linear_value_head_dim": 24,
    "num_attention_heads": 3,
    "num_key_value_heads": 1,
}
REAL_SIZES = {"head_dim": 256, "linear_key_head_dim": 128, "linear_value_head_dim": 128}
YARN = QWEN3_5["rope_parameters"] | {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}


def logits(model, device="cpu", **fields):
    fields = {"session_len": 192, "max_batch_size": 1, "cache_tokens": 8192, "max_prefill_token_num": 100} | fields
    with turbo.Engine(model, device=device, **fields) as engine:
        return engine.logits(IDS)


def assert_agrees(checkpoint, device="cpu", **fields):
    expected = checkpoint.logits(IDS)
    found = unrounded_logits(lambda: logits(checkpoint.folder, device, **fields), expected, checkpoint, device, fields)
    errors = np.linalg.norm(found - expected, axis=1) / np.linalg.norm(expected, axis=1)
    assert np.sqrt(np.mean(errors**2)) < BOUNDS[device]
    # An allowance, not a derived bound: a few tokens magnify what was rounded before a DeltaNet layer, as
    # round_delta_net_inputs explains.
    assert errors.max() < 4 * BOUNDS[device]


@pytest.mark.parametrize(
    "options",
    [
        {"dtype": "float32", "nested": False},
        {"dtype": "bfloat16", "tie_word_embeddings": True, "attention_bias": True},
        {"layer_types": ["full_attention", "linear_attention"] * 2, "rope_parameters": YARN},
        {"quantization": Quantization("gptq", act_order=True), "linear_num_value_heads": 8},
    ],
    ids=["text alone", "tied and biased", "listed layers and yarn", "all in act-order"],
)
def test_logits_agree_with_transformers(tmp_path, options):
    assert_agrees(write_hybrid(tmp_path, **options))


@pytest.mark.parametrize(
    "options", [ODD_HEADS, REAL_SIZES | {"quantization": PARTLY_AWQ}], ids=["odd heads", "partly quantised"]
)
def test_logits_agree_on_each_device(tmp_path, device, options):
    assert_agrees(write_hybrid(tmp_path, **options), device)


@pytest.mark.ranks
@pytest.mark.parametrize(
    ("tp", "options"),
    [(2, {"quantization": PARTLY_AWQ, "linear_num_key_heads": 1}), (3, ODD_HEADS)],
    ids=["a shared key head", "odd heads"],
)
def test_logits_agree_on_several_ranks(tmp_path, device, tp, options):
    assert_agrees(write_hybrid(tmp_path, **options), **ranks_on(device, tp))


def test_ranks_that_cannot_share_the_heads_are_refused(tmp_path):
    folder = write_hybrid(tmp_path, linear_num_value_heads=6).folder
    with pytest.raises(turbo.ModelError, match=r"2 key and 6 value heads .* the sizes that work are 1, 2\. "):
        logits(folder, tp=4)


def test_a_state_beyond_the_range_of_float16(tmp_path, device):
    def enlarge_values(weights, _):
        weights["model.layers.0.linear_attn.conv1d.weight"][128:] *= 1e5
        return weights

    assert_agrees(write_hybrid(tmp_path, dtype="bfloat16", edit=enlarge_values), device)


def test_a_converted_folder_gives_the_same_logits_and_names_its_new_kinds(tmp_path):
    source, out = write_hybrid(tmp_path / "model", quantization=PARTLY_AWQ).folder, tmp_path / "out"
    assert main([str(source), str(out)]) == 0
    assert np.array_equal(logits(out), logits(source))
    layers = json.loads((out / "turbo.json").read_text())["model"]["layers"]
    assert [layer["mixer"]["kind"] for layer in layers] == ["delta_net"] * 3 + ["gated_attention"]


@pytest.mark.parametrize("key", ["rope_parameters", "rope_scaling"])
def test_overrides_reach_the_text_model_whether_or_not_they_are_nested(tmp_path, key):
    folder = write_hybrid(tmp_path / "plain").folder
    expected = open_model(write_hybrid(tmp_path / "yarn", rope_parameters=YARN).folder).estimated_spec().rope
    change = {key: {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}}
    for overrides in (change, {"text_config": change}):
        assert open_model(folder, overrides=overrides).estimated_spec().rope == expected


def test_quantising_leaves_beta_and_the_decay_dense(tmp_path):
    spec, _ = load(write_hybrid(tmp_path).folder, quantize="int4")
    dense = {slot.name.split(".", 2)[-1] for slot in spec.slots() if not slot.projection.bits}
    assert dense == {"delta_net.beta", "delta_net.decay"}


def test_the_config_alone_shows_which_matrices_are_quantised(shared):
    def bits(spec):
        return {slot.name: slot.projection.bits for slot in spec.slots()}

    folder = shared / "checkpoints" / "qwen3_5-awq"  # it lists "model.layers.0.", which no tensor's name holds
    assert bits(open_model(folder).estimated_spec()) == bits(load(folder)[0])


def test_the_nested_config_names_an_end_token(tmp_path):
    (write_hybrid(tmp_path).folder / "generation_config.json").unlink()
    assert open_model(tmp_path).end_token_ids == [END_OF_TEXT]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"linear_key_head_dim": 256}, "text_config.linear_key_head_dim is 256, which is not supported"),
        ({"linear_value_head_dim": 20}, "linear_value_head_dim is 20, which is not supported"),
        ({"linear_conv_kernel_dim": 5}, "linear_conv_kernel_dim is 5, which is not supported"),
        ({"linear_num_key_heads": 3}, "linear_num_key_heads is 3, which does not divide the 4 value heads"),
        ({"attn_output_gate": False}, "attn_output_gate is false, which is not supported"),
        ({"output_gate_type": "sigmoid"}, 'output_gate_type is "sigmoid", which is not supported'),
        ({"full_attention_interval": 5}, "layer_types has no full_attention layer"),
        ({"layer_types": ["sliding_attention"] * 4}, "layer_types holds sliding_attention"),
        ({"rope_parameters": {"partial_rotary_factor": 0.3}}, "partial_rotary_factor is 0.3, but must turn an even"),
    ],
)
def test_what_would_change_the_answers_is_refused_by_name(hybrid, fields, message):
    with pytest.raises(turbo.ModelError, match=message):
        open_model(hybrid, overrides={"text_config": fields})


def test_a_missing_tensor_is_named_as_the_files_would(hybrid, tmp_path):
    name, folder = "model.language_model.layers.1.linear_attn.A_log", shutil.copytree(hybrid, tmp_path / "model")
    edit_tensors(folder / "model.safetensors", lambda tensors: tensors.pop(name))
    with pytest.raises(turbo.ModelError, match=f"^{name}: this tensor is missing"):
        load(folder)


PROMPTS = [random_prompt(150, seed=1), random_prompt(140, seed=2)]
SAMPLING = {"max_new_tokens": 120, "ignore_eos": True, "logprobs": 5, "temperature": 1.2, "random_seed": 11}


def bits(replies):
    return [(reply.token_ids, reply.logprobs) for reply in replies]


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    return write_hybrid(tmp_path_factory.mktemp("hybrid"), quantization=PARTLY_AWQ).folder


@pytest.fixture(scope="module")
def alone(hybrid):
    with turbo.Engine(hybrid, device="cpu", threads=1, enable_prefix_caching=False) as engine:
        return bits([answer(engine, prompt, **SAMPLING) for prompt in PROMPTS])


def test_the_cpu_is_bit_identical_among_others(hybrid, alone):
    others = [random_prompt(1 + 5 * index, seed=100 + index) for index in range(8)]
    with turbo.Engine(hybrid, device="cpu", threads=2) as engine:
        assert bits(engine.infer(others[:4] + PROMPTS + others[4:], **SAMPLING)[4:6]) == alone


@pytest.mark.parametrize("chunk", [1, 2, 7, 65])
def test_the_cpu_is_bit_identical_at_any_chunk_size(hybrid, alone, chunk):
    with turbo.Engine(hybrid, device="cpu", threads=1, max_prefill_token_num=chunk) as engine:
        assert bits(engine.infer(PROMPTS, **SAMPLING)) == alone


@pytest.mark.parametrize("caching", [False, True])
def test_the_cpu_is_bit_identical_after_preemption(hybrid, alone, caching):
    """The pool has 15 pages and one state's 7: enough for two states with their prompts, but not their replies."""
    with turbo.Engine(hybrid, device="cpu", threads=1, cache_tokens=15 * 64, enable_prefix_caching=caching) as engine:
        for _ in range(20):  # on a busy machine, one request may end before the next is queued
            assert bits(engine.infer(PROMPTS, **SAMPLING)) == alone
            if engine.stats().preemptions:
                break
        assert engine.stats().preemptions > 0
        assert is_idle(engine)


def test_decoding_in_padded_batches_agrees_with_a_prefill(hybrid, device):
    prompts = [random_prompt(length, seed=length) for length in (1, 2, 67)]
    with turbo.Engine(hybrid, device=device, session_len=128, max_batch_size=4, cache_tokens=4096) as engine:
        for prompt, reply in zip(prompts, engine.infer(prompts, max_new_tokens=8, ignore_eos=True), strict=True):
            rows = replay(engine, prompt, reply.token_ids)[:, :TOKENS]
            assert (rows.max(1) - rows[range(8), reply.token_ids]).max() <= 0.05
