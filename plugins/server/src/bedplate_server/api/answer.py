"""What the server and the batch runner need of an endpoint's answer, whole or streamed."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Iterator
from contextlib import contextmanager
from typing import Any, ClassVar, Protocol

from bedplate_server.api.backend import Backend
from bedplate_server.api.errors import ApiError, naming_context, renaming

Json = dict[str, Any]


class Answer(Protocol):
    """One request's work. Making it checks what it can at once, perhaps on a worker thread."""

    num_sequences: int
    """The places that the request takes in the queue."""

    async def whole(self) -> Json:
        """Run the request, and return its reply."""


class GenerationAnswer(ABC):
    """An answer that the model generates, and that can be streamed as server-sent events."""

    NAMES_EVENTS: ClassVar[bool] = False
    """Each event has an `event:` line, with the `type` of its data."""
    ENDS_WITH_DONE: ClassVar[bool] = False
    """The stream's last data is `[DONE]`."""

    num_sequences = 1

    def __init__(self, backend: Backend, model_name: str | None, *, is_streamed: bool) -> None:
        self.backend = backend
        self.model = backend.find_model(model_name)
        self.model_name = model_name or self.model.names[0]
        self.is_streamed = is_streamed
        self.field_names: dict[str, str] = {}
        """The client's names for the engine's arguments, where they differ."""

    @abstractmethod
    async def whole(self) -> Json:
        """Run the request, and return its reply."""

    @abstractmethod
    def chunks(self) -> AsyncGenerator[list[Json]]:
        """Run the request, and yield the events that are ready, together.

        The first list is empty, and comes as soon as the request is checked: no refusal follows it.
        """

    def error_events(self, error: ApiError) -> list[Json]:
        """Return the events that end a stream which has failed after its start."""
        return [error.as_json()]

    @contextmanager
    def explaining_errors(self) -> Iterator[None]:
        """Word the engine's refusals for the client."""
        with renaming(self.field_names), naming_context(self.model.max_model_len):
            yield
