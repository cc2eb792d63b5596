"""From what a request asks for to a grammar in llguidance's dialect of Lark."""

from __future__ import annotations

import json
import reprlib
from typing import Any

from llguidance import regex_to_lark

from bedplate.plugin import RequestError

MOST_GRAMMAR_BYTES = 256 * 1024
MOST_WHITESPACE = 8

# With forcing, a literal that spells a special token would be generated as that token.
_HEADER = '%llguidance {"no_forcing": true}\n'
_JSON_STYLE = {"whitespace_pattern": rf"[ \n\r\t]{{1,{MOST_WHITESPACE}}}"}


def write_grammar(wanted: Any) -> str:
    match list(wanted.items()) if isinstance(wanted, dict) else None:
        case [("json", dict(schema))]:
            rules = _json_rules(schema)
        case [("json", True)]:
            rules = _json_rules({})
        case [("json_object", True)]:
            rules = _json_rules({"type": "object"})
        case [("regex", str(pattern))]:
            rules = f"start: /{regex_to_lark(_check_text(pattern, 'regex'), use_ascii='d')}/"
        case [("choice", [_, *_] as choices)] if all(isinstance(each, str) for each in choices):
            spelt = " | ".join(json.dumps(each, ensure_ascii=False) for each in choices)
            spelt = spelt.replace("\x7f", r"\u007f")  # JSON allows it as it is, but Lark does not.
            rules = f"start: CHOICE\nCHOICE: {_check_text(spelt, 'list of choices')}"
        case _:
            raise RequestError(
                f"Structured output cannot be made of {reprlib.repr(wanted)}. Give exactly one of "
                "json (a schema, as an object), json_object (true), regex (a string) and choice "
                "(a list of at least one string).",
                "extra",
            )
    return _HEADER + rules


def _json_rules(schema: dict[str, Any]) -> str:
    try:
        # The schema's own x-guidance could lift the bound on whitespace, or ignore keywords.
        text = json.dumps(
            {**schema, "x-guidance": _JSON_STYLE},
            ensure_ascii=False,
            allow_nan=False,
            separators=(",", ":"),
        )
    except (TypeError, ValueError, RecursionError) as error:
        raise RequestError(f"The schema is not JSON data: {error}.", "extra") from None
    return f"start: %json {_check_text(text, 'schema')}"


def _check_text(text: str, noun: str) -> str:
    try:
        size = len(text.encode())
    except UnicodeEncodeError:
        raise RequestError(f"The {noun} has a lone surrogate. Remove it.", "extra") from None
    if size > MOST_GRAMMAR_BYTES:
        raise RequestError(
            f"The {noun} has {size} bytes, and the limit is {MOST_GRAMMAR_BYTES}. Shorten it.",
            "extra",
        )
    return text
