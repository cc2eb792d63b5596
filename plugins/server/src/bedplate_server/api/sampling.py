"""Builds the engine's `SamplingParams` from a request's sampling fields."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Iterable, Mapping
from typing import Any

from bedplate import RequestError, SamplingParams
from bedplate_server.api.errors import ApiError
from bedplate_server.api.sizes import count_digits, walk
from bedplate_server.structured.hooks import NAME as STRUCTURED
from bedplate_server.structured.structures import MAX_GRAMMAR_BYTES

_MAX_LISTED_TOKENS = 65536
_ENTRIES_AT_ONCE = 2048


def make_sampling_params(
    fields: Mapping[str, Any], defaults: Mapping[str, Any], structure: Mapping[str, Any] | None
) -> SamplingParams:
    """Merge `fields` over `defaults`, skipping None. Both use the names of `SamplingParams`.

    What neither gives is left unset, for the engine to take from the checkpoint.
    """
    if structure:
        check_grammar_size(structure.values(), "extra")
    values = dict(defaults)
    for name, value in fields.items():
        if isinstance(value, list | dict):
            _check_entries(name, value)
        if name == "top_p" and value == 0 and value is not False:
            value = sys.float_info.min  # OpenAI's way to keep only the likeliest token
        if value is not None:
            values[name] = value
    extra = values.pop("extra", {})
    if STRUCTURED in extra:  # Its own fields check a grammar's size first.
        raise ApiError(
            f"extra cannot address {STRUCTURED!r}. Use the fields for structured output.", "extra"
        )
    return SamplingParams(**values, extra=extra | {STRUCTURED: structure} if structure else extra)


def _check_entries(name: str, entries: list[Any] | dict[str, Any]) -> None:
    """Refuse an overlong list or table, and validate a long one in parts.

    pydantic would report every bad entry in a single slow call.
    """
    if len(entries) > _MAX_LISTED_TOKENS:
        raise RequestError(f"{name} has over {_MAX_LISTED_TOKENS} entries. Send fewer.", name)
    if len(entries) > _ENTRIES_AT_ONCE and name in ("logit_bias", "stop_token_ids"):
        remaining = iter(entries.items() if isinstance(entries, dict) else entries)
        while part := type(entries)(itertools.islice(remaining, _ENTRIES_AT_ONCE)):
            SamplingParams(**{name: part})


def check_grammar_size(sources: Iterable[Any], param: str) -> None:
    """Refuse a schema or pattern that is certainly too large, by a cheap lower bound.

    The `structured` plugin knows the exact size only after serialising it.
    """
    parts = itertools.chain.from_iterable(map(walk, sources))
    sizes = (max(len(part) if isinstance(part, str) else count_digits(part), 1) for part in parts)
    if any(total > MAX_GRAMMAR_BYTES for total in itertools.accumulate(sizes)):
        raise RequestError(
            f"The grammar has too many bytes: the limit is {MAX_GRAMMAR_BYTES}. Shorten it.",
            param,
        )
