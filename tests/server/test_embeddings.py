import json

import openai
import pytest

from bedplate import Engine
from server.serving import CHAT, COMPLETIONS, HI, NAME, Puppeteer, Server, refusal

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
ROUTE = "/v1/embeddings"
TEXTS = ["Hi", "A longer text, with an owl: 🦉", ""]


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("encoder"), MODEL) as server:
        yield server


@pytest.fixture(scope="module")
def library():
    with Engine(MODEL) as engine:
        yield engine


@pytest.mark.parametrize("encoding", [{}, {"encoding_format": "float"}])
def test_floats_and_base64_are_the_engines_vectors(encoder, library, encoding):
    """By default the client asks for base64, and decodes it."""
    prompts = library.embedding_prompts(TEXTS)
    for given in (TEXTS, prompts):
        reply = encoder.client.embeddings.create(model=NAME, input=given, **encoding)
        openai.types.CreateEmbeddingResponse.model_validate(reply.to_dict())
        assert [each.embedding for each in reply.data] == library.embed(TEXTS).tolist()
        assert reply.usage.prompt_tokens == sum(map(len, prompts))
    assert isinstance(
        encoder.post(ROUTE, input="Hi", encoding_format="base64").json()["data"][0]["embedding"],
        str,
    )


def test_fewer_dimensions_are_normalised_again(encoder, library):
    (found,) = encoder.client.embeddings.create(model=NAME, input="Hi", dimensions=64).data
    start = library.embed("Hi")[0, :64]
    assert found.embedding == pytest.approx((start / start.norm()).tolist(), abs=1e-6)


def test_truncation_must_be_asked_for(encoder):
    error = refusal(encoder.post(ROUTE, input="a " * 300))
    assert (error["code"], error["param"]) == ("context_length_exceeded", "input")
    assert error["message"].startswith("This model's maximum context length is 256 tokens.")
    assert "truncated" in error["message"]
    reply = encoder.post(ROUTE, input="a " * 300, truncate_prompt_tokens=-1, dimensions=384)
    assert reply.json()["usage"]["total_tokens"] == 256


@pytest.mark.parametrize(("length", "num_words"), [(3, 1), (5, 3), (256, 254), (9000, 254)])
def test_truncation_keeps_the_start_and_the_special_tokens(encoder, library, length, num_words):
    words = ["one", "two", "three", "four"] * 80
    body = {"input": " ".join(words), "truncate_prompt_tokens": length, "cache_salt": "ann"}
    (found,) = encoder.post(ROUTE, **body).json()["data"]
    assert [found["embedding"]] == library.embed(" ".join(words[:num_words])).tolist()


@pytest.mark.parametrize(
    "mistake",
    [
        *({"input": bad} for bad in ([], [[]], [-1], {}, ["a"] * 2049, None)),
        *({"dimensions": bad} for bad in (0, 385)),
        {"prompt_name": "nobody's"},
        {"encoding_format": "hex"},
        *({"truncate_prompt_tokens": bad} for bad in (0, -2, 2, True)),
        {"truncation_side": "left"},
        {"cache_salt": ""},
    ],
    ids=lambda value: str(value)[:30],
)
def test_mistakes(encoder, mistake):
    assert [refusal(encoder.post(ROUTE, **{"input": "Hi", **mistake}))["param"]] == list(mistake)


def test_each_model_refuses_the_others_task(encoder, server):
    assert encoder.client.models.retrieve(NAME).tasks == ["embed"]
    assert "cannot generate" in encoder.refuse(COMPLETIONS, prompt="Hi")["message"]
    assert "cannot generate" in encoder.refuse(CHAT, messages=HI)["message"]
    assert "cannot embed" in refusal(server.post(ROUTE, input="Hi"))["message"]


def test_a_batch_of_embeddings(library, tmp_path):
    lines = [{"input": TEXTS[0]}, {"url": ROUTE, "body": {"input": TEXTS[1]}}]
    (tmp_path / "in").write_text("\n".join(map(json.dumps, lines)))
    with Puppeteer(
        tmp_path, "batch", MODEL, "-i", tmp_path / "in", "-o", tmp_path / "out"
    ) as child:
        assert child.finish() == 0
    bodies = [
        json.loads(line)["response"]["body"] for line in (tmp_path / "out").read_text().splitlines()
    ]
    assert [body["data"][0]["embedding"] for body in bodies] == library.embed(TEXTS[:2]).tolist()
