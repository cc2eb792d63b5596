"""The base of everything that users fill in, with pydantic's complaints put in our words."""

from __future__ import annotations

import reprlib
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError

from bedplate.plugin.errors import suggest


def _refuse_bool(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return value


Integer = Annotated[int, BeforeValidator(_refuse_bool)]
Number = Annotated[float, BeforeValidator(_refuse_bool)]


class UserInput(BaseModel):
    """Frozen, finite, and strict about names."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)


def explain(
    error: ValidationError, model: type[BaseModel], noun: str, prefix: str = ""
) -> tuple[str, str | None]:
    """Return a sentence about the first complaint, and the field that it concerns."""
    complaint = error.errors()[0]
    reason = complaint["msg"].removeprefix("Value error, ").rstrip(".")
    if not complaint["loc"]:
        return f"{reason}.", None
    field = str(complaint["loc"][0])
    name = prefix + field
    if complaint["type"] == "extra_forbidden":
        known = (prefix + known for known in model.model_fields)
        return f"Unknown {noun} {name!r}. {suggest(name, known)}", field
    if complaint["type"] == "missing":
        return f"The {noun} {name!r} is required.", field
    value = reprlib.repr(complaint["input"])
    return f"Invalid {noun} {name}={value}: {reason[0].lower()}{reason[1:]}.", field
