"""The endpoints that generate, which the server and the batch runner both offer."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from bedplate_server.api.answer import Answer
from bedplate_server.api.backend import Backend
from bedplate_server.api.chat import ChatAnswer, ChatBody
from bedplate_server.api.completions import CompletionAnswer, CompletionBody
from bedplate_server.api.fields import GenerationBody

COMPLETIONS = "/v1/completions"
CHAT = "/v1/chat/completions"


@dataclass(frozen=True)
class Endpoint:
    body: type[GenerationBody]
    answer: Callable[[Backend, Any, Mapping[str, Any]], Answer[Any]]
    """Takes a `body`, and defaults for its sampling parameters."""


ENDPOINTS = {
    COMPLETIONS: Endpoint(CompletionBody, CompletionAnswer),
    CHAT: Endpoint(ChatBody, ChatAnswer),
}
