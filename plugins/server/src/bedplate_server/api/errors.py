"""Errors in OpenAI's shape."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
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
        kind = "invalid_request_error" if self.status < 500 else "server_error"
        details = {"message": str(self), "type": kind, "param": self.param, "code": self.code}
        return {"error": details}


def as_api_error(error: Exception) -> ApiError:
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
def renaming(names: Mapping[str, str]) -> Iterator[None]:
    """Have the engine's errors name the field that the client sent, not the argument it became."""
    try:
        yield
    except RequestError as error:
        if error.param in ("max_tokens", "reasoning_effort") and error.param in names:
            error.args = (str(error).replace(error.param, names[error.param]),)
        error.param = names.get(error.param or "", error.param)
        raise


@contextmanager
def naming_context(max_model_len: int) -> Iterator[None]:
    """Open an overflow's message as OpenAI does. LiteLLM knows it by these words, not its code."""
    try:
        yield
    except ContextLengthError as error:
        error.args = (f"This model's maximum context length is {max_model_len} tokens. {error}",)
        raise
