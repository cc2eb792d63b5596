"""The tools of a Messages request, and which of them the model is shown."""

from __future__ import annotations

import json
import reprlib
from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import Field

from bedplate_server.api.messages.content import ToolChange, Typed, read_part, refusal


class Tool(Typed):
    """A tool's definition."""

    name: Annotated[str, Field(min_length=1, max_length=256)]
    description: str = ""
    input_schema: dict[str, Any]
    input_examples: list[dict[str, Any]] = Field(default_factory=list, fail_fast=True)
    strict: bool = False
    defer_loading: bool = False
    eager_input_streaming: bool = False
    allowed_callers: list[Literal["direct"]] = Field(default_factory=list, fail_fast=True)

    def as_function(self) -> dict[str, Any]:
        """Return the tool in the chat completions format."""
        examples = [
            f"Example input: {json.dumps(each, ensure_ascii=False)}" for each in self.input_examples
        ]
        function: dict[str, Any] = {"name": self.name}
        if description := "\n".join(filter(None, [self.description, *examples])):
            function["description"] = description
        function["parameters"] = self.input_schema
        if self.strict:
            function["strict"] = True
        return {"type": "function", "function": function}


class ToolSet:
    """Tracks which tools are on offer, as a conversation loads, adds and removes them."""

    def __init__(self, tools: Sequence[Any]) -> None:
        self.eager_names: set[str] = set()
        """The tools whose input is streamed at once, before it is known to be complete."""
        self._defined: dict[str, dict[str, Any]] = {}
        self._offered: dict[str, None] = {}
        for at, given in enumerate(tools):
            tool = self._define(given, f"tools[{at}]")
            if len(self._defined) <= at:
                raise refusal(f"tools[{at}]", f"Two tools are named {tool.name!r}. Rename one.")
            if not tool.defer_loading:
                self.load(tool.name)

    def offered(self) -> list[dict[str, Any]]:
        """Return the tools that the model is shown, in the chat completions format."""
        return [self._defined[name] for name in self._offered]

    def load(self, name: str) -> None:
        """Offer a tool. An unknown name is ignored: an old turn may name a tool that is gone."""
        if name in self._defined:
            self._offered[name] = None

    def change(self, block: ToolChange, path: str) -> None:
        match block.type, block.tool:
            case "tool_addition", {"type": "tool_definition", "definition": given}:
                self.load(self._define(given, f"{path}.tool.definition").name)
            case "tool_addition", {"type": "tool_reference", "name": str(name)}:
                self.load(name)
            case "tool_removal", {"type": "tool_reference", "name": str(name)}:
                self._offered.pop(name, None)
            case _:
                raise refusal(f"{path}.tool", "Send {'type': 'tool_reference', 'name': ...}.")

    def _define(self, given: Any, path: str) -> Tool:
        if isinstance(given, dict) and given.get("type") not in (None, "custom"):
            raise refusal(
                path,
                f"Tools of type {reprlib.repr(given['type'])} are not supported. Leave it out, or "
                "define a tool of your own, with a name and an input_schema.",
            )
        tool = read_part(Tool, given, path)
        self._defined[tool.name] = tool.as_function()
        if tool.eager_input_streaming:
            self.eager_names.add(tool.name)
        return tool
