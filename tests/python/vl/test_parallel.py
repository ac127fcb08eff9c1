"""Work on a picture gets done whatever the state of the threads that may help with it."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from turbo.vl import parallel
from turbo.vl.parallel import in_parallel


@pytest.fixture(autouse=True)
def pool(monkeypatch):
    with ThreadPoolExecutor(2) as pool:
        monkeypatch.setattr(parallel, "THREADS", 3)
        monkeypatch.setattr(parallel, "_pool", pool)
        yield pool


def test_items_are_worked_on_at_once_and_come_back_in_order():
    together = threading.Barrier(3, timeout=60)
    assert in_parallel(lambda item: (together.wait(), item)[1], "abcdef") == list("abcdef")


def test_calls_may_nest():
    assert in_parallel(lambda count: sum(in_parallel(abs, range(count))), range(6)) == [0, 0, 1, 3, 6, 10]


def test_the_caller_does_not_wait_for_threads_that_are_busy_or_gone(pool):
    done = threading.Event()
    others = [pool.submit(done.wait, 60) for _ in range(2)]
    assert in_parallel(str, range(3)) == ["0", "1", "2"] and not any(other.done() for other in others)
    done.set()
    pool.shutdown()
    assert in_parallel(str, range(3)) == ["0", "1", "2"]


def test_a_failure_reaches_the_caller():
    with pytest.raises(ZeroDivisionError):
        in_parallel(lambda number: 1 / number, [3, 2, 1, 0])
