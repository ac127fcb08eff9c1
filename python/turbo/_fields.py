"""Dataclasses whose fields check themselves, and the checks.

A check returns the value in its plain Python type, or raises ValueError with what the value must be.
"""

import contextlib
import dataclasses
import difflib
import json
import math
import numbers
import os
import re
import reprlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any, ClassVar, TypeVar

import numpy as np

from turbo.errors import Error

Check = Callable[[Any], Any]
T = TypeVar("T", bound="Checked")

INT_MAX = 2**31 - 1


def option(default: Any, check: Check, help: str = "") -> Any:
    """A field of a Checked dataclass. One whose default is None may be None."""
    return dataclasses.field(default=default, metadata={"check": check, "help": help})


@dataclasses.dataclass(slots=True)
class Checked:
    """Checks each field when it is made. Fields may be set afterwards, so whoever uses one takes a `checked_copy`."""

    _error: ClassVar[type[Error]] = Error

    def __new__(cls: type[T], *_: Any, **given: Any) -> T:
        known = [field.name for field in dataclasses.fields(cls)]
        for name in given:
            if name not in known:
                raise cls._error(f"{cls.__name__} has no field {name!r}{did_you_mean(name, known)}")
        return object.__new__(cls)

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if value is field.default:
                continue
            try:
                setattr(self, field.name, field.metadata["check"](value))
            except ValueError as problem:
                raise self._error(f"{field.name} must be {problem}, not {shown(value)}") from None


def checked_copy(kind: type[T], config: T | None, fields: Mapping[str, Any]) -> T:
    """`config`, or the defaults, with `fields` laid over it."""
    if config is None:
        return kind(**fields)
    if not isinstance(config, kind):
        raise kind._error(f"expected a turbo.{kind.__name__} or None, not {shown(config)}")
    return dataclasses.replace(config, **fields)


def shown(value: Any) -> str:
    """A short repr, for a message."""
    try:
        return reprlib.repr(value)
    except ValueError:  # Python refuses to print an integer of thousands of digits
        return "a value too long to print"


def did_you_mean(name: str, known: Iterable[str]) -> str:
    closest = difflib.get_close_matches(name, list(known), n=1, cutoff=0.6)
    return f"; did you mean {closest[0]!r}?" if closest else ""


def is_integer(value: Any) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool)


def integer(least: int, most: int | None = None) -> Check:
    def check(value: Any) -> int:
        if not is_integer(value) or value < least or (most is not None and value > most):
            raise ValueError(f"an integer from {least} " + ("up" if most is None else f"to {most}"))
        return int(value)

    return check


def number(low: float, high: float, ends: str = "[]") -> Check:
    """`ends` is written as in mathematics: "(]" leaves `low` out."""

    def check(value: Any) -> float:
        inside = is_number(value) and low <= value <= high
        if not inside or (value == low and ends[0] == "(") or (value == high and ends[1] == ")"):
            raise ValueError(f"a number in {ends[0]}{low:g}, {high:g}{ends[1]}")
        return float(value)

    return check


def flag(value: Any) -> bool:
    if not isinstance(value, numbers.Integral | np.bool_) or value not in (0, 1):
        raise ValueError("True or False")
    return bool(value)


def text(value: Any) -> str:
    if not isinstance(value, str):
        raise ValueError("a string")
    return value


def path(value: Any) -> str:
    if not isinstance(value, str | os.PathLike):
        raise ValueError("a path")
    return os.fsdecode(value)


def one_of(*choices: str) -> Check:
    def check(value: Any) -> str:
        if not isinstance(value, str) or value not in choices:
            raise ValueError("one of " + ", ".join(map(repr, choices)))
        return value

    return check


def json_object(value: Any) -> dict[str, Any]:
    """Returns a copy."""
    with contextlib.suppress(TypeError, ValueError, RecursionError):
        if isinstance(value, dict):
            return dict(json.loads(json.dumps(value)))
    raise ValueError("a JSON object")


def only(allowed: Any, feature: str) -> Check:
    """For a field that is there to be refused, since ignoring it would change what the user gets."""

    def check(value: Any) -> Any:
        comparable = value is None or isinstance(value, numbers.Real | str)
        if not comparable or value not in (allowed, None):
            raise ValueError(f"{allowed!r} (turbo does not support {feature})")
        return allowed

    return check


def optional(check: Check) -> Check:
    return lambda value: None if value is None else check(value)


def words(value: Any) -> list[str]:
    items = [value] if isinstance(value, str) else value
    if not isinstance(items, list | tuple | set | frozenset) or not all(isinstance(x, str) and x for x in items):
        raise ValueError("a list of strings that are not empty")
    return list(items)


def indices(value: Any) -> list[int]:
    items = value.tolist() if hasattr(value, "tolist") else value
    if not isinstance(items, list | tuple | set | frozenset | range) or not all(
        is_integer(x) and x >= 0 for x in items
    ):
        raise ValueError("a list of integers from 0 up")
    return [int(x) for x in items]


def biases(value: Any) -> dict[int, float]:
    """JSON has only strings for keys, so "17" is token 17."""

    def valid(token: Any, bias: Any) -> bool:
        is_token = token.isdecimal() and len(token) < 20 if isinstance(token, str) else is_integer(token) and token >= 0
        return is_token and is_number(bias) and (abs(bias) <= 1e30 or bias == -math.inf)

    if not isinstance(value, Mapping) or not all(valid(*item) for item in value.items()):
        raise ValueError("a dict from token ids to numbers that are finite or -inf")
    return {int(token): float(bias) for token, bias in value.items()}


def byte_count(value: Any) -> int:
    count = 0
    if is_integer(value):
        count = int(value)
    elif isinstance(value, str) and (
        size := re.fullmatch(r"\s*(\d{1,19}\.?\d*) *(?:([KMGT])(I?))?B?\s*", value.upper())
    ):
        power = "KMGT".index(size[2]) + 1 if size[2] else 0
        count = int(float(size[1]) * (1024 if size[3] else 1000) ** power)
    if not 0 < count < 2**62:
        raise ValueError("a size such as '22GiB', or a number of bytes")
    return count
