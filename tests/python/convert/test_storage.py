"""Files as downloads, Git and editors leave them."""

import json
import os
import random
import sys
import zipfile

import numpy as np
import pytest
from support.checkpoints import edit_json, write_checkpoint
from support.engine_format import assert_same_tensors, load, meant_weights

from turbo.convert.model import open_model
from turbo.errors import ModelError

SHARD = "model-00002-of-00002.safetensors"
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 4000000\n"


@pytest.fixture
def checkpoint(tmp_path):
    return write_checkpoint(tmp_path / "model", dtype="bfloat16", shards=2)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda path: path.unlink(), "is missing"),
        (lambda path: path.write_bytes(b""), "is cut short, at 0 bytes"),
        (lambda path: os.truncate(path, 100), "is cut short, at 100 bytes, within its header"),
        (lambda path: os.truncate(path, path.stat().st_size - 1), r"is cut short, at [\d,]+ of [\d,]+ bytes"),
        (lambda path: path.write_bytes(POINTER), "is a Git LFS pointer"),
        (lambda path: path.write_bytes(b"<!DOCTYPE html><p>Sign in"), "is not a safetensors file"),
        (lambda path: path.write_bytes(path.read_bytes().replace(b"BF16", b'F32",', 1)), "has a damaged header"),
        (lambda path: path.write_bytes(path.with_name(SHARD.replace("2-", "1-")).read_bytes()), "holds .* another"),
    ],
)
def test_a_bad_shard_is_named_with_its_cause_before_any_tensor_is_read(checkpoint, damage, cause):
    damage(checkpoint.folder / SHARD)
    with pytest.raises(ModelError, match=f"{SHARD} {cause}"), open_model(checkpoint.folder).weights():
        pass


def test_a_damaged_header_raises_nothing_but_a_model_error(checkpoint):
    path, rng = checkpoint.folder / SHARD, random.Random(0)
    good = path.read_bytes()
    for _ in range(150):
        at = rng.randrange(8 + int.from_bytes(good[:8], "little"))
        path.write_bytes(good[:at] + rng.choice([b"9", b"-", b'"', b"]", b".", b"\xff", b" "]) + good[at + 1 :])
        try:
            found = meant_weights(*load(checkpoint.folder))
        except ModelError:
            continue
        assert_same_tensors(found, checkpoint.weights)


def test_a_file_that_shrinks_during_loading_is_an_error_and_not_a_crash(checkpoint):
    with open_model(checkpoint.folder).weights() as weights:
        for path in checkpoint.folder.glob("*.safetensors"):
            os.truncate(path, 10)
        with pytest.raises(ModelError, match="cut short while it was being read"):
            weights.read("head.weight")


def test_an_index_cannot_lead_out_of_its_folder(checkpoint):
    edit_json(checkpoint.folder / "model.safetensors.index.json", weight_map={"a": f"../model/{SHARD}"})
    with pytest.raises(ModelError, match="outside its folder"):
        load(checkpoint.folder)


def test_shards_without_their_index_are_explained(checkpoint):
    (checkpoint.folder / "model.safetensors.index.json").unlink()
    with pytest.raises(ModelError, match=r"has no weights .* index of their shards.*model-00001"):
        load(checkpoint.folder)


@pytest.mark.parametrize("typed", ["~/model", "~/model/", "model/", "./link", "link/"])
def test_a_snapshot_of_links_into_blobs_loads_however_its_path_is_typed(checkpoint, tmp_path, monkeypatch, typed):
    (tmp_path / "blobs").mkdir()
    for index, path in enumerate(list(checkpoint.folder.iterdir())):
        if path.suffix == ".json":
            path.write_text(path.read_text(), encoding="utf-8-sig", newline="\r\n")
        path.rename(tmp_path / "blobs" / str(index))
        path.symlink_to(f"../blobs/{index}")
    (tmp_path / "link").symlink_to(checkpoint.folder)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    assert_same_tensors(meant_weights(*load(typed)), checkpoint.weights)
    assert (open_model(typed).folder / "tokenizer.json").is_file()


@pytest.mark.parametrize(("dtype", "shards"), [("float32", 1), ("bfloat16", 2)])
def test_pickled_checkpoints_load(tmp_path, dtype, shards):
    checkpoint = write_checkpoint(tmp_path, dtype=dtype, shards=shards, pickled=True)
    assert_same_tensors(meant_weights(*load(tmp_path)), checkpoint.weights)


@pytest.mark.parametrize("form", ["legacy", "strided", "offset", "rezipped"])
def test_every_form_of_pickle_loads(tmp_path, form):
    torch = pytest.importorskip("torch")
    checkpoint, path = write_checkpoint(tmp_path, dtype="bfloat16", pickled=True), tmp_path / "pytorch_model.bin"
    state = torch.load(path)
    head = state["lm_head.weight"]
    state["lm_head.weight"] = {
        "strided": head.T.contiguous().T,
        "offset": torch.cat([head * 0, head])[len(head) :],
    }.get(form, head)
    torch.save(state, path, _use_new_zipfile_serialization=form != "legacy")
    if form == "rezipped":
        with zipfile.ZipFile(path) as archive:
            members = {name: archive.read(name) for name in archive.namelist()}
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
            for name, content in members.items():
                archive.writestr(name, content)
    assert_same_tensors(meant_weights(*load(tmp_path)), checkpoint.weights)


def test_a_pickle_that_is_cut_short_or_holds_objects_is_refused(tmp_path):
    torch = pytest.importorskip("torch")
    write_checkpoint(tmp_path, pickled=True)
    path = tmp_path / "pytorch_model.bin"
    os.truncate(path, 5000)
    with pytest.raises(ModelError, match=r"pytorch_model\.bin is damaged or cut short"):
        load(tmp_path)
    torch.save({"weight": np.ones(3), "decoder": json.JSONDecoder}, path)
    with pytest.raises(ModelError, match="never runs a model's code"):
        load(tmp_path)


def test_a_pickle_without_torch_names_the_extra(tmp_path, monkeypatch):
    write_checkpoint(tmp_path)
    (tmp_path / "model.safetensors").rename(tmp_path / "pytorch_model.bin")
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(ModelError, match="`torch` extra"):
        load(tmp_path)
