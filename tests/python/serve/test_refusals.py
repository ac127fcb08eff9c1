"""Malformed requests, limits and keys."""

import contextlib
import json
import logging
import math
import os
import socket

import pytest
import schemathesis
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from hypothesis.errors import Unsatisfiable
from schemathesis.core.control import SkipTest
from support.checkpoints import END_OF_TURN
from support.engines import wait_until
from support.servers import endless, read_raw, send_raw, serving

from turbo.serve.door import check_structure
from turbo.serve.errors import ApiError
from turbo.serve.settings import MAX_JSON_DEPTH, MAX_JSON_NODES, MAX_JSON_VALUES

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
HELLO = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 2}
EXAMPLES = int(os.environ.get("TURBO_FUZZ_EXAMPLES", 15))  # for each route, valid and not
JSON = {"content-type": "application/json"}


def refusal(response):
    """The status and message, from a body that has both OpenAI's and LMDeploy's form."""
    body = response.json()
    assert (body["object"], body["code"]) == ("error", response.status_code)
    assert [body["error"][name] for name in ("message", "type", "param")] == [
        body[name] for name in ("message", "type", "param")
    ]
    return response.status_code, body["message"]


@pytest.mark.parametrize(
    ("path", "fields", "named"),
    [
        (CHAT, {"messages": []}, "messages must not be empty"),
        (CHAT, {"messages": 5}, "messages: "),
        (CHAT, {"messages": [{"role": "user", "content": "a"}, 5]}, "messages[1]: "),
        (CHAT, {"messages": [{"role": "king", "content": "a"}]}, "messages[0].role"),
        (CHAT, {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "messages[0].content[0]"),
        (CHAT, {"input_ids": [1]}, "input_ids"),
        (CHAT, {"temperature": 2.1}, "temperature: "),
        (CHAT, {"temperature": float("nan")}, "temperature: "),
        (CHAT, {"top_p": 0}, "top_p: "),
        (CHAT, {"top_k": -1}, "top_k: "),
        (CHAT, {"min_p": 2}, "min_p: "),
        (CHAT, {"max_tokens": 0}, "max_tokens: "),
        (CHAT, {"min_new_tokens": -1}, "min_new_tokens: "),
        (CHAT, {"repetition_penalty": 0}, "repetition_penalty"),
        (CHAT, {"n": 129}, "n: Input should be less than or equal to 128"),
        (CHAT, {"seed": 2**64}, "seed: "),
        (CHAT, {"stop": ["x"] * 65}, "64"),
        (CHAT, {"stop": "x" * 1001}, "stop: String should have at most 1000"),
        (CHAT, {"logprobs": True, "top_logprobs": 21}, "top_logprobs: "),
        (CHAT, {"logit_bias": {"999999": 1}}, "logit_bias"),
        (CHAT, {"logit_bias": {"x": 1}}, "logit_bias"),
        (CHAT, {"logit_bias": {"1" * 5000: 1}}, "logit_bias must be a dict from token ids"),
        (CHAT, {"min_new_tokens": 1, "stop_token_ids": list(range(END_OF_TURN + 1))}, "stop_token_ids with min_new"),
        (CHAT, {"stream_options": {"include_usage": []}}, "stream_options.include_usage: "),
        (CHAT, {"tool_choice": "required"}, "tool_choice"),
        (CHAT, {"response_format": {"type": "yaml"}}, "response_format"),
        (CHAT, {"response_format": {"type": "regex_schema", "regex_schema": "("}}, "response_format"),
        (TEXT, {}, "prompt: Field required"),
        (TEXT, {"prompt": ""}, "prompt is empty"),
        (TEXT, {"prompt": []}, "prompt is empty"),
        (TEXT, {"prompt": [[1], [-1]]}, "prompt[1][0]: "),
        (TEXT, {"prompt": [99999]}, "token id 99999"),
        (TEXT, {"prompt": ["a"] * 9, "n": 128}, "limit of 1024"),
        (TEXT, {"prompt": "a", "best_of": 2}, "best_of"),
        (TEXT, {"prompt": "a", "suffix": "b"}, "suffix"),
        ("/generate", {}, "prompt or input_ids"),
        ("/generate", {"prompt": "a", "top_logprobs_num": 1}, "top_logprobs_num needs return_logprob"),
        ("/generate", {"prompt": "a", "logprob_start_len": 0}, "logprob_start_len"),
        ("/get_ppl", {"input": "a" * 513}, "too long"),
        ("/get_ppl", {"input": "a"}, "at least 2 tokens"),
    ],
)
def test_a_bad_field_is_named(server, path, fields, named):
    status, message = refusal(server.post(path, content=json.dumps({**HELLO, **fields}), headers=JSON))
    assert status == 400
    assert named in message


@pytest.mark.parametrize(
    ("body", "status", "named"),
    [
        (b"", 400, "must be a JSON object"),
        (b"[]", 400, "must be a JSON object"),
        (b'{"prompt": ', 400, "not valid JSON"),
        (b'{"prompt": "\xff"}', 400, "utf-8"),
        ('{"prompt": "a"}'.encode("utf-16"), 400, "UTF-8"),
        (b'{"seed": ' + b"9" * 5000 + b"}", 400, "digits"),
        (b"[" * 100_000, 400, "limit of 128 levels"),
        (b"[" + b"0," * MAX_JSON_VALUES + b"0]", 413, f"limit of {MAX_JSON_VALUES} values"),
        (b"[" + b"[]," * MAX_JSON_NODES + b"0]", 413, f"limit of {MAX_JSON_NODES} objects"),
        (b"{" + b'"":0,' * MAX_JSON_NODES + b'"":0}', 413, f"limit of {MAX_JSON_NODES} objects"),
    ],
    ids=range(10),
)
def test_a_bad_body_is_explained(server, body, status, named):
    found, message = refusal(server.post(TEXT, content=body, headers=JSON))
    assert (found, named in message) == (status, True), message


BAD_SCHEMA = {"type": "json_schema", "schema": {"type": "none-such"}}


@pytest.mark.parametrize(
    ("path", "fields", "param"),
    [
        (CHAT, {"messages": [{"role": "king", "content": "a"}]}, "messages[0].role"),
        (CHAT, {"tools": [{"function": {"name": ""}}]}, "tools[0].function.name"),
        (CHAT, {"response_format": {"type": "json_schema", "json_schema": BAD_SCHEMA}}, "response_format"),
        ("/v1/responses", {"input": "a", "text": {"format": BAD_SCHEMA}}, "text.format"),
        ("/v1/messages", {"output_config": {"format": BAD_SCHEMA}}, "output_config.format"),
        ("/v1/messages", {"output_format": BAD_SCHEMA}, "output_format"),
    ],
)
def test_the_engines_refusals_name_the_field_as_the_client_does(server, path, fields, param):
    body = server.post(path, json={**HELLO, **fields}).json()
    assert (body["code"], body["param"], body["message"].split()[0]) == (400, param, param)


def test_a_format_that_fails_midway_is_the_requests_fault(server):
    (token,) = server.ask("/v1/encode", input="x")["input_ids"]
    for pattern, bias, cause in (
        ("x", -math.inf, "every token is banned"),
        ("x{100}" + "a?" * 4990, 0, "grammar failed"),
    ):
        body = {"prompt": "a", "response_format": {"type": "regex", "regex": pattern}, "logit_bias": {token: bias}}
        status, message = refusal(server.post(TEXT, content=json.dumps(body), headers=JSON))
        assert (status, cause in message) == (400, True)


def test_routes_that_no_context_bounds_never_tokenise_a_huge_text_whole(server, cpu_engine, monkeypatch):
    for module in ("service", "routes.lmdeploy"):
        monkeypatch.setattr(f"turbo.serve.{module}.MAX_ENCODED_TOKENS", 1000)
    monkeypatch.setattr("turbo.serve.routes.lmdeploy.MAX_ENCODED_TEXTS", 3)
    tokenizer, lengths, huge = cpu_engine._runtime.tokenizer, [], "a" * 2**20
    encode = tokenizer.encode
    monkeypatch.setattr(tokenizer, "encode", lambda text, **how: lengths.append(len(text)) or encode(text, **how))

    counted = server.ask("/v1/messages/count_tokens", messages=[{"role": "user", "content": huge}])
    assert counted["input_tokens"] == pytest.approx(len(huge), rel=0.01)
    assert "too long" in refusal(server.post("/get_ppl", json={"input": huge}))[1]
    for texts, limit in ((huge, "1000 tokens"), (["a" * 600] * 2, "1000 tokens"), (["a"] * 4, "3 texts")):
        assert refusal(server.post("/v1/encode", json={"input": texts})) == (413, f"input is over the limit of {limit}")
    assert max(lengths) < len(huge) // 4
    assert server.ask("/v1/encode", input=["a" * 500] * 2)["length"] == [500, 500]


def test_a_text_whose_logits_are_too_large_is_not_scored(server, cpu_engine, monkeypatch):
    monkeypatch.setattr("turbo.serve.scoring.MAX_LOGITS_BYTES", cpu_engine.logits([1] * 9).nbytes)
    server.ask("/get_ppl", input=[1] * 9)
    status, message = refusal(server.post("/get_ppl", json={"input": [1] * 10}))
    assert (status, "10 tokens, over the limit of 9" in message) == (413, True)


def test_what_turbomind_ignores_is_ignored(server):
    greedy = {**HELLO, "temperature": 0}
    extras = {"top_logprobs": 2, "repetition_ngram_size": 1, "repetition_ngram_threshold": 1}
    assert server.ask(CHAT, **greedy, **extras)["choices"] == server.ask(CHAT, **greedy)["choices"]
    assert server.get("/v1/models/").json() == server.get("/v1/models").json()


def test_wrong_routes_methods_and_types(server):
    assert refusal(server.get("/nowhere"))[0] == 404
    assert refusal(server.get(CHAT))[0] == 405
    assert refusal(server.post(CHAT, data={"a": "b"}))[0] == 415


def test_odd_but_valid_requests_are_answered(server):
    body = {**HELLO, "messages": [{"role": "user", "content": "\ud83d [[[" * 50}], "n": None, "unknown": {"a": 1}}
    response = server.post(CHAT, content=b"\xef\xbb\xbf" + json.dumps(body).encode(), headers=JSON)
    assert response.status_code == 200, response.text


def depth(value):
    inner = value.values() if isinstance(value, dict) else value
    return 1 + max(map(depth, inner), default=0) if isinstance(value, dict | list) else 0


TRICKY = st.text('[]{}"\\,:a', max_size=6)


@settings(max_examples=100, derandomize=True, database=None, deadline=None)
@given(st.recursive(TRICKY, lambda inner: st.lists(inner) | st.dictionaries(TRICKY, inner), max_leaves=8))
def test_nesting_is_measured_exactly_whatever_the_strings_hold(value):
    def wrapped(levels):
        return ("[" * levels + json.dumps(value) + "]" * levels).encode()

    check_structure(wrapped(MAX_JSON_DEPTH - depth(value)))
    with pytest.raises(ApiError, match="nesting"):
        check_structure(wrapped(MAX_JSON_DEPTH - depth(value) + 1))


def test_a_large_body_is_refused_whether_or_not_it_gives_its_length(cpu_engine):
    with serving(cpu_engine, max_body_bytes="1KiB") as server:
        for content in (b" " * 2**20, iter([b" " * 1000] * 9)):
            status, message = refusal(server.post(TEXT, content=content, headers=JSON))
            assert (status, "1024 bytes (--max-body-bytes)" in message) == (413, True)
        server.ask(CHAT, **HELLO)
        wait_until(lambda: server.service.bodies.used == 0)


@pytest.mark.parametrize("limit", [{"max_queued_requests": 1}, {"max_queued_bytes": 3500}])
def test_a_full_queue_is_a_503_until_a_place_is_free(endless_engine, limit):
    path, body = endless(prompt="x" * 1000)
    with serving(endless_engine, **limit) as server:
        held = [send_raw(server, path, body) for _ in range(3)]
        wait_until(lambda: server.metrics()["lmdeploy:num_api_requests_routed"] == 3)
        response = server.post(path, json=body)
        status, message = refusal(response)
        assert (status, response.headers["retry-after"]) == (503, "1")
        assert "--" + next(iter(limit)).replace("_", "-") in message
        assert server.get("/health").status_code == 200
        for connection in held:
            connection.close()
        server.wait_until_idle()
        server.ask(path, **body, max_tokens=1)


def test_a_connection_over_the_limit_is_told_so(cpu_engine):
    with serving(cpu_engine, max_connections=2) as server:
        with socket.create_connection(server.address), socket.create_connection(server.address):
            status, message = refusal(server.post(CHAT, json=HELLO))
        assert (status, "2 connections (--max-connections)" in message) == (503, True)
        wait_until(lambda: server.get("/health").status_code == 200)


@pytest.mark.parametrize(
    "sent", [b"POST /v1/comp", b"POST /generate HTTP/1.1\r\nhost: x\r\ncontent-length: 9\r\n\r\n{"]
)
def test_a_request_that_never_finishes_arriving_times_out(cpu_engine, sent):
    with serving(cpu_engine, request_timeout=0.3) as server, socket.create_connection(server.address, 60) as slow:
        slow.sendall(sent)
        status, text = read_raw(slow)
        assert (status, "--request-timeout" in text, slow.recv(1)) == (408, True, b"")
        wait_until(lambda: server.service.bodies.used == 0)


def test_the_request_timeout_does_not_count_the_answer_and_closes_a_silent_connection(endless_engine):
    with serving(endless_engine, request_timeout=0.3) as server, send_raw(server, *endless()):
        wait_until(lambda: endless_engine.stats().running == 1)
        with socket.create_connection(server.address, 60) as silent:
            assert silent.recv(1) == b""
        assert endless_engine.stats().running == 1


@pytest.mark.parametrize("sent", [b"\x16\x03\x01 hello\r\n\r\n", b"GET / HTTP/1.1\r\nx: " + b"y" * 2**19], ids=range(2))
def test_what_is_not_http_gets_a_400(server, sent):
    with socket.create_connection(server.address, 60) as connection:
        connection.sendall(sent)
        status, text = read_raw(connection)
    assert (status, "65536 bytes" in json.loads(text)["message"]) == (400, True)


def test_an_answer_too_large_to_hold_fails_alone(server, monkeypatch):
    monkeypatch.setattr("turbo.serve.generation.MAX_HELD_TOKENS", 100)
    status, message = refusal(server.post(TEXT, json={"prompt": "a", "ignore_eos": True, "logprobs": 20}))
    assert (status, "over 100 tokens and logprobs" in message) == (413, True)
    server.wait_until_idle()


def test_keys(cpu_engine, caplog):
    caplog.set_level(logging.DEBUG, "turbo")
    with serving(cpu_engine, keys=["first-key", "second-key"], origins=["*"]) as server:
        for path in ("/v1/models", "/metrics", "/second-key", "/health/"):
            assert refusal(server.get(path))[0] == 401
        for wrong in ("Bearer", "Bearer first", "Bearer first-key2", "Basic first-key", "Bearer é".encode()):
            assert refusal(server.get("/v1/models", headers={"authorization": wrong}))[0] == 401
        for right in (
            {"authorization": "Bearer first-key"},
            {"authorization": "bearer second-key"},
            {"x-api-key": "first-key"},
        ):
            assert server.post(CHAT, json=HELLO, headers=right).status_code == 200
        assert [server.get(path).status_code for path in ("/health", "/docs", "/openapi.json")] == [200] * 3

        preflight = {"origin": "http://page.example", "access-control-request-method": "POST"}
        assert server.options(CHAT, headers=preflight).status_code == 200
        assert server.get("/v1/models", headers=preflight).headers["access-control-allow-origin"] == "*"
    assert "401" in caplog.text
    assert "-key" not in caplog.text


def test_schemathesis_finds_no_500(cpu_engine):
    with serving(cpu_engine, max_new_tokens=2) as server:
        schema = schemathesis.openapi.from_url(server.url + "/openapi.json")
        statuses = set()
        for found in schema.get_all_operations():
            for mode in schemathesis.GenerationMode:

                @settings(
                    max_examples=EXAMPLES,
                    derandomize=True,
                    database=None,
                    deadline=None,
                    suppress_health_check=list(HealthCheck),
                    phases=[Phase.generate],
                )
                @given(found.ok().as_strategy(generation_mode=mode))
                def call(case):
                    if isinstance(case.body, dict):
                        case.body.pop("model", None)  # or nearly every case would stop at the 404
                    response = case.call()
                    assert response.status_code < 500, response.text
                    statuses.add(response.status_code)

                with contextlib.suppress(Unsatisfiable, SkipTest):  # a route with no input has no wrong input
                    call()
        assert {200, 400} <= statuses
