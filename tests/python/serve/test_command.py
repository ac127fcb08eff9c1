"""`turbo serve` as a process: its flags, and how it starts and ends."""

import http.server
import json
import os
import shutil
import signal
import socket
import subprocess
import threading

import pytest
from support.checkpoints import edit_json, write_checkpoint
from support.engines import wait_until
from support.hybrids import write_hybrid
from support.servers import command, endless, read_raw, send_raw

from turbo.cli import _parser, main, serve
from turbo.serve.listener import reserve_port

SMALL = ("--device", "cpu", "--threads", "1", "--cache-tokens", "131072")
HELLO = [{"role": "user", "content": "Hi"}]


def running(server):
    return server.metrics()["lmdeploy:num_requests_running"]


@pytest.fixture
def thinker(tmp_path):
    folder = write_checkpoint(tmp_path / "thinker").folder
    template = "{% for message in messages %}{{ message.content }}{% endfor %}{{ '<think>\n' }}"
    edit_json(folder / "tokenizer_config.json", chat_template=template)
    edit_json(folder / "generation_config.json", top_k=1)
    return folder


def test_an_lmdeploy_command_line_works_as_it_is(thinker, tmp_path):
    template = tmp_path / "chat_template.json"
    given = {"model_name": "internvl-internlm2", "meta_instruction": "你是一个看图助手。", "stop_words": ["<|im_end|>"]}
    template.write_text(json.dumps(given, ensure_ascii=False) + "\r\n", encoding="utf-8-sig")
    flags = f"""--model_name Thinker --backend turbomind --chat-template {template} --api-key SECRET --log-level INFO
        --tool-call-parser qwen --enable-prefix-caching --session-len 512 --cache-max-entry-count 0.01 --dtype float16
        --max-log-len 0 --eager-mode --speculative-algorithm eagle --quant-policy 0 --allow-terminate-by-client"""
    with command(tmp_path / "log", "api_server", thinker, *flags.split(), "--device", "cpu") as server:
        server.headers["authorization"] = "Bearer SECRET"
        assert server.get("/v1/models").json()["data"][0]["id"] == "Thinker"
        first, second = (server.ask("/v1/chat/completions", messages=HELLO, max_tokens=9) for _ in range(2))
        assert first["choices"] == second["choices"]  # the model's top_k
        assert first["usage"]["prompt_tokens"] == len("你是一个看图助手。Hi<think>\n".encode())
        message = first["choices"][0]["message"]
        assert (bool(message["content"]), message["reasoning_content"]) == (True, None)
        assert server.get("/health", headers={"origin": "http://a.example"}).headers["access-control-allow-origin"]

        assert server.get("/terminate").status_code == 200
        assert server.process.wait(60) == 0
        log = server.log()
    ignored = {line.split()[1] for line in log.splitlines() if "has no effect" in line}
    assert ignored == {"--backend", "--dtype", "--max-log-len", "--eager-mode", "--speculative-algorithm"}
    assert ("SECRET" in log, log.count("POST /v1/chat/completions 200")) == (False, 2)


def test_plain_serve_splits_reasoning_and_can_use_tls(thinker, tmp_path):
    if not shutil.which("openssl"):
        pytest.skip("there is no openssl to make a certificate")
    files = {"SSL_KEYFILE": str(tmp_path / "key.pem"), "SSL_CERTFILE": str(tmp_path / "cert.pem")}
    make = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=localhost -keyout {SSL_KEYFILE} -out {SSL_CERTFILE}"
    subprocess.run(make.format(**files).split(), check=True, capture_output=True)
    flags = ("--ssl", "--generation-config", "lmdeploy", "--disable-metrics", "--disable-fastapi-docs", *SMALL)
    with command(tmp_path / "log", thinker, *flags, env=os.environ | files) as server:
        assert server.url.startswith("https://")
        reply = server.ask("/v1/chat/completions", model=str(thinker), messages=HELLO, max_tokens=20, n=2, seed=0)
        first, second = (choice["message"] for choice in reply["choices"])
        assert (first["content"], first["reasoning_content"] != second["reasoning_content"]) == ("", True)
        assert [server.get(path).status_code for path in ("/metrics", "/docs")] == [404, 404]
        assert (
            "access-control-allow-origin" not in server.get("/health", headers={"origin": "http://a.example"}).headers
        )


def test_a_hybrid_starts_with_no_flags_through_a_link_and_says_what_context_it_chose(tmp_path):
    (tmp_path / "link").symlink_to(write_hybrid(tmp_path / "snapshot", max_position_embeddings=4096).folder)
    with command(tmp_path / "log", "api_server", tmp_path / "link", "--device", "cpu") as server:
        assert server.get("/v1/models").json()["data"][0]["max_model_len"] == 4096
        assert "session_len is 4096: the model's whole context fits" in server.log()


def test_sigterm_finishes_open_requests_and_a_second_signal_ends_the_rest(long_winded, tmp_path):
    with command(tmp_path / "log", long_winded, *SMALL, "--shutdown-timeout", "600") as server:
        with send_raw(server, *endless(stream=True)) as long, send_raw(server, *endless(max_tokens=3000)) as short:
            wait_until(lambda: running(server) == 2 or server.metrics()["lmdeploy:num_requests_succeeded"])
            server.process.terminate()
            assert json.loads(read_raw(short)[1])["usage"]["completion_tokens"] == 3000

            def refused():
                with socket.socket() as probe:
                    return probe.connect_ex(server.address) != 0

            wait_until(refused)
            server.process.send_signal(signal.SIGINT)
            *_, error, done = filter(None, read_raw(long)[1].splitlines())
        assert (json.loads(error[6:])["error"]["code"], done) == (503, "data: [DONE]")
        assert server.process.wait(60) == 0
        assert "Traceback" not in server.log()


def test_sigterm_waits_only_as_long_as_its_limit(long_winded, tmp_path):
    with command(tmp_path / "log", long_winded, *SMALL, "--shutdown-timeout", "0.1") as server:
        unread = send_raw(server, *endless(stream=True, logprobs=20))
        with send_raw(server, *endless()) as waiting, unread:
            wait_until(lambda: running(server) == 2)
            server.process.terminate()
            status, text = read_raw(waiting)
            assert (status, "shut down" in text, server.process.wait(60)) == (503, True, 0)


def test_a_step_past_its_timeout_fails_the_requests_and_the_process(long_winded, tmp_path):
    """Attention over this prompt, in chunks as large as they may be, makes steps of many seconds."""
    flags = ("--step-timeout", "1", "--max-prefill-token-num", "65536")
    with command(tmp_path / "log", long_winded, *SMALL, *flags) as server:
        request = {"prompt": [1] * 130_000, "max_tokens": 1}
        whole, streamed = (send_raw(server, "/v1/completions", {**request, "stream": way}) for way in (False, True))
        with whole, streamed:
            answers = [read_raw(whole), read_raw(streamed)]
        assert answers[0][0] >= 500
        assert all("step_timeout" in text for _, text in answers)
        assert server.process.wait(60) == 1
        assert "turbo: error: the engine has stopped after a fault" in server.log()


def test_the_server_registers_with_a_proxy(tiny, tmp_path):
    received = []

    class Proxy(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            received.append((self.path, json.loads(self.rfile.read(int(self.headers["content-length"])))))
            self.send_response(200)
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), Proxy) as proxy:
        threading.Thread(target=proxy.handle_request, daemon=True).start()
        flags = ("--proxy-url", f"http://127.0.0.1:{proxy.server_port}/", "--model-name", "m")
        with command(
            tmp_path / "log", "api_server", tiny, *SMALL, *flags, env=os.environ | {"no_proxy": "*"}
        ) as server:
            wait_until(lambda: received)
            assert received == [("/nodes/add", {"url": server.url, "status": {"models": ["m"], "role": 1}})]


@pytest.fixture
def refusal(capsys, monkeypatch):
    """The error of a command line. Its model does not exist, so any other error came before the model was opened."""
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    monkeypatch.delenv("SSL_CERTFILE", raising=False)

    def run(*flags):
        assert main(["serve", "api_server", "./no-such-model", "--host", "127.0.0.1", "--port", "0", *flags]) == 1
        return capsys.readouterr().err

    return run


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        (["--dp", "2"], "data parallelism"),
        (["--role", "Prefill"], "--role Prefill"),
        (["--backend", "pytorch", "--adapters", "a"], "--adapters"),
        (["--tool-call-parser", "glm47"], "glm47"),
        (["--api-keys", ""], "empty key"),
        (["--api-keys"], "empty key"),
        (["--hf-overrides.a"], "--hf-overrides.a needs a value"),
        (["--ssl"], "SSL_CERTFILE"),
        (["--chat-template", "missing.json"], "missing.json is missing"),
        (["--generation-config", "missing"], "missing is missing"),
        (["--chat-template-kwargs", "[]"], "chat_template_kwargs must be a JSON object"),
        (["--max-body-bytes", "big"], "max_body_bytes must be a size"),
    ],
)
def test_a_bad_flag_is_refused_before_the_model_loads(refusal, flags, named):
    assert named in refusal(*flags)


def parsed(*flags):
    return vars(_parser().parse_args(serve.with_mode(["serve", "api_server", "MODEL", *flags])))


@pytest.mark.parametrize(
    ("short", "long"),
    [
        ("--chat a.json", "--chat-template a.json"),
        ("--quant=8", "--quant-policy 8"),
        ("--max-b 2 --max-con 3 --dev cpu", "--max-batch-size 2 --max-concurrent-requests 3 --device cpu"),
        ("--cache-m 0.5 --num 1 --num-g 2", "--cache-max-entry-count 0.5 --num-tokens-per-iter 1 --num-gpu-blocks 2"),
        ("--model-name a.b --revision=v1.0", "--revision v1.0 --model-name=a.b"),
        (
            "--hf_overrides.rope_scaling.rope_type yarn --hf-overrides.rope_scaling.factor=4.0",
            '--hf-overrides {"rope_scaling":{"rope_type":"yarn","factor":4.0}}',
        ),
    ],
)
def test_flags_may_be_spelt_as_lmdeploy_allows(short, long):
    assert parsed(*short.split()) == parsed(*long.split())


def test_turbos_own_flags_keep_their_meaning_beside_lmdeploys():
    own = _parser()._subparsers._group_actions[0].choices["serve"]._option_string_actions
    assert [flag for flag in own if serve.with_mode(["serve", "api_server", flag])[-1] != flag] == []
    assert parsed("--quantize", "int8")["quantize"] == "int8"


def test_a_port_is_taken_by_a_server_that_listens_or_is_still_loading(refusal):
    for holder in (socket.create_server(("127.0.0.1", 0)), reserve_port("127.0.0.1", 0)):
        with holder:
            port = holder.getsockname()[1]
            assert f"port {port} of 127.0.0.1 is already in use" in refusal("--server-port", str(port))


@pytest.mark.parametrize(("mode", "host"), [([], "127.0.0.1"), (["api_server"], "0.0.0.0")])
def test_only_api_server_asks_for_every_address_and_warns_of_it(monkeypatch, caplog, mode, host):
    class Unbound(socket.socket):
        def getsockname(self):
            return asked[0]

    asked = []
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    monkeypatch.setattr("turbo.serve.listener.reserve_port", lambda *address: asked.append(address) or Unbound())
    assert main(["serve", *mode, "./no-such-model"]) == 1
    assert (asked, "no --api-keys" in caplog.text) == ([(host, 23333)], bool(mode))
