"""The endpoints that run the model, which the server and the batch runner both offer."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from bedplate_server.api.answer import Answer, Json
from bedplate_server.api.backend import Backend
from bedplate_server.api.bodies import Body
from bedplate_server.api.chat import ChatAnswer
from bedplate_server.api.chat_fields import ChatBody
from bedplate_server.api.completions import CompletionAnswer, CompletionBody
from bedplate_server.api.embeddings import EmbeddingAnswer, EmbeddingBody
from bedplate_server.api.errors import ApiError
from bedplate_server.api.messages.answers import CountAnswer, MessageAnswer
from bedplate_server.api.messages.errors import write_error as write_messages_error
from bedplate_server.api.messages.fields import MessagesBody
from bedplate_server.api.responses.answer import (
    InputTokensAnswer,
    ResponseAnswer,
    delete_response,
    get_response,
)
from bedplate_server.api.responses.request import ResponseBody

COMPLETIONS = "/v1/completions"
CHAT = "/v1/chat/completions"
EMBEDDINGS = "/v1/embeddings"
MESSAGES = "/v1/messages"
RESPONSES = "/v1/responses"


@dataclass(frozen=True)
class Route:
    """A route without a body, which only the server offers."""

    method: Literal["GET", "DELETE"]
    path: str
    summary: str
    reply: Callable[[Backend, Mapping[str, str]], Awaitable[Json]]
    """Takes the query's parameters and the path's, such as `{response_id}`, by name."""


@dataclass(frozen=True)
class Endpoint:
    """A POST route."""

    summary: str
    body: type[Body]
    answer: Callable[[Backend, Any, Mapping[str, Any]], Answer]
    """Takes a `body`, and defaults for its sampling parameters."""
    write_error: Callable[[ApiError], Json] = ApiError.as_json
    """Gives the body of any refusal on this path, or on one under it."""
    routes: Sequence[Route] = ()


ENDPOINTS = {
    COMPLETIONS: Endpoint("Continue a text", CompletionBody, CompletionAnswer),
    CHAT: Endpoint("Answer a conversation", ChatBody, ChatAnswer),
    RESPONSES: Endpoint(
        "Answer a conversation of items",
        ResponseBody,
        ResponseAnswer,
        routes=[
            Route("GET", RESPONSES + "/{response_id}", "Read a stored response", get_response),
            Route("DELETE", RESPONSES + "/{response_id}", "Delete a response", delete_response),
        ],
    ),
    f"{RESPONSES}/input_tokens": Endpoint(
        "Count the tokens of a conversation of items",
        ResponseBody,
        lambda backend, body, _: InputTokensAnswer(backend, body),
    ),
    MESSAGES: Endpoint(
        "Answer a conversation in Anthropic's format",
        MessagesBody,
        MessageAnswer,
        write_messages_error,
    ),
    f"{MESSAGES}/count_tokens": Endpoint(
        "Count a conversation's tokens in Anthropic's format",
        MessagesBody,
        lambda backend, body, _: CountAnswer(backend, body),
        write_messages_error,
    ),
    EMBEDDINGS: Endpoint(
        "Turn texts into vectors",
        EmbeddingBody,
        lambda backend, body, _: EmbeddingAnswer(backend, body),
    ),
}


def write_error(path: str, error: ApiError) -> Json:
    """Return an error in the shape of the API that `path` belongs to. The default is OpenAI's."""
    for start, endpoint in ENDPOINTS.items():
        if f"{path}/".startswith(f"{start}/"):
            return endpoint.write_error(error)
    return error.as_json()
