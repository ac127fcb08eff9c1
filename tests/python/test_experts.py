"""Mixtures of experts: their logits against transformers', their checkpoints, and their sameness under load."""

import json
import math
import re
import tracemalloc

import numpy as np
import pytest
from support.checkpoints import Checkpoint, edit_json, edit_tensors
from support.engine_format import load, meant_weights
from support.engines import answer, random_prompt
from support.experts import clear_cut, fused, quantized, write_experts, write_hybrid_experts
from support.hybrids import round_delta_net_inputs
from support.ranks import ranks_on
from support.rounding import unrounded_logits

import turbo
from turbo import _core
from turbo.cli import main
from turbo.convert.model import open_model

SMALL = {"session_len": 128, "max_batch_size": 2, "cache_tokens": 2048, "threads": 1}

# As in convert/test_logits.py: each rounding to fp16 adds an independent error of 2^-10 / sqrt(12), and the bound is
# twice their sum. Two layers round 16 times, 32 more with quantised weights, and 4 more with several ranks.
FLOAT16 = 2 * (16 + 4) ** 0.5 * 2**-10 / 12**0.5
FLOAT16_QUANTISED = 2 * (16 + 32 + 4) ** 0.5 * 2**-10 / 12**0.5


def logits(model, ids, device="cpu", **fields):
    with turbo.Engine(model, device=device, **SMALL | fields) as engine:
        return engine.logits(ids)


def assert_agrees(checkpoint, device="cpu", tp=1, **fields):
    oracle = checkpoint.oracle()
    if device == "cuda":
        round_delta_net_inputs(oracle)
    ids, expected = clear_cut(oracle, 40)
    fields |= ranks_on(device, tp)
    found = unrounded_logits(lambda: logits(checkpoint.folder, ids, **fields), expected, checkpoint, device, fields)
    errors = np.linalg.norm(found - expected, axis=1) / np.linalg.norm(expected, axis=1)
    rounds_weights = device == "cuda" and ("quantization_config" in checkpoint.config or "quantize" in fields)
    assert errors.max() < (FLOAT16_QUANTISED if rounds_weights else FLOAT16)


@pytest.mark.parametrize(
    "options",
    [
        {"dtype": "float32", "norm_topk_prob": False},
        {"dtype": "bfloat16", "stacked": True, "moe_intermediate_size": 37},
        {"mlp_only_layers": [1], "use_sliding_window": True, "sliding_window": 9, "attention_bias": True},
        {"decoder_sparse_step": 2, "num_experts": 5, "num_experts_per_tok": 1},
    ],
    ids=["unnormalised", "stacked and padded", "mlp_only_layers", "decoder_sparse_step"],
)
def test_dense_experts_agree_with_transformers(tmp_path, device, options):
    assert_agrees(write_experts(tmp_path, **options), device)


@pytest.mark.parametrize(
    "quantization",
    [
        quantized("awq", 128),
        quantized("gptq", 64, symmetric=True),
        quantized("compressed-tensors", dense=()),
        quantized("fp8", 128, symmetric=True, block_rows=128),
    ],
    ids=["awq", "gptq", "compressed-tensors, the router too", "fp8"],
)
def test_quantised_experts_agree_with_transformers(tmp_path, device, quantization):
    assert_agrees(write_experts(tmp_path, quantization=quantization), device)


@pytest.mark.parametrize("mode", ["int8", "int4"])
def test_quantising_while_loading_leaves_the_router_dense(tmp_path, device, mode):
    dense = write_experts(tmp_path, dtype="bfloat16", stacked=mode == "int4")
    spec, arrays = load(tmp_path, quantize=mode)
    experts = spec.layers[0].feed_forward
    assert (experts.router.bits, experts.gate_up.bits, experts.down.bits) == (0, int(mode[3:]), int(mode[3:]))
    assert_agrees(Checkpoint(tmp_path, dense.config, fused(meant_weights(spec, arrays))), device, quantize=mode)


@pytest.mark.ranks
@pytest.mark.parametrize(
    ("tp", "width", "quantization"),
    [(2, 72, None), (2, 256, quantized("awq", 128)), (2, 384, quantized("gptq", 128)), (4, 192, quantized("awq", 64))],
    ids=["uneven", "whole groups", "half groups", "uneven parts of groups"],
)
def test_several_ranks_agree_with_transformers(tmp_path, device, tp, width, quantization):
    checkpoint = write_experts(tmp_path, moe_intermediate_size=width, num_experts=4, quantization=quantization)
    assert_agrees(checkpoint, device, tp)


@pytest.mark.parametrize(
    ("tp", "options"),
    [
        (1, {"dtype": "bfloat16", "stacked": True, "shared_expert_intermediate_size": 45}),
        (1, {"nested": False, "quantization": quantized("compressed-tensors", dense=("in_proj", "shared_expert_g"))}),
        pytest.param(
            2, {"quantization": quantized("awq", 64, ("in_proj", "mlp.gate", "shared"))}, marks=pytest.mark.ranks
        ),
    ],
    ids=["stacked and padded", "a router unlike the shared gate", "a dense shared expert on two ranks"],
)
def test_a_hybrid_with_a_shared_expert_agrees_with_transformers(tmp_path, device, tp, options):
    assert_agrees(write_hybrid_experts(tmp_path, **options), device, tp)


@pytest.mark.parametrize("matrix", ["up_proj", "down_proj"])
def test_activations_beyond_the_range_of_float16(tmp_path, device, matrix):
    scale = {f"model.layers.0.mlp.experts.{expert}.{matrix}.weight": 1e5 for expert in range(6)}
    assert_agrees(write_experts(tmp_path, dtype="bfloat16", scale=scale), device)


def test_scores_that_overflow_fail_their_request_alone(tmp_path, device):
    def plant(tensors):
        tensors["model.embed_tokens.weight"][255, 0] = 1e4  # which the norm turns into 11, where others stay under 5
        tensors["model.layers.0.post_attention_layernorm.weight"][0] = 1
        tensors["model.layers.0.mlp.gate.weight"][2, 0] = 4e37

    write_experts(tmp_path, dtype="float32", num_hidden_layers=1)
    edit_tensors(tmp_path / "model.safetensors", plant)
    fields = {"max_new_tokens": 3, "ignore_eos": True}
    with turbo.Engine(tmp_path, device=device, enable_prefix_caching=False, **SMALL) as engine:
        alone = answer(engine, [1, 2, 3], **fields)
        failed, beside = engine.infer([[1, 2, 255], [1, 2, 3]], **fields)
    assert (failed.finish_reason, failed.token_ids) == ("error", [])
    assert "NaN" in failed.error_message
    assert beside.token_ids == alone.token_ids


@pytest.mark.parametrize(("tp", "quantization"), [(1, None), (2, quantized("awq", 128))], ids=["dense", "awq, tp 2"])
def test_the_cpu_is_bit_identical_in_any_batch(tmp_path, tp, quantization):
    write_experts(tmp_path, quantization=quantization)
    prompts = [random_prompt(length, seed=length) for length in (530, 1, 9, 33, 70)]

    def replies(**fields):
        with turbo.Engine(tmp_path, device="cpu", tp=tp, session_len=640, **fields) as engine:
            found = engine.infer(prompts, max_new_tokens=6, ignore_eos=True, logprobs=5)
        assert {reply.finish_reason for reply in found} == {"length"}
        return [(reply.token_ids, reply.logprobs) for reply in found]

    alone = replies(max_batch_size=1, max_prefill_token_num=7, threads=1)
    assert replies(max_prefill_token_num=640, threads=2) == alone


@pytest.mark.parametrize(
    "options", [{"stacked": True}, {"stacked": True, "storage": {"pickled": True}}, {"storage": {"shards": 3}}]
)
def test_every_way_of_storing_experts_gives_the_same_tensors(tmp_path, options):
    checkpoint = write_experts(tmp_path, dtype="bfloat16", **options)
    found = fused(meant_weights(*load(tmp_path)))
    assert found.keys() == checkpoint.weights.keys()
    assert all(np.array_equal(found[name], value) for name, value in checkpoint.weights.items())


def test_what_transformers_saves_loads(tmp_path):
    checkpoint = write_experts(tmp_path, dtype="float32")
    spec = load(tmp_path)[0]
    checkpoint.oracle().save_pretrained(tmp_path)
    assert load(tmp_path)[0] == spec


def test_stacked_experts_are_read_one_at_a_time(tmp_path):
    stack = write_experts(tmp_path, stacked=True, num_experts=64).weights["model.layers.0.mlp.experts.down_proj"]
    with open_model(tmp_path).weights() as weights:
        tracemalloc.start()
        for name in weights.tensors:
            weights.read(name)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak < stack.size * 2 / 8


@pytest.mark.parametrize("write", [write_experts, write_hybrid_experts])
def test_a_converted_folder_gives_the_same_logits(tmp_path, write):
    source = write(tmp_path / "model", quantization=quantized("compressed-tensors")).folder
    assert main(["convert", str(source), str(tmp_path / "out")]) == 0
    layers = json.loads((tmp_path / "out/turbo.json").read_text())["model"]["layers"]
    assert [layer["feed_forward"]["kind"] for layer in layers] == ["experts", "experts"]
    assert open_model(tmp_path / "out").estimated_spec() == load(source)[0]
    assert np.array_equal(logits(tmp_path / "out", random_prompt(20)), logits(source, random_prompt(20)))


@pytest.mark.parametrize(
    ("options", "changes", "cause"),
    [
        ({}, {"num_experts_per_tok": 7}, "num_experts_per_tok must be a whole number from 1 to 6"),
        ({}, {"num_experts": 2000}, "num_experts must be a whole number from 1 to 1024"),
        ({}, {"mlp_only_layers": ["all"]}, "mlp_only_layers must be a list of whole numbers"),
        ({"stacked": True}, {"moe_intermediate_size": 64}, r"gate_up_proj: expected \[6, 128, 128\] float16, found"),
        ({"quantization": quantized("gptq", act_order=True)}, {}, "experts in act-order are not supported"),
        (
            {"quantization": quantized("awq", dense=("mlp.gate", "experts.4.up"))},
            {},
            r"layers\.0\.mlp\.experts\.4\.up_proj: it is not stored like the first expert",
        ),
    ],
)
def test_experts_that_cannot_run_are_refused_by_name(tmp_path, options, changes, cause):
    write_experts(tmp_path, **options)
    edit_json(tmp_path / "config.json", **changes)
    with pytest.raises(turbo.ModelError, match=cause):
        load(tmp_path)


def test_bench_counts_only_the_chosen_experts(tmp_path, capsys, monkeypatch):
    weights = write_experts(tmp_path, num_experts=32, num_experts_per_tok=2).weights
    monkeypatch.setattr(_core.Backend, "read_bandwidth", lambda _: 1e8)
    assert main(["bench", str(tmp_path), "--device=cpu", "--prompt-tokens=8", "--new-tokens=8", "--repeats=1"]) == 0
    read = sum(value[:2].size if ".experts." in name else value.size for name, value in weights.items())
    read -= weights["model.embed_tokens.weight"].size
    assert float(re.search(r"([\d.]+) MB", capsys.readouterr().out)[1]) == pytest.approx(2 * read / 1e6, abs=0.1)


@pytest.mark.parametrize("name", ["Qwen3-30B-A3B", "Qwen3.5-35B-A3B"])
def test_the_real_configs_have_as_many_weights_as_in_transformers(shared, name):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    config = transformers.AutoConfig.from_pretrained(shared / "models" / name).get_text_config()
    with torch.device("meta"):
        expected = transformers.AutoModelForCausalLM.from_config(config).num_parameters()
    spec = open_model(shared / "models" / name).estimated_spec()
    shapes = [(slot.rows, slot.columns) for slot in spec.slots()] + [shape for _, shape in spec.tables()]
    assert sum(map(math.prod, shapes)) == expected
