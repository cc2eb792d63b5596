"""Errors in Anthropic's format and wording."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from bedplate import ContextLengthError
from bedplate_server.api.errors import ApiError
from bedplate_server.api.handler import Json

_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    408: "timeout_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}
# Claude Code, LangChain and LiteLLM recognise a context overflow by these words.
_TOO_LONG = "prompt is too long"
_NO_THREADS = "thread_unsupported_request"


def write_error(error: ApiError) -> Json:
    """Return an error in Anthropic's format. That has no `param`, so the message names it."""
    kind = _TYPES.get(error.status, "invalid_request_error" if error.status < 500 else "api_error")
    message = str(error)
    if error.param and error.param not in message and error.status == 400:
        message = f"{error.param}: {message}"
    details = {"details": {"error_code": error.code}} if error.code == _NO_THREADS else {}
    return {"type": "error", "error": {"type": kind, "message": message, **details}}


def no_threads() -> ApiError:
    """Return the error for the `thread` field.

    The SDKs' tool runners ask for a thread, and go on without one when they see this code.
    """
    return ApiError(
        "thread is not supported. Leave it out, and send the whole conversation.",
        "thread",
        code=_NO_THREADS,
    )


def check_prompt_len(num_tokens: int, max_prompt_len: int) -> None:
    """Refuse a long prompt. Claude Code reads both numbers to decide how much history to drop."""
    if num_tokens > max_prompt_len:
        raise ApiError(
            f"{_TOO_LONG}: {num_tokens} tokens > {max_prompt_len} maximum. Shorten it, or raise "
            "max_model_len."
        )


@contextmanager
def wording_overflow() -> Iterator[None]:
    """Use Anthropic's words for a prompt that is too long even to be counted."""
    try:
        yield
    except ContextLengthError as error:
        raise ApiError(f"{_TOO_LONG}: {error}") from None
