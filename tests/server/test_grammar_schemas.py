"""The schemas that people send, in each notation of arguments and as a structure."""

import datetime
import enum
import json
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Literal

import jsonschema
import pytest
from pydantic import UUID4, Base64Str, BaseModel, Field, IPvAnyAddress, create_model

from bedplate import RequestError
from server.grammar_replies import arguments, checked_calls, opening_of, tool
from server.grammar_replies import models as models
from server.zod_schemas import ZOD_3, ZOD_4

NOTATIONS = ["hermes", "qwen-xml", "gemma-4"]
FORCED = {"is_call_forced": True, "is_parallel": False, "start": "content"}
TEXT = {"type": "string"}


class Right(enum.Enum):
    READ = "read"
    WRITE = "write"


class Leaf(BaseModel):
    kind: Literal["leaf"] = "leaf"
    is_green: bool = True


class Branch(BaseModel):
    kind: Literal["branch"] = "branch"
    next: Annotated["Leaf | Branch", Field(discriminator="kind")] | None = None


MODELS = {
    name: create_model(name, value=(kind, ...))
    for name, kind in {
        "tagged": Annotated[Leaf | Branch, Field(discriminator="kind")],
        "by_enum": dict[Right, bool],
        "by_id": Annotated[dict[UUID4, bool], Field(max_length=1)],
        "id": UUID4,
        "path": Path,
        "day": datetime.date,
        "address": IPvAnyAddress,
        "encoded": Annotated[str, Field(json_schema_extra={"format": "base64"})],
        "rights": set[Right],
        "pair": tuple[bool, Right],
        "optional": Right | None,
    }.items()
}
# A random model would write these in forms that the schema allows and the Python type does not.
LOOSER = {"price": Decimal, "at": datetime.datetime, "span": datetime.timedelta, "data": Base64Str}
EMITTED = {
    **{name: model.model_json_schema() for name, model in MODELS.items()},
    **{n: create_model(n, value=(kind, ...)).model_json_schema() for n, kind in LOOSER.items()},
    "recursive": Branch.model_json_schema(),
    **{f"zod3_{name}": schema for name, schema in ZOD_3.items()},
    **{f"zod4_{name}": schema for name, schema in ZOD_4.items()},
}
HEADS = {
    "hermes": '{"name": "NAME",',
    "glm": "NAME\n",
    "gemma-4": "NAME{",
}


@pytest.mark.parametrize("format", HEADS)
def test_pydantics_and_zods_schemas_are_enforced_under_strict(models, format):
    model, tools = models["special"], [tool(name, schema) for name, schema in EMITTED.items()]
    # Where any key will do, a random model never comes upon the required one.
    names = [name for name in EMITTED if "loose" not in name]
    head = opening_of(format) + HEADS[format]
    scripts = [(head.replace("NAME", name), {"seed": seed}) for seed, name in enumerate(names)]
    for wanted, reply in zip(names, model.replies(format, tools, scripts, **FORCED), strict=True):
        [(name, _)] = checked_calls(reply, tools)
        assert name == wanted
        if name in MODELS:
            MODELS[name].model_validate_json(reply.tool_calls[0].arguments)


def test_pydantics_schemas_are_enforced_as_a_structure(models):
    fields = {name: (model, ...) for name, model in MODELS.items()}
    whole = create_model("Whole", **fields)
    schema = whole.model_json_schema()
    for each in (schema, *schema["$defs"].values()):
        if "properties" in each:
            each["additionalProperties"] = False
    params = {"n": 2}
    options = {"structure": {"json": schema}, "start": "content", "params": params}
    for reply in models["text"].reply("hermes", **options):
        jsonschema.validate(json.loads(reply.content), schema)
        whole.model_validate_json(reply.content)


def written(format, name, **values):
    """Return a call as the family's template writes it."""
    if format == "hermes":
        call = json.dumps({"name": name, "arguments": values}, ensure_ascii=False)
        return f"<tool_call>\n{call}\n</tool_call>"
    if format == "gemma-4":
        return f"<|tool_call>call:{name}{quoted(values)}<tool_call|>"
    bare = {key: v if isinstance(v, str) else json.dumps(v) for key, v in values.items()}
    tags = "".join(f"<parameter={key}>\n{text}\n</parameter>\n" for key, text in bare.items())
    return f"<tool_call>\n<function={name}>\n{tags}</function>\n</tool_call>"


def quoted(value):
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{quoted(each)}" for key, each in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(quoted, value)) + "]"
    return f'<|"|>{value}<|"|>' if isinstance(value, str) else json.dumps(value)


# Each has a schema, values that the grammar must allow, and values that it must not.
VALUES = [
    (TEXT, ['a "b"\\\n\n <c> 🦉\n', "", "null", "12"], []),
    ({"enum": ["a", "ab", "1"]}, ["a", "ab", "1"], ["b", "abc", " a"]),
    ({"enum": ["auto", 1, None]}, ["auto", 1, None], [2, True]),
    ({**TEXT, "minLength": 2, "maxLength": 3}, ["🦉🦉", "a\nb"], ["a", "abcd"]),
    ({**TEXT, "pattern": r"^a\d|z$"}, ["a1 x", "x z"], ["xa1", "zx"]),
    ({"type": ["string", "null"], "minLength": 2, "maxLength": 100_000}, ["a<", None], ["a"]),
    ({**TEXT, "pattern": "b+"}, ["abc"], ["ac"]),
    ({**TEXT, "pattern": r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"}, ["-1.5", ".5"], ["-", ".", "x"]),
    ({**TEXT, "pattern": r"^(?!\.)(?!.*\.\.)[a-z.]+@x$"}, ["a.b@x"], [".a@x", "a..b@x"]),
    ({**TEXT, "format": "date-time"}, ["2024-02-29T23:00:01.5+01:00"], ["2024-02-30T00:00:00Z"]),
    ({**TEXT, "format": "uri"}, ["https://a.example:80/b?c=%20#d", "urn:a"], ["a b", "/a"]),
    ({**TEXT, "format": "ipv6"}, ["::1", "fe80::1:2", "1:2:3:4:5:6:7:8"], ["1::2::3"]),
    ({**TEXT, "format": "duration"}, ["P1DT2H", "PT30S"], ["P", "1D"]),
    ({"type": ["string", "null"]}, ["nullable", "12", "", None], []),
    ({"type": ["string", "integer"]}, ["12b", "1.5", 12, -3], []),
    ({"anyOf": [{"const": "all"}, {"type": "integer", "maximum": 5}]}, ["all", 5], [6, "al"]),
    ({"anyOf": [TEXT, {"type": "array", "items": TEXT}]}, ["a", ["a", "b"], []], [[1]]),
    ({"type": "number", "exclusiveMinimum": 0, "maximum": 1}, [0.5, 1], [0, 1.5, "a"]),
    ({"type": "array", "prefixItems": [TEXT], "items": {"type": "null"}, "minItems": 2},
     [["a", None], ["a", None, None]], [["a"], [None, None], ["a", "b"]]),
    ({"type": "array", "items": {"enum": ["a", "b"]}, "uniqueItems": True},
     [[], ["b", "a"]], [["a", "a"]]),
    (arguments(a={"type": "null"}), [{"a": None}], [{}, {"a": None, "invented": 1}]),
    ({"allOf": [arguments(a=TEXT), arguments(b=TEXT)]},
     [{"a": "", "b": ""}], [{"a": ""}, {"a": "", "b": "", "c": ""}]),
    ({"type": "object", "properties": {}}, [{"any": [1, {"thing": "x"}]}], [[]]),
    ({"type": "object", "additionalProperties": {"type": "integer"}}, [{"a": 1}], [{"a": "b"}]),
    ({"type": "boolean", "required": True, "enum": None}, [True], ["a"]),
    ({}, ["text", 1.5, [{"a": None}]], []),
]  # fmt: skip


@pytest.mark.parametrize(
    ("format", "markers"),
    [("hermes", "ordinary"), ("qwen-xml", "ordinary"), ("gemma-4", "special"), ("gemma-4", "text")],
)
def test_valid_values_come_back_as_they_were_and_others_cannot_be_written(models, format, markers):
    tools = [tool(f"t{at}", arguments(x=schema)) for at, (schema, _, _) in enumerate(VALUES)]
    cases = [
        (f"t{at}", value, values is good)
        for at, (_, good, bad) in enumerate(VALUES)
        for values in (good, bad)
        for value in values
    ]
    scripts = [written(format, name, x=value) for name, value, _ in cases]
    replies = models[markers].says_each(format, tools, scripts, is_call_forced=True)
    for (name, value, is_good), reply in zip(cases, replies, strict=True):
        calls = reply and [(each.name, json.loads(each.arguments)) for each in reply.tool_calls]
        assert calls == ([(name, {"x": value})] if is_good else None), (name, value)


@pytest.mark.parametrize("format", ["qwen-xml", "gemma-4"])
@pytest.mark.parametrize("num_optional", [1, 70])
def test_raw_notations_take_keys_in_any_order_but_each_once(models, format, num_optional):
    schema = arguments(a=TEXT, b=TEXT)
    schema["properties"] |= {f"c{number}": TEXT for number in range(num_optional)}
    last = f"c{num_optional - 1}"

    def says(script):
        return models["special"].says(format, [tool("t", schema)], script, is_call_forced=True)

    assert says(written(format, "t", **{last: "", "b": "", "a": ""}))
    assert says(written(format, "t", a="", b=""))
    assert not says(written(format, "t", **{last: "", "a": ""}))
    assert not says(written(format, "t", a="", b="", d=""))
    assert not says(written(format, "t", a="", b="", d="").replace("d:", "b:").replace("=d", "=b"))


def test_text_that_would_be_read_as_another_type_is_no_string(models):
    tools = [tool("t", arguments(x={"anyOf": [TEXT, {"type": "integer", "maximum": 5}]}))]
    for text in ("7", " 7 "):
        assert not models["special"].says("qwen-xml", tools, written("qwen-xml", "t", x=text))


def test_a_tagged_value_may_be_spelt_as_python_does(models):
    tools = [tool("t", arguments(x={"type": "boolean"}, y={"type": ["string", "null"]}))]
    reply = models["special"].says("qwen-xml", tools, written("qwen-xml", "t", x="True", y="None"))
    assert checked_calls(reply, tools) == [("t", {"x": True, "y": None})]


UNENFORCEABLE = [
    ("uniqueItems", {"type": "array", "items": {"type": "boolean"}, "uniqueItems": True}),
    ("not", {"type": "boolean", "not": {"const": True}}),
    ("pattern", {**TEXT, "pattern": "^(?=a)"}),
    ("format", {**TEXT, "format": "colour"}),
    ("oneOf", {"oneOf": [{"type": "integer"}, {"type": "number"}]}),
    ("maxProperties", {"type": "object", "properties": {"a": TEXT, "b": TEXT}, "maxProperties": 2}),
]


@pytest.mark.parametrize(("keyword", "schema"), UNENFORCEABLE, ids=[k for k, _ in UNENFORCEABLE])
def test_what_cannot_be_enforced_is_refused_by_name_only_under_strict(models, keyword, schema):
    model, whole = models["special"], arguments(x=schema, port={"const": "Oban"})
    options = FORCED.copy()
    with pytest.raises(RequestError, match=f"tool 'odd'.*{keyword}") as error:
        model.reply("hermes", [tool("fine", {}), tool("odd", whole)], **options)
    assert error.value.param == "tools"
    with pytest.raises(RequestError, match=keyword):
        model.reply("hermes", structure={"json": whole})
    [reply] = model.reply("hermes", [tool("odd", whole, is_strict=False)], **options)
    assert json.loads(reply.tool_calls[0].arguments)["port"] == "Oban"
    options |= {"is_call_forced": False}
    [reply] = model.reply("hermes", structure={"json": whole, "strict": False}, **options)
    assert json.loads(reply.content)["port"] == "Oban"


def test_what_tags_cannot_enforce_is_refused_by_name(models):
    tools = [tool("t", {"type": "object", "patternProperties": {"^a": TEXT}})]
    with pytest.raises(RequestError, match=r"tool 't'.*patternProperties"):
        models["special"].reply("qwen-xml", tools)


@pytest.mark.parametrize(
    ("schema", "reason"),
    [
        (arguments(x={"type": "banana"}), "banana"),
        (arguments(x={"enum": []}), "Unsatisfiable"),
        (arguments(x={**TEXT, "pattern": "("}), "unclosed group"),
        (arguments(x={**TEXT, "pattern": "^a$", "minLength": 2}), "Unsatisfiable"),
        (arguments(x={"$ref": "#/nowhere"}), "nowhere"),
        (arguments(x={"required": "a"}), "required"),
        (arguments(x={"const": "\ud800"}), "surrogate"),
        ({"type": "array"}, "must be 'object'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_schema_is_refused_even_without_strict(models, schema, reason):
    tools = [tool("bad", schema, is_strict=False)]
    with pytest.raises(RequestError, match=f"(?s)tool 'bad'.*{reason}") as error:
        models["special"].reply("qwen-xml", tools, is_call_forced=True)
    assert error.value.param == "tools"
    if schema["type"] == "object":
        with pytest.raises(RequestError, match=reason):
            models["special"].reply("hermes", structure={"json": schema, "strict": False})


def test_references_by_anchor_and_by_id(models):
    inner = {"$id": "inner", "$ref": "#/$defs/a", "$defs": {"a": {"const": 2}}}
    schema = arguments(x={"$ref": "#one"}, y={"$ref": "inner"}, z={"$ref": "#/$defs/b~1c"})
    schema["$defs"] = {"a": {"$anchor": "one", "const": 1}, "b/c": {"const": 3}, "d": inner}
    tools = [tool("t", schema)]
    [reply] = models["special"].reply("hermes", tools, **FORCED)
    assert checked_calls(reply, tools) == [("t", {"x": 1, "y": 2, "z": 3})]


@pytest.mark.parametrize("format", NOTATIONS)
def test_an_agents_tools_fit_whatever_their_descriptions(models, format):
    described = {**TEXT, "description": "A long story. " * 150}
    tools = [
        tool(f"tool{number}", arguments(**{f"p{number}_{at}": described for at in range(6)}))
        for number in range(40)
    ]
    values = {f"p39_{at}": "x" for at in range(6)}
    reply = models["special"].says(format, tools, "Now. " + written(format, "tool39", **values))
    assert checked_calls(reply, tools) == [("tool39", values)]


def test_tools_past_the_limits_are_refused(models):
    def refusal(schema):
        with pytest.raises(RequestError) as error:
            models["special"].reply("gemma-4", [tool("t", schema)])
        assert error.value.param == "tools"
        return str(error.value)

    assert "limit is 262144" in refusal(arguments(x={"const": "a" * 300_000}))
    either = {"anyOf": [{"minLength": 1}, {"maxLength": 9}]}
    assert "too complex" in refusal(arguments(x={"oneOf": [{"allOf": [either] * 40}, TEXT]}))
    links = {f"d{n}": {"items": {"$ref": f"#/$defs/d{n + 1}"}} for n in range(4000)}
    chain = {**arguments(x={"$ref": "#/$defs/d0"}), "$defs": {**links, "d4000": TEXT}}
    assert "too complex" in refusal(chain)
