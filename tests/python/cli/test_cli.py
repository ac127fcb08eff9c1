import dataclasses
import io
import os
import re
import signal
import subprocess
import sys

import pytest
from support.checkpoints import ABSENT, edit_json, write_checkpoint, write_json
from support.engines import answer, python, run, write_long_winded
from support.vision_models import write_internvl

from turbo import Engine, EngineConfig, _core
from turbo.cli import _parser, _with_dashes, main
from turbo.cli.flags import engine_config

GREEDY = ["--device", "cpu", "--threads", "1", "--temperature", "0", "--max-new-tokens", "8"]


@pytest.fixture
def turbo(capsys, monkeypatch):
    """Runs the command, and returns its status, output and errors."""

    def call(*arguments, stdin=""):
        monkeypatch.setattr(sys, "stdin", io.StringIO(stdin))
        return main(list(map(str, arguments))), *capsys.readouterr()

    return call


@pytest.fixture(scope="module")
def reply(tiny):
    """The model's reply to a conversation, given as its texts."""
    with Engine(tiny, device="cpu") as engine:

        def call(*texts):
            messages = [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(texts)]
            return answer(engine, messages, max_new_tokens=8).text

        yield call


def parse(*flags):
    return _parser().parse_args(_with_dashes(["chat", "model", *flags]))


def test_flags_take_dashes_or_underscores():
    flags = ["--session_len=99", "--cache-max_entry-count", "0.5", "--gpu-memory", "1GiB", "--devices", "1"]
    args = parse(*flags, "--no-enable-prefix-caching", "--async", "0", "--download_dir", "a_b", "--prompt=--a_b")
    assert args.prompt == "--a_b"
    assert engine_config(args) == EngineConfig(
        session_len=99,
        cache_max_entry_count=0.5,
        gpu_memory="1GiB",
        devices=[1],
        enable_prefix_caching=False,
        async_=0,
        download_dir="a_b",
    )


@pytest.mark.parametrize("field", dataclasses.fields(EngineConfig), ids=lambda field: field.name)
def test_every_engine_field_is_a_flag(field):
    assert field.name in parse(f"--{field.name}", *([] if field.type is bool else ["1"]))


def test_an_error_is_one_message_and_status_1(turbo, tiny, tmp_path):
    for arguments, cause in (
        (["chat", tmp_path, "--device", "cpu"], "config.json"),
        (["chat", tiny, "--dp", "2"], "dp"),
        (["chat", tiny, "--temperature", "nan"], "temperature"),
        (["chat", tiny, "--device", "cpu", "--prompt", ""], "empty"),
        (["bench", tiny, "--repeats", "0"], "--repeats"),
    ):
        status, out, err = turbo(*arguments)
        assert (status, out, err.count("\n")) == (1, "", 1)
        assert re.match(f"turbo: error: .*{cause}", err)


def test_python_m_turbo_prints_its_version():
    result = run([sys.executable, "-m", "turbo", "--version"])
    assert (result.returncode, result.stdout[:6]) == (0, "turbo ")


def test_a_prompt_prints_only_its_answer(turbo, tiny, reply):
    assert turbo("chat", tiny, "--prompt", "Hi", *GREEDY)[:2] == (0, reply("Hi") + "\n")


def test_a_prompt_samples_only_if_the_model_asks(turbo, tmp_path):
    arguments = ["chat", write_checkpoint(tmp_path).folder, "--device=cpu", "--prompt=Hi", "--max-new-tokens=20"]
    greedy = turbo(*arguments)[1]
    assert turbo(*arguments)[1] == greedy
    write_json(tmp_path / "generation_config.json", {"do_sample": True, "temperature": 5, "top_k": -1})
    assert turbo(*arguments, "--random-seed=0")[1] != greedy


def test_chat_keeps_and_clears_its_history(turbo, tiny, reply):
    first = reply("one\ntwo")
    expected = [first, reply("one\ntwo", first, "three"), reply("four")]
    status, out, _ = turbo("chat", tiny, *GREEDY, stdin="one\r\ntwo\r\n\r\n\nthree\n\nend\n\nfour\n\nexit\n\nfive\n\n")
    assert (status, out) == (0, "".join(text + "\n" for text in expected))


def test_the_end_of_the_input_sends_what_was_typed(turbo, tiny, reply):
    assert turbo("chat", tiny, *GREEDY, stdin="Hi")[:2] == (0, reply("Hi") + "\n")


def test_a_history_that_outgrows_the_context_loses_its_oldest_turns(turbo, tiny, reply, caplog):
    turns = ["a" * 30, "x" * 200, "/image a.png", "b" * 30]
    status, out, err = turbo("chat", tiny, *GREEDY, "--session-len", "100", stdin="\n\n".join(turns))
    assert (status, out) == (0, f"{reply(turns[0])}\n{reply(turns[3])}\n")
    assert re.search("(?s)too long.*images", err)
    assert caplog.text.count("outgrew") == 1


def start_endless_chat(folder, *flags):
    write_long_winded(folder)
    write_json(folder / "generation_config.json", {})
    edit_json(folder / "config.json", eos_token_id=ABSENT)
    edit_json(folder / "tokenizer_config.json", eos_token=ABSENT)
    script = """
        import signal, sys, turbo.cli
        signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
        sys.exit(turbo.cli.main())
    """
    command = python(script, "chat", folder, "--device=cpu", "--threads=1", "--max-new-tokens=999999", *flags)
    environment = os.environ | {"PYTHONIOENCODING": "ascii"}  # which cannot print the model's stray bytes
    return subprocess.Popen(command, env=environment, **dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE))


def test_ctrl_c_stops_a_reply_and_the_chat_goes_on(tmp_path):
    with start_endless_chat(tmp_path) as chat:
        try:
            chat.stdin.write(b"Hi\n\n")
            chat.stdin.flush()
            assert chat.stdout.read(1)
            chat.send_signal(signal.SIGINT)
            assert (chat.communicate(b"exit\n", timeout=60)[1], chat.returncode) == (b"", 0)
        finally:
            chat.kill()


def test_a_closed_pipe_is_quiet(tmp_path):
    with start_endless_chat(tmp_path, "--prompt=Hi", "--temperature=1") as chat:
        try:
            assert chat.stdout.read(1)
            chat.stdout.close()
            assert (chat.wait(timeout=60), chat.stderr.read()) == (128 + signal.SIGPIPE, b"")
        finally:
            chat.kill()


def test_bench_counts_the_bytes_that_a_token_reads(turbo, tmp_path, monkeypatch):
    """An untied model reads its head and a tied one its embedding, so they come to the same."""
    sizes = []
    for tied in (False, True):
        model = write_checkpoint(tmp_path / str(tied), dtype="float16", vocab_size=8192, tie_word_embeddings=tied)
        status, out, _ = turbo(
            "bench", model.folder, "--device=cpu", "--prompt-tokens=8", "--new-tokens=8", "--repeats=1"
        )
        assert status == 0
        assert re.search(r"(?s)on cpu.*prefill .* tokens/s.*decode .* tokens/s.*GB/s.*\d%", out)
        sizes.append(float(re.search(r"([\d.]+) MB", out)[1]))
        monkeypatch.setattr(_core.Backend, "read_bandwidth", lambda _: 1e8)  # measuring it once is slow enough
    speed, share = (float(re.search(p, out)[1].replace(",", "")) for p in (r"decode +([\d,.]+)", r"(\d+)%"))
    assert share == pytest.approx(speed * sizes[-1], rel=0.03, abs=1)
    stored = sum(2 * tensor.size for tensor in model.weights.values())
    assert sizes == pytest.approx([stored / 1e6] * 2, abs=0.1)


def test_bench_does_not_count_a_vision_tower(turbo, tmp_path, monkeypatch):
    monkeypatch.setattr(_core.Backend, "read_bandwidth", lambda _: 1e8)
    arguments = ["bench", write_internvl(tmp_path).folder, "--device=cpu", "--new-tokens=2", "--repeats=1"]
    whole, text = (turbo(*arguments, *flags)[1] for flags in ([], ["--language-model-only"]))
    assert re.search(r"[\d.]+ MB", whole)[0] == re.search(r"[\d.]+ MB", text)[0]


def test_convert_writes_a_model_that_chats_alike(turbo, tiny, reply, tmp_path):
    assert turbo("convert", tiny, tmp_path / "out")[0] == 0
    assert turbo("chat", tmp_path / "out", "--prompt", "Hi", *GREEDY)[1] == reply("Hi") + "\n"


@pytest.mark.parametrize(
    ("flag", "cause"),
    [("--quant-policy=fp8", "fp8 KV cache"), ("--tool-call-parser=glm47", "glm47")],
)
def test_lmdeploys_values_that_turbo_lacks_are_explained(turbo, tiny, flag, cause):
    status, _, err = turbo("chat", tiny, "--prompt=Hi", flag)
    assert status == 1 and cause in err


@pytest.mark.parametrize(("policy", "bits"), [("8", 8), ("int8", 8), ("4", 4), ("INT4", 4)])
def test_the_cache_has_its_bits_by_number_or_by_name(policy, bits):
    assert engine_config(parse("--quant-policy", policy)).quant_policy == bits


@pytest.mark.parametrize("policy", ["0", "none"])
def test_lmdeploys_flags_are_accepted_where_they_change_nothing(policy):
    args = parse("--quant-policy", policy, "--backend", "turbomind", "--trust-remote-code", "--cp", "1")
    assert engine_config(args) == EngineConfig(trust_remote_code=True)
