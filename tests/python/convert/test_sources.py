"""Downloads, from a mock hub on loopback. The hub's client reads its settings at import, so each run is a process."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from support.checkpoints import edit_json, write_checkpoint
from support.engine_format import assert_same_tensors, load

COMMIT = "c0" * 20
FIRST, SECOND = (f"model-0000{number}-of-00002.safetensors" for number in (1, 2))


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, self.path.partition("?")[0]
        if "/acme/tiny" not in path:
            self.reply(401, {"X-Error-Code": "RepoNotFound"})
        elif path.startswith("/api/"):
            siblings = [{"rfilename": file.name} for file in hub.folder.iterdir()]
            self.reply(200, {}, json.dumps({"id": "acme/tiny", "sha": COMMIT, "siblings": siblings}).encode())
        elif hub.gated:
            self.reply(403, {"X-Error-Code": "GatedRepo"})
        else:
            self.send_file(hub.folder / path.rpartition("/")[2])

    do_HEAD = do_GET

    def send_file(self, file):
        if not file.exists():
            self.reply(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": COMMIT})
            return
        content = file.read_bytes()
        start = int(self.headers.get("Range", "bytes=0-").removeprefix("bytes=").partition("-")[0])
        if self.command == "GET":
            self.server.downloads.append(file.name)
            self.server.starts[file.name] = start
        headers = {"X-Repo-Commit": COMMIT, "ETag": f'"{hashlib.sha256(content).hexdigest()}"'}
        sent = len(content) // 2 - start if file.name == self.server.dropping else None
        self.reply(206 if start else 200, headers, content[start:], sent)

    def reply(self, status, headers, body=b"", sent=None):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[:sent])

    def log_message(self, *_):
        pass


class Hub(ThreadingHTTPServer):
    def __init__(self, scratch):
        super().__init__(("127.0.0.1", 0), Handler)
        self.scratch, self.folder = scratch, write_checkpoint(scratch / "served", shards=2).folder
        self.downloads, self.starts, self.gated, self.dropping = [], {}, False, None
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()

    def stop(self):
        self.shutdown()
        self.server_close()

    def run(self, *arguments):
        environment = {key: value for key, value in os.environ.items() if not key.startswith(("HF_", "HUGGING"))}
        environment |= {
            "HF_ENDPOINT": f"http://127.0.0.1:{self.server_port}",
            "HF_HOME": str(self.scratch / "home"),
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "no_proxy": "127.0.0.1",
        }
        return subprocess.run([sys.executable, *arguments], env=environment, capture_output=True, text=True)

    def convert(self, model="acme/tiny", setup=""):
        """Returns the error that was printed, if any."""
        # The client waits between its retries.
        script = f"import sys, time; time.sleep = id\n{setup}\nfrom turbo.convert.cli import main; sys.exit(main())"
        result = self.run("-c", script, model, self.scratch / "out")
        assert "Traceback" not in result.stderr
        assert (result.returncode == 0) == (self.scratch / "out").exists()
        return result.stderr.splitlines()[-1] if result.returncode else None


@pytest.fixture
def hub(tmp_path):
    hub = Hub(tmp_path)
    yield hub
    hub.stop()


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
    result = hub.run("-m", "turbo", *command.split(), "acme/tiny")
    assert (result.returncode, "does not fit" in result.stderr) == (code, code == 1), result.stderr
    assert "config.json" in hub.downloads
    assert not {FIRST, SECOND} & set(hub.downloads)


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


def test_an_unsupported_model_is_refused_before_its_weights_are_downloaded(hub):
    edit_json(hub.folder / "config.json", quantization_config={"quant_method": "bitsandbytes"})
    assert "bitsandbytes" in hub.convert()
    assert hub.downloads == ["config.json"]


def test_gated_unknown_and_unreachable_models_are_told_apart(hub):
    hub.gated = True
    assert "acme/tiny is gated: ask for access" in hub.convert()
    assert "acme/other is neither a folder nor a model on the hub" in hub.convert("acme/other")
    hub.stop()
    assert "cannot be reached" in hub.convert()


def test_a_full_disk_is_named(hub):
    setup = (
        "from huggingface_hub import file_download;"
        "file_download.http_get = lambda *_, **__: open('/dev/full', 'wb', 0).write(b'x')"
    )
    assert "the disk is full" in hub.convert(setup=setup)
    assert hub.convert() is None
