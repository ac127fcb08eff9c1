"""`turbo bench`."""

import argparse
import dataclasses
import math
import random
import statistics
import time

import numpy as np

from turbo import _core
from turbo._device import open_device
from turbo._runtime import Runtime
from turbo.cli.flags import add_engine_arguments, engine_config
from turbo.config import EngineConfig
from turbo.convert.projection import Slot
from turbo.convert.spec import Experts
from turbo.engine import Engine
from turbo.errors import Error

_PROMPT_TOKENS = 512
_NEW_TOKENS = 128


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--prompt-tokens", type=int, metavar="N", help=f"default: {_PROMPT_TOKENS}, if they fit")
    parser.add_argument("--new-tokens", type=int, metavar="N", help=f"default: {_NEW_TOKENS}, if they fit")
    parser.add_argument("--repeats", type=int, default=3, metavar="N", help="the median is shown; default: %(default)s")
    add_engine_arguments(parser)


def run(args: argparse.Namespace) -> None:
    for name in ("prompt_tokens", "new_tokens", "repeats"):
        if (value := getattr(args, name)) is not None and value < 1:
            raise Error(f"--{name.replace('_', '-')} must be at least 1, not {value}")
    config = dataclasses.replace(engine_config(args), enable_prefix_caching=False)
    bandwidth, device = _measure_device(config)

    with Engine(args.model, config) as engine:
        runtime = engine._runtime
        session_len = runtime.plan.session_len
        prompt_tokens = args.prompt_tokens or max(1, min(_PROMPT_TOKENS, session_len // 2))
        new_tokens = args.new_tokens or max(1, min(_NEW_TOKENS, session_len - prompt_tokens - 1))
        if prompt_tokens + 1 + new_tokens > session_len:
            raise Error(f"{prompt_tokens} + 1 + {new_tokens} tokens do not fit a session_len of {session_len}")

        prompt = random.Random(0).choices(range(runtime.token_limit), k=prompt_tokens)
        _time(engine, prompt, 1)  # the CPU's pages are first touched here
        prefills, decodes = zip(*(_time(engine, prompt, new_tokens) for _ in range(args.repeats)), strict=True)

    prefill, decode = prompt_tokens / statistics.median(prefills), new_tokens / statistics.median(decodes)
    # Of one rank of each stage, which take turns: the bandwidth is one rank's.
    kv_bytes = sum(stage.kv_bytes_per_token for stage in runtime.plan.stages) * (prompt_tokens + new_tokens / 2)
    token_bytes = _weight_bytes_read(runtime, device) / config.tp + kv_bytes
    print(f"{args.model} on {runtime.backend_name}")
    print(f"prefill    {prefill:10,.1f} tokens/s  ({prompt_tokens} tokens)")
    print(f"decode     {decode:10,.1f} tokens/s  ({new_tokens} tokens, reading {token_bytes / 1e6:,.1f} MB for each)")
    print(f"bandwidth  {bandwidth / 1e9:10,.1f} GB/s      (decode uses {decode * token_bytes / bandwidth:.0%})")


def _measure_device(config: EngineConfig) -> tuple[float, _core.DeviceDescription]:
    """Before the model loads, while the device still has room."""
    device = open_device(config)
    return device.backend.read_bandwidth(), device.room.description


def _time(engine: Engine, prompt: list[int], new_tokens: int) -> tuple[float, float]:
    """The seconds until the first token, and those for `new_tokens` more."""
    times = [time.perf_counter()]
    for piece in engine.stream_infer(prompt, max_new_tokens=1 + new_tokens, ignore_eos=True):
        times.append(time.perf_counter())
        if piece.finish_reason == "error":
            raise Error(piece.error_message)
        if len(times) == 2:
            with_first = piece.generate_token_len - 1
    if with_first == new_tokens:  # it all came as one piece, so the two cannot be told apart
        return times[1] - times[0], times[1] - times[0]
    return times[1] - times[0], (times[-1] - times[1]) * new_tokens / (new_tokens - with_first)


def _weight_bytes_read(runtime: Runtime, device: _core.DeviceDescription) -> int:
    """A step reads all of the decoder but the input embedding, of which it takes a row: as much as a tied model holds.

    Of a layer's experts it reads the chosen ones, and the router's rows for all.
    """
    layers, router_bytes = list(runtime.spec.layers), 0
    for index, layer in enumerate(layers):
        if isinstance(experts := layer.feed_forward, Experts):
            layers[index] = dataclasses.replace(layer, feed_forward=dataclasses.replace(experts, count=experts.chosen))
            others = Slot("", experts.count - experts.chosen, runtime.spec.hidden, experts.router, "")
            router_bytes += sum(math.prod(shape) * np.dtype(dtype).itemsize for shape, dtype in others.parts().values())
    spec = dataclasses.replace(runtime.spec, layers=tuple(layers), vision=None, mtp=None)
    if spec.head is not None:
        spec = dataclasses.replace(
            spec, embedding=dataclasses.replace(spec.head, bias=False, column_order=""), head=None
        )
    plan = _core.make_plan(spec.to_core(runtime.token_limit, None), _core.Settings(), device)
    return plan.weights_bytes + router_bytes
