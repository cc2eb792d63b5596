"""Parses and validates a request's JSON within size limits, and encodes a reply's."""

from __future__ import annotations

import difflib
import json
import reprlib
from typing import Annotated, Any, ClassVar, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator
from pydantic_core import from_json

from bedplate_server.api.errors import ApiError
from bedplate_server.api.sizes import Punctuation, count_punctuation

MAX_BODY_BYTES = 16 << 20
# The parser holds the GIL, for some tens of milliseconds at each of these limits. The limit on
# commas admits 2,048 inputs of 512 token ids.
_MAX_PUNCTUATION = Punctuation(opening_brackets=100_000, colons=200_000, commas=1_100_000)
_PUNCTUATED = ("lists and objects", "keys", "values")

to_json = json.JSONEncoder(separators=(",", ":"), allow_nan=False, check_circular=False).encode


class Body(BaseModel):
    """Base of all request models. Null means absent, and an unknown field is an error."""

    model_config = ConfigDict(strict=True, frozen=True, extra="forbid")

    IGNORED: ClassVar[frozenset[str]] = frozenset()
    """Fields that are accepted and dropped, because they cannot change the reply."""
    UNSUPPORTED: ClassVar[dict[str, tuple[Any, ...]]] = {}
    """Fields that would change the reply and are refused, each with its accepted no-op values."""

    @model_validator(mode="before")
    @classmethod
    def _filter_fields(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        known = {field.alias or name for name, field in cls.model_fields.items()}
        kept = {}
        for name, value in given.items():
            if value is None or name in cls.IGNORED or value in cls.UNSUPPORTED.get(name, ()):
                continue
            if name in cls.UNSUPPORTED:
                raise ApiError(
                    f"{name}={reprlib.repr(value)} is not supported. Leave it out.",
                    name,
                    code="unsupported_parameter",
                )
            if name not in known:
                name = name[:100]
                nearest = difflib.get_close_matches(name, known, n=1)
                advice = f"Did you mean {nearest[0]!r}?" if nearest else "Leave it out."
                raise ApiError(f"Unknown field {name!r}. {advice}", name, code="unknown_parameter")
            kept[name] = value
        return kept


Priority = Annotated[int, Field(ge=-(2**31), lt=2**31)] | None
"""As in vLLM, a lower one runs sooner."""
BodyT = TypeVar("BodyT", bound=Body)


def too_large(noun: str) -> ApiError:
    return ApiError(
        f"The {noun} is over the limit of {MAX_BODY_BYTES >> 20} MiB. Send less at once.",
        status=413,
        code="request_too_large",
    )


def parse_object(data: bytes, noun: str) -> dict[str, Any]:
    """Parse a JSON object within the limits. `noun` is what error messages call it."""
    if len(data) > min(_MAX_PUNCTUATION):
        counts = count_punctuation(data)
        for count, limit, things in zip(counts, _MAX_PUNCTUATION, _PUNCTUATED, strict=True):
            if count > limit:
                raise ApiError(f"The {noun} has over {limit} {things}. Send less at once.")
    try:
        # This parser refuses nesting beyond 200 levels, and lone surrogates.
        value = from_json(data.decode("utf-8-sig"), allow_inf_nan=False)
    except UnicodeDecodeError as error:
        raise ApiError(
            f"The {noun} is not UTF-8 (byte {error.object[error.start]:#04x}: {error.reason}). "
            "Encode it as UTF-8."
        ) from None
    except ValueError as error:
        # "line 1" would be taken for that of a batch's file.
        reason = str(error) if b"\n" in data else str(error).replace("line 1 column", "column")
        raise ApiError(f"The {noun} is not valid JSON: {reason}.", code="invalid_json") from None
    if not isinstance(value, dict):
        raise ApiError(f"The {noun} is {reprlib.repr(value)}. It must be a JSON object.")
    return value


def read_body(kind: type[BodyT], given: Any) -> BodyT:
    """Validate parsed JSON as `kind`. Raises an `ApiError` that names the first bad field."""
    try:
        return kind.model_validate(given)
    except ValidationError as error:
        first_error = error.errors()[0]
    steps = (f"[{step}]" if isinstance(step, int) else f".{step}" for step in first_error["loc"])
    param = "".join(steps).lstrip(".") or None
    if first_error["type"] == "missing":
        raise ApiError(f"{param} is required.", param, code="missing_required_parameter")
    is_shapeless = first_error["type"] in ("model_type", "dict_type")
    reason = "input should be an object" if is_shapeless else first_error["msg"]
    reason = reason.removeprefix("Value error, ")
    value = reprlib.repr(first_error["input"])
    raise ApiError(f"Invalid {param or 'body'}={value}: {reason[0].lower()}{reason[1:]}.", param)
