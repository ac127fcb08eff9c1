from pathlib import Path

import numpy as np
import pytest

from turbo.convert.fields import Fields
from turbo.convert.rope import read_rope
from turbo.errors import ModelError

POSITIONS = 32768
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}
VARIANTS = [
    ("default", {}, POSITIONS),
    ("linear", {"factor": 3.0}, 3 * POSITIONS),
    ("dynamic", {"factor": 2.0}, 2 * POSITIONS),
    ("llama3", LLAMA3, POSITIONS),
    ("yarn", {"factor": 4.0}, 4 * POSITIONS),
    ("yarn", {"factor": 4.0, "original_max_position_embeddings": 8192, "beta_fast": 16, "beta_slow": 2}, POSITIONS),
    ("yarn", {"factor": 4.0, "attention_factor": 0.9, "truncate": False}, 4 * POSITIONS),
    ("yarn", {"factor": 40.0, "mscale": 1.0, "mscale_all_dim": 0.7}, 40 * POSITIONS),
]


def read(default_theta=None, **config):
    return read_rope(Fields({"max_position_embeddings": POSITIONS} | config, Path("config.json")), 128, default_theta)


@pytest.mark.parametrize(("kind", "parameters", "context"), VARIANTS)
def test_every_spelling_means_the_same(kind, parameters, context):
    newest = {"rope_type": kind, "rope_theta": 1e6, **parameters}
    expected = read(rope_parameters=newest)
    assert expected[1] == context
    assert read(rope_theta=1000000, rope_scaling={"type": kind, **parameters}) == expected
    assert read(rope_theta=1e6, rope_scaling={"rope_type": kind, **parameters}) == expected
    assert read(rope_theta=1e6, rope_scaling=None, rope_parameters={"rope_type": kind, **parameters}) == expected
    assert read(rope_parameters={"full_attention": newest, "sliding_attention": newest}) == expected
    # A user follows a model card, and adds rope_scaling to a config that transformers 5 saved.
    saved = {"rope_type": "default", "rope_theta": 1e6}
    assert read(rope_parameters=saved, rope_scaling={"rope_type": kind, **parameters}) == expected


@pytest.mark.parametrize(("kind", "parameters", "context"), VARIANTS)
@pytest.mark.parametrize("session_len", [100, 50_000])
def test_frequencies_are_transformers_own(kind, parameters, context, session_len):
    torch = pytest.importorskip("torch")
    llama = pytest.importorskip("transformers.models.llama.modeling_llama")
    parameters = {"rope_type": kind, "rope_theta": 1e6, **parameters}
    config = llama.LlamaConfig(head_dim=128, max_position_embeddings=POSITIONS, rope_parameters=dict(parameters))
    oracle = llama.LlamaRotaryEmbedding(config)
    oracle(torch.zeros(1), torch.tensor([[session_len - 1]]))  # dynamic RoPE follows the longest position seen
    rope, _ = read(rope_parameters=parameters)
    # torch's pow is good to one unit in the last place, and a few roundings follow it.
    np.testing.assert_array_max_ulp(rope.frequencies(session_len), oracle.inv_freq.numpy(), 4)
    assert rope.scale == pytest.approx(oracle.attention_scaling)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"rope_scaling": {"type": "longrope"}}, 'rope_scaling.type is "longrope", which is not supported'),
        ({"rope_parameters": {"rope_type": "mrope"}}, 'rope_parameters.rope_type is "mrope", which is not supported'),
        ({"rope_scaling": {"factor": 2.0}}, "rope_scaling.rope_type is missing"),
        ({"rope_scaling": {"type": "linear"}}, "rope_scaling.factor is missing"),
        ({"rope_scaling": {"type": "yarn"}}, "rope_scaling.factor is missing"),
        ({"rope_scaling": {"type": "llama3", **LLAMA3, "low_freq_factor": 4}}, "high bound"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor is 0.5"),
        ({"rope_theta": None}, "rope_theta is missing"),
        ({"rope_parameters": {"full_attention": {"rope_theta": 9}, "sliding_attention": {}}}, "differs"),
    ],
)
def test_rope_that_is_not_understood_is_refused(config, message):
    with pytest.raises(ModelError, match=message):
        read(**{"rope_theta": 1e6} | config)


def test_only_a_config_older_than_theta_gets_the_default_and_is_told_so(caplog):
    assert read(default_theta=10_000.0)[0].theta == 10_000
    assert "has no rope_theta: taking 10000" in caplog.text
    for newer in ({"rope_parameters": {"rope_type": "default"}}, {"rope_scaling": {"type": "llama3", **LLAMA3}}):
        with pytest.raises(ModelError, match="rope_theta is missing"):
            read(default_theta=10_000.0, **newer)
