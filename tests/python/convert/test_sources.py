"""Downloads, from mock hubs on loopback."""

import importlib.util
import shutil

import pytest
from support.checkpoints import edit_json
from support.engine_format import assert_same_tensors, load
from support.hubs import FIRST, SECOND, Mirror, ModelScope

only_mirror = pytest.mark.parametrize("hub", [Mirror], indirect=True)
only_modelscope = pytest.mark.parametrize("hub", [ModelScope], indirect=True)


@pytest.fixture(params=[Mirror, ModelScope])
def hub(request, tmp_path):
    if request.param is ModelScope and not importlib.util.find_spec("modelscope_hub"):
        pytest.skip("the modelscope extra is not installed")
    hub = request.param(tmp_path)
    yield hub
    hub.stop()
    # Each would send the client on to another host: Xet's servers, or a cloud's metadata service.
    assert [path for path in hub.paths if path.endswith(("/xet", "/internalAccelerationInfo"))] == []


def test_only_needed_files_are_downloaded_and_they_load_with_the_hub_unreachable(hub):
    needed = sorted(path.name for path in hub.folder.iterdir())
    for name in ("pytorch_model.bin", "consolidated.safetensors", "modeling.py", "vocab.json", "model.gguf"):
        (hub.folder / name).write_text(name)
    assert hub.convert() is None
    assert sorted(hub.downloads) == needed
    hub.stop()
    assert hub.convert("acme/tiny/") is None
    assert_same_tensors(load(hub.scratch / "out")[1], load(hub.folder)[1])


@pytest.mark.parametrize(
    ("command", "code"), [("plan --gpu t4", 0), ("chat --prompt Hi --device cpu --gpu-memory 1MiB", 1)]
)
def test_neither_a_plan_nor_a_refusal_downloads_weights(hub, command, code):
    result = hub.turbo(*command.split(), "acme/tiny")
    assert (result.returncode, "does not fit" in result.stderr) == (code, code == 1), result.stderr
    assert "config.json" in hub.downloads
    assert not {FIRST, SECOND} & set(hub.downloads)


@only_mirror
@pytest.mark.parametrize("damaged", [False, True])
def test_a_dropped_download_is_named_and_a_rerun_resumes_it(hub, damaged):
    hub.dropping = SECOND
    small_writes = "from huggingface_hub import constants; constants.DOWNLOAD_CHUNK_SIZE = 4096"
    assert f"the download of {SECOND} of acme/tiny" in hub.convert(setup=small_writes)
    (partial,) = hub.scratch.rglob("*.incomplete")
    arrived = partial.stat().st_size
    assert arrived > 0
    if damaged:
        partial.write_bytes(bytes(arrived))
    hub.dropping, hub.downloads = None, []
    assert hub.convert() is None
    assert (hub.downloads, hub.starts[SECOND]) == (([SECOND] * 2, 0) if damaged else ([SECOND], arrived))
    assert not partial.exists()
    assert_same_tensors(load(hub.scratch / "out")[1], load(hub.folder)[1])


def test_a_missing_shard_is_named_with_the_hub_and_without_it(hub):
    (hub.folder / SECOND).unlink()
    assert f"{SECOND} is missing from acme/tiny" in hub.convert()
    hub.stop()
    assert f"the cached copy of acme/tiny has no {SECOND}" in hub.convert()


@only_mirror
def test_an_unsupported_model_is_refused_before_its_weights_are_downloaded(hub):
    edit_json(hub.folder / "config.json", quantization_config={"quant_method": "bitsandbytes"})
    assert "bitsandbytes" in hub.convert()
    assert hub.downloads == ["config.json"]


def test_gated_unknown_and_unreachable_models_are_told_apart(hub):
    hub.gated = True
    assert "gated: ask for access at http://127.0.0.1" in hub.convert()
    assert "acme/other is neither a folder nor a model on" in hub.convert("acme/other")
    hub.stop()
    assert "cannot be reached" in hub.convert()


@only_mirror
def test_a_full_disk_is_named(hub):
    setup = (
        "from huggingface_hub import file_download;"
        "file_download.http_get = lambda *_, **__: open('/dev/full', 'wb', 0).write(b'x')"
    )
    assert "the disk is full" in hub.convert(setup=setup)
    assert hub.convert() is None


@only_modelscope
def test_modelscope_resumes_a_dropped_download(hub):
    hub.dropping = SECOND
    assert f"the download of {SECOND} of acme/tiny" in hub.convert()
    hub.dropping, hub.downloads = None, []
    assert hub.convert() is None
    assert hub.downloads == [SECOND] and hub.starts[SECOND] > 0
    assert_same_tensors(load(hub.scratch / "out")[1], load(hub.folder)[1])


@only_modelscope
def test_a_shard_that_changed_on_its_branch_is_downloaded_again_but_not_for_a_plan(hub):
    assert hub.convert() is None
    data = bytearray((hub.folder / SECOND).read_bytes())
    data[-2] ^= 1  # the last weight's lowest bits
    (hub.folder / SECOND).write_bytes(data)
    hub.downloads = []
    assert hub.turbo("plan", "acme/tiny", "--gpu", "t4").returncode == 0
    assert hub.downloads == []
    assert hub.convert() is None
    assert hub.downloads == [SECOND]
    assert_same_tensors(load(hub.scratch / "out")[1], load(hub.folder)[1])


@only_modelscope
def test_the_cache_that_lmdeploy_filled_is_used(hub):
    shutil.copytree(hub.folder, hub.scratch / "cache/hub/models/acme/tiny")
    result = hub.turbo("chat", "acme/tiny", "--prompt", "Hi", "--max-new-tokens", "2", "--device", "cpu")
    assert (result.returncode, hub.downloads) == (0, []), result.stderr


@only_modelscope
def test_modelscope_takes_a_revision_and_a_download_dir(hub):
    flags = ("--download-dir", hub.scratch / "models", "--revision")
    assert hub.convert("acme/tiny", *flags, "v1") is None
    assert (hub.scratch / "models/models/acme--tiny/snapshots/v1" / FIRST).exists()
    assert "with the revision v2" in hub.convert("acme/tiny", *flags, "v2")


@only_mirror
def test_modelscope_without_its_client_names_the_extra_and_may_be_switched_off(hub):
    absent = "sys.modules['modelscope_hub'] = None"
    assert "modelscope extra" in hub.convert(setup=absent, LMDEPLOY_USE_MODELSCOPE="true")
    assert hub.convert(setup=absent, LMDEPLOY_USE_MODELSCOPE="False") is None
