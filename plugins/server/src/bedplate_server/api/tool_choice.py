"""What `tool_choice` means for the grammar, and for the reading of the answer."""

from __future__ import annotations

import reprlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from bedplate_server.api.conversation import Function
from bedplate_server.api.errors import ApiError
from bedplate_server.api.tool_calls import ArgumentsReader, ListReader, Reader, TagReader


@dataclass(frozen=True)
class ToolUse:
    new_reader: Callable[[], Reader]
    schema: dict[str, Any] | None = None
    """None leaves it to the model whether to call anything."""


def plan_tool_use(
    choice: Any, functions: Mapping[str, Function], *, is_parallel: bool
) -> ToolUse | None:
    match choice:
        case "none":
            return None
        case "auto":
            return ToolUse(partial(TagReader, functions, is_parallel)) if functions else None
        case "required" if functions:
            return ToolUse(ListReader, _list_of_calls(functions, is_parallel))
        case {"type": "function", "function": {"name": str(name)}} if name in functions:
            return ToolUse(partial(ArgumentsReader, name), _arguments_of(functions[name]))
        case "required":
            problem = "tool_choice is 'required', but there are no tools. Send some."
        case {"type": "function", "function": {"name": str(name)}}:
            problem = f"tool_choice names {reprlib.repr(name)}, which is not in tools. Add it."
        case _:
            problem = (
                f"Invalid tool_choice={reprlib.repr(choice)}. Send 'none', 'auto', 'required' or "
                "{'type': 'function', 'function': {'name': ...}}."
            )
    raise ApiError(problem, "tool_choice")


def _arguments_of(function: Function) -> dict[str, Any]:
    schema = {"type": "object", **(function.parameters or {"additionalProperties": False})}
    if schema["type"] != "object":
        raise ApiError(
            f"The parameters of the tool {function.name!r} have the type "
            f"{reprlib.repr(schema['type'])}. Make it 'object'.",
            "tools",
        )
    return schema


def _list_of_calls(functions: Mapping[str, Function], is_parallel: bool) -> dict[str, Any]:
    calls = [
        {
            "type": "object",
            "properties": {
                "name": {"const": name},
                # With an id of its own, a tool's references to "#/$defs" stay within it.
                "arguments": {"$id": f"urn:tool:{number}", **_arguments_of(function)},
            },
            "required": ["name", "arguments"],
            "additionalProperties": False,
        }
        for number, (name, function) in enumerate(functions.items())
    ]
    bound = {} if is_parallel else {"maxItems": 1}
    return {"type": "array", "items": {"anyOf": calls}, "minItems": 1, **bound}
