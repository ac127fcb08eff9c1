"""Servers on loopback for tests: on a thread of this process, or as the command itself."""

import asyncio
import contextlib
import http.client
import json
import re
import socket
import subprocess
import sys
import threading
from pathlib import Path
from unittest import mock

import httpx
import numpy as np
from prometheus_client.parser import text_string_to_metric_families
from support.checkpoints import END_OF_TURN
from support.engines import wait_until

from turbo._request import Order
from turbo.serve.app import Access, make_app
from turbo.serve.listener import reserve_port
from turbo.serve.server import serve
from turbo.serve.service import Service
from turbo.serve.settings import ServerConfig

MODEL = "tiny"


class Client(httpx.Client):
    def __init__(self, url, **options):
        super().__init__(base_url=url, timeout=120, trust_env=False, **options)
        self.url = url
        self.address = (self.base_url.host, self.base_url.port)

    def ask(self, path, **body):
        """The answer to a request that must succeed."""
        response = self.post(path, json=body)
        assert response.status_code == 200, response.text
        return response.json()

    def events(self, path, **body):
        """The JSON of each event of a streamed answer."""
        response = self.post(path, json={**body, "stream": True})
        assert response.status_code == 200, response.text
        lines = [line.removeprefix("data: ") for line in response.text.splitlines() if line.startswith("data: ")]
        return [json.loads(line) for line in lines if line != "[DONE]"]

    def samples(self):
        families = text_string_to_metric_families(self.get("/metrics").text)
        return [sample for family in families for sample in family.samples]

    def metrics(self):
        """Each sample by name, summed over its labels."""
        totals = {}
        for sample in self.samples():
            totals[sample.name] = totals.get(sample.name, 0) + sample.value
        return totals

    def wait_until_idle(self):
        busy = ("num_requests_running", "num_requests_waiting", "num_api_requests_waiting", "gpu_cache_usage_perc")
        wait_until(lambda: (now := self.metrics()) and not any(now[f"lmdeploy:{name}"] for name in busy))


@contextlib.contextmanager
def hosting(main):
    """Runs `main(client, run)` on a thread, and yields the Client once `run(host, app)` listens on a free port."""
    hosts = []

    async def run(host, app):
        async def announce():
            hosts.append(host)

        await serve(host, app, listener, None, announce)

    with reserve_port("127.0.0.1", 0) as listener, Client(f"http://127.0.0.1:{listener.getsockname()[1]}") as client:
        thread = threading.Thread(target=asyncio.run, args=[main(client, run)], daemon=True)
        thread.start()
        wait_until(lambda: hosts or not thread.is_alive())
        (host,) = hosts
        try:
            yield client
        finally:
            host.stop()
            host.stop()
            thread.join()


def serving(engine, *, keys=(), origins=(), defaults=None, **config):
    """Yields a Client, whose `service` is the server's. `config` holds ServerConfig's fields."""

    async def main(client, run):
        client.service = service = Service(engine, ServerConfig(**config), MODEL, defaults or {})
        with contextlib.closing(service):
            await run(service, make_app(service, Access(keys, origins)))

    return hosting(main)


@contextlib.contextmanager
def command(log, *arguments, program=("-m", "turbo"), **options):
    """Runs `turbo serve` on a free port. Yields a Client, with the `process` and a function that reads its `log`."""
    words = [
        sys.executable,
        *program,
        "serve",
        *map(str, arguments),
        "--server-name",
        "127.0.0.1",
        "--server-port",
        "0",
    ]
    with Path(log).open("w") as file, subprocess.Popen(words, stdout=file, stderr=file, **options) as process:
        try:
            wait_until(lambda: "turbo: serving" in log.read_text() or process.poll() is not None, 600, pause=0.05)
            announced = re.search(r"turbo: serving .* at (\S+)", log.read_text())
            assert announced, log.read_text()
            with Client(announced[1], verify=False) as client:
                client.process, client.log = process, log.read_text
                yield client
        finally:
            process.kill()


@contextlib.contextmanager
def saying(engine, text):
    """Makes the model answer every request with `text` and an end of turn, by allowing it one token at a time.

    Yields a list of the requests' prompts, as text.
    """
    tokenizer, make_jobs, prompts = engine._runtime.tokenizer, Order.jobs, []

    class Script:
        def __init__(self):
            self.tokens = [*tokenizer.encode(text, add_bos=False), END_OF_TURN]

        def mask(self):
            words = np.zeros(tokenizer.token_limit // 32 + 1, np.uint32)
            words[self.tokens[0] // 32] = 1 << self.tokens[0] % 32
            return words

        def advance(self, token):
            self.tokens = self.tokens[1:] or self.tokens

    def scripted(order, *arguments):
        jobs = make_jobs(order, *arguments)
        prompts.extend(b"".join(map(tokenizer.spell, job.request.prompt)).decode() for job in jobs)
        return [job._replace(guide=Script()) for job in jobs]

    with mock.patch.object(Order, "jobs", scripted):
        yield prompts


def endless(path="/v1/completions", **fields):
    """The path and body of a request that goes on until it is stopped."""
    prompt = {"messages": [{"role": "user", "content": "Hi"}]} if "chat" in path else {"prompt": "Hi"}
    return path, {**prompt, "ignore_eos": True, "temperature": 0, **fields}


def send_raw(client, path, body, headers=()):
    """Sends a request on a connection of its own, and returns the socket with nothing read."""
    data = json.dumps(body).encode()
    connection = socket.create_connection(client.address, timeout=60)
    headers = {"host": "x", "content-type": "application/json", "content-length": len(data), **dict(headers)}
    head = "\r\n".join([f"POST {path} HTTP/1.1", *(f"{name}: {value}" for name, value in headers.items()), "", ""])
    connection.sendall(head.encode() + data)
    return connection


def read_raw(connection):
    """The status and text of the answer on a socket."""
    response = http.client.HTTPResponse(connection)
    response.begin()
    return response.status, response.read().decode()
