"""Several models on one port: routing, shared settings, memory, sleeps and failures."""

import json
import shutil
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from bedplate import Engine, SamplingParams
from bedplate_server.hosting.memory import CacheShare
from server.serving import CHAT, COMPLETIONS, HI, Puppeteer, Server, refusal, wait_for
from support.adapters import make_adapter
from support.checkpoints import make_checkpoint

GREEDY = {"prompt": "Hi", "temperature": 0, "max_tokens": 8, "ignore_eos": True}
EMBEDDINGS = "/v1/embeddings"


@pytest.fixture(scope="module")
def folder(tmp_path_factory, tiny_model):
    folder = tmp_path_factory.mktemp("several")
    shutil.copytree(tiny_model, folder / "chat")
    make_checkpoint(folder / "other", "qwen3")
    make_checkpoint(folder / "embedder", "bert")
    make_checkpoint(
        folder / "reranker", "bert", kind="AutoModelForSequenceClassification", num_labels=1
    )
    return folder


def config(folder, text):
    (folder / "server.yaml").write_text(text)
    return "--config", folder / "server.yaml"


@pytest.fixture(scope="module")
def several(folder, tmp_path_factory):
    flags = config(
        folder,
        """
        settings: {max_model_len: 1024, speculative: ngram}
        models:
          - chat
          - {model: embedder, idle_sleep: 0.2}
          - {model: reranker, lazy: true}
          - {model: ./missing, names: missing}
          - {model: other, options: {cpu.thread: 1}}
        """,
    )
    with Server(tmp_path_factory.mktemp("server"), None, *flags) as server:
        yield server
        assert "Traceback" not in server.log


def text_of(server, model, **fields):
    reply = server.post(COMPLETIONS, model=model, **GREEDY | fields)
    assert reply.is_success, reply.text
    return reply.json()["choices"][0]["text"]


def test_a_lazy_model_is_listed_and_loads_for_its_first_request(several):
    assert several.states()["reranker"] == "unloaded"
    assert several.post("/v1/rerank", query="a", documents=["b"]).json()["model"] == "reranker"
    assert several.states()["reranker"] == "ready"


def test_each_model_answers_as_it_would_alone_with_the_settings_that_suit_it(several, folder):
    with Engine(folder / "chat") as chat, Engine(folder / "embedder") as embedder:
        params = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True)
        assert text_of(several, "chat") == chat.generate("Hi", params)[0].text
        [vector] = several.post(EMBEDDINGS, model="embedder", input="Hi").json()["data"]
        assert vector["embedding"] == embedder.embed("Hi")[0].tolist()
        contexts = {each.id: each.max_model_len for each in several.client.models.list()}
        assert (contexts["chat"], contexts["embedder"]) == (1024, embedder.plan.max_model_len)
    assert "speculative" not in several.log


def test_a_wrong_name_or_task_says_what_is_served(several):
    error = refusal(several.post(EMBEDDINGS, model="ada", input="Hi"), 404)
    assert "Ask for 'embedder'," in error["message"]
    assert "cannot generate" in several.refuse(CHAT, model="embedder", messages=HI)["message"]


def test_requests_wait_for_an_idle_model_to_wake(several):
    def embed(_):
        return several.post(EMBEDDINGS, input="Hi").json()["data"]

    first = embed(0)
    wait_for(lambda: several.states()["embedder"] == "asleep")
    assert several.metrics(model_name="embedder", state="asleep")["model_state"] == 1
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(embed, range(8))) == [first] * 8


def test_a_model_that_cannot_load_harms_no_other(several):
    assert "missing" in refusal(several.post(CHAT, model="missing", messages=HI), 503)["message"]
    message = refusal(several.post(CHAT, model="other", messages=HI), 503)["message"]
    assert (
        "server.yaml, line 8: Unknown option 'cpu.thread'. Did you mean 'cpu.threads'?" in message
    )
    assert several.metrics(model_name="missing", kind="load")["model_failures_total"] >= 1
    assert several.states()["missing"] == "failed"
    assert all(several.http.get(path).is_success for path in ("/health", "/livez", "/readyz"))
    assert text_of(several, "chat")


@pytest.mark.slow
def test_a_model_that_failed_is_tried_again(start_server, folder, tmp_path):
    server = start_server(None, folder / "chat", tmp_path / "late")
    refusal(server.post(COMPLETIONS, model=str(tmp_path / "late"), prompt="Hi"), 503)
    shutil.copytree(folder / "chat", tmp_path / "late")
    wait_for(lambda: server.post(COMPLETIONS, model=str(tmp_path / "late"), prompt="Hi").is_success)
    assert refusal(server.post(COMPLETIONS, prompt="Hi"))["param"] == "model"


@pytest.mark.slow
def test_it_exits_if_no_model_loads(tmp_path):
    with Puppeteer(tmp_path, "serve", tmp_path / "a", tmp_path / "b", "--port", 0) as server:
        assert server.finish() == 1
    assert (server.log.count("cannot load"), "Traceback" in server.log) == (2, False)


TWO_OF_THREE = """
memory: 1GiB
settings: {kv_cache_memory_bytes: 400MiB}
models: [{model: chat, names: a}, {model: chat, names: b}, {model: chat, names: c, lazy: true}]
"""


@pytest.mark.slow
def test_the_least_recently_used_idle_model_makes_room(start_server, folder):
    server = start_server(None, *config(folder, TWO_OF_THREE))
    text = text_of(server, "b")
    assert text_of(server, "a") == text_of(server, "c") == text
    assert server.states() == {"a": "ready", "b": "asleep", "c": "ready"}
    with ThreadPoolExecutor(12) as pool:
        assert set(pool.map(lambda name: text_of(server, name), "abc" * 12)) == {text}
    assert sorted(server.states().values()) == ["asleep", "ready", "ready"]


@pytest.mark.slow
def test_steady_traffic_does_not_keep_another_model_out(start_server, folder):
    server = start_server(None, *config(folder, TWO_OF_THREE), "--memory", "600MiB")
    is_done = False

    def keep_busy():
        while not is_done:
            text_of(server, "a", max_tokens=500)

    with ThreadPoolExecutor(4) as pool:
        others = [pool.submit(keep_busy) for _ in range(4)]
        try:
            wait_for(lambda: server.metrics()["num_requests_running"])
            assert text_of(server, "c")
        finally:
            is_done = True
        assert [each.result() for each in others] == [None] * 4


@pytest.mark.slow
def test_the_plan_divides_one_budget_among_the_caches(folder):
    def plan(*arguments):
        command = [sys.executable, "-m", "bedplate", "plan", *arguments]
        return subprocess.run(command, cwd=folder, capture_output=True, text=True)

    models = "chat", "other", "embedder", "--max-num-seqs", "2048"
    division = json.loads(plan(*models, "--memory", "256MiB", "--json").stdout)["devices"]["cpu"]
    chat, other, embedder = division["models"]
    assert division["all_fit"]
    assert 250 << 20 < sum(each["total_bytes"] for each in division["models"]) <= 256 << 20
    assert min(chat["cache_bytes"], other["cache_bytes"]) > 32 << 20
    assert embedder["cache_bytes"] == 0
    assert "all fit at once" in plan(*models).stdout
    refused = plan("chat", "--memory", "2MiB", "--kv-cache-memory-bytes", "4MiB")
    assert (refused.returncode, "Raise --memory" in refused.stderr) == (1, True)


@pytest.mark.slow
def test_the_admin_routes_take_a_model_and_a_sleep_by_hand_lasts(start_server, folder):
    flags = *config(folder, "models: [chat, other]"), "--enable-admin"
    server = start_server(None, *flags)
    assert refusal(server.post("/sleep"))["param"] == "model"
    assert server.post("/sleep?model=chat").json() == {"is_sleeping": True}
    refusal(server.post(COMPLETIONS, model="chat", prompt="Hi"), 503)
    assert text_of(server, "other")
    assert server.post("/wake_up?model=chat").json() == {"is_sleeping": False}
    swap = {"model": str(folder / "chat")}
    refusal(server.post("/load?model=other", **swap, served_model_name="chat"))
    assert server.post("/load?model=other", **swap, served_model_name="twin").is_success
    assert text_of(server, "twin") == text_of(server, "chat")


@pytest.mark.slow
def test_a_client_that_stops_reading_keeps_no_model_awake(start_server, folder):
    flags = *config(folder, TWO_OF_THREE), "--memory", "600MiB", "--timeout-send", 9999
    server = start_server(None, *flags)
    huge = {"model": "a", "n": 16, "max_tokens": 1000, "logprobs": 20, "stream": True}
    with server.send_and_wait(COMPLETIONS, **GREEDY | huge):
        wait_for(lambda: server.metrics(model_name="a")["generation_tokens_total"] == 16_000)
        assert text_of(server, "c")
        assert server.states()["a"] == "asleep"
        assert "model=a" not in server.log  # Its reply is still being sent.


@pytest.mark.slow
def test_a_model_that_compiles_holds_up_no_wake_and_no_shutdown(start_server, folder):
    text = "models: [{model: chat, lazy: true}, {model: embedder, idle_sleep: 0.1}]"
    server = start_server(None, *config(folder, text))
    wait_for(lambda: server.states()["embedder"] == "asleep")
    (server.folder / "compile").touch()
    with server.send_and_wait(COMPLETIONS, prompt="Hi"):
        wait_for((server.folder / "compiling").exists)
        assert server.post(EMBEDDINGS, input="Hi").is_success
    server.process.terminate()
    assert server.finish() == 0


@pytest.mark.slow
def test_a_model_that_recovers_gets_its_room_back(start_server, folder, tmp_path):
    names = "--served-model-name=chat", "--served-model-name=late"
    flags = *names, "--memory", "256MiB", "--max-num-seqs", 2048
    server = start_server(None, folder / "chat", tmp_path / "late", *flags)
    shutil.copytree(folder / "embedder", tmp_path / "late")
    wait_for(lambda: server.post(EMBEDDINGS, model="late", input="Hi").is_success)
    assert text_of(server, "chat")
    assert server.states() == {"chat": "ready", "late": "ready"}


@pytest.mark.slow
def test_an_admins_wake_keeps_to_the_budget(start_server, folder):
    flags = *config(folder, TWO_OF_THREE), "--memory", "600MiB", "--enable-admin"
    server = start_server(None, *flags)
    assert server.post("/sleep?model=b").is_success
    assert text_of(server, "a")
    assert server.post("/wake_up?model=b").is_success
    assert server.states() == {"a": "asleep", "b": "ready", "c": "unloaded"}


@pytest.mark.slow
def test_one_models_mistakes_and_limits_are_its_own(start_server, folder, tmp_path):
    text = """
    models:
      - chat
      - {model: embedder, settings: {memory_utilization: 0.05}}
      - {model: other, settings: {kv_cache_memory_bytes: 2GiB}}
    """
    (tmp_path / "acme-1.dist-info").mkdir()
    (tmp_path / "acme-1.dist-info/METADATA").write_text("Name: acme\nVersion: 1\n")
    (tmp_path / "acme-1.dist-info/entry_points.txt").write_text(
        "[bedplate.server]\nacme = builtins:id"
    )
    with Server(tmp_path, None, *config(folder, text), "--adapter", "a=./missing") as server:
        assert server.states() == {"chat": "failed", "embedder": "ready", "other": "ready"}


@pytest.mark.parametrize("expected_bytes", [1000, 1 << 30])
def test_a_load_that_was_disturbed_late_still_fits_as_its_cache_was_sized(folder, expected_bytes):
    share = CacheShare(
        budget_bytes=256 << 20, others_bytes=0, num_caches=1, expected_weights_bytes=expected_bytes
    )
    with Engine(folder / "chat", plugins=[share]) as engine:
        share.disturbances.append("another")
        found = share.footprint(engine.plan)
    assert 32 << 20 < found.total_bytes <= 256 << 20


@pytest.mark.slow
def test_a_stalled_download_holds_up_no_other_model_and_no_shutdown(folder, tmp_path):
    flags = config(folder, "models: [{model: acme/large, lazy: true}, embedder]")
    with socket.create_server(("127.0.0.1", 0)) as mute:
        variables = {
            "HF_ENDPOINT": f"http://127.0.0.1:{mute.getsockname()[1]}",
            "HF_HOME": str(tmp_path / "hub"),
            "HF_HUB_OFFLINE": "0",
            "HF_HUB_ETAG_TIMEOUT": "600",
        }
        with Server(tmp_path, None, *flags, variables=variables) as server:
            assert server.post(EMBEDDINGS, model="embedder", input="Hi").is_success
            assert server.http.get("/readyz").is_success
            assert server.states() == {"acme/large": "loading", "embedder": "ready"}
            server.process.terminate()
            assert server.finish() == 0
    assert "acme/large is still downloading" in server.log


@pytest.mark.slow
def test_failed_loads_use_up_no_restart_and_a_lost_adapter_is_named(start_server, folder, tmp_path):
    late, adapter = tmp_path / "late", make_adapter(folder / "chat", tmp_path / "adapter")
    server = start_server(None, late, folder / "chat", "--max-restarts=1", f"--adapter=a={adapter}")
    assert "The adapter 'a' is not served" in server.log
    shutil.copytree(folder / "chat", late)
    wait_for(lambda: server.post(COMPLETIONS, model=str(late), **GREEDY).is_success)
    (server.folder / "crash").touch()
    refusal(server.post(COMPLETIONS, model=str(late), **GREEDY), 503)
    (server.folder / "crash").unlink()
    assert text_of(server, str(late)) == text_of(server, str(folder / "chat"))
    assert "a" in server.states()
