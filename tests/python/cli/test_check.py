import re
from types import SimpleNamespace

import pytest

from turbo import _core
from turbo.cli import main

OPS = [
    "BeginStep",
    "CopyBlocks",
    "Embed",
    "RmsNorm",
    "GatherColumns",
    "Linear",
    "MixExperts",
    "Scale",
    "RopeAndCache, Attention",
    "DeltaNet",
    "Accept",
    "Sample",
    "CutPatches",
    "AddAndNorm",
    "PatchRope",
    "PatchAttention",
]


@pytest.fixture
def check(capsys, monkeypatch):
    """Runs the command on the first two cases of each op. `planted` maps an op to the verdict or error of its first."""
    whole = _core.Suite

    def call(*arguments, planted=None):
        class Short:
            def __init__(self, backend):
                self.suite = whole(backend)
                self.all = self.suite.cases()
                self.kept = [i for i, (op, _) in enumerate(self.all) if i < 2 or self.all[i - 2][0] != op]
                self.planted = dict(planted or {})

            def cases(self):
                return [self.all[i] for i in self.kept]

            def run(self, index):
                outcome = self.planted.pop(self.cases()[index][0], None)
                if isinstance(outcome, BaseException):
                    raise outcome
                return outcome or self.suite.run(self.kept[index])

        monkeypatch.setattr(_core, "Suite", Short)
        return main(["check", *arguments]), capsys.readouterr().out

    return call


def failure(text, fatal=False):
    return SimpleNamespace(share=0, failure=text, fatal=fatal)


def ops_in(report):
    return re.findall(r"^  (\S.*?) +\d+ cases?,", report, re.MULTILINE)


def test_a_good_device_passes_with_a_line_for_each_op(check, device):
    status, report = check("--device", device, "--threads", "2")
    assert status == 0, report
    assert ops_in(report) == OPS + ["Graphs"] * (device == "cuda")
    assert re.match(r"turbo .*, Python 3.*\nOS: .*\nCPU: .*\nNVIDIA driver: ", report)
    assert re.search(r"Linear +2 cases, at worst \d+% of the tolerance", report)
    assert f"library: {device} " in report
    assert report.endswith("All passed.\n")
    if device == "cuda":
        card = _core.find_cards().cards[0]
        assert f"Card 0: {card.name} at {card.bus_id}, sm_{card.architecture}" in report


def test_tp_checks_each_device_once_and_then_the_collectives(check):
    status, report = check("--device", "cpu", "--tp", "2")
    assert status == 0, report
    assert ops_in(report) == OPS
    assert "Collectives among 2 ranks\n  all_reduce, gather and broadcast passed, through host" in report


def test_it_goes_on_after_a_mismatch_and_prints_each_in_full(check):
    status, report = check("--device", "cpu", planted={"Embed": failure("one\n  two"), "Scale": failure("three")})
    assert status == 1
    assert ops_in(report) == OPS
    assert re.search(r"Embed +2 cases, 1 FAILED", report)
    assert re.search(r"FAILED: The CPU, Embed, case \w+: one\n  two\n\nFAILED: The CPU, Scale, case \w+: three", report)


@pytest.mark.parametrize(
    ("stop", "said"), [(failure("an illegal access", True), "an illegal access"), (KeyboardInterrupt(), "interrupted")]
)
def test_a_fault_or_ctrl_c_ends_it_and_keeps_the_failures_so_far(check, stop, said):
    status, report = check("--device", "cpu", "--tp", "2", planted={"Embed": failure("earlier"), "Linear": stop})
    assert status == 1
    assert "earlier" in report
    assert said in report
    assert "Scale" not in report
    assert "Collectives" not in report


def test_a_missing_card_is_reported_with_the_machine(check):
    status, report = check("--devices", "99")
    assert status == 1
    assert re.search(r"NVIDIA driver: .*FAILED: ", report, re.DOTALL)


def test_the_report_names_no_user_folder_or_secret(check, monkeypatch):
    variables = {
        "HOME": "/home/Some One",
        "LOGNAME": "someone",
        "TURBO_NCCL": "/home/Some One/lib/libnccl.so.2",
        "NCCL_DEBUG_FILE": "/scratch/someone/someone.log",
        "NCCL_P2P_DISABLE": "1",
        "TURBO_API_KEY": "secret",
    }
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    text = "kernel tiled-128x64/2: /data/someone/x.so and /dev/shm/nccl"
    _, report = check("--device", "cpu", planted={"BeginStep": failure(text, True)})
    assert not re.search("some ?one|secret|/home|scratch", report, re.IGNORECASE)
    assert "TURBO_NCCL=.../libnccl.so.2\n" in report
    assert "NCCL_P2P_DISABLE=1\n" in report
    assert "kernel tiled-128x64/2: .../x.so and /dev/shm/nccl" in report
