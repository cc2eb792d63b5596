"""From what a request asks for to a grammar that has passed its trial."""

from __future__ import annotations

import json
import reprlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial

from bedplate.plugin import ReplySpec, RequestError, Tool
from bedplate_server.structured.calls import HeldTool
from bedplate_server.structured.lark import HEADER, json_rule
from bedplate_server.structured.matchers import find_fault
from bedplate_server.structured.replies import ReplyGrammar
from bedplate_server.structured.schemas import CleanSchema
from bedplate_server.structured.shapes import TOO_COMPLEX, Budget, SchemaError
from bedplate_server.structured.structures import MOST_GRAMMAR_BYTES as MOST_GRAMMAR_BYTES
from bedplate_server.structured.structures import (
    JsonStructure,
    TextStructure,
    dump_schema,
    read_structure,
)

_MOST_TOOL_BYTES = 16 * MOST_GRAMMAR_BYTES  # with their annotations
_MOST_WRITTEN_BYTES = 32 * MOST_GRAMMAR_BYTES


@dataclass(frozen=True)
class _Order:
    """All that a grammar depends on. The reply is compared by its text, since it has dicts."""

    structure: JsonStructure | TextStructure | None
    reply: ReplySpec | None = field(compare=False)
    reply_text: str
    may_reason_later: bool
    cache_salt: str | None


def write_grammar(
    wanted: object, reply: ReplySpec | None, *, may_reason_later: bool, cache_salt: str | None
) -> str:
    """`wanted` is `extra["structured"]` or None, and `reply` is None if all text is content."""
    structure = None if wanted is None else read_structure(wanted)
    reply_text = ""
    if reply:
        structure = None if reply.is_call_forced else structure
        tools, text = _copy_tools(reply)
        reply, reply_text = replace(reply, tools=tools), text + repr(replace(reply, tools=()))
    return _write_once(_Order(structure, reply, reply_text, may_reason_later, cache_salt))


def _copy_tools(reply: ReplySpec) -> tuple[tuple[Tool, ...], str]:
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


@lru_cache(maxsize=32)  # Each of a request's sequences asks, and so does each turn of an agent.
def _write_once(order: _Order) -> str:
    reply, structure, salt = order.reply, order.structure, order.cache_salt
    tools = (
        _ToolTrial(reply, order.may_reason_later, salt).hold(reply.tools)
        if reply and reply.tools
        else []
    )
    if reply and structure is None:
        grammar = _write_calls(reply, tools, order.may_reason_later)
        if fault := find_fault(grammar, salt):
            raise RequestError(f"The tools cannot be used: {fault}. Send fewer.", "tools")
        return grammar
    assert structure is not None
    is_lenient = isinstance(structure, JsonStructure) and not structure.is_strict
    for is_cautious in (False, True)[: 1 + is_lenient]:
        grammar, fault = _attempt(
            partial(_write_structure, structure, reply, tools, is_cautious, salt), salt
        )
        if not fault:
            return grammar
        if not _may_pass_with_less(fault):
            break
    raise RequestError(
        f"The structured output's schema or pattern cannot be used: {fault}. "
        "Correct or simplify it.",
        "extra",
    )


def _may_pass_with_less(fault: str) -> bool:
    """Whether to try again without the doubtful keywords. A schema that nothing fits stays bad."""
    return not (fault.startswith(TOO_COMPLEX) or "Unsatisfiable" in fault)


def _attempt(write: Callable[[], str], cache_salt: str | None) -> tuple[str, str]:
    """Return a grammar, and what is wrong with it."""
    try:
        grammar = write()
    except SchemaError as error:
        return "", str(error)
    except RecursionError:
        return "", "it nests too deep, or refers to nothing but itself"
    if len(grammar) > _MOST_WRITTEN_BYTES:
        return "", TOO_COMPLEX
    return grammar, find_fault(grammar, cache_salt)


def _write_structure(
    structure: JsonStructure | TextStructure,
    reply: ReplySpec | None,
    tools: list[HeldTool],
    is_cautious: bool,
    cache_salt: str | None,
) -> str:
    if isinstance(structure, TextStructure):
        body, alone = structure.expression, f"start: TEXT\nTEXT: {structure.expression}"
    else:
        schema = json.loads(structure.schema_text)
        body = CleanSchema(
            schema, Budget(), is_strict=structure.is_strict, is_cautious=is_cautious
        ).whole
        alone = f"start: {json_rule(body)}"
    if reply is None:
        return HEADER + alone
    # Behind the reasoning, a regex that nothing matches would show only in mid-answer.
    if isinstance(body, str) and (fault := find_fault(HEADER + alone, cache_salt)):
        raise SchemaError(fault)
    return ReplyGrammar(reply, tools).write_structured(body)


def _write_calls(reply: ReplySpec, tools: Sequence[HeldTool], may_reason_later: bool) -> str:
    grammar = ReplyGrammar(reply, tools)
    if reply.is_call_forced:
        return grammar.write_forced()
    return grammar.write_free(may_reason_later=may_reason_later)


class _ToolTrial:
    """Tries tools' schemas together, and by halves if that fails, to find the one at fault."""

    def __init__(self, reply: ReplySpec, may_reason_later: bool, cache_salt: str | None) -> None:
        self._reply = reply
        self._may_reason_later = may_reason_later
        self._cache_salt = cache_salt

    def hold(self, tools: Sequence[Tool], *, is_cautious: bool = False) -> list[HeldTool]:
        held: list[HeldTool] = []
        _, fault = _attempt(partial(self._write, tools, held, is_cautious), self._cache_salt)
        if not fault:
            return held
        if len(tools) > 1 and fault.startswith(TOO_COMPLEX):
            raise RequestError(
                f"The tools' schemas cannot be used together: {fault}. Simplify them.", "tools"
            )
        if half := len(tools) // 2:
            return self.hold(tools[:half]) + self.hold(tools[half:])
        if not (tools[0].is_strict or is_cautious) and _may_pass_with_less(fault):
            return self.hold(tools, is_cautious=True)
        raise RequestError(
            f"The schema of the tool {reprlib.repr(tools[0].name)} cannot be used: {fault}. "
            "Correct or simplify it.",
            "tools",
        )

    def _write(self, tools: Sequence[Tool], held: list[HeldTool], is_cautious: bool) -> str:
        """Return a grammar of calls to these tools, and add them to `held`."""
        budget = Budget()
        held += [HeldTool(tool, self._clean(tool, budget, is_cautious)) for tool in tools]
        rules = [json_rule(each.schema.whole) for each in held]
        if (size := sum(map(len, rules))) > MOST_GRAMMAR_BYTES:
            raise RequestError(
                f"The tools' schemas have {size} bytes without their annotations, and the limit is "
                f"{MOST_GRAMMAR_BYTES}. Send fewer or shorter ones.",
                "tools",
            )
        if any(syntax.parameter or syntax.quote for syntax in self._reply.format.calls):
            # Only llguidance's compiler of JSON says why a schema is invalid or unsatisfiable.
            lines = [f"start: {' | '.join(f'r{at}' for at in range(len(rules)))}"]
            lines += [f"r{at}: {rule}" for at, rule in enumerate(rules)]
            if fault := find_fault(HEADER + "\n".join(lines), self._cache_salt):
                raise SchemaError(fault)
        return _write_calls(self._reply, held, self._may_reason_later)

    def _clean(self, tool: Tool, budget: Budget, is_cautious: bool) -> CleanSchema:
        takes_nothing = _is_held(tool, self._reply) and not tool.parameters
        schema = {"type": "object", **({"properties": {}} if takes_nothing else tool.parameters)}
        if schema["type"] != "object":
            raise SchemaError(f"its type is {reprlib.repr(schema['type'])}, and must be 'object'")
        clean = CleanSchema(schema, budget, is_strict=tool.is_strict, is_cautious=is_cautious)
        clean.close_objects()
        return clean
