"""Tensor parallelism changes where the work is done, and no answer."""

import logging
import random
from pathlib import Path

import numpy as np
import pytest
from convert.test_logits import IDS, assert_agrees
from support.checkpoints import Quantization, edit_tensors, write_checkpoint
from support.engines import answer, is_idle, random_prompt, wait_until
from support.ranks import ranks_on
from test_sameness import CONFIGS, PROMPTS, bits, until_preempted

from turbo import Engine, GenerationConfig, ModelError, _core

pytestmark = pytest.mark.ranks

SIX_HEADS = {"num_attention_heads": 6, "num_key_value_heads": 3, "hidden_size": 192}


@pytest.mark.parametrize(
    ("tp", "family", "config"),
    [
        (2, "llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}),
        (4, "qwen2", {"num_key_value_heads": 1, "vocab_size": 261}),
        (3, "qwen3", SIX_HEADS | {"intermediate_size": 200}),
    ],
    ids=["biased and tied", "one KV head, odd vocabulary", "three ranks"],
)
def test_dense_logits_agree_with_transformers(tmp_path, device, tp, family, config):
    assert_agrees(write_checkpoint(tmp_path, family, dtype="float16", **config), **ranks_on(device, tp))


@pytest.mark.parametrize(
    ("tp", "quantization", "config"),
    [
        (2, Quantization("awq", 128), {"intermediate_size": 384}),
        (4, Quantization("awq", 128), {"intermediate_size": 384}),
        (4, Quantization("awq", 64), {"head_dim": 48, "intermediate_size": 448}),
        (2, Quantization("gptq", 128, act_order=True, dense=()), {"head_dim": 64, "intermediate_size": 384}),
        (4, Quantization("gptq", 32, act_order=True), {"attention_bias": True, "mlp_bias": True}),
    ],
    ids=["uneven groups", "too few groups", "heads across groups", "act-order", "act-order, biased"],
)
def test_quantised_logits_agree_with_transformers(tmp_path, device, tp, quantization, config):
    checkpoint = write_checkpoint(tmp_path, dtype="float16", quantization=quantization, **config)
    assert_agrees(checkpoint, **ranks_on(device, tp))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    ("matrix", "factor"), [("mlp.down_proj", 1e5), ("mlp.down_proj", 1e6), ("self_attn.o_proj", 1e6)]
)
def test_terms_beyond_the_range_of_float16(tmp_path, device, dtype, matrix, factor):
    checkpoint = write_checkpoint(tmp_path, dtype=dtype, scale={f"model.layers.0.{matrix}.weight": factor})
    torch, oracle, outputs = pytest.importorskip("torch"), checkpoint.oracle(), []
    oracle.model.layers[0].get_submodule(matrix).register_forward_hook(lambda _, __, y: outputs.append(y.abs().max()))
    oracle(torch.tensor([IDS]))
    assert outputs[0] > 65504
    assert_agrees(checkpoint, **ranks_on(device, 2))


@pytest.mark.parametrize("quantization", [None, Quantization("gptq", 64, act_order=True)], ids=["bf16", "act-order"])
def test_the_cpu_is_bit_identical_in_any_batch(tmp_path, quantization):
    model = write_checkpoint(tmp_path, "qwen3", dtype="bfloat16", quantization=quantization).folder
    with Engine(model, device="cpu", tp=2, threads=1, enable_prefix_caching=False) as engine:
        alone = bits(answer(engine, prompt, gen_config=config) for prompt, config in zip(PROMPTS, CONFIGS, strict=True))

    rng = random.Random(0)
    others = [random_prompt(rng.randint(1, 40), seed=100 + i) for i in range(20)]
    theirs = [GenerationConfig(max_new_tokens=rng.randint(5, 30), ignore_eos=True, top_k=i % 9) for i in range(20)]
    with Engine(model, device="cpu", tp=2, threads=4, max_prefill_token_num=37, cache_tokens=512) as engine:
        for _ in until_preempted(engine):
            replies = engine.infer(others[:9] + PROMPTS + others[9:], theirs[:9] + CONFIGS + theirs[9:])
            assert bits(replies[9:11]) == alone
        assert is_idle(engine)


def test_a_tp_that_cannot_work_is_refused_with_those_that_can(tmp_path):
    folder = write_checkpoint(tmp_path, **SIX_HEADS).folder
    with pytest.raises(ModelError, match=r"4 ranks; the sizes that work are 1, 3, 6$"):
        Engine(folder, device="cpu", tp=4)


def test_a_tensor_that_cannot_be_read_is_the_error_and_no_rank_outlives_it(tmp_path):
    folder = write_checkpoint(tmp_path).folder
    edit_tensors(
        folder / "model.safetensors", lambda tensors: tensors["model.layers.1.mlp.up_proj.weight"].fill(np.nan)
    )
    threads = set(Path("/proc/self/task").iterdir())
    with pytest.raises(ModelError, match=r"layers\.1\.mlp\.up_proj"):
        Engine(folder, device="cpu", tp=4)
    wait_until(lambda: set(Path("/proc/self/task").iterdir()) <= threads)


@pytest.mark.parametrize("device", [pytest.param("cuda", marks=pytest.mark.cuda)], indirect=True)
def test_start_up_logs_each_ranks_card(tiny, device, caplog):
    fields, cards = ranks_on(device, 2), _core.find_cards().cards
    with caplog.at_level(logging.INFO, "turbo"):
        Engine(tiny, session_len=64, max_batch_size=1, **fields).close()
    for rank, ordinal in enumerate(fields["devices"] or range(2)):
        assert (
            f"rank {rank}: card {ordinal}, {cards[ordinal].name} at {cards[ordinal].bus_id}, with cuda sm_"
            in caplog.text
        )
