"""`turbo serve --replicas` on a real Ray, all on loopback. Each start takes seconds, so each test checks much."""

import contextlib
import ipaddress
import json
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import pytest
from support.engines import python, wait_until
from support.fronts import by_replica, chat_hit_rate
from support.servers import command, endless, read_raw, send_raw, serving

import turbo
from turbo.cli import main

SMALL = ("--device", "cpu", "--cache-tokens", "131072")
PATIENCE = 600
TWO_NODES = """
    import os, sys, tempfile
    from turbo.serve.replicas.isolation import import_ray

    import_ray(local=True)
    from turbo.serve.replicas.cluster import local_node
    from turbo.serve.replicas.placement import Machine

    one_core = Machine("", 1, 0)
    with tempfile.TemporaryDirectory(dir="/tmp") as folder, local_node(one_core, folder) as head:
        with local_node(one_core, folder, head):
            print(head, os.environ["RAY_AUTH_TOKEN"], flush=True)
            sys.stdin.read()
"""


def family(pid):
    """The command line of a process and of each of its living descendants, by id."""
    rows = subprocess.run(["ps", "-ewwo", "pid=,ppid=,stat=,args="], capture_output=True, text=True, check=True).stdout
    table = [row.split(None, 3) for row in rows.splitlines()]
    found = {}
    while new := {
        int(own): line
        for own, parent, state, line in table
        if int(own) not in found and state[0] != "Z" and (int(own) == pid or int(parent) in found)
    }:
        found |= new
    return found


def addresses(pids):
    """Where those processes listen, and whom they are connected to."""
    rows = subprocess.run(["ss", "-Hatunp"], capture_output=True, text=True, check=True).stdout.splitlines()
    own = [row.split() for row in rows if pids & set(map(int, re.findall(r"pid=(\d+)", row)))]
    ends = (row[4] if row[1] in ("LISTEN", "UNCONN") else row[5] for row in own)
    return [end.rpartition(":")[0].strip("[]").removeprefix("::ffff:").replace("*", "::") for end in ends]


def processes(server, number):
    """Those that a replica has had."""
    return [int(pid) for pid in re.findall(rf"replica {number} is up: process (\d+)", server.log())]


def sleepily(condition):
    """For a condition that is costly to test."""
    wait_until(condition, PATIENCE, pause=0.2)


@pytest.fixture(scope="module")
def cluster():
    """Two nodes of one CPU each."""
    with subprocess.Popen(python(TWO_NODES), stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as nodes:
        nodes.address, token = nodes.stdout.readline().split()
        nodes.env = os.environ | {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": token}
        yield nodes


def serve_processes(cluster):
    return [line for line in family(cluster.pid).values() if "ray::" in line and not re.search("Agent|IDLE", line)]


def test_two_nodes_keep_their_prefixes_and_lose_no_request_with_a_replica(cluster, long_winded, tmp_path):
    request = {"prompt": "Hi", "max_tokens": 100, "ignore_eos": True, "temperature": 0}
    with turbo.Engine(long_winded, device="cpu", cache_tokens=2**17, threads=1) as engine, serving(engine) as single:
        best_rate, expected = chat_hit_rate(single), single.ask("/v1/completions", **request)["choices"]

    flags = (*SMALL, "--replicas", "2", "--ray-address", cluster.address)
    with command(tmp_path / "log", long_winded, *flags, env=cluster.env) as server:
        raylets = [pid for pid, line in family(cluster.pid).items() if "raylet/raylet " in line]
        assert [sum(processes(server, number)[0] in family(pid) for number in (0, 1)) for pid in raylets] == [1, 1]

        rate = chat_hit_rate(server)
        print(f"prefix hit rate: {rate:.3f} with two replicas, and {best_rate:.3f} with one")
        assert rate >= 0.9 * best_rate > 0.5
        assert min(by_replica(server, "lmdeploy:num_requests_succeeded").values()) >= 6  # a conversation

        answers, enough = [], threading.Event()

        def keep_asking():
            while not enough.is_set():
                answers.append(server.ask("/v1/completions", **request)["choices"])

        with ThreadPoolExecutor(6) as threads, contextlib.ExitStack() as stack:
            stack.callback(enough.set)
            clients = [threads.submit(keep_asking) for _ in range(6)]
            sleepily(lambda: answers and by_replica(server, "lmdeploy:num_requests_running").get(0))
            os.kill(processes(server, 0)[0], signal.SIGKILL)
            before = len(answers)
            wait_until(lambda: len(answers) > before + 12 or any(client.done() for client in clients), PATIENCE)
        assert [client.exception() for client in clients] == [None] * 6
        assert answers == [expected] * len(answers)
        assert server.metrics()["turbo:request_retries_total"] > 0

        sleepily(lambda: len(processes(server, 0)) == 2)
        assert server.get("/health").json()["status"] == "healthy"
        assert server.ask("/v1/completions", **request)["choices"] == expected
        server.ask("/v1/completions", prompt="Another", max_tokens=1)
        assert by_replica(server, "lmdeploy:num_requests_succeeded")[0] > 0
        assert by_replica(server, "turbo:replica_restarts_total") == {0: 1, 1: 0}

        server.process.terminate()
        assert server.process.wait(PATIENCE) == 0
        assert all(line.startswith("turbo: ") for line in server.log().splitlines()), server.log()
    sleepily(lambda: not serve_processes(cluster))


def test_a_model_that_cannot_load_ends_the_command_and_leaves_the_cluster_empty(cluster, tmp_path):
    words = ["serve", tmp_path, *SMALL, "--port", "0", "--ray-address", cluster.address]
    ended = subprocess.run(
        [sys.executable, "-m", "turbo", *words], env=cluster.env, capture_output=True, text=True, timeout=PATIENCE
    )
    assert ended.returncode == 1
    assert re.fullmatch(r"turbo: error: replica 0 cannot start: .*config\.json.*\n", ended.stderr), ended.stderr
    sleepily(lambda: not serve_processes(cluster))


def test_a_local_ray_keeps_to_loopback_replaces_a_hung_engine_and_leaves_nothing(long_winded, tmp_path):
    """Attention over the long prompt, in chunks as large as they may be, makes steps of many seconds."""
    flags = (*SMALL, "--threads", "1", "--step-timeout", "2", "--max-prefill-token-num", "65536", "--replicas", "1")
    flags += ("--api-keys", "SECRET-1", "--log-level", "DEBUG", "--shutdown-timeout", str(PATIENCE))
    with (
        tempfile.TemporaryDirectory(dir="/tmp") as temp,
        command(
            tmp_path / "log", long_winded, *flags, env=os.environ | {"TMPDIR": temp, "TURBO_API_KEYS": "SECRET-2"}
        ) as server,
    ):
        key = {"x-api-key": "SECRET-2"}
        assert [server.get("/v1/models", headers=headers).status_code for headers in ({}, key)] == [401, 200]
        server.headers.update(key)
        members = family(server.process.pid)
        assert processes(server, 0)[0] in members
        assert os.getpriority(os.PRIO_PROCESS, processes(server, 0)[0]) == os.getpriority(os.PRIO_PROCESS, 0)
        assert not any("dashboard.py" in line for line in members.values())  # which would ask metadata servers
        found = addresses(set(members))
        assert len(found) > len(members)
        assert [address for address in found if not ipaddress.ip_address(address).is_loopback] == []

        with send_raw(server, "/v1/completions", {"prompt": [1] * 130_000, "max_tokens": 1}, key):
            sleepily(lambda: server.get("/health").status_code == 503)
        sleepily(lambda: len(processes(server, 0)) == 2)
        assert re.search("replica 0.*step_timeout", server.log())

        written = [file.read_bytes() for file in Path(temp).rglob("*") if file.is_file()]
        assert written
        assert not any(b"SECRET" in data for data in written)
        members = family(server.process.pid)
        with send_raw(server, *endless(max_tokens=1000), key) as open_request:
            wait_until(lambda: any(server.metrics()[f"lmdeploy:num_requests_{it}"] for it in ("running", "succeeded")))
            server.process.terminate()
            assert json.loads(read_raw(open_request)[1])["usage"]["completion_tokens"] == 1000
        assert server.process.wait(PATIENCE) == 0
        assert ("SECRET" in server.log(), "Traceback" in server.log(), list(Path(temp).iterdir())) == (False, False, [])
    sleepily(lambda: not any(map(family, members)))


@pytest.fixture
def refusal(capsys):
    """The error of a command line that never gets as far as to start Ray."""

    def run(*flags):
        with mock.patch.dict(os.environ), mock.patch("signal.signal"):
            assert main(["serve", "./no-such-model", "--port", "0", *flags]) == 1
        return capsys.readouterr().err

    return run


@pytest.mark.filterwarnings("ignore::DeprecationWarning:ray")
def test_what_is_wrong_with_the_command_is_found_before_ray_starts(refusal):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        port = closed.getsockname()[1]
        assert f"cannot reach Ray at 127.0.0.1:{port}: Connection refused" in refusal(f"--ray-address=127.0.0.1:{port}")
        assert "already in use" in refusal("--replicas", "2", "--port", str(port), "--ray-address", "")
    for address in ("", "127.0.0.1", "ray://127.0.0.1:10001"):
        assert "must be the head's HOST:PORT" in refusal("--ray-address", address)
    with mock.patch.dict(sys.modules, {"ray": None, "ray._private.node": None}):
        assert "its extra `ray`" in refusal("--replicas", "2")
    with (
        mock.patch("turbo.serve.replicas.placement.choose_cards", return_value=["a card"]),
        mock.patch("turbo._core.find_cards", return_value=mock.Mock(cards=["a card"] * 3)),
    ):
        assert "room for 1: this machine has 3 free" in refusal("--replicas", "2", "--tp", "2")
