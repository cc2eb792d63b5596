"""Writes tool calls as the model writes them, for a template that does not."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from bedplate.builtin.chat.formats import GENERIC
from bedplate.builtin.chat.prompt.messages import Call
from bedplate.plugin import CallSyntax, ReplyFormat, split_pattern

to_json = partial(json.dumps, ensure_ascii=False)


def write_calls(format: ReplyFormat, calls: Sequence[Call]) -> str:
    syntax = (format.calls or GENERIC.calls)[0]
    separator = "\n" if syntax.separator is None else syntax.separator
    written = (_write_call(syntax, call, index) for index, call in enumerate(calls))
    return fill(syntax.around, calls=separator.join(written))


def fill(pattern: str, **values: str) -> str:
    """Return a pattern with these values for its placeholders."""
    pieces = split_pattern(pattern)
    pieces[1::2] = [values[name[1:]] for name in pieces[1::2]]
    return "".join(pieces)


def _write_call(syntax: CallSyntax, call: Call, index: int) -> str:
    arguments = call.arguments
    if not isinstance(arguments, str):
        arguments = _write_arguments(syntax, arguments)
    whole = f'{{"{syntax.name_key}": {to_json(call.name)}, "{syntax.arguments_key}": {arguments}}}'
    return fill(syntax.call, json=whole, name=call.name, arguments=arguments, word=str(index))


def _write_arguments(syntax: CallSyntax, arguments: Mapping[str, Any]) -> str:
    if syntax.parameter:
        return "".join(
            fill(
                syntax.parameter,
                key=str(key),
                value=value if isinstance(value, str) else to_json(value),
                is_string=to_json(isinstance(value, str)),
            )
            for key, value in arguments.items()
        )
    return _write_quoted(arguments, syntax.quote) if syntax.quote else to_json(arguments)


def _write_quoted(value: Any, quote: str) -> str:
    if isinstance(value, Mapping):
        return "{" + ",".join(f"{key}:{_write_quoted(value[key], quote)}" for key in value) + "}"
    if isinstance(value, list):
        return "[" + ",".join(_write_quoted(item, quote) for item in value) + "]"
    return quote + value + quote if isinstance(value, str) else to_json(value)
