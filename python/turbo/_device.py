"""Chooses a device for each rank, finds how much of it is free, and opens the back ends."""

import importlib.util
import logging
import os
from pathlib import Path
from typing import NamedTuple

from turbo import _cards, _core
from turbo._fields import INT_MAX
from turbo._room import Part, Room, Share, card_room, host_room, ordinals_of, overheads
from turbo.config import EngineConfig
from turbo.errors import DeviceError, Error, OutOfMemoryError

logger = logging.getLogger(__name__)


class Device(NamedTuple):
    backend: _core.Backend
    room: Room
    name: str


def open_device(config: EngineConfig) -> Device:
    if (sizes := len(config._rank_memory)) > config._ranks:
        raise Error(f"gpu_memory gives {sizes} sizes, one for each rank, but tp x pp is {config._ranks}")
    visible = _start_driver(config)
    return _open_cards(config, visible) if visible else _open_cpu(config)


def survey_device(config: EngineConfig) -> Room:
    """The room that `open_device` would find, with no CUDA library and no context."""
    visible = _start_driver(config)
    if not visible:
        return _open_cpu(config).room
    _choose_cards(config, visible)
    return _room(config, visible, {})


def choose_cards(config: EngineConfig) -> list[_core.Card]:
    """Each rank's card, or none for the CPU."""
    visible = _start_driver(config)
    return _choose_cards(config, visible) if visible else []


def _start_driver(config: EngineConfig) -> list[_core.Card]:
    if config.devices:
        _core.prepare_to_connect([min(ordinal, INT_MAX) for ordinal in config.devices])  # before the driver starts
    return _visible_cards(config)


def _open_cpu(config: EngineConfig) -> Device:
    threads = max((config.threads or _core.default_threads()) // config._ranks, 1)
    backend = _core.Backend(_core.BackendKind.cpu, threads=threads, ordinals=range(config._ranks), stages=config.pp)
    return Device(backend, host_room(config, backend.free_bytes()[0], threads), backend.names[0])


def _open_cards(config: EngineConfig, visible: list[_core.Card]) -> Device:
    cards = _choose_cards(config, visible)
    try:
        backend = _core.Backend(
            _core.BackendKind.cuda,
            ordinals=ordinals_of(config),
            stages=config.pp,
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
    return Device(backend, _room(config, visible, held), ", ".join(dict.fromkeys(backend.names)))


def _room(config: EngineConfig, visible: list[_core.Card], measured: dict[int, list[Part]]) -> Room:
    """`measured` is what is held of the cards that are open, by ordinal."""
    cards = {
        card.ordinal: Share(
            card.name, card.total_bytes, measured.get(card.ordinal) or _survey(card, config), card.drives_display
        )
        for card in visible
        if not config.devices or card.ordinal in config.devices
    }
    return card_room(config, cards, _core.Backend(_core.BackendKind.cpu).free_bytes()[0])


def _survey(card: _core.Card, config: EngineConfig) -> list[Part]:
    free = _cards.free_bytes(card.bus_id)
    if free is None:
        others = Part("Other processes", 0, "not known, since the driver's NVML did not answer")
    else:
        others = Part("Other processes", max(card.total_bytes - free, 0), "")
    return [others, *overheads(card.architecture, config)]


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
    ordinals = ordinals_of(config)
    if max(ordinals) < len(visible):
        return [visible[ordinal] for ordinal in ordinals]
    listed = ", ".join(f"{card.ordinal} ({card.name})" for card in visible)
    if config.devices:
        raise DeviceError(f"devices names card {max(ordinals)}, but the visible cards are {listed}")
    raise DeviceError(
        f"{config._layout} needs {config._ranks} cards, but the visible cards are {listed}. "
        f"Lower {'tp' if config.pp == 1 else 'tp x pp'} to {len(visible)} or less, or check CUDA_VISIBLE_DEVICES."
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
