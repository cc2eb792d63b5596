"""`Ticket`: gives requests a priority, and tells when they began to run."""

from __future__ import annotations

from contextvars import ContextVar
from typing import Self

from bedplate.plugin import RequestError

current_ticket: ContextVar[Ticket | None] = ContextVar("ticket", default=None)


class Ticket:
    """Applies to the requests that are made inside its `with` block, by this thread or task.

    A lower `priority` runs sooner, and preempts a higher one if there is no room for both.
    """

    def __init__(self, priority: int = 0) -> None:
        if type(priority) is not int:
            raise RequestError(f"priority is {priority!r}. Give a whole number.", "priority")
        self.priority = priority
        self.queued: float | None = None
        """When the first of its requests joined the queue, by `time.monotonic`."""
        self.started: float | None = None
        """When the first of them left the queue."""

    def __enter__(self) -> Self:
        self._token = current_ticket.set(self)
        return self

    def __exit__(self, *exception: object) -> None:
        current_ticket.reset(self._token)
