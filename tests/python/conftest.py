import os
from pathlib import Path

import pytest
from support.checkpoints import write_checkpoint

import turbo
from turbo import _core

os.environ.setdefault("TURBO_CHECK", "1")
# Ranks may share a card in a later test, and the driver and NCCL read these only once.
os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "32")
os.environ.setdefault("NCCL_MULTI_RANK_GPU_ENABLE", "1")


def pytest_configure(config):
    config.addinivalue_line("markers", "cuda: needs an NVIDIA card and a CUDA build")
    config.addinivalue_line("markers", "ranks: runs several ranks")
    config.addinivalue_line("markers", "whole_card: fills or measures the card, so nothing else may use it meanwhile")


def why_no_cuda():
    search = _core.find_cards()
    if not search.cards:
        return search.problem or "there is no NVIDIA card"
    if not any(Path(_core.__file__).parent.glob("libturbo_cuda_*.so")):
        return "turbo was built without a CUDA library"
    return None


@pytest.fixture(scope="session", params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    """Each value of EngineConfig.device in turn."""
    if request.param == "cuda" and (reason := why_no_cuda()):
        pytest.skip(reason)
    return request.param


@pytest.fixture(scope="session")
def shared():
    """A folder of larger fixtures that the repository does not hold."""
    folder = Path(os.environ.get("TURBO_SHARED") or Path(__file__).resolve().parents[3] / "shared")
    if not folder.is_dir():
        pytest.skip(f"no fixtures at {folder}: set TURBO_SHARED")
    return folder


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The folder of a small random Qwen3, which no test may change."""
    return write_checkpoint(tmp_path_factory.mktemp("tiny"), "qwen3", dtype="float16").folder


@pytest.fixture(scope="session")
def engine(tiny, device):
    """An engine of `tiny` on each device. It stays open, so it leaves the card's memory to other tests."""
    with turbo.Engine(tiny, device=device, session_len=256, max_batch_size=4, cache_tokens=1024, threads=1) as engine:
        yield engine
