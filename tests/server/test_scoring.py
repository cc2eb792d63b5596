"""Reranking, scoring and classifying over HTTP, with a real cross-encoder."""

import math
import re

import pytest

from bedplate import Engine
from server.serving import NAME, Server, refusal

MODEL = "cross-encoder/ms-marco-MiniLM-L6-v2"
QUERY = "What do pandas eat?"
TEXTS = ["Taxes are due in April.", "The giant panda eats bamboo.", "Pandas live in China."]


@pytest.fixture(scope="module")
def reranker(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("reranker"), MODEL) as server:
        yield server


@pytest.fixture(scope="module")
def library():
    with Engine(MODEL) as engine:
        yield engine


@pytest.mark.parametrize("route", ["/v1/rerank", "/v2/rerank", "/rerank"])
def test_documents_come_back_by_falling_relevance(reranker, library, route):
    documents = [TEXTS[0], {"text": TEXTS[1]}, TEXTS[2]]
    reply = reranker.post(route, model=NAME, query=QUERY, documents=documents, top_n=2).json()
    assert [(x["index"], x["document"]["text"]) for x in reply["results"]] == [*enumerate(TEXTS)][
        1:
    ]
    expected = [1 / (1 + math.exp(-logit)) for logit in library.score(QUERY, TEXTS[1:])]
    assert [x["relevance_score"] for x in reply["results"]] == pytest.approx(expected)
    tokens = sum(x.num_tokens for x in library.classify(TEXTS, query=QUERY))
    assert reply["usage"]["total_tokens"] == tokens
    bare = reranker.post(route, query=QUERY, documents=TEXTS, return_documents=False).json()
    assert [sorted(x) for x in bare["results"]] == [["index", "relevance_score"]] * 3


def test_pairs_get_the_models_own_scores(reranker, library):
    def scores(**body):
        return [each["score"] for each in reranker.post("/score", **body).json()["data"]]

    assert scores(text_1=QUERY, text_2=TEXTS) == library.score(QUERY, TEXTS)
    crossed = [*library.score(QUERY, TEXTS[0]), *library.score("Taxes?", TEXTS[1])]
    assert scores(text_1=[QUERY, "Taxes?"], text_2=TEXTS[:2]) == crossed


def test_classifying(reranker, library):
    (found,), (expected,) = (
        reranker.post("/classify", input="Hi").json()["data"],
        library.classify("Hi"),
    )
    probabilities = [expected.probabilities["LABEL_0"]]
    assert found == {"index": 0, "label": "LABEL_0", "probs": probabilities, "num_classes": 1}


def test_a_long_document_is_refused_unless_truncation_is_asked_for(reranker):
    body = {"query": QUERY, "documents": ["a", "b " * 600]}
    error = refusal(reranker.post("/v1/rerank", **body))
    assert (error["code"], error["param"]) == ("context_length_exceeded", "documents")
    assert "index 1" in error["message"]
    assert reranker.post("/v1/rerank", **body, truncate_prompt_tokens=-1).status_code == 200


@pytest.mark.parametrize("queries", ["abc", "abb"])
def test_a_long_pair_is_named_by_its_place_in_the_request(reranker, queries):
    error = refusal(reranker.post("/score", text_1=[*queries], text_2=["x", "y", "z " * 600]))
    assert re.findall(r"index \d+", error["message"]) == ["index 2"]


@pytest.mark.parametrize(
    ("route", "body", "param"),
    [
        ("/v1/rerank", {"query": "a", "documents": []}, "documents"),
        ("/v1/rerank", {"query": "a", "documents": ["b"], "top_n": -1}, "top_n"),
        ("/v1/rerank", {"documents": ["b"]}, "query"),
        ("/score", {"text_1": ["a", "b"], "text_2": ["c"] * 3}, "text_1"),
        ("/v1/rerank", {"query": "a " * 600, "documents": ["b"]}, "query"),
        ("/score", {"text_1": "a " * 600, "text_2": "b"}, "text_1"),
        ("/score", {"text_1": "a", "text_2": []}, "text_2"),
        ("/score", {"text_1": ["a", 7], "text_2": "b"}, "text_1[1]"),
        ("/v1/rerank", {"query": "a", "documents": ["b", {"text": 7}]}, "documents[1].text"),
        ("/classify", {"input": [30522]}, "input"),
        ("/v1/embeddings", {"input": "a"}, "model"),
    ],
)
def test_mistakes(reranker, route, body, param):
    assert refusal(reranker.post(route, **body))["param"] == param


def test_a_language_model_refuses_them(server):
    assert "cannot score" in refusal(server.post("/score", text_1="a", text_2="b"))["message"]
    assert "cannot classify" in refusal(server.post("/classify", input="a"))["message"]
