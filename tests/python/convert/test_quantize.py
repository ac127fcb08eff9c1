import bisect

import numpy as np
import pytest
from support.checkpoints import Quantization, write_checkpoint
from support.engine_format import assert_same_tensors, load, meant_weights

from turbo import EngineConfig, _core
from turbo._plan import make_plan
from turbo._room import Room
from turbo.convert.model import open_model
from turbo.errors import ModelError

# Rounding to steps of s leaves an error of s / sqrt(12). The largest magnitude of 64 normal values is about 2.6
# deviations. With 4 bits, the search does as well as 15 steps over the range of 32, which is about 4.2.
ERROR = {8: 2.6 / 127 / 12**0.5, 4: 4.2 / 15 / 12**0.5}


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(("mode", "bits"), [("int8", 8), ("int4", 4)])
def test_the_error_is_what_rounding_must_leave(tmp_path, dtype, mode, bits):
    checkpoint = write_checkpoint(tmp_path, "qwen2", dtype=dtype)
    spec, arrays = load(tmp_path, quantize=mode)
    assert spec == open_model(tmp_path, quantize=mode).estimated_spec()
    assert [slot.projection.bits for slot in spec.slots()] == [8, *[bits] * 14, 8]
    for name, value in meant_weights(spec, arrays).items():
        dense = checkpoint.weights[name]
        limit = 0 if dense.ndim == 1 else 1.05 * ERROR[bits if "layers" in name else 8]
        assert np.linalg.norm(value - dense) <= limit * np.linalg.norm(dense), name


def test_a_matrix_that_no_group_divides_stays_dense(tmp_path):
    write_checkpoint(tmp_path, intermediate_size=200)
    feed_forward = load(tmp_path, quantize="int4")[0].layers[0].feed_forward
    assert (feed_forward.up.bits, feed_forward.down.bits) == (4, 0)


def test_int8_takes_a_smaller_group_where_its_own_does_not_divide(tmp_path):
    write_checkpoint(tmp_path, intermediate_size=96)
    feed_forward = load(tmp_path, quantize="int8")[0].layers[0].feed_forward
    assert (feed_forward.up.group, feed_forward.down.group) == (64, 32)


def test_parts_may_be_read_in_any_order_and_again(tmp_path):
    write_checkpoint(tmp_path, hidden_size=512, intermediate_size=1280, num_hidden_layers=1)
    _, expected = load(tmp_path, quantize="int4")
    with open_model(tmp_path, quantize="int4").weights() as weights:
        for _ in range(2):
            assert_same_tensors({name: weights.read(name) for name in sorted(expected)}, expected)


def test_a_quantised_model_is_not_quantised_again(tmp_path):
    write_checkpoint(tmp_path, quantization=Quantization("awq"))
    with pytest.raises(ModelError, match="already quantised"):
        open_model(tmp_path, quantize="int4")


def test_weights_beyond_any_scale_are_refused_by_name(tmp_path):
    write_checkpoint(tmp_path, scale={"model.layers.1.mlp.up_proj.weight": 1e12})
    with pytest.raises(ModelError, match=r"layers\.1\.feed_forward\.up cannot be quantised: .* too large"):
        load(tmp_path, quantize="int8")


@pytest.mark.parametrize("kind", [_core.BackendKind.cpu, _core.BackendKind.cuda], ids=["cpu", "cuda"])
@pytest.mark.parametrize("mode", ["int8", "int4"])
@pytest.mark.parametrize("config", [{}, {"tie_word_embeddings": True, "intermediate_size": 200}])
def test_the_plan_suggests_quantising_exactly_where_that_fits(tmp_path, kind, mode, config):
    folder = write_checkpoint(tmp_path, **config).folder
    dense, quantised = (open_model(folder, quantize=each) for each in (None, mode))

    def plan(model, free_bytes):
        room = Room(_core.DeviceDescription(kind, "", free_bytes), [])
        return make_plan(model, model.estimated_spec(), EngineConfig(), room)

    least = bisect.bisect(range(2**32), False, key=lambda free_bytes: plan(quantised, free_bytes).fits)
    assert f"  --quantize {mode}" in plan(dense, least).refusal.splitlines()
    assert f"  --quantize {mode}" not in plan(dense, least - 1).refusal.splitlines()
