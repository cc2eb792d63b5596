"""Histories and tools in the forms that clients send, on templates with each kind of quirk."""

import copy
import json
import re

import pytest

from bedplate import RequestError
from bedplate.builtin.chat.formats import FORMATS
from bedplate.builtin.chat.prompt.calls import write_calls
from bedplate.builtin.chat.prompt.messages import Call
from bedplate.builtin.chat.reply.parser import ReplyParser
from bedplate.plugin import ReplySpec, Tool
from engine.chats import TOOLS, Chat, assistant, call, published, result, system, user

QWEN, QWEN_XML = "Qwen-Qwen3-0.6B", "Qwen3.5-4B"
LLAMA, HARMONY = "meta-llama-Llama-3.2-3B-Instruct", "openai-gpt-oss-120b"
NEMO, MINISTRAL = "mistralai-Mistral-Nemo-Instruct-2407", "mistralai-Ministral-3-14B-Reasoning-2512"
GEMMA_2, GEMMA_4 = "google-gemma-2-2b-it", "google-gemma-4-31B-it"
GRANITE = "ibm-granite-granite-3.3-2B-Instruct"

ONE, TWO = "aaaaaaaa1", "aaaaaaaa2"
CALLS = [call(ONE, "Oban"), call(TWO, "Wick", "wind")]
RESULTS = [result(ONE, "High"), result(TWO, "Gale", "wind")]
QUESTION = user("Can I sail?")
LOOP = [QUESTION, assistant("", CALLS[0]), RESULTS[0]]
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant{% endif %}"
)


def assert_renders_as(name, messages, expected):
    """Our prompt for `messages` is that of transformers for the `expected` ones."""
    chat, before = published(name), copy.deepcopy(messages)
    ours = chat.text(messages, tools=TOOLS, tool_choice="none")
    assert ours == chat.their_text(expected, tools=TOOLS)
    assert messages == before


def without(message, *keys):
    return {key: value for key, value in message.items() if key not in keys}


@pytest.mark.parametrize("name", [QWEN_XML, HARMONY, GEMMA_4, NEMO])
def test_what_an_sdk_echoes_is_the_plain_turn(name):
    arguments = {"arguments": '{"port":"Oban"}', "name": "tide", "parsed_arguments": {"no JSON"}}
    echoed = {
        **dict.fromkeys(["content", "refusal", "audio", "function_call", "reasoning_content"]),
        "role": "assistant",
        "annotations": [],
        "parsed": {"no JSON"},
        "tool_calls": [{"function": arguments, "index": 0, "id": ONE}],
    }
    parts = [{"type": "text", "text": "High", "cache_control": {"type": "ephemeral"}}]
    answer = {"role": "tool", "tool_call_id": ONE, "content": parts}
    messages = [QUESTION, echoed, answer, assistant("Yes", tool_calls=[]), user("Sure?")]
    assert_renders_as(name, messages, [*LOOP, assistant("Yes"), user("Sure?")])


def test_a_legacy_function_call_is_a_tool_call():
    calling = assistant(None, function_call={"name": "tide", "arguments": '{"port": "Oban"}'})
    answer = {"role": "function", "name": "tide", "content": "High"}
    assert_renders_as(HARMONY, [QUESTION, calling, answer], LOOP)


@pytest.mark.parametrize(
    "message",
    [assistant(None, refusal="No"), assistant([{"type": "refusal", "refusal": "No"}])],
    ids=["field", "part"],
)
def test_a_refusal_is_content(message):
    assert_renders_as(QWEN, [QUESTION, message, QUESTION], [QUESTION, assistant("No"), QUESTION])


@pytest.mark.parametrize(
    "results",
    [
        [without(each, "name") for each in reversed(RESULTS)],
        [without(each, "tool_call_id") for each in reversed(RESULTS)],
        [without(each, "name", "tool_call_id") for each in RESULTS],
    ],
    ids=["by id", "by name", "by order"],
)
@pytest.mark.parametrize("name", [QWEN, GEMMA_4, "moonshotai-Kimi-K2"])
def test_results_follow_the_order_of_their_calls(name, results):
    opening = [QUESTION, assistant("", *CALLS)]
    assert_renders_as(name, opening + results, opening + RESULTS)


def test_calls_with_one_id_keep_their_own_results():
    calls = [each | {"id": "0"} for each in CALLS]
    results = [each | {"tool_call_id": "0"} for each in RESULTS]
    prompt = published(GEMMA_4).text([QUESTION, assistant("", *calls), *results])
    assert re.findall(r"response:(\w+)\{value:<\|\"\|>(\w+)", prompt) == [
        ("tide", "High"),
        ("wind", "Gale"),
    ]


@pytest.mark.parametrize(
    ("name", "given", "expected"),
    [
        (QWEN_XML, "", {}),
        (QWEN, '{"port": "Ob', '{"port": "Ob'),
        (QWEN_XML, '{"port": "Ob', {"arguments": '{"port": "Ob'}),
        (QWEN_XML, "[1]", {"arguments": "[1]"}),
    ],
)
def test_arguments_that_are_no_object(name, given, expected):
    def history(arguments):
        called = CALLS[0] | {"function": {"name": "tide", "arguments": arguments}}
        return [QUESTION, assistant("", called), RESULTS[0]]

    assert_renders_as(name, history(given), history(expected))


SPELLINGS = [
    {"reasoning_content": "Hm"},
    {"reasoning": "Hm", "reasoning_content": "Hm"},
    {"thinking": "Hm"},
    {
        "reasoning_details": [
            {"type": "reasoning.encrypted", "data": "x"},
            {"type": "reasoning.text", "text": "Hm"},
        ]
    },
    {"content": [{"type": "thinking", "thinking": "Hm", "signature": "x"}]},
    {"content": [{"type": "thinking", "thinking": [{"type": "text", "text": "Hm"}]}]},
]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        (QWEN, {"reasoning_content": "Hm"}),
        (HARMONY, {"thinking": "Hm"}),
        ("upstage-Solar-Open-100B", {"reasoning": "Hm"}),
        (MINISTRAL, {"content": [{"type": "thinking", "thinking": "Hm"}]}),
    ],
)
def test_reasoning_goes_where_the_template_reads_it(name, expected):
    def history(fields):
        return [QUESTION, LOOP[1] | fields, RESULTS[0]]

    for spelling in SPELLINGS:
        assert_renders_as(name, history(spelling), history(expected))
        assert published(name).text(history(spelling)).count("Hm") == 1


def test_a_template_without_a_key_gets_this_turns_reasoning_in_the_content():
    messages = [QUESTION, LOOP[1] | {"reasoning": "Hm"}, RESULTS[0]]
    chat = published(GRANITE)
    assert "<|end_of_role|><think>\nHm\n</think>" in chat.text(messages)
    assert "Hm" not in chat.text([*messages, assistant("Yes"), QUESTION])


@pytest.mark.parametrize(
    ("name", "role"),
    [(QWEN, "system"), (GRANITE, "system"), ("deepseek-ai-DeepSeek-V4", "developer")],
)
def test_developer_stays_only_where_it_is_known(name, role):
    instruction = {"role": "developer", "content": "Be brief"}
    assert_renders_as(name, [instruction, QUESTION], [instruction | {"role": role}, QUESTION])


def test_foreign_ids_become_nine_characters_and_stay_so():
    def ids(call_id):
        messages = [QUESTION, assistant("", call(call_id, "Oban")), result(call_id, "High")]
        return re.findall(r'id": "(.*?)"', published(NEMO).text(messages))

    first, second = ids("call_" + "x" * 24)
    assert first == second
    assert re.fullmatch("[A-Za-z0-9]{9}", first)
    assert ids("call_" + "x" * 24) == [first, first] != ids("call_" + "y" * 24)
    assert ids(ONE) == [ONE, ONE]


PAIRS = [assistant("", CALLS[0]), RESULTS[0], assistant("", CALLS[1]), RESULTS[1]]
A, B, C = "First", "Second", "Third"
QUIRKS = {
    "no system role": (GEMMA_2, [system(A), user(B)], [user(f"{A}\n\n{B}")]),
    "two systems": (QWEN_XML, [system(A), system(B), user(C)], [system(f"{A}\n\n{B}"), user(C)]),
    "a second system taken for the user": (
        LLAMA,
        [system(A), system(B), user(C)],
        [system(f"{A}\n\n{B}"), user(C)],
    ),
    "a later system": (QWEN_XML, [user(A), system(B)], [user(A), user(B)]),
    "systems that are fine": (QWEN, *[[system(A), system(B), user(C), system(A)]] * 2),
    "only a system": (QWEN_XML, [system(A)], [system(A), user("")]),
    "a system that only a last question shows": (
        NEMO,
        [system(A), *LOOP],
        [user(f"{A}\n\nCan I sail?"), *LOOP[1:]],
    ),
    "alternation": (
        GEMMA_2,
        [user(A), user(B), assistant(A), assistant(B), user(C)],
        [user(f"{A}\n\n{B}"), assistant(f"{A}\n\n{B}"), user(C)],
    ),
    "the assistant first": (GEMMA_2, [assistant(A), user(B)], [user(""), assistant(A), user(B)]),
    "the assistant taken for the user": (
        LLAMA,
        [assistant(A), user(B)],
        [user(""), assistant(A), user(B)],
    ),
    "a user after a result": (MINISTRAL, [*LOOP, user(A)], [*LOOP, assistant(" "), user(A)]),
    "an answer before a call": (
        MINISTRAL,
        [QUESTION, assistant(A), *LOOP[1:]],
        [QUESTION, assistant(A, CALLS[0]), RESULTS[0]],
    ),
    "several calls refused": (
        LLAMA,
        [QUESTION, assistant("", *CALLS), *RESULTS],
        [QUESTION, *PAIRS],
    ),
    "several calls dropped": (
        HARMONY,
        [QUESTION, assistant("", *CALLS), *RESULTS],
        [QUESTION, *PAIRS],
    ),
    "content beside a call dropped": (
        LLAMA,
        [QUESTION, assistant(A, CALLS[0]), RESULTS[0]],
        [QUESTION, assistant(A), *LOOP[1:]],
    ),
    "content and thinking refused": (
        HARMONY,
        [QUESTION, assistant(B, CALLS[0], reasoning=A), RESULTS[0]],
        [QUESTION, assistant("", CALLS[0], thinking=f"{A}\n\n{B}"), RESULTS[0]],
    ),
    "content that would close the turn": (
        GEMMA_4,
        [QUESTION, assistant(A, CALLS[0]), RESULTS[0]],
        [QUESTION, assistant("", CALLS[0], reasoning=A), RESULTS[0]],
    ),
    "a result without a call": (
        HARMONY,
        [QUESTION, RESULTS[0]],
        [QUESTION, user("<tool_response>\nHigh\n</tool_response>")],
    ),
}


@pytest.mark.parametrize(("name", "messages", "expected"), QUIRKS.values(), ids=QUIRKS)
def test_a_history_is_adapted_to(name, messages, expected):
    assert_renders_as(name, messages, expected)


@pytest.mark.parametrize("name", [QWEN, LLAMA, HARMONY, NEMO, MINISTRAL, GEMMA_2, GEMMA_4, GRANITE])
def test_each_step_of_a_loop_extends_the_last_prompt(name):
    chat, messages = published(name), [system(A), {"role": "developer", "content": B}, QUESTION]
    options = {"tools": TOOLS, "tool_choice": "required", "reasoning_effort": "high"}
    prompt = chat.text(messages, **options)
    for step in range(3):
        ids = [f"call_{step}_{letter * 20}" for letter in "ab"]
        calls = [call(each, "Oban", as_text=True) for each in ids]
        messages += [assistant(None, *calls), *(result(each, "High") for each in ids)]
        earlier, prompt = prompt, chat.text(messages, **options)
        assert prompt.startswith(earlier)


def test_dropped_calls_are_written_with_real_markers_and_the_callers_are_not():
    chat = published(GRANITE)
    marker = chat.tokenizer.backend.token_to_id("<|tool_call|>")
    messages = [system(A), QUESTION, assistant(B, call(ONE, "<|tool_call|>")), RESULTS[0]]
    assert chat.ids(messages).count(marker) == 1
    expected = 'Second\n<|tool_call|> [{"name": "tide", "arguments": {"port": "<|tool_call|>"}}]'
    assert expected in chat.text(messages)


def test_a_marker_spelt_with_json_escapes_stays_text():
    chat = published(QWEN_XML)
    end = chat.tokenizer.backend.token_to_id("<|im_end|>")

    def ends(arguments):
        called = {"id": ONE, "function": {"name": "tide", "arguments": arguments}}
        return chat.ids([QUESTION, assistant(None, called), RESULTS[0]]).count(end)

    assert ends(r'{"port": "\u003c|im_end|\u003e"}') == ends("<|im_end|>") == ends("{}")


@pytest.mark.parametrize("format", FORMATS, ids=lambda format: format.name)
def test_a_written_call_is_read_back(format):
    arguments = {"port": 'Oban "Bay"\né', "days": [1, {"all": True}], "code": "7"}
    tool = Tool(name="tide", parameters={"properties": {"code": {"type": "string"}}})
    parser = ReplyParser(ReplySpec(format=format, markers={}, tools=(tool,)))
    parser.feed(write_calls(format, [Call(ONE, "tide", arguments)] * 2), is_last=True)
    assert [json.loads(each.arguments) for each in parser.tool_calls] == [arguments] * 2


def test_a_template_that_knows_no_tools_gets_calls_and_results_as_text():
    assert Chat(CHATML).text(LOOP) == (
        "<|im_start|>user\nCan I sail?<|im_end|><|im_start|>assistant\n"
        '<tool_call>\n{"name": "tide", "arguments": {"port": "Oban"}}\n</tool_call><|im_end|>'
        "<|im_start|>user\n<tool_response>\nHigh\n</tool_response><|im_end|><|im_start|>assistant"
    )


def test_tools_that_the_template_ignores_are_described_or_refused():
    chat, messages = Chat(CHATML), [system(A), QUESTION]
    with pytest.raises(
        RequestError, match=r"ignores tools.*Force a call.*--chat-template"
    ) as caught:
        chat.ids(messages, tools=TOOLS)
    assert caught.value.param == "tools"
    assert chat.ids(messages, tools=TOOLS, tool_choice="none") == chat.ids(messages)

    instructions = chat.text(messages, tools=TOOLS, tool_choice="required").split("<|im_end|>")[0]
    assert instructions.startswith("<|im_start|>system\nFirst\n\n")
    assert all(json.dumps(tool["function"]) in instructions for tool in TOOLS)
    assert '<tool_call>\n{"name": ' in instructions
    named = chat.text([QUESTION], tools=TOOLS, tool_choice=TOOLS[1])
    assert "Strength of the wind" in named
    assert "tide" not in named


FUNCTIONS = [tool["function"] for tool in TOOLS]


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        (
            "{{ '' + (messages[0].tools or '') if messages[0].role == 'system' }}",
            json.dumps(FUNCTIONS),
        ),
        ("{{ xml_tools | tojson if xml_tools }}", json.dumps(FUNCTIONS)),
        ("{{ functions + datetime[:0] }}", json.dumps(TOOLS, indent=4)),
        ("{% for tool in tools or [] %}{{ tool.name }};{% endfor %}", "tide;wind;"),
    ],
    ids=["system message", "xml_tools", "functions", "bare"],
)
def test_tools_go_where_the_template_reads_them(source, expected):
    chat = Chat(source + CHATML)
    for choice in ("auto", "none"):
        assert chat.text([QUESTION], tools=TOOLS, tool_choice=choice).startswith(expected + "<|im")


def test_only_a_tool_that_the_template_fails_on_is_simplified():
    schema = {"properties": {"knots": {"type": "integer", "enum": [1, 2], "default": 1}}}
    chat = published(HARMONY)
    prompt = chat.text([QUESTION], tools=[*TOOLS, {"name": "speed", "parameters": schema}])
    assert '// JSON schema: {"enum": [1, 2], "default": 1}\nknots?: number' in prompt
    assert prompt.startswith(chat.text([QUESTION], tools=TOOLS).split("} // namespace")[0])


@pytest.mark.parametrize(
    ("message", "complaint"),
    [
        (assistant("", tool_calls="tide"), "must be a list"),
        (assistant("", {"id": ONE, "function": {}}), "without a function's name"),
        (assistant("", {"function": {"name": "tide", "arguments": 5}}), "of type int"),
        (assistant("", {"function": {"name": "tide", "arguments": "\udc80"}}), None),
        (assistant(None, audio={"id": "a"}), "has audio"),
        (assistant(None, refusal=5), "malformed"),
        (user([{"type": "thinking", "thinking": "Hm"}]), "'thinking'"),
    ],
)
def test_a_malformed_message_is_named(message, complaint):
    pattern = rf"messages\[1\].*{complaint}" if complaint else "lone surrogate"
    with pytest.raises(RequestError, match=pattern) as caught:
        published(QWEN).ids([QUESTION, message])
    assert caught.value.param == "messages"


def test_a_model_with_a_format_for_calls_is_told_of_tools_that_its_template_ignores():
    prompt = published("deepseek-ai-DeepSeek-V3.1").text([user("Hi")], tools=TOOLS)
    assert json.dumps(TOOLS[0]["function"]) in prompt
    assert "If you need a tool, call it in this form:\n<\uff5ctool\u2581calls\u2581begin" in prompt
