"""Clients that leave, stall or wait, and what the others see meanwhile."""

import json
import logging
import socket
import threading

import pytest
from support.checkpoints import write_checkpoint
from support.engines import is_idle, wait_until
from support.servers import endless, read_raw, send_raw, serving

import turbo

PATHS = ["/v1/completions", "/v1/chat/completions", "/generate"]


def counts(engine):
    stats = engine.stats()
    return stats.running, stats.waiting


def test_clients_that_leave_free_everything_whether_queued_or_running(endless_engine):
    with serving(endless_engine) as server:
        for _ in range(3):
            requests = [endless(path, stream=stream, max_tokens=10**6) for path in PATHS for stream in (False, True)]
            connections = [send_raw(server, *request) for request in requests * 4]
            wait_until(lambda: counts(endless_engine) == (2, 22))
            for connection in connections:
                connection.close()
            wait_until(lambda: is_idle(endless_engine) and server.service.bodies.used == 0)
        assert server.metrics()["lmdeploy:num_requests_failed"] == 72


def test_a_client_that_stops_reading_holds_no_place(endless_engine):
    path, body = endless(PATHS[1], stream=True, n=2, max_tokens=1500, logprobs=True, top_logprobs=20)
    with serving(endless_engine, max_concurrent_requests=1) as server, send_raw(server, path, body) as stalled:
        stalled.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 65536)
        wait_until(lambda: server.metrics()["lmdeploy:generation_tokens_total"])
        server.ask(PATHS[0], prompt="Hi", max_tokens=1)
        assert is_idle(endless_engine)
        status, text = read_raw(stalled)
    chunks = [json.loads(line[6:]) for line in text.splitlines() if line.startswith("data: {")]
    assert status == 200
    assert sum(len(chunk["choices"][0]["logprobs"]["content"]) for chunk in chunks[2:]) == 3000


def test_requests_over_the_gate_wait_outside_the_engine(endless_engine):
    with serving(endless_engine, max_concurrent_requests=1) as server:
        with send_raw(server, *endless()):
            wait_until(lambda: counts(endless_engine) == (1, 0))
            second = send_raw(server, *endless(max_tokens=1))
            wait_until(lambda: server.metrics()["lmdeploy:num_api_requests_waiting"] == 1)
            assert counts(endless_engine) == (1, 0)
        with second:
            assert read_raw(second)[0] == 200


def test_texts_are_scored_one_at_a_time_within_the_queues_limit_and_can_be_cancelled(endless_engine):
    score = ("/get_ppl", {"input": "Hello"})
    with serving(endless_engine, max_queued_requests=3) as server:
        expected = server.ask(score[0], **score[1])
        with send_raw(server, *endless(n=2)):
            wait_until(lambda: counts(endless_engine) == (2, 0))
            leavers = [send_raw(server, *score) for _ in range(3)]
            wait_until(lambda: server.service._replies.used == 5 and counts(endless_engine) == (2, 1))
            assert server.post(score[0], json=score[1]).status_code == 503
            assert counts(endless_engine) == (2, 1)
            for connection in leavers:
                connection.close()
            wait_until(lambda: server.service._replies.used == 2 and counts(endless_engine) == (2, 0))
            patient = send_raw(server, *score)
        with patient:
            assert json.loads(read_raw(patient)[1]) == expected
        server.wait_until_idle()


def test_only_chat_streams_send_keep_alives(endless_engine, monkeypatch):
    monkeypatch.setattr("turbo.serve.exchange.KEEP_ALIVE_SECONDS", 0.01)
    with serving(endless_engine) as server:
        with send_raw(server, *endless(n=2)):
            wait_until(lambda: counts(endless_engine) == (2, 0))
            text = send_raw(server, *endless(stream=True, max_tokens=2))
            wait_until(lambda: counts(endless_engine) == (2, 1))
            path, body = endless(PATHS[1], stream=True)
            with server.stream("POST", path, json=body) as chat:
                lines = filter(None, chat.iter_lines())
                assert [next(lines) for _ in range(4)][1:] == [": keep-alive"] * 3
        with text:
            assert all(line.startswith("data: ") for line in read_raw(text)[1].splitlines() if line)


def test_prompts_that_are_slow_to_tokenise_hold_up_no_one(server, cpu_engine, monkeypatch):
    tokenizer, entered, release = cpu_engine._runtime.tokenizer, threading.Event(), threading.Event()
    encode = tokenizer.encode

    def stuck(text, **options):
        if text.startswith("slow"):
            entered.set()
            release.wait()
        return encode(text, **options)

    monkeypatch.setattr(tokenizer, "encode", stuck)
    connections = [
        send_raw(server, PATHS[0], {"prompt": "slow", "max_tokens": 1, "pad": "x" * 10**5}) for _ in range(12)
    ]
    try:
        entered.wait()
        assert server.events(PATHS[0], prompt="quick", max_tokens=4, ignore_eos=True)[-1]["choices"][0]["finish_reason"]
    finally:
        release.set()
    for connection in connections:
        with connection:
            assert read_raw(connection)[0] == 200


def test_a_session_can_be_aborted_and_is_never_shared(endless_engine):
    with serving(endless_engine, enable_abort_handling=True) as server:
        with send_raw(server, *endless(session_id=7)) as one, send_raw(server, *endless(stream=True)) as other:
            wait_until(lambda: counts(endless_engine) == (2, 0))
            assert server.post(PATHS[0], json=endless(session_id=7)[1]).status_code == 409
            assert server.post("/abort_request", json={"session_id": 8}).status_code == 400
            assert server.post("/abort_request", json={"session_id": 7}).status_code == 200
            assert json.loads(read_raw(one)[1])["choices"][0]["finish_reason"] == "abort"
            wait_until(lambda: counts(endless_engine) == (1, 0))
            server.post("/abort_request", json={"abort_all": True})
            assert '"finish_reason":"abort"' in read_raw(other)[1]
        server.ask(PATHS[0], **endless(session_id=7, max_tokens=1)[1])


def test_a_reply_that_the_engine_fails_is_an_error_and_the_server_goes_on(tmp_path):
    folder = write_checkpoint(tmp_path, scale={"lm_head.weight": 1e20, "model.norm.weight": 1e20}).folder
    with turbo.Engine(folder, device="cpu", threads=1) as engine, serving(engine) as server:
        whole = server.post(PATHS[0], json={"prompt": "a"})
        assert (whole.status_code, "NaN" in whole.json()["message"]) == (500, True)
        (event,) = server.events(PATHS[0], prompt="a")
        assert (event["error"]["code"], event["error"]["message"]) == (500, whole.json()["message"])
        assert server.get("/health").status_code == 200
        server.wait_until_idle()


def test_metrics_and_the_log_count_what_happened(cpu_engine, caplog):
    caplog.set_level(logging.INFO, "turbo")
    with serving(cpu_engine) as server:
        for _ in range(2):
            server.ask(PATHS[0], prompt="private " * 10, max_tokens=5, ignore_eos=True)
        server.post(PATHS[0], json={"prompt": "private", "n": 0})
        text, now = server.get("/metrics").text, server.metrics()
    assert 'lmdeploy:num_requests_running{engine="0",model_name="tiny"} 0.0' in text
    expected = {
        "prompt_tokens_total": 160,
        "cached_tokens_total": 64,
        "prefix_cache_hit_rate": 0.4,
        "generation_tokens_total": 10,
        "request_success_total": 2,
        "num_requests_succeeded": 2,
        "num_api_requests_routed": 0,
        "gpu_cache_usage_perc": 0,
        "time_to_first_token_seconds_count": 2,
        "request_generation_tokens_sum": 10,
        "iteration_tokens_total_sum": 170,
    }
    assert {name: now[f"lmdeploy:{name}"] for name in expected} == expected
    parts = (now[f"lmdeploy:request_{part}_time_seconds_sum"] for part in ("queue", "prefill", "decode"))
    assert sum(parts) == pytest.approx(now["lmdeploy:e2e_request_latency_seconds_sum"])

    # A line is written after its answer, so the next request's may come first.
    lines = [record.getMessage() for record in caplog.records if record.name == "turbo.serve.door"]
    assert sorted(line.split()[1:4] for line in lines) == [
        ["POST", PATHS[0], status] for status in ("200", "200", "400")
    ]
    assert "prompt=80 cached=64 generated=5 finish=length" in caplog.text
    assert "private" not in caplog.text
