"""The request bodies and handlers of rerankers and classifiers."""

from __future__ import annotations

import re
import secrets
import time
from collections.abc import Sequence
from itertools import groupby
from typing import Annotated, Any, ClassVar

from pydantic import BeforeValidator, Field, SkipValidation

from bedplate import Classification, RequestError
from bedplate_server.api.backend import Backend
from bedplate_server.api.bodies import Body, Priority
from bedplate_server.api.completions import MAX_PROMPTS, split_prompts
from bedplate_server.api.errors import ApiError, renaming_params, wording_overflow
from bedplate_server.api.handler import Json
from bedplate_server.api.record import current_record
from bedplate_server.api.truncation import TruncationLength


class _ScoringBody(Body):
    IGNORED = frozenset({"request_id", "user", "cache_salt"})
    UNSUPPORTED: ClassVar[dict[str, tuple[Any, ...]]] = {
        "max_chunks_per_doc": (1,),
        "max_tokens_per_doc": (),
        "rank_fields": (["text"],),
        "use_activation": (True,),
    }

    model: str | None = None
    priority: Priority = None
    truncate_prompt_tokens: TruncationLength | None = None


class Document(Body):
    """A text to rank, as an object."""

    text: str


# Unions would report only their first form's error, under a name such as `text_2.str`.
_Document = Annotated[
    Document,
    BeforeValidator(
        lambda x: {"text": x} if isinstance(x, str) else x, json_schema_input_type=str | Document
    ),
]
_Texts = Annotated[
    list[str],
    Field(min_length=1, max_length=MAX_PROMPTS),
    BeforeValidator(
        lambda x: [x] if isinstance(x, str) else x, json_schema_input_type=str | list[str]
    ),
]


class RerankBody(_ScoringBody):
    """A request to order documents by their relevance, in Cohere's and Jina's form."""

    query: str
    documents: Annotated[list[_Document], Field(min_length=1, max_length=MAX_PROMPTS)]
    top_n: Annotated[int, Field(ge=0)] = 0
    return_documents: bool = True


class ScoreBody(_ScoringBody):
    """A request to score pairs: one query with each document, or each with its own."""

    text_1: _Texts
    text_2: _Texts


class ClassifyBody(_ScoringBody):
    """A request to classify one or more inputs."""

    input: SkipValidation[str | list[str] | list[int] | list[list[int]]]


class _ScoringHandler:
    """Base of the handlers that classify inputs, each of which may follow a query."""

    _QUERY_FIELD: ClassVar[str] = "query"

    def __init__(
        self, backend: Backend, body: _ScoringBody, field: str, pairs: Sequence[tuple[Any, Any]]
    ) -> None:
        self._backend, self._field, self._pairs = backend, field, pairs
        self._model = backend.find_model(body.model)
        self._name = body.model or self._model.names[0]
        self._truncate = body.truncate_prompt_tokens == -1 or body.truncate_prompt_tokens or False
        self.num_sequences = len(pairs)
        if pairs[0][0] is not None and "score" not in self._model.tasks:
            raise ApiError(
                "This model cannot score: that takes a classifier with one label. Serve a "
                "reranker, such as cross-encoder/ms-marco-MiniLM-L6-v2.",
                "model",
            )

    async def _classify(self) -> list[Classification]:
        names = {
            "inputs": self._field,
            "query": self._QUERY_FIELD,
            "truncate": "truncate_prompt_tokens",
        }
        results: list[Classification] = []
        with renaming_params(names), wording_overflow(self._model.max_model_len):
            for query, pairs in groupby(self._pairs, key=lambda pair: pair[0]):
                inputs = [given for _, given in pairs]
                engine = self._backend.engine
                try:
                    results += await engine.classify(inputs, query=query, truncate=self._truncate)
                except RequestError as error:
                    if len(inputs) < len(self._pairs) and error.param in ("inputs", "query"):
                        _renumber(error, len(results))
                    raise
        self._backend.check_unchanged(self._model)
        return results

    def _reply(self, kind: str, results: Sequence[Classification], /, **content: Any) -> Json:
        tokens = current_record().prompt_tokens = sum(result.num_tokens for result in results)
        return {
            "id": f"{kind}-{secrets.token_hex(12)}",
            "object": "list",
            "created": int(time.time()),
            "model": self._name,
            **content,
            "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
        }


def _renumber(error: RequestError, first: int) -> None:
    """Make an error about the pairs from `first` on give its index in the whole request."""
    named = re.match(r"Input at index (\d+): ", str(error))
    index, start = (first + int(named[1]), named.end()) if named else (first, 0)
    error.args = (f"Input at index {index}: {str(error)[start:]}",)


class RerankHandler(_ScoringHandler):
    """Returns the documents by falling relevance, which is a probability whatever the model."""

    def __init__(self, backend: Backend, body: RerankBody) -> None:
        self._texts = [each.text for each in body.documents]
        super().__init__(backend, body, "documents", [(body.query, x) for x in self._texts])
        self._body = body

    async def respond(self) -> Json:
        results = await self._classify()
        order = sorted(range(len(results)), key=lambda index: -results[index].logits[0])
        ranked = [
            {"index": index, "relevance_score": results[index].probabilities[results[index].label]}
            | ({"document": {"text": self._texts[index]}} if self._body.return_documents else {})
            for index in order[: self._body.top_n or None]
        ]
        return self._reply("rerank", results, results=ranked)


class ScoreHandler(_ScoringHandler):
    """Returns the model's own score for each pair."""

    _QUERY_FIELD = "text_1"

    def __init__(self, backend: Backend, body: ScoreBody) -> None:
        queries, texts = body.text_1, body.text_2
        if len(queries) not in (1, len(texts)):
            raise ApiError(
                f"text_1 has {len(queries)} texts, and text_2 has {len(texts)}. Send one, or as "
                "many.",
                "text_1",
            )
        pairs = list(zip(queries * (len(texts) // len(queries)), texts, strict=True))
        super().__init__(backend, body, "text_2", pairs)

    async def respond(self) -> Json:
        results = await self._classify()
        data = [{"object": "score", "index": n, "score": x.score} for n, x in enumerate(results)]
        return self._reply("score", results, data=data)


class ClassifyHandler(_ScoringHandler):
    """Returns each input's likeliest label, and the probabilities of all."""

    def __init__(self, backend: Backend, body: ClassifyBody) -> None:
        inputs = split_prompts(body.input, "input")
        super().__init__(backend, body, "input", [(None, each) for each in inputs])

    async def respond(self) -> Json:
        results = await self._classify()
        data = [
            {
                "index": index,
                "label": result.label,
                "probs": list(result.probabilities.values()),
                "num_classes": len(result.logits),
            }
            for index, result in enumerate(results)
        ]
        return self._reply("classify", results, data=data)
