"""How requests and engines end: cancellation, closing, dropping, exit, fork and Ctrl-C."""

import asyncio
import os
import signal
import subprocess
import threading
from pathlib import Path

import pytest
from support.checkpoints import write_checkpoint
from support.engines import ENDLESS, answer, is_idle, python, run, wait_until, write_long_winded

from turbo import Engine, Error


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_long_winded(tmp_path_factory.mktemp("model"))


@pytest.fixture
def engine(model):
    with Engine(model, device="cpu", threads=1, max_batch_size=2) as engine:
        yield engine


def forward_loops():
    names = []
    for task in Path("/proc/self/task").iterdir():
        try:
            names.append((task / "comm").read_text())
        except OSError:  # the thread has just ended
            continue
    return names.count("turbo loop\n")


@pytest.mark.parametrize("started", [False, True])
@pytest.mark.parametrize("closed", [False, True])
def test_closing_or_dropping_streams_cancels_them(engine, started, closed):
    streams = [engine.stream_infer([1, i], **ENDLESS) for i in range(6)]
    if started:
        next(streams[0])
    assert not is_idle(engine)
    if closed:
        for stream in streams:
            stream.close()
    else:
        streams.clear()
    wait_until(lambda: is_idle(engine))


def test_cancelling_tasks_cancels_their_requests(engine):
    async def read(first):
        async for _ in engine.astream_infer([1], **ENDLESS):
            first.set()

    async def leave_early():
        async for _ in engine.astream_infer([2], **ENDLESS):
            break

    async def main():
        await leave_early()
        first = asyncio.Event()
        tasks = [asyncio.create_task(read(first)) for _ in range(5)]
        await first.wait()
        for task in tasks:
            task.cancel()
        await asyncio.to_thread(wait_until, lambda: is_idle(engine))
        return [piece async for piece in engine.astream_infer([1], max_new_tokens=2, ignore_eos=True)]

    assert asyncio.run(main())[-1].generate_token_len == 2


def test_ctrl_c_cancels_all_of_a_batch(engine):
    def interrupt():
        wait_until(lambda: engine.stats().waiting == engine.stats().running == 2)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
    threading.Thread(target=interrupt).start()
    try:
        with pytest.raises(KeyboardInterrupt):
            engine.infer([[1]] * 10, **ENDLESS)
    finally:
        signal.signal(signal.SIGINT, handler)
    wait_until(lambda: is_idle(engine))
    assert answer(engine, [1], max_new_tokens=1, ignore_eos=True).generate_token_len == 1


def test_closing_aborts_open_streams_and_refuses_later_use(engine):
    stream = engine.stream_infer([1], **ENDLESS)
    engine.close()
    engine.close()
    assert list(stream)[-1].finish_reason == "abort"
    for use in (engine.stream_infer, engine.infer, engine.logits, lambda _: engine.stats()):
        with pytest.raises(Error, match="closed"):
            use([1])


def test_a_dropped_engine_is_freed_once_its_streams_end(model):
    before, descriptors = forward_loops(), len(os.listdir("/proc/self/fd"))  # noqa: PTH208
    stream = Engine(model, device="cpu").stream_infer([1], **ENDLESS)
    assert next(stream).finish_reason is None
    assert forward_loops() == before + 1
    del stream
    wait_until(lambda: forward_loops() == before)
    assert len(os.listdir("/proc/self/fd")) <= descriptors  # noqa: PTH208


def test_changing_the_files_after_loading_harms_nothing(tmp_path, tiny, device):
    folder = write_checkpoint(tmp_path, "qwen3", dtype="float16").folder
    fields = {"device": device, "session_len": 64, "max_batch_size": 1, "cache_tokens": 64}
    with Engine(tiny, **fields) as untouched, Engine(folder, **fields) as engine:
        for file in folder.iterdir():
            file.write_bytes(b"")
        assert answer(engine, "Hi", max_new_tokens=4) == answer(untouched, "Hi", max_new_tokens=4)


def test_a_script_that_never_closes_exits_cleanly(model, device):
    script = """
        import sys, threading, turbo

        engine = turbo.Engine(sys.argv[1], device=sys.argv[2], session_len=4096, max_batch_size=4)

        def serve():
            while True:
                list(engine.stream_infer([1], max_new_tokens=2))

        for work in (serve, lambda: engine.infer([[1]] * 2, max_new_tokens=None, ignore_eos=True)):
            threading.Thread(target=work, daemon=True).start()
        stream = engine.stream_infer([1], max_new_tokens=None, ignore_eos=True)
        next(stream)
        sys.exit(7)
    """
    result = run(python(script, model, device))
    assert (result.returncode, result.stderr) == (7, "")


def test_a_forked_child_is_refused_and_harms_no_one(model):
    script = """
        import os, sys, warnings, turbo

        warnings.simplefilter("ignore", DeprecationWarning)
        engine = turbo.Engine(sys.argv[1], device="cpu", threads=2)
        stream = engine.stream_infer([1], max_new_tokens=200, ignore_eos=True)
        if os.fork() == 0:
            uses = engine.stream_infer, engine.infer, engine.logits, lambda _: engine.stats(), lambda _: next(stream)
            for use in uses:
                try:
                    use([1])
                except turbo.Error as error:
                    print("forked" in str(error))
            engine.close()
            sys.exit(0)
        print(os.wait()[1], list(stream)[-1].generate_token_len)
    """
    result = run(python(script, model))
    assert (result.stdout, result.stderr, result.returncode) == ("True\n" * 5 + "0 200\n", "", 0)


def test_ctrl_c_ends_a_script_that_waits_behind_a_full_batch(model):
    script = """
        import signal, sys, turbo

        signal.signal(signal.SIGINT, signal.default_int_handler)
        engine = turbo.Engine(sys.argv[1], device="cpu", threads=1, max_batch_size=1)
        running = engine.stream_infer([1], max_new_tokens=None, ignore_eos=True)
        waiting = engine.stream_infer([2])
        print(flush=True)
        next(waiting)
    """
    with subprocess.Popen(python(script, model), stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as child:
        try:
            child.stdout.readline()
            child.send_signal(signal.SIGINT)
            assert child.communicate(timeout=60)[1].endswith("KeyboardInterrupt\n")
        finally:
            child.kill()


def test_running_out_of_descriptors_is_an_error_and_the_engine_goes_on(tiny):
    script = """
        import resource, sys, turbo
        engine = turbo.Engine(sys.argv[1], device="cpu", threads=1)
        resource.setrlimit(resource.RLIMIT_NOFILE, (32, 32))
        try:
            streams = [engine.stream_infer("Hi", max_new_tokens=1) for _ in range(32)]
        except turbo.Error as error:
            print(error)
        print(engine.infer(["Hi"] * 64, max_new_tokens=1, ignore_eos=True)[-1].finish_reason)
    """
    error, reason = run(python(script, tiny)).stdout.splitlines()
    assert "32 file descriptors" in error and "ulimit -n" in error
    assert reason == "length"
