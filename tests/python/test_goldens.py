"""Greedy answers and their logprobs, against those that transformers gave in float32. No torch is needed here."""

import json

import numpy as np
import pytest
from support.ranks import FULL, ranks_on

import turbo

# (largest, mean) change in a top-five logprob: two to three times what transformers itself shows when its
# activations are rounded as each back end may round them.
FLOAT16 = (0.05, 0.05)
BFLOAT16 = (0.3, 0.08)
INT8 = (0.4, 0.08)
ON_THE_CPU = {"qwen3": BFLOAT16, "qwen3-awq": INT8, "qwen3-gptq": INT8, "qwen3-ct": INT8}


@pytest.mark.parametrize("name", ON_THE_CPU)
def test_greedy_answers_match_the_goldens(shared, device, name):
    assert_matches_the_goldens(shared, name, device)


@pytest.mark.ranks
@pytest.mark.parametrize("graphs", [True, pytest.param(False, marks=FULL)], ids=["graphs", "no graphs"])
@pytest.mark.parametrize("tp", [2, 4, pytest.param(8, marks=FULL)])
@pytest.mark.parametrize("name", ON_THE_CPU)
def test_several_ranks_match_the_goldens(shared, device, name, tp, graphs):
    if (name, tp) == ("qwen3-ct", 8):
        pytest.skip("it has four heads")
    assert_matches_the_goldens(shared, name, **ranks_on(device, tp), cuda_graphs=graphs)


def assert_matches_the_goldens(shared, name, device, **fields):
    folder = shared / "checkpoints" / name
    cases = json.loads((folder / "golden.json").read_text())["cases"]
    largest, mean = ON_THE_CPU[name] if device == "cpu" else FLOAT16
    prompts = [case["prompt_ids"] for case in cases]
    with turbo.Engine(folder, device=device, session_len=512, max_batch_size=8, cache_tokens=2048, **fields) as engine:
        responses = engine.infer(prompts, max_new_tokens=24, do_sample=False, logprobs=20)

    errors = []
    for case, response in zip(cases, responses, strict=True):
        assert response.finish_reason == "length", response.error_message
        for token, logprobs, best in zip(response.token_ids, response.logprobs, case["top_logprobs"], strict=True):
            errors += [abs(logprobs[id_] - logprob) for id_, logprob in best]
            if token != best[0][0]:  # rounding may swap two that are close, and from there the texts differ
                assert best[0][1] - dict(best)[token] < largest
                break
    assert len(errors) >= 0.75 * 5 * 24 * len(cases)
    assert max(errors) < largest
    assert np.mean(errors) < mean
