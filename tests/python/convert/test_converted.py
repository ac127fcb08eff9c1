"""Every release opens what an earlier one converted.

version1/ holds models of every kind, each as the first release that knew its kind wrote it, and transformers' logits
for the last token of a prompt, or its best logprobs after a question about picture.png.
Never regenerate them: a new format version gets a new folder.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from support.checkpoints import edit_json, edit_tensors
from support.engine_format import load
from support.engines import answer
from support.vision_models import question

import turbo

VERSION1 = Path(__file__).with_name("version1")


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(VERSION1 / "gptq", tmp_path / "model")


@pytest.mark.parametrize("name", ["gptq", "int8", "hybrid"])
def test_version_1_still_gives_its_logits(name):
    expected = json.loads((VERSION1 / "expected.json").read_text())
    with turbo.Engine(VERSION1 / name, device="cpu") as engine:
        found = engine.logits(expected["prompt_ids"])[-1]
    # The bound leaves a later release room to round activations to int8.
    assert np.linalg.norm(found - expected[name]) < 0.044 * np.linalg.norm(expected[name])


@pytest.mark.parametrize("name", ["internvl", "qwen_vl", "smolvlm"])
def test_version_1_still_gives_its_logprobs_for_a_picture(name):
    expected = dict(json.loads((VERSION1 / "expected_for_picture.json").read_text())[name])
    with turbo.Engine(VERSION1 / name, device="cpu") as engine:
        (found,) = answer(engine, question(str(VERSION1 / "picture.png")), max_new_tokens=1, logprobs=20).logprobs
    assert {token: found[token] for token in expected} == pytest.approx(expected, abs=0.01)


def test_version_1_still_gives_its_head_for_drafts():
    spec, arrays = load(VERSION1 / "qwen_vl", mtp=True)
    assert (spec.mtp.layer, spec.mtp.head.bits) == (spec.layers[-1], 4)
    assert np.array_equal(arrays["mtp.layer.attention.gate.weight"], arrays["layers.1.attention.gate.weight"])


def test_a_newer_version_is_refused_with_the_remedy(folder):
    edit_json(folder / "turbo.json", format_version=2, model=None)
    with pytest.raises(turbo.ModelError, match=r"format version 2, but this release reads up to 1: upgrade turbo"):
        load(folder)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"int4"', '"nvfp4"', r'head\.kind is "nvfp4", which is not supported'),
        ('"attention"', '"mamba"', r'layers\.0\.mixer\.kind is "mamba", which is not supported'),
        ('"width": 64', '"width": 32', r"layers\.0\.feed_forward\.gate\.weight: expected \[32, 32\]"),
        ('"group": 32', '"group": 64', "groups of 64 do not divide"),
        ('"bias": true', '"bias": false', r"q\.bias: the model in turbo\.json has no place"),
    ],
)
def test_a_manifest_that_does_not_fit_is_refused(folder, old, new, message):
    (folder / "turbo.json").write_text((folder / "turbo.json").read_text().replace(old, new, 1))
    with pytest.raises(turbo.ModelError, match=message):
        load(folder)


@pytest.mark.parametrize(("part", "message"), [("column_order", "each column once"), ("zeros", "beyond 4 bits")])
def test_integers_out_of_range_are_refused(folder, part, message):
    edit_tensors(folder / "weights.safetensors", lambda tensors: tensors[f"layers.1.attention.o.{part}"].fill(200))
    with pytest.raises(turbo.ModelError, match=f"{part}: .*{message}"):
        load(folder)
