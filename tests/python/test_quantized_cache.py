"""The KV cache of 8 or 4 bits."""

import json
from unittest import mock

import numpy as np
import pytest
from support.checkpoints import edit_tensors, write_checkpoint
from support.engines import answer, log_softmax, random_prompt
from support.ranks import ranks_on
from support.rounding import golden_errors

from turbo import Engine, _core

BITS = pytest.mark.parametrize("bits", [8, 4])
SMALL = {"session_len": 256, "max_batch_size": 4, "cache_tokens": 1024, "threads": 1}


def rotated(heads):
    """By the Hadamard matrix of the largest power of two that divides their width."""
    span = heads.shape[-1] & -heads.shape[-1]
    matrix = np.ones((1, 1))
    while len(matrix) < span:
        matrix = np.block([[matrix, matrix], [matrix, -matrix]])
    return (heads.reshape(-1, span) @ matrix / np.sqrt(span)).reshape(heads.shape)


def groups_of(heads):
    """[..., groups, 32], rotated"""
    heads = rotated(heads.astype(np.float16).astype(np.float64))
    padded = np.pad(heads, [(0, 0)] * (heads.ndim - 1) + [(0, -heads.shape[-1] % 32)])
    return padded.reshape(*heads.shape[:-1], -1, 32)


def peaks_of(groups):
    return np.take_along_axis(groups, np.abs(groups).argmax(axis=-1, keepdims=True), axis=-1)


def as_cached(heads, bits):
    """What the cache gives back, still rotated: the best of four roundings, each with its least-squares scale."""
    groups, middle = groups_of(heads), 2 ** (bits - 1)
    unit = -peaks_of(groups) / 2**14
    integers = np.rint(groups / unit)
    reaches = [128, 127.25, 126.5, 125.75] if bits == 8 else [7.25, 7.75, 8.25, 8.75]
    levels = np.stack([np.floor(integers * reach / 2**14 + 0.5).clip(-middle, middle - 1) for reach in reaches])
    steps = (integers * levels).sum(axis=-1, keepdims=True) / (levels**2).sum(axis=-1, keepdims=True)
    best = ((integers - steps * levels) ** 2).sum(axis=-1, keepdims=True).argmin(axis=0, keepdims=True)
    trials = levels / middle * (steps * unit * middle).astype(np.float16)
    return np.take_along_axis(trials, best, axis=0).reshape(*heads.shape[:-1], -1)[..., : heads.shape[-1]]


def rms(values):
    return np.sqrt(np.mean(np.square(values)))


def heads_with_outliers(head_dim):
    rng = np.random.default_rng(head_dim)
    channels = np.exp(rng.normal(size=head_dim)) * 2.0 ** rng.integers(-8, 6, (300, 1))
    return (rng.normal(size=(300, head_dim)) * channels).astype(np.float32)


@BITS
@pytest.mark.parametrize("head_dim", [8, 64, 80, 96, 128, 256])
def test_the_quantiser_agrees_with_numpy(bits, head_dim):
    heads = heads_with_outliers(head_dim)
    found, expected = np.array([_core.round_head(head, bits) for head in heads]), as_cached(heads, bits)
    # fp32 may break a near tie between two trials, or round a scale, the other way. A fit is good to 2^-23, and two
    # trials' differ by about 2^-18 with 8 bits, so that is a few groups in a hundred. They are as close to the truth.
    assert np.mean(found == expected) > 0.9
    truth = rotated(heads)
    errors = [rms((cached - truth) / np.abs(truth).max(axis=1, keepdims=True)) for cached in (found, expected)]
    assert errors[0] == pytest.approx(errors[1], rel=0.01)


@BITS
def test_it_rounds_closer_than_a_scale_taken_from_the_peak(bits):
    heads = heads_with_outliers(128)
    groups, middle = groups_of(heads), 2 ** (bits - 1)
    steps = -peaks_of(groups) / middle
    plain = np.rint(groups / steps).clip(-middle, middle - 1) * steps
    found = np.array([_core.round_head(head, bits) for head in heads]).reshape(groups.shape)
    assert rms((found - groups) / steps) < rms((plain - groups) / steps)


def logits_with_rounded_cache(checkpoint, token_ids, bits):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    update = transformers.DynamicCache.update

    def round_and_update(cache, keys, values, *args, **kwargs):
        rounded = [torch.from_numpy(rotated(as_cached(heads.numpy(), bits))).float() for heads in (keys, values)]
        return update(cache, *rounded, *args, **kwargs)

    with mock.patch.object(transformers.DynamicCache, "update", round_and_update):
        return checkpoint.logits(token_ids)


@BITS
@pytest.mark.parametrize(
    ("family", "config", "tp"),
    [
        ("qwen3", {"head_dim": 128}, 1),
        ("mistral", {"head_dim": 80, "sliding_window": 40}, 1),
        pytest.param("llama", {"head_dim": 256}, 2, marks=pytest.mark.ranks),
    ],
    ids=["d128", "d80 with a window", "d256 on two ranks"],
)
def test_answers_agree_with_transformers_whose_cache_rounds_alike(tmp_path, device, bits, family, config, tp):
    checkpoint = write_checkpoint(tmp_path, family, dtype="float16", **config)
    prompt = random_prompt(70)
    with Engine(checkpoint.folder, **ranks_on(device, tp), **SMALL | {"threads": tp}, quant_policy=bits) as engine:
        reply = answer(engine, prompt, max_new_tokens=16, ignore_eos=True, logprobs=20)
        token_ids = prompt + reply.token_ids[:-1]
        found = log_softmax(engine.logits(token_ids))
    exact = log_softmax(checkpoint.logits(token_ids))
    rounded = log_softmax(logits_with_rounded_cache(checkpoint, token_ids, bits))
    noise = rms(rounded - exact)

    # The noise is as large as that rounding makes it. fp16 adds an eighth as much to that of 8 bits, at each of its
    # dozen roundings.
    assert rms(found - exact) == pytest.approx(noise, rel=0.25)
    # Two independent roundings would differ by sqrt(2) times the noise. In fp32, most groups get the very same codes.
    if device == "cpu":
        assert rms(found - rounded) < 0.5 * noise
    decoded = [logprob - exact[69 + i, token] for i, row in enumerate(reply.logprobs) for token, logprob in row.items()]
    assert rms(decoded) < 1.5 * noise


@BITS
@pytest.mark.parametrize("projection", ["k_proj", "v_proj"])
def test_a_key_or_value_that_overflows_fails_its_request_and_is_not_cached(tmp_path, device, bits, projection):
    bad = 7

    def plant(tensors):
        """Only one token has a first dimension, and one row of the projection magnifies that."""
        embedding = tensors["model.embed_tokens.weight"]
        embedding[:, 0] = embedding[bad] = 0
        embedding[bad, 0] = 1
        tensors[f"model.layers.0.self_attn.{projection}.weight"][31, 0] = 1e4

    folder = write_checkpoint(tmp_path, "llama").folder
    edit_tensors(folder / "model.safetensors", plant)
    good = [token for token in random_prompt(80) if token != bad]
    with Engine(folder, device=device, **SMALL, quant_policy=bits) as engine:
        (failed,) = engine.infer([[1, bad, *good]], max_new_tokens=2)
        assert failed.finish_reason == "error" and "NaN" in failed.error_message
        assert engine.stats().pages_cached == 0
        replies = engine.infer([[1, bad, *good], good], max_new_tokens=2, ignore_eos=True)
        assert [reply.finish_reason for reply in replies] == ["error", "length"]


@pytest.mark.parametrize(("policy", "bits"), [(0, 16), ("int8", 8.5), ("int4", 4.5)])
def test_a_token_takes_its_bits_and_half_a_bit_of_scales(tiny, device, policy, bits):
    with Engine(tiny, device=device, **SMALL, quant_policy=policy) as engine:
        assert engine._runtime.plan.kv_bytes_per_token == 2 * 2 * 2 * 64 * bits / 8  # layers, heads, keys and values


@pytest.mark.parametrize("name", ["qwen3-awq", "qwen3_5-awq"])
def test_8_bits_stay_close_to_the_goldens(shared, device, name):
    """The bounds are those of int8 activations in groups of 32, which round more than the keys and values."""
    folder = shared / "checkpoints" / name
    cases = [case for case in json.loads((folder / "golden.json").read_text())["cases"] if "images" not in case]
    with Engine(folder, device=device, session_len=512, max_batch_size=8, cache_tokens=8192, quant_policy=8) as engine:
        replies = engine.infer([case["prompt_ids"] for case in cases], max_new_tokens=24, logprobs=20)

    errors = golden_errors(replies, cases)
    assert max(errors) < 0.4 and np.mean(errors) < 0.08
