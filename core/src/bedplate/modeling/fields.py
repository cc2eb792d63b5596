"""Typed access to the values in `config.json`, with errors that name the key."""

from __future__ import annotations

import json
import textwrap
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from bedplate.plugin import ModelError, UnsupportedError

LARGEST_COUNT = 2**24
"""Larger than any real dimension. Above it, float32 cannot tell neighbouring positions apart."""
_LARGEST_NUMBER = 1e30


def read_json(path: Path) -> dict[str, Any]:
    """Return the object that the file holds. Raise `ModelError`, naming the file and the cause."""
    content = read_json_value(path)
    if not isinstance(content, dict):
        raise ModelError(f"{path} must hold a JSON object. Correct it or download it again.")
    return content


def read_json_value(path: Path) -> Any:
    """Return any JSON value that the file holds. Raise as `read_json` does."""
    try:
        return json.loads(path.read_bytes())
    except OSError as error:
        raise ModelError(
            f"Cannot read {path}: {error.strerror}. Check that the checkpoint is complete."
        ) from error
    except (ValueError, RecursionError) as error:
        raise ModelError(
            f"{path} is not valid JSON: {error}. Correct it or download it again."
        ) from error


class Fields:
    """Reads a JSON object's values by type. An error names the file, the key and its value.

    A null counts as missing, and a key with no default is required.
    """

    def __init__(self, raw: Mapping[str, Any], prefix: str = "", file: str = "config.json") -> None:
        self.raw = raw
        self._prefix = prefix
        self._file = file

    def __contains__(self, key: str) -> bool:
        return self.raw.get(key) is not None

    def changed(self, raw: Mapping[str, Any]) -> Fields:
        """Return a reader of other values, whose errors name the same place in the file."""
        return Fields(raw, self._prefix, self._file)

    def spelling(self, *keys: str) -> str:
        """Return the first of these synonyms that is present, or else the last."""
        return next((key for key in keys if key in self), keys[-1])

    def count(
        self, key: str, default: int | None = None, *, least: int = 1, most: int = LARGEST_COUNT
    ) -> int:
        """Return a whole number from `least` to `most`."""
        value = self._value(key, default)
        if type(value) not in (int, float) or not least <= value <= most or value % 1:
            raise self.invalid(key, f"must be a whole number from {least} to {most}")
        return int(value)

    def divisor(self, key: str, default: int | None, whole_name: str, whole: int) -> int:
        """Return a count that divides `whole`, which an error calls `whole_name`."""
        if whole % (value := self.count(key, default)):
            raise self.invalid(key, f"must divide {whole_name} ({whole})")
        return value

    def number(self, key: str, default: float | None = None, *, above: float = 0) -> float:
        value = self._value(key, default)
        if type(value) not in (int, float) or not above < value <= _LARGEST_NUMBER:
            raise self.invalid(key, f"must be a number above {above}, up to {_LARGEST_NUMBER}")
        return float(value)

    def flag(self, key: str, default: bool) -> bool:
        value = self._value(key, default)
        if not isinstance(value, bool):
            raise self.invalid(key, "must be true or false")
        return value

    def text(self, key: str, default: str | None = None) -> str:
        value = self._value(key, default)
        if not isinstance(value, str):
            raise self.invalid(key, "must be a string")
        return value

    def texts(self, key: str) -> list[str]:
        value = self._value(key, [])
        if not isinstance(value, list) or not all(isinstance(item, str) for item in value):
            raise self.invalid(key, "must be a list of strings")
        return value

    def indices(self, key: str) -> list[int]:
        value = self._value(key, [])
        if not isinstance(value, list) or not all(type(item) is int for item in value):
            raise self.invalid(key, "must be a list of whole numbers")
        return value

    def section(self, key: str) -> Fields:
        """Return a nested object, which is empty if the key is missing."""
        value = self._value(key, {})
        if not isinstance(value, dict):
            raise self.invalid(key, "must be an object")
        return Fields(value, f"{self._prefix}{key}.", self._file)

    def invalid(self, key: str, rule: str) -> ModelError:
        """Return the error for a wrong value. `rule` follows the key, as in "must be even"."""
        return ModelError(
            f"In {self._file}, {self._show(key)} {rule}. Correct the file or download it again."
        )

    def unsupported(self, key: str, advice: str = "Choose a model without it.") -> UnsupportedError:
        """Return the error for a valid value that is not implemented."""
        return UnsupportedError(
            f"{self._file} asks for {self._show(key)}, which Bedplate does not implement. {advice}"
        )

    def _value(self, key: str, default: Any) -> Any:
        if key in self:
            return self.raw[key]
        if default is None:
            raise self.invalid(key, "is required")
        return default

    def _show(self, key: str) -> str:
        value = textwrap.shorten(json.dumps(self.raw.get(key)), 80, placeholder=" ...")
        return f"{self._prefix}{key}={value}" if key in self else self._prefix + key
