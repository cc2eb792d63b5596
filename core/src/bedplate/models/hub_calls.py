"""Calls to the hub's client, with the timeouts and retries that it leaves out, and clear errors."""

from __future__ import annotations

import math
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, TypeVar

from huggingface_hub import constants, errors, get_session

from bedplate.plugin import ModelError

T = TypeVar("T")

PAUSES_S = (0.5, 1, 2, 4, 8)

_BUSY_STATUSES = (408, 429, 500, 502, 503, 504)
# During a call of ours, how many more times each URL may be tried.
_tries_left: ContextVar[dict[str, float] | None] = ContextVar("tries_left", default=None)


def call_hub(
    name: str,
    revision: str,
    call: Callable[[], T],
    pauses_s: Sequence[float],
    most_tries: float = math.inf,
) -> T:
    """Return what `call` does, or raise `ModelError`. Retry after each pause if the hub is busy.

    `most_tries` cuts the client's own retries short.
    """
    token = _tries_left.set(defaultdict(lambda: most_tries))
    try:
        hooks = get_session().event_hooks["request"]
        if _limit_request not in hooks:
            hooks.append(_limit_request)
        for pause_s in pauses_s:
            try:
                return call()
            except errors.HfHubHTTPError as error:
                if error.response.status_code not in _BUSY_STATUSES:
                    raise
                # A Retry-After stretches the pause, but only so far that the wait stays bounded.
                asked = error.response.headers.get("Retry-After", "")
                time.sleep(min(int(asked), 4 * pause_s) if asked.isdecimal() else pause_s)
        return call()
    # The client lets through the errors of its HTTP library, which changes between its versions.
    except Exception as error:
        raise ModelError(_explain(name, revision, error)) from error
    finally:
        _tries_left.reset(token)


def _limit_request(request: Any) -> None:
    """Count it, and apply HF_HUB_ETAG_TIMEOUT where the client has no timeout or a fixed one."""
    left = _tries_left.get()
    if left is None:
        return  # The session is the whole process's, and this request is not ours.
    left[str(request.url)] -= 1
    if left[str(request.url)] < 0:
        raise ConnectionError("too many tries")
    timeouts = request.extensions["timeout"]
    if request.method == "HEAD" or timeouts["read"] is None:
        request.extensions["timeout"] = dict.fromkeys(timeouts, constants.HF_HUB_ETAG_TIMEOUT)


def _explain(name: str, revision: str, error: Exception) -> str:
    match error:
        case errors.GatedRepoError():
            return (
                f"{name} is gated. Ask for access at {constants.ENDPOINT}/{name}, "
                "then run `hf auth login` or set HF_TOKEN."
            )
        case errors.RepositoryNotFoundError() | errors.HFValidationError():
            return (
                f"{name!r} is neither a folder here nor a model on the hub. Check the spelling; "
                "for a private model, run `hf auth login` or set HF_TOKEN."
            )
        case errors.RevisionNotFoundError():
            return (
                f"{name} has no revision {revision!r}. Give one of its branches, tags or commits."
            )
    reason = " ".join(str(error).split()).rstrip(".") or type(error).__name__
    return (
        f"Fetching {name!r} from the hub failed: {reason}. Check the name, "
        f"the connection to {constants.ENDPOINT} and the space in {constants.HF_HUB_CACHE}."
    )
