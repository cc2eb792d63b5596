"""The interface of request handlers, as the HTTP server and the batch runner use it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Iterator
from contextlib import contextmanager
from typing import Any, ClassVar, Protocol

from bedplate_server.api.backend import Backend
from bedplate_server.api.errors import ApiError, renaming_params, wording_overflow

Json = dict[str, Any]


class Handler(Protocol):
    """Handles one request.

    The constructor checks what it can without the engine, and may run on a worker thread.
    """

    num_sequences: int
    """How many sequences the request counts for in the queue."""

    async def respond(self) -> Json:
        """Run the request, and return its reply."""


class GenerationHandler(ABC):
    """Base of the handlers that generate text, and can stream it as server-sent events."""

    NAMES_EVENTS: ClassVar[bool] = False
    """Whether each event has an `event:` line, which repeats the `type` of its data."""
    ENDS_WITH_DONE: ClassVar[bool] = False
    """Whether the stream ends with `data: [DONE]`."""

    num_sequences = 1

    def __init__(self, backend: Backend, model_name: str | None, *, is_streamed: bool) -> None:
        self.backend = backend
        self.model = backend.find_model(model_name)
        self.model_name = model_name or self.model.names[0]
        self.is_streamed = is_streamed
        self.field_names: dict[str, str] = {}
        """The client's names for the engine's arguments, where they differ."""

    @abstractmethod
    async def respond(self) -> Json:
        """Run the request, and return its reply."""

    @abstractmethod
    def stream(self) -> AsyncGenerator[list[Json]]:
        """Run the request, and yield its events in batches as they become ready.

        The first batch is empty and signals that the engine accepted the request. Errors in the
        request are raised before it, while the HTTP status can still be chosen.
        """

    def error_events(self, error: ApiError) -> list[Json]:
        """Return the events that end a stream which has failed after its start."""
        return [error.as_json()]

    @contextmanager
    def translating_errors(self) -> Iterator[None]:
        """Reword the engine's errors in this API's field names and phrases."""
        with renaming_params(self.field_names), wording_overflow(self.model.max_model_len):
            yield
