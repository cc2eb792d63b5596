"""Starting, stopping and dying, the admin routes, and other devices."""

import json
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx2
import openai
import pytest

from server.serving import COMPLETIONS, Puppeteer, refusal, wait_for
from support.checkpoints import make_checkpoint

FIFTY = {"max_tokens": 50, "ignore_eos": True}


def is_listening(server):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", server.port)) == 0


def test_a_busy_port_is_reported_before_the_model_is_looked_for(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with Puppeteer(tmp_path, "serve", tmp_path / "missing", "--port", port) as late:
            assert late.finish() == 1
    assert late.log.startswith(f"Error: Port {port} on 127.0.0.1 is in use.")


def test_an_empty_key_does_not_open_the_server(tiny_model, tmp_path):
    with Puppeteer(tmp_path, "serve", tiny_model, "--port", 0, "--api-key", "") as keyless:
        assert (keyless.finish(), "key is empty" in keyless.log) == (1, True)


def test_sigterm_drains_and_exits(start_server, tiny_model):
    server = start_server(tiny_model)
    alone = server.text("Hi", **FIFTY)
    with ThreadPoolExecutor() as pool:
        with server.holding_steps() as wait_for_step:
            running = pool.submit(server.streamed_text, "Hi", **FIFTY)
            wait_for_step()
            server.process.terminate()
            wait_for(lambda: not is_listening(server))
        assert running.result() == alone
    assert server.finish() == 0


def test_a_second_signal_drops_the_open_requests(start_server, tiny_model):
    server = start_server(tiny_model)
    with ThreadPoolExecutor() as pool, server.holding_steps() as wait_for_step:
        running = pool.submit(server.text, "Hi")
        wait_for_step()
        server.process.send_signal(signal.SIGINT)
        wait_for(lambda: "A second signal" in server.log)
        server.process.send_signal(signal.SIGINT)
        assert isinstance(running.exception(), openai.APIConnectionError)
    assert server.finish() in (130, -signal.SIGINT)
    assert "Traceback" not in server.log


def test_the_engines_death_reaches_everyone(start_server, tiny_model):
    server = start_server(tiny_model, "--max-restarts", 0)
    endless = {"prompt": "Hi", "n": 8, "max_tokens": 4000, "ignore_eos": True}
    with ThreadPoolExecutor() as pool:
        streamed = pool.submit(server.streamed, **endless)
        plain = pool.submit(server.post, COMPLETIONS, **endless)
        wait_for(lambda: server.metrics()["time_to_first_token_seconds_count"] == 16)
        (server.folder / "crash").touch()
        assert "the card fell out" in refusal(plain.result(), 503)["message"]
        refusal(server.http.get("/health"), 503)
        with pytest.raises(openai.APIError, match="the card fell out"):
            streamed.result()
    assert server.finish() == 1
    assert "the card fell out" in server.log.splitlines()[-1]
    with pytest.raises(httpx2.TransportError):
        server.http.get("/health")


def test_the_admin_routes(start_server, tiny_model, tmp_path):
    server = start_server(tiny_model, "--enable-admin", "--profile-dir", tmp_path)
    first = server.text("Hi")

    refusal(server.post("/stop_profile"), 409)
    assert server.post("/start_profile").is_success
    server.text("Hi")
    trace = json.loads(Path(server.post("/stop_profile").json()["trace"]).read_text())
    assert "forward" in {event.get("name") for event in trace["traceEvents"]}

    for query in ("/sleep?level=3", "/sleep?level=deep", "/wake_up?tags=soul"):
        refusal(server.post(query))
    server.post("/sleep?level=2")
    assert server.post("/wake_up?tags=weights").json() == {"is_sleeping": True}
    assert server.post("/wake_up?tags=kv_cache").json() == {"is_sleeping": False}

    other = str(make_checkpoint(tmp_path / "other", "qwen3"))
    for settings in ({"max_model_length": 5}, {"model": "x"}, {"max_model_len": "long"}):
        refusal(server.post("/load", model=other, settings=settings))
    assert server.post("/load", model=other, served_model_name="other").is_success
    assert [(m.id, m.max_model_len) for m in server.client.models.list()] == [("other", 256)]

    assert server.post("/unload").is_success
    assert list(server.client.models.list()) == []
    server.refuse(COMPLETIONS, 503, prompt="Hi")
    assert server.metrics()["num_requests_running"] == 0
    assert server.post("/load", model=str(tiny_model)).is_success
    assert server.text("Hi") == first


@pytest.mark.slow
def test_it_serves_on_a_simulated_device(start_server, llama):
    flags = ("--device", "npu310p", "--simulate", "--max-model-len", 128, "--max-num-seqs", 2)
    server = start_server(llama, *flags)
    assert "npu310p (simulated)" in server.log
    assert server.streamed_text("Hi", max_tokens=6) == server.text("Hi", max_tokens=6)
    assert server.chat(guided_choice=["aye"]).choices[0].message.content == "aye"
    assert server.metrics()["time_to_first_token_seconds_count"] == 0
    server.process.terminate()
    assert server.finish() == 0
