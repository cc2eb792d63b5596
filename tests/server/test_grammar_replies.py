"""The grammar of a whole reply: reasoning, forced calls, strict calls and a structure."""

import json
import re
from functools import partial

import jsonschema
import pytest

from bedplate import Engine, RequestError
from server.grammar_replies import BY_NAME, arguments, checked_calls, opening_of, thinking, tool
from server.grammar_replies import models as models
from support.published import make_chat_checkpoint, template
from support.scripted import Script, saying

TIDE = {
    "type": "object",
    "properties": {
        "port": {"type": "string", "maxLength": 4},
        "days": {"type": "integer", "minimum": 1, "maximum": 9},
        "note": {"type": ["string", "null"], "maxLength": 4},
        "at": {"type": "array", "items": {"$ref": "#/$defs/spot"}, "maxItems": 2},
    },
    "required": ["port", "at"],
    "$defs": {"spot": arguments(side={"enum": ["n", "s"]})},
}
TOOLS = (tool("tide", TIDE), tool("tide_table", {}))
PORT = arguments(port={"enum": ["Oban", "Wick"]})
MIXED = (tool("tide", PORT), tool("loose", PORT, is_strict=False))
ANSWER = {**arguments(yes={"type": "boolean"}), "additionalProperties": False}

# Between them these have each kind of syntax. The others differ in their spellings.
KINDS = ["hermes", "qwen-xml", "glm", "deepseek-v3.2", "gemma-4", "harmony", "llama-3", "mistral"]
FORMATS_AND_MARKERS = [(name, ("ordinary", "special")[at % 2]) for at, name in enumerate(BY_NAME)]
FORMATS_AND_MARKERS += [(name, "text") for name in KINDS]

CALLS = {
    "hermes": '<tool_call>\n{"name": "NAME", "arguments": {"port": "PORT"}}\n</tool_call>',
    "qwen-xml": "<tool_call>\n<function=NAME>\n<parameter=port>\nPORT\n</parameter>\n"
    "</function>\n</tool_call>",
    "gemma-4": '<|tool_call>call:NAME{port:<|"|>PORT<|"|>}<tool_call|>',
    "harmony": "<|channel|>commentary to=functions.NAME <|constrain|>json<|message|>"
    '{"port": "PORT"}',
    "llama-3": '{"name": "NAME", "parameters": {"port": "PORT"}}',
    "mistral": '[TOOL_CALLS] [{"name": "NAME", "arguments": {"port": "PORT"}}]',
}


def call(format, name="tide", port="Oban"):
    return CALLS[format].replace("NAME", name).replace("PORT", port)


@pytest.mark.parametrize(("format", "markers"), FORMATS_AND_MARKERS)
def test_a_random_model_makes_valid_calls_where_one_is_forced(models, format, markers):
    draft = f"Maybe {opening_of(format)}nonsense, or <td>"
    options = {"is_call_forced": True, "is_parallel": False, "params": {"n": 2, "logit_bias": {}}}
    for each in models[markers].reply(format, TOOLS, thinking(format, draft), **options):
        [(name, value)] = checked_calls(each, TOOLS)
        assert value.keys() <= (TIDE["properties"].keys() if name == "tide" else set())
        assert each.content == ""
        assert each.reasoning.endswith("nonsense, or <td>")


@pytest.mark.parametrize(
    ("format", "markers"),
    [
        pytest.param(*each, marks=[] if each[0] in KINDS else [pytest.mark.slow])
        for each in FORMATS_AND_MARKERS
    ],
)
def test_a_strict_call_is_held_from_its_opening_on(models, format, markers):
    tools = (tool("tide", PORT), tool("tide_table", {}))
    preamble = "I will <td> look. " if opening_of(format) else ""
    script = preamble + (opening_of(format) or '{"name": "tide"')
    for each in models[markers].reply(format, tools, script, params={"n": 2}):
        assert checked_calls(each, tools)
        assert each.content == preamble.strip()


@pytest.mark.parametrize("markers", ["special", "text"])
@pytest.mark.parametrize("format", CALLS)
def test_under_auto_only_a_strict_tools_arguments_are_held(models, format, markers):
    def says(script):
        return models[markers].says(format, MIXED, script)

    assert checked_calls(says(call(format)), MIXED) == [("tide", {"port": "Oban"})]
    assert not says(call(format, port="Ayr"))
    [loose] = says(call(format, "loose", "Ayr")).tool_calls
    assert json.loads(loose.arguments) == {"port": "Ayr"}
    for text in ("", "a < b [1] <td> 🦉", '{"name": "Ann", "port": 3}', "{not JSON"):
        assert not says(text).tool_calls
    drafted = says(thinking(format, call(format, port="Ayr")) + call(format))
    assert checked_calls(drafted, MIXED) == [("tide", {"port": "Oban"})]
    assert not says(thinking(format, "Hm.") + call(format, port="Ayr"))


def test_a_marker_that_is_spelt_in_other_tokens_is_text(models):
    model = models["ordinary"]
    spelt = [model.tokenizer.encode(character).ids[0] for character in "<tool_call>{"]
    [completion] = model.reply("hermes", MIXED, spelt)
    assert (completion.content, completion.tool_calls) == ("<tool_call>{", [])


def test_a_call_drafted_in_later_reasoning_is_free_only_where_the_parser_takes_it_so(models):
    script = "Well. " + thinking("gemma-4", call("gemma-4", port="Ayr"))
    assert models["special"].says("gemma-4", MIXED, script).tool_calls == []
    assert not models["ordinary"].says("gemma-4", MIXED, script)


@pytest.mark.parametrize("format", ["hermes", "qwen-xml", "gemma-4"])
def test_several_calls_are_made_only_if_parallel(models, format):
    script = call(format) + "\n" + call(format, port="Wick")
    for is_parallel, ports in ((True, ["Oban", "Wick"]), (False, ["Oban"])):
        options = {"is_call_forced": True, "is_parallel": is_parallel}
        [completion] = models["special"].reply(format, MIXED, script, **options)
        assert [value["port"] for _, value in checked_calls(completion, MIXED)] == ports


@pytest.mark.parametrize("format", CALLS)
def test_whitespace_after_a_call_forces_no_other(models, format):
    script = "\n" + call(format).replace("}]", "}\n]") + "\n"
    reply = models["special"].says(format, MIXED, script, is_call_forced=True)
    assert (len(reply.tool_calls), reply.content) == (1, "")


@pytest.mark.parametrize("parameters", [{}, {"type": "object", "properties": {}}])
@pytest.mark.parametrize("format", ["hermes", "qwen-xml", "gemma-4"])
def test_a_tool_without_parameters_gets_no_invented_ones(models, format, parameters):
    tools = [tool("tide", parameters, is_strict=False)]
    options = {"is_call_forced": True, "is_parallel": False}
    [completion] = models["special"].reply(format, tools, call(format), **options)
    assert checked_calls(completion, tools) == [("tide", {})]


@pytest.mark.parametrize("start", ["start", "reasoning"])
@pytest.mark.parametrize(
    ("format", "markers"), [("hermes", "ordinary"), ("hermes", "text"), ("harmony", "special")]
)
def test_the_budget_may_close_the_reasoning_anywhere(models, format, markers, start):
    opening, closing = BY_NAME[format].reasoning.split("$reasoning")
    script = opening * (start == "start") + f"é{closing.rstrip()[:-1]} {call(format)} and so on"
    runs = [(script, {"thinking_token_budget": budget}) for budget in (0, 1, 2, 3, 6, 9)]
    replies = partial(models[markers].replies, format, start=start)
    for each in replies((), runs, structure={"json": ANSWER}):
        jsonschema.validate(json.loads(each.content), ANSWER)
    for each in replies(MIXED, runs, is_call_forced=True, is_parallel=False):
        assert checked_calls(each, MIXED)


def test_a_reply_cannot_end_in_its_reasoning_while_something_is_owed(models):
    def says(**options):
        return models["ordinary"].says("hermes", MIXED, "Hm.", start="reasoning", **options)

    assert says().reasoning == "Hm."
    assert not says(is_call_forced=True)
    assert not says(structure={"choice": ["Hm."]})


def test_past_the_reasoning_none_may_open(models):
    script, options = "<think>Hm.</think>yes", {"structure": {"choice": ["yes"]}}
    assert models["ordinary"].says("hermes", (), script, **options).content == "yes"
    assert not models["ordinary"].says("hermes", (), script, start="content", **options)


@pytest.mark.parametrize("format", ["hermes", "harmony", "command-r"])
@pytest.mark.parametrize("markers", ["special", "text"])
def test_the_content_is_exactly_what_fits(models, format, markers):
    pattern = r"[ \n]?[ab]{1,2}[ \n]?"
    options = {"structure": {"regex": pattern}, "params": {"n": 8, "logit_bias": {}}}
    for script, start in (("", "content"), (thinking(format, "Hm."), "start")):
        for each in models[markers].reply(format, (), script, start=start, **options):
            assert re.fullmatch(pattern, each.content)
    options = {"structure": {"choice": [" yes"]}, "params": {"n": 4}}
    replies = models[markers].reply(format, (), thinking(format, "Hm."), **options)
    assert {each.content for each in replies} == {" yes"}


@pytest.mark.parametrize("format", CALLS)
def test_tools_beside_a_structure_give_a_call_or_text_that_fits(models, format):
    model, wrapper = models["special"], BY_NAME[format].content[0]
    for structure, text in (({"json_object": True}, '{"name": "Ann"}'), ({"regex": ".+!"}, "Hi!")):
        fitting, unfit = (wrapper.replace("$content", each) for each in (text, "Hi."))
        for before in ("", thinking(format, "Hm.") + "\n\n"):
            scripts = [
                before + each for each in (fitting, call(format), unfit, call(format, port="Ayr"))
            ]
            answer, called, *others = model.says_each(format, MIXED, scripts, structure=structure)
            assert answer.content == text
            assert checked_calls(called, MIXED)
            assert others == [None, None]
    assert not model.says(format, MIXED, fitting, structure=structure, is_call_forced=True)


def test_a_closed_schema_stands_beside_calls_that_have_no_marker(models):
    scripts, options = ['{"yes": true}', call("llama-3")], {"structure": {"json": ANSWER}}
    answer, called = models["special"].says_each("llama-3", MIXED, scripts, **options)
    assert (answer.content, len(called.tool_calls)) == (scripts[0], 1)


def test_tools_that_are_not_strict_need_no_grammar(models, monkeypatch):
    monkeypatch.setattr("bedplate_server.structured.grammar.write_grammar", None)
    assert models["special"].says("hermes", MIXED[1:], "<tool_call>nonsense")


def test_a_forced_call_refuses_min_tokens_and_a_strict_one_does_not(models):
    with pytest.raises(RequestError, match="forced call"):
        models["special"].reply("hermes", MIXED, is_call_forced=True, params={"min_tokens": 2})
    assert models["special"].says("hermes", MIXED, "Hello", params={"min_tokens": 2})


def test_a_schema_starts_after_the_reasoning_that_a_template_opens(tmp_path):
    folder = make_chat_checkpoint(tmp_path, template("Qwen3.5-4B"))
    messages = [{"role": "user", "content": "Tide?"}]
    tools = [{"type": "function", "function": {"name": "tide", "parameters": PORT}}]
    with Engine(folder, plugins=[Script()], kv_cache_memory_bytes="32MiB") as engine:
        options = {"template_args": {"enable_thinking": True}}
        params = saying('Hm.\n</think>\n\n{"yes": 1}', extra={"structured": {"json": ANSWER}})
        [answer] = engine.chat(messages, params, **options)
        options |= {"tools": tools, "tool_choice": "required", "parallel_tool_calls": False}
        [forced] = engine.chat(messages, saying("Hm.\n</think>\n\nNo."), **options)
    assert answer.reasoning == forced.reasoning == "Hm."
    jsonschema.validate(json.loads(answer.content), ANSWER)
    assert checked_calls(forced, MIXED)


def test_json_cannot_continue_a_message_that_has_content(tmp_path):
    folder = make_chat_checkpoint(tmp_path, template("Qwen-Qwen3-0.6B"))
    with Engine(folder, plugins=[Script()], kv_cache_memory_bytes="32MiB") as engine:

        def continued(text, script, **structure):
            messages = [
                {"role": "user", "content": "Tide?"},
                {"role": "assistant", "content": text},
            ]
            params = saying(script, extra={"structured": structure})
            return engine.chat(messages, params, continue_final_message=True)[0].content

        for text in ('{"yes":', "<think>\nHm.\n</think>\n\n{"):
            with pytest.raises(RequestError, match="start the JSON again") as caught:
                continued(text, "1}", json=ANSWER)
            assert caught.value.param == "continue_final_message"
        answer = continued("<think>\nHm.\n</think>\n\n", '{"yes": 1}', json=ANSWER)
        jsonschema.validate(json.loads(answer), ANSWER)
        assert continued("It is ", "high", choice=["high", "low"]) == "high"
