"""The engine as requests meet it: the names it goes by, and the room in its queue."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar, cast

from bedplate import AsyncEngine
from bedplate_server.api.errors import ApiError
from bedplate_server.api.grammar_gate import GrammarGate
from bedplate_server.api.metrics import Metrics

_THREADS = 32

_T = TypeVar("_T")


@dataclass(frozen=True)
class ServedModel:
    names: Sequence[str]
    vocabulary: Sequence[bytes] | None
    max_model_len: int
    tasks: Collection[str]


class Backend:
    """Make it inside the event loop that will use it."""

    def __init__(
        self,
        engine: AsyncEngine,
        names: Sequence[str],
        max_queue: int | None,
        max_requests: int | None = None,
        *,
        is_one_caller: bool = False,
    ) -> None:
        """`max_queue` counts sequences. `max_requests` leaves connections for other routes."""
        self.engine = engine
        self.group = object() if is_one_caller else None
        """The engine's group for every request. None makes each a caller of its own."""
        self.model: ServedModel | None = None
        self.metrics = Metrics(engine)
        self.open_sequences = 0
        self._open_requests = 0
        self._max_queue = max_queue
        self._max_requests = max_requests
        # The engine checks requests in this executor, and slow grammars must not fill it.
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(_THREADS))
        self.grammars = GrammarGate()
        self._shared: dict[object, Any] = {}
        self.name_model(names)

    def shared(self, kind: Callable[[], _T]) -> _T:
        """Return this server's or batch's one `kind()`, in which an API keeps its own state."""
        if kind not in self._shared:
            self._shared.setdefault(kind, kind())  # Two threads may be here at once.
        return cast(_T, self._shared[kind])

    def name_model(self, names: Sequence[str]) -> None:
        """Serve the model that the engine has now, under these names."""
        engine = self.engine
        self.model = ServedModel(names, engine.vocabulary, engine.plan.max_model_len, engine.tasks)
        self.metrics.model_name = names[0]

    def find_model(self, name: str | None) -> ServedModel:
        if self.model is None:
            raise ApiError("No model is loaded. Load one.", status=503, code="engine_unavailable")
        if name and name not in self.model.names:
            raise ApiError(
                f"The model {name[:200]!r} is not served here. Ask for {self.model.names[0]!r}, "
                "or start with --served-model-name.",
                "model",
                status=404,
                code="model_not_found",
            )
        return self.model

    def check_unchanged(self, model: ServedModel) -> None:
        """One model's token ids mean nothing to another."""
        if self.engine.vocabulary is not model.vocabulary:
            raise ApiError(
                "The model changed while the request was being prepared. Send it again.",
                status=503,
                code="engine_unavailable",
            )

    @contextmanager
    def place_in_queue(self, num_sequences: int) -> Iterator[None]:
        """Count one request, from before its prompts are made until its reply is sent."""
        self._check_room(num_sequences)
        self.open_sequences += num_sequences
        self._open_requests += 1
        try:
            yield
        finally:
            self.open_sequences -= num_sequences
            self._open_requests -= 1

    def _check_room(self, num_sequences: int) -> None:
        if self._max_queue is None:
            return
        if num_sequences > self._max_queue:
            raise ApiError(
                f"The request makes {num_sequences} sequences, and the queue holds "
                f"{self._max_queue}. Send fewer prompts or inputs, or lower any n.",
                "n",
            )
        if self.open_sequences + num_sequences > self._max_queue:
            raise _queue_full(f"it holds {self._max_queue} sequences")
        if self._open_requests == self._max_requests:
            raise _queue_full(f"the limit on open files allows {self._max_requests} requests")


def _queue_full(reason: str) -> ApiError:
    return ApiError(
        f"The queue is full: {reason}. Try again shortly.",
        status=429,
        code="rate_limit_exceeded",
        headers={"Retry-After": "1"},
    )
