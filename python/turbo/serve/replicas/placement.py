"""What each replica asks of the cluster, and whether there is room for all of them."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

from turbo import _core
from turbo._device import choose_cards
from turbo._room import ordinals_of
from turbo.config import EngineConfig
from turbo.errors import DeviceError, Error


class Machine(NamedTuple):
    """What is free on one node."""

    name: str
    cpus: int
    gpus: int


class Share(NamedTuple):
    """One replica's."""

    cpus: int
    gpus: int
    engine: EngineConfig  # which keeps within it


def this_machine(engine: EngineConfig, count: int) -> Machine:
    """CPU replicas divide its cores. Threads that the user asks for are never refused."""
    if choose_cards(engine):
        return Machine("this machine", 0, len(_core.find_cards().cards))
    return Machine("this machine", count * (engine.threads or max(_core.default_threads() // count, 1)), 0)


def share_of(engine: EngineConfig, count: int, machines: Sequence[Machine], *, has_gpus: bool) -> Share:
    """`has_gpus` says that the cluster has any, free or not: `auto` never falls back to the CPU."""
    if engine.device == "cuda" or engine.devices or (engine.device == "auto" and has_gpus):
        gpus = _cards_needed(engine)
        _check_room(count, gpus, "GPU", [(machine.name, machine.gpus) for machine in machines])
        return Share(0, gpus, dataclasses.replace(engine, device="cuda"))
    free = [machine.cpus for machine in machines]
    fitting = (threads for threads in range(max(free, default=0), 0, -1) if _fit(threads, free) >= count)
    threads = engine.threads or next(fitting, 1)
    _check_room(count, threads, "CPU", [(machine.name, machine.cpus) for machine in machines])
    return Share(threads, 0, dataclasses.replace(engine, threads=threads))


def _cards_needed(engine: EngineConfig) -> int:
    cards = set(ordinals_of(engine))
    if max(cards) >= len(cards):
        raise Error(
            f"with --replicas, --devices numbers each replica's own cards from 0, so it cannot be {engine.devices}: "
            "choose a machine's cards with CUDA_VISIBLE_DEVICES"
        )
    return len(cards)


def _fit(each: int, free: Sequence[int]) -> int:
    return sum(amount // each for amount in free)


def _check_room(count: int, each: int, kind: str, free: Sequence[tuple[str, int]]) -> None:
    if (room := _fit(each, [amount for _, amount in free])) < count:
        listed = ", ".join(f"{name} has {amount} free" for name, amount in free)
        remedy = "--tp or --pp" if kind == "GPU" else "--threads"
        raise DeviceError(
            f"--replicas {count} needs {each} {kind}{'s' * (each > 1)} on one machine for each replica, and there is "
            f"room for {room}: {listed}. Lower --replicas, {remedy}."
        )
