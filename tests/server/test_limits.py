"""Who may ask, and for how much."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor

import httpx2
import openai
import pytest

from server.serving import CHAT, COMPLETIONS, HI, NAME, Server, refusal, tool, wait_for

KEY = "s3cret-key"
PAGE = "http://localhost:3000"
HUGE = {"properties": {f"property_{n}": {"type": "string"} for n in range(20_000)}}


def called_with(arguments):
    call = {"function": {"name": "f", "arguments": json.dumps(arguments)}}
    return {"role": "assistant", "tool_calls": [call]}


@pytest.fixture(scope="module")
def guarded(tiny_model, tmp_path_factory):
    flags = ("--allow-origin", f"{PAGE}/", "--max-queue", 4, "--enable-admin", "-vv")
    folder, variables = tmp_path_factory.mktemp("guarded"), {"BEDPLATE_API_KEY": KEY}
    with Server(folder, tiny_model, *flags, key=KEY, variables=variables) as server:
        yield server


@pytest.mark.parametrize("header", [None, "Bearer", f"Bearer {KEY}x", f"Basic {KEY}", KEY])
def test_the_key_guards_all_but_the_probes(guarded, header):
    paths = guarded.http.get("/openapi.json").json()["paths"]
    routes = [(method, path) for path, methods in paths.items() for method in methods]
    headers = {"Authorization": header} if header else {}
    with httpx2.Client(base_url=guarded.url, headers=headers, trust_env=False) as stranger:
        for method, path in [*routes, ("get", "/openapi.json"), ("get", "/health/more")]:
            expected = 200 if path in ("/health", "/livez", "/readyz") else 401
            assert stranger.request(method, path).status_code == expected, path
    assert KEY not in guarded.log


def test_the_key_may_come_as_x_api_key(guarded):
    with httpx2.Client(base_url=guarded.url, trust_env=False) as client:
        for headers, status in [
            ({"x-api-key": KEY}, 200),
            ({"x-api-key": KEY, "Authorization": "Bearer unused"}, 200),
            ({"x-api-key": f"{KEY}x"}, 401),
            ({"x-api-key": ""}, 401),
        ]:
            assert client.get("/v1/models", headers=headers).status_code == status


def test_a_load_cannot_read_a_file_as_a_chat_template(guarded, tiny_model, tmp_path):
    (secret := tmp_path / "secret").write_text("hunter2")
    reply = guarded.post("/load", model=str(tiny_model), settings={"chat_template": str(secret)})
    assert "--chat-template" in refusal(reply)["message"]
    assert "hunter2" not in guarded.prompt()


@pytest.mark.parametrize(
    "arguments",
    [
        json.dumps([0] * 300_001),
        json.dumps({"a": [[]] * 400_000}),
        '{"a": [NaN' + ",0" * 300_001 + "]}",
        '{"a": [NaN' + f",{10**4000}" * 300 + "]}",
    ],
    ids=["not an object", "too many lists", "values beside NaN", "digits beside NaN"],
)
def test_arguments_count_even_if_the_server_cannot_parse_them(server, arguments):
    function = {"name": "f", "arguments": arguments}
    for call in ({"tool_calls": [{"function": function}]}, {"function_call": function}):
        reply = server.post(CHAT, messages=[*HI, {"role": "assistant", **call}])
        assert "keys and values" in refusal(reply)["message"]


def test_the_client_knows_a_wrong_key(guarded):
    with guarded.new_client("wrong") as client, pytest.raises(openai.AuthenticationError):
        client.models.list()
    assert guarded.chat(max_tokens=1).model == NAME


def test_pages_are_refused_unless_admitted(server, guarded):
    for each, origin in [(server, PAGE), (guarded, "http://localhost:4000")]:
        reply = each.http.post(COMPLETIONS, json={"prompt": "Hi"}, headers={"Origin": origin})
        assert refusal(reply, 403)["code"] == "origin_not_allowed"
        assert "access-control-allow-origin" not in reply.headers
    asking = {"Origin": PAGE, "Access-Control-Request-Method": "POST"}
    for reply in (
        httpx2.options(guarded.url + CHAT, headers=asking, trust_env=False),
        guarded.http.post(COMPLETIONS, json={"prompt": "Hi"}, headers={"Origin": PAGE}),
    ):
        assert (reply.status_code, reply.headers["access-control-allow-origin"]) == (200, PAGE)


def test_a_full_queue_says_when_to_come_back(guarded):
    assert guarded.refuse(COMPLETIONS, prompt="Hi", n=5)["param"] == "n"
    with ThreadPoolExecutor() as pool:
        with guarded.holding_steps() as wait_for_step:
            filling = pool.submit(guarded.complete, "Hi", n=4)
            wait_for_step()
            guarded.refuse(CHAT, 429, messages=HI)
            assert guarded.post(COMPLETIONS, prompt="Hi").headers["retry-after"] == "1"
        assert len(filling.result().choices) == 4
    assert len(guarded.complete("Hi", n=4).choices) == 4


def test_the_default_queue_takes_over_a_thousand_connections(server):
    with server.holding_steps():
        connections = [
            server.send_and_wait(COMPLETIONS, prompt=[5], max_tokens=1) for _ in range(1100)
        ]
    for connection in connections:
        with connection:
            assert connection.recv(12, socket.MSG_WAITALL) == b"HTTP/1.1 200"


def test_one_request_of_many_prompts_does_not_keep_another_waiting(server):
    """They are more than may run at once, and none ends soon."""
    body = {"prompt": [[5]] * 600, "max_tokens": 4000, "ignore_eos": True}
    with server.send_and_wait(COMPLETIONS, **body):
        gauges = "num_requests_running", "num_requests_waiting"
        wait_for(lambda: sum(map(server.metrics().get, gauges)) == 600)
        assert server.complete("Hi", max_tokens=1).usage.completion_tokens == 1
        assert sum(map(server.metrics().get, gauges)) == 600


def test_a_client_that_does_not_read_holds_up_nobody(server):
    """The reply is over ten megabytes, which no socket's buffer takes."""
    body = {"n": 16, "max_tokens": 500, "ignore_eos": True, "logprobs": True, "top_logprobs": 20}
    before = server.metrics()["generation_tokens_total"]
    with server.send_and_wait(CHAT, messages=HI, stream=True, **body):
        wait_for(lambda: server.metrics()["generation_tokens_total"] == before + 8000)
        server.wait_until_idle()
        assert server.complete("Hi", ignore_eos=True).usage.completion_tokens == 16


def test_a_large_body_is_refused_before_it_is_sent(server):
    with socket.create_connection(("127.0.0.1", server.port)) as connection:
        connection.sendall(
            b"POST /tokenize HTTP/1.1\r\nHost: a\r\nContent-Length: 16777217\r\n\r\n"
        )
        assert connection.recv(12, socket.MSG_WAITALL) == b"HTTP/1.1 413"


def test_a_large_body_of_unknown_length(server):
    parts = (b" " * (1 << 20) for _ in range(17))
    assert "16 MiB" in refusal(server.http.post(COMPLETIONS, content=parts), 413)["message"]


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (b"", "not valid JSON"),
        (b"[1]", "JSON object"),
        (b'{"prompt": "Hi",}', "not valid JSON"),
        (b'{"prompt": "Hi", "temperature": NaN}', "not valid JSON"),
        (b'{"prompt": "Hi", "temperature": 1e999}', "temperature"),
        (b'{"prompt": "\\ud800"}', "not valid JSON"),
        (b'{"prompt": "caf\xe9"}', "UTF-8"),
        (b'{"prompt": "Hi", "seed": ' + b"9" * 5000 + b"}", "not valid JSON"),
        (b'{"prompt": ' + b"[" * 90_000, "recursion limit"),
        (b'{"user": [' + b"[]," * 100_000 + b"[]]}", "over 100000 lists and objects"),
        (b'{"user": {' + b'"a":0,' * 200_000 + b'"a":0}}', "over 200000 keys"),
        (b'{"user": [' + b"0," * 1_100_001 + b"0]}", "over 1100000 values"),
    ],
    ids=lambda value: repr(value[:40]),
)
def test_bodies_that_are_not_what_they_should_be(server, content, reason):
    assert reason in refusal(server.http.post(COMPLETIONS, content=content))["message"]


@pytest.mark.parametrize(
    ("path", "field", "value"),
    [
        (COMPLETIONS, "n", 129),
        (COMPLETIONS, "stop", ["a"] * 65),
        (COMPLETIONS, "stop", "a" * 1025),
        (COMPLETIONS, "prompt", ["a"] * 2049),
        (COMPLETIONS, "prompt", "a" * 10_000_000),
        (COMPLETIONS, "stop_token_ids", [5] * 65537),
        (CHAT, "messages", HI * 16385),
        (
            CHAT,
            "messages",
            [{"role": "assistant", "tool_calls": [{"function": {"name": "f"}}] * 513}],
        ),
        (COMPLETIONS, "stop_token_ids", [5] * 5000 + ["x"]),
        (COMPLETIONS, "logit_bias", dict.fromkeys(map(str, range(5000)), "x")),
        (CHAT, "tools", [{}] * 513),
        (CHAT, "chat_template_kwargs", {"unused": "<" * 2_000_001}),
        (CHAT, "tools", [tool("f", {"enum": [0] * 300_000})]),
        (CHAT, "tools", [tool("f", {"enum": [10**4000] * 300})]),
        (CHAT, "chat_template_kwargs", {"unused": [0] * 300_000}),
        (CHAT, "messages", [{**HI[0], "unused": [0] * 300_000}]),
        (CHAT, "messages", [called_with({"ids": [0] * 100_000})] * 3),
    ],
    ids=lambda value: str(value)[:20],
)
def test_stated_limits(server, path, field, value):
    good = {"prompt": "Hi"} if path == COMPLETIONS else {"messages": HI}
    error = server.refuse(path, **good | {field: value})
    assert error["param"] == field
    assert len(error["message"]) < 400


def test_a_long_list_of_stops_is_refused_with_its_true_length(server):
    assert "not 3000" in server.refuse(COMPLETIONS, prompt="Hi", stop=["a"] * 3000)["message"]


def test_punctuation_in_a_text_is_not_structure(server):
    assert server.post(COMPLETIONS, prompt="Hi", user='\\",[{:' * 1_200_000).status_code == 200


@pytest.mark.parametrize(
    ("field", "fields"),
    [
        ("guided_json", {"guided_json": HUGE}),
        ("guided_json", {"guided_json": json.dumps(HUGE)}),
        ("guided_json", {"guided_json": {"enum": [10**4000] * 70}}),
        ("guided_json", {"guided_json": {"enum": [1 / 3] * 20_000}}),
        ("guided_regex", {"guided_regex": "a" * 300_000}),
        ("guided_choice", {"guided_choice": [""] * 300_000}),
        ("structured_outputs", {"structured_outputs": {"json": HUGE}}),
        ("tools", {"tools": [tool("f", HUGE)], "tool_choice": "required"}),
        ("tools", {"tools": [tool("f", HUGE, strict=True)]}),
        (
            "response_format",
            {"response_format": {"type": "json_schema", "json_schema": {"schema": HUGE}}},
        ),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_large_grammar_is_refused_before_it_is_queued(guarded, field, fields):
    with ThreadPoolExecutor() as pool, guarded.holding_steps() as wait_for_step:
        pool.submit(guarded.complete, "Hi", n=4)
        wait_for_step()
        error = refusal(guarded.post(CHAT, messages=HI, **fields))
    assert (error["param"], "limit is 262144" in error["message"]) == (field, True)
