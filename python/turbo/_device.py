"""Chooses a device for each rank, says how much room it has, and opens the back ends."""

import importlib.util
import logging
import os
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

from turbo import _cards, _core
from turbo._fields import INT_MAX
from turbo.config import EngineConfig
from turbo.errors import DeviceError, OutOfMemoryError

logger = logging.getLogger(__name__)

_DISPLAY_BYTES = 2**30  # what the plan adds to the margin of a card that drives one
_MOST_CARDS = 8  # that a suggestion counts on in a machine that is only named
_AMPLE_BYTES = 2**50


class Part(NamedTuple):
    name: str
    bytes: int
    remark: str


class Room(NamedTuple):
    """One rank's part of the tightest device."""

    description: _core.DeviceDescription
    total_bytes: int
    held: list[Part]  # what is not free before the model loads
    threads: int = 1


class Device(NamedTuple):
    backend: _core.Backend
    room: Room
    name: str


def open_device(config: EngineConfig) -> Device:
    visible = _start_driver(config)
    return _open_cards(config, visible) if visible else _open_cpu(config)


def survey_device(config: EngineConfig) -> Room:
    """The room that `open_device` would find, with no CUDA library and no context."""
    visible = _start_driver(config)
    if not visible:
        return _open_cpu(config).room
    held = {}
    for card in _choose_cards(config, visible):
        free = _cards.free_bytes(card.bus_id)
        if free is None:
            others = Part("Other processes", 0, "not known, since the driver's NVML did not answer")
        else:
            others = Part("Other processes", max(card.total_bytes - free, 0), "")
        held[card.ordinal] = [others, *_overheads(card.architecture, config)]
    return _tightest(config, visible, held)


def known_room(card: _cards.KnownCard, config: EngineConfig) -> Room:
    """Idle cards of one kind, in a host with memory to spare."""
    ordinals = list(config.devices or range(config.tp))
    total = int(card.usable_gib * _cards.GIB)
    total, held = _share(total, _overheads(card.architecture, config), max(map(ordinals.count, ordinals)))
    free, cards = max(total - sum(part.bytes for part in held), 0), 1 if config.devices else _MOST_CARDS
    return Room(
        _core.DeviceDescription(_core.BackendKind.cuda, card.name, free, False, cards, _AMPLE_BYTES), total, held
    )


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
    return Device(backend, Room(description, description.free_bytes // config.tp, [], threads), backend.names[0])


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

    users = "the CUDA context, " + ("NCCL's buffers, " if config.tp > 1 else "") + "and other processes"
    held = {
        card.ordinal: [Part("In use", card.total_bytes - free, f"measured: {users}")]
        for card, free in zip(cards, backend.free_bytes(), strict=True)
    }
    return Device(backend, _tightest(config, visible, held), ", ".join(dict.fromkeys(backend.names)))


def _tightest(config: EngineConfig, visible: list[_core.Card], held: dict[int, list[Part]]) -> Room:
    """Every rank follows one plan, so the one with the least room decides it. `held` is by card."""
    ordinals = list(config.devices or range(config.tp))
    host_bytes = _core.Backend(_core.BackendKind.cpu).free_bytes()[0]
    rooms = []
    for ordinal, parts in held.items():
        card = visible[ordinal]
        total, parts = _share(card.total_bytes, parts, ordinals.count(ordinal))
        free = max(total - sum(part.bytes for part in parts), 0)
        alike = 1 if config.devices else _count_at_least(card.total_bytes, visible)
        description = _core.DeviceDescription(
            _core.BackendKind.cuda, card.name, free, card.drives_display, alike, host_bytes
        )
        rooms.append((free - card.drives_display * _DISPLAY_BYTES, Room(description, total, parts)))
    return min(rooms, key=lambda it: it[0])[1]


def _count_at_least(total_bytes: int, visible: list[_core.Card]) -> int:
    return len(list(takewhile(lambda card: card.total_bytes >= total_bytes, visible)))


def _share(total_bytes: int, held: list[Part], ranks: int) -> tuple[int, list[Part]]:
    return total_bytes // ranks, [part._replace(bytes=-(-part.bytes // ranks)) for part in held]


def _overheads(architecture: int, config: EngineConfig) -> list[Part]:
    context = Part("CUDA context", _cards.context_bytes(architecture), "estimate")
    return [context, Part("NCCL's buffers", _cards.NCCL_BYTES, "estimate")] if config.tp > 1 else [context]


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
