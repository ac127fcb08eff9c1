"""Guided requests: masks reach the sampler in order, and a slow or failing guide troubles only its own request."""

import os
import select
import threading
import weakref
from pathlib import Path

import numpy as np
import pytest
from support.checkpoints import write_checkpoint
from support.engines import is_idle, log_softmax, python, run, wait_until
from test_bindings import Parts, ask

from turbo import _core
from turbo._guide import Guides
from turbo.errors import Error, RequestError


class Residues:
    """Allows the tokens whose remainder by 7 is that of the sum of the tokens so far, plus their number."""

    def __init__(self, vocabulary, before_mask=lambda tokens: None):
        self.vocabulary, self.before_mask, self.tokens, self.threads = vocabulary, before_mask, [], set()

    def allowed(self):
        return np.arange(self.vocabulary) % 7 == (sum(self.tokens) + len(self.tokens)) % 7

    def mask(self):
        self.threads.add(threading.current_thread())
        self.before_mask(self.tokens)
        return words_of(self.allowed())

    def advance(self, token):
        self.threads.add(threading.current_thread())
        self.tokens.append(token)


class Fixed:
    def __init__(self, mask):
        self.mask = lambda: mask

    def advance(self, token):
        pass


def words_of(allowed):
    """With every spare bit set, and a word too many."""
    bits = np.concatenate([allowed, np.ones(32 + -len(allowed) % 32, bool)])
    return np.packbits(bits, bitorder="little").view(np.uint32)


class Stream:
    def __init__(self, guides, guide, prompt=(5, 6), max_new_tokens=6, **fields):
        request, self.outbox = _core.Request(), _core.Outbox()
        for name, value in {"prompt": prompt, "max_new_tokens": max_new_tokens, **fields}.items():
            setattr(request, name, value)
        self.id = guides.submit(request, self.outbox, guide)

    def result(self):
        self.tokens, self.logprobs = [], []
        while True:
            assert select.select([self.outbox], [], [], 120)[0]
            [update] = self.outbox.take()
            self.tokens += update.tokens
            self.logprobs += update.logprobs
            if update.finish_reason:
                return update.finish_reason, update.error


def guide_threads():
    return [thread for thread in threading.enumerate() if thread.name == "turbo guide"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("model"), num_hidden_layers=1).folder


@pytest.fixture(scope="module")
def parts(folder):
    return Parts(folder, cache_tokens=1024)


@pytest.fixture
def engine(parts):
    engine = parts.start()
    yield engine
    engine.close()


@pytest.fixture
def guides(engine):
    guides = Guides(engine)
    yield guides
    guides.close()


def test_each_token_is_the_best_that_its_mask_allows_with_the_models_own_logprob(parts, engine, guides):
    prompts = [[3 + i] * (1 + 5 * i) for i in range(20)]  # more than the cache holds
    used = [Residues(parts.vocabulary) for _ in prompts]
    streams = [Stream(guides, guide, prompt, 12, logprobs=0) for guide, prompt in zip(used, prompts, strict=True)]
    for prompt, stream, guide in zip(prompts, streams, used, strict=True):
        assert stream.result() == ("length", "")
        assert guide.tokens == stream.tokens[:-1] and threading.current_thread() not in guide.threads
        rows = ask(engine, prompt=prompt + guide.tokens, logits=True)[0].logits[len(prompt) - 1 :]
        oracle = Residues(parts.vocabulary)
        for row, token, logprobs in zip(log_softmax(rows), stream.tokens, stream.logprobs, strict=True):
            assert token == np.where(oracle.allowed(), row, -np.inf).argmax()
            assert logprobs == {token: pytest.approx(row[token], abs=1e-5)}  # a few fp32 roundings
            oracle.advance(token)


def test_a_finished_grammar_ends_before_the_minimum_length_and_an_open_one_does_not(parts, guides):
    fields = {"stop_ids": [9], "min_new_tokens": 3, "logit_bias": {9: 100}}
    for allowed, tokens in ([9], [9]), ([9, 40], [40, 40, 40, 9]):
        stream = Stream(guides, Fixed(words_of(np.isin(np.arange(parts.vocabulary), allowed))), **fields)
        assert (stream.result(), stream.tokens) == (("stop", ""), tokens)


def test_a_request_runs_to_its_end_with_nobody_reading_and_its_guide_is_dropped(parts, guides):
    guide = Residues(parts.vocabulary)
    tokens, alive = guide.tokens, weakref.ref(guide)
    Stream(guides, guide)
    del guide
    wait_until(lambda: alive() is None)
    assert len(tokens) == 5


def test_slow_guides_hold_up_no_other(parts, engine, guides):
    compiled, resumed, stuck = threading.Event(), threading.Event(), threading.Semaphore(0)

    def stalling(length, event):
        return Residues(parts.vocabulary, lambda tokens: len(tokens) == length and (stuck.release(), event.wait(120)))

    slow = Stream(guides, stalling(2, resumed))
    assert stuck.acquire(timeout=120)
    assert Stream(guides, Residues(parts.vocabulary)).result() == ("length", "")
    compiling = [Stream(guides, stalling(0, compiled)) for _ in range(12)]
    resumed.set()
    assert slow.result() == ("length", "")
    assert ask(engine, prompt=[1], max_new_tokens=3)[-1].finish_reason == "length"
    assert (engine.stats().waiting, engine.stats().pages_in_use) == (12, 0)
    engine.cancel(compiling[0].id)
    assert compiling[0].result() == ("abort", "")
    compiled.set()
    assert {stream.result() for stream in compiling[1:]} == {("length", "")}


@pytest.mark.parametrize(
    ("length", "problem", "text"),
    [(0, ValueError("no such rule"), "no such rule"), (2, SystemExit(), "SystemExit"), (1, Error("a\ud800"), "a?")],
)
def test_a_guide_that_raises_fails_its_request_alone(parts, engine, guides, length, problem, text):
    def fail(tokens):
        if len(tokens) == length:
            raise problem

    good, *bad = (Stream(guides, Residues(parts.vocabulary, hook)) for hook in [lambda _: None, *[fail] * 10])
    assert good.result() == ("length", "")
    for stream in bad:
        assert (stream.result(), stream.tokens) == (("error", text), good.tokens[:length])
    assert is_idle(engine)


def test_a_bad_mask_fails_its_request_with_the_cause(parts, guides):
    for mask, cause in [
        (np.ones(1, np.uint32), "mask: expected at least"),
        (np.ones(parts.vocabulary), "mask: expected a contiguous array of uint32"),
        (None, "found None"),
        (words_of(np.zeros(parts.vocabulary, bool)), "every token is banned at position 2"),
    ]:
        reason, error = Stream(guides, Fixed(mask)).result()
        assert reason == "error" and cause in error


def test_threads_start_with_the_first_request_and_closing_leaves_nothing(parts, engine):
    threads, descriptors = set(guide_threads()), len(os.listdir("/proc/self/fd"))  # noqa: PTH208
    guides = Guides(engine)
    assert set(guide_threads()) <= threads
    with pytest.raises(RequestError, match="the prompt is empty"):
        Stream(guides, Fixed(None), prompt=[])
    entered = threading.Event()
    # It is cancelled while its guide is at work.
    guide = Residues(parts.vocabulary, lambda tokens: tokens and (entered.set(), wait_until(lambda: is_idle(engine))))
    stream = Stream(guides, guide)
    assert entered.wait(120)
    guides.close()
    guides.close()
    assert stream.result() == ("abort", "")
    with pytest.raises(Error, match="closed"):
        Stream(guides, guide)
    del stream
    wait_until(lambda: set(guide_threads()) <= threads and len(os.listdir("/proc/self/fd")) <= descriptors)  # noqa: PTH208


def test_a_guide_may_close_them_as_the_garbage_collector_might(parts, guides):
    assert Stream(guides, Residues(parts.vocabulary, lambda _: guides.close())).result() == ("abort", "")


def test_a_script_that_forks_and_never_closes_exits_cleanly(folder):
    script = """
        import os, sys, warnings
        sys.path.append(sys.argv[2])
        from test_guide import Guides, Parts, Residues, Stream

        warnings.simplefilter("ignore", DeprecationWarning)
        parts = Parts(sys.argv[1])
        guides = Guides(parts.start())
        Stream(guides, Residues(parts.vocabulary)).result()
        if os.fork() == 0:
            guides.close()
            os._exit(0)
        os.wait()
        streams = [Stream(guides, Residues(parts.vocabulary), max_new_tokens=count) for count in (3, 250, 250)]
        print(streams[0].result()[0])
    """
    result = run(python(script, folder, Path(__file__).parent))
    assert (result.returncode, result.stdout, result.stderr) == (0, "length\n", "")
