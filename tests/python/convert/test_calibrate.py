import json
import sys

import numpy as np
import pytest
from support.checkpoints import Checkpoint, Quantization, write_checkpoint
from support.engine_format import load, meant_weights
from support.hybrids import write_hybrid

from turbo.convert.calibrate import choose_group
from turbo.convert.cli import main
from turbo.convert.model import open_model
from turbo.errors import ModelError


def test_awq_gives_a_four_bit_model_that_answers_like_the_dense_one(tmp_path):
    pytest.importorskip("auto_round")
    dense = write_checkpoint(tmp_path / "model", dtype="float16", num_hidden_layers=1, hidden_size=192)
    (dense.folder / "config.json").write_text(json.dumps(dense.config), encoding="utf-8-sig")
    (tmp_path / "text").write_text("The ferry was late again.\r\n" * 3, encoding="utf-16")
    assert main([str(dense.folder), str(tmp_path / "out"), "--quantize=awq", f"--calibration={tmp_path}/text"]) == 0
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model", "out", "text"]

    spec, arrays = load(tmp_path / "out")
    assert {(slot.projection.bits, slot.projection.group) for slot in spec.slots() if "layers" in slot.name} == {
        (4, 64)
    }
    ids = list(range(40))
    found, expected = Checkpoint(tmp_path, dense.config, meant_weights(spec, arrays)).logits(ids), dense.logits(ids)
    # Four bits leave a tenth of each of seven matrices as independent errors.
    assert np.linalg.norm(found - expected) < 0.1 * 7**0.5 * np.linalg.norm(expected)


def test_a_hybrid_is_refused_from_its_config_with_the_mode_that_works(tmp_path, capsys):
    folder = write_hybrid(tmp_path / "model").folder
    (folder / "model.safetensors").unlink()
    assert main([str(folder), str(tmp_path / "out"), "--quantize=awq"]) == 1
    assert "cannot calibrate: use --quantize int4" in capsys.readouterr().err


def test_the_group_must_divide_the_model(tmp_path):
    spec = open_model(write_checkpoint(tmp_path, hidden_size=192).folder).estimated_spec()
    assert (choose_group(spec, None), choose_group(spec, 32)) == (64, 32)
    with pytest.raises(ModelError, match=r"--group-size 128 does not divide .* use 64"):
        choose_group(spec, 128)


@pytest.mark.parametrize(
    ("quantization", "message"), [(None, "install turbo's `awq` extra"), (Quantization("awq"), "already quantised")]
)
def test_awq_says_what_it_lacks(tmp_path, monkeypatch, capsys, quantization, message):
    write_checkpoint(tmp_path / "model", quantization=quantization)
    monkeypatch.setitem(sys.modules, "auto_round", None)
    assert main([str(tmp_path / "model"), str(tmp_path / "out"), "--quantize=awq"]) == 1
    assert message in capsys.readouterr().err
    assert not (tmp_path / "out").exists()
