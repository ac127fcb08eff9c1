"""Greedy answers and their logprobs, against those that transformers gave in float32. No torch is needed here."""

import json

import numpy as np
import pytest
from support.ranks import FULL, ranks_on
from support.rounding import golden_errors, unrounded

import turbo

NAMES = ("qwen3", "qwen3-awq", "qwen3-gptq", "qwen3-ct", "qwen3-moe", "qwen3_5-awq", "internvl2")
FOUR_BITS = ("qwen3-awq", "qwen3-gptq", "qwen3-ct", "qwen3_5-awq")
WITH_IMAGES = ("qwen3_5-awq", "internvl2")
THREE_LAYERS = ("qwen3-awq", "qwen3_5-awq")  # or more; the others have two

# Of a top-five logprob: three times what transformers itself shows in float16. The best two of a golden's step are
# more than twice this apart, so rounding cannot swap them.
TOLERANCE = 0.05


@pytest.mark.parametrize("name", NAMES)
def test_greedy_answers_match_the_goldens(shared, device, name):
    assert_matches_the_goldens(shared, name, device)


@pytest.mark.ranks
@pytest.mark.parametrize("graphs", [True, pytest.param(False, marks=FULL)], ids=["graphs", "no graphs"])
@pytest.mark.parametrize("tp", [2, 4, pytest.param(8, marks=FULL)])
@pytest.mark.parametrize("name", NAMES)
def test_several_ranks_match_the_goldens(shared, device, name, tp, graphs):
    if name in ("qwen3-ct", "qwen3-moe", "internvl2") and tp == 8:
        pytest.skip("it has four heads")
    if name == "qwen3_5-awq" and tp > 2:
        pytest.skip("its DeltaNet has six value heads")
    assert_matches_the_goldens(shared, name, **ranks_on(device, tp), cuda_graphs=graphs)


@pytest.mark.ranks
@pytest.mark.parametrize(("tp", "pp"), [(1, 3), (2, 2)])
@pytest.mark.parametrize("name", [name if name in THREE_LAYERS else pytest.param(name, marks=FULL) for name in NAMES])
def test_stages_of_unequal_memory_match_the_goldens(shared, device, name, tp, pp):
    pp = pp if name in THREE_LAYERS else 2
    memory = ["3GiB", "1GiB", "2GiB", "1GiB"][: tp * pp]
    assert_matches_the_goldens(shared, name, **ranks_on(device, tp, pp), gpu_memory=memory)


@pytest.mark.parametrize(
    ("tp", "pp"),
    [
        (1, 1),
        pytest.param(2, 1, marks=pytest.mark.ranks),
        pytest.param(1, 2, marks=[pytest.mark.ranks, FULL], id="stages"),
    ],
)
@pytest.mark.parametrize("name", WITH_IMAGES)
def test_answers_about_images_match_the_goldens(shared, device, name, tp, pp):
    folder = shared / "checkpoints" / name
    cases = [case for case in read_cases(folder) if "images" in case]
    for part in (part for case in cases for message in case["messages"] for part in message["content"]):
        if "image_url" in part:
            part["image_url"]["url"] = str(folder / part["image_url"]["url"])
    fields = {"session_len": 4096, "max_batch_size": 4, "cache_tokens": 8192, "max_prefill_token_num": 512}
    with unrounded(name in FOUR_BITS), turbo.Engine(folder, **ranks_on(device, tp, pp), **fields) as engine:
        assert_answers(engine, [case["messages"] for case in cases], cases)


@pytest.mark.parametrize("name", NAMES)
def test_the_cpu_stays_close_when_it_rounds_activations(shared, name):
    """The bounds are about twice what transformers shows with activations in int8, and in bfloat16."""
    folder = shared / "checkpoints" / name
    cases = [case for case in read_cases(folder) if "images" not in case]
    with turbo.Engine(folder, device="cpu", session_len=512, max_batch_size=8, cache_tokens=5120) as engine:
        replies = engine.infer([case["prompt_ids"] for case in cases], max_new_tokens=24, logprobs=20)
    errors = golden_errors(replies, cases)
    assert max(errors) < (0.4 if name in FOUR_BITS else 0.3) and np.mean(errors) < 0.08


def read_cases(folder):
    return json.loads((folder / "golden.json").read_text())["cases"]


def assert_matches_the_goldens(shared, name, device, **fields):
    folder = shared / "checkpoints" / name
    cases = [case for case in read_cases(folder) if "images" not in case]
    fields |= {"session_len": 512, "max_batch_size": 8, "cache_tokens": 5120}
    with unrounded(name in FOUR_BITS), turbo.Engine(folder, device=device, **fields) as engine:
        assert_answers(engine, [case["prompt_ids"] for case in cases], cases)


def assert_answers(engine, prompts, cases):
    responses = engine.infer(prompts, max_new_tokens=24, do_sample=False, logprobs=20)
    for case, response in zip(cases, responses, strict=True):
        assert response.token_ids == case["greedy_ids"], response.error_message
        assert response.input_token_len == len(case["prompt_ids"])
        for logprobs, best in zip(response.logprobs, case["top_logprobs"], strict=True):
            assert {token: logprobs[token] for token, _ in best} == pytest.approx(dict(best), abs=TOLERANCE)
