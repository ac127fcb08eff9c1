"""Qwen3.5 answers text when its vision tower is faulty, or leaves no room."""

import numpy as np
import pytest
from PIL import Image
from support.checkpoints import edit_tensors
from support.engines import random_prompt
from support.vision_models import write_qwen_vl

from turbo import Engine, ModelError, OutOfMemoryError, RequestError

FIELDS = {"device": "cpu", "threads": 1, "session_len": 128, "cache_tokens": 128}
FIELDS |= {"max_batch_size": 1, "max_prefill_token_num": 64}
QUESTION = [{"role": "user", "content": [{"type": "image_data", "image_data": {"data": Image.new("RGB", (64, 64))}}]}]


def assert_is_the_text_model(folder, **fields):
    with Engine(folder, **FIELDS, **fields) as engine, Engine(folder, **FIELDS, language_model_only=True) as text:
        assert np.array_equal(engine.logits(random_prompt(5)), text.logits(random_prompt(5)))
        with pytest.raises(RequestError, match="supports only text"):
            list(engine.stream_infer(QUESTION))


def spoil(folder, name):
    edit_tensors(folder / "model.safetensors", lambda tensors: tensors.update({name: tensors[name] * np.nan}))


def test_a_tower_with_values_that_are_not_finite_is_left_out(tmp_path, caplog):
    checkpoint = write_qwen_vl(tmp_path)
    spoil(tmp_path, max(checkpoint.tower))
    assert_is_the_text_model(tmp_path)
    assert f"takes no images: {max(checkpoint.tower)}: it holds a NaN" in caplog.text

    spoil(tmp_path, "model.language_model.norm.weight")
    with pytest.raises(ModelError, match=r"language_model\.norm\.weight: it holds a NaN"):
        Engine(tmp_path, **FIELDS)


def test_a_tower_that_leaves_no_room_is_left_out_unless_images_were_asked_for(tmp_path, caplog):
    write_qwen_vl(tmp_path)
    with Engine(tmp_path, **FIELDS, language_model_only=True) as engine:
        plan = engine._runtime.plan
    room = plan.weights_bytes + plan.workspace_bytes + plan.staging_bytes + plan.cache_bytes
    assert_is_the_text_model(tmp_path, gpu_memory=room)
    assert "The vision encoder is left out" in caplog.text
    with pytest.raises(OutOfMemoryError, match="--language-model-only"):
        Engine(tmp_path, **FIELDS, gpu_memory=room, max_image_tokens=4)
