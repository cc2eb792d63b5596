"""The probes while a model starts, and the restart of lost workers."""

import os
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from parallel.helpers import descendants
from server.serving import COMPLETIONS, NAME, Server, refusal, wait_for
from support.adapters import make_adapter
from support.checkpoints import make_checkpoint


def statuses(server):
    return [server.http.get(path).status_code for path in ("/livez", "/readyz", "/health")]


def test_it_lives_while_it_compiles_and_comes_back_from_a_failure(tmp_path, tiny_model):
    (tmp_path / "compile").touch()
    flags = "--max-restarts", 1
    with Server(tmp_path, tiny_model, *flags, waits=False) as server, ThreadPoolExecutor() as pool:
        early, health = pool.submit(server.text, "Hi"), pool.submit(server.http.get, "/health")
        wait_for(lambda: server.metrics()["num_requests_waiting"] == 1)
        assert server.http.get("/livez").is_success
        refusal(server.http.get("/readyz"), 503)
        assert not health.done()
        (tmp_path / "compile").unlink()
        assert health.result().is_success
        text = early.result()

        for name in ("crash", "compile"):
            (tmp_path / name).touch()
        refusal(server.post(COMPLETIONS, prompt="Hi"), 503)
        waiting = pool.submit(server.text, "Hi")
        assert (statuses(server), server.states()) == ([200, 503, 503], {NAME: "restarting"})
        for name in ("crash", "compile"):
            (tmp_path / name).unlink()
        assert (waiting.result(), statuses(server)) == (text, [200] * 3)
        assert server.metrics(kind="worker")["model_failures_total"] == 1

        (tmp_path / "crash").touch()
        refusal(server.post(COMPLETIONS, prompt="Hi"), 503)
        assert server.finish() == 1
    assert "--max-restarts=1 is used up" in server.log


@pytest.mark.slow
def test_a_signal_ends_a_start_and_answers_those_who_wait(tmp_path, tiny_model):
    (tmp_path / "compile").touch()
    with Server(tmp_path, tiny_model, waits=False) as server, ThreadPoolExecutor() as pool:
        early = pool.submit(server.post, COMPLETIONS, prompt="Hi")
        wait_for(lambda: server.metrics()["num_requests_waiting"] == 1)
        wait_for((tmp_path / "compiling").exists)
        server.process.terminate()
        assert "stopping" in refusal(early.result(), 503)["message"]
        assert server.finish() == 0  # although it is still compiling
    assert "Traceback" not in server.log


@pytest.mark.slow
def test_a_killed_worker_returns_with_the_model_that_was_swapped_in(
    start_server, tiny_model, tmp_path
):
    server = start_server(tiny_model, "--executor", "mp", "--enable-admin")
    other = str(make_checkpoint(tmp_path, "qwen3"))
    assert server.post("/load", model=other, settings={"max_model_len": 99}).is_success
    text = server.text("Hi")
    for count in (1, 2):
        kill_worker(server)
        assert f"restarts in {count} s" in server.log
        assert server.text("Hi") == text
    assert [each.max_model_len for each in server.client.models.list()] == [99]
    assert server.post("/load", model=str(tiny_model)).is_success
    assert [each.max_model_len for each in server.client.models.list()] == [4096]


@pytest.mark.slow
def test_a_killed_replica_returns_while_the_other_serves(start_server, tiny_model):
    server = start_server(tiny_model, "--data-parallel-size", 2)
    text, (first, second) = server.text("Hi"), descendants(server.process.pid)
    os.kill(first, signal.SIGKILL)
    wait_for(lambda: server.metrics()["lost_replicas"])

    def is_back():
        assert (server.text("Hi"), statuses(server)) == (text, [200] * 3)
        return not server.metrics()["lost_replicas"]

    wait_for(is_back)
    assert second in descendants(server.process.pid)
    os.kill(second, signal.SIGKILL)
    wait_for(lambda: server.metrics()["lost_replicas"])
    assert server.text("Hi") == text
    assert server.metrics(kind="worker")["model_failures_total"] == 0


def kill_worker(server):
    [worker] = descendants(server.process.pid)
    count = server.log.count("and restarts in")
    os.kill(worker, signal.SIGKILL)
    wait_for(lambda: server.log.count("and restarts in") > count)


@pytest.mark.slow
def test_a_restart_drops_an_adapter_that_has_gone_and_keeps_its_slot(
    start_server, tiny_model, tmp_path
):
    first, second = (make_adapter(tiny_model, tmp_path / name) for name in "ab")
    server = start_server(tiny_model, "--executor=mp", "--enable-admin", f"--adapter=a={first}")
    text = server.text("Hi")
    shutil.rmtree(first)
    kill_worker(server)
    assert (server.text("Hi"), server.states()) == (text, {NAME: "ready"})
    assert "The adapter 'a' no longer loads" in server.log
    body = {"lora_name": "b", "lora_path": str(second)}
    assert server.http.post("/v1/load_lora_adapter", json=body).is_success
    kill_worker(server)
    assert server.post(COMPLETIONS, model="b", prompt="Hi").is_success


@pytest.mark.slow
def test_an_admins_sleep_or_unload_outlasts_a_restart(start_server, tiny_model):
    server = start_server(tiny_model, "--executor=mp", "--enable-admin")
    text = server.text("Hi")
    for stop, resume in [("/sleep", "/wake_up"), ("/unload", "/load")]:
        assert server.http.post(stop).is_success
        kill_worker(server)
        refusal(server.post(COMPLETIONS, prompt="Hi"), 503)
        assert server.http.post(resume, json={"model": str(tiny_model)}).is_success
        assert server.text("Hi") == text
