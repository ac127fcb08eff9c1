"""Chooses a device for each rank, and opens their back ends."""

import importlib.util
import logging
import os
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

from turbo import _core
from turbo._fields import INT_MAX
from turbo.config import EngineConfig
from turbo.errors import DeviceError, OutOfMemoryError

logger = logging.getLogger(__name__)

_DISPLAY_BYTES = 2**30  # what the plan adds to the margin of a card that drives one


class Device(NamedTuple):
    backend: _core.Backend
    description: _core.DeviceDescription
    threads: int  # of each rank
    name: str


def open_device(config: EngineConfig) -> Device:
    visible = _start_driver(config)
    return _open_cards(config, visible) if visible else _open_cpu(config)


def choose_cards(config: EngineConfig) -> list[_core.Card]:
    """Each rank's card, or none for the CPU."""
    visible = _start_driver(config)
    return _choose_cards(config, visible) if visible else []


def _start_driver(config: EngineConfig) -> list[_core.Card]:
    if config.devices:
        _core.prepare_to_connect([min(ordinal, INT_MAX) for ordinal in config.devices])  # before the driver starts
    return _visible_cards(config)


def _open_cpu(config: EngineConfig) -> Device:
    threads = max((config.threads or _core.default_threads()) // config.tp, 1)
    backend = _core.Backend(_core.BackendKind.cpu, threads=threads, ordinals=range(config.tp))
    description = _core.DeviceDescription(_core.BackendKind.cpu, "CPU", backend.free_bytes()[0])
    return Device(backend, description, threads, backend.names[0])


def _open_cards(config: EngineConfig, visible: list[_core.Card]) -> Device:
    cards = _choose_cards(config, visible)
    ordinals = [card.ordinal for card in cards]
    try:
        backend = _core.Backend(
            _core.BackendKind.cuda,
            ordinals=ordinals,
            library_folder=str(Path(_core.__file__).parent),
            tuning_folder=_tuning_folder(),
            nccl_paths=_nccl_paths(),
        )
    except DeviceError as problem:
        raise _no_fallback(str(problem)) from None
    except OutOfMemoryError as problem:
        # Without a context, the driver does not say how much is free.
        sizes = {f"card {card.ordinal} has {card.total_bytes / 2**30:.2f} GiB": None for card in cards}
        raise OutOfMemoryError(
            f"{problem}\nCUDA itself needs up to 1 GiB free before a model loads ({', '.join(sizes)} in all). "
            "nvidia-smi shows what holds the rest."
        ) from None
    for rank, (card, library) in enumerate(zip(cards, backend.names, strict=True)):
        logger.info("rank %d: card %d, %s at %s, with %s", rank, card.ordinal, card.name, card.bus_id, library)
    if backend.transport:
        logger.info("%d ranks are connected by %s", config.tp, backend.transport)

    # Every rank follows one plan, so the one with the least room decides it.
    shares = [free // ordinals.count(ordinal) for ordinal, free in zip(ordinals, backend.free_bytes(), strict=True)]
    free, card = min(zip(shares, cards, strict=True), key=lambda it: it[0] - it[1].drives_display * _DISPLAY_BYTES)
    alike = 1 if config.devices else len(list(takewhile(lambda other: other.total_bytes >= card.total_bytes, visible)))
    description = _core.DeviceDescription(_core.BackendKind.cuda, card.name, free, card.drives_display, alike)
    return Device(backend, description, 1, ", ".join(dict.fromkeys(backend.names)))


def _visible_cards(config: EngineConfig) -> list[_core.Card]:
    """None for the CPU, which is far slower: `auto` takes it only where there is no card, or the user hid them all."""
    if config.device == "cpu":
        return []
    wants_card = config.device == "cuda" or config.devices is not None
    if not wants_card and os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return []
    search = _core.find_cards()
    if not search.cards and (wants_card or search.unusable):
        raise _no_fallback(search.problem)
    return search.cards


def _choose_cards(config: EngineConfig, visible: list[_core.Card]) -> list[_core.Card]:
    ordinals = config.devices or range(config.tp)
    if max(ordinals) < len(visible):
        return [visible[ordinal] for ordinal in ordinals]
    listed = ", ".join(f"{card.ordinal} ({card.name})" for card in visible)
    if config.devices:
        raise DeviceError(f"devices names card {max(ordinals)}, but the visible cards are {listed}")
    raise DeviceError(
        f"tp={config.tp} needs {config.tp} cards, but the visible cards are {listed}. "
        f"Lower tp to {len(visible)} or less, or check CUDA_VISIBLE_DEVICES."
    )


def _nccl_paths() -> list[str]:
    """Where NVIDIA's wheel puts the library."""
    package = importlib.util.find_spec("nvidia")
    return [str(Path(folder, "nccl", "lib")) for folder in (package and package.submodule_search_locations) or ()]


def _no_fallback(problem: str) -> DeviceError:
    return DeviceError(f'{problem}\nTo run on the CPU instead, pass device="cpu" (--device cpu).')


def _tuning_folder() -> str:
    try:
        return str(Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "turbo")
    except RuntimeError:  # a container's user may have no home
        return ""
