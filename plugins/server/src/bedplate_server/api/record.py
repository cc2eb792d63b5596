"""`RequestRecord`: who sent a request and what became of it, for the log and the metrics."""

from __future__ import annotations

import hmac
from asyncio import Task
from contextvars import ContextVar
from dataclasses import dataclass, field
from time import monotonic
from typing import Any

from bedplate import Ticket

_MOST_SALT_CHARACTERS = 1024


@dataclass(kw_only=True)
class RequestRecord:
    """It holds none of the request's text. Times are by `time.monotonic`."""

    arrival: float = field(default_factory=monotonic)
    key: str | None = None
    """Where its API key is from, if there are several."""
    tenant: bytes | None = field(default=None, repr=False)
    """A secret that stands for that key."""
    model: str | None = None
    ticket: Ticket = field(default_factory=Ticket)
    awaits_model: bool = False
    readers: list[Task[None]] = field(default_factory=list)
    """The tasks that take its tokens from the engine."""
    is_simulated: bool = False
    first_token: float | None = None
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    cached_tokens: int | None = None
    error: str | None = None
    """The code of the error that ended it, which in a stream the status does not show."""

    @property
    def is_waiting(self) -> bool:
        """Whether it waits for its model, or for a place in a step."""
        return self.awaits_model or (self.ticket.queued is not None and not self.ticket.started)

    def own_salt(self, salt: Any) -> Any:
        """Return a `cache_salt` that no other key can give. An invalid one stays invalid."""
        is_valid = salt is None or (
            isinstance(salt, str) and 0 < len(salt) <= _MOST_SALT_CHARACTERS
        )
        if self.tenant is None or not is_valid:
            return salt
        return hmac.digest(self.tenant, (salt or "").encode(errors="surrogatepass"), "sha256").hex()


record_of_task: ContextVar[RequestRecord] = ContextVar("record")


def current_record() -> RequestRecord:
    """Return the record of the request that this task serves. A batch keeps none."""
    return record_of_task.get(None) or RequestRecord()
