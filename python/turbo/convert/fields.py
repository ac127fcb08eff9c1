"""Typed access to the fields of a JSON file."""

import json
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from turbo.errors import ModelError
from turbo.files import read_json

LARGEST_INTEGER = 2**31 - 1  # the runtime's sizes are int32


@dataclass(frozen=True)
class Fields:
    """A JSON object whose errors name the file and the field. A null counts as absent; no default means required."""

    values: dict[str, Any]
    file: Path
    prefix: str = ""

    @classmethod
    def read(cls, file: Path) -> "Fields":
        return cls(read_json(file), file)

    def overridden(self, changes: Mapping[str, Any]) -> "Fields":
        """An object is laid over an object field by field. Any other value replaces what was there."""
        values = dict(self.values)
        for key, change in changes.items():
            nested = isinstance(change, Mapping) and isinstance(values.get(key), dict)
            values[key] = self.object(key).overridden(change).values if nested else change
        return Fields(values, self.file, self.prefix)

    def __contains__(self, key: str) -> bool:
        return self.values.get(key) is not None

    def error(self, key: str, problem: str) -> ModelError:
        return ModelError(f"{self.file}: {self.prefix}{key} {problem}")

    def unsupported(self, key: str, supported: str) -> ModelError:
        return self.error(key, f"is {_show(self.values.get(key))}, which is not supported (turbo takes {supported})")

    def integer(self, key: str, default: int | None = None, *, least: int = 1, most: int = LARGEST_INTEGER) -> int:
        value = self._get(key, default)
        if type(value) not in (int, float) or not least <= value <= most or value != int(value):
            raise self._expected(key, f"a whole number from {least} to {most}")
        return int(value)

    def number(self, key: str, default: float | None = None, *, zero: bool = False) -> float:
        value = self._get(key, default)
        if type(value) not in (int, float) or not 0 <= value <= sys.float_info.max or (value == 0 and not zero):
            raise self._expected(key, "a positive number")
        return float(value)

    def numbers(self, key: str, count: int, default: float | None = None, *, zero: bool = False) -> tuple[float, ...]:
        """A lone number stands for all."""
        value = self._get(key, default)
        values = value if isinstance(value, list) else [value] * count
        if len(values) != count or None in values:
            raise self._expected(key, f"a list of {count} numbers")
        return tuple(self.overridden({key: each}).number(key, zero=zero) for each in values)

    def flag(self, key: str, default: bool | None = None) -> bool:
        value = self._get(key, default)
        if value not in (True, False):
            raise self._expected(key, "true or false")
        return bool(value)

    def text(self, key: str, default: str | None = None) -> str:
        value = self._get(key, default)
        if not isinstance(value, str):
            raise self._expected(key, "a string")
        return value

    def choice(self, key: str, choices: Sequence[str], default: str | None = None) -> str:
        value = self.text(key, default).lower()
        if value not in choices:
            raise self.unsupported(key, ", ".join(choices))
        return value

    def texts(self, key: str) -> list[str]:
        return self._list(key, (str,), "a list of strings")

    def integers(self, key: str, wanted: str = "a list of whole numbers") -> list[int]:
        values = self._list(key, (int, float), wanted)
        if any(value % 1 != 0 for value in values):
            raise self._expected(key, wanted)
        return [int(value) for value in values]

    def token_ids(self, key: str) -> list[int]:
        return self.integers(key, "a token id or a list of them")

    def object(self, key: str) -> "Fields":
        value = self._get(key, {})
        if not isinstance(value, dict):
            raise self._expected(key, "an object")
        return Fields(value, self.file, f"{self.prefix}{key}.")

    def objects(self, key: str) -> list["Fields"]:
        values = self._list(key, (dict,), "a list of objects")
        return [Fields(value, self.file, f"{self.prefix}{key}.{index}.") for index, value in enumerate(values)]

    def _list(self, key: str, kinds: tuple[type, ...], wanted: str) -> list[Any]:
        value = self._get(key, [])
        values = value if isinstance(value, list) else [value]
        if any(type(item) not in kinds for item in values):
            raise self._expected(key, wanted)
        return values

    def _get(self, key: str, default: Any) -> Any:
        if key in self:
            return self.values[key]
        if default is None:
            raise self.error(key, "is missing")
        return default

    def _expected(self, key: str, wanted: str) -> ModelError:
        return self.error(key, f"must be {wanted}, but is {_show(self.values.get(key))}")


def _show(value: Any) -> str:
    text = json.dumps(value, ensure_ascii=False)
    return text if len(text) <= 80 else text[:77] + "..."
