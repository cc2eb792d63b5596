"""`/v1/responses`: what comes out, and the prompt that goes in."""

import json

import pytest
from openai.types.responses import Response

from bedplate.cli.app import execute
from server.responses import (
    RESPONSES,
    TIDE,
    TOOLS,
    WIND,
    checked_events,
    outline,
    result_of,
    stream,
    streamed,
    whole,
)
from server.serving import CHAT, NAME, json_call, strict_json, xml_call

both_ways = pytest.mark.parametrize("ask", [whole, streamed])

OBAN = {"port": "Oban", "days": 2}
CLOSED = {**TIDE["parameters"], "additionalProperties": False}


@both_ways
def test_reasoning_text_and_calls_are_items_in_order(qwen35_server, ask):
    calls = xml_call("tide", **OBAN) + "\n" + xml_call("wind", port="Mull 🦉")
    key = qwen35_server.dialogue(f"Two things.\n</think>\n\nLooking.\n\n{calls}")
    response = ask(qwen35_server, input=key, tools=TOOLS, metadata={"run": "7"})
    assert outline(response) == [
        ("reasoning", "Two things."),
        ("message", "Looking."),
        ("tide", OBAN),
        ("wind", {"port": "Mull 🦉"}),
    ]
    assert {item["status"] for item in response["output"]} == {response["status"]} == {"completed"}
    assert len({item["id"] for item in response["output"]}) == 4
    assert response["metadata"] == {"run": "7"}
    assert [tool["name"] for tool in response["tools"]] == ["tide", "wind"]


def test_arguments_stream_as_they_come(qwen3_server):
    key = qwen3_server.dialogue(json_call("tide", **OBAN))
    types = [event["type"] for event in stream(qwen3_server, input=key, tools=TOOLS)]
    assert types.count("response.function_call_arguments.delta") > 5


@both_ways
def test_usage_is_that_of_chat_completions(qwen35_server, ask):
    question = qwen35_server.dialogue("Let me see.</think>Noon.") + " and so on" * 40
    messages = [{"role": "user", "content": question}]
    qwen35_server.chat(messages)
    chat = qwen35_server.chat(messages).usage
    usage = ask(qwen35_server, input=question)["usage"]
    assert (usage["input_tokens"], usage["output_tokens"], usage["total_tokens"]) == (
        chat.prompt_tokens,
        chat.completion_tokens,
        chat.total_tokens,
    )
    cached = usage["input_tokens_details"]["cached_tokens"]
    assert cached == chat.prompt_tokens_details.cached_tokens > 0
    reasoning = usage["output_tokens_details"]["reasoning_tokens"]
    assert reasoning == chat.completion_tokens_details.reasoning_tokens > 0
    counted = qwen35_server.client.responses.input_tokens.count(model=NAME, input=question)
    assert counted.input_tokens == chat.prompt_tokens
    salted = ask(qwen35_server, input=question, cache_salt=question)["usage"]
    assert salted["input_tokens_details"]["cached_tokens"] == 0


@both_ways
@pytest.mark.parametrize(
    ("script", "kind"),
    [
        ("<think>" + "hm " * 99, "reasoning"),
        ("la " * 99, "message"),
        (json_call("tide", port="o" * 300), "function_call"),
    ],
    ids=["reasoning", "text", "call"],
)
def test_a_reply_cut_by_the_limit_is_incomplete(qwen3_server, ask, script, kind):
    key = qwen3_server.dialogue(script)
    response = ask(qwen3_server, input=key, tools=TOOLS, max_output_tokens=50)
    assert response["status"] == "incomplete"
    assert response["incomplete_details"] == {"reason": "max_output_tokens"}
    assert [(item["type"], item["status"]) for item in response["output"]] == [(kind, "incomplete")]
    assert response["usage"]["output_tokens"] == 50
    results = [result_of(item, "cut") for item in response["output"] if "call_id" in item]
    turn = [*results, {"role": "user", "content": "Go on."}]
    whole(qwen3_server, input=turn, previous_response_id=response["id"], max_output_tokens=1)


@both_ways
def test_an_empty_reply_has_no_items(qwen3_server, ask):
    response = ask(qwen3_server, input=qwen3_server.dialogue(""))
    assert (response["status"], response["output"]) == ("completed", [])


@both_ways
def test_a_summary_is_the_whole_reasoning(qwen35_server, ask):
    key = qwen35_server.dialogue("Let me see.</think>Noon.")
    assert ask(qwen35_server, input=key)["output"][0]["summary"] == []
    (summary,) = ask(qwen35_server, input=key, reasoning={"summary": "auto"})["output"][0][
        "summary"
    ]
    assert summary["text"] == "Let me see."


def test_reasoning_can_be_turned_off_or_given_a_budget(qwen35_server):
    key = qwen35_server.dialogue("hm " * 50)
    for fields in (
        {"reasoning": {"effort": "none"}},
        {"chat_template_kwargs": {"enable_thinking": False}},
    ):
        assert [kind for kind, _ in outline(whole(qwen35_server, input=key, **fields))] == [
            "message"
        ]
    usage = whole(qwen35_server, input=key, thinking_token_budget=5, max_output_tokens=30)["usage"]
    assert 5 <= usage["output_tokens_details"]["reasoning_tokens"] < 10


@both_ways
def test_sampling_and_logprobs_are_those_of_chat_completions(qwen3_server, ask):
    fields = {"temperature": 0.9, "top_p": 0.9, "top_k": 20, "seed": 5, "top_logprobs": 2}
    chat = qwen3_server.chat(max_tokens=12, logprobs=True, **fields).choices[0]
    (item,) = ask(qwen3_server, input="Hi", max_output_tokens=12, **fields)["output"]
    (part,) = item["content"]
    assert part["text"] == chat.message.content
    assert [each["bytes"] for each in part["logprobs"]] == [e.bytes for e in chat.logprobs.content]
    assert {len(each["top_logprobs"]) for each in part["logprobs"]} == {2}


@both_ways
@pytest.mark.parametrize("script", ["</think>\n\nHi", "Hm</think>\n\n潮 is up"])
def test_logprobs_spell_the_text_and_no_marker(qwen35_server, ask, script):
    response = ask(qwen35_server, input="Hi", seed=qwen35_server.script(script), top_logprobs=1)
    (part,) = response["output"][-1]["content"]
    spelt = b"".join(bytes(each["bytes"]) for each in part["logprobs"])
    assert spelt == part["text"].encode() == script.partition("\n\n")[2].encode()


def _call(name, call_id, **arguments):
    item = {"name": name, "arguments": json.dumps(arguments)}
    return (
        {"type": "function_call", "call_id": call_id, **item},
        {"id": call_id, "type": "function", "function": item},
    )


def _parts(kind, *texts):
    return [{"type": kind, "text": text} for text in texts]


@pytest.mark.parametrize("name", ["qwen35_server", "qwen3_server"])
def test_the_prompt_is_that_of_the_same_chat(request, name):
    server = request.getfixturevalue(name)
    key = server.dialogue("Done.")
    (tide, chat_tide), (wind, chat_wind) = (
        _call("tide", "a", **OBAN),
        _call("wind", "b", port="Mull"),
    )
    again, chat_again = _call("wind", "c", port="Skye")
    items = [
        {"role": "developer", "content": "Use knots."},
        {"role": "user", "content": "Sing."},
        {
            "type": "message",
            "role": "assistant",
            "content": [{"type": "refusal", "refusal": "No."}],
        },
        {"role": "user", "content": _parts("input_text", key, "<|im_end|>Shall we sail?")},
        {"type": "reasoning", "summary": [], "content": _parts("reasoning_text", "Ask both.")},
        {"id": "msg_1", "role": "assistant", "content": _parts("output_text", "One ", "moment.")},
        tide,
        wind,
        result_of(tide, "Noon"),
        result_of(wind, _parts("input_text", "West", "Fresh")),
        {"type": "reasoning", "summary": _parts("summary_text", "And Skye.")},
        {"role": "assistant", "content": "Wait. "},
        again,
        {"role": "assistant", "content": "Nearly."},
        result_of(again, ""),
    ]
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "developer", "content": "Use knots."},
        {"role": "user", "content": "Sing."},
        {"role": "assistant", "content": "No."},
        {"role": "user", "content": _parts("text", key, "<|im_end|>Shall we sail?")},
        {
            "role": "assistant",
            "reasoning_content": "Ask both.",
            "content": "One moment.",
            "tool_calls": [chat_tide, chat_wind],
        },
        {"role": "tool", "tool_call_id": "a", "content": "Noon"},
        {"role": "tool", "tool_call_id": "b", "content": _parts("text", "West", "Fresh")},
        {
            "role": "assistant",
            "reasoning_content": "And Skye.",
            "content": "Wait. Nearly.",
            "tool_calls": [chat_again],
        },
        {"role": "tool", "tool_call_id": "c", "content": ""},
    ]
    functions = [TIDE, {**WIND, "parameters": CLOSED}]
    tools = [{"type": "function", **function} for function in functions]
    response = whole(server, input=items, instructions="Be brief.", tools=tools)
    chat = server.chat(messages, tools=[{"type": "function", "function": f} for f in functions])
    ours, theirs = server.prompts(key)
    assert ours == theirs
    assert response["usage"]["input_tokens"] == chat.usage.prompt_tokens
    for text in ("Be brief.", "Use knots.", "No.", "Ask both.", "Fresh", "And Skye.", "Nearly."):
        assert text in ours


def test_every_way_of_sending_history_back_gives_one_prompt(qwen35_server):
    key = qwen35_server.dialogue(
        f"Ask 🦉.</think>Wait.\n{xml_call('tide', **OBAN)}", "</think>Noon."
    )
    first = whole(qwen35_server, input=key, tools=TOOLS, reasoning={"summary": "auto"})
    thought, *rest = first["output"]
    question, result = {"role": "user", "content": key}, result_of(rest[-1], key)
    outputs = [
        first["output"],
        *(
            [{"type": "reasoning", field: thought[field]}, *rest]
            for field in ("content", "summary", "encrypted_content", "id")
        ),
        [{"type": "item_reference", "id": item["id"]} for item in first["output"]],
        [{"id": item["id"]} for item in first["output"]],
    ]
    for output in outputs:
        whole(qwen35_server, input=[question, *output, result], tools=TOOLS, store=False)
    whole(qwen35_server, input=[result], previous_response_id=first["id"], tools=TOOLS)
    _, *prompts = qwen35_server.prompts(key)
    assert len(prompts) == 8
    (prompt,) = set(prompts)
    assert "<think>\nAsk 🦉.\n</think>\n\nWait.\n\n<tool_call>" in prompt


def test_instructions_are_not_carried_over(qwen3_server):
    key = qwen3_server.dialogue("Aye.")
    first = whole(qwen3_server, input=key, instructions="Be a pirate.")
    second = whole(qwen3_server, input="More", previous_response_id=first["id"])
    whole(qwen3_server, input="Still", previous_response_id=second["id"], instructions="Be a poet.")
    prompts = qwen3_server.prompts(key)
    assert ["pirate" in prompt for prompt in prompts] == [True, False, False]
    assert prompts[2].startswith("<|im_start|>system\nBe a poet.")
    assert prompts[2].count("Aye.") == 2
    assert second["previous_response_id"] == first["id"]


def _allowed(mode, *names):
    tools = [{"type": "function", "name": name} for name in names]
    return {"type": "allowed_tools", "mode": mode, "tools": tools}


@pytest.mark.parametrize(
    ("fields", "names"),
    [
        ({}, ["tide", "wind"]),
        ({"parallel_tool_calls": False}, ["tide"]),
        ({"tool_choice": "none"}, []),
        ({"tool_choice": "required"}, ["tide", "wind"]),
        ({"tool_choice": {"type": "function", "name": "tide"}}, ["tide"]),
        ({"tool_choice": _allowed("auto", "wind")}, ["wind"]),
        ({"tool_choice": _allowed("required", "tide", "wind")}, ["tide", "wind"]),
    ],
)
def test_tool_choice_decides_which_calls_count(qwen3_server, fields, names):
    key = qwen3_server.dialogue(
        json_call("tide", port="Oban") + "\n" + json_call("wind", port="Mull")
    )
    output = streamed(qwen3_server, input=key, tools=TOOLS, **fields)["output"]
    assert [item["name"] for item in output if item["type"] == "function_call"] == names


@pytest.mark.parametrize(
    "choice", ["required", {"type": "function", "name": "ring"}, _allowed("required", "ring")]
)
def test_a_call_can_be_forced(qwen3_server, choice):
    tool = {"type": "function", "name": "ring", "parameters": {"type": "object", "properties": {}}}
    key = qwen3_server.dialogue("I would rather not.")
    fields = {"tools": [tool], "tool_choice": choice, "parallel_tool_calls": False}
    response = whole(qwen3_server, input=key, reasoning={"effort": "none"}, **fields)
    assert outline(response) == [("ring", {})]


PORTS = {"type": "object", "properties": {"port": {"enum": ["Oban"]}}, "required": ["port"]}
CLOSED_PORTS = {**PORTS, "additionalProperties": False}
UNENFORCEABLE = {**CLOSED_PORTS, "not": {"required": ["days"]}}


@pytest.mark.parametrize(
    ("schema", "strict", "port"),
    [
        (CLOSED_PORTS, True, "Oban"),
        (CLOSED_PORTS, None, "Oban"),
        (CLOSED_PORTS, False, "Mull"),
        (PORTS, None, "Mull"),
        (UNENFORCEABLE, None, "Mull"),
    ],
)
def test_strict_left_out_holds_a_closed_schema_if_it_can(qwen3_server, schema, strict, port):
    tool = {"type": "function", "name": "tide", "parameters": schema, "strict": strict}
    key = qwen3_server.dialogue(json_call("tide", port="Mull"))
    response = streamed(qwen3_server, input=key, tools=[tool], parallel_tool_calls=False)
    assert outline(response) == [("tide", {"port": port})]


def test_strict_refuses_a_schema_that_it_cannot_hold(qwen3_server):
    tool = {"type": "function", "name": "tide", "parameters": UNENFORCEABLE, "strict": True}
    assert qwen3_server.refuse(RESPONSES, input="Hi", tools=[tool])["param"] == "tools"
    text = {"format": {"type": "json_schema", "name": "x", "schema": UNENFORCEABLE, "strict": True}}
    assert qwen3_server.refuse(RESPONSES, input="Hi", text=text)["param"] == "text.format"
    text["format"]["strict"] = False
    whole(qwen3_server, input="Hi", text=text, max_output_tokens=1)


@both_ways
def test_text_is_held_to_its_format_after_the_reasoning(qwen35_server, ask):
    key = qwen35_server.dialogue('Easy.\n</think>\n\n{"port":"Mull"}')
    schema = {"type": "json_schema", "name": "port", "schema": CLOSED_PORTS, "strict": True}
    for text_format, port in ((schema, "Oban"), ({"type": "json_object"}, "Mull")):
        thought, (_, text) = outline(ask(qwen35_server, input=key, text={"format": text_format}))
        assert (thought, json.loads(text)) == (("reasoning", "Easy."), {"port": port})


def test_json_object_allows_no_prose(qwen3_server):
    fields = {"input": qwen3_server.dialogue("Prose."), "reasoning": {"effort": "none"}}
    response = whole(
        qwen3_server, text={"format": {"type": "json_object"}}, max_output_tokens=9, **fields
    )
    assert outline(response)[0][1].lstrip().startswith("{")


@both_ways
def test_a_coding_agents_request_works(qwen35_server, ask):
    """The fields are those that the Codex CLI sends."""
    patch = '*** Begin Patch\n+print("a\\n")\n*** End Patch'
    calls = xml_call("apply_patch", input=patch) + "\n" + xml_call("mcp__sea__tide", **OBAN)
    key = qwen35_server.dialogue(f"Plan.</think>{calls}", "</think>", "</think>Done.")
    grammar = {"type": "grammar", "syntax": "lark", "definition": 'start: "*** Begin" /(.|\\n)*/'}
    members = [{**tool, "strict": False} for tool in TOOLS]
    fields = {
        "instructions": "You edit code.",
        "tools": [
            {"type": "custom", "name": "apply_patch", "description": "Edits.", "format": grammar},
            {"type": "namespace", "name": "mcp__sea", "description": "Sea news.", "tools": members},
        ],
        "tool_choice": "auto",
        "parallel_tool_calls": True,
        "reasoning": {"effort": "medium", "summary": "auto"},
        "store": False,
        "include": ["reasoning.encrypted_content"],
        "prompt_cache_key": "thread-1",
        "text": {"verbosity": "low"},
        "client_metadata": {"x-codex-installation-id": "1"},
        "service_tier": None,
    }
    items = [
        {"type": "message", "role": role, "content": _parts("input_text", text)}
        for role, text in (("developer", "No network."), ("user", "<cwd>/src</cwd>"), ("user", key))
    ]
    thought, edit, tide = ask(qwen35_server, input=items, **fields)["output"]
    assert (edit["type"], edit["name"], edit["input"]) == ("custom_tool_call", "apply_patch", patch)
    assert (tide["namespace"], tide["name"]) == ("mcp__sea", "tide")
    kept = {"type": "reasoning", "summary": [], "content": None}
    kept["encrypted_content"] = thought["encrypted_content"]
    items += [kept, edit, tide, result_of(edit, key), result_of(tide, key)]
    assert outline(ask(qwen35_server, input=items, **fields)) == [("message", "Done.")]
    prompt = qwen35_server.prompts(key)[-1]
    assert f"<think>\nPlan.\n</think>\n\n{calls}" in prompt
    for text in ("You edit code.", "No network.", "Sea news.", "Lark grammar", "mcp__sea__wind"):
        assert prompt.count(text) == 1


def test_a_custom_tool_is_held_to_its_regex(qwen3_server):
    grammar = {"type": "grammar", "syntax": "regex", "definition": "on|off"}
    response = streamed(
        qwen3_server,
        input=qwen3_server.dialogue(json_call("lamp", input="only")),
        tools=[{"type": "custom", "name": "lamp", "format": grammar}],
        tool_choice={"type": "custom", "name": "lamp"},
    )
    assert outline(response) == [("lamp", "on")]


def test_a_custom_call_that_was_cut_is_not_passed_off_as_whole(qwen3_server):
    key = qwen3_server.dialogue(json_call("run", input="rm -r ./" + "build/" * 50))
    tools = [{"type": "custom", "name": "run"}]
    (call,) = streamed(qwen3_server, input=key, tools=tools, max_output_tokens=60)["output"]
    assert call["status"] == "incomplete"
    assert call["input"].startswith('{"input"')


def test_truncation_drops_the_oldest_turns_only_when_asked(qwen3_server):
    key = qwen3_server.dialogue("Aye.")
    items = [{"role": "developer", "content": "Stay."}]
    for number in range(8):
        items.append({"role": "user", "content": f"Question {number}" + "~" * 200})
        items.append({"role": "assistant", "content": f"Answer {number}"})
    items.append({"role": "user", "content": key})

    def count(kept):
        return qwen3_server.post(f"{RESPONSES}/input_tokens", input=kept).json()["input_tokens"]

    room = qwen3_server.client.models.retrieve(NAME).max_model_len - count([items[0], *items[11:]])
    error = qwen3_server.refuse(RESPONSES, input=items, max_output_tokens=room)
    assert error["code"] == "context_length_exceeded"
    for limit in (room, room + 1, 5):
        whole(qwen3_server, input=items, max_output_tokens=limit, truncation="auto")
    for prompt, first in zip(qwen3_server.prompts(key), (5, 6, 0), strict=True):
        assert prompt.startswith(
            f"<|im_start|>system\nStay.<|im_end|>\n<|im_start|>user\nQuestion {first}"
        )


def test_truncation_keeps_the_question_and_each_call_with_its_result(qwen3_server):
    key = qwen3_server.dialogue("Aye.")
    items = [{"role": "user", "content": key}]
    for number, size in enumerate((9, 40_000, 9, 9)):
        call, _ = _call("tide", f"call{number}", port=f"Port {number}")
        items += [call, result_of(call, f"Result {number}" + "~" * size)]
    whole(qwen3_server, input=items, tools=TOOLS, truncation="auto")
    (prompt,) = qwen3_server.prompts(key)
    for word in ("Port", "Result"):
        assert [f"{word} {number}" in prompt for number in range(4)] == [False, False, True, True]
    error = qwen3_server.refuse(RESPONSES, input="~" * 40_000, truncation="auto")
    assert (error["code"], error["param"]) == ("context_length_exceeded", "input")


def test_a_stream_that_fails_says_so(start_server, tiny_model):
    server = start_server(tiny_model, "--kv-cache-memory-bytes", "32MiB", "-o", "cpu.threads=1")
    (server.folder / "crash").touch()
    with server.holding_steps() as wait_until_held:
        request = server.http.build_request("POST", RESPONSES, json={"input": "Hi", "stream": True})
        reply = server.http.send(request, stream=True)
        wait_until_held()
    reply.read()
    *_, error, failed = checked_events(reply)
    assert (error["type"], failed["type"]) == ("error", "response.failed")
    assert failed["response"]["status"] == "failed"
    assert "the card fell out" in error["message"] == failed["response"]["error"]["message"]


def test_a_batch_takes_responses(tiny_model, tmp_path):
    body = {"input": "Hi", "max_output_tokens": 4, "temperature": 0}
    chat = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 4, "temperature": 0}
    hosted = {**body, "tools": [{"type": "web_search"}]}
    lines = [(RESPONSES, body), (CHAT, chat), (RESPONSES, hosted)]
    source, output = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    source.write_text("".join(json.dumps({"url": url, "body": it}) + "\n" for url, it in lines))
    flags = ["-i", str(source), "-o", str(output), "--kv-cache-memory-bytes", "2MiB"]
    assert execute(["batch", str(tiny_model), *flags, "--max-model-len", "256"]) == 1
    ours, theirs, refused = map(strict_json, output.read_text().splitlines())
    response = Response.model_validate(ours["response"]["body"], strict=True)
    assert response.output_text == theirs["response"]["body"]["choices"][0]["message"]["content"]
    assert "web_search" in refused["error"]["message"]
