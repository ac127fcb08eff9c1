"""The seam between Python and the runtime: errors, values, lifetimes and the GIL."""

import gc
import select
import subprocess
import sys
import textwrap
import time
import weakref
from pathlib import Path

import numpy as np
import pytest
from support.checkpoints import write_checkpoint
from support.engine_format import load

from turbo import _core
from turbo.errors import DeviceError, Error, ModelError, RequestError


class Parts:
    """What an Engine is made of."""

    def __init__(self, folder, **fields):
        spec, self.arrays = load(folder)
        self.vocabulary = spec.vocabulary
        self.spec = spec.to_core(spec.vocabulary, 256)
        settings = _core.Settings()
        settings.session_len = settings.cache_tokens = 256
        for name, value in fields.items():
            setattr(settings, name, value)
        self.plan = _core.make_plan(self.spec, settings, _core.DeviceDescription(_core.BackendKind.cpu, "", 1 << 32))

    def start(self, read=None, backend=None):
        backend = backend or _core.Backend(_core.BackendKind.cpu)
        return _core.Engine(self.spec, self.plan, backend, read or self.arrays.__getitem__)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("model"), dtype="bfloat16").folder


@pytest.fixture(scope="module")
def parts(folder):
    return Parts(folder)


def ask(engine, **fields):
    request, outbox, updates = _core.Request(), _core.Outbox(), []
    for name, value in fields.items():
        setattr(request, name, value)
    engine.submit(request, outbox)
    while not updates or updates[-1].finish_reason is None:
        assert select.select([outbox], [], [], 120)[0]
        updates += outbox.take()
    return updates


def test_logprobs_agree_with_logits_that_outlive_their_engine(parts):
    engine = parts.start()
    [update] = ask(engine, prompt=[5, 6, 7], max_new_tokens=1, logprobs=3)
    logits = ask(engine, prompt=[5, 6, 7], logits=True)[0].logits
    del engine
    gc.collect()
    assert (logits.shape, logits.dtype) == ((3, parts.vocabulary), np.float32)
    expected = logits[-1] - np.logaddexp.reduce(logits[-1].astype(np.float64))
    best = np.argsort(-expected)[:3].tolist()
    assert (update.tokens, list(update.logprobs[0]), update.finish_reason) == (best[:1], best, "length")
    assert list(update.logprobs[0].values()) == pytest.approx(expected[best], abs=1e-5)  # a few fp32 roundings


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("prompt", [1, 1 << 64]),
        ("prompt", [1.5]),
        ("prompt", 7),
        ("stop_ids", [None]),
        pytest.param("max_new_tokens", 10**5000, id="max_new_tokens-too-long-to-print"),
        ("top_k", "many"),
        ("seed", -1),
        ("seed", 1 << 64),
        pytest.param("temperature", 10**400, id="temperature-beyond-a-double"),
        ("logprobs", 1 << 70),
        ("logit_bias", {1 << 70: 1.0}),
    ],
)
def test_a_value_that_does_not_fit_a_request_is_refused_by_name(name, value):
    with pytest.raises(RequestError, match=f"^{name}: .{{10,150}}$"):
        setattr(_core.Request(), name, value)


def test_a_value_that_does_not_fit_a_setting_or_a_spec_is_refused_by_name():
    with pytest.raises(Error, match="session_len: expected an integer that fits in 32 bits, found 4294967296"):
        _core.Settings().session_len = 1 << 32
    with pytest.raises(Error, match="threads: expected an integer"):
        _core.Backend(_core.BackendKind.cpu, threads=1 << 32)
    with pytest.raises(ModelError, match="group: expected an integer"):
        _core.MatrixFormat("float16", 4, 1 << 32)


@pytest.mark.parametrize("seconds", [0, -1, float("nan"), "soon"])
def test_a_step_timeout_that_makes_no_sense_is_refused_by_name(folder, seconds):
    with pytest.raises(Error, match=r"^step_timeout: expected a number"):
        Parts(folder, step_timeout=seconds)


def test_a_step_that_outlasts_its_timeout_is_a_fault(folder):
    parts = Parts(folder, step_timeout=1e-9)
    engine = parts.start()
    assert engine.stats().fault is None
    for seed in range(10_000):  # until the watchdog's shortest nap falls within a step
        if (update := ask(engine, prompt=[seed % 100] * 255, logits=True)[-1]).error:
            break
    assert (update.finish_reason, update.error) == ("error", "a step did not finish within step_timeout (1e-09 s)")
    assert engine.stats().fault == update.error
    with pytest.raises(DeviceError, match="step_timeout"):
        ask(engine, prompt=[1])


def test_the_time_in_the_queue_lies_within_the_time_of_the_call(parts):
    engine = parts.start()
    start = time.monotonic()
    [waited] = {update.queued_seconds for update in ask(engine, prompt=[1], max_new_tokens=20)}
    assert 0 < waited < time.monotonic() - start
    assert ask(engine, prompt=[1], max_new_tokens=0)[0].queued_seconds == 0


@pytest.mark.parametrize("kind", [KeyboardInterrupt, OSError])
def test_an_exception_passes_through_a_load_which_keeps_no_array(parts, kind):
    raised, handed_out = kind("stop"), []

    def read(name):
        if len(handed_out) == 5:
            raise raised
        array = parts.arrays[name].copy()
        handed_out.append(weakref.ref(array))
        return array

    with pytest.raises(kind) as caught:
        parts.start(read)
    assert caught.value is raised
    assert [array() for array in handed_out] == [None] * 5


def test_an_array_of_the_wrong_kind_is_refused_by_name(parts):
    for wrong in (np.zeros((2, 2)), np.zeros((2, 2), ">f4"), np.zeros((1, 1, 1), np.float32), None):
        asked = []
        with pytest.raises(ModelError) as caught:
            parts.start(lambda name, asked=asked, wrong=wrong: asked.append(name) or wrong)
        assert asked[-1] in str(caught.value)


def test_arrays_may_be_in_any_memory_order(parts):
    plain, fortran = parts.start(), parts.start(lambda name: np.asfortranarray(parts.arrays[name]))
    assert np.array_equal(*(ask(engine, prompt=[1, 2], logits=True)[0].logits for engine in (plain, fortran)))


def test_a_back_end_serves_one_engine(parts):
    backend = _core.Backend(_core.BackendKind.cpu)
    parts.start(backend=backend)
    with pytest.raises(Error, match="in use elsewhere"):
        parts.start(backend=backend)


def test_the_interpreter_exits_cleanly_under_daemon_threads_that_serve_and_load(folder):
    script = """
        import sys, threading, time
        from test_bindings import Parts, ask

        parts = Parts(sys.argv[1])
        engine = parts.start()
        started = threading.Barrier(5)

        def repeat(work):
            work()
            started.wait()
            while True:
                work()

        def load_slowly():
            parts.start(lambda name: time.sleep(0.0002) or parts.arrays[name])

        for work in (lambda: ask(engine, prompt=[1]), engine.stats, lambda: parts.start().close(), load_slowly):
            threading.Thread(target=repeat, args=[work], daemon=True).start()
        started.wait()
        ask(engine, prompt=[2], max_new_tokens=1)
    """
    path = f"import sys; sys.path.append({str(Path(__file__).parent)!r})\n"
    command = [sys.executable, "-c", path + textwrap.dedent(script), folder]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300, check=False)
    assert (result.returncode, result.stderr) == (0, "")
