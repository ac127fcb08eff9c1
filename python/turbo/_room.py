"""Describes devices to the plan: how much room each rank has, and what holds the rest."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from turbo import _cards, _core
from turbo.config import EngineConfig

_AMPLE_BYTES = 2**50


class Part(NamedTuple):
    name: str
    bytes: int
    remark: str


class Share(NamedTuple):
    """A device, or a rank's part of one."""

    name: str
    total_bytes: int
    held: Sequence[Part] = ()  # what is not free before the model loads
    drives_display: bool = False

    @property
    def free_bytes(self) -> int:
        return max(self.total_bytes - sum(part.bytes for part in self.held), 0)

    def among(self, ranks: int) -> "Share":
        held = [part._replace(bytes=-(-part.bytes // ranks)) for part in self.held]
        return self._replace(total_bytes=self.total_bytes // ranks, held=held)


class Room(NamedTuple):
    description: _core.DeviceDescription
    shares: Sequence[Share]  # each rank's, and then the idle cards
    threads: int = 1


def ordinals_of(config: EngineConfig) -> list[int]:
    """Each rank's card, stage by stage."""
    return list(config.devices or range(config._ranks))


def host_room(config: EngineConfig, free_bytes: int, threads: int) -> Room:
    description = _core.DeviceDescription(_core.BackendKind.cpu, "CPU", free_bytes)
    return Room(description, [Share("CPU", free_bytes).among(config._ranks)] * config._ranks, threads)


def card_room(config: EngineConfig, cards: Mapping[int, Share], host_bytes: int) -> Room:
    """`cards` is by ordinal. With tp above 1, what is held of each includes NCCL's buffers."""
    ordinals = ordinals_of(config)
    idle = [] if config.devices else sorted(cards.keys() - ordinals)
    shares, rooms = [], []
    for ordinal in ordinals + idle:
        ranks = max(ordinals.count(ordinal), 1)
        share, nccl = cards[ordinal].among(ranks), _cards.NCCL_BYTES // ranks
        shares.append(share)
        rooms.append(_core.CardRoom(share.free_bytes + (nccl if config.tp > 1 else 0), share.drives_display, nccl))
    name = " and ".join(dict.fromkeys(cards[ordinal].name for ordinal in ordinals))
    description = _core.DeviceDescription(
        _core.BackendKind.cuda, name, host_bytes=host_bytes, cards=rooms, cards_chosen=bool(config.devices)
    )
    return Room(description, shares)


def known_room(config: EngineConfig, named: Mapping[int, _cards.KnownCard]) -> Room:
    """Idle cards, in a host with memory to spare."""
    cards = {
        ordinal: Share(card.name, int(card.usable_gib * _cards.GIB), overheads(card.architecture, config))
        for ordinal, card in named.items()
    }
    return card_room(config, cards, _AMPLE_BYTES)


def overheads(architecture: int, config: EngineConfig) -> list[Part]:
    """What an engine would hold of a card before it makes its plan."""
    context = Part("CUDA context", _cards.context_bytes(architecture), "estimate")
    return [context, Part("NCCL's buffers", _cards.NCCL_BYTES, "estimate")] if config.tp > 1 else [context]
