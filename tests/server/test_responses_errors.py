"""What `/v1/responses` refuses, and that no malformed body is the server's failure."""

import copy
import json
import random

import pytest
from openai.types.responses import Response

from server.responses import RESPONSES, TIDE, TOOLS, whole
from server.serving import refusal

CALL = {"type": "function_call", "call_id": "a", "name": "tide", "arguments": "{}"}
RESULT = {"type": "function_call_output", "call_id": "a", "output": "Noon"}
IMAGE = {"type": "input_image", "image_url": "data:image/png;base64,AAAA"}
HOSTED = ("web_search", "file_search", "code_interpreter", "mcp", "image_generation", "computer")


def _user(*parts):
    return {"role": "user", "content": list(parts)}


@pytest.mark.parametrize(
    ("fields", "param", "words"),
    [
        *(({"tools": [TOOLS[0], {"type": kind}]}, "tools[1].type", kind) for kind in HOSTED),
        ({"tool_choice": {"type": "web_search"}}, "tool_choice.type", "web_search"),
        ({"tool_choice": "any"}, "tool_choice", "'any'"),
        ({"tool_choice": {"type": "function", "name": "fog"}}, "tool_choice", "'fog'"),
        ({"tools": [{"type": "function", "function": TIDE}]}, "tools[0].function", "beside type"),
        ({"tools": [{"type": "function"}]}, "tools[0].name", "required"),
        ({"tools": TOOLS * 2}, "tools", "'tide'"),
        ({"input": [_user(IMAGE)]}, "input", "takes no images"),
        ({"input": [_user(IMAGE | {"file_id": "a"})]}, "input[0].content[0].file_id", "file_id"),
        ({"input": [_user({"type": "input_file"})]}, "input[0].content[0].type", "input_file"),
        ({"input": [CALL, {**RESULT, "output": [IMAGE]}]}, "input", "takes no images"),
        ({"input": [{"type": "web_search_call"}]}, "input[0].type", "web_search_call"),
        ({"input": [{"role": "tool", "content": ""}]}, "input[0].role", "'tool'"),
        ({"input": [{"role": "assistant", "tool_calls": []}]}, "input[0].tool_calls", "Unknown"),
        ({"input": [{**CALL, "arguments": {}}]}, "input[0].arguments", "string"),
        ({"input": [RESULT]}, "input", "previous_response_id"),
        ({"input": [{**RESULT, "call_id": None}]}, "input[0].call_id", "required"),
        (
            {"input": [{"type": "reasoning", "encrypted_content": "gAAAAB"}]},
            "input[0].encrypted_content",
            "Leave the item out",
        ),
        ({"input": None}, "input", "a string"),
        ({"input": []}, "input", "at least one"),
        ({"input": [{}] * 40_000}, "input", "32768 items"),
        ({"background": True}, "background", "stream=true"),
        ({"conversation": "conv_1"}, "conversation", "previous_response_id"),
        ({"prompt": {"id": "pmpt_1"}}, "prompt", "instructions"),
        ({"max_tokens": 5}, "max_tokens", "max_output_tokens"),
        ({"max_output_tokens": 0}, "max_output_tokens", "1"),
        ({"max_output_tokens": 10**6}, "max_output_tokens", "context_length_exceeded"),
        ({"n": 2}, "n", "not supported"),
        ({"temperature": -1}, "temperature", "-1"),
        ({"reasoning": {"effort": "huge"}}, "reasoning.effort", "'huge'"),
        ({"reasoning": {"mode": "pro"}}, "reasoning.mode", "'pro'"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format.schema", "required"),
        (
            {"text": {"format": {"type": "json_schema", "schema": {"type": "banana"}}}},
            "text.format",
            "banana",
        ),
        ({"instruction": "Hi"}, "instruction", "'instructions'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refusal_names_the_field_and_the_cause(qwen3_server, fields, param, words):
    error = qwen3_server.refuse(RESPONSES, **{"input": "Hi", **fields})
    assert error["param"] == param
    assert words in error["message"]


def test_fields_that_cannot_change_the_answer_are_taken(qwen3_server):
    fields = {"input": "Hi", "max_output_tokens": 3}
    idle = {
        "background": False,
        "conversation": None,
        "include": ["file_search_call.results"],
        "max_tool_calls": 3,
        "prompt_cache_retention": "24h",
        "safety_identifier": "a",
        "stream_options": {"include_obfuscation": False},
        "tools": [],
        "user": "a",
    }
    plain, busy = (whole(qwen3_server, **fields, **more)["output"] for more in ({}, idle))
    assert plain[0]["content"] == busy[0]["content"]


def test_a_number_too_large_to_repeat_is_refused(qwen3_server):
    tools = '[{"type": "function", "name": "a", "parameters": {"maximum": 1e999}}]'
    body = f'{{"input": "Hi", "max_output_tokens": 1, "tools": {tools}}}'
    assert refusal(qwen3_server.http.post(RESPONSES, content=body))["param"] == "tools"


@pytest.mark.parametrize("param", ["input", "chat_template_kwargs"])
def test_too_deep_nesting_is_blamed_on_the_field_that_was_sent(qwen3_server, param):
    deep = '{"a":' * 100 + "1" + "}" * 100
    too_deep = {
        "input": [{"role": "user", "content": "Hi"}, {**CALL, "arguments": deep}, RESULT],
        "chat_template_kwargs": json.loads(deep),
    }
    error = qwen3_server.refuse(RESPONSES, **{"input": "Hi", param: too_deep[param]})
    assert error["param"] == param
    assert error["message"].startswith(f"{param} is nested over")


def test_references_cannot_multiply_an_item_without_bound(qwen3_server):
    (item,) = whole(qwen3_server, input=qwen3_server.dialogue("~" * 1200))["output"]
    error = refusal(qwen3_server.post(RESPONSES, input=[{"id": item["id"]}] * 30_000))
    assert "32 MiB" in error["message"]


VALID = {
    "model": "served",
    "instructions": "Be brief.",
    "input": [
        _user({"type": "input_text", "text": "Hi"}),
        {"type": "reasoning", "id": "r", "summary": [], "encrypted_content": "bedplate.1.SG0="},
        {"role": "assistant", "content": [{"type": "refusal", "refusal": "No"}]},
        CALL,
        {"type": "custom_tool_call", "call_id": "b", "name": "c", "namespace": "n", "input": "x"},
        RESULT,
    ],
    "tools": [
        {"type": "function", "name": "f", "parameters": {"type": "object"}, "strict": False},
        {
            "type": "namespace",
            "name": "n",
            "tools": [{"type": "custom", "name": "c", "format": {"type": "text"}}],
        },
    ],
    "tool_choice": {
        "type": "allowed_tools",
        "mode": "auto",
        "tools": [{"type": "custom", "name": "c"}],
    },
    "text": {"format": {"type": "json_schema", "name": "s", "schema": {"type": "object"}}},
    "reasoning": {"effort": "low", "summary": "auto"},
    "include": ["message.output_text.logprobs"],
    "metadata": {"a": "b"},
    "truncation": "auto",
    "previous_response_id": None,
    "cache_salt": "s",
    "temperature": 0.5,
    "top_p": 0.5,
    "thinking_token_budget": 3,
    "chat_template_kwargs": {"enable_thinking": True},
}
ODD = [
    None,
    True,
    0,
    -1,
    1.5,
    10**30,
    "",
    "x",
    "message",
    "function",
    [],
    [[]],
    [{}],
    {},
    {"type": {}},
]


def _places(value):
    for key in range(len(value)) if isinstance(value, list) else list(value):
        yield value, key
        if isinstance(value[key], list | dict):
            yield from _places(value[key])


def test_a_damaged_body_gets_a_valid_response_or_a_refusal_that_names_a_field(qwen3_server):
    rng, statuses = random.Random(0), []
    whole(qwen3_server, **VALID, max_output_tokens=1)
    for _ in range(400):
        body = copy.deepcopy(VALID)
        holder, key = rng.choice(list(_places(body)))
        if rng.random() < 0.2:
            del holder[key]
        else:
            holder[key] = rng.choice(ODD)
        reply = qwen3_server.post(RESPONSES, **body, max_output_tokens=1)
        statuses.append(reply.status_code)
        if reply.status_code == 200:
            Response.model_validate(reply.json(), strict=True)
        else:
            param = refusal(
                reply, 404 if key == "model" and body[key] and isinstance(body[key], str) else 400
            )["param"]
            assert param.split(".")[0].split("[")[0] in VALID, reply.text
    assert min(statuses.count(200), statuses.count(400)) > 50
