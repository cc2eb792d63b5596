"""What `/v1/messages` refuses, and in what words."""

import copy
import random
import re
from concurrent.futures import ThreadPoolExecutor

import anthropic
import pytest

from server.messaging import (
    COUNT,
    MESSAGES,
    TIDE,
    assistant,
    complaint,
    new_client,
    send,
    text,
    user,
    whole,
)
from server.serving import HI, NAME

IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AA=="}}
PDF = {"type": "document", "source": {"type": "base64", "media_type": "application/pdf"}}
NOTE = {"type": "document", "source": {"type": "text", "media_type": "text/plain", "data": "N"}}
USE = {"type": "tool_use", "id": "a", "name": "tide", "input": {"port": "Oban"}}
RESULT = {"type": "tool_result", "tool_use_id": "a", "content": [text("Noon")], "is_error": False}
FORMAT = {"type": "json_schema", "schema": {"type": "object"}}


def saying(*blocks):
    return {"messages": [user(*blocks)]}


REFUSED = [
    (saying("See", IMAGE), "takes no images"),
    (
        saying({**RESULT, "content": [{"type": "audio"}]}),
        "messages[0].content[0].content[0]: Blocks of",
    ),
    (saying(PDF), "messages[0].content[0].source: Only a document of text"),
    (saying({**NOTE, "citations": {"enabled": True}}), "citations="),
    (saying(USE), "'tool_use' are not supported here"),
    (saying({"type": "text"}), "messages[0].content[0]: text is required"),
    (saying({"text": "Hi"}), "with a type"),
    (saying(text("Hi", txet=1)), "'txet'"),
    ({"messages": [*HI, assistant({"type": "server_tool_use"})]}, "'server_tool_use'"),
    ({"messages": [*HI, assistant(USE)]}, "messages[1]: The last message has a tool_use"),
    ({"messages": [assistant({"type": "thinking", "signature": "bedplate.?"})]}, "signature"),
    ({"messages": [{"role": "tool", "content": "Hi"}]}, "messages[0]: Invalid role"),
    ({"messages": [{"role": "user"}]}, "messages[0]: "),
    ({"messages": [{"role": "user", "content": 7}]}, "messages[0].content: "),
    ({"messages": []}, "messages"),
    ({"system": [IMAGE]}, "system[0]"),
    ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "'web_search_20250305'"),
    ({"tools": [{"name": "tide"}]}, "tools[0]: input_schema is required"),
    ({"tools": [TIDE, TIDE]}, "tools[1]: Two tools are named 'tide'"),
    ({"tools": [TIDE], "tool_choice": {"type": "tool", "name": "moon"}}, "'moon'"),
    ({"tools": [TIDE], "tool_choice": {"type": "tool"}}, "tool_choice"),
    ({"tool_choice": {"type": "any"}}, "'any'"),
    ({"tool_choice": "auto"}, "tool_choice"),
    ({"mcp_servers": [{"type": "url", "name": "tides"}]}, "mcp_servers"),
    ({"container": "mine"}, "container"),
    ({"thinking": {"type": "enabled", "budget_tokens": -1}}, "thinking.budget_tokens"),
    ({"output_config": {"effort": "huge"}}, "output_config.effort"),
    ({"output_config": {"format": FORMAT}, "output_format": FORMAT}, "output_format"),
    ({"output_config": {"format": {**FORMAT, "schema": {"type": "fig"}}}}, "output_config.format"),
    ({"stop_sequences": [""]}, "stop_sequences"),
    ({"max_tokens": -1}, "max_tokens"),
    ({"top_k": 0.5}, "top_k"),
    ({"stop": ["."]}, "'stop'"),
]


def test_a_refusal_names_its_cause(qwen3_server):
    for fields, words in REFUSED:
        for stream in False, True:
            response = send(qwen3_server, **{"messages": HI, "stream": stream, **fields})
            assert words in complaint(response)
    assert "takes no images" in complaint(send(qwen3_server, COUNT, **saying(IMAGE)))


def test_every_refusal_has_the_apis_shape(server):
    assert "JSON" in complaint(server.http.post(MESSAGES, content=b'{"messages": ['))
    complaint(server.http.get(MESSAGES), 405)
    complaint(server.http.get(f"{MESSAGES}/batches"), 404, "not_found_error")
    response = server.http.post(COUNT, content=b" " * (17 << 20))
    assert (response.status_code, response.json()["error"]["type"]) == (413, "request_too_large")


def test_an_overflow_has_the_words_that_agents_look_for(server):
    overhead = send(server, COUNT, **saying("7")).json()["input_tokens"] - 1
    for length in 4096, 30_000:
        fields = saying("7" * (length - overhead))
        assert send(server, COUNT, **fields).json() == {"input_tokens": length}
        for stream in False, True:
            message = complaint(send(server, **fields, stream=stream))
            assert message.startswith(f"prompt is too long: {length} tokens > 4095 maximum")
    assert whole(server, **saying("7" * (4095 - overhead)))["usage"]["output_tokens"] == 1
    for path in MESSAGES, COUNT:
        message = complaint(send(server, path, **saying("7" * 3_000_000)))
        assert message.startswith("prompt is too long")


def test_the_sdk_raises_its_own_errors(start_server, tiny_model):
    server = start_server(tiny_model, "--api-key", "secret", "--max-queue", 1, key="secret")
    fields = {"model": NAME, "messages": HI, "max_tokens": 2}

    def failure(kind, key="secret", **changes):
        with new_client(server, key) as client, pytest.raises(kind) as caught:
            client.messages.create(**fields | changes)
        return caught.value.body["error"]["type"]

    assert failure(anthropic.AuthenticationError, "wrong") == "authentication_error"
    assert failure(anthropic.NotFoundError, model="other") == "not_found_error"
    assert failure(anthropic.BadRequestError, max_tokens=-1) == "invalid_request_error"
    with new_client(server, "secret") as client, ThreadPoolExecutor() as pool:
        with server.holding_steps() as wait_until_held:
            started = pool.submit(client.messages.create, **fields, stream=True)
            wait_until_held()
            events = started.result()
            assert next(events).type == "message_start"
            assert failure(anthropic.RateLimitError) == "rate_limit_error"
            (server.folder / "crash").touch()
        with pytest.raises(anthropic.APIStatusError, match="the card fell out") as caught:
            list(events)
    assert caught.value.body["error"]["type"] == "overloaded_error"


ODD_VALUES = [
    *(None, True, -1, 0, 2**70, 0.5, "", "text", "tool_result", "system", "assistant", "{{ 1 }}"),
    *([], [None], [[]], ["a"], {}, {"type": []}, {"type": "text"}, text(""), [USE], [RESULT], USE),
]


def _places(value):
    for key in value if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from _places(value[key])


def test_no_damaged_request_fails_the_server(qwen3_server):
    thinking = {"type": "thinking", "thinking": "Hm", "signature": "bedplate."}
    removal = {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "moon"}}
    good = {
        "model": NAME,
        "system": [text("Be brief.")],
        "messages": [
            user("When?", NOTE),
            assistant(thinking, "So", USE),
            user(RESULT, "Thanks"),
            {"role": "system", "content": [removal], "output_config": {"effort": "low"}},
        ],
        "tools": [{**TIDE, "type": "custom", "input_examples": [{"port": "Oban"}]}],
        "tool_choice": {"type": "auto", "disable_parallel_tool_use": False},
        "thinking": {"type": "enabled", "budget_tokens": 1024, "display": "omitted"},
        "output_config": {"effort": "low"},
        "context_management": {"edits": []},
        "stop_sequences": ["."],
        "temperature": 0,
        "stream": False,
    }
    chance, statuses = random.Random(0), []
    for _ in range(400):
        body = copy.deepcopy(good)
        for _ in range(chance.choice([1, 1, 2])):
            holder, key = chance.choice(list(_places(body)))
            if chance.random() < 0.2:
                del holder[key]
            else:
                holder[key] = copy.deepcopy(chance.choice(ODD_VALUES))
        response = qwen3_server.post(chance.choice([MESSAGES, COUNT]), **body, max_tokens=1)
        statuses.append(response.status_code)
        if response.status_code not in (200, 404):
            assert re.search("|".join(good), complaint(response)), body
    assert min(statuses.count(200), statuses.count(400)) > 50
