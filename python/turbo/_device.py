"""Chooses the device, and opens its back end."""

import os
from pathlib import Path
from typing import NamedTuple

from turbo import _core
from turbo.config import EngineConfig
from turbo.errors import DeviceError


class Device(NamedTuple):
    backend: _core.Backend
    description: _core.DeviceDescription
    threads: int


def open_device(config: EngineConfig) -> Device:
    card = _choose_card(config)
    threads = config.threads or _core.default_threads()
    if card is None:
        backend = _core.Backend(_core.BackendKind.cpu, threads=threads)
        return Device(backend, _core.DeviceDescription(_core.BackendKind.cpu, "CPU", backend.free_bytes()), threads)

    try:
        backend = _core.Backend(
            _core.BackendKind.cuda,
            ordinal=card.ordinal,
            library_folder=str(Path(_core.__file__).parent),
            tuning_folder=_tuning_folder(),
        )
    except DeviceError as problem:
        raise _no_fallback(str(problem)) from None
    description = _core.DeviceDescription(_core.BackendKind.cuda, card.name, backend.free_bytes(), card.drives_display)
    return Device(backend, description, threads)


def _choose_card(config: EngineConfig) -> _core.Card | None:
    """None for the CPU, which is far slower: `auto` takes it only where there is no card, or the user hid them all."""
    if config.device == "cpu":
        return None
    wants_card = config.device == "cuda" or config.devices is not None
    if not wants_card and os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return None

    search = _core.find_cards()
    if not search.cards:
        if wants_card or search.unusable:
            raise _no_fallback(search.problem)
        return None
    ordinal = config.devices[0] if config.devices else 0
    if ordinal >= len(search.cards):
        visible = ", ".join(f"{card.ordinal} ({card.name})" for card in search.cards)
        raise DeviceError(f"devices names card {ordinal}, but the visible cards are {visible}")
    return search.cards[ordinal]


def _no_fallback(problem: str) -> DeviceError:
    return DeviceError(f'{problem}\nTo run on the CPU instead, pass device="cpu" (--device cpu).')


def _tuning_folder() -> str:
    try:
        return str(Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "turbo")
    except RuntimeError:  # a container's user may have no home
        return ""
