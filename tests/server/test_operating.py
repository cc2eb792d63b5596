"""What an operator relies on: the request log, keys, priorities, the deadline, metrics and TLS."""

import json
import socket
import ssl
import subprocess
from concurrent.futures import ThreadPoolExecutor

import httpx2
import pytest

from server.serving import CHAT, COMPLETIONS, HI, NAME, Puppeteer, Server, events, refusal, wait_for

LONG = "A private matter. " * 20
# The series that vLLM's Grafana dashboard queries.
DASHBOARD = """
    e2e_request_latency_seconds_bucket prompt_tokens_total generation_tokens_total
    inter_token_latency_seconds_bucket request_time_per_output_token_seconds_bucket
    time_to_first_token_seconds_bucket request_prompt_tokens_bucket request_generation_tokens_bucket
    request_success_total request_queue_time_seconds_sum request_prefill_time_seconds_sum
    request_decode_time_seconds_sum request_max_num_generation_tokens_sum
"""


@pytest.fixture(scope="module")
def operated(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("operated")
    (folder / "keys").write_text("key-a\nkey-b\n")
    flags = ["--api-keys-file", folder / "keys", "--api-key", "root", "--enable-admin"]
    flags += ["--log-requests", "json", "--min-priority", -1, "--max-num-seqs", 1]
    with Server(folder, tiny_model, *flags, key="key-a") as server:
        yield server
        assert not any(secret in server.log for secret in ("private", "key-a", "Traceback"))


def logged(server, request_id):
    def find():
        lines = [json.loads(line) for line in server.log.splitlines() if line.endswith("}")]
        return next((line for line in lines if line["id"] == request_id), None)

    return wait_for(find)


def as_key(key):
    return {"headers": {"Authorization": f"Bearer {key}"}}


@pytest.mark.parametrize("is_streamed", [False, True])
def test_a_line_has_the_id_model_status_tokens_and_times(operated, is_streamed):
    reply = operated.post(COMPLETIONS, prompt=LONG, max_tokens=3, min_tokens=3, stream=is_streamed)
    line = logged(operated, reply.headers["x-request-id"])
    count = operated.post("/tokenize", prompt=LONG).json()["count"]
    wanted = {"model": NAME, "key": "line 1", "status": 200, "error": None, "path": COMPLETIONS}
    assert line.items() >= {**wanted, "prompt_tokens": count, "completion_tokens": 3}.items()
    assert 0 < line["queue_seconds"] <= line["first_token_seconds"] <= line["seconds"]


def test_errors_and_disconnects_are_logged_and_counted_without_their_text(operated):
    reply = operated.post(CHAT, messages=HI, private=1)
    line = logged(operated, reply.headers["x-request-id"])
    assert (line["status"], line["error"]) == (400, "unknown_parameter")
    body = b'{"prompt": "private"}'
    head = (
        "POST /v1/completions?private HTTP/1.1\r\nHost: a\r\nx-api-key: key-a\r\nX-Request-Id: gone"
    )
    request = f"{head}\r\nContent-Length: {len(body)}\r\n\r\n".encode() + body
    with operated.holding_steps() as wait_for_step:
        with operated.connect(request):
            wait_for_step()
        assert logged(operated, "gone")["status"] == 499
    operated.connect(request.replace(b"gone", b"early")[:-5]).close()
    assert logged(operated, "early")["status"] == 499
    assert operated.metrics(reason="disconnected")["request_failure_total"] == 2


@pytest.mark.parametrize(
    ("given", "kept"),
    [
        (b'a "b" {0} %s \\n', 'a "b" {0} %s \\n'),
        (b"\x1b[2J\xff", "%1B[2J%FF"),
        (b"x" * 999, "x" * 200),
    ],
    ids=["punctuation", "controls", "long"],
)
def test_a_clients_id_comes_back_and_stays_text(operated, server, given, kept):
    for each in (operated, server):
        reply = each.http.get("/version", headers={"X-Request-Id": given})
        assert reply.headers["x-request-id"] == kept
    assert logged(operated, kept)["status"] == 200
    wait_for(lambda: f" id={kept if kept.isalnum() else json.dumps(kept)} method=GET" in server.log)


def test_each_key_has_its_own_prefix_cache_and_responses(operated):
    def cached(key, **fields):
        body = {"prompt": "Keys. " + LONG, "max_tokens": 1, **fields}
        usage = operated.http.post(COMPLETIONS, json=body, **as_key(key)).json()["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"] > 0

    assert [cached(key) for key in ("key-a", "key-b", "root", "key-a")] == [False] * 3 + [True]
    assert [cached(key, cache_salt="s") for key in ("key-a", "key-b", "key-b")] == [
        False,
        False,
        True,
    ]
    assert refusal(operated.post(COMPLETIONS, prompt="Hi", cache_salt=""))["param"] == "cache_salt"

    response_id = operated.post("/v1/responses", input="Hi", max_output_tokens=1).json()["id"]
    follow_up = {"input": "Hi", "max_output_tokens": 1, "previous_response_id": response_id}
    for key, is_found in (("key-b", False), ("key-a", True)):
        assert (
            operated.http.get(f"/v1/responses/{response_id}", **as_key(key)).is_success == is_found
        )
        assert (
            operated.http.post("/v1/responses", json=follow_up, **as_key(key)).is_success
            == is_found
        )


def test_only_the_admins_key_opens_the_admin_routes(operated):
    for path in ("/sleep", "/sleep%0A", "/unload", "/load"):
        refusal(operated.post(path), 403)
    assert operated.http.get("/is_sleeping", **as_key("root")).json() == {"is_sleeping": False}


def test_requests_start_by_priority_and_none_jumps_past_the_limit(operated, server):
    assert refusal(operated.post(COMPLETIONS, prompt="Hi", priority=-2))["param"] == "priority"
    assert "--min-priority" in refusal(server.post(CHAT, messages=HI, priority=-1))["message"]
    endless = {"prompt": "Hi", "max_tokens": 4000, "ignore_eos": True, "n": 8, "stream": True}
    with operated.http.stream("POST", COMPLETIONS, json=endless) as usual:
        next(lines := usual.iter_lines())
        before = operated.metrics()["num_preemptions_total"]
        assert operated.complete("Hi", priority=-1).usage.completion_tokens
        assert operated.metrics()["num_preemptions_total"] == before + 1
        del lines
    operated.wait_until_idle()


def test_the_metrics_have_what_vllms_dashboard_asks_for(operated):
    operated.chat(max_tokens=4, min_tokens=4)
    wait_for(lambda: all(map(operated.metrics(model_name=NAME).get, DASHBOARD.split())))


@pytest.mark.slow
def test_only_a_request_that_has_not_started_meets_the_deadline(start_server, tiny_model):
    server = start_server(tiny_model, "--timeout-queue", 1, "--max-num-seqs", 1)
    with ThreadPoolExecutor() as pool:
        with server.holding_steps() as wait_for_step:
            running = pool.submit(server.text, "Hi")
            wait_for_step()
            late = server.post(COMPLETIONS, prompt="Hi")
            assert (refusal(late, 503)["code"], late.headers["retry-after"]) == (
                "queue_timeout",
                "1",
            )
            [event] = events(server.post(COMPLETIONS, prompt="Hi", stream=True))
            assert event["error"]["code"] == "queue_timeout"
        assert running.result() == server.text("Hi")
    server.wait_until_idle()
    assert server.metrics(reason="queue_timeout")["request_failure_total"] == 2


@pytest.mark.slow
def test_tls_serves_beside_handshakes_that_stall(start_server, tiny_model, tmp_path):
    certificate, key = tmp_path / "certificate.pem", tmp_path / "key.pem"
    command = (
        "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=a -addext subjectAltName=IP:127.0.0.1"
    )
    subprocess.run([*command.split(), "-keyout", key, "-out", certificate], check=True)
    with Puppeteer(tmp_path, "serve", tiny_model, "--ssl-certfile", certificate) as keyless:
        assert (keyless.finish(), "Cannot set up TLS" in keyless.log) == (1, True)
    flags = "--ssl-certfile", certificate, "--ssl-keyfile", key, "--timeout-request", 9999
    server = start_server(tiny_model, *flags, "--timeout-keep-alive", 0.5, most_files=128)
    stalled = [socket.create_connection(("127.0.0.1", server.port)) for _ in range(150)]
    trusting = ssl.create_default_context(cafile=certificate)
    with httpx2.Client(base_url=server.url, verify=trusting, trust_env=False, timeout=60) as client:
        body = {"prompt": "Hi", "max_tokens": 900, "min_tokens": 900, "logprobs": 20, "n": 4}
        assert client.post(COMPLETIONS, json=body).json()["usage"]["completion_tokens"] == 3600
        assert len(events(client.post(COMPLETIONS, json=body | {"stream": True}))) > 100
    with trusting.wrap_socket(server.connect(), server_hostname="127.0.0.1") as idle:
        idle.sendall(b"GET /livez HTTP/1.1\r\nHost: a\r\n\r\n")
        assert b"".join(iter(lambda: idle.recv(999), b"")).startswith(b"HTTP/1.1 200")
    with pytest.raises(httpx2.TransportError):
        httpx2.get(f"http://127.0.0.1:{server.port}/livez", trust_env=False)
    server.process.terminate()
    assert (server.finish(), "Traceback" in server.log) == (0, False)
    for each in stalled:
        each.close()
