"""`turbo plan`."""

import argparse
import json

from turbo._cards import GIB, KNOWN_CARDS, KnownCard
from turbo._device import survey_device
from turbo._plan import make_plan, open_configured, widest_layouts
from turbo._plan_table import layout_table, table
from turbo._room import known_room
from turbo.cli.flags import add_engine_arguments, engine_config
from turbo.cli.serve import add_server_arguments
from turbo.config import EngineConfig
from turbo.errors import Error, OutOfMemoryError

_JSON_KEYS = (
    *("fits", "device_bytes", "weights_bytes", "workspace_bytes", "cache_bytes", "kv_bytes_per_token"),
    *("state_bytes_per_sequence", "session_len", "max_batch_size", "suggestions"),
)
_MOST_CARDS = 8  # that a suggestion counts on, where only their kind is named


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "The other flags of `turbo serve` are accepted too, and change no plan."
    add_server_arguments(parser)
    for action in parser._actions[1:]:  # all but --help
        action.help = argparse.SUPPRESS
    parser.add_argument(
        "--gpu",
        type=_card_names,
        metavar="NAME,...",
        help=f"plan for idle cards of this kind, or for these cards, instead of this machine: {', '.join(KNOWN_CARDS)}",
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object instead of the table")
    add_engine_arguments(parser)


def run(args: argparse.Namespace) -> None:
    config = engine_config(args)
    room = known_room(config, _named_cards(args.gpu, config)) if args.gpu else survey_device(config)
    model = open_configured(args.model, config)
    stored = model.stored_spec()
    spec = stored or model.estimated_spec()
    plan = make_plan(model, spec, config, room)

    listed = max(len(args.gpu or ()), len(config._rank_memory))
    idle = (listed if args.gpu else max(listed, len(room.shares))) > config._ranks
    layouts = widest_layouts(model, spec, config, room) if idle else []
    if args.json:
        found = {key: getattr(plan, key) for key in _JSON_KEYS}
        if listed > 1:
            found["suggestions"] = list(dict.fromkeys([*(flags for flags, _ in layouts), *plan.suggestions]))
        print(json.dumps(found))
    else:
        print(table(plan, room), *plan.notes, sep="\n")
        if not stored and not model.converted:
            print("The weights' size is from config.json, since their files could not be read here.")
        if layouts:
            print(f"\n{layout_table(layouts)}")
    if not plan.fits:
        raise OutOfMemoryError(plan.refusal)


def _card_names(text: str) -> list[str]:
    names = [name.strip() for name in text.lower().split(",")]
    for name in names:
        if name not in KNOWN_CARDS:
            raise argparse.ArgumentTypeError(f"{name!r} is not one of {', '.join(KNOWN_CARDS)}")
    return names


def _named_cards(names: list[str], config: EngineConfig) -> dict[int, KnownCard]:
    """By ordinal. A gpu_memory beyond a card's own describes a refit, unless it is one size for cards of many kinds."""
    if config.device == "cpu":
        raise Error("--gpu names a card, but --device is cpu")
    sizes = config._rank_memory
    ordinals = config.devices or list(range(max(config._ranks, len(sizes))))
    if len(sizes) > len(ordinals):
        raise Error(f"--gpu-memory gives {len(sizes)} sizes, but --devices names {len(ordinals)} ranks")
    if len(names) == 1:
        cards = dict.fromkeys({*range(_MOST_CARDS), *ordinals}, KNOWN_CARDS[names[0]])
    else:
        cards = {ordinal: KNOWN_CARDS[name] for ordinal, name in enumerate(names)}
    if max(ordinals) >= len(cards) and len(names) > 1:
        needs = "--devices" if config.devices else config._layout if config._ranks > len(cards) else "--gpu-memory"
        raise Error(f"{needs} needs {max(ordinals) + 1} cards, but --gpu lists {len(cards)}")
    if len(sizes) == 1:
        sizes_by_card = dict.fromkeys(cards, sizes[0]) if len(set(cards.values())) == 1 else {}
    else:
        sizes_by_card = dict(zip(ordinals, sizes, strict=False))
    return {ordinal: _refitted(card, sizes_by_card.get(ordinal, 0)) for ordinal, card in cards.items()}


def _refitted(card: KnownCard, size: int) -> KnownCard:
    extra = size / GIB - card.sold_as_gib
    return card._replace(name=f"a refitted {card.name}", usable_gib=card.usable_gib + extra) if extra > 0 else card
