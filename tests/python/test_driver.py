"""A machine whose card cannot be used is told why, and never falls back to the CPU in silence."""

import os
import shutil
import subprocess

import pytest
from support.engines import python, run

DRIVER = """
#include <stdio.h>
int cuInit(unsigned flags) { return INIT; }
int cuGetErrorString(int status, const char** text) { *text = "driver and library do not match"; return 0; }
int cuDriverGetVersion(int* version) { *version = VERSION; return 0; }
int cuDeviceGetCount(int* count) { *count = 1; return 0; }
int cuDeviceGet(int* device, int ordinal) { *device = ordinal; return 0; }
int cuDeviceGetName(char* name, int size, int device) { snprintf(name, size, "GeForce GTX 1080"); return 0; }
int cuDeviceGetPCIBusId(char* id, int size, int device) { snprintf(id, size, "0000:01:00.0"); return 0; }
int cuDeviceTotalMem_v2(size_t* bytes, int device) { *bytes = 8ul << 30; return 0; }
int cuDeviceGetAttribute(int* value, int which, int device) { *value = which == 75 ? 6 : which == 76; return 0; }
"""
START = """
import sys, turbo
try:
    print(turbo.Engine(sys.argv[1], session_len=64).stats().backend)
except turbo.DeviceError as error:
    print("DeviceError:", error)
"""


def start(model, folder, init=0, version=12040, **variables):
    if not shutil.which("cc"):
        pytest.skip("there is no C compiler for a stand-in driver")
    command = ["cc", "-shared", "-fPIC", f"-DINIT={init}", f"-DVERSION={version}", "-xc", "-"]
    subprocess.run([*command, "-o", folder / "libcuda.so.1"], input=DRIVER, text=True, check=True)
    inherited = {name: value for name, value in os.environ.items() if name not in ("CUDA_VISIBLE_DEVICES", "LD_AUDIT")}
    variables["LD_LIBRARY_PATH"] = os.pathsep.join([str(folder), os.environ.get("LD_LIBRARY_PATH", "/usr/lib")])
    return run(python(START, model), env=inherited | variables).stdout


@pytest.mark.parametrize(
    ("driver", "cause"),
    [
        ({"version": 11080}, "supports CUDA 11.8, and turbo needs CUDA 12"),
        ({"init": 803}, "driver and library do not match (803)"),
        ({}, "GeForce GTX 1080 is sm_61"),
    ],
    ids=["too old a driver", "a broken driver", "too old a card"],
)
def test_an_unusable_card_is_an_error_that_names_the_cause(tiny, tmp_path, driver, cause):
    message = start(tiny, tmp_path, **driver)
    assert message.startswith("DeviceError:")
    assert cause in message


def test_a_driver_with_no_card_means_the_cpu(tiny, tmp_path):
    assert start(tiny, tmp_path, init=100).startswith("cpu ")


def test_hiding_the_card_means_the_cpu(tiny, tmp_path):
    assert start(tiny, tmp_path, CUDA_VISIBLE_DEVICES="").startswith("cpu ")
