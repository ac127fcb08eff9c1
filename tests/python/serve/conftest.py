import pytest
from support.engines import write_long_winded
from support.servers import serving

import turbo


@pytest.fixture(scope="session")
def cpu_engine(tiny):
    with turbo.Engine(tiny, device="cpu", session_len=512, max_batch_size=4, threads=1) as engine:
        yield engine


@pytest.fixture(scope="session")
def server(cpu_engine):
    """A client of a server of `cpu_engine`, with every setting left out."""
    with serving(cpu_engine) as client:
        yield client


@pytest.fixture(scope="session")
def long_winded(tmp_path_factory):
    return write_long_winded(tmp_path_factory.mktemp("long-winded"))


@pytest.fixture(scope="session")
def endless_engine(long_winded):
    """It runs two requests at once, and one with no limit does not end within a test."""
    with turbo.Engine(long_winded, device="cpu", max_batch_size=2, cache_tokens=2**17, threads=1) as engine:
        yield engine
