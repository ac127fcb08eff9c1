"""The model argument, and a flag for each field of EngineConfig or another such class."""

import argparse
import dataclasses
import json
import typing
from collections.abc import Container
from typing import Any

from turbo._fields import Checked
from turbo.config import EngineConfig


def add_engine_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a hub id, a Hugging Face folder or a converted folder")
    parser.add_argument(
        "--log-level",
        type=str.upper,
        choices=("DEBUG", "INFO", "WARNING", "ERROR", "CRITICAL", "NOTSET", "WARN", "FATAL"),
        default="WARNING",
        metavar="LEVEL",
        help="INFO shows the memory plan",
    )
    # LMDeploy's. There is one engine.
    parser.add_argument("--backend", choices=("turbomind", "pytorch"), help=argparse.SUPPRESS)

    group = parser.add_argument_group("engine", "A size that is left out is chosen to fit the device.")
    add_config_arguments(group)


def add_config_arguments(
    group: argparse._ArgumentGroup, only: Container[str] | None = None, kind: type[Checked] = EngineConfig
) -> None:
    for field in dataclasses.fields(kind):
        if only is not None and field.name not in only:
            continue
        flag = "--" + field.name.rstrip("_").replace("_", "-")
        summary = field.metadata["help"] or argparse.SUPPRESS
        group.add_argument(flag, dest=field.name, default=argparse.SUPPRESS, help=summary, **_syntax(field.type))


def engine_config(args: argparse.Namespace) -> EngineConfig:
    return EngineConfig(**given_fields(args, EngineConfig))


def given_fields(args: argparse.Namespace, kind: type[Checked]) -> dict[str, Any]:
    return {field.name: getattr(args, field.name) for field in dataclasses.fields(kind) if field.name in args}


def card_list(text: str) -> list[int]:
    return [int(card) for card in text.split(",")]


def _integer_or_text(text: str) -> int | str:
    return int(text) if text.isdecimal() else text


def _syntax(annotation: Any) -> dict[str, Any]:
    """How argparse reads a field of this type."""
    kinds = [typing.get_origin(kind) or kind for kind in typing.get_args(annotation) or (annotation,)]
    if int in kinds and str in kinds:
        return {"type": _integer_or_text, "metavar": "TEXT"}
    if annotation == list[str] | None:
        return {"nargs": "+", "action": "extend", "metavar": "NAME"}
    known: dict[type, dict[str, Any]] = {
        bool: {"action": argparse.BooleanOptionalAction},
        str: {"metavar": "TEXT"},
        int: {"type": int, "metavar": "N"},
        float: {"type": float, "metavar": "X"},
        list: {"type": card_list, "metavar": "N,..."},
        dict: {"type": json.loads, "metavar": "JSON"},
    }
    return next(syntax for kind, syntax in known.items() if kind in kinds)
