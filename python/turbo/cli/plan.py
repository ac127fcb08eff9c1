"""`turbo plan`."""

import argparse
import dataclasses
import json

from turbo._cards import GIB, KNOWN_CARDS
from turbo._device import Room, known_room, survey_device
from turbo._fields import byte_count
from turbo._plan import make_plan, open_configured, table
from turbo.cli.flags import add_engine_arguments, engine_config
from turbo.cli.serve import add_server_arguments
from turbo.config import EngineConfig
from turbo.errors import Error, OutOfMemoryError

_JSON_KEYS = (
    *("fits", "device_bytes", "weights_bytes", "workspace_bytes", "cache_bytes", "kv_bytes_per_token"),
    *("state_bytes_per_sequence", "session_len", "max_batch_size", "suggestions"),
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "The other flags of `turbo serve` are accepted too, and change no plan."
    add_server_arguments(parser)
    for action in parser._actions[1:]:  # all but --help
        action.help = argparse.SUPPRESS
    parser.add_argument(
        "--gpu",
        type=str.lower,
        choices=KNOWN_CARDS,
        metavar="NAME",
        help=f"plan for idle cards of this kind, instead of this machine: {', '.join(KNOWN_CARDS)}",
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object instead of the table")
    add_engine_arguments(parser)


def run(args: argparse.Namespace) -> None:
    config = engine_config(args)
    room, config = _named_card(args.gpu, config) if args.gpu else (survey_device(config), config)
    model = open_configured(args.model, config)
    stored = model.stored_spec()
    plan = make_plan(model, stored or model.estimated_spec(), config, room)
    if args.json:
        print(json.dumps({key: getattr(plan, key) for key in _JSON_KEYS}))
    else:
        print(table(plan, room), *plan.notes, sep="\n")
        if not stored and not model.converted:
            print("The weights' size is from config.json, since their files could not be read here.")
    if not plan.fits:
        raise OutOfMemoryError(plan.refusal)


def _named_card(name: str, config: EngineConfig) -> tuple[Room, EngineConfig]:
    """A gpu_memory beyond the card's own describes a refit, and then limits nothing."""
    if config.device == "cpu":
        raise Error("--gpu names a card, but --device is cpu")
    card = KNOWN_CARDS[name]
    extra = 0 if config.gpu_memory is None else byte_count(config.gpu_memory) / GIB - card.sold_as_gib
    if extra > 0:
        card = card._replace(name=f"a refitted {card.name}", usable_gib=card.usable_gib + extra)
        config = dataclasses.replace(config, gpu_memory=None)
    return known_room(card, config), config
