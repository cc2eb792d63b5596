"""Reasoning and calls in the engine's outputs, from a model that follows a script."""

import asyncio
import json

import pytest

from bedplate import AsyncEngine, Engine, PluginError, RequestError, ToolCall
from bedplate.plugin import CallSyntax, Manifest, ReplyFormat, hookimpl
from replies.reading import TOOLS
from support.checkpoints import CHAT_TEMPLATE
from support.published import make_chat_checkpoint, template
from support.reference_device import ReferenceDevice
from support.scripted import Script, saying

ASK = [{"role": "user", "content": "When is high water?"}]
CALL = (
    "<tool_call>\n<function=tide>\n<parameter=port>\nOban\n</parameter>\n</function>\n</tool_call>"
)
OBAN = ToolCall(id="", name="tide", arguments='{"port": "Oban"}')
REPLY = f"Hm, é.\n</think>\n\nI will look.\n\n{CALL}\n{CALL}"


def start(folder, source, *plugins, **settings):
    make_chat_checkpoint(folder, source, context=4096)
    return Engine(folder, plugins=[Script(), *plugins], max_num_batched_tokens=512, **settings)


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    with start(tmp_path_factory.mktemp("qwen"), template("Qwen3.5-4B")) as engine:
        yield engine


@pytest.fixture(scope="module")
def harmony(tmp_path_factory):
    with start(tmp_path_factory.mktemp("harmony"), template("openai-gpt-oss-120b")) as engine:
        yield engine


def chat(engine, params, messages=ASK, **keywords):
    """Return the completion, and check that its deltas add up to it."""
    with engine.stream(engine.chat_prompt(messages, **keywords), params) as stream:
        deltas = list(stream)
    (completion,) = stream.output.completions
    for field in ("text", "content", "reasoning"):
        assert "".join(getattr(delta, field) for delta in deltas) == getattr(completion, field)
    pieces = [piece for delta in deltas for piece in delta.tool_calls]
    for index, call in enumerate(completion.tool_calls):
        first, *rest = [piece for piece in pieces if piece.index == index]
        assert (first.id, first.name) == (call.id, call.name)
        assert first.arguments + "".join(piece.arguments for piece in rest) == call.arguments
    assert engine.chat(messages, params, **keywords)[0].completions == [completion]
    return completion


def test_an_output_has_the_parts_and_the_raw_text(qwen):
    completion = chat(qwen, saying(REPLY), tools=TOOLS)
    assert (completion.reasoning, completion.content) == ("Hm, é.", "I will look.")
    assert (completion.text, completion.tool_calls) == (REPLY, [OBAN, OBAN])
    assert completion.num_reasoning_tokens == len(qwen.tokenize("Hm, é.\n</think>"))
    first, second = (call.id for call in completion.tool_calls)
    assert first != second
    assert (len(first), first.isalnum()) == (9, True)


def test_an_outputs_message_goes_back_into_the_prompt_as_it_was_written(qwen):
    (output,) = qwen.chat(ASK, saying(REPLY), tools=TOOLS)
    results = [{"role": "tool", "tool_call_id": c.id, "content": "Noon"} for c in output.tool_calls]
    prompt = qwen.chat_prompt([*ASK, output.message, *results], tools=TOOLS)
    so_far = output.prompt_token_ids + output.token_ids
    assert prompt[: len(so_far)] == so_far


def test_a_plain_prompt_is_not_parsed(qwen):
    (output,) = qwen.generate(list(qwen.chat_prompt(ASK, tools=TOOLS)), saying(REPLY))
    assert (output.content, output.reasoning, output.tool_calls) == (REPLY, "", [])


def test_each_of_several_completions_has_its_own_parts(qwen):
    (output,) = qwen.generate([qwen.chat_prompt(ASK, tools=TOOLS)], saying(REPLY, n=3))
    assert [each.tool_calls for each in output.completions] == [[OBAN, OBAN]] * 3


def test_without_parallel_calls_the_reply_ends_with_its_first(qwen):
    completion = chat(qwen, saying(REPLY), tools=TOOLS, parallel_tool_calls=False)
    assert (completion.tool_calls, completion.finish_reason) == ([OBAN], "stop")
    assert completion.text == REPLY.removesuffix(f"\n{CALL}")


@pytest.mark.parametrize("is_parallel", [True, False])
def test_a_call_that_max_tokens_cuts_stays_unfinished(qwen, is_parallel):
    size = len(qwen.tokenize(REPLY[: REPLY.index("\n</function>")]))
    params = saying(REPLY, max_tokens=size)
    completion = chat(qwen, params, tools=TOOLS, parallel_tool_calls=is_parallel)
    assert completion.finish_reason == "length"
    assert completion.tool_calls[0].arguments == '{"port": "Oban"'


@pytest.mark.parametrize(
    ("stop", "content", "arguments"),
    [
        ("will", "I ", None),
        ("<tool_call>", "I will look.\n\n", None),
        ("_call>", "I will look.\n\n<tool", None),
        ("ban", "I will look.", '{"port": "O'),
        ("k>\n\nI won't", "I will look.", OBAN.arguments),
    ],
)
def test_the_parts_end_where_a_stop_string_ends_the_text(qwen, stop, content, arguments):
    completion = chat(qwen, saying(REPLY, stop=stop), tools=TOOLS)
    assert (completion.reasoning, completion.content) == ("Hm, é.", content)
    assert [call.arguments for call in completion.tool_calls[:1]] == [arguments] * bool(arguments)


@pytest.mark.parametrize(("budget", "thought"), [(0, ""), (2, "Hm"), (5, "Hm, é")])
def test_a_budget_closes_the_reasoning_between_characters(qwen, budget, thought):
    completion = chat(qwen, saying(REPLY, thinking_token_budget=budget))
    assert (completion.reasoning, completion.text) == (thought, f"{thought}\n</think>")


def test_a_budget_that_is_not_spent_changes_nothing(qwen):
    assert chat(qwen, saying(REPLY, thinking_token_budget=50)) == chat(qwen, saying(REPLY))


def test_a_budget_needs_a_chat(qwen):
    with pytest.raises(RequestError, match="needs a chat") as caught:
        qwen.generate("Hi", saying("", thinking_token_budget=5))
    assert caught.value.param == "thinking_token_budget"


@pytest.mark.parametrize("skips", [True, False])
def test_markers_that_are_special_tokens_are_read_though_text_skips_them(harmony, skips):
    reply = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
    reply += '<|channel|>commentary to=functions.tide json<|message|>{"port": "Oban"}'
    completion = chat(harmony, saying(reply, skip_special_tokens=skips), tools=TOOLS)
    assert (completion.reasoning, completion.content, completion.tool_calls) == ("Hm.", "", [OBAN])


@pytest.mark.parametrize("skips", [True, False])
@pytest.mark.parametrize("header", ["<|start|>assist", "<|start|>assistant<|channel|>analy"])
def test_a_header_that_max_tokens_cuts_is_in_neither_part(harmony, header, skips):
    reply = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
    reply += f"<|channel|>commentary<|message|>Wait.<|end|>{header}"
    params = saying(reply, max_tokens=len(harmony.tokenize(reply)), skip_special_tokens=skips)
    completion = chat(harmony, params)
    assert completion.finish_reason == "length"
    assert (completion.reasoning, completion.content) == ("Hm.", "Wait.")


def test_effort_none_closes_the_reasoning_of_a_model_that_cannot_turn_it_off(harmony):
    opening, closing = "<|channel|>analysis<|message|>", "<|end|><|start|>assistant"
    params = saying(f"{opening}Hm.", skip_special_tokens=False)
    completion = chat(harmony, params, reasoning_effort="none")
    assert (completion.reasoning, completion.text) == ("", opening + closing)


@pytest.mark.parametrize("num_written", [1, 2, 3])
def test_a_budget_lets_the_model_finish_a_closing_that_it_has_begun(harmony, num_written):
    reply = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
    reply += "<|channel|>final<|message|>Yes"
    budget = len(harmony.tokenize("Hm.")) + num_written
    params = saying(reply, thinking_token_budget=budget, skip_special_tokens=False)
    completion = chat(harmony, params)
    assert (completion.text, completion.reasoning, completion.content) == (reply, "Hm.", "Yes")


def test_the_asynchronous_engine_gives_the_same(qwen):
    async def ask():
        folder, plugins = qwen.plan.folder, [Script()]
        async with await AsyncEngine.start(folder, plugins=plugins) as engine:
            return await engine.chat(ASK, saying(REPLY), tools=TOOLS, parallel_tool_calls=False)

    assert asyncio.run(ask())[0].tool_calls == [OBAN]


@pytest.mark.parametrize(
    ("keywords", "param"),
    [
        ({"tool_choice": "any", "tools": TOOLS}, "tool_choice"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tool_choice": {"type": "function", "function": {"name": "x"}}}, "tool_choice"),
        ({"tools": TOOLS * 2}, "tools"),
        ({"reasoning_effort": "some"}, "reasoning_effort"),
        ({"parallel_tool_calls": "no"}, "parallel_tool_calls"),
    ],
)
def test_a_wrong_keyword_is_refused_by_name(qwen, keywords, param):
    with pytest.raises(RequestError) as caught:
        qwen.chat(ASK, **keywords)
    assert caught.value.param == param


class Formats:
    manifest = Manifest(contract=1, name="formats")

    def __init__(self, *formats):
        self.formats = formats

    @hookimpl
    def bedplate_reply_formats(self):
        return self.formats


def test_a_plugins_format_comes_before_the_built_in_ones(tmp_path):
    syntax = CallSyntax(call="CALL $name($arguments)", parameter="<$key>$value</>")
    ours = ReplyFormat(name="ours", signs=("<tool_call>",), calls=(syntax,))
    source = template("Qwen3-Coder")
    with start(tmp_path, source, Formats(ours), disabled_plugins="structured") as engine:
        assert engine.plan.reply_format.name == "ours"
        (call,) = chat(engine, saying("CALL tide(<days>3</>)"), tools=TOOLS).tool_calls
        assert (call.name, json.loads(call.arguments)) == ("tide", {"days": 3})
        with pytest.raises(RequestError, match="Install bedplate-server"):
            engine.chat(ASK, tools=TOOLS, tool_choice="required")


def test_a_plugin_that_answers_with_no_format_is_blamed(tmp_path):
    with pytest.raises(PluginError, match=r"formats.*a list of ReplyFormat"):
        start(tmp_path, CHAT_TEMPLATE, Formats("hermes"), ReferenceDevice())


def test_a_replaced_template_and_its_format_stay_with_the_first_model(qwen, tmp_path):
    file = tmp_path / "glm.jinja"
    file.write_text(template("GLM-4.6"), encoding="utf-8")
    with start(tmp_path / "first", CHAT_TEMPLATE, chat_template=file) as engine:
        assert engine.plan.reply_format.name == "glm"
        engine.load(qwen.plan.folder)
        assert engine.plan.reply_format.name == "qwen-xml"
