"""The table of endpoints that run the model. The server and the batch runner both read it."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from bedplate_server.api.backend import Backend, Services
from bedplate_server.api.bodies import Body
from bedplate_server.api.chat import ChatHandler
from bedplate_server.api.chat_fields import ChatBody
from bedplate_server.api.completions import CompletionBody, CompletionHandler
from bedplate_server.api.embeddings import EmbeddingBody, EmbeddingHandler
from bedplate_server.api.errors import ApiError
from bedplate_server.api.handler import Handler, Json
from bedplate_server.api.messages.errors import write_error as write_messages_error
from bedplate_server.api.messages.fields import MessagesBody
from bedplate_server.api.messages.handlers import CountHandler, MessageHandler
from bedplate_server.api.responses.handlers import (
    InputTokensHandler,
    ResponseHandler,
    delete_response,
    get_response,
)
from bedplate_server.api.responses.request import ResponseBody
from bedplate_server.api.scoring import (
    ClassifyBody,
    ClassifyHandler,
    RerankBody,
    RerankHandler,
    ScoreBody,
    ScoreHandler,
)
from bedplate_server.api.tokens import (
    DetokenizeBody,
    DetokenizeHandler,
    TokenizeBody,
    TokenizeHandler,
)

COMPLETIONS = "/v1/completions"
CHAT = "/v1/chat/completions"
EMBEDDINGS = "/v1/embeddings"
MESSAGES = "/v1/messages"
RESPONSES = "/v1/responses"


@dataclass(frozen=True)
class Route:
    """A GET or DELETE route that belongs to an endpoint. Only the server offers it."""

    method: Literal["GET", "DELETE"]
    path: str
    summary: str
    reply: Callable[[Services, Mapping[str, str]], Awaitable[Json]]
    """Called with the query and path parameters, such as `response_id`, in one mapping."""


@dataclass(frozen=True)
class Endpoint:
    """A POST route: its request model, its handler and its error format."""

    summary: str
    body: type[Body]
    handler: Callable[[Backend, Any, Mapping[str, Any]], Handler]
    """Makes the handler from the backend, the validated body and default sampling parameters."""
    write_error: Callable[[ApiError], Json] = ApiError.as_json
    """Formats any error on this path, or on a path under it."""
    routes: Sequence[Route] = ()
    task: str = "generate"
    """Which of several models answers a request that names none."""


ENDPOINTS = {
    COMPLETIONS: Endpoint("Continue a text", CompletionBody, CompletionHandler),
    CHAT: Endpoint("Answer a conversation", ChatBody, ChatHandler),
    RESPONSES: Endpoint(
        "Answer a conversation of items",
        ResponseBody,
        ResponseHandler,
        routes=[
            Route("GET", RESPONSES + "/{response_id}", "Read a stored response", get_response),
            Route("DELETE", RESPONSES + "/{response_id}", "Delete a response", delete_response),
        ],
    ),
    f"{RESPONSES}/input_tokens": Endpoint(
        "Count the tokens of a conversation of items",
        ResponseBody,
        lambda backend, body, _: InputTokensHandler(backend, body),
    ),
    MESSAGES: Endpoint(
        "Answer a conversation in Anthropic's format",
        MessagesBody,
        MessageHandler,
        write_messages_error,
    ),
    f"{MESSAGES}/count_tokens": Endpoint(
        "Count a conversation's tokens in Anthropic's format",
        MessagesBody,
        lambda backend, body, _: CountHandler(backend, body),
        write_messages_error,
    ),
    EMBEDDINGS: Endpoint(
        "Turn texts into vectors",
        EmbeddingBody,
        lambda backend, body, _: EmbeddingHandler(backend, body),
        task="embed",
    ),
    # Cohere's newer clients use the second, and vLLM's and llama.cpp's also the third.
    **dict.fromkeys(
        ("/v1/rerank", "/v2/rerank", "/rerank"),
        Endpoint(
            "Order documents by their relevance to a query",
            RerankBody,
            lambda backend, body, _: RerankHandler(backend, body),
            task="score",
        ),
    ),
    "/score": Endpoint(
        "Score pairs of texts",
        ScoreBody,
        lambda backend, body, _: ScoreHandler(backend, body),
        task="score",
    ),
    "/classify": Endpoint(
        "Give each text a label",
        ClassifyBody,
        lambda backend, body, _: ClassifyHandler(backend, body),
        task="classify",
    ),
}
SERVER_ENDPOINTS = {
    "/tokenize": Endpoint(
        "Text to token ids", TokenizeBody, lambda backend, body, _: TokenizeHandler(backend, body)
    ),
    "/detokenize": Endpoint(
        "Token ids to text",
        DetokenizeBody,
        lambda backend, body, _: DetokenizeHandler(backend, body),
    ),
}
"""Those that a batch does not have."""


def write_error(path: str, error: ApiError) -> Json:
    """Return an error in the format of the API that `path` belongs to. The default is OpenAI's."""
    for start, endpoint in ENDPOINTS.items():
        if f"{path}/".startswith(f"{start}/"):
            return endpoint.write_error(error)
    return error.as_json()
