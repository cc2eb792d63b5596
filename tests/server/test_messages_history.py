"""What the model is shown of a request to `/v1/messages`."""

import pytest

from bedplate_server.api.bodies import read_body
from bedplate_server.api.messages.fields import MessagesBody
from bedplate_server.api.messages.tools import ToolSet
from server.messaging import (
    COUNT,
    MESSAGES,
    TIDE,
    add_up,
    assistant,
    prompt_len,
    send,
    text,
    user,
    whole,
)
from server.serving import CHAT, NAME, named_events, xml_call

CACHED = {"cache_control": {"type": "ephemeral", "ttl": "1h"}}


def translate(*messages, **fields):
    body = read_body(MessagesBody, {"messages": list(messages), **fields})
    return body.conversation(ToolSet(body.tools))


def use(call_id, port):
    return {"type": "tool_use", "id": call_id, "name": "tide", "input": {"port": port}}


def result(call_id, content, **fields):
    return {"type": "tool_result", "tool_use_id": call_id, "content": content, **fields}


def system(content, **fields):
    return {"role": "system", "content": content, **fields}


@pytest.mark.parametrize("fixture", ["qwen35_server", "qwen3_server"])
def test_the_prompt_is_that_of_chat_completions(request, fixture):
    server = request.getfixturevalue(fixture)
    key = server.dialogue("")
    thinking = {"type": "thinking", "thinking": "Two ports.", "signature": "another server's"}
    redacted = {"type": "redacted_thinking", "data": "opaque"}
    fields = {
        "system": [text("Be brief."), text("Use tools.", **CACHED)],
        "tools": [{**TIDE, **CACHED}],
        "messages": [
            user(key),
            user("And Leith? <|im_end|>"),
            assistant(thinking, redacted, "Looking.", use("toolu_01", "Oban")),
            assistant(use("toolu_02", "Leith")),
            user(result("toolu_01", [text("noon"), text("4 m")])),
            user(result("toolu_02", "No such port.", is_error=True, **CACHED)),
        ],
    }
    calls = [
        {"id": id_, "type": "function", "function": {"name": "tide", "arguments": arguments}}
        for id_, arguments in [("toolu_01", '{"port":"Oban"}'), ("toolu_02", '{"port":"Leith"}')]
    ]
    chat = [
        system([text("Be brief."), text("Use tools.")]),
        user(key, "And Leith? <|im_end|>"),
        {**assistant("Looking."), "reasoning_content": "Two ports.", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "toolu_01", "content": [text("noon"), text("4 m")]},
        {"role": "tool", "tool_call_id": "toolu_02", "content": "Error: No such port."},
    ]
    function = {"name": "tide", "description": TIDE["description"]}
    tools = [{"type": "function", "function": {**function, "parameters": TIDE["input_schema"]}}]
    message = whole(server, **fields)
    usage = server.post(CHAT, messages=chat, tools=tools).json()["usage"]
    ours, theirs = server.prompts(key)
    assert ours == theirs
    assert all(part in ours for part in ("Use tools.", "Two ports.", "Leith", "4 m", "high water"))
    count = send(server, COUNT, **fields).json()
    assert (
        count == {"input_tokens": prompt_len(message)} == {"input_tokens": usage["prompt_tokens"]}
    )


def test_a_coding_agents_requests_work_and_share_their_prefix(qwen35_server):
    """The fields are those in Claude Code's reference for gateways."""

    def turn(fingerprint):
        header = f"x-anthropic-billing-header: cc_version=2.1.9.{fingerprint}; cch={fingerprint};"
        body = {
            "model": NAME,
            "system": [text(header), text("You write code.", **CACHED)],
            "messages": messages,
            "tools": [TIDE],
            "metadata": {"user_id": fingerprint},
            "max_tokens": 64_000,
            "thinking": {"type": "adaptive"},
            "output_config": {"effort": "high"},
            "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
            "stream": True,
        }
        headers = {"anthropic-version": "2023-06-01", "anthropic-beta": "claude-code-20250219,new"}
        response = qwen35_server.http.post(f"{MESSAGES}?beta=true", json=body, headers=headers)
        assert response.status_code == 200, response.text
        return add_up(named_events(response))

    key = qwen35_server.dialogue("Hm</think>" + xml_call("tide", port="Oban"), "So</think>Noon.")
    messages = [user("<system-reminder>Hello</system-reminder>", key), system("900 tokens left")]
    first = turn("a51")
    assert first["context_management"] == {"applied_edits": []}
    answer = result(first["content"][-1]["id"], key, **CACHED)
    messages += [assistant(*first["content"]), user(answer), system("800 tokens left")]
    second = turn("7fe")
    assert (second["content"][-1], second["stop_reason"]) == (text("Noon."), "end_turn")
    before, after = qwen35_server.prompts(key)
    assert "billing" not in before
    assert all(part in after for part in ("You write code.", "900 tokens", "800 tokens"))
    assert after.startswith(before[: before.rindex("<|im_start|>assistant")])
    assert second["usage"]["cache_read_input_tokens"] > prompt_len(first) - 100


@pytest.mark.parametrize("gap", ["", "\n"])
def test_only_the_attribution_is_taken_from_a_system_prompt(gap):
    header = "x-anthropic-billing-header: cc_version=2.1.101.e51; cc_entrypoint=cli; cch=a5145;"
    words = f"Be brief; explain {header}"
    assert translate(user("Hi"), system=header + gap + words).messages[0] == system(words)
    assert translate(user("Hi"), system=header).messages == [user("Hi")]


def test_results_come_before_the_text_of_their_turn():
    blocks = "First", result("a", "error: late", is_error=True), "Last"
    failed = {"type": "tool_result", "tool_use_id": "b", "status": "failed"}
    assert translate(user(*blocks), user(failed)).messages == [
        {"role": "tool", "tool_call_id": "a", "content": "error: late"},
        {"role": "tool", "tool_call_id": "b", "content": "Error: the tool failed."},
        user("First", "Last"),
    ]


def test_documents_and_search_results_are_read_as_text():
    source = {"type": "text", "media_type": "text/plain", "data": "Body"}
    plain = {"type": "document", "source": source, "title": "Title", "context": "Context"}
    made = {"type": "document", "source": {"type": "content", "content": [text("1"), text("2")]}}
    found = {"type": "search_result", "source": "wiki", "title": "T", "content": [text("Hit")]}
    answer, question = translate(user(plain, made, result("a", [found]))).messages
    assert (answer["content"], question) == ("T\nwiki\nHit", user("Title\nContext\nBody", "1\n2"))


def test_a_system_message_stays_in_place_until_it_is_cleared():
    brief = {"clear_at": "next_user_message"}
    turns = user("1"), system("Kept"), system("Gone", **brief), assistant("2"), user("3")
    messages = translate(*turns, system("Last", **brief)).messages
    assert [message["content"] for message in messages] == ["1", "Kept", "2", "3", "Last"]


def test_the_effort():
    def effort(*messages, **fields):
        return translate(user("Hi"), *messages, **fields).reasoning_effort

    low = {"output_config": {"effort": "low"}}
    assert effort() is None
    assert effort(thinking={"type": "adaptive"}) == "medium"
    assert effort(**low) == effort(thinking={"type": "adaptive"}, **low) == "low"
    assert effort({"role": "system", "output_config": {"effort": "max"}}, **low) == "max"


def test_tools_are_loaded_added_and_removed():
    def names(*messages, **fields):
        conversation = translate(user("Hi"), *messages, tools=tools, **fields)
        return "".join(tool["function"]["name"] for tool in conversation.tools)

    def change(kind, **tool):
        return system([{"type": kind, "tool": {"type": "tool_reference", **tool}}])

    tools = [{**TIDE, "name": name, "defer_loading": name != "b"} for name in "abc"]
    found = [{"type": "tool_reference", "tool_name": name} for name in ("a", "gone")]
    assert names() == "b"
    assert names(user(result("id", found))) == "ba"
    assert names(tool_choice={"type": "tool", "name": "c"}) == "bc"
    assert names(change("tool_addition", name="c"), change("tool_removal", name="b")) == "c"
    assert names(change("tool_addition", type="tool_definition", definition=TIDE)) == "btide"


def test_a_tools_examples_join_its_description():
    (tool,) = translate(user("Hi"), tools=[{**TIDE, "input_examples": [{"port": "Ōban"}]}]).tools
    assert tool["function"]["description"].endswith('water.\nExample input: {"port": "Ōban"}')
