"""`Queue`: the limits on how many requests are open, how urgent, and how long they wait."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from time import monotonic

from bedplate import Ticket
from bedplate_server.api.errors import ApiError
from bedplate_server.api.record import RequestRecord
from bedplate_server.config.options import ServerOptions

_RECHECK_S = 0.05


class Queue:
    """Counts the open requests of all models."""

    def __init__(self, options: ServerOptions, max_requests: int) -> None:
        """`max_requests` leaves connections free for other routes, such as /health."""
        self.open_sequences = 0
        self._open_requests = 0
        self._options = options
        self._max_requests = max_requests

    def ticket(self, priority: int | None) -> Ticket:
        least = self._options.min_priority
        priority = priority or 0
        if priority < least:
            raise ApiError(
                f"priority is {priority}, and this server takes none below {least}. Raise that of "
                "the requests that can wait, or start the server with a lower --min-priority.",
                "priority",
            )
        return Ticket(priority)

    @contextmanager
    def reserve(self, num_sequences: int) -> Iterator[None]:
        """Count a request as open for the block. Raises if there is no room for it."""
        self._check_room(num_sequences)
        self.open_sequences += num_sequences
        self._open_requests += 1
        try:
            yield
        finally:
            self.open_sequences -= num_sequences
            self._open_requests -= 1

    @asynccontextmanager
    async def deadline(self, record: RequestRecord) -> AsyncIterator[None]:
        """End the block with an error if the request is still waiting after `--timeout-queue`."""
        if (limit_s := self._options.timeout_queue) is None:
            yield
            return
        loop = asyncio.get_running_loop()
        timer: asyncio.TimerHandle

        def check() -> None:
            nonlocal timer
            if record.is_waiting:
                timeout.reschedule(loop.time())
            elif not record.ticket.started:  # It is still being tokenized.
                timer = loop.call_later(_RECHECK_S, check)

        timer = loop.call_later(record.arrival + limit_s - monotonic(), check)
        try:
            async with asyncio.timeout(None) as timeout:
                yield
        except TimeoutError:
            if not timeout.expired():
                raise
            raise ApiError(
                f"The request did not start within {limit_s:g} s. Try again shortly.",
                status=503,
                code="queue_timeout",
                headers={"Retry-After": "1"},
            ) from None
        finally:
            timer.cancel()

    def _check_room(self, num_sequences: int) -> None:
        max_queue = self._options.max_queue
        if num_sequences > max_queue:
            raise ApiError(
                f"The request makes {num_sequences} sequences, and the queue holds "
                f"{max_queue}. Send fewer prompts or inputs, or lower any n.",
                "n",
            )
        if self.open_sequences + num_sequences > max_queue:
            raise _queue_full(f"it holds {max_queue} sequences")
        if self._open_requests == self._max_requests:
            raise _queue_full(f"the limit on open files allows {self._max_requests} requests")


def _queue_full(reason: str) -> ApiError:
    return ApiError(
        f"The queue is full: {reason}. Try again shortly.",
        status=429,
        code="rate_limit_exceeded",
        headers={"Retry-After": "1"},
    )
