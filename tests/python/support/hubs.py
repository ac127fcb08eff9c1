"""Mock hubs on loopback. Their clients read settings at import, so each run against one is a process."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

from support.checkpoints import write_checkpoint

COMMIT = "c0" * 20
FIRST, SECOND = (f"model-0000{number}-of-00002.safetensors" for number in (1, 2))

# Runs `turbo`, and ends the process before it can look up or call anything but the mock.
_CONFINED = """
import os, sys, time
def confine(event, arguments):
    address = {{"socket.connect": arguments[1:], "socket.getaddrinfo": (arguments[:2],)}}.get(event)
    if address and tuple(address[0]) != ("127.0.0.1", {port}):
        print("Traceback: stopped on the way to", address, file=sys.stderr, flush=True)
        os._exit(3)
sys.addaudithook(confine)
time.sleep = id  # the clients wait between their retries
{setup}
from turbo.cli import main
sys.exit(main())
"""


def _sha256(file):
    return hashlib.sha256(file.read_bytes()).hexdigest()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        url = urlsplit(self.path)
        self.server.paths.append(url.path)
        self.server.answer(self, url.path, {key: value for key, (value,) in parse_qs(url.query).items()})

    do_HEAD = do_GET

    def send_file(self, file, headers):
        content = file.read_bytes()
        start = int(self.headers.get("Range", "bytes=0-").removeprefix("bytes=").partition("-")[0])
        if self.command == "GET":
            self.server.downloads.append(file.name)
            self.server.starts[file.name] = start
        if start:
            headers = headers | {"Content-Range": f"bytes {start}-{len(content) - 1}/{len(content)}"}
        sent = len(content) // 2 - start if file.name == self.server.dropping else None
        self.reply(206 if start else 200, headers, content[start:], sent)

    def send_json(self, status, value):
        self.reply(status, {"Content-Type": "application/json"}, json.dumps(value).encode())

    def reply(self, status, headers, body=b"", sent=None):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[:sent])

    def log_message(self, *_):
        pass


class _Hub(ThreadingHTTPServer):
    """Serves `folder` as acme/tiny. It sends only half of the file that `dropping` names."""

    def __init__(self, scratch):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.scratch, self.folder = scratch, write_checkpoint(scratch / "served", shards=2).folder
        self.paths, self.downloads, self.starts, self.gated, self.dropping = [], [], {}, False, None
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()

    def stop(self):
        self.shutdown()
        self.server_close()

    def turbo(self, *arguments, setup="", **variables):
        theirs = ("HF_", "HUGGING", "MODELSCOPE_", "INTRA_CLOUD", "INTER_CLOUD", "LMDEPLOY_")
        environment = {key: value for key, value in os.environ.items() if not key.startswith(theirs)}
        environment |= {"no_proxy": "127.0.0.1"} | self.variables() | variables
        command = [sys.executable, "-c", _CONFINED.format(port=self.server_port, setup=setup), *arguments]
        result = subprocess.run(command, env=environment, capture_output=True, text=True)
        assert "Traceback" not in result.stderr, result.stderr
        return result

    def convert(self, model="acme/tiny", *flags, **options):
        """Into `out`. Returns the error that was printed, if any."""
        result = self.turbo("convert", model, self.scratch / "out", *flags, **options)
        assert result.returncode or (self.scratch / "out").exists()
        return result.stderr.splitlines()[-1] if result.returncode else None


class Mirror(_Hub):
    """Hugging Face's routes, under a path as in a company's proxy. It passes on the hub's offers of Xet."""

    def variables(self):
        home = str(self.scratch / "home")
        return {"HF_ENDPOINT": f"{self.url}/mirror/", "HF_HOME": home, "HF_HUB_DISABLE_TELEMETRY": "1"}

    def answer(self, handler, path, _):
        file = self.folder / path.rpartition("/")[2]
        if path.startswith("/mirror/api/models/acme/tiny"):
            siblings = [{"rfilename": file.name} for file in self.folder.iterdir()]
            handler.send_json(200, {"id": "acme/tiny", "sha": COMMIT, "siblings": siblings})
        elif not path.startswith("/mirror/acme/tiny/resolve/"):
            handler.reply(401, {"X-Error-Code": "RepoNotFound"})
        elif self.gated:
            handler.reply(403, {"X-Error-Code": "GatedRepo"})
        elif not file.exists():
            handler.reply(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": COMMIT})
        else:
            headers = {"X-Repo-Commit": COMMIT, "ETag": f'"{_sha256(file)}"'}
            if file.name in (FIRST, SECOND, "tokenizer.json"):
                headers |= {"X-Xet-Hash": _sha256(file), "X-Xet-Refresh-Route": f"{self.url}/xet"}
            handler.send_file(file, headers)


class ModelScope(_Hub):
    def variables(self):
        return {
            "LMDEPLOY_USE_MODELSCOPE": "True",
            "MODELSCOPE_ENDPOINT": self.url,
            "MODELSCOPE_HOME": str(self.scratch / "home"),
            "MODELSCOPE_CACHE": str(self.scratch / "cache"),
            "MODELSCOPE_REPO_TREE_PAGE_MAX_ATTEMPTS": "1",
            "MODELSCOPE_DOWNLOAD_MAX_RETRIES": "0",
        }

    def answer(self, handler, path, query):
        route = path.removeprefix("/api/v1/models/acme/tiny/")
        if route not in ("repo", "repo/files") or query["Revision"] not in ("master", "v1"):
            handler.send_json(404, {"Code": 404, "Message": "not found"})
        elif self.gated:
            handler.send_json(403, {"Code": 403, "Message": "forbidden"})
        elif route == "repo":
            handler.send_file(self.folder / query["FilePath"], {})
        else:
            files = [
                {"Path": file.name, "Type": "blob", "Size": file.stat().st_size, "Sha256": _sha256(file)}
                for file in self.folder.iterdir()
            ]
            handler.send_json(200, {"Code": 200, "Data": {"Files": files}})
