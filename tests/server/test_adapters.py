import json

import pytest

from bedplate import Engine, SamplingParams
from server.conftest import FLAGS
from server.serving import CHAT, HI, NAME, Server, refusal
from support.adapters import make_adapter
from support.simulated import bedplate

LOAD, UNLOAD = "/v1/load_lora_adapter", "/v1/unload_lora_adapter"


@pytest.fixture(scope="module")
def adapters(tiny_model, tmp_path_factory):
    root = tmp_path_factory.mktemp("adapters")
    return {x: make_adapter(tiny_model, root / x, seed=n, strength=1) for n, x in enumerate("ab")}


@pytest.fixture(scope="module")
def answers(tiny_model, adapters):
    with Engine(tiny_model, adapters=adapters) as engine:
        params = [SamplingParams(max_tokens=8, temperature=0, adapter=x) for x in ("a", "b", None)]
        texts = [output.text for output in engine.chat([HI] * 3, params)]
    assert len(set(texts)) == 3
    return dict(zip(("a", "b", NAME), texts, strict=True))


def test_an_adapter_is_a_model_name(tiny_model, adapters, answers, tmp_path):
    flags = (*FLAGS, "--enable-admin", "--adapter", f"a={adapters['a']}")
    with Server(tmp_path, tiny_model, *flags) as server:

        def post(path, **body):
            return server.http.post(path, json=body)

        def check(name, expected):
            common = {"model": name, "temperature": 0}
            chat = post(CHAT, messages=HI, max_tokens=8, **common).json()
            assert (chat["model"], chat["choices"][0]["message"]["content"]) == (name, expected)
            message = post("/v1/messages", messages=HI, max_tokens=8, **common).json()
            assert message["content"][0]["text"] == expected
            response = post("/v1/responses", input="Hi", max_output_tokens=8, **common).json()
            assert response["output"][0]["content"][0]["text"] == expected

        b = {"lora_name": "b", "lora_path": str(adapters["b"])}
        assert post(LOAD, **b).status_code == 200
        cards = server.http.get("/v1/models").json()["data"]
        assert [(x["id"], x["parent"]) for x in cards] == [(NAME, None), ("a", NAME), ("b", NAME)]
        for name, expected in answers.items():
            check(name, expected)
        assert "load_inplace" in refusal(post(LOAD, **b | {"lora_name": "a"}))["message"]
        assert "name of the model" in refusal(post(LOAD, **b | {"lora_name": NAME}))["message"]
        missing = {"lora_name": "c", "lora_path": str(tmp_path)}
        assert "adapter_config.json" in refusal(post(LOAD, **missing))["message"]
        assert post(LOAD, **b | {"lora_name": "a", "load_inplace": True}).status_code == 200
        check("a", answers["b"])
        assert post(UNLOAD, lora_name="a").status_code == 200
        refusal(post(UNLOAD, lora_name="a"), 404)
        refusal(post(CHAT, model="a", messages=HI), 404)
        assert "Traceback" not in server.log


def test_only_an_admin_loads_adapters(server):
    refusal(server.http.post(LOAD, json={"lora_name": "a", "lora_path": "."}), 404)


def test_run_answers_with_its_adapter(tiny_model, adapters, answers):
    flags = "--max-tokens", 8, "--temperature", 0, "--adapter", adapters["b"]
    assert bedplate("run", tiny_model, "Hi", *flags).stdout == answers["b"] + "\n"
    twice = bedplate("run", tiny_model, "Hi", *flags, "--adapter", f"a={adapters['a']}")
    assert "--adapter once" in twice.stderr


def test_a_batch_does_not_resume_with_another_adapter(tiny_model, adapters, answers, tmp_path):
    body = {"model": "x", "messages": HI, "max_tokens": 8, "temperature": 0}
    line = {"custom_id": "1", "method": "POST", "url": CHAT, "body": body}
    (tmp_path / "in").write_text(json.dumps(line))
    command = "batch", tiny_model, "-i", tmp_path / "in", "--output", tmp_path / "out", "--adapter"
    assert bedplate(*command, f"x={adapters['a']}").returncode == 0
    reply = json.loads((tmp_path / "out").read_text())["response"]["body"]
    assert reply["choices"][0]["message"]["content"] == answers["a"]
    assert "made with --adapter" in bedplate(*command, f"x={adapters['b']}", "--resume").stderr
