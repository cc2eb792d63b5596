"""The three models of a retrieval application, and its requests."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from http.client import HTTPConnection, HTTPResponse
from pathlib import Path
from random import Random
from typing import Any

MODELS = {
    "chat": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "embedder": "sentence-transformers/all-MiniLM-L6-v2",
    "reranker": "cross-encoder/ms-marco-MiniLM-L6-v2",
}
_WORDS = (Path(__file__).parents[1] / "text.txt").read_text(encoding="utf-8").split()
_PATIENCE_S = 300


def passage(random: Random, num_words: int) -> str:
    start = random.randrange(len(_WORDS) - num_words)
    return " ".join(_WORDS[start : start + num_words])


@contextmanager
def sending(port: int, path: str, body: object = None, method: str = "") -> Iterator[HTTPResponse]:
    """Yield the reply. Leaving the block closes the connection, however much has been read."""
    with closing(HTTPConnection("127.0.0.1", port, timeout=_PATIENCE_S)) as connection:
        data = None if body is None else json.dumps(body)
        connection.request(method or ("POST" if data else "GET"), path, data)
        with connection.getresponse() as response:
            yield response


def ask(port: int, path: str, **body: Any) -> Any:
    with sending(port, path, body) as response:
        if response.status != 200:
            raise RuntimeError(f"{path} gave {response.status}: {response.read()!r}")
        return json.load(response)


def answer_question(ports: Mapping[str, int], random: Random) -> None:
    """Embed a question and 8 passages, rerank those, and answer from the best two."""
    question, passages = passage(random, 12), [passage(random, 60) for _ in range(8)]
    ask(ports["embedder"], "/v1/embeddings", input=[question, *passages])
    best = ask(ports["reranker"], "/v1/rerank", query=question, documents=passages, top_n=2)
    content = "\n".join([*(each["document"]["text"] for each in best["results"]), question])
    messages = [{"role": "user", "content": content}]
    ask(ports["chat"], "/v1/chat/completions", messages=messages, max_tokens=32, ignore_eos=True)
