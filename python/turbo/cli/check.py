"""`turbo check`."""

import argparse
import contextlib
import ctypes
import dataclasses
import getpass
import itertools
import os
import platform
import re
from pathlib import Path

from turbo import _core
from turbo._device import choose_cards, open_device
from turbo.cli.flags import add_config_arguments, engine_config
from turbo.cli.version import version
from turbo.config import EngineConfig
from turbo.errors import Error

# Listed, because a variable that merely starts with TURBO_ may hold a secret.
_VARIABLES = re.compile(
    r"TURBO_(ARCH|CHECK|ISA|NCCL)|NCCL_\w+"
    r"|CUDA_(VISIBLE_DEVICES|DEVICE_\w+|LAUNCH_BLOCKING|MODULE_LOADING|FORCE_PTX_JIT)"
)
_PRIVATE_PATH = re.compile(r"(?<![\w./])(~|/(?!(dev|proc|sys)/)[^\s:,'\"/]+)(/[^\s:,'\"/]+)+")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser.add_argument_group("what to check"), ("device", "devices", "tp", "threads"))


def run(args: argparse.Namespace) -> None:
    config = engine_config(args)
    report = _Report()
    try:
        _describe_machine(report)
        _check_devices(config, report)
    except KeyboardInterrupt:
        report.failures.append("The check was interrupted.")
    except Error as problem:
        report.failures.append(str(problem))
    for failure in report.failures:
        report.say(f"\nFAILED: {failure}")
    if report.failures:
        raise Error("the check did not pass. To report a bug, paste all of the above")
    report.say("\nAll passed.")


class _Report:
    """Prints as it goes, so that a hang leaves a trace. It names neither the user nor their folders."""

    def __init__(self) -> None:
        self.failures: list[str] = []
        self._home = self._user = ""
        with contextlib.suppress(KeyError, OSError, RuntimeError):  # a container's user may have no home or name
            self._home = str(Path.home()).rstrip("/")
            self._user = getpass.getuser()

    def say(self, text: str) -> None:
        if self._home:
            text = re.sub(rf"(?<![\w/]){re.escape(self._home)}\b", "~", text)
        print(_PRIVATE_PATH.sub(lambda path: ".../" + self.anonymous(Path(path[0]).name), text), flush=True)

    def anonymous(self, text: str) -> str:
        return text.replace(self._user, "USER") if self._user else text


def _describe_machine(report: _Report) -> None:
    report.say(f"turbo {version()}, Python {platform.python_version()}")
    system = _find("/etc/os-release", r'^PRETTY_NAME="?([^"\n]+)') or platform.system()
    report.say(f"OS: {system}, kernel {platform.release()}, {' '.join(platform.libc_ver())}")
    processor = _find("/proc/cpuinfo", r"^model name\s*: (.+)") or "unknown"
    report.say(f"CPU: {processor} ({platform.machine()}), {_core.default_threads()} usable cores")
    report.say(f"NVIDIA driver: {_driver()}")
    for name in sorted(filter(_VARIABLES.fullmatch, os.environ)):
        value = os.environ[name]
        report.say(f"{name}={value if value.startswith('/') else report.anonymous(value)}")


def _find(file: str, pattern: str) -> str | None:
    try:
        found = re.search(pattern, Path(file).read_text(errors="replace"), re.MULTILINE)
    except OSError:
        return None
    return found[1] if found else None


def _driver() -> str:
    cuda = ctypes.c_int()
    try:
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(cuda))  # which does not start the driver
    except (OSError, AttributeError):
        return "none"
    release = _find("/proc/driver/nvidia/version", r"^NVRM.*?\s(\d+\.\d[\d.]*)") or "unknown release"
    return f"{release}, for CUDA {cuda.value // 1000}.{cuda.value % 1000 // 10}"


def _check_devices(config: EngineConfig, report: _Report) -> None:
    alone = dataclasses.replace(config, tp=1, devices=None)
    devices = {
        f"Card {card.ordinal}: {card.name} at {card.bus_id}, sm_{card.architecture}, "
        f"{card.total_bytes / 2**30:.1f} GiB": dataclasses.replace(alone, devices=[card.ordinal])
        for card in choose_cards(config)
    }
    usable = True
    for title, device in (devices or {"The CPU": alone}).items():
        report.say(f"\n{title}")
        usable &= _check_ops(title.partition(":")[0], device, report)
    if config.tp > 1 and usable:
        report.say(f"\nCollectives among {config.tp} ranks")
        transport = open_device(config).backend.transport  # connecting tries each against known answers
        report.say(f"  all_reduce, gather and broadcast passed, through {transport}")


def _check_ops(name: str, config: EngineConfig, report: _Report) -> bool:
    """False if the device cannot be opened, or has faulted."""
    try:
        device = open_device(config)
        report.say(f"  library: {device.name}")
        suite = _core.Suite(device.backend)
        for op, cases in itertools.groupby(enumerate(suite.cases()), key=lambda case: case[1][0]):
            verdicts = []
            for index, (_, case) in cases:
                verdicts.append(verdict := suite.run(index))
                if verdict.failure:
                    report.failures.append(f"{name}, {op}, case {case}: {verdict.failure}")
                if verdict.fatal:
                    report.say(f"{_summary(op, verdicts)}\n  The device faulted, so the rest was not run.")
                    return False
            report.say(_summary(op, verdicts))
    except Error as problem:
        report.failures.append(f"{name}: {problem}")
        return False
    return True


def _summary(op: str, verdicts: list[_core.Verdict]) -> str:
    failed = sum(bool(verdict.failure) for verdict in verdicts)
    share = max(verdict.share for verdict in verdicts)
    result = f"{failed} FAILED" if failed else f"at worst {share:.0%} of the tolerance" if share else "exact"
    return f"  {op:<24}{len(verdicts):4} {'case, ' if len(verdicts) == 1 else 'cases,'} {result}"
