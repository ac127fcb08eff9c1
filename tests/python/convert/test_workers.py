from contextlib import closing

import numpy as np
import pytest

from turbo.convert.workers import Workers


@pytest.fixture
def workers():
    with closing(Workers()) as workers:
        yield workers


@pytest.mark.parametrize(("count", "total_bytes"), [(0, 0), (5, 1 << 30), (1000, 10), (1000, 200 << 20)])
def test_shares_cover_each_row_once_and_start_on_tiles(workers, count, total_bytes):
    shares = []
    workers.split(count, total_bytes, shares.append, 128)
    assert sorted(row for share in shares for row in range(share.start, share.stop)) == list(range(count))
    assert all(share.start % 128 == 0 for share in shares)


def test_memory_is_reused_only_after_its_last_view_is_dropped(workers):
    view = workers.empty((1024, 1024), "float32")[3:].view(np.uint8)[0]
    address = view.ctypes.data - 3 * 4096
    other = workers.empty((1024, 1024), "float32")
    assert not np.shares_memory(view, other)
    del view
    assert workers.empty((2048, 1024), "bfloat16").ctypes.data == address
