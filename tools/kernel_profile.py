"""Where one of turbo's steps spends its time on the card, kernel by kernel. It needs torch, for its CUPTI profiler."""

import itertools
import json
import re
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

Event = dict[str, Any]  # of a Chrome trace: it starts at "ts" and lasts "dur", in microseconds


def trace(work: Callable[[], object]) -> list[Event]:
    from torch.profiler import ProfilerActivity, profile

    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        work()
    with tempfile.NamedTemporaryFile(suffix=".json") as file:
        profiler.export_chrome_trace(file.name)
        events = json.loads(Path(file.name).read_text())["traceEvents"]
    return sorted((event for event in events if event.get("cat") == "kernel"), key=lambda event: event["ts"])


def late_step(events: list[Event]) -> list[Event]:
    """One of the last, before any stream has ended."""
    starts = [index for index, event in enumerate(events) if "begin_step" in event["name"]]
    return events[starts[-8] : starts[-7]]


def table(events: list[Event]) -> str:
    """A kernel that starts before the one ahead of it has ended is charged only from that end."""
    times: dict[str, list[float]] = {}
    ends = list(itertools.accumulate((event["ts"] + event["dur"] for event in events), max))
    for event, before, end in zip(events, [events[0]["ts"], *ends], ends, strict=False):
        name = re.sub(r"void |\(anonymous namespace\)::|\w+::", "", event["name"]).partition("(")[0][:90]
        times.setdefault(f"{name} {event['args']['grid']}", []).append(end - max(before, event["ts"]))
    whole = ends[-1] - events[0]["ts"]
    idle = whole - sum(map(sum, times.values()))
    lines = [
        f"{whole:,.0f} µs in {len(events)} kernels, {idle:,.0f} of them idle",
        "share  count   µs each  kernel, grid",
    ]
    for name, each in sorted(times.items(), key=lambda item: -sum(item[1])):
        lines.append(f"{sum(each) / whole:5.1%} {len(each):6} {sum(each) / len(each):9.1f}  {name}")
    return "\n".join(lines)
