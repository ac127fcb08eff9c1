"""A card that others have filled, and what an engine leaves on one. These need the card to themselves."""

import ctypes
import re
from pathlib import Path

import pytest
from support.engines import answer, python, run
from support.ranks import ranks_on

from turbo import Engine, _core

pytestmark = [pytest.mark.cuda, pytest.mark.whole_card, pytest.mark.parametrize("device", ["cuda"], indirect=True)]

# Takes all but 32 MiB of the first card, until its input closes.
HOG = """
import ctypes, sys
from ctypes import byref, c_size_t, c_void_p

cuda, context, free, total = ctypes.CDLL("libcuda.so.1"), c_void_p(), c_size_t(), c_size_t()
assert cuda.cuInit(0) == cuda.cuDevicePrimaryCtxRetain(byref(context), 0) == cuda.cuCtxSetCurrent(context) == 0
for size in (1 << 30, 1 << 25, 1 << 21):
    while cuda.cuMemGetInfo_v2(byref(free), byref(total)) == 0 and free.value >= size + (32 << 20):
        if cuda.cuMemAlloc_v2(byref(c_void_p()), c_size_t(size)) != 0:
            break
print("held", flush=True)
sys.stdin.read()
"""


def test_a_full_card_is_refused_with_the_numbers_and_works_once_it_is_free(tiny, device):
    if not hasattr(ctypes.CDLL("libcuda.so.1"), "cuMemAlloc_v2"):
        pytest.skip("this driver has no cuMemAlloc: a simulator's processes share no card")
    script = """
        import subprocess, sys, turbo

        for _ in ("before this process has a context", "and after"):
            with subprocess.Popen([sys.executable, "-c", sys.argv[2]], stdin=-1, stdout=-1, text=True) as hog:
                assert hog.stdout.readline() == "held\\n"
                try:
                    turbo.Engine(sys.argv[1], device="cuda")
                except turbo.OutOfMemoryError as error:
                    print(repr(error))
            with turbo.Engine(sys.argv[1], device="cuda") as engine:
                print(engine.infer(["Hi"], max_new_tokens=3, ignore_eos=True)[0].generate_token_len)
    """
    result = run(python(script, tiny, HOG))
    assert result.returncode == 0, result.stderr
    lines = result.stdout.splitlines()
    assert lines[1::2] == ["3", "3"], result.stdout
    assert all(re.match(r"OutOfMemoryError.*\d [MG]iB", line) for line in lines[::2]), result.stdout


@pytest.mark.parametrize("tp", [1, pytest.param(2, marks=pytest.mark.ranks)])
def test_ten_engines_leak_no_device_memory(tiny, device, tp):
    fields = ranks_on(device, tp)

    def free_after(engines):
        for _ in range(engines):
            with Engine(tiny, session_len=64, max_batch_size=2, **fields) as engine:
                answer(engine, [1, 2, 3], max_new_tokens=2)
        folder, ordinals = str(Path(_core.__file__).parent), set(fields["devices"] or range(tp))
        probes = (_core.Backend(_core.BackendKind.cuda, ordinals=[card], library_folder=folder) for card in ordinals)
        return sum(probe.free_bytes()[0] for probe in probes)

    before = free_after(1)  # the driver keeps the context and the kernels
    # It hands out memory in pages of 2 MiB, so this is less than one page for every second engine.
    assert before - free_after(10) < 10 << 20
