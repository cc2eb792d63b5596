"""Another package adds routes, middleware and a logits processor, inside the server's guards."""

import json
import re
from pathlib import Path

import httpx2
import pytest

from bedplate.cli.app import execute
from server.serving import CHAT, COMPLETIONS, HI, Puppeteer, Server, refusal
from support.marks import slow

PAGE = (Path(__file__).parents[2] / "docs" / "extending.md").read_text(encoding="utf-8")
MORE = """

from bedplate import RequestError
from bedplate.plugin import Manifest, hookimpl

manifest = Manifest(contract=1)


@hookimpl
def bedplate_logits_processor(params):
    if (token := params.extra.get("acme")) is None:
        return None
    if token == "bad":
        raise RequestError("acme wants a token id.", "extra")
    token += 0

    def force(generated, logits):
        logits[token] = 1e9

    return force


def reading(app):
    async def read_all(scope, receive, send):
        while scope["path"] == "/read" and (await receive()).get("more_body"):
            pass
        await app(scope, receive, send)

    return read_all


def extend_more(server):
    extend(server)
    server.add_middleware(reading)


def take_health(server):
    server.post("/health", Question, None)


async def never_runs(server):
    server.add_middleware(NeedsTeam)


def misbuilds(server):
    server.add_middleware(NeedsTeam, unknown=1)
"""
KEY, TEAM = {"authorization": "Bearer k"}, {"x-team": "a"}
FLAGS = ("--kv-cache-memory-bytes", "2MiB", "--max-model-len", "256")


def install(folder, function="extend_more"):
    (folder / "acme.py").write_text(re.search(r"(?s)```python\n(.*?)```", PAGE)[1] + MORE)
    (info := folder / "acme-1.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: acme\nVersion: 1\n")
    entries = f"[bedplate.plugins]\nacme = acme\n[bedplate.server]\nacme = acme:{function}\n"
    (info / "entry_points.txt").write_text(entries)
    return folder


@pytest.fixture(scope="module")
def client(tmp_path_factory, tiny_model):
    folder = install(tmp_path_factory.mktemp("extended"))
    with (
        Server(folder, tiny_model, *FLAGS, "--api-key", "k", key="k") as server,
        httpx2.Client(base_url=server.url, trust_env=False, timeout=60) as client,
    ):
        yield client


def test_routes_work(client):
    body = {"prompt": "Hi", "temperature": 0, "logprobs": 0}
    plain = client.post(COMPLETIONS, headers=KEY, json=body)
    (token,) = client.post("/acme/next", headers=KEY | TEAM, json={"text": "Hi"}).json()["data"]
    spelt = client.post("/detokenize", headers=KEY, json={"tokens": [token]}).json()["prompt"]
    assert plain.json()["choices"][0]["logprobs"]["tokens"][0] == spelt
    assert client.get("/acme/context/size", headers=KEY | TEAM).json() == {"size": 256}
    paths = client.get("/openapi.json", headers=KEY).json()["paths"]
    assert paths["/acme/next"]["post"]["summary"] == "Guess the next token."


def test_the_guards_come_first(client):
    def post(headers, **keywords):
        return client.post("/acme/next", headers=headers, **keywords or {"json": {"text": "Hi"}})

    assert refusal(post(TEAM), 401)["code"] == "invalid_api_key"
    assert (
        refusal(post(KEY | {"origin": "http://localhost:1"}), 403)["code"] == "origin_not_allowed"
    )
    assert "x-team" in refusal(post(KEY), 403)["message"]
    assert refusal(post(KEY | TEAM, json={"txet": "Hi"}))["param"] == "txet"
    assert refusal(post(KEY | TEAM, json={"text": "x" * 999}))["code"] == "context_length_exceeded"
    assert refusal(client.post("/read", headers=KEY, content=bytes(17 << 20)), 413)


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (COMPLETIONS, {"prompt": "Hi", "max_tokens": 3}),
        (CHAT, {"messages": HI, "max_tokens": 3}),
        ("/v1/responses", {"input": "Hi", "max_output_tokens": 3}),
        ("/v1/messages", {"model": "served", "messages": HI, "max_tokens": 3}),
    ],
)
def test_a_processor_is_addressed_on_every_api(client, path, body):
    def post(extra):
        return client.post(path, headers=KEY, json={**body, "extra": extra})

    (token,) = client.post("/tokenize", headers=KEY, json={"prompt": "Z"}).json()["tokens"]
    assert '"ZZZ"' in post({"acme": token}).text
    for extra, status, words in [
        ({"acme": "bad"}, 400, "wants a token id"),
        ({"acme": []}, 500, "'acme' failed in bedplate_logits_processor"),
        ({"acne": 1}, 400, "Did you mean 'acme'"),
        ({"x" * 999: 1}, 400, f"'{'x' * 100}', but"),
        ({"structured": {"regex": "a"}}, 400, "cannot address"),
        ([1], 400, "should be an object"),
    ]:
        reply = post(extra)
        assert (reply.status_code, words in reply.text) == (status, True), reply.text


def test_a_batch_addresses_a_processor(tmp_path, tiny_model, monkeypatch):
    monkeypatch.syspath_prepend(install(tmp_path))
    line = {"prompt": "Hi", "max_tokens": 2, "logprobs": 0, "extra": {"acme": 60}}
    (tmp_path / "in.jsonl").write_text(json.dumps(line))
    files = ["-i", str(tmp_path / "in.jsonl"), "-o", str(tmp_path / "out.jsonl")]
    assert not execute(["batch", str(tiny_model), *files, *FLAGS])
    assert '"ZZ"' in (tmp_path / "out.jsonl").read_text()


@pytest.mark.parametrize(
    ("function", "words"),
    [("take_health", "'/health' is taken"), ("never_runs", "async"), slow("misbuilds", "unknown")],
)
def test_an_extension_that_fails_stops_the_start(tmp_path, tiny_model, function, words):
    with Puppeteer(install(tmp_path, function), "serve", tiny_model, "--port", 0, *FLAGS) as run:
        assert run.finish() == 1
    assert re.search(f"'acme' failed to extend the server.*{words}", run.log)
    assert "Traceback" not in run.log
