"""The front of two real servers, with no Ray: what clients see while replicas work, refuse, die and fall silent."""

import contextlib
import json
import re
import socket
from concurrent.futures import ThreadPoolExecutor

import anthropic
import openai
import pytest
from support.engines import is_idle, wait_until
from support.fronts import REPLICA_KEY, by_replica, fronting
from support.servers import MODEL, endless, read_raw, send_raw, serving

import turbo

HELLO = [{"role": "user", "content": "Hi"}]
STREAMS = {
    "/v1/chat/completions": {"messages": HELLO, "n": 2, "max_tokens": 5, "stream_options": {"include_usage": True}},
    "/v1/completions": {"prompt": "Hi", "max_tokens": 5},
    "/generate": {"prompt": "Hi", "max_tokens": 5},
    "/v1/messages": {"messages": HELLO, "max_tokens": 5},
    "/v1/responses": {"input": "Hi", "max_output_tokens": 5},
}


@pytest.fixture(scope="module")
def engines(long_winded):
    """Each runs one request at a time."""
    fields = {"device": "cpu", "max_batch_size": 1, "cache_tokens": 2**17, "threads": 1}
    with turbo.Engine(long_winded, **fields) as first, turbo.Engine(long_winded, **fields) as second:
        yield first, second


@pytest.fixture
def start(engines):
    """Starts a front, whose first request goes to replica 0. Its `servers` are clients of the replicas themselves."""
    with contextlib.ExitStack() as stack:

        def start(engines=engines, keys=(), **config):
            options = {"keys": [REPLICA_KEY], "defaults": {"ignore_eos": True, "temperature": 0}, **config}
            servers = [stack.enter_context(serving(engine, **options)) for engine in engines]
            for server in servers:
                server.headers["x-api-key"] = REPLICA_KEY
            client = stack.enter_context(fronting(*servers, keys=keys, **config))
            client.servers = servers
            return client

        yield start
    wait_until(lambda: all(map(is_idle, engines)))


@contextlib.contextmanager
def occupied(server):
    """Unknown to the front, so that its requests wait there."""
    path, body = endless(stream=True)
    with server.stream("POST", path, json=body):
        wait_until(lambda: server.service.engine.stats().running)
        yield


def die(front, number=0):
    front.cables[number].cut()


def fault(front, number=0):
    """It ends its requests with an error of its own, as after a device fault."""
    front.servers[number].service.stop()
    front.servers[number].service.stop()


def events_of(text):
    return [json.loads(line[6:]) for line in text.split("\n") if line.startswith("data: {")]


def anonymous(text):
    return re.sub(r'[0-9a-f]{24}|"created(_at)?":\d+', "", text)


@pytest.mark.parametrize(
    ("method", "path", "body"),
    [
        ("POST", "/v1/chat/completions", {"messages": HELLO, "max_tokens": 3, "logprobs": True}),
        ("POST", "/v1/chat/completions", {"messages": HELLO, "temperature": 9, "stream": True}),
        ("POST", "/v1/messages", {"messages": HELLO, "model": "other", "max_tokens": 3}),
        ("POST", "/v1/encode", {"input": "Hi" * 500}),
        ("POST", "/v1/messages", {"input": "Hi" * 5000}),
        ("POST", "/abort_request", {"abort_all": True}),
        *(("GET", path, None) for path in ("/", "/v1/models/tiny", "/terminate", "/generate", "/a%20b/%3F@c")),
        ("HEAD", "/", None),
        ("POST", "/health", None),
    ],
)
def test_answers_and_refusals_are_a_single_servers(start, method, path, body):
    def seen(client):
        response = client.request(method, path, json=body)
        headers = {name: value for name, value in response.headers.items() if name != "date"}
        return response.status_code, headers, anonymous(response.text)

    front = start(max_body_bytes=9999)
    assert seen(front) == seen(front.servers[1])


def test_the_front_alone_knows_the_keys_and_redirects_lead_back_to_it(start):
    front = start(keys=["client's"])
    offered = ("", REPLICA_KEY, "client's")
    assert [front.get("/v1/models", headers={"x-api-key": key}).status_code for key in offered] == [401, 401, 200]
    assert front.get("/health").json()["status"] == "healthy"
    assert front.post("/generate/", headers={"x-api-key": "client's"}).headers["location"] == "/generate"


def test_metrics_are_each_replicas_own_with_its_number(start):
    front = start()
    for prompt in ("a", "bcd"):
        front.ask("/v1/completions", prompt=prompt, max_tokens=1)
    assert by_replica(front, "lmdeploy:prompt_tokens_total") == {0: 1, 1: 3}
    own = {"turbo:replica_up", "turbo:replica_restarts_total", "turbo:request_retries_total"}
    assert front.metrics().keys() == front.servers[0].metrics().keys() | own
    described = [line for line in front.get("/metrics").text.splitlines() if line.startswith("# TYPE")]
    assert len(described) == len(set(described))


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_frees_its_pages_on_the_replica(start, engines, stream):
    front = start()
    with send_raw(front, *endless(stream=stream)):
        wait_until(lambda: engines[0].stats().pages_in_use)
    wait_until(lambda: is_idle(engines[0]) and not front.front.fleet.replicas[0].traffic.load)
    assert front.front.fleet.retries == 0


@pytest.mark.parametrize("end", [die, fault])
def test_an_unstreamed_request_is_answered_by_another_replica(start, engines, end):
    front, request = start(), {"prompt": "Hi", "max_tokens": 5}
    with occupied(front.servers[0]), send_raw(front, "/v1/completions", request) as connection:
        wait_until(lambda: engines[0].stats().waiting)
        end(front)
        status, text = read_raw(connection)
    assert (status, json.loads(text)["choices"]) == (200, front.servers[1].ask("/v1/completions", **request)["choices"])
    health = front.get("/health")
    assert (health.status_code, health.json()["status"]) == (200, "degraded")
    assert (by_replica(front, "turbo:replica_up"), front.metrics()["turbo:request_retries_total"]) == ({0: 0, 1: 1}, 1)


@pytest.mark.parametrize("end", [die, fault])
@pytest.mark.parametrize("path", STREAMS)
def test_a_stream_with_no_token_yet_goes_on_from_another_replica_as_one_stream(start, path, end, monkeypatch):
    monkeypatch.setattr("turbo.serve.exchange.KEEP_ALIVE_SECONDS", 0.01)
    front, body = start(), {**STREAMS[path], "stream": True}
    with occupied(front.servers[0]), front.stream("POST", path, json=body) as response:
        chunks, text = response.iter_text(), ""
        while path.startswith("/v1/") and path != "/v1/completions" and text.count("\n\n") < 4:
            text += next(chunks)  # the opening, and keep-alives
        end(front)
        text += "".join(chunks)

    events, alone = events_of(text), front.servers[1].events(path, **body)
    assert len(set(re.findall("[0-9a-f]{24}", text))) <= 1
    assert len(re.findall(r'"role":"assistant","content":""|"message_start"|"response.created"', text)) == (
        {"/v1/chat/completions": 2, "/v1/messages": 1, "/v1/responses": 1}.get(path, 0)
    )
    numbers = [event.pop("sequence_number") for event in events if "sequence_number" in event]
    assert numbers == list(range(len(numbers)))
    assert (events[-1].keys(), '"error":{' in text) == (alone[-1].keys() - {"sequence_number"}, False)
    assert front.front.fleet.retries == 1


@pytest.mark.parametrize("path", STREAMS)
def test_a_stream_that_has_begun_ends_with_the_error_event_of_its_api(start, engines, path):
    def shape(value):
        return {name: shape(inner) for name, inner in value.items()} if isinstance(value, dict) else type(value)

    front, endings = start(), []
    body = {**STREAMS[path], "stream": True, "max_tokens": 10**5, "max_output_tokens": 10**5}
    for client, end in ((front, die), (front.servers[1], lambda front: fault(front, 1))):
        with client.stream("POST", path, json=body) as response:
            chunks, text = response.iter_text(), ""
            while text.count("data: {") < 6:
                text += next(chunks)
            end(front)
            endings.append(text + "".join(chunks))

    relayed, single = (events_of(text)[-1] for text in endings)
    assert (shape(relayed), endings[0].endswith("[DONE]\n\n")) == (shape(single), endings[1].endswith("[DONE]\n\n"))
    assert "replica 0 was lost" in json.dumps(relayed)
    assert relayed.get("sequence_number") in (None, len(events_of(endings[0])) - 1)
    assert front.front.fleet.retries == 0


def test_the_official_clients_raise_for_a_lost_replica(start):
    front = start()
    options = {"api_key": "none", "max_retries": 0}
    request = {"model": MODEL, "messages": HELLO, "max_tokens": 10**5, "stream": True}
    with openai.OpenAI(base_url=f"{front.url}/v1", **options) as client, pytest.raises(openai.APIError, match="lost"):
        for chunk in client.chat.completions.create(**request):
            if chunk.choices[0].delta.content:
                die(front, 0)
    with anthropic.Anthropic(base_url=front.url, **options) as client, pytest.raises(anthropic.APIError, match="lost"):
        for event in client.messages.create(**request):
            if event.type == "content_block_delta":
                die(front, 1)


def test_a_silent_replica_is_given_up(start, engines, monkeypatch):
    front = start()
    with occupied(front.servers[0]), send_raw(front, "/v1/completions", {"prompt": "Hi", "max_tokens": 1}) as waiting:
        wait_until(lambda: engines[0].stats().waiting)
        monkeypatch.setattr("turbo.serve.replicas.fleet.ANSWER_SECONDS", 0.5)
        monkeypatch.setattr("turbo.serve.replicas.fleet._PROBE_SECONDS", 0.01)
        front.cables[0].fall_silent()
        assert read_raw(waiting)[0] == 200
    assert front.get("/health").json()["replicas"][0]["message"] == "it does not answer"


def test_with_no_replica_up_a_request_waits_for_the_replacement(start, engines, monkeypatch):
    front = start(engines[:1])
    die(front)
    wait_until(lambda: front.get("/health").status_code == 503)
    with ThreadPoolExecutor() as threads:
        waiting = threads.submit(front.ask, "/v1/completions", prompt="Hi", max_tokens=2)
        wait_until(lambda: front.front._relays)
        front.cables[0].plug_in()
        assert waiting.result()["usage"]["completion_tokens"] == 2
    assert by_replica(front, "turbo:replica_restarts_total") == {0: 1}

    monkeypatch.setattr("turbo.serve.replicas.relay._PATIENCE_SECONDS", 0.01)
    die(front)
    wait_until(lambda: front.get("/health").status_code == 503)
    refusal = front.post("/v1/messages", json={})
    assert (refusal.status_code, refusal.headers["retry-after"]) == (503, "1")
    assert refusal.json()["error"] == {"type": "overloaded_error", "message": "no replica is up"}


def test_a_request_is_given_up_after_three_replicas_have_died_under_it(start, engines):
    front = start(engines[:1])
    with send_raw(front, *endless()) as connection:
        for _ in range(3):
            wait_until(lambda: engines[0].stats().running)
            die(front)
            wait_until(lambda: is_idle(engines[0]) and not front.front.fleet.up)
            front.cables[0].plug_in()
        status, text = read_raw(connection)
    assert (status, "was lost" in text) == (503, True)


def test_a_full_queue_sends_a_request_to_another_replica_and_then_refuses_it(start):
    front, request = start(max_queued_requests=1), {"prompt": "Hi", "max_tokens": 1, "n": 2}
    with occupied(front.servers[0]):
        front.ask("/v1/completions", **request)
        with occupied(front.servers[1]):
            relayed, single = (client.post("/v1/completions", json=request) for client in (front, front.servers[1]))
    assert (relayed.status_code, relayed.headers["retry-after"], relayed.text) == (503, "1", single.text)


def test_a_prompt_that_is_too_long_for_one_replica_goes_to_a_longer_one(start, engines, cpu_engine):
    front = start([cpu_engine, engines[0]])
    assert front.ask("/v1/completions", prompt="a" * 600, max_tokens=1)["usage"]["prompt_tokens"] == 600
    refusal = front.post("/v1/completions", json={"prompt": "b" * 2**17}).json()["error"]
    assert (refusal["code"], "allows 131072" in refusal["message"]) == ("context_length_exceeded", True)


@pytest.fixture
def ever_longer(long_winded):
    fields = {"device": "cpu", "threads": 1, "max_batch_size": 1, "cache_tokens": 4096}
    with contextlib.ExitStack() as stack:
        sizes = (64, 128, 192, 2048)
        yield [stack.enter_context(turbo.Engine(long_winded, session_len=size, **fields)) for size in sizes]


def test_refusals_do_not_use_up_a_requests_attempts(ever_longer, start):
    assert start(ever_longer).ask("/v1/completions", prompt=[5] * 500, max_tokens=1)["usage"]["prompt_tokens"] == 500


def test_a_method_in_lower_case_is_not_relayed(start):
    url = start().base_url
    with socket.create_connection((url.host, url.port), 60) as connection:
        connection.sendall(b"get /metrics HTTP/1.1\r\nhost: x\r\n\r\n")
        assert connection.recv(100).startswith(b"HTTP/1.1 405")


def test_sessions_are_unique_and_can_be_aborted_across_replicas(start, engines):
    front = start(enable_abort_handling=True)
    with send_raw(front, *endless(session_id=1)) as first:
        wait_until(lambda: engines[0].stats().running)
        with send_raw(front, *endless(session_id=2)) as second:
            wait_until(lambda: engines[1].stats().running)
            assert front.post("/generate", json={"prompt": "Hi", "session_id": 2}).status_code == 409
            aborts = [{"session_id": 3}, {"session_id": 2}, {"abort_all": True}]
            assert [front.post("/abort_request", json=body).status_code for body in aborts] == [400, 200, 200]
            assert all('"finish_reason":"abort"' in read_raw(connection)[1] for connection in (first, second))


def test_stopping_ends_what_is_still_open_with_an_error(start, engines):
    front = start(allow_terminate_by_client=True, shutdown_timeout=0.1)
    with send_raw(front, *endless()) as whole, send_raw(front, *endless(stream=True)) as streamed:
        wait_until(lambda: all(engine.stats().running for engine in engines))
        assert front.get("/terminate").status_code == 200
        answers = [read_raw(whole), read_raw(streamed)]
    assert [(status, "shut down" in text) for status, text in answers] == [(503, True), (200, True)]
