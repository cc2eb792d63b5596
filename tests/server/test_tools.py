"""Tool calls on /v1/chat/completions. `turn` also checks that a stream adds up to the same."""

import contextlib
import json
from enum import Enum
from pathlib import Path
from typing import Annotated, Literal

import jsonschema
import pytest
from pydantic import UUID4, BaseModel, Field

from server.serving import CHAT, HI, closed_object, json_call, tool, wait_for, xml_call
from server.zod_schemas import ZOD_3, ZOD_4

WEATHER = tool(
    "weather",
    closed_object(city={"$ref": "#/$defs/city"}) | {"$defs": {"city": {"enum": ["Oslo"]}}},
)
TOOLS = [WEATHER, tool("clock", closed_object(utc={"type": "boolean"}) | {"required": []})]
SCHEMAS = {each["function"]["name"]: each["function"]["parameters"] for each in TOOLS}
OSLO, CLOCK = ("weather", {"city": "Oslo"}), ("clock", {})
BOTH = f"{json_call('weather', city='Oslo')}\n{json_call('clock')}"


def named(name):
    return {"type": "function", "function": {"name": name}}


def test_tools_and_earlier_calls_reach_the_template(server):
    call = {"name": "weather", "arguments": '{"city": "Oslo"}'}
    messages = [
        *HI,
        {"role": "assistant", "content": None, "tool_calls": [{"id": "1", "function": call}]},
        {"role": "tool", "tool_call_id": "1", "content": "Rain"},
    ]
    fields = {"tools": TOOLS, "tool_choice": "none"}
    assert server.prompt(messages, **fields).startswith("weather;clock;called with Oslo;")
    count = server.post("/tokenize", messages=messages, **fields).json()["count"]
    assert server.chat(messages, **fields, max_tokens=1).usage.prompt_tokens == count


def test_the_legacy_forms_of_a_call_and_its_result_reach_the_template(qwen3_server):
    call = {"name": "weather", "arguments": '{"city": "Oslo"}'}
    messages = [
        *HI,
        {"role": "assistant", "content": None, "function_call": call},
        {"role": "function", "name": "weather", "content": "Rain"},
    ]
    prompt = qwen3_server.prompt(messages, tools=TOOLS)
    assert json_call("weather", city="Oslo") in prompt
    assert "<tool_response>\nRain\n</tool_response>" in prompt


@pytest.mark.parametrize(
    ("text", "content", "calls"),
    [
        (json_call("weather", city="Oslo"), "", [OSLO]),
        (f"Well.\n{BOTH}\n", "Well.", [OSLO, CLOCK]),
        (json_call("clock").removesuffix("</tool_call>"), "", [CLOCK]),
        (json_call("weather", city="</tool_call>"), "", [("weather", {"city": "</tool_call>"})]),
        (json_call("unknown"), None, []),
        ("<tool_call>{broken</tool_call> ", None, []),
        ("1 < 2 <tool", None, []),
        ("a<|im_start|>b", "ab", []),
    ],
)
def test_auto_finds_calls_and_loses_no_other_text(qwen3_server, text, content, calls):
    expected = ("", text if content is None else content, calls, "tool_calls" if calls else "stop")
    assert qwen3_server.turn(text, tools=TOOLS) == expected


def test_a_call_that_is_drafted_in_the_reasoning_is_not_made(qwen3_server):
    thought = f"Perhaps {json_call('clock')}? No."
    text = f"<think>\n{thought}\n</think>\n\n{json_call('weather', city='Oslo')}"
    assert qwen3_server.turn(text, tools=TOOLS) == (thought, "", [OSLO], "tool_calls")


def test_tagged_arguments_are_typed_by_the_schema(qwen35_server):
    kinds = {"port": "string", "code": "string", "days": "integer", "at": "array"}
    tide = tool("tide", closed_object(**{name: {"type": kind} for name, kind in kinds.items()}))
    arguments = {"port": "Oban", "code": "12", "days": 12, "at": [6, None]}
    turn = qwen35_server.turn(f"Hm.</think>{xml_call('tide', **arguments)}", tools=[tide])
    assert turn == ("Hm.", "", [("tide", arguments)], "tool_calls")


def test_arguments_stream_as_they_come(qwen3_server):
    seed = qwen3_server.script(BOTH)
    chunks = qwen3_server.streamed_chat(tools=TOOLS, seed=seed)
    calls = [call for chunk in chunks for call in chunk.choices[0].delta.tool_calls or ()]
    first, *rest = (call for call in calls if call.index == 0)
    assert (first.type, first.function.name, len(first.id)) == ("function", "weather", 9)
    assert {(call.id, call.function.name) for call in rest} == {(None, None)}
    assert len(rest) > 4


def test_each_choice_has_its_own_calls(qwen3_server):
    turns = qwen3_server.turns(
        tools=TOOLS, n=3, seed=qwen3_server.script(f"<think>a</think>{BOTH}")
    )
    assert turns == [("a", "", [OSLO, CLOCK], "tool_calls")] * 3


def test_none_makes_no_call(qwen3_server):
    assert qwen3_server.turn(BOTH, tools=TOOLS, tool_choice="none") == ("", BOTH, [], "stop")


def test_without_parallel_calls_the_reply_ends_after_one(qwen3_server):
    turn = qwen3_server.turn(BOTH, tools=TOOLS, parallel_tool_calls=False)
    assert turn == ("", "", [OSLO], "tool_calls")


@pytest.mark.parametrize("is_parallel", [True, False])
def test_logprobs_leave_out_only_an_end_token(qwen3_server, is_parallel):
    text = json_call("clock")
    fields = {"tools": TOOLS, "parallel_tool_calls": is_parallel, "logprobs": True}
    fields["seed"] = qwen3_server.script(text)
    for choices in (
        qwen3_server.chat(**fields).choices,
        [chunk.choices[0] for chunk in qwen3_server.streamed_chat(**fields)],
    ):
        entries = [entry for each in choices if each.logprobs for entry in each.logprobs.content]
        assert "".join(entry.token for entry in entries) == text


@pytest.mark.parametrize(
    ("fields", "arguments", "reason"),
    [
        ({"stop": "lo"}, '{"city": "Os', "stop"),
        ({"stop": "Done"}, {"city": "Oslo"}, "tool_calls"),
    ],
)
def test_a_call_that_a_stop_cuts_is_not_called_complete(qwen3_server, fields, arguments, reason):
    turn = qwen3_server.turn(f"{json_call('weather', city='Oslo')}Done", tools=TOOLS, **fields)
    assert (turn.calls, turn.finish_reason) == ([("weather", arguments)], reason)


def test_a_call_that_the_limit_cuts_is_not_called_complete(qwen3_server):
    text = json_call("weather", city="Oslo")
    count = qwen3_server.post("/tokenize", prompt=text[: text.index("lo")]).json()["count"]
    turn = qwen3_server.turn(text, tools=TOOLS, max_tokens=count)
    assert (turn.calls, turn.finish_reason) == ([("weather", '{"city": "Os')], "length")
    turn = qwen3_server.turn(text, tools=TOOLS, tool_choice="required", max_tokens=5)
    assert (turn.calls, turn.finish_reason) == ([], "length")


def test_a_named_tool_is_enforced(server, qwen3_server):
    fields = {"tools": TOOLS, "tool_choice": named("weather"), "temperature": 1}
    assert server.turns(**fields, seed=0) == [("", "", [OSLO], "tool_calls")]
    assert qwen3_server.turn(json_call("clock"), **fields) == ("", "", [OSLO], "tool_calls")


@pytest.mark.parametrize("is_parallel", [True, False])
def test_a_required_call_is_enforced(server, is_parallel):
    fields = {"tool_choice": "required", "parallel_tool_calls": is_parallel, "temperature": 20}
    turns = server.turns(tools=TOOLS, seed=0, n=8, **fields)
    assert {(turn.content, turn.finish_reason) for turn in turns} == {("", "tool_calls")}
    assert (max(len(turn.calls) for turn in turns) > 1) == is_parallel
    for turn in turns:
        assert turn.calls
        for name, arguments in turn.calls:
            jsonschema.validate(arguments, SCHEMAS[name])


def test_only_allowed_tools_are_called(qwen3_server):
    def turn(mode):
        allowed = {"mode": mode, "tools": [named("weather")]}
        choice = {"type": "allowed_tools", "allowed_tools": allowed}
        return qwen3_server.turn(json_call("clock"), tools=TOOLS, tool_choice=choice)

    assert (turn("auto").calls, turn("required").calls) == ([], [OSLO])


@pytest.mark.parametrize(("is_strict", "city"), [(True, "Oslo"), (False, "Rome")])
def test_a_strict_tool_is_held_to_its_schema_under_auto(qwen3_server, is_strict, city):
    tools = [tool("weather", SCHEMAS["weather"], strict=is_strict)]
    turn = qwen3_server.turn(f"Well.\n{json_call('weather', city='Rome')}", tools=tools)
    assert turn == ("", "Well.", [("weather", {"city": city})], "tool_calls")
    assert qwen3_server.turn("No need.", tools=tools) == ("", "No need.", [], "stop")


def test_a_forced_tool_without_properties_gets_no_arguments(qwen3_server):
    tools = [tool("clock", {"type": "object", "properties": {}})]
    turn = qwen3_server.turn(json_call("clock", utc=True), tools=tools, tool_choice="required")
    assert turn.calls == [CLOCK]


def test_with_a_response_format_the_reply_is_a_call_or_fits_it(qwen3_server):
    schema = {"name": "it", "schema": closed_object(sky={"const": "grey"})}
    fields = {"tools": TOOLS, "response_format": {"type": "json_schema", "json_schema": schema}}
    assert qwen3_server.turn(BOTH, **fields) == ("", "", [OSLO, CLOCK], "tool_calls")
    turn = qwen3_server.turn('{"sky": "blue"}', **fields)
    assert (json.loads(turn.content), turn.calls) == ({"sky": "grey"}, [])


def test_slow_grammars_for_tools_hold_up_nobody(qwen3_server):
    def num_compiling():
        return len(list(qwen3_server.folder.glob("compiling-*")))

    (qwen3_server.folder / "slow").touch()
    try:
        with contextlib.ExitStack() as connections:
            for number in range(40):  # more than the server has threads
                fields = {"tools": [tool(f"slow{number}", {})], "tool_choice": "required"}
                connections.enter_context(qwen3_server.send_and_wait(CHAT, messages=HI, **fields))
            wait_for(lambda: num_compiling() >= 8)
            assert qwen3_server.turn("Hello").content == "Hello"
        assert num_compiling() == 8
    finally:
        (qwen3_server.folder / "slow").unlink()


class Cat(BaseModel):
    kind: Literal["cat"] = "cat"
    lives: int


class Dog(BaseModel):
    kind: Literal["dog"] = "dog"
    barks: bool


class Right(Enum):
    READ = "read"
    WRITE = "write"


class Record(BaseModel):
    pet: Annotated[Cat | Dog, Field(discriminator="kind")]
    rights: dict[Right, bool]
    id: UUID4
    path: Path


RECORD = {
    "pet": {"kind": "dog", "barks": True},
    "rights": {"read": True},
    "id": "123e4567-e89b-42d3-a456-426614174000",
    "path": "/etc/motd",
}


def test_pydantics_schemas_are_taken(qwen3_server):
    schema = Record.model_json_schema()
    fields = {"tools": [tool("file", schema)], "tool_choice": "required"}
    assert qwen3_server.turn(json_call("file", **RECORD), **fields).calls == [("file", RECORD)]
    wanted = {"type": "json_schema", "json_schema": {"name": "record", "schema": schema}}
    turn = qwen3_server.turn(json.dumps(RECORD), response_format=wanted)
    assert Record.model_validate_json(turn.content) == Record(**RECORD)


def test_only_a_strict_format_is_refused_for_what_cannot_be_enforced(qwen3_server):
    def wanted(**fields):
        schema = {"type": "array", "items": {"type": "integer"}, "uniqueItems": True}
        return {"type": "json_schema", "json_schema": {"name": "it", "schema": schema, **fields}}

    assert qwen3_server.turn("[1, 2]", response_format=wanted()).content == "[1, 2]"
    error = qwen3_server.refuse(CHAT, messages=HI, response_format=wanted(strict=True))
    assert (error["param"], "uniqueItems" in error["message"]) == ("response_format", True)


@pytest.mark.parametrize("schemas", [ZOD_3, ZOD_4], ids=["zod 3", "zod 4"])
def test_zods_schemas_are_taken(qwen35_server, schemas):
    tools = [tool(name, schema) for name, schema in schemas.items()]
    calls = [
        ("weather", {"city": "Oslo", "unit": "celsius", "days": 3}),
        ("tagged", {"shape": {"kind": "circle", "radius": 2}}),
    ]
    text = "Hm.\n</think>\n\n" + "\n".join(xml_call(name, **given) for name, given in calls)
    for choice in ("auto", "required"):
        assert qwen35_server.turn(text, tools=tools, tool_choice=choice).calls == calls


@pytest.mark.parametrize(
    ("fields", "param", "word"),
    [
        ({"tool_choice": "required"}, "tool_choice", "no tools"),
        ({"tools": TOOLS, "tool_choice": "any"}, "tool_choice", "any"),
        ({"tools": TOOLS[:1], "tool_choice": named("clock")}, "tool_choice", "clock"),
        ({"tools": TOOLS, "tool_choice": {"type": "custom"}}, "tool_choice", "custom"),
        ({"tools": [WEATHER, WEATHER]}, "tools", "weather"),
        ({"tools": [{"type": "function", "function": {}}]}, "tools[0].function.name", "required"),
        ({"tools": [{"type": "custom", "custom": {"name": "f"}}]}, "tools[0].type", "custom"),
        ({"tools": [tool("f", {}, strict="yes")]}, "tools[0].function.strict", "yes"),
        (
            {"tools": [tool("f", closed_object(a={"type": "banana"}))], "tool_choice": "required"},
            "tools",
            "banana",
        ),
        ({"functions": [WEATHER["function"]]}, "functions", "not supported"),
    ],
)
def test_mistakes(qwen3_server, fields, param, word):
    error = qwen3_server.refuse(CHAT, messages=HI, **fields)
    assert (error["param"], word in error["message"]) == (param, True), error
