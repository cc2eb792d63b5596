"""Checks a request's tools, and finds how much of each one's schema can be enforced."""

from __future__ import annotations

import json
import reprlib
from collections.abc import Sequence
from dataclasses import replace

from bedplate.plugin import ReplySpec, RequestError, Tool
from bedplate_server.structured.calls import EnforcedTool
from bedplate_server.structured.lark import HEADER, json_rule
from bedplate_server.structured.matchers import checked
from bedplate_server.structured.replies import ReplyGrammar
from bedplate_server.structured.schemas import CleanSchema
from bedplate_server.structured.shapes import Budget, SchemaError, limit_nesting
from bedplate_server.structured.structures import MAX_GRAMMAR_BYTES, dump_schema

_MAX_TOOL_BYTES = 16 * MAX_GRAMMAR_BYTES  # with their annotations


def copy_tools(reply: ReplySpec) -> tuple[tuple[Tool, ...], str]:
    """Return copies of the tools with only the enforced schemas, and their text as a cache key."""
    tools, texts, size = [], [], 0
    for tool in reply.tools:
        noun = f"tool {reprlib.repr(tool.name)}"
        parameters = dict(tool.parameters) if _is_enforced(tool, reply) else {}
        texts.append(
            dump_schema([tool.name, tool.is_strict, parameters], noun, "tools", _MAX_TOOL_BYTES)
        )
        if (size := size + len(texts[-1])) > _MAX_TOOL_BYTES:
            raise RequestError(
                f"The tools have more than {_MAX_TOOL_BYTES} bytes, the limit. Send fewer.",
                "tools",
            )
        tools.append(replace(tool, parameters=json.loads(texts[-1])[2]))
    return tuple(tools), "".join(texts)


def _is_enforced(tool: Tool, reply: ReplySpec) -> bool:
    return tool.is_strict or reply.is_call_forced


class ToolGrammar:
    """Writes the grammar for a reply's tools, and finds the tool at fault if that fails."""

    def __init__(self, reply: ReplySpec, may_reason_later: bool, cache_salt: str | None) -> None:
        self._reply = reply
        self._may_reason_later = may_reason_later
        self._cache_salt = cache_salt

    def enforce(self, tools: Sequence[Tool], *, is_relaxed: bool = False) -> list[EnforcedTool]:
        """Return the tools, each with as much of its schema as can be enforced.

        Tries all together, and bisects on failure. A failing tool that is not strict is retried
        with a relaxed schema.
        """
        try:
            return self._try(tools, is_relaxed)
        except SchemaError as error:
            fault = error
        if len(tools) > 1 and fault.is_too_complex:
            raise _refuse_together(fault)
        if half := len(tools) // 2:
            return self.enforce(tools[:half]) + self.enforce(tools[half:])
        if fault.may_pass_relaxed and not (tools[0].is_strict or is_relaxed):
            return self.enforce(tools, is_relaxed=True)
        raise RequestError(
            f"The schema of the tool {reprlib.repr(tools[0].name)} cannot be used: {fault}. "
            "Correct or simplify it.",
            "tools",
        )

    def write(self, enforced: Sequence[EnforcedTool]) -> str:
        """Return the grammar of a reply that has these tools, and no structured output."""
        try:
            return self._write(enforced)
        except SchemaError as error:
            raise _refuse_together(error) from None

    @limit_nesting()
    def _write(self, enforced: Sequence[EnforcedTool]) -> str:
        grammar = ReplyGrammar(self._reply, enforced)
        if self._reply.is_call_forced:
            return checked(grammar.write_forced(), self._cache_salt)
        text = grammar.write_free(may_reason_later=self._may_reason_later)
        return checked(text, self._cache_salt)

    @limit_nesting()
    def _try(self, tools: Sequence[Tool], is_relaxed: bool) -> list[EnforcedTool]:
        """Clean the tools' schemas, and raise `SchemaError` unless their grammar compiles."""
        budget = Budget()
        enforced = [EnforcedTool(tool, self._clean(tool, budget, is_relaxed)) for tool in tools]
        rules = [json_rule(each.schema.whole) for each in enforced]
        if (size := sum(len(rule.encode()) for rule in rules)) > MAX_GRAMMAR_BYTES:
            raise RequestError(
                f"The tools' schemas have {size} bytes without their annotations, and the limit is "
                f"{MAX_GRAMMAR_BYTES}. Send fewer or shorter ones.",
                "tools",
            )
        if any(syntax.parameter or syntax.quote for syntax in self._reply.format.calls):
            # Only llguidance's compiler of JSON says why a schema is invalid or unsatisfiable.
            lines = [f"start: {' | '.join(f'r{at}' for at in range(len(rules)))}"]
            lines += [f"r{at}: {rule}" for at, rule in enumerate(rules)]
            checked(HEADER + "\n".join(lines), self._cache_salt)
        self._write(enforced)
        return enforced

    def _clean(self, tool: Tool, budget: Budget, is_relaxed: bool) -> CleanSchema:
        takes_nothing = _is_enforced(tool, self._reply) and not tool.parameters
        schema = {"type": "object", **({"properties": {}} if takes_nothing else tool.parameters)}
        if schema["type"] != "object":
            raise SchemaError(f"its type is {reprlib.repr(schema['type'])}, and must be 'object'")
        clean = CleanSchema(schema, budget, is_strict=tool.is_strict, is_relaxed=is_relaxed)
        clean.close_objects()
        return clean


def _refuse_together(fault: SchemaError) -> RequestError:
    return RequestError(f"The tools cannot be used together: {fault}. Send fewer.", "tools")
