"""Validates nested objects of a Responses request, so that an error gives the field's path."""

from __future__ import annotations

import reprlib
from collections.abc import Mapping
from typing import Any

from bedplate_server.api.bodies import BodyT, read_body
from bedplate_server.api.errors import ApiError


def read_object(kind: type[BodyT], given: Any, path: str) -> BodyT:
    """Validate the object at `path` as `kind`."""
    try:
        return read_body(kind, given)
    except ApiError as error:
        param = f"{path}.{error.param}" if error.param else path
        raise ApiError(f"In {path}: {error}", param, code=error.code) from None


def read_by_type(
    kinds: Mapping[str, type[BodyT]], given: Any, path: str, advice: str, default: str | None = None
) -> BodyT:
    """Validate an object as the class that its `type` names. `advice` ends the error for others."""
    if not isinstance(given, dict):
        raise ApiError(f"{path} is {reprlib.repr(given)}. It must be an object.", path)
    name = given.get("type") or default
    if name is None:
        raise ApiError(
            f"{path}.type is required: one of {', '.join(kinds)}.",
            f"{path}.type",
            code="missing_required_parameter",
        )
    if not isinstance(name, str) or name not in kinds:
        shown = repr(name[:100]) if isinstance(name, str) else reprlib.repr(name)
        raise ApiError(
            f"{path} has the type {shown}, which is not supported. {advice}",
            f"{path}.type",
            code="unsupported_value",
        )
    return read_object(kinds[name], {**given, "type": name}, path)
