"""From what a request asks for to a grammar that has passed its trial."""

from __future__ import annotations

import json
from dataclasses import dataclass, field, replace
from functools import lru_cache

from bedplate.plugin import ReplySpec, RequestError
from bedplate_server.structured.calls import HeldTool
from bedplate_server.structured.lark import HEADER, json_rule
from bedplate_server.structured.matchers import SUBJECTS, checked
from bedplate_server.structured.replies import ReplyGrammar
from bedplate_server.structured.schemas import CleanSchema
from bedplate_server.structured.shapes import Budget, Node, SchemaError, limit_nesting
from bedplate_server.structured.structures import MOST_GRAMMAR_BYTES as MOST_GRAMMAR_BYTES
from bedplate_server.structured.structures import JsonStructure, TextStructure, read_structure
from bedplate_server.structured.tools import ToolTrial, copy_tools


@dataclass(frozen=True)
class _Inputs:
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
        tools, text = copy_tools(reply)
        reply, reply_text = replace(reply, tools=tools), text + repr(replace(reply, tools=()))
    return _write_once(_Inputs(structure, reply, reply_text, may_reason_later, cache_salt))


@lru_cache(maxsize=32)  # Each of a request's sequences asks, and so does each turn of an agent.
def _write_once(inputs: _Inputs) -> str:
    reply, structure = inputs.reply, inputs.structure
    held: list[HeldTool] = []
    if reply and reply.tools:
        trial = ToolTrial(reply, inputs.may_reason_later, inputs.cache_salt)
        held = trial.hold(reply.tools)
        if structure is None:
            return trial.write(held)
    is_lenient = isinstance(structure, JsonStructure) and not structure.is_strict
    try:
        try:
            return _write_structure(inputs, held, is_cautious=False)
        except SchemaError as error:
            if not (is_lenient and error.may_pass_with_less):
                raise
            return _write_structure(inputs, held, is_cautious=True)
    except SchemaError as error:
        raise RequestError(
            f"{SUBJECTS['extra']} cannot be used: {error}. Correct or simplify it.", "extra"
        ) from None


@limit_nesting()
def _write_structure(inputs: _Inputs, held: list[HeldTool], *, is_cautious: bool) -> str:
    structure, salt = inputs.structure, inputs.cache_salt
    body: Node | str
    if isinstance(structure, JsonStructure):
        schema, is_strict = json.loads(structure.schema_text), structure.is_strict
        body = CleanSchema(schema, Budget(), is_strict=is_strict, is_cautious=is_cautious).whole
        alone = f"start: {json_rule(body)}"
    else:
        assert structure is not None
        body, alone = structure.expression, f"start: TEXT\nTEXT: {structure.expression}"
    if inputs.reply is None:
        return checked(HEADER + alone, salt)
    if isinstance(body, str):  # Behind reasoning, a regex that nothing matches would show too late.
        checked(HEADER + alone, salt)
    return checked(ReplyGrammar(inputs.reply, held).write_structured(body), salt)
