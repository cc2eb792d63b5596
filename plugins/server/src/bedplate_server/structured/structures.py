"""Validates `extra["structured"]`: the schema, regex or choices that a reply must match."""

from __future__ import annotations

import json
import reprlib
from dataclasses import dataclass
from typing import Any

from llguidance import regex_to_lark

from bedplate.plugin import RequestError
from bedplate_server.structured.lark import quote

MAX_GRAMMAR_BYTES = 256 * 1024


@dataclass(frozen=True)
class JsonStructure:
    """A request for JSON that fits a schema. The schema is kept as text, to be hashable."""

    schema_text: str
    is_strict: bool


@dataclass(frozen=True)
class TextStructure:
    """A request for text that matches a regex, or is one of some choices."""

    expression: str
    """The regex or the choices, as the body of a Lark terminal."""


def read_structure(wanted: Any) -> JsonStructure | TextStructure:
    fields = dict(wanted) if isinstance(wanted, dict) else {}
    is_strict = True
    if "json" in fields and isinstance(fields.get("strict"), bool):
        is_strict = fields.pop("strict")
    match list(fields.items()):
        case [("json", dict(schema))]:
            return JsonStructure(dump_schema(schema, "schema", "extra"), is_strict)
        case [("json", True)]:
            return JsonStructure("{}", is_strict)
        case [("json_object", True)]:
            return JsonStructure('{"type":"object"}', is_strict)
        case [("regex", str(pattern))]:
            pattern = regex_to_lark(_check_text(pattern, "regex"), use_ascii="d")
            return TextStructure(f"/(?u){pattern}/")
        case [("choice", [_, *_] as choices)] if all(isinstance(each, str) for each in choices):
            spelt = _check_text(" | ".join(map(quote, choices)), "list of choices")
            return TextStructure(f"({spelt})")
    raise RequestError(
        f"Structured output cannot be made of {reprlib.repr(wanted)}. Give exactly one of "
        "json (a schema, as an object, and optionally strict, true or false), json_object (true), "
        "regex (a string) and choice (a list of at least one string).",
        "extra",
    )


def dump_schema(schema: Any, noun: str, param: str, max_bytes: int = MAX_GRAMMAR_BYTES) -> str:
    """Return a schema as compact JSON, or raise if it is not JSON data or is too large."""
    try:
        text = json.dumps(schema, ensure_ascii=False, allow_nan=False, separators=(",", ":"))
    except (TypeError, ValueError, RecursionError) as error:
        raise RequestError(f"The {noun} is not JSON data: {error}.", param) from None
    return _check_text(text, noun, param, max_bytes)


def _check_text(
    text: str, noun: str, param: str = "extra", max_bytes: int = MAX_GRAMMAR_BYTES
) -> str:
    try:
        size = len(text.encode())
    except UnicodeEncodeError:
        raise RequestError(f"The {noun} has a lone surrogate. Remove it.", param) from None
    if size > max_bytes:
        raise RequestError(
            f"The {noun} has {size} bytes, and the limit is {max_bytes}. Shorten it.", param
        )
    return text
