import json

import jsonschema
import pytest

from server.serving import CHAT, HI, NAME


def tool(name, **properties):
    parameters = {"type": "object", "properties": properties, "additionalProperties": False}
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


WEATHER = tool("weather", city={"$ref": "#/$defs/city"})
WEATHER["function"]["parameters"] |= {"required": ["city"], "$defs": {"city": {"enum": ["Oslo"]}}}
TOOLS = [WEATHER, tool("clock", utc={"type": "boolean"})]
SCHEMAS = {each["function"]["name"]: each["function"]["parameters"] for each in TOOLS}


def tagged(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def summarise(choice):
    calls = choice.message.tool_calls or []
    assert len({call.id for call in calls}) == len(calls)
    found = [(call.function.name, json.loads(call.function.arguments)) for call in calls]
    return choice.message.content or "", found, choice.finish_reason


def turn(server, **fields):
    """Return the content, the calls and the finish reason, which streaming must not change."""
    fields = {"tools": TOOLS, "temperature": 1, **fields}
    plain = summarise(server.chat(**fields).choices[0])
    with server.client.chat.completions.stream(
        model=NAME, messages=HI, extra_body=fields
    ) as stream:
        assert summarise(stream.until_done().current_completion_snapshot.choices[0]) == plain
    return plain


def test_tools_and_earlier_calls_reach_the_template(server):
    call = {"name": "weather", "arguments": '{"city": "Oslo"}'}
    messages = [
        *HI,
        {"role": "assistant", "content": None, "tool_calls": [{"id": "1", "function": call}]},
        {"role": "tool", "tool_call_id": "1", "content": "Rain"},
    ]
    tokens = server.post("/tokenize", messages=messages, tools=TOOLS).json()["tokens"]
    text = server.post("/detokenize", tokens=tokens).json()["prompt"]
    assert text.startswith("weather;clock;called with Oslo;")
    assert server.chat(messages, tools=TOOLS, max_tokens=1).usage.prompt_tokens == len(tokens)


def test_a_named_tool_is_enforced(server):
    choice = {"type": "function", "function": {"name": "weather"}}
    expected = ("", [("weather", {"city": "Oslo"})], "tool_calls")
    assert turn(server, tool_choice=choice, seed=0) == expected


@pytest.mark.parametrize("is_parallel", [True, False])
def test_a_required_call_is_enforced(server, is_parallel):
    fields = {"tool_choice": "required", "parallel_tool_calls": is_parallel, "temperature": 20}
    turns = [turn(server, seed=seed, **fields) for seed in range(8)]
    assert {(content, reason) for content, _, reason in turns} == {("", "tool_calls")}
    assert (max(len(calls) for _, calls, _ in turns) > 1) == is_parallel
    for _, calls, _ in turns:
        assert calls
        for name, arguments in calls:
            jsonschema.validate(arguments, SCHEMAS[name])


OSLO, CLOCK = ("weather", {"city": "Oslo"}), ("clock", {})


@pytest.mark.parametrize(
    ("text", "content", "calls"),
    [
        (tagged("weather", city="Oslo"), "", [OSLO]),
        (f"Well.\n{tagged('weather', city='Oslo')}\n{tagged('clock')}\n", "Well.", [OSLO, CLOCK]),
        (tagged("clock").removesuffix("</tool_call>"), "", [CLOCK]),
        (tagged("weather", city="</tool_call>"), "", [("weather", {"city": "</tool_call>"})]),
        (tagged("unknown"), None, []),
        ("<tool_call>{broken</tool_call> ", None, []),
        ("1 < 2 <tool", None, []),
    ],
)
def test_auto_finds_calls_and_loses_no_other_text(server, text, content, calls):
    expected = (text if content is None else content, calls, "tool_calls" if calls else "stop")
    assert turn(server, seed=server.script(text)) == expected


def test_a_call_that_a_stop_cuts_is_not_called_complete(server):
    fields = {"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "weather"}}}
    assert server.chat(**fields, stop=":").choices[0].finish_reason == "stop"


def test_tools_do_not_bring_special_tokens_into_the_content(server):
    assert turn(server, seed=server.script("a<|im_start|>b")) == ("ab", [], "stop")


def test_none_makes_no_call(server):
    text = tagged("clock")
    assert turn(server, seed=server.script(text), tool_choice="none") == (text, [], "stop")


def test_a_call_that_the_limit_cuts_is_not_made(server):
    _, calls, reason = turn(server, tool_choice="required", max_tokens=5, seed=0)
    assert (calls, reason) == ([], "length")


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tools": TOOLS, "tool_choice": "any"}, "tool_choice"),
        ({"tools": TOOLS[:1], "tool_choice": TOOLS[1]}, "tool_choice"),
        ({"tools": [WEATHER, WEATHER]}, "tools"),
        ({"tools": [{"type": "function", "function": {}}]}, "tools[0].function.name"),
        ({"tools": [tool("f", a={"type": "banana"})], "tool_choice": "required"}, "tools"),
        ({"tools": TOOLS, "response_format": {"type": "json_object"}}, "response_format"),
    ],
)
def test_mistakes(server, fields, param):
    assert server.refuse(CHAT, messages=HI, **fields)["param"] == param
