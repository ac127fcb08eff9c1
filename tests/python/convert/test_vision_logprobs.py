"""Answers about pictures against transformers', for every family of tower and each of its options."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file
from support.checkpoints import END_OF_TURN, Quantization, edit_json
from support.engines import answer
from support.experts import write_hybrid_experts
from support.ranks import ranks_on
from support.rounding import unrounded
from support.vision_models import (
    INTERN_VIT_6B,
    WRITERS,
    picture,
    question,
    write_internvl,
    write_qwen_vl,
    write_smolvlm,
)

import turbo
from turbo.convert.cli import main

PICTURES = [picture(150, 90), picture(41, 130)]

# The root mean square of the logprobs' error. As in test_logits.py, each rounding to fp16 adds 2^-10 / sqrt(12) of the
# logits' spread, which is 2, and the bound is twice the sum. A tower and a decoder round about 48 times on a card.
FLOAT16 = 2 * 48**0.5 * 2**-10 / 12**0.5 * 2


def ask(model, **fields):
    with turbo.Engine(
        model, session_len=256, max_batch_size=1, cache_tokens=512, **{"device": "cpu"} | fields
    ) as engine:
        return answer(engine, question(*PICTURES), max_new_tokens=4, ignore_eos=True, logprobs=20)


def assert_agrees(checkpoint, **fields):
    reply = ask(checkpoint.folder, **fields)
    length, expected = checkpoint.logprobs(PICTURES, reply.token_ids)
    assert reply.input_token_len == length
    errors = [row[token] - full[token] for row, full in zip(reply.logprobs, expected, strict=True) for token in row]
    assert np.sqrt(np.mean(np.square(errors))) < FLOAT16
    return reply


@pytest.mark.parametrize("family", WRITERS)
def test_each_family_directly_and_converted(tmp_path, device, family):
    checkpoint = WRITERS[family](tmp_path / "model")
    reply = assert_agrees(checkpoint, device=device)
    if device == "cpu":
        assert main([str(checkpoint.folder), str(tmp_path / "out")]) == 0
        assert ask(tmp_path / "out").logprobs == reply.logprobs


@pytest.mark.ranks
@pytest.mark.parametrize("vit", [{}, INTERN_VIT_6B], ids=["heads that divide", "heads that do not"])
def test_two_ranks(tmp_path, device, vit):
    assert_agrees(write_internvl(tmp_path, "qwen2", vit=vit), **ranks_on(device, 2))


@pytest.mark.parametrize(
    ("write", "options"),
    [
        (write_internvl, {"decoder": "llama", "vit": INTERN_VIT_6B, "outer": {"select_layer": -2, "ps_version": "v1"}}),
        (write_internvl, {"decoder": "qwen2", "tie_word_embeddings": True, "outer": {"dynamic_image_size": False}}),
        (write_internvl, {"vit": {"patch_size": 7}, "outer": {"downsample_ratio": 0.25, "min_dynamic_patch": 4}}),
        (write_qwen_vl, {"write_text": write_hybrid_experts, "most_pixels": 80**2, "vit": {"hidden_act": "gelu"}}),
        (write_smolvlm, {"dtype": "float32", "processor": {"do_image_splitting": False, "resample": 2}}),
    ],
)
def test_each_familys_options(tmp_path, write, options):
    assert_agrees(write(tmp_path, **options))


def test_internvl_in_awq_as_it_is_published(tmp_path):
    """Its scheme lies in llm_config and names no dense module, and its weights are pickled."""
    torch = pytest.importorskip("torch")
    checkpoint = write_internvl(tmp_path, quantization=Quantization("awq", 128))
    config = json.loads((tmp_path / "config.json").read_text())["llm_config"]
    del config["quantization_config"]["modules_to_not_convert"]
    edit_json(tmp_path / "config.json", llm_config=config)
    tensors = {
        name: torch.from_numpy(value.copy()) for name, value in load_file(tmp_path / "model.safetensors").items()
    }
    torch.save(tensors, tmp_path / "pytorch_model.bin")
    (tmp_path / "model.safetensors").unlink()
    with unrounded():
        assert_agrees(checkpoint, model_format="awq")


def test_internvl_stops_at_the_end_of_a_turn_that_no_file_names(tmp_path):
    write_internvl(tmp_path)
    (tmp_path / "generation_config.json").unlink()
    edit_json(tmp_path / "tokenizer_config.json", eos_token="<|endoftext|>")
    with turbo.Engine(tmp_path, device="cpu", session_len=128) as engine:
        assert answer(engine, "Hello", logit_bias={END_OF_TURN: 100}, max_new_tokens=4).finish_reason == "stop"
