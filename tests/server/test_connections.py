"""Clients that stall, in a server with few descriptors, and streams that have to wait."""

import contextlib
import socket

import pytest

from server.serving import CHAT, COMPLETIONS, HI, NAME, Puppeteer, Server, refusal, wait_for

HEALTH = b"GET /health HTTP/1.1\r\nHost: a\r\n\r\n"
UNFINISHED = {
    "nothing": b"",
    "headers": HEALTH[:-2],
    "body": b"POST /tokenize HTTP/1.1\r\nHost: a\r\nContent-Length: 9\r\n\r\n{",
    "next request": HEALTH,
}
# Its reply has over ten megabytes, which no socket's buffer takes.
LARGE = {"prompt": [5] * 500, "n": 64, "echo": True, "logprobs": 20, "max_tokens": 0}
SMALL_CACHE = ("--kv-cache-memory-bytes", "32MiB", "-o", "cpu.threads=1")


@pytest.fixture(scope="module")
def cramped(tiny_model, tmp_path_factory):
    """No deadline passes, so only the want of descriptors closes a connection."""
    flags = [f"--timeout-{name}=9999" for name in ("request", "send", "keep-alive")]
    flags += ["--max-queue", 64, "--stream-heartbeat", 0.02, "--log-requests", "off", *SMALL_CACHE]
    with Server(tmp_path_factory.mktemp("cramped"), tiny_model, *flags, most_files=128) as server:
        yield server
        assert len(server.log) < 1000


@pytest.fixture(scope="module")
def impatient(tiny_model, tmp_path_factory):
    flags = ["--timeout-request=1", "--timeout-send=0.2", "--timeout-keep-alive=1"]
    flags += ["--max-queue", 64, *SMALL_CACHE]
    with Server(tmp_path_factory.mktemp("impatient"), tiny_model, *flags) as server:
        yield server
        assert "Traceback" not in server.log


def status_of(connection):
    return int(connection.recv(12, socket.MSG_WAITALL)[-3:])


def status_of_new_request(server):
    with server.send_and_wait(COMPLETIONS, prompt="Hi", max_tokens=1) as connection:
        return status_of(connection)


@pytest.mark.parametrize("stall", UNFINISHED)
def test_more_stalled_connections_than_descriptors_silence_nobody(cramped, stall):
    with contextlib.ExitStack() as stack:
        for _ in range(140):
            stack.enter_context(cramped.connect(UNFINISHED[stall]))
        assert status_of(stack.enter_context(cramped.connect(HEALTH))) == 200
        # A new grammar needs descriptors of its own.
        asking = cramped.send_and_wait(COMPLETIONS, prompt="Hi", guided_choice=[stall])
        assert status_of(stack.enter_context(asking)) == 200
    assert cramped.log.count("limit on open files") == 1


def test_requests_leave_descriptors_for_health(cramped):
    with contextlib.ExitStack() as stack:
        with cramped.holding_steps():
            asking = [cramped.send_and_wait(COMPLETIONS, prompt="Hi") for _ in range(70)]
            for connection in asking:
                stack.enter_context(connection)
            assert status_of(stack.enter_context(cramped.connect(HEALTH))) == 200
        assert set(map(status_of, asking)) == {200, 429}
    cramped.wait_until_idle()


def test_the_flags_set_the_deadlines(impatient):
    stalled = {name: impatient.connect(data) for name, data in UNFINISHED.items()}
    replies = {}
    for name, connection in stalled.items():
        with connection, connection.makefile("rb") as reader:
            connection.settimeout(25)  # under each default
            replies[name] = reader.read()[9:12]
    assert replies == {"nothing": b"", "headers": b"408", "body": b"408", "next request": b"200"}


@pytest.mark.parametrize("seconds", ["0", "nan"])
def test_a_deadline_must_be_a_time(tmp_path, seconds):
    with Puppeteer(tmp_path, "serve", "unused", "--timeout-request", seconds) as child:
        assert (child.finish(), "--timeout-request" in child.log) == (2, True)


@pytest.mark.parametrize("stream", [False, True])
def test_an_unread_reply_keeps_its_place_in_the_queue(cramped, stream):
    with cramped.send_and_wait(COMPLETIONS, **LARGE, stream=stream) as connection:
        assert status_of(connection) == 200
        cramped.wait_until_idle()
        refusal(cramped.post(COMPLETIONS, prompt="Hi"), 429)
    wait_for(lambda: status_of_new_request(cramped) == 200)


@pytest.mark.parametrize("stream", [False, True])
def test_an_unread_reply_is_dropped_in_time(impatient, stream):
    with impatient.send_and_wait(COMPLETIONS, **LARGE, stream=stream) as connection:
        assert status_of(connection) == 200
        wait_for(lambda: status_of_new_request(impatient) == 200)
        with pytest.raises(ConnectionResetError):
            all(connection.recv(1 << 20) for _ in range(1000))


@pytest.mark.parametrize(
    ("path", "body"),
    [(CHAT, {"messages": HI}), (COMPLETIONS, {"prompt": "Hi", "echo": True, "logprobs": 1})],
)
def test_a_waiting_stream_has_headers_and_comments(cramped, path, body):
    with contextlib.ExitStack() as stack:
        with cramped.holding_steps():
            cramped.refuse(path, **body, max_tokens=5000)
            request = cramped.http.stream(
                "POST", path, json=body | {"stream": True, "max_tokens": 2}
            )
            response = stack.enter_context(request)
            lines = filter(None, response.iter_lines())
            assert (response.status_code, next(lines), next(lines)) == (200, *[": keep-alive"] * 2)
        assert list(lines)[-1] == "data: [DONE]"


def test_the_openai_client_passes_over_the_comments(cramped):
    fields = {"model": NAME, "messages": HI, "max_tokens": 9, "temperature": 0}
    with cramped.holding_steps():
        stream = cramped.client.chat.completions.create(**fields, stream=True)
        # A later stream's second comment comes after this one's first.
        with cramped.http.stream("POST", CHAT, json=fields | {"stream": True}) as later:
            lines = filter(None, later.iter_lines())
            assert next(lines) == next(lines) == ": keep-alive"
    text = "".join(chunk.choices[0].delta.content or "" for chunk in stream)
    assert text == cramped.chat(max_tokens=9).choices[0].message.content
