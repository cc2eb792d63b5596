"""An agent's loop over HTTP, on other families' published chat templates."""

import pytest

from server.serving import CHAT, HI, Server, Turn, closed_object, tool
from support.checkpoints import CHAT_TEMPLATE
from support.published import make_chat_checkpoint, template

TOOLS = [tool("tide", closed_object(port={"enum": ["Oban", "Ayr"]}), description="High water.")]
HARMONY_THOUGHT = "<|channel|>analysis<|message|>Look it up.<|end|><|start|>assistant"

# For each template: a call, the final answer, and the reasoning that each of them has.
FAMILIES = {
    "mistralai-Mistral-Nemo-Instruct-2407": (
        '[TOOL_CALLS][{"name": "tide", "arguments": {"port": "PORT"}}]',
        "At noon.",
        "",
    ),
    "meta-llama-Llama-3.1-8B-Instruct": (
        '{"name": "tide", "parameters": {"port": "PORT"}}',
        "At noon.",
        "",
    ),
    "openai-gpt-oss-120b": (
        HARMONY_THOUGHT
        + '<|channel|>commentary to=functions.tide json<|message|>{"port": "PORT"}<|call|>',
        f"{HARMONY_THOUGHT}<|channel|>final<|message|>At noon.",
        "Look it up.",
    ),
    "google-gemma-4-31B-it": (
        "<|channel>thought\nLook it up.\n<channel|>"
        '<|tool_call>call:tide{port:<|"|>PORT<|"|>}<tool_call|>',
        "<|channel>thought\nLook it up.\n<channel|>At noon.",
        "Look it up.",
    ),
}


@pytest.fixture(scope="module")
def _admin_server(tiny_model, tmp_path_factory):
    flags = ("--enable-admin", "--kv-cache-memory-bytes", "32MiB", "-o", "cpu.threads=1")
    with Server(tmp_path_factory.mktemp("families"), tiny_model, *flags) as server:
        yield server


@pytest.fixture
def serve(_admin_server, tmp_path):
    """Return a function that gives a server with this chat template."""

    def load(source):
        folder = make_chat_checkpoint(tmp_path, source)
        assert _admin_server.post("/load", model=str(folder)).is_success
        return _admin_server

    return load


@pytest.mark.parametrize("name", FAMILIES)
def test_a_loop_of_two_calls(serve, name):
    server, (call, answer, thought) = serve(template(name)), FAMILIES[name]
    key = server.dialogue(call.replace("PORT", "Oban"), call.replace("PORT", "Ayr"), answer)
    messages = [{"role": "developer", "content": "Be brief."}, {"role": "user", "content": key}]
    fields = {"tools": TOOLS, "reasoning_effort": "high"}
    for port in ("Oban", "Ayr"):
        expected = (thought, "", [("tide", {"port": port})], "tool_calls")
        assert server.turns(messages, **fields) == [expected]
        message = server.chat(messages, **fields).choices[0].message
        result = {"tool_call_id": message.tool_calls[0].id, "content": f"Noon at {port}. {key}"}
        messages += [message.to_dict(), {"role": "tool", **result}]
    assert server.turns(messages, **fields) == [(thought, "At noon.", [], "stop")]
    prompt = server.prompts(key)[-1]
    assert all(text in prompt for text in ("Be brief.", "Noon at Oban", "Noon at Ayr"))
    assert not thought or prompt.count(thought) == 2


def test_a_template_that_ignores_tools_has_them_described_or_refuses(serve):
    server = serve(CHAT_TEMPLATE)
    error = server.refuse(CHAT, messages=HI, tools=TOOLS)
    assert "tool_choice" in error["message"]
    key = server.dialogue("No.")
    reply = server.chat([{"role": "user", "content": key}], tools=TOOLS, tool_choice="required")
    assert [name for name, _ in Turn.of(reply.choices[0]).calls] == ["tide"]
    assert "High water." in server.prompts(key)[0]
