"""Pipeline parallelism changes where each layer runs, and on the CPU not one bit of an answer."""

import contextlib
import functools
import itertools
import random
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from support.checkpoints import Quantization, edit_tensors, write_checkpoint
from support.drafts import write_with_head
from support.engines import ENDLESS, answer, is_idle, log_softmax, random_prompt, replay, wait_until
from support.experts import write_experts
from support.hybrids import write_hybrid
from support.ranks import FULL, ranks_on
from support.vision_models import picture, question, write_internvl, write_qwen_vl
from test_sameness import until_preempted, worst_gap
from test_speculation import CONFIGS, PROMPTS, SOURCES, assert_some_were_right_and_some_wrong, bits

from turbo import Engine, GenerationConfig, ModelError

pytestmark = pytest.mark.ranks

SMALL = {"session_len": 200, "max_batch_size": 6, "max_prefill_token_num": 33, "cache_tokens": 8192, "threads": 1}
LAYOUTS = pytest.mark.parametrize(("tp", "pp"), [(1, 3), (2, 2)], ids=["pp3", "tp2-pp2"])

dense = functools.partial(write_checkpoint, family="qwen3", dtype="float16", num_hidden_layers=3)
# How to write each, and the engine's fields.
MODELS = {
    "tied": (functools.partial(dense, tie_word_embeddings=True), {}),
    "awq, 4-bit cache": (functools.partial(dense, quantization=Quantization("awq")), {"quant_policy": 4}),
    "experts": (functools.partial(write_experts, num_hidden_layers=3), {}),
    "hybrid": (write_hybrid, {}),  # only its last stage has attention
    "no overlap": (dense, {"async_": 0}),
}


@pytest.fixture(scope="module")
def with_head(tmp_path_factory):
    return write_with_head(tmp_path_factory.mktemp("model"), memory=0.03, nested=False).folder


@LAYOUTS
@pytest.mark.parametrize("name", MODELS)
def test_the_cpu_gives_the_bits_of_one_stage(tmp_path, name, tp, pp):
    """Greedy, seeded, penalised and guided requests, cold and from the cache, and the logits of a prompt."""
    write, fields = MODELS[name]
    folder = write(tmp_path).folder

    def run(pp):
        with Engine(folder, device="cpu", tp=tp, pp=pp, **SMALL, **fields) as engine:
            cold, warm = (engine.infer(PROMPTS, CONFIGS) for _ in range(2))
            assert all(reply.cached_tokens == 64 and reply.token_ids for reply in warm)
            return bits(cold + warm), engine.logits(PROMPTS[0]).tobytes()

    assert run(pp) == run(1)


@LAYOUTS
@pytest.mark.parametrize("source", SOURCES)
def test_drafts_keep_the_bits_of_one_stage_that_makes_none(with_head, source, tp, pp):
    with Engine(with_head, device="cpu", tp=tp, **SMALL) as engine:
        expected = bits(engine.infer(PROMPTS, CONFIGS))
    drafts = {"speculative": source, "speculative_num_draft_tokens": 5}
    with Engine(with_head, device="cpu", tp=tp, pp=pp, **SMALL, **drafts) as engine:
        assert bits(engine.infer(PROMPTS, CONFIGS)) == expected
        assert_some_were_right_and_some_wrong(engine)


@LAYOUTS
@pytest.mark.parametrize(
    "write", [write_qwen_vl, functools.partial(write_internvl, num_hidden_layers=3)], ids=["M-RoPE", "tiles"]
)
def test_answers_about_pictures_keep_their_bits(tmp_path, write, tp, pp):
    folder = write(tmp_path).folder
    prompts = [question(picture(96, 64)), "No picture.", question(picture(64, 64, 1), picture(64, 128, 2))]

    def run(pp):
        with Engine(folder, device="cpu", tp=tp, pp=pp, **SMALL | {"session_len": 1024}) as engine:
            replies = engine.infer(prompts, max_new_tokens=12, ignore_eos=True, logprobs=3)
            assert [reply.generate_token_len for reply in replies] == [12] * 3 and engine.stats().encoded_tiles >= 3
            return bits(replies)

    assert run(pp) == run(1)


@pytest.mark.parametrize(("name", "tp", "pp"), [("tied", 2, 2), ("hybrid", 1, 3)])
def test_every_answer_is_exact_under_preemption_and_cancellation(tmp_path, name, tp, pp):
    folder, rng = MODELS[name][0](tmp_path).folder, random.Random(0)
    prompts = [random_prompt(rng.choice([0, 64]), i % 2) + random_prompt(rng.randint(60, 62), i) for i in range(12)]
    sampling = {"ignore_eos": True, "logprobs": 1, "temperature": 1.1, "frequency_penalty": 0.2}
    configs = [GenerationConfig(max_new_tokens=rng.randint(70, 74), random_seed=i, **sampling) for i in range(12)]
    with Engine(folder, device="cpu", tp=tp, enable_prefix_caching=False, **SMALL) as engine:
        expected = [reply.logprobs for reply in engine.infer(prompts, configs)]
    with Engine(folder, device="cpu", tp=tp, pp=pp, **SMALL) as engine:
        state = engine._runtime.plan.state_blocks
    # Beside the one state that cache_tokens leaves out: one more, and not the pages that two answers come to.
    tight = SMALL | {"cache_tokens": (state + 5) * 64}
    patience = [rng.randint(1, 30) if index % 4 == 3 else None for index in range(12)]

    def read(prompt, config, most):
        with contextlib.closing(engine.stream_infer(prompt, config)) as stream:
            return list(itertools.islice((table for piece in stream for table in piece.logprobs or []), most))

    with Engine(folder, device="cpu", tp=tp, pp=pp, **tight) as engine, ThreadPoolExecutor(8) as clients:
        for _ in until_preempted(engine):
            found = list(clients.map(read, prompts, configs, patience))
            assert found == [whole[:most] for whole, most in zip(expected, patience, strict=True)]
        wait_until(lambda: is_idle(engine))


@LAYOUTS
@pytest.mark.parametrize(
    "switches", [{}, pytest.param({"cuda_graphs": False}, marks=FULL)], ids=["graphs", "no graphs"]
)
def test_on_any_device_each_token_chosen_under_load_is_the_best_alone(tmp_path, device, switches, tp, pp):
    prompts = [random_prompt(length, seed=length) for length in (62, 61, 3, 66)]
    lengths = [80, 80, 8, 8]  # the first two come to three pages each, of the pool's five
    fields = SMALL | {"session_len": 192, "max_batch_size": 4, "cache_tokens": 320} | ranks_on(device, tp, pp)
    with Engine(dense(tmp_path).folder, **fields, **switches) as engine:
        for _ in until_preempted(engine):
            replies = engine.infer(prompts, [GenerationConfig(max_new_tokens=n, ignore_eos=True) for n in lengths])
        assert [reply.generate_token_len for reply in replies] == lengths and is_idle(engine)
        for prompt, reply in zip(prompts, replies, strict=True):
            assert worst_gap(engine, prompt, reply.token_ids) <= 0.05


@pytest.mark.parametrize(("source", "tp", "pp"), [("ngram", 1, 3), ("mtp", 2, 2)])
def test_on_any_device_drafts_give_the_logprobs_of_a_replay(with_head, device, source, tp, pp):
    fields = SMALL | {"max_batch_size": 3, "speculative": source, "speculative_num_draft_tokens": 3}
    with Engine(with_head, **fields, **ranks_on(device, tp, pp)) as engine:
        replies = engine.infer(PROMPTS[:3], max_new_tokens=50, ignore_eos=True, logprobs=0)
        for prompt, reply in zip(PROMPTS, replies, strict=False):
            logprobs = log_softmax(replay(engine, prompt, reply.token_ids))
            for token, reported, row in zip(reply.token_ids, reply.logprobs, logprobs, strict=True):
                assert abs(reported[token] - row[token]) < 0.05
        assert_some_were_right_and_some_wrong(engine)


def squeezed(folder, device, stage):
    """The stages of a plan with room to spare, and of one in which a stage has a byte too few. Their answers agree."""
    fields = {"session_len": 64, "max_batch_size": 2, "max_prefill_token_num": 64, "cache_tokens": 128}

    def run(**more):
        with Engine(folder, **fields, **ranks_on(device, 1, 3), **more) as engine:
            reply = answer(engine, random_prompt(9), max_new_tokens=8, ignore_eos=True, logprobs=0)
            return engine._runtime.plan.stages, reply.logprobs

    roomy, expected = run()
    own, memory = roomy[stage], [2**30] * 3
    memory[stage] = own.weights_bytes + own.workspace_bytes + own.cache_bytes + own.margin_bytes - 1
    memory[stage] += own.staging_bytes if device == "cpu" else 0
    tight, found = run(gpu_memory=memory)
    assert found == (expected if device == "cpu" else [pytest.approx(table, abs=0.05) for table in expected])
    return roomy, tight


def test_a_smaller_card_takes_fewer_layers(tmp_path, device):
    roomy, tight = squeezed(dense(tmp_path, num_hidden_layers=6).folder, device, 1)
    assert (roomy[1].layers, tight[1].layers) == (2, 1)


@pytest.mark.parametrize("device", [pytest.param("cuda", marks=pytest.mark.cuda)], indirect=True)
def test_the_first_stage_can_leave_even_a_tied_embedding_in_host_memory(tmp_path, device):
    roomy, tight = squeezed(dense(tmp_path, tie_word_embeddings=True).folder, device, 0)
    assert roomy[0].host_embedding_bytes == 0 < tight[0].host_embedding_bytes


def test_a_tensor_that_the_last_stage_cannot_read_is_the_error_and_no_stage_outlives_it(tmp_path):
    folder = dense(tmp_path).folder
    edit_tensors(
        folder / "model.safetensors", lambda tensors: tensors["model.layers.2.mlp.up_proj.weight"].fill(np.nan)
    )
    threads = set(Path("/proc/self/task").iterdir())
    with pytest.raises(ModelError, match=r"layers\.2\.mlp\.up_proj"):
        Engine(folder, device="cpu", tp=2, pp=3)
    wait_until(lambda: set(Path("/proc/self/task").iterdir()) <= threads)


def test_closing_with_steps_in_flight_ends_the_streams_and_every_thread(tmp_path, device):
    fields = SMALL | {"session_len": 2**16, "cache_tokens": 2**16, "max_batch_size": 3} | ranks_on(device, 1, 3)
    with Engine(dense(tmp_path, max_position_embeddings=2**16).folder, **fields) as engine:
        streams = [engine.stream_infer([1, seed], **ENDLESS) for seed in range(3)]
        for stream in streams:
            next(stream)
        assert count_stage_threads() == 3
    assert [list(stream)[-1].finish_reason for stream in streams] == ["abort"] * 3
    wait_until(lambda: count_stage_threads() == 0)


def count_stage_threads():
    names = []
    for task in Path("/proc/self/task").iterdir():
        with contextlib.suppress(OSError):  # it has just ended
            names.append((task / "comm").read_text())
    return names.count("turbo stage\n")
