"""What `/v1/messages` answers, whole and streamed."""

import json
import random

import pytest

from server.messaging import (
    COUNT,
    MESSAGES,
    TIDE,
    add_up,
    assistant,
    both,
    prompt_len,
    send,
    streamed,
    text,
    user,
    whole,
)
from server.serving import Puppeteer, json_call, strict_json, xml_call

OBAN = json_call("tide", port="Oban")
CUT = '<tool_call>\n{"name": "tide", "arguments": {"port": "Oban", "days": 12'


def ask(server, script, how=both, **fields):
    return how(server, messages=[user("When?")], seed=server.script(script), **fields)


def kinds(message):
    return [block["type"] for block in message["content"]]


def test_thinking_text_and_calls_are_blocks(qwen35_server):
    draft, calls = xml_call("tide", port="Leith"), xml_call("tide", port="Ōban 🦉", days=2)
    script = f"Not {draft}</think>Looking.\n{calls}\n{xml_call('tide', port='7')}"
    message = ask(qwen35_server, script, tools=[TIDE], max_tokens=600)
    thinking, words, first, second = message["content"]
    assert (thinking["thinking"], words) == (f"Not {draft}", text("Looking."))
    assert thinking["signature"]
    assert (first["input"], second["input"]) == ({"port": "Ōban 🦉", "days": 2}, {"port": "7"})
    assert first["id"] != second["id"]
    assert (message["stop_reason"], message["stop_sequence"]) == ("tool_use", None)
    usage = message["usage"]
    assert 0 < usage["output_tokens_details"]["thinking_tokens"] < usage["output_tokens"]


@pytest.mark.parametrize(
    ("script", "fields", "words", "stop"),
    [
        ("At noon.", {}, "At noon.", ("end_turn", None)),
        ("", {}, "", ("end_turn", None)),
        (
            "At noon; or later",
            {"stop_sequences": ["!", "; o"]},
            "At noon",
            ("stop_sequence", "; o"),
        ),
        ("12345", {"max_tokens": 2}, "12", ("max_tokens", None)),
        ("12345", {"max_tokens": 0}, "", ("max_tokens", None)),
        ("At noon.", {"max_tokens": 128_000}, "At noon.", ("end_turn", None)),
    ],
)
def test_the_stop_reason(qwen3_server, script, fields, words, stop):
    message = ask(qwen3_server, script, **fields)
    assert message["content"] == ([text(words)] if words else [])
    assert (message["stop_reason"], message["stop_sequence"]) == stop


def test_the_end_of_the_context_stops_a_reply(server):
    overhead = send(server, COUNT, messages=[user("7")]).json()["input_tokens"] - 1
    fields = {"messages": [user("7" * (4093 - overhead))], "seed": server.script("123456")}
    message = both(server, **fields, max_tokens=32_000)
    assert (message["content"], prompt_len(message)) == ([text("123")], 4093)
    assert message["stop_reason"] == "model_context_window_exceeded"
    assert whole(server, **fields, max_tokens=3)["stop_reason"] == "max_tokens"


@pytest.mark.parametrize(
    ("script", "fields", "reason"),
    [
        (CUT, {}, "schema_enforcement_failed"),
        (CUT + ",}}\n</tool_call>\n" + OBAN, {}, "schema_enforcement_failed"),
        (CUT + "e999}}\n</tool_call>", {}, "schema_enforcement_failed"),
        (CUT + "3}}\n</tool_call>", {"stop_sequences": ["3"]}, "stop_sequence"),
    ],
)
def test_a_broken_call_is_text(qwen3_server, script, fields, reason):
    message = ask(qwen3_server, f"{OBAN}\n{script}", tools=[TIDE], **fields)
    assert (kinds(message), message["stop_reason"]) == (["tool_use", "text"], reason)
    assert message["content"][1]["text"].startswith('tide({"port": "Oban", "days": 12')


def test_wherever_max_tokens_cuts_a_call_only_the_whole_one_is_given(qwen35_server):
    script = "</think>" + xml_call("tide", port="Oban", days=12)
    length = ask(qwen35_server, script, whole, tools=[TIDE])["usage"]["output_tokens"]
    seen = set()
    for limit in [*random.Random(0).sample(range(1, length), 10), length - 1]:
        message = ask(qwen35_server, script, tools=[TIDE], max_tokens=limit)
        assert message["stop_reason"] == "max_tokens"
        for block in message["content"]:
            seen.add(block["type"])
            assert block["type"] == "text" or block["input"] == {"port": "Oban", "days": 12}
    assert seen == {"text", "tool_use"}


def test_an_eager_tools_input_streams_before_it_is_whole(qwen3_server):
    tools = [{**TIDE, "eager_input_streaming": True}]
    assert kinds(ask(qwen3_server, OBAN, tools=tools)) == ["tool_use"]
    _, start, *pieces, stop, delta, _ = ask(qwen3_server, CUT, streamed, tools=tools)
    assert start["content_block"]["name"] == "tide"
    assert len(pieces) > 1
    assert CUT.endswith("".join(piece["delta"]["partial_json"] for piece in pieces))
    assert stop["incomplete"] is True
    assert delta["delta"]["stop_reason"] == "schema_enforcement_failed"


def test_tool_choice(qwen3_server):
    def names(script, **choice):
        message = ask(qwen3_server, script, tools=[TIDE, moon], tool_choice=choice)
        assert message["stop_reason"] == ("end_turn" if choice["type"] == "none" else "tool_use")
        return [block.get("name") for block in message["content"]]

    moon = {"name": "moon", "input_schema": {"type": "object", "properties": {}}}
    twice = f"{OBAN}\n{json_call('moon')}"
    assert names(twice, type="auto") == names(twice, type="any") == ["tide", "moon"]
    assert names(twice, type="auto", disable_parallel_tool_use=True) == ["tide"]
    assert names(twice, type="none") == [None]
    assert names(twice, type="tool", name="moon") == ["moon"]
    only = {"tools": [moon], "tool_choice": {"type": "any", "disable_parallel_tool_use": True}}
    assert ask(qwen3_server, "No.", **only)["content"][0]["input"] == {}


def test_a_strict_tool_and_a_format_are_enforced(qwen3_server):
    schema = {
        "type": "object",
        "properties": {"port": {"enum": ["Leith"]}},
        "required": ["port"],
        "additionalProperties": False,
    }
    tool = {"name": "tide", "input_schema": schema}
    for is_strict, port in (False, "Oban"), (True, "Leith"):
        (call,) = ask(qwen3_server, OBAN, tools=[{**tool, "strict": is_strict}])["content"]
        assert call["input"] == {"port": port}
    wanted = {"type": "json_schema", "schema": schema}
    for fields in {"output_config": {"format": wanted}}, {"output_format": wanted, "tools": [tool]}:
        thinking, words = ask(qwen3_server, '<think>Hm</think>{"port', **fields)["content"]
        assert (thinking["thinking"], json.loads(words["text"])) == ("Hm", {"port": "Leith"})


def test_thinking_is_the_models_own_unless_it_is_set(qwen35_server):
    def think(**fields):
        key = qwen35_server.dialogue("123456</think>Noon.")
        message = both(qwen35_server, messages=[user(key)], **{"max_tokens": 20, **fields})
        thoughts = [block["thinking"] for block in message["content"] if "thinking" in block]
        return thoughts, qwen35_server.prompts(key)[0].endswith("<think>\n")

    assert think() == think(thinking={"type": "adaptive"}) == (["123456"], True)
    assert think(thinking={"type": "enabled", "budget_tokens": 1024}) == (["123456"], True)
    assert think(thinking={"type": "enabled", "budget_tokens": 3}) == (["123"], True)
    assert think(thinking={"type": "disabled"}, output_config={"effort": "high"}) == ([], False)
    assert think(thinking={"type": "between_tools"}) == ([], False)
    assert think(chat_template_kwargs={"enable_thinking": False}) == ([], False)


def test_omitted_thinking_comes_back_in_its_signature(qwen35_server):
    key = qwen35_server.dialogue("Ask the almanac 🦉</think>" + xml_call("tide", port="Oban"), "")
    fields = {"tools": [TIDE], "thinking": {"type": "adaptive", "display": "omitted"}}
    thinking, call = both(qwen35_server, messages=[user(key)], **fields)["content"]
    assert thinking["thinking"] == ""
    result = {"type": "tool_result", "tool_use_id": call["id"], "content": key}
    whole(qwen35_server, messages=[user(key), assistant(thinking, call), user(result)], **fields)
    assert "<think>\nAsk the almanac 🦉\n</think>" in qwen35_server.prompts(key)[-1]


def test_a_last_message_of_the_assistant_is_continued(qwen35_server):
    key = qwen35_server.dialogue("B)")
    message = both(qwen35_server, messages=[user(key), assistant("The answer is (")])
    assert message["content"] == [text("B)")]
    whole(qwen35_server, messages=[user(key), assistant("")])
    whole(qwen35_server, messages=[user(key)])
    continued, _, empty, fresh = qwen35_server.prompts(key)
    assert continued.endswith("The answer is (")
    assert empty == fresh


@pytest.mark.parametrize(
    "fields",
    [
        {"temperature": 0.9, "top_k": 3},
        {"temperature": 1, "top_p": 0.4},
        {"temperature": 1.5, "min_p": 0.6, "repetition_penalty": 1.5},
        {"presence_penalty": -2, "frequency_penalty": -1},
    ],
)
def test_sampling_is_that_of_chat_completions(server, fields):
    fields = {"messages": [user("Hi")], "seed": 5, "max_tokens": 12, **fields}
    (block,) = whole(server, **fields)["content"]
    assert block["text"] == server.chat(**fields).choices[0].message.content


def test_cached_tokens_are_not_input_tokens(server):
    fields = {"messages": [user("Only this test asks this. " * 10)], "max_tokens": 1}
    total = send(server, COUNT, **fields).json()["input_tokens"]
    first, again = whole(server, **fields), add_up(streamed(server, **fields))
    salted = whole(server, **fields, cache_salt="mine")
    assert first["usage"]["input_tokens"] == salted["usage"]["input_tokens"] == total
    assert again["usage"]["cache_read_input_tokens"] > total / 2
    assert prompt_len(first) == prompt_len(again) == total


def test_a_batch_takes_messages(tmp_path, qwen3_model):
    (tmp_path / "script-1").write_text(OBAN)
    body = {"messages": [user("When?")], "tools": [TIDE], "seed": 1}
    requests = [
        (MESSAGES, body),
        (COUNT, body),
        (MESSAGES, {"messages": [user({"type": "audio"})]}),
    ]
    lines = [json.dumps({"url": url, "body": body}) for url, body in requests]
    (tmp_path / "in").write_text("\n".join(lines))
    paths = "-i", tmp_path / "in", "-o", tmp_path / "out"
    with Puppeteer(tmp_path, "batch", qwen3_model, *paths, "--max-model-len", 1024) as batch:
        assert batch.finish() == 1, batch.log
    message, count, failed = map(strict_json, (tmp_path / "out").read_text().splitlines())
    message = message["response"]["body"]
    assert (message["content"][0]["input"], message["stop_reason"]) == (
        {"port": "Oban"},
        "tool_use",
    )
    assert count["response"]["body"] == {"input_tokens": prompt_len(message)}
    assert "'audio'" in failed["error"]["message"]
