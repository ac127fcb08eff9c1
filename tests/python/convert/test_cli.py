import errno
import json
import math
import os
import shutil
import signal
import subprocess
import sys

import pytest
from safetensors.numpy import load_file
from support.checkpoints import Quantization, edit_json, edit_tensors, write_checkpoint
from support.engine_format import assert_same_tensors, load

from turbo.convert import output
from turbo.convert.cli import main
from turbo.convert.model import open_model
from turbo.errors import Error


@pytest.fixture
def model(tmp_path):
    return write_checkpoint(tmp_path / "model", "qwen3", dtype="bfloat16").folder


def convert(*arguments):
    return main([str(argument) for argument in arguments])


def contents(folder):
    return {path.relative_to(folder): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.mark.parametrize(
    ("options", "quantize"),
    [
        ({"family": "qwen2", "tie_word_embeddings": True, "rope_scaling": {"type": "yarn", "factor": 4}}, None),
        ({"family": "internlm2", "quantization": Quantization("gptq", act_order=True)}, None),
        ({"family": "mistral", "sliding_window": 9, "dtype": "bfloat16"}, "int4"),
    ],
)
def test_a_converted_folder_stands_alone_and_equals_a_direct_load(tmp_path, capsys, options, quantize):
    source, out = write_checkpoint(tmp_path / "model", **options).folder, tmp_path / "a" / "b"
    direct, (spec, arrays) = open_model(source), load(source, quantize=quantize)
    assert convert(source, f"{out}/", *(["--quantize", quantize] if quantize else [])) == 0
    assert "100%" in capsys.readouterr().err
    shutil.rmtree(source)

    converted = open_model(out)
    assert (converted.format, converted.end_token_ids) == (direct.format, direct.end_token_ids)
    assert load(out)[0] == converted.estimated_spec() == spec
    assert_same_tensors(load(out)[1], arrays)
    assert_same_tensors(load_file(out / "weights.safetensors"), arrays)
    assert (out / "tokenizer.json").is_file()
    assert list(out.parent.iterdir()) == [out]


def test_a_converted_folder_can_be_quantised(model, tmp_path):
    assert convert(model, tmp_path / "dense") == convert(tmp_path / "dense", tmp_path / "int8", "--quantize=int8") == 0
    assert_same_tensors(load(tmp_path / "int8")[1], load(model, quantize="int8")[1])


def test_an_empty_folder_and_an_earlier_output_are_replaced_even_through_a_link(model, tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "link").symlink_to("out")
    assert convert(model, tmp_path / "out") == convert(model, tmp_path / "link", "--quantize=int8") == 0
    assert (tmp_path / "link").is_symlink()
    assert load(tmp_path / "out")[0].embedding.bits == 8


@pytest.mark.parametrize("case", ["other model", "added file", "other turbo.json", "file", "itself", "its parent"])
def test_nothing_that_turbo_did_not_write_is_overwritten(model, tmp_path, capsys, case):
    out = {"itself": model, "its parent": tmp_path}.get(case, tmp_path / "out")
    if case == "other model":
        shutil.copytree(model, out)
    elif case == "added file":
        convert(model, out)
        (out / "notes.txt").write_text("mine")
    elif case == "other turbo.json":
        out.mkdir()
        (out / "turbo.json").write_text('{"tasks": {}}')
    elif case == "file":
        out.write_text("mine")
    before = contents(tmp_path)
    assert convert(model, out) == 1
    assert f"error: {out} " in capsys.readouterr().err
    assert contents(tmp_path) == before


def test_additional_templates_travel_but_a_users_own_are_not_overwritten(model, tmp_path):
    (model / "additional_chat_templates").mkdir()
    (model / "additional_chat_templates" / "tool_use.jinja").write_text("tools")
    assert convert(model, tmp_path / "out") == convert(model, tmp_path / "out") == 0
    assert (tmp_path / "out" / "additional_chat_templates" / "tool_use.jinja").read_text() == "tools"
    (tmp_path / "out" / "additional_chat_templates" / "mine.jinja").touch()
    assert convert(model, tmp_path / "out") == 1


def test_a_tokenizer_that_git_lfs_has_not_fetched_is_not_copied(model, tmp_path, capsys):
    (model / "tokenizer.json").write_text("version https://git-lfs.github.com/spec/v1\n")
    assert convert(model, tmp_path / "out") == 1
    assert "tokenizer.json is a Git LFS pointer" in capsys.readouterr().err


def test_a_file_that_is_added_during_a_conversion_is_kept(tmp_path):
    (tmp_path / "out").mkdir()
    with pytest.raises(Error, match=r"holds notes\.txt"), output.staged(tmp_path / "out"):
        (tmp_path / "out" / "notes.txt").write_text("mine")
    assert (tmp_path / "out" / "notes.txt").read_text() == "mine"


def test_two_conversions_cannot_write_one_folder(model, tmp_path, capsys):
    with output.staged(tmp_path / "out") as folder:
        (folder / "first").touch()
        assert convert(model, tmp_path / "out") == 1
    assert "another conversion is writing" in capsys.readouterr().err
    assert (tmp_path / "out" / "first").exists()


def test_a_failure_halfway_leaves_the_earlier_output_and_nothing_else(model, tmp_path, capsys):
    convert(model, tmp_path / "out")
    edit_tensors(model / "model.safetensors", lambda tensors: tensors["lm_head.weight"].fill(math.nan))
    before = contents(tmp_path)
    assert convert(model, tmp_path / "out") == convert(model, tmp_path / "new" / "out") == 1
    assert "error: lm_head.weight: it holds a NaN" in capsys.readouterr().err
    assert contents(tmp_path) == before


@pytest.mark.parametrize("when", ["before", "during"])
def test_a_full_disk_is_named_and_leaves_nothing(model, tmp_path, monkeypatch, capsys, when):
    def fail(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    if when == "before":
        usage = shutil.disk_usage(tmp_path)._replace(free=1000)
        monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    else:
        monkeypatch.setattr(os, "fsync", fail)
    assert convert(model, tmp_path / "out") == 1
    assert "error: the disk is full" in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == [model]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_signal_leaves_no_output_and_a_rerun_succeeds(model, tmp_path, number):
    script = (
        "import os, signal, sys; from turbo.convert.cli import main;"
        "signal.signal(signal.SIGINT, signal.default_int_handler);"
        f"os.fsync = lambda _: signal.raise_signal({int(number)}); sys.exit(main())"
    )
    result = subprocess.run([sys.executable, "-c", script, model, tmp_path / "out"], capture_output=True, text=True)
    assert "Traceback" not in result.stderr
    assert not (tmp_path / "out").exists()
    if number != signal.SIGKILL:
        assert result.returncode == 128 + number
        assert list(tmp_path.iterdir()) == [model]
    assert convert(model, tmp_path / "out") == 0
    assert sorted(tmp_path.iterdir()) == [model, tmp_path / "out"]


def test_options_of_awq_are_refused_without_it(model, tmp_path, capsys):
    assert convert(model, tmp_path / "out", "--quantize=int4", "--group-size=64") == 1
    assert "are for --quantize awq" in capsys.readouterr().err


def test_memory_follows_the_largest_tensor_and_not_the_model(tmp_path):
    """Reads 2 GiB of zeros, which take no room on the disk, in tensors of at most 32 MiB."""
    layers, width = 22, 131072
    write_checkpoint(tmp_path, dtype="float16", num_hidden_layers=layers)
    header, size = {}, 0
    for name, value in load_file(tmp_path / "model.safetensors").items():
        shape = [width if side == 256 and "mlp" in name else side for side in value.shape]
        header[name] = {"dtype": "F16", "shape": shape, "data_offsets": [size, size := size + 2 * math.prod(shape)]}
    text = json.dumps(header).encode()
    (tmp_path / "model.safetensors").write_bytes(len(text).to_bytes(8, "little") + text)
    os.truncate(tmp_path / "model.safetensors", 8 + len(text) + size)
    edit_json(tmp_path / "config.json", intermediate_size=width)
    script = """if True:
        import pathlib, sys
        from turbo.convert import model, output
        with model.open_model(sys.argv[1]).weights() as weights:
            output._write_safetensors(pathlib.Path("/dev/null"), weights.tensors, lambda size: None)
        print(pathlib.Path("/proc/self/status").read_text().partition("VmHWM:")[2].split("kB")[0])
    """
    peak = subprocess.run([sys.executable, "-c", script, tmp_path], capture_output=True, text=True, check=True).stdout
    if not peak.strip():
        pytest.skip("this kernel does not report peak memory")
    assert size > 2**31
    assert int(peak) * 1024 < 2**30 + 2 * 32 * 2**20
