"""The endpoints that run the model, which the server and the batch runner both offer."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from bedplate_server.api.backend import Backend
from bedplate_server.api.bodies import Body
from bedplate_server.api.chat import ChatAnswer, ChatBody
from bedplate_server.api.completions import CompletionAnswer, CompletionBody
from bedplate_server.api.embeddings import EmbeddingAnswer, EmbeddingBody

COMPLETIONS = "/v1/completions"
CHAT = "/v1/chat/completions"
EMBEDDINGS = "/v1/embeddings"


class Whole(Protocol):
    num_sequences: int
    """The places that the request takes in the queue."""

    async def whole(self) -> dict[str, Any]:
        """Run the request, and return its reply."""


@dataclass(frozen=True)
class Endpoint:
    summary: str
    body: type[Body]
    answer: Callable[[Backend, Any, Mapping[str, Any]], Whole]
    """Takes a `body`, and defaults for its sampling parameters."""


ENDPOINTS = {
    COMPLETIONS: Endpoint("Continue a text", CompletionBody, CompletionAnswer),
    CHAT: Endpoint("Answer a conversation", ChatBody, ChatAnswer),
    EMBEDDINGS: Endpoint(
        "Turn texts into vectors",
        EmbeddingBody,
        lambda backend, body, _: EmbeddingAnswer(backend, body),
    ),
}
