"""`ApiError`, and the translation of the engine's errors to it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from bedplate import (
    ContextLengthError,
    EngineError,
    ModelError,
    RequestError,
    SettingsError,
    UnsupportedError,
)
from bedplate.plugin import BedplateError


class ApiError(BedplateError):
    """An error for the client, with its HTTP status and the field (`param`) at fault."""

    def __init__(
        self,
        message: str,
        param: str | None = None,
        *,
        status: int = 400,
        code: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        self.param = param
        self.status = status
        self.code = code
        self.headers = headers

    def as_json(self) -> dict[str, Any]:
        """Return the error in OpenAI's format."""
        kind = "invalid_request_error" if self.status < 500 else "server_error"
        details = {"message": str(self), "type": kind, "param": self.param, "code": self.code}
        return {"error": details}


def model_not_found(name: str, choices: Iterable[str]) -> ApiError:
    return ApiError(
        f"The model {name[:200]!r} is not served here. Ask for {' or '.join(map(repr, choices))}, "
        "or start with --served-model-name.",
        "model",
        status=404,
        code="model_not_found",
    )


def as_api_error(error: Exception) -> ApiError:
    """Give any exception its HTTP status. An unexpected one's message is kept from the client."""
    match error:
        case ApiError():
            return error
        case ContextLengthError():
            # LangChain looks for the code in the message.
            code = "context_length_exceeded"
            return ApiError(f"{error} ({code})", error.param, code=code)
        case RequestError():
            return ApiError(str(error), error.param)
        case SettingsError() | ModelError() | UnsupportedError():
            return ApiError(str(error))
        case EngineError():
            return ApiError(str(error), status=503, code="engine_unavailable")
        case BedplateError():
            return ApiError(str(error), status=500)
    return ApiError(f"The server failed with {type(error).__name__}. See its log.", status=500)


@contextmanager
def renaming_params(names: Mapping[str, str]) -> Iterator[None]:
    """Make the engine's errors name the client's fields. `names` maps the engine's to those."""
    try:
        yield
    except RequestError as error:
        if error.param and error.param in names:
            message, old, new = str(error), error.param, names[error.param]
            # Elsewhere a name such as "messages" or "stop" may be an ordinary word of the message.
            if old in ("max_tokens", "reasoning_effort") or message.startswith(f"{old} is nested"):
                error.args = (message.replace(old, new),)
            error.param = new
        raise


@contextmanager
def wording_overflow(max_model_len: int) -> Iterator[None]:
    """Start a context overflow's message with OpenAI's words.

    LiteLLM recognises the error by these words, not by its code.
    """
    try:
        yield
    except ContextLengthError as error:
        error.args = (f"This model's maximum context length is {max_model_len} tokens. {error}",)
        raise
