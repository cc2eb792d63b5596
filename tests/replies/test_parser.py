"""What models really write, right and wrong, and however it is cut into tokens."""

import json
from dataclasses import replace
from random import Random

import pytest

from bedplate.builtin.chat.formats import FORMATS
from bedplate.builtin.chat.reply.detection import choose_format
from bedplate.builtin.chat.reply.parser import ReplyParser
from bedplate.plugin import CallSyntax, ReplyFormat, Tool, split_pattern
from replies.reading import BY_NAME, Reply, as_pieces, parse, spec_for, tokenizer_for
from support.published import template

OBAN = [("tide", {"port": "Oban"})]
ARGUMENTS = '{"port": "Oban"}'
CALL = f'{{"name": "tide", "arguments": {ARGUMENTS}}}'
TAGGED = f"<tool_call>{CALL}</tool_call>"


def read(name, text, *, is_cut=False, **fields):
    spec = spec_for(BY_NAME[name], **fields)
    whole = parse(spec, [text], is_cut=is_cut)
    assert parse(spec, text, is_cut=is_cut) == whole
    return whole


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("hermes", f"<tool_call>{CALL}"),
        ("hermes", f"<tool_call>[{CALL}]</tool_call>"),
        ("hermes", f'<tool_call>\n{{"arguments": {ARGUMENTS}, "name": "tide"}}\n</tool_call>'),
        ("hermes", f'<tool_call>{{"name": "tide", "parameters": {ARGUMENTS}}}</tool_call>'),
        ("hermes", f'<tool_call>{{"name": "tide", "arguments": {json.dumps(ARGUMENTS)}}}'),
        ("hermes", f'<tool_call>{{"name": "tide", "arguments": {ARGUMENTS}</tool_call>'),
        ("qwen-xml", "<tool_call><function=tide><parameter=port>Oban</parameter></function>"),
        ("qwen-xml", "<tool_call><function=tide><parameter=port>Oban</parameter>"),
        ("qwen-xml", "<tool_call><function=tide><parameter=port>\nOban\n</function></tool_call>"),
        (
            "llama-3",
            f'<|python_tag|>{{"type": "function", "name": "tide", "parameters": {ARGUMENTS}}}',
        ),
        ("llama-3", f"<function=tide>{ARGUMENTS}</function>"),
        ("mistral", f"[TOOL_CALLS] [{CALL}]"),
        ("mistral-v11", f"[TOOL_CALLS]tide[ARGS]{ARGUMENTS}"),
        ("granite-3", f"<|tool_call|>[{CALL}]"),
        ("phi-4", f"<|tool_call|>[{CALL}]<|/tool_call|>"),
        ("phi-4", f"functools[{CALL}]"),
        ("firefunction", f" functools[{CALL}]"),
        ("gemma-4", f"<|tool_call>call:tide{ARGUMENTS}<tool_call|>"),
        ("function-gemma", "<start_function_call>call:tide{port:<escape>Oban<escape>}"),
        (
            "harmony",
            f"<|channel|>commentary to=functions.tide <|constrain|>json<|message|>{ARGUMENTS}",
        ),
        ("harmony", f"<|channel|>analysis to=functions.tide code<|message|>{ARGUMENTS}"),
        ("harmony", f"<|channel|>commentary to=functions.tide<|message|>{ARGUMENTS}"),
    ],
)
def test_each_spelling_of_a_call(name, text):
    reply = read(name, text)
    assert (reply.reasoning, reply.content, reply.values) == ("", "", OBAN)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("hermes", "  plain <b>text</b>, <tool \n"),
        ("hermes", "Write <think> and then </think>."),
        ("hermes", '<tool_call>{"name": "rm", "arguments": {}}</tool_call>'),
        ("hermes", '<tool_call>{"name": "tide", "arguments": 5}</tool_call>'),
        ("hermes", "<tool_call>tide(port)</tool_call>"),
        ("hermes", '<tool_call>{"name": "tide", "port": "Oban"}</tool_call>'),
        ("hermes", f'<tool_call>{{"args": {ARGUMENTS}, "name": "tide"}}</tool_call>'),
        ("hermes", '<tool_call>{"name": "tide", "argu'),
        ("glm", "<tool_call>tides</tool_call>"),
        ("glm", "<tool_call>tide.now</tool_call>"),
        ("llama-3", '{"name": "tide"}'),
        ("llama-3", '{"name": "Oban", "parameters": {}}'),
        ("llama-3", 'Send {"name": "tide", "parameters": {}} to call it.'),
        ("phi-4", "Import functools, then functools[0]."),
    ],
)
def test_what_is_no_call_is_content_to_the_letter(name, text):
    assert read(name, text) == Reply("", text, [])


@pytest.mark.parametrize(
    "label", ["", '"type": "function", ', '"id": "a1", ', '"tool_call_id": 0, ']
)
def test_a_call_may_leave_out_its_arguments(label):
    reply = read("hermes", f'<tool_call>{{{label}"name": "tide"}}</tool_call>')
    assert reply == Reply("", "", [("tide", "{}")])


def test_a_call_drafted_in_reasoning_is_not_made():
    draft = '<tool_call>{"name": "tide_table", "arguments": {}}</tool_call> No.'
    for start, opening in [("start", "<think>\n"), ("reasoning", "")]:
        reply = read("hermes", f"{opening}{draft}\n</think>\n\n{TAGGED}", start=start)
        assert (reply.reasoning, reply.content, reply.values) == (draft, "", OBAN)


def test_without_tools_a_call_is_content():
    assert read("hermes", TAGGED, tools=()) == Reply("", TAGGED, [])


def test_only_the_whitespace_around_structure_goes():
    reply = read("hermes", f"\n<think> a\n b \n</think>\n\n    code \n{TAGGED}\n{TAGGED}\n")
    assert (reply.reasoning, reply.content, reply.values) == ("a\n b", "    code", OBAN * 2)
    assert read("hermes", f"Before\n{TAGGED}after\n").content == "Before\nafter\n"


def test_harmonys_preamble_and_answer_are_content():
    next_message = "<|end|><|start|>assistant"
    thought = f"<|channel|>analysis<|message|>Hm.{next_message}"
    call = f"<|channel|>commentary to=functions.tide json<|message|>{ARGUMENTS}"
    reply = read("harmony", f"{thought}<|channel|>commentary<|message|>Wait.{next_message}{call}")
    assert (reply.reasoning, reply.content, reply.values) == ("Hm.", "Wait.", OBAN)
    reply = read("harmony", f"{thought}<|channel|>final <|constrain|>JSON<|message|>{ARGUMENTS}")
    assert reply == Reply("Hm.", ARGUMENTS, [])


def test_granites_response_tags_are_not_content():
    assert read("granite-3", "<think>Hm.</think><response>Yes</response>") == Reply(
        "Hm.", "Yes", []
    )


def test_a_line_break_in_a_json_string_is_escaped():
    reply = read("hermes", '<tool_call>{"name": "tide", "arguments": {"port": "a\nb\\n\\""}}')
    assert reply.values == [("tide", {"port": 'a\nb\n"'})]


@pytest.mark.parametrize(
    ("schema", "written", "value"),
    [
        ({"type": "string"}, "12", "12"),
        ({"type": "string"}, "\n  a </parameter> b\n", "\n  a </parameter> b\n"),
        ({"type": "string"}, "", ""),
        ({"type": "integer"}, " 12 ", 12),
        ({"type": "integer"}, "many", "many"),
        ({"type": "number"}, "NaN", "NaN"),
        ({"type": "boolean"}, "True", True),
        ({"type": "array"}, "['a', None]", ["a", None]),
        ({"type": "object"}, "{1, 2}", "{1, 2}"),
        ({"type": ["string", "null"]}, "null", None),
        ({"type": ["string", "null"]}, "12", "12"),
        ({"anyOf": [{"type": "string"}, {"type": "integer"}]}, "12", 12),
        ({"anyOf": [{"type": "string"}, {"type": "integer"}]}, "1.5", "1.5"),
        ({"$ref": "#/$defs/Code"}, "1", "1"),
        ({"$ref": "#/properties/x"}, "1", 1),
        ({"const": "true"}, "true", "true"),
        ({}, "[1]", [1]),
        ({}, '"a"', '"a"'),
        ({}, "[" * 5000, "[" * 5000),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bare_value_takes_its_type_from_the_schema(schema, written, value):
    parameters = {"properties": {"x": schema}, "$defs": {"Code": {"enum": ["1", "2"]}}}
    text = f"<tool_call>\n<function=tide>\n<parameter=x>\n{written}\n</parameter>\n</function>"
    (found,) = read("qwen-xml", text, parameters=parameters).values[0][1].values()
    assert (type(found), found) == (type(value), value)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("qwen-xml", "<function=tide>\n<parameter=port>\nOban\n<parameter=days>\n3\n</parameter>"),
        ("qwen-xml", "<function=tide><parameter=days>3<parameter=port>Oban</parameter></function>"),
        ("glm", "tide<arg_key>port</arg_key><arg_value>Oban\n<arg_key>days</arg_key><arg_value>3"),
    ],
)
def test_a_value_without_its_closing_tag_ends_at_the_next_argument(name, text):
    reply = read(name, f"<tool_call>{text}</tool_call>" if name == "glm" else f"<tool_call>{text}")
    assert reply.values == [("tide", {"port": "Oban", "days": 3})]


@pytest.mark.parametrize(
    ("key", "is_forced"), [("port", False), ("unknown", False), ("days", True)]
)
def test_a_tag_that_cannot_be_the_next_argument_stays_in_the_value(key, is_forced):
    value = f"Write\n<parameter={key}>\nfor it"
    text = f"<tool_call><function=tide><parameter=port>\n{value}\n</parameter></function>"
    assert read("qwen-xml", text, is_call_forced=is_forced).values == [("tide", {"port": value})]


@pytest.mark.parametrize(
    "members",
    [
        f'"name": "tide", "arguments": {ARGUMENTS}, "days": 3',
        f'"arguments": {ARGUMENTS}, "days": 3, "name": "tide"',
        f'"arguments": {ARGUMENTS}, "name": "tide", "days": 3',
    ],
)
def test_a_key_after_the_arguments_is_not_lost(members):
    reply = read("hermes", f"<tool_call>{{{members}}}</tool_call>")
    assert reply == Reply("", "", [("tide", f'{ARGUMENTS}, "days": 3')])


@pytest.mark.parametrize("label", ['"id": "a1"', '"type": "function"', '"name": "tide"'])
def test_a_label_after_the_arguments_leaves_them_valid(label):
    for members in (CALL[1:-1], f'"arguments": {ARGUMENTS}, "name": "tide"'):
        assert read("hermes", f"<tool_call>{{{members}, {label}}}</tool_call>").values == OBAN


@pytest.mark.parametrize(
    ("written", "value"),
    [
        ('xml:lang:<|"|>a:b<|"|>', {"xml:lang": "a:b"}),
        ("a:b:c:12,:d:true", {"a:b:c": 12, ":d": True}),
        ("more:{tcp:80:[1],a:b:None}", {"more": {"tcp:80": [1], "a:b": None}}),
        ('<|"|>a:b<|"|>:1,"c:d":2', {"a:b": 1, "c:d": 2}),
    ],
)
def test_a_bare_key_may_hold_colons(written, value):
    assert read("gemma-4", f"<|tool_call>call:tide{{{written}}}").values == [("tide", value)]


@pytest.mark.parametrize("written", ["time:12:30", "port:tcp:80"])
def test_a_colon_in_a_bare_value_does_not_make_a_key(written):
    ((_, arguments),) = read("gemma-4", f"<|tool_call>call:tide{{{written}}}").calls
    with pytest.raises(json.JSONDecodeError):
        json.loads(arguments)


NEXT_MESSAGE = "<|end|><|start|>assistant"


@pytest.mark.parametrize(
    "header",
    [
        "<|channel|>commentary<|message|>",
        "<|channel|>final <|constrain|>JSON<|message|>",
        "<|channel|>commentary to=functions.tide <|constrain|>json<|message|>",
        " to=functions.tide_table<|channel|>commentary json<|message|>",
    ],
)
@pytest.mark.parametrize(
    "message",
    [
        "",
        "<|channel|>analysis<|message|>Hm.",
        "<|channel|>commentary<|message|>Wait.",
        f"<|channel|>commentary to=functions.tide<|message|>{ARGUMENTS}",
    ],
)
def test_a_harmony_header_that_is_cut_adds_nothing(message, header):
    expected = read("harmony", message)
    rest = NEXT_MESSAGE + header if message else header
    for size in range(2, len(rest) + 1):
        assert read("harmony", message + rest[:size], is_cut=True) == expected, rest[:size]


def test_cut_content_that_looks_like_a_header_is_kept():
    assert read("harmony", "<|channel|>final<|message|>to", is_cut=True).content == "to"
    assert read("harmony", "to", is_cut=True, start="content").content == "to"


WHOLE_CALLS = {
    "hermes": '<tool_call>{"name": "tide", "arguments": {"port": "Oban Bay", "days": 12}}',
    "qwen-xml": "<tool_call><function=tide><parameter=port>Oban Bay</parameter>"
    "<parameter=days>12</parameter></function>",
    "gemma-4": '<|tool_call>call:tide{port:<|"|>Oban Bay<|"|>,days:12}',
}


@pytest.mark.parametrize("name", WHOLE_CALLS)
def test_arguments_come_before_their_call_ends_and_a_cut_call_is_never_valid(name):
    text = WHOLE_CALLS[name]
    assert read(name, text[: text.index(" Bay")], is_cut=True).calls == [("tide", '{"port": "Oban')]
    for size in range(len(text)):
        for _, arguments in read(name, text[:size], is_cut=True).calls:
            if arguments != '{"port": "Oban Bay", "days": 12}':
                with pytest.raises(json.JSONDecodeError):
                    json.loads(arguments)


def test_a_marker_spelt_in_ordinary_tokens_is_text(tmp_path):
    """So a model that repeats a web page's `<tool_call>` does not call anything."""
    tokenizer = tokenizer_for(tmp_path, template("Qwen-Qwen3-0.6B"))
    spec = spec_for(BY_NAME["hermes"], tokenizer, start="reasoning")
    closing = spec.markers["</think>"]
    assert parse(spec, ["a</think>b", closing, TAGGED]) == Reply("a</think>b", TAGGED, [])
    assert parse(spec, [closing, *as_pieces(TAGGED, spec, tokenizer)]).values == OBAN


@pytest.mark.parametrize("format", FORMATS, ids=lambda format: format.name)
def test_however_a_reply_is_cut_its_parts_add_up(format):
    random = Random(format.name)
    fillers = {
        "$name": ["tide", "tide_table", "tid"],
        "$json": [CALL, CALL, '{"arguments": {"a": [1, "}"]}, "name": "tide"}', '{"name": 1}'],
        "$word": ["", "json", "a1"],
        "$key": ["port", "days"],
        "$is_string": ["true", "false"],
    }
    name_key = json.dumps(format.calls[0].name_key)
    fillers["$json"] = [text.replace('"name"', name_key) for text in fillers["$json"]]
    noise = [" ", "\n", "é", "word", "12", '"', "\\", "{", "}", "[", "]", ",", ":", "<", "</"]

    def write(pattern, syntax=None):
        parts = split_pattern(pattern)
        for at in range(1, len(parts), 2):
            if parts[at] == "$calls":
                calls = [write(syntax.call, syntax) for _ in range(random.randint(1, 2))]
                parts[at] = (syntax.separator or ";").join(calls)
            elif parts[at] == "$arguments" and syntax.parameter:
                parts[at] = "".join(write(syntax.parameter) for _ in range(random.randint(0, 2)))
            elif parts[at] == "$arguments":
                quote = syntax.quote
                parts[at] = f"{{port:{quote}{write('$value')}{quote}}}" if quote else ARGUMENTS
            else:
                choices = fillers.get(parts[at]) or ["".join(random.choices(noise, k=4))]
                parts[at] = random.choice(choices)
        return "".join(parts)

    num_calls = 0
    for _ in range(120):
        syntax = random.choice(format.calls)
        parts = [write(format.reasoning), write(random.choice(format.content))]
        text = "".join(part for part in parts if random.random() < 0.5)
        text += write(syntax.around, syntax) + write("$content") * random.randint(0, 1)
        for _ in range(random.choice([0, 0, 1, 3])):  # damage
            at = random.randrange(len(text) + 1)
            text = text[:at] + random.choice(noise) + text[at + random.randint(0, 12) :]
        start, is_parallel = random.choice(["start", "start", "reasoning"]), random.random() < 0.8
        spec = spec_for(format, start=start, is_parallel=is_parallel)
        is_cut = random.random() < 0.3
        whole = parse(spec, [text], is_cut=is_cut)
        cuts = sorted(random.choices(range(len(text) + 1), k=random.randint(1, 30)))
        pieces = [text[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)]
        assert parse(spec, pieces, is_cut=is_cut) == whole == parse(spec, text, is_cut=is_cut), text
        num_calls += len(whole.calls)
    assert num_calls > 20


def test_reasoning_is_read_only_where_the_checkpoint_knows_its_marker(tmp_path):
    source = template("Qwen-Qwen2.5-7B-Instruct")
    assert choose_format(FORMATS, source, tokenizer_for(tmp_path / "a", source)).reasoning is None
    assert choose_format(FORMATS, source, tokenizer_for(tmp_path / "b", "<think>")).reasoning


@pytest.mark.parametrize(
    ("make", "culprit"),
    [
        (lambda: CallSyntax(call="<call>$name</call>"), "call="),
        (lambda: CallSyntax(call="$json", quote="'"), "call="),
        (lambda: CallSyntax(call="$json", around="[$call]"), "around="),
        (lambda: CallSyntax(call="$name:$arguments", parameter="$key=$value"), "parameter="),
        (lambda: ReplyFormat(name="x", signs=(), reasoning="$reasoning</r>"), "reasoning="),
        (lambda: replace(FORMATS[0], content=("$text",)), "content="),
    ],
)
def test_a_wrong_pattern_is_refused_by_name(make, culprit):
    with pytest.raises(ValueError, match=culprit):
        make()


def test_a_malformed_schema_names_no_type():
    tool = Tool(
        name="f", parameters={"properties": {"x": {"type": [{}], "anyOf": 5, "$ref": "#/a/b"}}}
    )
    assert tool.types_of("x") == tool.types_of("y") == frozenset()


def test_blank_lines_in_a_value_are_not_held_back():
    parser = ReplyParser(spec_for(BY_NAME["qwen-xml"]))
    (call,) = parser.feed("<tool_call><function=tide><parameter=port>a\n\n\n").tool_calls
    assert call.arguments == '{"port": "a\\n\\n'
