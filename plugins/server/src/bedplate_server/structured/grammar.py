"""Writes the grammar for a request's structured output and tools, and checks that it compiles."""

from __future__ import annotations

import json
from dataclasses import dataclass, field, replace
from functools import lru_cache

from bedplate.plugin import ReplySpec, RequestError
from bedplate_server.structured.calls import EnforcedTool
from bedplate_server.structured.lark import HEADER, json_rule
from bedplate_server.structured.matchers import SUBJECTS, checked
from bedplate_server.structured.replies import ReplyGrammar
from bedplate_server.structured.schemas import CleanSchema
from bedplate_server.structured.shapes import Budget, Node, SchemaError, limit_nesting
from bedplate_server.structured.structures import JsonStructure, TextStructure, read_structure
from bedplate_server.structured.tools import ToolGrammar, copy_tools


@dataclass(frozen=True)
class _GrammarInputs:
    """Everything that a grammar depends on, as a cache key.

    `reply` holds dicts and cannot be hashed, so `reply_text` stands in for it.
    """

    structure: JsonStructure | TextStructure | None
    reply: ReplySpec | None = field(compare=False)
    reply_text: str
    may_reason_later: bool
    cache_salt: str | None


def write_grammar(
    wanted: object, reply: ReplySpec | None, *, may_reason_later: bool, cache_salt: str | None
) -> str:
    """Return a checked Lark grammar, or raise `RequestError`.

    `wanted` is `extra["structured"]` or None. `reply` is None if the reply has no reasoning, calls
    or wrapper around its content.
    """
    structure = None if wanted is None else read_structure(wanted)
    reply_text = ""
    if reply:
        structure = None if reply.is_call_forced else structure
        tools, text = copy_tools(reply)
        reply, reply_text = replace(reply, tools=tools), text + repr(replace(reply, tools=()))
    return _write_cached(_GrammarInputs(structure, reply, reply_text, may_reason_later, cache_salt))


# Every sequence of a request, and every turn of an agent, needs the same grammar.
@lru_cache(maxsize=32)
def _write_cached(inputs: _GrammarInputs) -> str:
    reply, structure = inputs.reply, inputs.structure
    enforced: list[EnforcedTool] = []
    if reply and reply.tools:
        tool_grammar = ToolGrammar(reply, inputs.may_reason_later, inputs.cache_salt)
        enforced = tool_grammar.enforce(reply.tools)
        if structure is None:
            return tool_grammar.write(enforced)
    is_lenient = isinstance(structure, JsonStructure) and not structure.is_strict
    try:
        try:
            return _write_structure(inputs, enforced, is_relaxed=False)
        except SchemaError as error:
            if not (is_lenient and error.may_pass_relaxed):
                raise
            return _write_structure(inputs, enforced, is_relaxed=True)
    except SchemaError as error:
        raise RequestError(
            f"{SUBJECTS['extra']} cannot be used: {error}. Correct or simplify it.", "extra"
        ) from None


@limit_nesting()
def _write_structure(
    inputs: _GrammarInputs, enforced: list[EnforcedTool], *, is_relaxed: bool
) -> str:
    structure, salt = inputs.structure, inputs.cache_salt
    body: Node | str
    if isinstance(structure, JsonStructure):
        schema, is_strict = json.loads(structure.schema_text), structure.is_strict
        body = CleanSchema(schema, Budget(), is_strict=is_strict, is_relaxed=is_relaxed).whole
        alone = f"start: {json_rule(body)}"
    else:
        assert structure is not None
        body, alone = structure.expression, f"start: TEXT\nTEXT: {structure.expression}"
    if inputs.reply is None:
        return checked(HEADER + alone, salt)
    # Check a regex alone too: after reasoning, one that matches nothing would fail too late.
    if isinstance(body, str):
        checked(HEADER + alone, salt)
    return checked(ReplyGrammar(inputs.reply, enforced).write_structured(body), salt)
