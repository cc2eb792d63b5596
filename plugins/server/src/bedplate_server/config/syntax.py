"""`Document`: a TOML or YAML file as plain values, which can say on which line a key is."""

from __future__ import annotations

import os
import re
import tomllib
from collections.abc import Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any, ClassVar

import yaml

from bedplate import SettingsError

_MOST_CHARACTERS = 64 << 10
_MOST_TRIALS = 100
_PASTED_SPACE = re.compile(r"^[^#\"'\n]*\xa0", re.MULTILINE)  # outside comments and quotes
# A key that begins with * or ! is read as an alias or a tag, and must not reach the log.
_QUOTED_VALUE = re.compile(r"(?:(?<=alias)|(?<=tag)|(?<=handle)) ['\"].*")
_MARK = "bedplate_mark"
_SYNTAX_ERRORS = (tomllib.TOMLDecodeError, yaml.YAMLError)


def expanded(path: str | Path) -> Path:
    """Expand a leading `~`. Unlike pathlib, leave it if there is no such user."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def read_text(path: Path, noun: str, most_characters: int) -> str:
    """Return a small file's text. `noun` is what messages call the file."""
    try:
        with expanded(path).open(encoding="utf-8-sig") as file:
            text = file.read(most_characters + 1)
    except OSError as error:
        raise SettingsError(f"Cannot read the {noun} {path}: {error.strerror}.") from None
    except UnicodeError:
        raise SettingsError(f"The {noun} {path} is not UTF-8. Save it as that.") from None
    if len(text) > most_characters:
        raise SettingsError(f"The {noun} {path} has over {most_characters:,} characters. Cut it.")
    return text


class _Loader(yaml.SafeLoader):
    """Leaves scalars as text, as flags are, so that `off` and `0123` mean what they say."""

    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {  # type: ignore[misc]
        first: [each for each in resolvers if each[0].endswith((":null", ":merge"))]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        try:
            return super().construct_object(node, deep)
        except (AttributeError, LookupError):  # The library's way to refuse `!!bool maybe`.
            raise yaml.MarkedYAMLError(
                None, None, "the value does not suit its type", node.start_mark
            ) from None

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        """Refuse a repeated key, of which YAML's library would keep the last."""
        node, seen = super().compose_mapping_node(anchor), set()
        for key, _ in node.value:
            if not isinstance(key, yaml.ScalarNode) or key.value in seen:
                raise yaml.MarkedYAMLError(None, None, "a key must be unique text", key.start_mark)
            seen.add(key.value)
        return node

    def flatten_mapping(self, node: yaml.MappingNode) -> None:
        """Keep one pair for each key, or merges of merges would double at each level."""
        super().flatten_mapping(node)
        node.value = list({key.value: (key, value) for key, value in node.value}.values())


class Document:
    """A parsed config file."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._is_toml = path.suffix.lower() == ".toml"
        if not self._is_toml and path.suffix.lower() not in (".yaml", ".yml"):
            raise SettingsError(f"Name the config {path} .toml, .yaml or .yml, for its format.")
        self._text = read_text(path, "config", _MOST_CHARACTERS)
        if match := _PASTED_SPACE.search(self._text):
            number = self._text.count("\n", 0, match.start()) + 1
            raise SettingsError(
                f"{path}, line {number} has a no-break space, as pasted text may. Type a plain one."
            )
        try:
            self.values = self._parse(self._text)
        except RecursionError:
            raise SettingsError(f"{path} is nested too deeply. Flatten it.") from None
        except yaml.MarkedYAMLError as error:
            line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
            problem = _QUOTED_VALUE.sub("", str(error.problem))
            raise SettingsError(f"{path}{line} is not valid YAML: {problem}.") from None
        except (*_SYNTAX_ERRORS, ValueError) as error:
            kind, reason = "TOML" if self._is_toml else "YAML", str(error).partition("\n")[0]
            raise SettingsError(f"{path} is not valid {kind}: {reason}.") from None

    def place(self, keys: Sequence[str | int]) -> str:
        """Return the file's name, and the line of the innermost of these keys that is in it."""
        for length in range(len(keys), 0, -1):
            if isinstance(keys[length - 1], str) and (line := self._line_of(keys[:length])):
                return f"{self.path}, line {line}"
        return str(self.path)

    def _line_of(self, keys: Sequence[str | int]) -> int | None:
        """tomllib keeps no positions. So rename each occurrence, and see which is this key."""
        *parents, key = keys
        spellings = "[-_]".join(map(re.escape, re.split("[-_]", str(key))))
        matches = re.finditer(rf"(?<![\w-]){spellings}(?![\w-])", self._text)
        for match in islice(matches, _MOST_TRIALS):
            before, after = self._text[: match.start()], self._text[match.end() :]
            with suppress(*_SYNTAX_ERRORS, LookupError, TypeError):
                table = self._parse(before + _MARK + after)
                for parent in parents:
                    table = table[parent]
                if isinstance(table, dict) and _MARK in table:
                    return before.count("\n") + 1
        return None

    def _parse(self, text: str) -> Any:
        return tomllib.loads(text) if self._is_toml else yaml.load(text, _Loader)
