"""Checks a request's tools, and finds how much of each one's schema can be enforced."""

from __future__ import annotations

import json
import reprlib
from collections.abc import Sequence
from dataclasses import replace

from bedplate.plugin import ReplySpec, RequestError, Tool
from bedplate_server.structured.calls import HeldTool
from bedplate_server.structured.lark import HEADER, json_rule
from bedplate_server.structured.matchers import checked
from bedplate_server.structured.replies import ReplyGrammar
from bedplate_server.structured.schemas import CleanSchema
from bedplate_server.structured.shapes import Budget, SchemaError, limit_nesting
from bedplate_server.structured.structures import MOST_GRAMMAR_BYTES, dump_schema

_MOST_TOOL_BYTES = 16 * MOST_GRAMMAR_BYTES  # with their annotations


def copy_tools(reply: ReplySpec) -> tuple[tuple[Tool, ...], str]:
    """Return the tools with only those schemas that are enforced, as JSON data and as text."""
    tools, texts, size = [], [], 0
    for tool in reply.tools:
        noun = f"tool {reprlib.repr(tool.name)}"
        parameters = dict(tool.parameters) if _is_held(tool, reply) else {}
        texts.append(
            dump_schema([tool.name, tool.is_strict, parameters], noun, "tools", _MOST_TOOL_BYTES)
        )
        if (size := size + len(texts[-1])) > _MOST_TOOL_BYTES:
            raise RequestError(
                f"The tools have more than {_MOST_TOOL_BYTES} bytes, the limit. Send fewer.",
                "tools",
            )
        tools.append(replace(tool, parameters=json.loads(texts[-1])[2]))
    return tuple(tools), "".join(texts)


def _is_held(tool: Tool, reply: ReplySpec) -> bool:
    return tool.is_strict or reply.is_call_forced


class ToolTrial:
    """Tries tools' schemas together, and by halves if that fails, to find the one at fault."""

    def __init__(self, reply: ReplySpec, may_reason_later: bool, cache_salt: str | None) -> None:
        self._reply = reply
        self._may_reason_later = may_reason_later
        self._cache_salt = cache_salt

    def hold(self, tools: Sequence[Tool], *, is_cautious: bool = False) -> list[HeldTool]:
        """Return the tools, each with as much of its schema as can be enforced."""
        try:
            return self._try(tools, is_cautious)
        except SchemaError as error:
            fault = error
        if len(tools) > 1 and fault.is_too_complex:
            raise _refuse_together(fault)
        if half := len(tools) // 2:
            return self.hold(tools[:half]) + self.hold(tools[half:])
        if fault.may_pass_with_less and not (tools[0].is_strict or is_cautious):
            return self.hold(tools, is_cautious=True)
        raise RequestError(
            f"The schema of the tool {reprlib.repr(tools[0].name)} cannot be used: {fault}. "
            "Correct or simplify it.",
            "tools",
        )

    def write(self, held: Sequence[HeldTool]) -> str:
        """Return the grammar of a reply that has these tools, and no structure."""
        try:
            return self._write(held)
        except SchemaError as error:
            raise _refuse_together(error) from None

    @limit_nesting()
    def _write(self, held: Sequence[HeldTool]) -> str:
        grammar = ReplyGrammar(self._reply, held)
        if self._reply.is_call_forced:
            return checked(grammar.write_forced(), self._cache_salt)
        text = grammar.write_free(may_reason_later=self._may_reason_later)
        return checked(text, self._cache_salt)

    @limit_nesting()
    def _try(self, tools: Sequence[Tool], is_cautious: bool) -> list[HeldTool]:
        budget = Budget()
        held = [HeldTool(tool, self._clean(tool, budget, is_cautious)) for tool in tools]
        rules = [json_rule(each.schema.whole) for each in held]
        if (size := sum(len(rule.encode()) for rule in rules)) > MOST_GRAMMAR_BYTES:
            raise RequestError(
                f"The tools' schemas have {size} bytes without their annotations, and the limit is "
                f"{MOST_GRAMMAR_BYTES}. Send fewer or shorter ones.",
                "tools",
            )
        if any(syntax.parameter or syntax.quote for syntax in self._reply.format.calls):
            # Only llguidance's compiler of JSON says why a schema is invalid or unsatisfiable.
            lines = [f"start: {' | '.join(f'r{at}' for at in range(len(rules)))}"]
            lines += [f"r{at}: {rule}" for at, rule in enumerate(rules)]
            checked(HEADER + "\n".join(lines), self._cache_salt)
        self._write(held)
        return held

    def _clean(self, tool: Tool, budget: Budget, is_cautious: bool) -> CleanSchema:
        takes_nothing = _is_held(tool, self._reply) and not tool.parameters
        schema = {"type": "object", **({"properties": {}} if takes_nothing else tool.parameters)}
        if schema["type"] != "object":
            raise SchemaError(f"its type is {reprlib.repr(schema['type'])}, and must be 'object'")
        clean = CleanSchema(schema, budget, is_strict=tool.is_strict, is_cautious=is_cautious)
        clean.close_objects()
        return clean


def _refuse_together(fault: SchemaError) -> RequestError:
    return RequestError(f"The tools cannot be used together: {fault}. Send fewer.", "tools")
